//! Turns a request into a connection with streams, over SPDY or a WebSocket.

use std::time::Duration;

use axum::response::{IntoResponse, Response};
use farnode_spdy::{
    ConnectionRules, SpdyError, SpdyStream, SpdyTimeouts, StallEnds, read_frames, serve_frames,
    write_frames,
};
use futures::StreamExt;
use http::{
    HeaderName, Request, StatusCode,
    header::{
        CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL,
        SEC_WEBSOCKET_VERSION, UPGRADE,
    },
};
use hyper::{body::Incoming, upgrade::Upgraded};
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use crate::{
    peer::Peer,
    response::ErrorResponse,
    websocket::{
        channels::{self, ChannelEncoding, ChannelSpec},
        socket::{FrameInput, FrameOutput, MessageSocket},
        tunnel,
    },
};

/// How long a client has to open the streams that belong together.
pub const STREAM_CREATION_TIMEOUT: Duration = Duration::from_secs(30);

/// How long the pod gets to take what a client of channels sent before it left. Most such clients
/// can end their input only by leaving.
const CHANNELS_GRACE: Duration = Duration::from_secs(30);

const SPDY: &str = "SPDY/3.1";
const WEBSOCKET: &str = "websocket";
const WEBSOCKET_VERSION: &str = "13";
const SPDY_PROTOCOL: HeaderName = HeaderName::from_static("x-stream-protocol-version");
const ACCEPTED: HeaderName = HeaderName::from_static("x-accepted-stream-protocol-versions");

/// A protocol that a route takes.
#[derive(Clone, Copy)]
pub struct StreamProtocol {
    /// The empty name is for a WebSocket client that names none.
    pub name: &'static str,
    pub framing: Framing,
}

impl StreamProtocol {
    pub const fn new(name: &'static str, framing: Framing) -> Self {
        Self { name, framing }
    }
}

/// How a protocol keeps its streams apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    Spdy,
    SpdyInWebSocket,
    /// A WebSocket with numbered channels.
    Channels(ChannelEncoding),
}

impl Framing {
    pub const BINARY: Self = Self::Channels(ChannelEncoding::Binary);
    pub const BASE64: Self = Self::Channels(ChannelEncoding::Base64);
}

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

    /// The first of the client's protocols that is `supported`.
    pub fn negotiate(&self, supported: &[StreamProtocol]) -> Result<StreamProtocol, ErrorResponse> {
        let is_websocket = self.asks_for(WEBSOCKET);
        let offered = if is_websocket {
            self.websocket_protocols()?
        } else if self.asks_for(SPDY) {
            self.header_items(SPDY_PROTOCOL).collect()
        } else {
            return Err(ErrorResponse::bad_request(
                "this path needs an upgrade to SPDY/3.1 or to a WebSocket",
            ));
        };

        let mut ours = supported.to_vec();
        ours.retain(|protocol| (protocol.framing != Framing::Spdy) == is_websocket);
        for name in offered {
            if let Some(common) = ours.iter().find(|protocol| protocol.name == name) {
                return Ok(*common);
            }
        }

        ours.retain(|protocol| !protocol.name.is_empty());
        let names: Vec<_> = ours.iter().map(|protocol| protocol.name).collect();
        let names = names.join(", ");
        let message = format!("no stream protocol in common; this path takes {names}");
        Err(ErrorResponse::new(StatusCode::FORBIDDEN, message).with_header(ACCEPTED, names))
    }

    /// Returns the response that agrees on the negotiated protocol. Once that is sent, `handler` is
    /// given the client's streams. If the protocol has channels, those are `channels`.
    pub fn accept<F>(
        self,
        protocol: StreamProtocol,
        channels: Vec<ChannelSpec>,
        stall_ends: StallEnds,
        handler: impl FnOnce(mpsc::Receiver<SpdyStream>) -> F + Send + 'static,
    ) -> Response
    where
        F: Future<Output = ()> + Send,
    {
        let response = self.agreement(protocol);
        let rules = ConnectionRules {
            timeouts: self.timeouts,
            stall_ends,
            grace: match protocol.framing {
                Framing::Channels(_) => CHANNELS_GRACE,
                Framing::Spdy | Framing::SpdyInWebSocket => Duration::ZERO,
            },
        };

        // The task ends with its connection, which hyper hands over once the response is sent.
        tokio::spawn(async move {
            // The connection counts against the server's limit for as long as this lives.
            let _peer = self.peer;
            let Ok(connection) = hyper::upgrade::on(self.request).await else {
                return;
            };
            let (input, output) = frames_of(connection, protocol.framing, channels).await;
            match serve_frames(input, output, rules, handler).await {
                Ok(()) | Err(SpdyError::Io(_)) => {}
                Err(error) => tracing::warn!("closed a connection: {error}"),
            }
        });
        response
    }

    fn agreement(&self, protocol: StreamProtocol) -> Response {
        let status = StatusCode::SWITCHING_PROTOCOLS;
        if protocol.framing == Framing::Spdy {
            let headers = [
                (CONNECTION, "Upgrade"),
                (UPGRADE, SPDY),
                (SPDY_PROTOCOL, protocol.name),
            ];
            return (status, headers).into_response();
        }

        let proof = derive_accept_key(self.websocket_key().as_bytes());
        let headers = [
            (CONNECTION, "Upgrade"),
            (UPGRADE, WEBSOCKET),
            (SEC_WEBSOCKET_ACCEPT, &proof),
        ];
        if protocol.name.is_empty() {
            return (status, headers).into_response();
        }
        (
            status,
            headers,
            [(SEC_WEBSOCKET_PROTOCOL, protocol.name)],
            (),
        )
            .into_response()
    }

    /// Checks a WebSocket's handshake, and returns the protocols that it offers.
    fn websocket_protocols(&self) -> Result<Vec<&str>, ErrorResponse> {
        let version = self.header_items(SEC_WEBSOCKET_VERSION).next();
        if version != Some(WEBSOCKET_VERSION) || self.websocket_key().is_empty() {
            let message = "a WebSocket needs a Sec-WebSocket-Key, and Sec-WebSocket-Version 13";
            let refusal = ErrorResponse::bad_request(message);
            return Err(refusal.with_header(SEC_WEBSOCKET_VERSION, WEBSOCKET_VERSION));
        }
        let mut offered: Vec<_> = self.header_items(SEC_WEBSOCKET_PROTOCOL).collect();
        if offered.is_empty() {
            offered.push("");
        }
        Ok(offered)
    }

    fn websocket_key(&self) -> &str {
        let mut keys = self.header_items(SEC_WEBSOCKET_KEY);
        keys.next().unwrap_or_default()
    }

    fn asks_for(&self, upgrade: &str) -> bool {
        self.header_items(UPGRADE)
            .any(|offered| offered.eq_ignore_ascii_case(upgrade))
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

async fn frames_of(
    connection: Upgraded,
    framing: Framing,
    channels: Vec<ChannelSpec>,
) -> (FrameInput, FrameOutput) {
    let connection = TokioIo::new(connection);
    match framing {
        Framing::Spdy => {
            let (input, output) = tokio::io::split(connection);
            (read_frames(input).boxed(), Box::pin(write_frames(output)))
        }
        Framing::SpdyInWebSocket => tunnel::frames(MessageSocket::new(connection).await),
        Framing::Channels(encoding) => {
            channels::frames(MessageSocket::new(connection).await, encoding, channels)
        }
    }
}
