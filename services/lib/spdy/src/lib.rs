//! SPDY/3.1 as Kubernetes uses it for exec, attach and port-forward.
//!
//! ```text
//! socket ─▶ Decoder ─▶ one queue for each stream ─▶ SpdyReader ─▶ the caller's handler
//! socket ◀─ Encoder ◀─ one queue for all streams ◀─ SpdyWriter ◀─ the caller's handler
//! ```
//!
//! - [`codec`] turns bytes into frames and back, for a client or a server.
//! - `server` has [`serve`], which owns a connection, holds the queues and enforces the limits.
//! - `stream` has what a handler is given: each [`SpdyStream`] that the client opens.
//!
//! Kubernetes' SPDY has no flow control, so a stream that is read slowly stalls its whole
//! connection. Other connections are not affected.

#![warn(missing_docs)]

pub mod codec;
mod server;
mod stream;
#[cfg(test)]
mod tests;

pub use server::{SpdyError, SpdyTimeouts, serve};
pub use stream::{SpdyReader, SpdyStream, SpdyWriter};

// Released names.
#[doc(hidden)]
pub use self::{
    SpdyError as Error, SpdyReader as Reader, SpdyStream as Stream, SpdyTimeouts as Patience,
    SpdyWriter as Writer,
};
