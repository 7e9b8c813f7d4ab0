//! A SPDY connection inside a WebSocket, which is how kubectl forwards ports.

use std::io;

use farnode_spdy::{SpdyError, codec::Encoder, read_frames};
use futures::{SinkExt, StreamExt, TryStreamExt, future::ready};
use tokio_tungstenite::tungstenite::Message;
use tokio_util::io::StreamReader;

use super::socket::{FrameInput, FrameOutput, MessageSocket};

/// The frames in the client's messages, which may be cut anywhere. Ours take a message each.
pub fn frames(socket: MessageSocket) -> (FrameInput, FrameOutput) {
    // An error passes through the reader of bytes inside an I/O error, and is taken out again.
    let bytes = StreamReader::new(socket.input.map_err(io::Error::other));
    let input = read_frames(bytes).map_err(|error| match error {
        SpdyError::Io(error) => error.downcast().unwrap_or_else(SpdyError::Io),
        other => other,
    });

    let mut encoder = Encoder::default();
    let output = socket.output.with(move |frame| {
        let mut bytes = Vec::new();
        encoder.encode(&frame, &mut bytes);
        ready(Ok(Message::binary(bytes)))
    });
    (input.boxed(), Box::pin(output))
}
