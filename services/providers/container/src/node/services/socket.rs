//! The provider's call to node-net: the contract's own request and response, one each way on a new
//! connection. So a node-net that has outlived an upgrade still understands it.

use std::{io, time::Duration};

use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};

const TIMEOUT: Duration = Duration::from_secs(20);

pub async fn write(socket: &mut UnixStream, message: &impl Message) -> io::Result<()> {
    // The length keeps a message that a death has cut short from being taken for a whole one.
    let bytes = message.encode_length_delimited_to_vec();
    timeout(TIMEOUT, socket.write_all(&bytes)).await??;
    socket.shutdown().await
}

pub async fn read<M: Message + Default>(socket: &mut UnixStream) -> io::Result<M> {
    let mut bytes = Vec::new();
    timeout(TIMEOUT, socket.read_to_end(&mut bytes)).await??;
    Ok(M::decode_length_delimited(&*bytes)?)
}
