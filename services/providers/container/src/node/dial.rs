//! Lets a process on the machine connect to a pod or a Service: node-net hands it a socket of the
//! node's network, which it then dials with.

use std::{io, net::SocketAddrV4, os::fd::AsFd, path::Path};

use farnode_pod_runner::{descriptors, files};
use tokio::net::{TcpSocket, TcpStream, UnixListener};

use crate::layout::Layout;

/// node-net's end, for a thread in the node's network. Never returns.
pub(super) async fn hand_out_sockets<T>(listener: UnixListener) -> T {
    loop {
        let caller = files::accept(&listener).await;
        if let Ok(socket) = TcpSocket::new_v4() {
            let _ = descriptors::send(&caller, &[socket.as_fd()]);
        }
    }
}

/// Connects to an address as the node of this state directory would. Only the provider's user can.
/// The connection needs no process of farnode's, unless it is to a Service.
pub async fn connect_in_node(state_dir: &Path, address: SocketAddrV4) -> io::Result<TcpStream> {
    let down = || io::Error::other("the node's network is down");
    let node_net = files::connect(&Layout(state_dir.to_owned()).dial_socket())?.ok_or_else(down)?;
    let received = descriptors::receive(&node_net).await?;
    let socket = received.and_then(|mut all| all.pop()).ok_or_else(down)?;
    TcpSocket::from_std_stream(socket.into())
        .connect(address.into())
        .await
}
