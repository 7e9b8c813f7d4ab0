//! Passes a download's chunks to the blocking thread that unpacks them.

use std::io::{self, Read};

use bytes::{Buf, Bytes};
use tokio::sync::mpsc;

/// How many chunks may wait for the thread that unpacks them.
const CHUNKS_IN_FLIGHT: usize = 16;

/// The chunks of a download, as a blocking stream. It ends when the sender is dropped.
pub(super) struct ChunkReader {
    chunks: mpsc::Receiver<Bytes>,
    current: Bytes,
}

/// A sender of chunks, and the stream that they come out of.
pub(super) fn channel() -> (mpsc::Sender<Bytes>, ChunkReader) {
    let (sender, chunks) = mpsc::channel(CHUNKS_IN_FLIGHT);
    let reader = ChunkReader {
        chunks,
        current: Bytes::new(),
    };
    (sender, reader)
}

impl Read for ChunkReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            match self.chunks.blocking_recv() {
                Some(chunk) => self.current = chunk,
                None => return Ok(0),
            }
        }
        (&mut self.current).reader().read(buffer)
    }
}
