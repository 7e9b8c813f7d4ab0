//! Asks the machine's name servers about names outside the cluster.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use farnode_pod::resolver::parse_resolv_conf;
use hickory_proto::op::{Message, ResponseCode};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use crate::{
    node::network_settings::{DNS_PORT, NetworkSettings},
    relay::{IpProtocol, MAX_DATAGRAM_BYTES, Networks, Place},
};

/// How long each server gets. A pod's resolver waits five seconds for all of them.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The servers to ask, in order. There are none if pods have no way out.
pub fn servers(settings: &NetworkSettings) -> Vec<SocketAddr> {
    if !settings.upstream_dns.is_empty() || !settings.has_egress {
        return settings.upstream_dns.clone();
    }
    // It is read each time, since a laptop's servers change with its network.
    let text = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let listed = parse_resolv_conf(&text).nameservers;
    let mut addresses: Vec<IpAddr> = listed.iter().filter_map(|ip| ip.parse().ok()).collect();
    if addresses.is_empty() {
        // That is the resolver's own default.
        addresses.push(Ipv4Addr::LOCALHOST.into());
    }
    addresses
        .into_iter()
        .map(|ip| (ip, DNS_PORT).into())
        .collect()
}

/// The first answer, as its server sent it. `None` if no server gives one.
pub async fn ask(
    networks: &Networks,
    servers: &[SocketAddr],
    query: &[u8],
    protocol: IpProtocol,
) -> Option<Vec<u8>> {
    for server in servers {
        let exchange = exchange(networks, Place::on_machine(*server), query, protocol);
        if let Ok(Ok(answer)) = timeout(TIMEOUT, exchange).await
            && !is_failure(&answer)
        {
            return Some(answer);
        }
    }
    None
}

/// Whether a resolver would go on to its next server after this answer.
fn is_failure(answer: &[u8]) -> bool {
    let code = Message::from_vec(answer).map(|answer| answer.metadata.response_code);
    matches!(code, Ok(ResponseCode::ServFail | ResponseCode::Refused))
}

async fn exchange(
    networks: &Networks,
    server: Place,
    query: &[u8],
    protocol: IpProtocol,
) -> io::Result<Vec<u8>> {
    if protocol == IpProtocol::Tcp {
        let mut stream = networks.connect(server).await?;
        write_message(&mut stream, query).await?;
        return read_message(&mut stream).await;
    }
    let socket = networks.connect_udp(server).await?;
    socket.send(query).await?;
    let mut answer = Vec::with_capacity(MAX_DATAGRAM_BYTES);
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}

/// Over TCP, each DNS message follows its length.
pub async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream
        .write_all(&[&length.to_be_bytes(), message].concat())
        .await
}
