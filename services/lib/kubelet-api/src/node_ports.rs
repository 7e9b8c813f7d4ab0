//! A port of its own for each node, so that a client which knows only a kubelet's paths can tell
//! the nodes apart.
//!
//! Nothing here outlives the process. A Node publishes its port, and that is the record from which
//! the next process gives it the same one.

use std::{
    collections::{HashMap, HashSet},
    io,
    net::IpAddr,
    ops::RangeInclusive,
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{net::TcpListener, sync::SetOnce};
use tokio_util::task::AbortOnDropHandle;

use crate::serve::{self, PortServer};

/// The nodes' own ports. Each is served until it is released, or this is dropped.
pub struct NodePorts {
    ip: IpAddr,
    range: RangeInclusive<u16>,
    /// It is set when the kubelet API begins to run. Until then, connections wait.
    server: Arc<SetOnce<PortServer>>,
    held: Mutex<HeldPorts>,
}

#[derive(Default)]
struct HeldPorts {
    by_node: HashMap<String, HeldPort>,
    numbers: HashSet<u16>,
    /// The search for a free port goes on from here, so a released one is not reused at once.
    last_chosen: u16,
}

struct HeldPort {
    number: u16,
    _serving: AbortOnDropHandle<()>,
}

/// Why a node has no port of its own.
#[derive(Debug, thiserror::Error)]
#[error(
    "no port from {first} to {last} is free{cause}, so the node is served on the shared port; \
     widen --kubelet-node-ports"
)]
pub struct NoFreeNodePort {
    first: u16,
    last: u16,
    /// Empty if other nodes have all the ports.
    cause: String,
}

impl NodePorts {
    pub(crate) fn new(
        ip: IpAddr,
        range: RangeInclusive<u16>,
        server: Arc<SetOnce<PortServer>>,
    ) -> Self {
        Self {
            ip,
            range,
            server,
            held: Mutex::default(),
        }
    }

    /// Gives a node back the port that it has published, if that is in the range and free. Call it
    /// for every existing node before the first [`assign`](Self::assign), which could otherwise
    /// give that port away.
    pub fn reclaim(&self, node: &str, port: u16) {
        let mut held = self.held.lock();
        let is_available = self.range.contains(&port) && !held.numbers.contains(&port);
        if !is_available || held.by_node.contains_key(node) {
            return;
        }
        if let Err(error) = self.open(&mut held, node, port) {
            tracing::warn!(node, port, %error, "cannot listen on the node's port; it gets another");
        }
    }

    /// The node's port. A node that has none is given the next one that can be listened on.
    pub fn assign(&self, node: &str) -> Result<u16, NoFreeNodePort> {
        let mut held = self.held.lock();
        if let Some(port) = held.by_node.get(node) {
            return Ok(port.number);
        }

        let last_chosen = held.last_chosen;
        let later = self.range.clone().filter(|port| *port > last_chosen);
        let earlier = self.range.clone().filter(|port| *port <= last_chosen);
        let mut cause = String::new();
        for port in later.chain(earlier) {
            if held.numbers.contains(&port) {
                continue;
            }
            match self.open(&mut held, node, port) {
                Ok(()) => {
                    held.last_chosen = port;
                    return Ok(port);
                }
                Err(error) => cause = format!(" (cannot listen on {port}: {error})"),
            }
        }
        Err(NoFreeNodePort {
            first: *self.range.start(),
            last: *self.range.end(),
            cause,
        })
    }

    /// Closes the node's port, if it has one.
    pub fn release(&self, node: &str) {
        let mut held = self.held.lock();
        if let Some(port) = held.by_node.remove(node) {
            held.numbers.remove(&port.number);
        }
    }

    fn open(&self, held: &mut HeldPorts, node: &str, number: u16) -> io::Result<()> {
        let listener = std::net::TcpListener::bind((self.ip, number))?;
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;

        let server = self.server.clone();
        let name = node.to_owned();
        let serving = tokio::spawn(async move {
            let server = server.wait().await.of_one_node(name);
            serve::accept(listener, server).await;
        });
        let port = HeldPort {
            number,
            _serving: AbortOnDropHandle::new(serving),
        };
        held.by_node.insert(node.to_owned(), port);
        held.numbers.insert(number);
        Ok(())
    }
}
