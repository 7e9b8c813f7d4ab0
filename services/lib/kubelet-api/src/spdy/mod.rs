//! The server's side of a SPDY connection.
//!
//! Kubernetes' SPDY has no flow control, so a stream that is read slowly stalls its whole connection, and only that.

pub mod codec;

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use codec::{Decoder, Encoder, Frame, Headers};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Instant, sleep_until, timeout},
};

/// Open streams on one connection. A forwarded connection takes two.
const MAX_STREAMS: usize = 1024;

/// Received data that waits to be passed on. A frame counts as at least `FRAME_COST`.
const INBOUND_BYTES: usize = 4 << 20;
const FRAME_COST: usize = 4 << 10;

/// Frames that wait to be sent, and the most data in each.
const OUTBOUND_FRAMES: usize = 16;
const OUTBOUND_FRAME_BYTES: usize = 32 << 10;

/// While nothing is read, only a write shows that the peer has gone.
const PING_INTERVAL: Duration = Duration::from_secs(15);

/// How long the peer gets to close first. Closing on unread input would reset the connection, and lose our last frames.
const LINGER: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Codec(#[from] codec::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("it has more than {MAX_STREAMS} streams")]
    TooManyStreams,
    #[error("a stream's ID is even, or not above the last one")]
    StreamId,
    #[error("it has been idle for too long")]
    Idle,
    #[error("what it sent has not been taken for too long")]
    Stalled,
}

/// How long a connection may go without progress.
#[derive(Clone, Copy)]
pub struct Patience {
    /// With nothing to carry.
    pub idle: Duration,
    /// With received data that is not taken. Nothing is read meanwhile, so a client that has left goes unnoticed.
    pub stall: Duration,
}

/// A stream that the client has opened. It counts against the limit until it is dropped.
pub struct Stream {
    pub id: u32,
    headers: Headers,
    pub reader: Reader,
    pub writer: Writer,
}

pub struct Reader(mpsc::UnboundedReceiver<(Bytes, OwnedSemaphorePermit)>);

pub struct Writer {
    id: u32,
    frames: mpsc::Sender<Frame>,
    /// Closed when the client resets the stream.
    alive: Arc<Semaphore>,
}

impl Stream {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.as_str())
    }
}

impl Reader {
    /// `None` once the client has closed its side.
    pub async fn read(&mut self) -> Option<Bytes> {
        self.0.recv().await.map(|(data, _room)| data)
    }

    pub fn into_stream(self) -> impl futures::Stream<Item = Bytes> {
        futures::stream::unfold(self, async |mut reader| {
            Some((reader.read().await?, reader))
        })
    }
}

impl Writer {
    pub async fn write(&self, data: impl Into<Bytes>) {
        let mut rest = data.into();
        while !rest.is_empty() {
            let data = rest.split_to(rest.len().min(OUTBOUND_FRAME_BYTES));
            let _ = self
                .frames
                .send(Frame::Data {
                    stream: self.id,
                    data,
                    fin: false,
                })
                .await;
        }
    }

    pub async fn close(&self) {
        let _ = self
            .frames
            .send(Frame::Data {
                stream: self.id,
                data: Bytes::new(),
                fin: true,
            })
            .await;
    }

    /// Resolves once the client has reset the stream.
    pub async fn reset(&self) {
        let _ = self.alive.acquire().await;
    }
}

/// What the reading side keeps of a stream.
struct Entry {
    data: Option<mpsc::UnboundedSender<(Bytes, OwnedSemaphorePermit)>>,
    alive: Arc<Semaphore>,
}

/// Serves a connection until `handler`, which is given its streams, has returned, or until the client has left.
pub async fn serve<F>(
    io: impl AsyncRead + AsyncWrite,
    Patience { idle, stall }: Patience,
    handler: impl FnOnce(mpsc::Receiver<Stream>) -> F,
) -> Result<(), Error>
where
    F: Future<Output = ()>,
{
    let (mut input, output) = tokio::io::split(io);
    let ((frames, outbound), (opened, streams)) =
        (mpsc::channel(OUTBOUND_FRAMES), mpsc::channel(1));
    let active = Mutex::new(Instant::now());
    let watchdog = async {
        let due = || *active.lock() + idle;
        while due() > Instant::now() {
            sleep_until(due()).await;
        }
    };
    let (mut writing, mut watchdog) = (pin!(write(output, outbound, &active)), pin!(watchdog));
    tokio::select! {
        result = read(&mut input, frames, opened, &active, stall) => return result,
        result = &mut writing => return result,
        () = &mut watchdog => return Err(Error::Idle),
        () = handler(streams) => {}
    }
    // With the reader and the handler gone, the writer ends once it has sent what they queued.
    let mut sink = tokio::io::sink();
    let mut draining = pin!(tokio::io::copy(&mut input, &mut sink));
    tokio::select! {
        result = writing => result?,
        _ = &mut draining => return Ok(()),
        () = watchdog => return Err(Error::Idle),
    }
    let _ = timeout(LINGER, draining).await;
    Ok(())
}

