//! The API server's way to pods and Services, which have no address on the machine.
//!
//! Its egress selector sends each connection to the cluster through a private socket, as an HTTP
//! CONNECT: for webhooks, aggregated APIs, proxies and the kubelet API.

use std::{
    convert::Infallible,
    fs, io,
    net::{Ipv4Addr, SocketAddrV4},
    path::Path,
    sync::Arc,
    time::Duration,
};

use farnode_core::text::one_line;
use http::{Request, Response, StatusCode};
use hyper::{body::Incoming, ext::ReasonPhrase, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::copy_bidirectional,
    net::{TcpStream, UnixListener},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    error::{DevError, Explain},
    metrics::{self, MetricsApi},
    network::ClusterNetwork,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct EgressProxy {
    /// Those of the clusters that `dev` has started, this API server's first.
    pub networks: Vec<ClusterNetwork>,
    pub metrics: Arc<MetricsApi>,
}

impl EgressProxy {
    /// Takes connections until the result is dropped. Each needs no owner, since it ends with the
    /// API server.
    pub fn serve(self, socket: &Path) -> Result<AbortOnDropHandle<()>, DevError> {
        let _ = fs::remove_file(socket);
        let listener = UnixListener::bind(socket)
            .explain(format_args!("cannot listen on {}", socket.display()))?;
        let proxy = Arc::new(self);
        Ok(AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                let Ok((api_server, _)) = listener.accept().await else {
                    // The process is out of descriptors. Wait for some to be closed.
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let proxy = proxy.clone();
                let service = service_fn(move |request| proxy.clone().answer(request));
                let connection =
                    http1::Builder::new().serve_connection(TokioIo::new(api_server), service);
                tokio::spawn(connection.with_upgrades());
            }
        })))
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<String>, Infallible> {
        let host = request.uri().host().unwrap_or_default().to_owned();
        let port = request.uri().port_u16().unwrap_or_default();
        let tunnel = async {
            hyper::upgrade::on(request)
                .await
                .map(TokioIo::new)
                .map_err(io::Error::other)
        };
        if host == metrics::HOST {
            tokio::spawn(async move { self.metrics.clone().serve(tunnel.await?).await });
            return Ok(Response::default());
        }

        let dialled = timeout(CONNECT_TIMEOUT, self.dial(&host, port)).await;
        match dialled.map_err(io::Error::from).flatten() {
            Ok(mut server) => {
                tokio::spawn(async move {
                    server.set_nodelay(true)?;
                    copy_bidirectional(&mut tunnel.await?, &mut server).await
                });
                Ok(Response::default())
            }
            Err(error) => Ok(refusal(&error)),
        }
    }

    async fn dial(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        let ip = host.parse::<Ipv4Addr>().ok();
        let mut networks = self.networks.iter();
        let inside = ip.and_then(|ip| Some((ip, networks.find(|network| network.contains(ip))?)));
        let Some((ip, network)) = inside else {
            return TcpStream::connect((host.trim_matches(['[', ']']), port)).await;
        };
        // Logs and exec, of every node, then work whatever becomes of this node's network.
        if ip == network.node_address() && network.kubelet_ports().any(|own| own == port) {
            return TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await;
        }
        connect_in_node(&network.state_dir, SocketAddrV4::new(ip, port)).await
    }
}

/// The API server passes the status line on to its user, and nothing else.
fn refusal(error: &io::Error) -> Response<String> {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::BAD_GATEWAY;
    if let Ok(reason) = ReasonPhrase::try_from(one_line(&error.to_string())) {
        response.extensions_mut().insert(reason);
    }
    response
}

#[cfg(target_os = "linux")]
use farnode_provider_container::connect_in_node;

#[cfg(not(target_os = "linux"))]
async fn connect_in_node(_: &Path, _: SocketAddrV4) -> io::Result<TcpStream> {
    Err(io::ErrorKind::Unsupported.into())
}
