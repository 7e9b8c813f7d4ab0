//! The server's side of a connection, which it splits into streams.

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::{Semaphore, mpsc},
    time::{Instant, sleep_until, timeout},
};

use crate::{
    codec::{CodecError, Decoder, Encoder, Frame, Headers},
    stream::{SpdyReader, SpdyStream, SpdyWriter, UnreadData},
};

/// The most open streams on one connection. A forwarded TCP connection takes two.
pub(crate) const MAX_STREAMS: usize = 1024;

/// The most received data that waits to be read, in all streams of a connection.
pub(crate) const INBOUND_BYTES: usize = 4 << 20;

/// The least that a frame counts against `INBOUND_BYTES`, which so bounds the number of frames too.
const MIN_FRAME_COST: usize = 4 << 10;

/// The free space that each read of the socket is given.
const READ_BYTES: usize = 64 << 10;

/// The most frames that wait to be sent.
const OUTBOUND_FRAMES: usize = 16;

/// How long the server is silent before it sends a ping. While it does not read the socket, only a
/// write can show that the client has gone.
const PING_INTERVAL: Duration = Duration::from_secs(15);

/// The ID of every ping that the server sends.
const SERVER_PING_ID: u32 = 2;

/// How long the client gets to close the connection first. Closing a socket that has unread input
/// resets it, which would lose the server's last frames.
const LINGER: Duration = Duration::from_secs(5);

/// Why the server closed a connection. In the messages, "it" is the connection.
#[derive(Debug, thiserror::Error)]
pub enum SpdyError {
    /// The client sent a frame that is invalid or too large.
    #[error(transparent)]
    Codec(#[from] CodecError),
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

/// How long a connection may go without progress.
#[derive(Clone, Copy)]
pub struct SpdyTimeouts {
    /// The longest time with no new stream and no data in either direction. Pings do not count.
    pub idle: Duration,
    /// The longest wait for the handler to make room for received data. The socket is not read
    /// meanwhile, so a client that has left could otherwise go unnoticed.
    pub stall: Duration,
}

/// Serves a connection, and gives `handler` the streams that the client opens.
///
/// When the handler returns, what it wrote is sent and the connection is closed. When the client
/// leaves first, the handler is dropped. Both are a success. On an error, the handler and the
/// connection are dropped at once.
pub async fn serve<F>(
    io: impl AsyncRead + AsyncWrite,
    timeouts: SpdyTimeouts,
    handler: impl FnOnce(mpsc::Receiver<SpdyStream>) -> F,
) -> Result<(), SpdyError>
where
    F: Future<Output = ()>,
{
    let (mut input, output) = tokio::io::split(io);
    let (outbound, frames_to_send) = mpsc::channel(OUTBOUND_FRAMES);
    let (opened, streams) = mpsc::channel(1);
    let idle_timer = IdleTimer::new(timeouts.idle);
    let demultiplexer = Demultiplexer {
        streams: HashMap::new(),
        last_id: 0,
        budget: Arc::new(Semaphore::new(INBOUND_BYTES)),
        outbound,
        opened,
        idle_timer: &idle_timer,
        stall_timeout: timeouts.stall,
    };

    let mut sending = pin!(send_frames(output, frames_to_send, &idle_timer));
    let mut idle = pin!(idle_timer.expired());
    tokio::select! {
        result = demultiplexer.run(&mut input) => return result,
        result = &mut sending => return result,
        () = &mut idle => return Err(SpdyError::Idle),
        () = handler(streams) => {}
    }

    // The demultiplexer and the handler are gone, so `sending` ends once their frames are sent.
    let mut sink = tokio::io::sink();
    let mut discarding = pin!(tokio::io::copy(&mut input, &mut sink));
    tokio::select! {
        result = sending => result?,
        _ = &mut discarding => return Ok(()),
        () = idle => return Err(SpdyError::Idle),
    }
    let _ = timeout(LINGER, discarding).await;
    Ok(())
}

/// A timeout that both directions of a connection restart.
struct IdleTimer {
    timeout: Duration,
    last_active: Mutex<Instant>,
}

impl IdleTimer {
    fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            last_active: Mutex::new(Instant::now()),
        }
    }

    fn restart(&self) {
        *self.last_active.lock() = Instant::now();
    }

    fn deadline(&self) -> Instant {
        *self.last_active.lock() + self.timeout
    }

    async fn expired(&self) {
        while self.deadline() > Instant::now() {
            sleep_until(self.deadline()).await;
        }
    }
}

/// Reads a connection's frames, and passes each to its stream.
struct Demultiplexer<'a> {
    streams: HashMap<u32, OpenStream>,
    last_id: u32,
    /// What is left of `INBOUND_BYTES`. It bounds the streams' otherwise unbounded queues.
    budget: Arc<Semaphore>,
    outbound: mpsc::Sender<Frame>,
    /// Takes new streams to the handler.
    opened: mpsc::Sender<SpdyStream>,
    idle_timer: &'a IdleTimer,
    stall_timeout: Duration,
}

