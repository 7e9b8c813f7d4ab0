//! One port that leads to a balancer's targets.

use std::{fmt, io, sync::Arc};

use tokio::sync::SemaphorePermit;
use tokio_util::task::AbortOnDropHandle;

use super::{
    balancer::Balancer,
    budget,
    networks::{Networks, Place},
    tcp, udp,
};
use crate::error::ActionContext;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum IpProtocol {
    Tcp,
    Udp,
}

impl IpProtocol {
    /// From a protocol as Kubernetes spells it. `None` for one that is not relayed.
    pub fn of(protocol: &str) -> Option<Self> {
        match protocol {
            "TCP" | "" => Some(Self::Tcp),
            "UDP" => Some(Self::Udp),
            _ => None,
        }
    }
}

/// Where clients connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frontend {
    pub place: Place,
    pub protocol: IpProtocol,
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = match self.protocol {
            IpProtocol::Tcp => "TCP",
            IpProtocol::Udp => "UDP",
        };
        write!(f, "{}/{protocol}", self.place.address)
    }
}

/// It listens until it is dropped. TCP connections that it has accepted go on after that.
pub struct PortListener {
    task: AbortOnDropHandle<()>,
    _descriptor: SemaphorePermit<'static>,
}

impl PortListener {
    /// The error names the frontend.
    pub async fn open(
        networks: &Networks,
        frontend: Frontend,
        balancer: Arc<Balancer>,
    ) -> io::Result<Self> {
        let action = format!("listen on {frontend}");
        let descriptor = budget::for_listener().ok_or_else(|| {
            io::Error::other(format!(
                "cannot {action}: the provider's limit on open files is too low"
            ))
        })?;
        let task = match frontend.protocol {
            IpProtocol::Tcp => {
                let listener = networks.listen(frontend.place).await.cannot(action)?;
                tokio::spawn(tcp::serve(listener, networks.clone(), balancer))
            }
            IpProtocol::Udp => {
                let socket = networks.bind_udp(frontend.place).await.cannot(action)?;
                tokio::spawn(udp::serve(socket, networks.clone(), balancer))
            }
        };
        Ok(Self {
            task: AbortOnDropHandle::new(task),
            _descriptor: descriptor,
        })
    }

    /// Returns once the port is free for another.
    pub async fn close(self) {
        self.task.abort();
        let _ = self.task.await;
    }
}
