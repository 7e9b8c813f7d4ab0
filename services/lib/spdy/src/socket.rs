//! Frames on a socket.

use std::io;

use bytes::BytesMut;
use futures::{Sink, Stream, stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_util::codec::FramedWrite;

use crate::{
    codec::{Decoder, Encoder, Frame},
    error::SpdyError,
};

/// The free space that each read of the socket is given.
const READ_BYTES: usize = 64 << 10;

/// How much is gathered for one write of the socket, unless a flush comes first.
const WRITE_BYTES: usize = 256 << 10;

/// The frames that arrive, until the peer closes the socket or the first error.
pub fn read_frames(socket: impl AsyncRead) -> impl Stream<Item = Result<Frame, SpdyError>> {
    let state = (Box::pin(socket), Decoder::default(), BytesMut::new());
    stream::try_unfold(state, |(mut socket, mut decoder, mut buffer)| async move {
        loop {
            if let Some(frame) = decoder.decode(&mut buffer)? {
                return Ok(Some((frame, (socket, decoder, buffer))));
            }
            buffer.reserve(READ_BYTES);
            if socket.read_buf(&mut buffer).await? == 0 {
                return Ok(None);
            }
        }
    })
}

/// Takes frames to send. Closing it shuts the socket down.
pub fn write_frames(socket: impl AsyncWrite) -> impl Sink<Frame, Error = io::Error> {
    let mut sink = FramedWrite::new(socket, SinkEncoder::default());
    sink.set_backpressure_boundary(WRITE_BYTES);
    sink
}

/// Our encoder, in the shape that [`FramedWrite`] takes.
#[derive(Default)]
struct SinkEncoder {
    encoder: Encoder,
    scratch: Vec<u8>,
}

impl tokio_util::codec::Encoder<Frame> for SinkEncoder {
    type Error = io::Error;

    fn encode(&mut self, frame: Frame, output: &mut BytesMut) -> io::Result<()> {
        self.scratch.clear();
        self.encoder.encode(&frame, &mut self.scratch);
        output.extend_from_slice(&self.scratch);
        Ok(())
    }
}
