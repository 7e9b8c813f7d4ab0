//! Makes sockets in the node's network, and in the machine's.

use std::{
    fs::File,
    future::pending,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsFd,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream, UdpSocket},
    runtime::{Builder, Handle},
};

/// No UDP datagram is longer.
pub const MAX_DATAGRAM_BYTES: usize = 1 << 16;

/// How many connections may wait to be accepted.
const BACKLOG: u32 = 1024;

/// One of the two networks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Side {
    Node,
    Machine,
}

/// An address, and the network in which it has its meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    pub side: Side,
    pub address: SocketAddr,
}

impl Place {
    pub fn in_node(address: impl Into<SocketAddr>) -> Self {
        Self {
            side: Side::Node,
            address: address.into(),
        }
    }

    pub fn on_machine(address: impl Into<SocketAddr>) -> Self {
        Self {
            side: Side::Machine,
            address: address.into(),
        }
    }
}

/// A thread in each network. Both last as long as the process.
#[derive(Clone)]
pub struct Networks {
    node: Handle,
    machine: Handle,
}

impl Networks {
    /// Call it from the machine's network, which no thread can go back to once it has left.
    pub async fn start(node_network: &File) -> io::Result<Self> {
        let networks = Self {
            node: start_thread()?,
            machine: start_thread()?,
        };
        let namespace = node_network.try_clone()?;
        let enter = async move {
            let kind = Some(LinkNameSpaceType::Network);
            Ok(move_into_link_name_space(namespace.as_fd(), kind)?)
        };
        networks.run_in(Side::Node, enter).await?;
        Ok(networks)
    }

    /// Runs work on the thread of one side. It goes on even if its caller leaves.
    pub async fn run_in<T: Send + 'static>(
        &self,
        side: Side,
        work: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        let thread = match side {
            Side::Node => &self.node,
            Side::Machine => &self.machine,
        };
        thread.spawn(work).await?
    }

    /// A new socket, with which to listen at the place or to dial it.
    pub async fn tcp_socket(&self, place: Place) -> io::Result<TcpSocket> {
        let create = match place.address {
            SocketAddr::V4(_) => TcpSocket::new_v4,
            SocketAddr::V6(_) => TcpSocket::new_v6,
        };
        self.run_in(place.side, async move { create() }).await
    }

    pub async fn listen(&self, place: Place) -> io::Result<TcpListener> {
        let socket = self.tcp_socket(place).await?;
        socket.set_reuseaddr(true)?;
        socket.bind(place.address)?;
        socket.listen(BACKLOG)
    }

    pub async fn connect(&self, place: Place) -> io::Result<TcpStream> {
        self.tcp_socket(place).await?.connect(place.address).await
    }

    pub async fn bind_udp(&self, place: Place) -> io::Result<UdpSocket> {
        let bind = async move { std::net::UdpSocket::bind(place.address) };
        let socket = self.run_in(place.side, bind).await?;
        socket.set_nonblocking(true)?;
        UdpSocket::from_std(socket)
    }

    pub async fn connect_udp(&self, place: Place) -> io::Result<UdpSocket> {
        let address = match place.address {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        };
        let socket = self.bind_udp(Place { address, ..place }).await?;
        socket.connect(place.address).await?;
        Ok(socket)
    }
}

fn start_thread() -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().spawn(move || runtime.block_on(pending::<()>()))?;
    Ok(handle)
}
