//! Accepts connections.

use std::{convert::Infallible, sync::Arc, time::Duration};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::CertificateDer;
use tokio::{
    net::TcpListener,
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::routes::Routes;

/// Further ones wait to be accepted.
const MAX_CONNECTIONS: usize = 4096;

/// For the TLS handshake, and for each request's headers.
const OPENING_TIMEOUT: Duration = Duration::from_secs(10);

/// The other end of a connection. It counts against the limit for as long as a clone lives, as one does in an upgrade.
#[derive(Clone)]
pub struct Peer {
    pub certificates: Arc<[CertificateDer<'static>]>,
    _place: Arc<OwnedSemaphorePermit>,
}

pub async fn accept(listener: TcpListener, tls: TlsAcceptor, routes: Arc<Routes>) {
    let (places, mut connections) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), JoinSet::new());
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((socket, _)) = listener
            .accept()
            .await
            .inspect_err(|error| tracing::warn!(%error, "cannot accept a connection"))
        else {
            sleep(Duration::from_secs(1)).await;
            continue;
        };
        // A panic ends one connection, and has been printed.
        while connections.try_join_next().is_some() {}
        let (tls, routes) = (tls.clone(), routes.clone());
        connections.spawn(async move {
            let _ = socket.set_nodelay(true);
            // A followed log of a quiet container writes nothing, and so would never notice a peer that vanished.
            let _ = rustix::net::sockopt::set_socket_keepalive(&socket, true);
            let socket = match timeout(OPENING_TIMEOUT, tls.accept(socket)).await {
                Ok(Ok(socket)) => socket,
                Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                    return tracing::warn!(%error, "a TLS handshake failed");
                }
                _ => return,
            };
            let peer = Peer {
                certificates: socket
                    .get_ref()
                    .1
                    .peer_certificates()
                    .unwrap_or_default()
                    .into(),
                _place: place.into(),
            };
            let service = service_fn(|request| async {
                Ok::<_, Infallible>(routes.answer(request, peer.clone()).await)
            });
            let mut http = http1::Builder::new();
            let _ = http
                .timer(TokioTimer::new())
                .header_read_timeout(OPENING_TIMEOUT)
                .serve_connection(TokioIo::new(socket), service)
                .with_upgrades()
                .await;
        });
    }
}
