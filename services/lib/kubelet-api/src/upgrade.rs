//! Turns a request into a SPDY connection.

use std::time::Duration;

use axum::response::{IntoResponse, Response};
use http::{
    HeaderName, StatusCode,
    header::{CONNECTION, UPGRADE},
};
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;

use crate::{
    routes::{Refusal, Request},
    serve::Peer,
    spdy::{self, Patience, Stream},
};

/// How long a client has to open the streams that belong together.
pub const STREAM_CREATION_TIMEOUT: Duration = Duration::from_secs(30);

const PROTOCOL: HeaderName = HeaderName::from_static("x-stream-protocol-version");
const ACCEPTED: HeaderName = HeaderName::from_static("x-accepted-stream-protocol-versions");

pub struct Upgrade {
    pub request: Request,
    pub peer: Peer,
    pub patience: Patience,
}

impl Upgrade {
    /// Agrees on the client's first protocol that is `supported`, and gives `handler` that and the streams.
    pub fn accept<F>(
        self,
        supported: &[&'static str],
        handler: impl FnOnce(&'static str, mpsc::Receiver<Stream>) -> F + Send + 'static,
    ) -> Result<Response, Refusal>
    where
        F: Future<Output = ()> + Send,
    {
        let Self {
            request,
            peer,
            patience,
        } = self;
        let words = |name| {
            request
                .headers()
                .get_all(name)
                .iter()
                .filter_map(|value| value.to_str().ok())
                .flat_map(|value| value.split(','))
                .map(str::trim)
        };
        if !words(UPGRADE).any(|word| word.eq_ignore_ascii_case("SPDY/3.1")) {
            return Err(Refusal::bad(
                "this node takes only SPDY/3.1, which the API server speaks for kubectl and for WebSocket clients of v5.channel.k8s.io",
            ));
        }
        let Some(protocol) = words(PROTOCOL)
            .find_map(|word| supported.iter().copied().find(|protocol| *protocol == word))
        else {
            return Ok((
                StatusCode::FORBIDDEN,
                [(ACCEPTED, supported.join(", "))],
                "no stream protocol in common",
            )
                .into_response());
        };
        // It ends with its connection, which hyper hands over once the answer below is sent.
        tokio::spawn(async move {
            let Ok(connection) = hyper::upgrade::on(request).await else {
                return;
            };
            match spdy::serve(TokioIo::new(connection), patience, |streams| {
                handler(protocol, streams)
            })
            .await
            {
                Ok(()) | Err(spdy::Error::Io(_)) => {}
                Err(error) => tracing::warn!("closed a connection: {error}"),
            }
            drop(peer);
        });
        Ok((
            StatusCode::SWITCHING_PROTOCOLS,
            [
                (CONNECTION, "Upgrade"),
                (UPGRADE, "SPDY/3.1"),
                (PROTOCOL, protocol),
            ],
        )
            .into_response())
    }
}
