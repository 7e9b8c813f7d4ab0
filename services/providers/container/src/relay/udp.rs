//! Relays datagrams. Each client's address and port make a *flow*, which keeps its target.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::net::{SendFlags, send, sendto};
use tokio::{io::Interest, net::UdpSocket, sync::SemaphorePermit};
use tokio_util::task::AbortOnDropHandle;

use super::{
    balancer::Balancer,
    budget,
    networks::{MAX_DATAGRAM_BYTES, Networks, Place},
};

/// The most that one port has at once.
const MAX_FLOWS: usize = 4096;

/// A flow is forgotten after this long without a datagram, as Linux's connection tracking does.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// The same, while the port has over half of the flows that it may.
const CROWDED_IDLE_TIMEOUT: Duration = Duration::from_secs(3);

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

struct Flow {
    target: Place,
    /// It is connected to the target.
    socket: Arc<UdpSocket>,
    last_used: Arc<Mutex<Instant>>,
    _replies: AbortOnDropHandle<()>,
    _descriptor: SemaphorePermit<'static>,
}

struct UdpRelay {
    front: Arc<UdpSocket>,
    networks: Networks,
    balancer: Arc<Balancer>,
    flows: HashMap<SocketAddr, Flow>,
}

/// Never returns. What cannot be passed on at once is dropped, as a network would.
pub async fn serve(front: UdpSocket, networks: Networks, balancer: Arc<Balancer>) {
    let mut relay = UdpRelay {
        front: front.into(),
        networks,
        balancer,
        flows: HashMap::new(),
    };
    let mut sweeps = tokio::time::interval(SWEEP_INTERVAL);
    sweeps.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            received = receive(&relay.front) => {
                if let Ok((datagram, client)) = received {
                    relay.pass_on(&datagram, client).await;
                }
            }
            _ = sweeps.tick(), if !relay.flows.is_empty() => relay.forget_idle_flows(),
        }
    }
}

impl UdpRelay {
    async fn pass_on(&mut self, datagram: &[u8], client: SocketAddr) {
        // A flow whose target has left the Service would lead nowhere for as long as it is used.
        let flow = self.flows.get(&client);
        if !flow.is_some_and(|flow| self.balancer.has(flow.target)) {
            self.flows.remove(&client);
            if let Some(flow) = self.open_flow(client).await {
                self.flows.insert(client, flow);
            }
        }
        if let Some(flow) = self.flows.get(&client) {
            *flow.last_used.lock() = Instant::now();
            // A send fails, and sends nothing, if the target refused an earlier datagram.
            let send = || send(&flow.socket, datagram, SendFlags::empty());
            let _ = send().or_else(|_| send());
        }
    }

    async fn open_flow(&self, client: SocketAddr) -> Option<Flow> {
        if self.flows.len() >= max_flows() {
            return None;
        }
        let descriptor = budget::for_traffic(1)?;
        let target = self.balancer.pick(client.ip(), &[], Instant::now())?;
        let socket = Arc::new(self.networks.connect_udp(target).await.ok()?);
        let last_used = Arc::new(Mutex::new(Instant::now()));
        let front = Arc::downgrade(&self.front);
        let replies = pass_replies(socket.clone(), front, client, last_used.clone());
        Some(Flow {
            target,
            socket,
            last_used,
            _replies: AbortOnDropHandle::new(tokio::spawn(replies)),
            _descriptor: descriptor,
        })
    }

    fn forget_idle_flows(&mut self) {
        let timeout = if self.flows.len() > max_flows() / 2 {
            CROWDED_IDLE_TIMEOUT
        } else {
            IDLE_TIMEOUT
        };
        self.flows
            .retain(|_, flow| flow.last_used.lock().elapsed() < timeout);
    }
}

fn max_flows() -> usize {
    MAX_FLOWS.min(budget::share_of_a_port())
}

/// `front` is weak, so that its port is free as soon as its listener has closed.
async fn pass_replies(
    socket: Arc<UdpSocket>,
    front: Weak<UdpSocket>,
    client: SocketAddr,
    last_used: Arc<Mutex<Instant>>,
) {
    loop {
        if let Ok((datagram, _)) = receive(&socket).await
            && let Some(front) = front.upgrade()
        {
            *last_used.lock() = Instant::now();
            let _ = sendto(&front, &datagram, SendFlags::empty(), &client);
        }
    }
}

/// Holds no buffer while it waits, since there can be thousands of flows.
async fn receive(socket: &UdpSocket) -> io::Result<(Vec<u8>, SocketAddr)> {
    let read = || {
        let mut datagram = Vec::with_capacity(MAX_DATAGRAM_BYTES);
        let (_, sender) = socket.try_recv_buf_from(&mut datagram)?;
        Ok((datagram, sender))
    };
    socket.async_io(Interest::READABLE, read).await
}
