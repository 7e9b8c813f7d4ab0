//! The server's side of a connection, which it splits into streams.

use std::{collections::HashMap, io, pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, Sink, SinkExt, Stream, StreamExt, TryStreamExt, future::FusedFuture};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Semaphore, mpsc},
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    codec::{Frame, Headers},
    error::{MAX_STREAMS, SpdyError},
    inbox::{self, InboxSender, NoRoomIn},
    socket::{read_frames, write_frames},
    stream::{SpdyReader, SpdyStream, SpdyWriter},
};

/// The most frames of data that wait to be sent.
const OUTBOUND_FRAMES: usize = 16;

/// The most answers to the client's pings and new streams that wait to be sent. They have a queue
/// of their own, so that a client which is slow to read is still read from.
const OUTBOUND_ANSWERS: usize = MAX_STREAMS;

/// How much a handler can write in its grace. A command that echoes its input can then read it all.
const DISCARDED_BYTES: usize = 64 << 20;

/// How long the server is silent before it sends a ping. While it does not read the socket, only a
/// write can show that the client has gone.
const PING_INTERVAL: Duration = Duration::from_secs(15);

/// The ID of every ping that the server sends.
const SERVER_PING_ID: u32 = 2;

/// How long the client gets to close the connection first. Closing a socket that has unread input
/// resets it, which would lose the server's last frames.
const LINGER: Duration = Duration::from_secs(5);

/// How long a connection may go without progress.
#[derive(Clone, Copy)]
pub struct SpdyTimeouts {
    /// The longest time with no new stream and no data in either direction. Pings do not count.
    pub idle: Duration,
    /// The longest wait for the handler to make room for received data. The socket is not read
    /// meanwhile, so a client that has left could otherwise go unnoticed.
    pub stall: Duration,
}

/// What is ended when [`SpdyTimeouts::stall`] passes for one stream.
#[derive(Clone, Copy, PartialEq)]
pub enum StallEnds {
    /// The whole connection, whose streams are of no use without each other.
    Connection,
    /// Only that stream, which is reset. The others then go on.
    Stream,
}

/// How [`serve_frames`] treats a connection.
#[derive(Clone, Copy)]
pub struct ConnectionRules {
    /// How long it may go without progress.
    pub timeouts: SpdyTimeouts,
    /// What a stream that is not read costs it.
    pub stall_ends: StallEnds,
    /// How long the handler runs on after the client has left. It can read what was received
    /// before. What it writes goes nowhere, and blocks after 64 MiB, so that an endless output
    /// costs little.
    pub grace: Duration,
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
    let (input, output) = tokio::io::split(io);
    let rules = ConnectionRules {
        timeouts,
        stall_ends: StallEnds::Connection,
        grace: Duration::ZERO,
    };
    serve_frames(read_frames(input), write_frames(output), rules, handler).await
}

/// Like [`serve`], for frames however they are carried. The end of `input` is the client's leaving.
pub async fn serve_frames<F>(
    input: impl Stream<Item = Result<Frame, SpdyError>>,
    output: impl Sink<Frame, Error = io::Error>,
    rules: ConnectionRules,
    handler: impl FnOnce(mpsc::Receiver<SpdyStream>) -> F,
) -> Result<(), SpdyError>
where
    F: Future<Output = ()>,
{
    let (outbound, mut data_to_send) = mpsc::channel(OUTBOUND_FRAMES);
    let (answers, answers_to_send) = mpsc::channel(OUTBOUND_ANSWERS);
    let (opened, streams) = mpsc::channel(1);
    let idle_timer = IdleTimer::new(rules.timeouts.idle);
    let demultiplexer = Demultiplexer {
        streams: HashMap::new(),
        last_id: 0,
        room: Arc::new(Semaphore::new(inbox::CONNECTION_BYTES)),
        outbound,
        answers,
        opened,
        idle_timer: &idle_timer,
        rules,
    };

    let mut input = Box::pin(input.fuse());
    let mut handling = Box::pin(handler(streams));
    let sending = send_frames(output, answers_to_send, &mut data_to_send, &idle_timer);
    let mut sending = Box::pin(sending);
    let mut idle = pin!(idle_timer.expired());
    let mut receiving = Box::pin(demultiplexer.run(&mut input).fuse());
    let connection_end = tokio::select! {
        result = &mut receiving => Some(result),
        result = &mut sending => Some(result),
        () = &mut idle => return Err(SpdyError::Idle),
        () = &mut handling => None,
    };

    if let Some(result) = connection_end {
        let client_has_left = matches!(result, Ok(()) | Err(SpdyError::Io(_)));
        if !client_has_left || rules.grace.is_zero() {
            return result;
        }
        drop(sending);
        let mut grace = pin!(timeout(rules.grace, run_unheard(handling, data_to_send)));
        // A write has failed, and what the client sent before it left may still be on its way.
        if !receiving.is_terminated() {
            tokio::select! {
                _ = &mut grace => return result,
                _ = &mut receiving => {}
            }
        }
        // With its other half gone, the socket closes.
        drop(receiving);
        drop(input);
        let _ = grace.await;
        return result;
    }

    // With the demultiplexer and the handler gone, `sending` ends once their frames are sent.
    drop(receiving);
    drop(handling);
    let mut discarding = pin!(async { while let Some(Ok(_)) = input.next().await {} });
    tokio::select! {
        result = sending => result?,
        () = &mut discarding => return Ok(()),
        () = idle => return Err(SpdyError::Idle),
    }
    let _ = timeout(LINGER, discarding).await;
    Ok(())
}