/// The demultiplexer's end of a stream.
struct OpenStream {
    /// `None` once the client has closed or reset the stream.
    queue: Option<mpsc::UnboundedSender<UnreadData>>,
    /// Shared with the stream's writer, and with nothing else.
    reset: Arc<Semaphore>,
}

impl OpenStream {
    fn has_writer(&self) -> bool {
        Arc::strong_count(&self.reset) > 1
    }
}

impl Demultiplexer<'_> {
    /// Returns `Ok` when the client closes the connection.
    async fn run(mut self, mut input: impl AsyncRead + Unpin) -> Result<(), SpdyError> {
        let mut decoder = Decoder::default();
        let mut buffer = BytesMut::new();
        loop {
            while let Some(frame) = decoder.decode(&mut buffer)? {
                self.handle(frame).await?;
            }
            buffer.reserve(READ_BYTES);
            if input.read_buf(&mut buffer).await? == 0 {
                return Ok(());
            }
        }
    }

    async fn handle(&mut self, frame: Frame) -> Result<(), SpdyError> {
        match frame {
            Frame::Open {
                stream,
                headers,
                fin,
            } => {
                self.open(stream, headers).await?;
                if fin {
                    self.end_input(stream);
                }
            }
            Frame::Data { stream, data, fin } => {
                self.deliver(stream, &data).await?;
                if fin {
                    self.end_input(stream);
                }
            }
            Frame::Reset { stream, .. } => {
                self.end_input(stream);
                if let Some(open) = self.streams.get(&stream) {
                    open.reset.close();
                }
            }
            // The other pings are the client's answers to ours.
            Frame::Ping(id) if is_client_id(id) => {
                let _ = self.outbound.send(Frame::Ping(id)).await;
            }
            Frame::Ping(_) | Frame::Reply { .. } | Frame::GoAway => {}
        }
        Ok(())
    }

    async fn open(&mut self, id: u32, headers: Headers) -> Result<(), SpdyError> {
        self.streams.retain(|_, open| open.has_writer());
        if !is_client_id(id) || id <= self.last_id {
            return Err(SpdyError::StreamId);
        }
        if self.streams.len() >= MAX_STREAMS {
            return Err(SpdyError::TooManyStreams);
        }

        let (queue, unread) = mpsc::unbounded_channel();
        let reset = Arc::new(Semaphore::new(0));
        let open = OpenStream {
            queue: Some(queue),
            reset: reset.clone(),
        };
        self.streams.insert(id, open);
        self.last_id = id;
        self.idle_timer.restart();

        let stream = SpdyStream {
            id,
            headers,
            reader: SpdyReader(unread),
            writer: SpdyWriter {
                id,
                outbound: self.outbound.clone(),
                reset,
            },
        };
        let _ = self.outbound.send(Frame::Reply { stream: id }).await;
        let _ = self.opened.send(stream).await;
        Ok(())
    }

    /// Queues data for a stream's reader. Data for an unknown or closed stream is dropped.
    async fn deliver(&self, id: u32, data: &[u8]) -> Result<(), SpdyError> {
        self.idle_timer.restart();
        let Some(queue) = self.streams.get(&id).and_then(|open| open.queue.as_ref()) else {
            return Ok(());
        };
        if data.is_empty() {
            return Ok(());
        }

        let cost = data.len().max(MIN_FRAME_COST) as u32;
        let acquire = self.budget.clone().acquire_many_owned(cost);
        // The semaphore is never closed, so only the timeout can fail.
        let Ok(Ok(budget)) = timeout(self.stall_timeout, acquire).await else {
            return Err(SpdyError::Stalled);
        };
        let _ = queue.send(UnreadData {
            // Without a copy, a small frame would keep the whole read buffer alive.
            data: Bytes::copy_from_slice(data),
            _budget: budget,
        });
        Ok(())
    }

    fn end_input(&mut self, id: u32) {
        if let Some(open) = self.streams.get_mut(&id) {
            open.queue = None;
        }
    }
}

/// A client numbers its streams and pings with odd IDs, and a server with even ones.
fn is_client_id(id: u32) -> bool {
    id % 2 == 1
}

/// Sends queued frames until the queue has no senders left, then shuts the socket down.
async fn send_frames(
    mut output: impl AsyncWrite + Unpin,
    mut frames: mpsc::Receiver<Frame>,
    idle_timer: &IdleTimer,
) -> Result<(), SpdyError> {
    let mut encoder = Encoder::default();
    let mut batch = Vec::new();
    let mut buffer = Vec::new();
    loop {
        match timeout(PING_INTERVAL, frames.recv_many(&mut batch, OUTBOUND_FRAMES)).await {
            Ok(0) => return Ok(output.shutdown().await?),
            Ok(_) => {}
            Err(_) => batch.push(Frame::Ping(SERVER_PING_ID)),
        }

        for frame in &batch {
            encoder.encode(frame, &mut buffer);
        }
        output.write_all(&buffer).await?;
        output.flush().await?;

        let is_data = |frame: &Frame| matches!(frame, Frame::Data { .. });
        if batch.iter().any(is_data) {
            idle_timer.restart();
        }
        batch.clear();
        buffer.clear();
    }
}
