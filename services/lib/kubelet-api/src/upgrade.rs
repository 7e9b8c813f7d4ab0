//! Turns a request into a SPDY connection.

use std::time::Duration;

use axum::response::{IntoResponse, Response};
use farnode_spdy::{SpdyError, SpdyStream, SpdyTimeouts};
use http::{
    HeaderName, Request, StatusCode,
    header::{CONNECTION, UPGRADE},
};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;

use crate::{peer::Peer, response::ErrorResponse};

/// How long a client has to open the streams that belong together.
pub const STREAM_CREATION_TIMEOUT: Duration = Duration::from_secs(30);

const SPDY: &str = "SPDY/3.1";
const PROTOCOL: HeaderName = HeaderName::from_static("x-stream-protocol-version");
const ACCEPTED: HeaderName = HeaderName::from_static("x-accepted-stream-protocol-versions");

/// An authorised request for streams, which has not been answered yet.
pub struct Upgrade {
    request: Request<Incoming>,
    peer: Peer,
    timeouts: SpdyTimeouts,
}

impl Upgrade {
    pub fn new(request: Request<Incoming>, peer: Peer, timeouts: SpdyTimeouts) -> Self {
        Self {
            request,
            peer,
            timeouts,
        }
    }

    /// Agrees on the first of the client's stream protocols that is `supported`, and returns the
    /// response. Once that is sent, `handler` is given the protocol and the client's streams.
    pub fn accept<F>(
        self,
        supported: &[&'static str],
        handler: impl FnOnce(&'static str, mpsc::Receiver<SpdyStream>) -> F + Send + 'static,
    ) -> Result<Response, ErrorResponse>
    where
        F: Future<Output = ()> + Send,
    {
        if !self.offers_spdy() {
            return Err(ErrorResponse::bad_request(
                "this node takes only SPDY/3.1, which the API server speaks for kubectl and for \
                 WebSocket clients of v5.channel.k8s.io",
            ));
        }
        let Some(protocol) = self.common_protocol(supported) else {
            let headers = [(ACCEPTED, supported.join(", "))];
            let message = "no stream protocol in common";
            return Ok((StatusCode::FORBIDDEN, headers, message).into_response());
        };

        // The task ends with its connection, which hyper hands over once the response is sent.
        tokio::spawn(async move {
            // The connection counts against the server's limit for as long as this lives.
            let _peer = self.peer;
            let Ok(connection) = hyper::upgrade::on(self.request).await else {
                return;
            };
            let handler = |streams| handler(protocol, streams);
            match farnode_spdy::serve(TokioIo::new(connection), self.timeouts, handler).await {
                Ok(()) | Err(SpdyError::Io(_)) => {}
                Err(error) => tracing::warn!("closed a connection: {error}"),
            }
        });

        let headers = [
            (CONNECTION, "Upgrade"),
            (UPGRADE, SPDY),
            (PROTOCOL, protocol),
        ];
        Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
    }

    fn offers_spdy(&self) -> bool {
        self.header_items(UPGRADE)
            .any(|offered| offered.eq_ignore_ascii_case(SPDY))
    }

    fn common_protocol(&self, supported: &[&'static str]) -> Option<&'static str> {
        self.header_items(PROTOCOL)
            .find_map(|offered| supported.iter().copied().find(|ours| *ours == offered))
    }

    /// The comma-separated items of every header of this name.
    fn header_items(&self, name: HeaderName) -> impl Iterator<Item = &str> {
        let values = self.request.headers().get_all(name).into_iter();
        values
            .filter_map(|value| value.to_str().ok())
            .flat_map(|value| value.split(','))
            .map(str::trim)
    }
}