async fn read(
    mut input: impl AsyncRead + Unpin,
    frames: mpsc::Sender<Frame>,
    opened: mpsc::Sender<Stream>,
    active: &Mutex<Instant>,
    stall: Duration,
) -> Result<(), Error> {
    let (mut decoder, mut buffer, mut last_id) = (Decoder::default(), BytesMut::new(), 0);
    let (mut entries, room) = (
        HashMap::<u32, Entry>::new(),
        Arc::new(Semaphore::new(INBOUND_BYTES)),
    );
    loop {
        let Some(frame) = decoder.decode(&mut buffer)? else {
            buffer.reserve(64 << 10);
            if input.read_buf(&mut buffer).await? == 0 {
                return Ok(());
            }
            continue;
        };
        match frame {
            Frame::Open {
                stream: id,
                headers,
                fin,
            } => {
                entries.retain(|_, entry| Arc::strong_count(&entry.alive) > 1);
                if id % 2 == 0 || id <= last_id {
                    return Err(Error::StreamId);
                } else if entries.len() >= MAX_STREAMS {
                    return Err(Error::TooManyStreams);
                }
                let ((data, received), alive) =
                    (mpsc::unbounded_channel(), Arc::new(Semaphore::new(0)));
                entries.insert(
                    id,
                    Entry {
                        data: Some(data).filter(|_| !fin),
                        alive: alive.clone(),
                    },
                );
                (last_id, *active.lock()) = (id, Instant::now());
                let _ = frames.send(Frame::Reply { stream: id }).await;
                let _ = opened
                    .send(Stream {
                        id,
                        headers,
                        reader: Reader(received),
                        writer: Writer {
                            id,
                            frames: frames.clone(),
                            alive,
                        },
                    })
                    .await;
            }
            Frame::Data { stream, data, fin } => {
                *active.lock() = Instant::now();
                let Some(entry) = entries.get_mut(&stream) else {
                    continue;
                };
                if let Some(queue) = entry.data.as_ref().filter(|_| !data.is_empty())
                    && let Ok(room) = timeout(
                        stall,
                        room.clone()
                            .acquire_many_owned(data.len().max(FRAME_COST) as u32),
                    )
                    .await
                    .map_err(|_| Error::Stalled)?
                {
                    // A copy, or a small frame would keep the whole read buffer alive.
                    let _ = queue.send((Bytes::copy_from_slice(&data), room));
                }
                entry.data.take_if(|_| fin);
            }
            Frame::Reset { stream, .. } => {
                if let Some(entry) = entries.get_mut(&stream) {
                    entry.data = None;
                    entry.alive.close();
                }
            }
            // Even ones are the echoes of ours.
            Frame::Ping(id) if id % 2 == 1 => _ = frames.send(Frame::Ping(id)).await,
            Frame::Ping(_) | Frame::Reply { .. } | Frame::GoAway => {}
        }
    }
}

async fn write(
    mut output: impl AsyncWrite + Unpin,
    mut frames: mpsc::Receiver<Frame>,
    active: &Mutex<Instant>,
) -> Result<(), Error> {
    let (mut encoder, mut buffer, mut batch) = (Encoder::default(), Vec::new(), Vec::new());
    loop {
        match timeout(PING_INTERVAL, frames.recv_many(&mut batch, OUTBOUND_FRAMES)).await {
            Ok(0) => return Ok(output.shutdown().await?),
            Ok(_) => {}
            Err(_) => batch.push(Frame::Ping(2)),
        }
        buffer.clear();
        batch
            .iter()
            .for_each(|frame| encoder.encode(frame, &mut buffer));
        output.write_all(&buffer).await?;
        output.flush().await?;
        if batch
            .drain(..)
            .any(|frame| matches!(frame, Frame::Data { .. }))
        {
            *active.lock() = Instant::now();
        }
    }
}

#[cfg(test)]
mod tests;
