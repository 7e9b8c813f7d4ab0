//! Why a connection ends early.

use crate::codec::CodecError;

/// The most open streams on one connection. A forwarded TCP connection takes two.
pub(crate) const MAX_STREAMS: usize = 1024;

/// Why the server closed a connection. In the messages, "it" is the connection.
#[derive(Debug, thiserror::Error)]
pub enum SpdyError {
    /// The client sent a frame that is invalid or too large.
    #[error(transparent)]
    Codec(#[from] CodecError),
    /// The client broke the rules of the protocol that carries the frames, as this says.
    #[error("{0}")]
    Carrier(&'static str),
    /// Reading or writing the socket failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The client opened a stream beyond the limit.
    #[error("it has more than {MAX_STREAMS} streams")]
    TooManyStreams,
    /// The client opened a stream with an ID that SPDY does not allow it.
    #[error("a stream's ID is even, or not above the last one")]
    StreamId,
    /// [`SpdyTimeouts::idle`] has passed.
    #[error("it has been idle for too long")]
    Idle,
    /// [`SpdyTimeouts::stall`] has passed.
    #[error("what it sent has not been taken for too long")]
    Stalled,
}
