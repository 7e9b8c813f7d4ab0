//! SPDY/3.1 as Kubernetes uses it for exec, attach and port-forward.
//!
//! ```text
//! socket ─▶ read_frames  ─▶ an inbox for each stream  ─▶ SpdyReader ─▶ the caller's handler
//! socket ◀─ write_frames ◀─ one queue for all streams ◀─ SpdyWriter ◀─ the caller's handler
//! ```
//!
//! - [`codec`] turns bytes into frames and back, for a client or a server. `socket` does so on a
//!   connection.
//! - `server` has [`serve`], which owns a connection and enforces the limits. [`serve_frames`] does
//!   the same for frames that another protocol carries.
//! - `stream` has what a handler is given: each [`SpdyStream`] that the client opens.
//! - `inbox` holds what a stream has received until the handler reads it.
//!
//! Kubernetes' SPDY has no flow control: the only way to slow one stream is to stop reading the
//! whole connection. So a stream that is not read holds up the others once its inbox is full, and
//! not before.

#![warn(missing_docs)]

pub mod codec;
mod error;
mod inbox;
mod server;
mod socket;
mod stream;
#[cfg(test)]
mod tests;

pub use error::SpdyError;
pub use server::{ConnectionRules, SpdyTimeouts, StallEnds, serve, serve_frames};
pub use socket::{read_frames, write_frames};
pub use stream::{SpdyReader, SpdyStream, SpdyWriter};

// Released names.
#[doc(hidden)]
pub use self::{
    SpdyError as Error, SpdyReader as Reader, SpdyStream as Stream, SpdyTimeouts as Patience,
    SpdyWriter as Writer,
};
