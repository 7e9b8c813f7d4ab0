//! One stream of a connection, as the server's handler reads and writes it.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{Semaphore, mpsc};

use crate::{
    codec::{Frame, Headers},
    inbox::InboxReceiver,
};

/// The most data that is sent in one frame.
const OUTBOUND_FRAME_BYTES: usize = 32 << 10;

/// A stream that the client has opened. It counts against the connection's limit of streams until
/// its writer is dropped.
pub struct SpdyStream {
    /// The client's number for the stream: odd, and above that of every earlier stream.
    pub id: u32,
    pub(crate) headers: Headers,
    /// What the client sends.
    pub reader: SpdyReader,
    /// What goes to the client.
    pub writer: SpdyWriter,
}

impl SpdyStream {
    /// The first value of a header that the stream was opened with. `name` must be in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(key, _)| key == name)?;
        Some(value)
    }
}

/// The receiving half of a stream. Dropping it discards whatever the client still sends.
pub struct SpdyReader(pub(crate) InboxReceiver);

impl SpdyReader {
    /// The next data, which is never empty. `None` once the client has closed or reset the stream,
    /// and all earlier data has been read. Safe to cancel.
    pub async fn read(&mut self) -> Option<Bytes> {
        self.0.take().await
    }

    /// The results of [`read`](Self::read), up to the first `None`.
    pub fn into_stream(self) -> impl futures::Stream<Item = Bytes> {
        futures::stream::unfold(self, async |mut reader| {
            let data = reader.read().await?;
            Some((data, reader))
        })
    }
}

/// The sending half of a stream. Dropping it does not close the stream.
///
/// Its methods report no errors, because a broken connection ends [`serve`](crate::serve), which
/// drops the handler.
pub struct SpdyWriter {
    pub(crate) id: u32,
    pub(crate) outbound: mpsc::Sender<Frame>,
    /// Has no permits, and is closed when the stream is reset.
    pub(crate) reset: Arc<Semaphore>,
}

impl SpdyWriter {
    /// Queues data of any size, and waits while the connection's queue is full.
    pub async fn write(&self, data: impl Into<Bytes>) {
        let mut rest = data.into();
        while !rest.is_empty() {
            let frame = Frame::Data {
                stream: self.id,
                data: rest.split_to(rest.len().min(OUTBOUND_FRAME_BYTES)),
                fin: false,
            };
            let _ = self.outbound.send(frame).await;
        }
    }

    /// Tells the client, after all earlier data, that no more will come. Reading is not affected.
    pub async fn close(&self) {
        let frame = Frame::Data {
            stream: self.id,
            data: Bytes::new(),
            fin: true,
        };
        let _ = self.outbound.send(frame).await;
    }

    /// Resolves once the client has reset the stream, or the server has, under
    /// [`StallEnds::Stream`](crate::StallEnds::Stream).
    pub async fn reset(&self) {
        let _ = self.reset.acquire().await;
    }
}
