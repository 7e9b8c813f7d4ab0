//! The messages of a WebSocket whose handshake is done.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use farnode_spdy::{SpdyError, codec::Frame};
use futures::{
    Sink, SinkExt, StreamExt, future,
    stream::{BoxStream, SplitSink},
};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Error, Message,
        error::ProtocolError,
        protocol::{CloseFrame, Role, WebSocketConfig, frame::coding::CloseCode},
    },
};

/// The largest message, as in a kubelet. Clients send a whole file as one.
const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// Without a limit, the answers to the pings of a client that does not read would pile up.
const MAX_UNSENT_BYTES: usize = 4 << 20;

/// The frames that a client sends.
pub type FrameInput = BoxStream<'static, Result<Frame, SpdyError>>;

/// Takes the frames for a client.
pub type FrameOutput = Pin<Box<dyn Sink<Frame, Error = io::Error> + Send>>;

/// Both directions of a WebSocket.
pub struct MessageSocket {
    /// The content of each text or binary message. Pings and the closing handshake are answered
    /// while this is read.
    pub input: BoxStream<'static, Result<Bytes, SpdyError>>,
    pub output: MessageSink,
}

impl MessageSocket {
    pub async fn new(connection: TokioIo<Upgraded>) -> Self {
        let config = WebSocketConfig::default()
            .max_message_size(Some(MAX_MESSAGE_BYTES))
            .max_frame_size(Some(MAX_MESSAGE_BYTES))
            .max_write_buffer_size(MAX_UNSENT_BYTES);
        let socket = WebSocketStream::from_raw_socket(connection, Role::Server, Some(config)).await;
        let (sink, messages) = socket.split();
        let input = messages.filter_map(|message| future::ready(content(message)));
        Self {
            input: input.boxed(),
            output: MessageSink {
                sink,
                has_said_why: false,
            },
        }
    }
}

fn content(message: Result<Message, Error>) -> Option<Result<Bytes, SpdyError>> {
    match message {
        Ok(Message::Binary(data)) => Some(Ok(data)),
        Ok(Message::Text(text)) => Some(Ok(text.into())),
        Ok(_) => None,
        Err(error) => Some(Err(read_error(error))),
    }
}

/// The library's own messages are left out, because they can quote what the client sent.
fn read_error(error: Error) -> SpdyError {
    match error {
        Error::Io(error) => SpdyError::Io(error),
        Error::Protocol(ProtocolError::ResetWithoutClosingHandshake) => {
            SpdyError::Io(io::ErrorKind::ConnectionReset.into())
        }
        Error::Capacity(_) => SpdyError::Carrier("a WebSocket message is larger than 32 MiB"),
        _ => SpdyError::Carrier("a WebSocket frame is invalid"),
    }
}

/// Takes messages. Closing it gives the reason "normal closure", since kubectl takes any other, or
/// none, for a failure.
pub struct MessageSink {
    sink: SplitSink<WebSocketStream<TokioIo<Upgraded>>, Message>,
    has_said_why: bool,
}

impl Sink<Message> for MessageSink {
    type Error = io::Error;

    fn poll_ready(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.sink
            .poll_ready_unpin(context)
            .map_err(io::Error::other)
    }

    fn start_send(mut self: Pin<&mut Self>, message: Message) -> io::Result<()> {
        self.sink
            .start_send_unpin(message)
            .map_err(io::Error::other)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.sink
            .poll_flush_unpin(context)
            .map_err(io::Error::other)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if !self.has_said_why {
            ready!(self.as_mut().poll_ready(context))?;
            self.has_said_why = true;
            self.as_mut().start_send(Message::Close(Some(CloseFrame {
                code: CloseCode::Normal,
                reason: "".into(),
            })))?;
        }
        self.poll_flush(context)
    }
}
