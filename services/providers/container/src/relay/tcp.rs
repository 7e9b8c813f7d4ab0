//! Accepts TCP connections, and joins each to one of its own to a target.

use std::{
    io,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::net::sockopt;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{balancer::Balancer, budget, networks::Networks, pump::pump_both_ways};

/// The most that one port carries at once. It also ends the loop of a Service whose endpoint is its
/// own node port.
const MAX_CONNECTIONS: usize = 20_000;

/// One is the client's, and one the server's.
const DESCRIPTORS: u32 = 2;

/// How long each target in turn gets to accept, if the ones before it have not.
const CONNECT_TIMEOUTS: [Duration; 3] = [
    Duration::from_secs(4),
    Duration::from_secs(4),
    Duration::from_secs(10),
];

/// A pod's network can vanish without closing its connections, so quiet ones are checked.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);

/// Never returns. It runs `handle` for each connection, and resets those that are too many.
pub async fn accept_all<F>(listener: TcpListener, handle: impl Fn(TcpStream, IpAddr) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let room = MAX_CONNECTIONS.min(budget::share_of_a_port() / DESCRIPTORS as usize);
    let room = Arc::new(Semaphore::new(room));
    loop {
        let Ok((client, address)) = listener.accept().await else {
            // The process is out of descriptors. Wait for some to be closed.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let in_port = room.clone().try_acquire_owned().ok();
        let Some(permits) = in_port.zip(budget::for_traffic(DESCRIPTORS)) else {
            reset(client);
            continue;
        };
        let work = handle(client, address.ip());
        // The task has no owner, since a connection outlives its port, as it does under kube-proxy.
        tokio::spawn(async move {
            work.await;
            drop(permits);
        });
    }
}

pub(super) async fn serve(listener: TcpListener, networks: Networks, balancer: Arc<Balancer>) {
    let handle = |client, address| {
        let networks = networks.clone();
        let balancer = balancer.clone();
        async move { join(client, dial(&networks, &balancer, address).await).await }
    };
    accept_all(listener, handle).await;
}

async fn dial(networks: &Networks, balancer: &Balancer, client: IpAddr) -> Option<TcpStream> {
    let mut failed = Vec::new();
    for patience in CONNECT_TIMEOUTS {
        let target = balancer.pick(client, &failed, Instant::now())?;
        match timeout(patience, networks.connect(target)).await {
            Ok(Ok(server)) => return Some(server),
            _ => failed.push(target),
        }
    }
    None
}

/// Carries bytes both ways until both sides have closed. If there is no server, or either side
/// fails, the other is reset, so that it cannot take half an answer for a whole one.
pub async fn join(mut client: TcpStream, server: Option<TcpStream>) {
    let Some(mut server) = server else {
        return reset(client);
    };
    if carry(&mut client, &mut server).await.is_err() {
        reset(client);
        reset(server);
    }
}

async fn carry(client: &mut TcpStream, server: &mut TcpStream) -> io::Result<()> {
    for socket in [&*client, &*server] {
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(socket, true)?;
        sockopt::set_tcp_keepidle(socket, KEEPALIVE_IDLE)?;
    }
    pump_both_ways(client, server).await
}

fn reset(socket: TcpStream) {
    let _ = sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    async fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await;
        (near.unwrap(), listener.accept().await.unwrap().0)
    }

    /// A client and a server, with the relay between them.
    async fn joined() -> (TcpStream, TcpStream) {
        let (client, accepted) = pair().await;
        let (dialled, server) = pair().await;
        tokio::spawn(join(accepted, Some(dialled)));
        (client, server)
    }

    #[tokio::test]
    async fn streams_that_share_the_pipe_arrive_whole_at_slow_readers_and_half_close() {
        let stream = async |seed| {
            let mut sent = vec![0; 12 << 20];
            fastrand::Rng::with_seed(seed).fill(&mut sent);
            let (mut client, mut server) = joined().await;
            let write = async {
                client.write_all(&sent).await.unwrap();
                client.shutdown().await.unwrap();
            };
            let read = async {
                let mut received = Vec::new();
                let mut little = [0; 3000];
                while let count @ 1.. = server.read(&mut little).await.unwrap() {
                    received.extend_from_slice(&little[..count]);
                    tokio::task::yield_now().await;
                }
                received
            };
            assert!(tokio::join!(write, read).1 == sent);
            server.write_u8(7).await.unwrap();
            assert_eq!(client.read_u8().await.unwrap(), 7);
        };
        tokio::join!(stream(1), stream(2), stream(3));
    }

    #[tokio::test]
    async fn a_reset_is_passed_on_as_one() {
        let (mut client, server) = joined().await;
        reset(server);
        let error = client.read_u8().await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }

    /// The write is what finds the reset here, and a socket reports its error only once.
    #[tokio::test]
    async fn a_reset_is_passed_on_to_a_client_that_is_writing() {
        let (mut client, accepted) = pair().await;
        let (dialled, server) = pair().await;
        client.write_u8(7).await.unwrap();
        reset(server);
        accepted.readable().await.unwrap();
        dialled.readable().await.unwrap();
        join(accepted, Some(dialled)).await;
        let error = client.read_u8().await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }

    /// A server that turns a request down closes without reading it, which resets the connection.
    #[tokio::test]
    async fn an_answer_that_came_before_a_reset_is_delivered() {
        let (mut client, mut server) = joined().await;
        client.write_all(&[0; 100_000]).await.unwrap();
        server.read_u8().await.unwrap();
        client.write_all(&[0; 1000]).await.unwrap();
        server.write_u8(7).await.unwrap();
        drop(server);
        assert_eq!(client.read_u8().await.unwrap(), 7);
    }
}
