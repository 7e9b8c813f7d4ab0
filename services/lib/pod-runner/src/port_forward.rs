//! One connection of a port-forward.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use farnode_provider_kit::{
    Status,
    streams::{Incoming, Outgoing},
};
use futures::{StreamExt, future::ready};
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tokio_util::io::ReaderStream;

use crate::tasks::with_background_task;

const CHUNK_BYTES: usize = 64 << 10;

/// The addresses that a port-forward tries first, in this order.
pub const LOOPBACK: [IpAddr; 2] = [
    IpAddr::V6(Ipv6Addr::LOCALHOST),
    IpAddr::V4(Ipv4Addr::LOCALHOST),
];

/// Carries a user's bytes to and from the connection that was opened to the pod's port. If opening
/// it failed, the error is UNAVAILABLE and names the port.
pub fn relay(
    port: u16,
    connection: io::Result<TcpStream>,
    mut input: Incoming<Vec<u8>>,
) -> Result<Outgoing<Vec<u8>>, Status> {
    let socket = connection
        .map_err(|error| Status::unavailable(format!("cannot connect to port {port}: {error}")))?;
    let _ = socket.set_nodelay(true);
    let (from_pod, mut to_pod) = socket.into_split();
    let sending = async move {
        while let Some(data) = input.next().await {
            if to_pod.write_all(&data).await.is_err() {
                break;
            }
        }
        // Dropping this half is the half-close.
        drop(to_pod);
        std::future::pending::<()>().await;
    };

    // A read error is dropped, so that a reset ends the connection as a close does.
    let reads = ReaderStream::with_capacity(from_pod, CHUNK_BYTES);
    let received = reads
        .filter_map(|read| ready(read.ok()))
        .map(|data| Ok(data.to_vec()));
    Ok(with_background_task(received, sending))
}