/// Runs a handler whose client has left, and discards what it writes, up to a limit.
async fn run_unheard(handling: impl Future<Output = ()>, mut output: mpsc::Receiver<Frame>) {
    let discarding = async {
        let mut discarded = 0;
        while discarded < DISCARDED_BYTES
            && let Some(frame) = output.recv().await
        {
            if let Frame::Data { data, .. } = frame {
                discarded += data.len();
            }
        }
        std::future::pending().await
    };
    tokio::select! {
        () = handling => {}
        () = discarding => {}
    }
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
    /// What is left of the limit on all the streams' inboxes together.
    room: Arc<Semaphore>,
    outbound: mpsc::Sender<Frame>,
    answers: mpsc::Sender<Frame>,
    /// Takes new streams to the handler.
    opened: mpsc::Sender<SpdyStream>,
    idle_timer: &'a IdleTimer,
    rules: ConnectionRules,
}

/// The demultiplexer's end of a stream.
struct OpenStream {
    /// `None` once the stream has been closed or reset.
    inbox: Option<InboxSender>,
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
    async fn run(
        mut self,
        mut input: impl Stream<Item = Result<Frame, SpdyError>> + Unpin,
    ) -> Result<(), SpdyError> {
        while let Some(frame) = input.try_next().await? {
            self.handle(frame).await?;
        }
        Ok(())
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
            Frame::Reset { stream, .. } => self.reset(stream),
            // The other pings are the client's answers to ours.
            Frame::Ping(id) if is_client_id(id) => {
                let _ = self.answers.send(Frame::Ping(id)).await;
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

        let (inbox, unread) = inbox::new(self.room.clone());
        let reset = Arc::new(Semaphore::new(0));
        let open = OpenStream {
            inbox: Some(inbox),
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
        let _ = self.answers.send(Frame::Reply { stream: id }).await;
        let _ = self.opened.send(stream).await;
        Ok(())
    }

    /// Queues data for a stream's reader. Data for an unknown or closed stream is dropped.
    async fn deliver(&mut self, id: u32, data: &[u8]) -> Result<(), SpdyError> {
        self.idle_timer.restart();
        let Some(inbox) = self.streams.get(&id).and_then(|open| open.inbox.as_ref()) else {
            return Ok(());
        };
        match inbox.put(data, self.rules.timeouts.stall).await {
            Ok(()) => Ok(()),
            Err(NoRoomIn::Stream) if self.rules.stall_ends == StallEnds::Stream => {
                tracing::warn!("closed a stream: {}", SpdyError::Stalled);
                self.reset(id);
                Ok(())
            }
            Err(_) => Err(SpdyError::Stalled),
        }
    }

    fn reset(&mut self, id: u32) {
        if let Some(open) = self.streams.get(&id) {
            open.reset.close();
        }
        self.end_input(id);
    }

    fn end_input(&mut self, id: u32) {
        if let Some(open) = self.streams.get_mut(&id) {
            open.inbox = None;
        }
    }
}

/// A client numbers its streams and pings with odd IDs, and a server with even ones.
fn is_client_id(id: u32) -> bool {
    id % 2 == 1
}

/// Sends queued frames until the queue of data has no senders left, then closes the output.
async fn send_frames(
    output: impl Sink<Frame, Error = io::Error>,
    mut answers: mpsc::Receiver<Frame>,
    data: &mut mpsc::Receiver<Frame>,
    idle_timer: &IdleTimer,
) -> Result<(), SpdyError> {
    let mut output = pin!(output);
    let mut batch = Vec::new();
    loop {
        tokio::select! {
            // Answers go first, since a client drops a stream's data until it has been accepted.
            biased;
            Some(answer) = answers.recv() => output.send(answer).await?,
            count = data.recv_many(&mut batch, OUTBOUND_FRAMES) => {
                if count == 0 {
                    return Ok(output.close().await?);
                }
                for frame in batch.drain(..) {
                    output.feed(frame).await?;
                }
                output.flush().await?;
                idle_timer.restart();
            }
            () = sleep(PING_INTERVAL) => output.send(Frame::Ping(SERVER_PING_ID)).await?,
        }
    }
}
