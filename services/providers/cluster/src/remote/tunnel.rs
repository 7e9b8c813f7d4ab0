//! The client's side of a SPDY connection, which carries exec, attach and port-forward. Every
//! kubelet speaks SPDY, and unlike the older WebSocket protocols it can close one direction.

use std::{io, time::Duration};

use bytes::{Bytes, BytesMut};
use farnode_core::text::one_line;
use farnode_kube::ApiError;
use farnode_provider_kit::{
    Status,
    streams::{Incoming, Outgoing},
};
use farnode_spdy::codec::{Decoder, Encoder, Frame};
use futures::{StreamExt, stream};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use kube::{Client, client::Body};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf},
    sync::mpsc,
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

use super::errors::{broken_stream, stream_status};

/// Pings keep a load balancer in front of the remote from taking a quiet terminal for dead.
const PING_INTERVAL: Duration = Duration::from_secs(15);

const FRAME_BYTES: usize = 32 << 10;
const MAX_ERROR_BYTES: usize = 16 << 10;

type Socket = TokioIo<Upgraded>;

/// The SPDY streams that are open, each with its ID.
type OpenChannels = Vec<(u32, TunnelChannel)>;

/// What a SPDY stream is for, in Kubernetes' protocols.
#[derive(Clone, Copy, PartialEq)]
pub enum TunnelChannel {
    Error,
    Stdin,
    Stdout,
    Stderr,
    Resize,
    /// Both directions of a forwarded port.
    Data,
}

impl TunnelChannel {
    fn stream_type(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Stdin => "stdin",
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
            Self::Resize => "resize",
            Self::Data => "data",
        }
    }

    fn is_input_only(self) -> bool {
        matches!(self, Self::Stdin | Self::Resize)
    }
}

pub struct TunnelRequest {
    pub path: String,
    pub protocol: &'static str,
    /// These are opened in this order.
    pub channels: Vec<TunnelChannel>,
    /// Every channel is opened with these headers.
    pub headers: Vec<(&'static str, String)>,
}

/// Input for a channel that is not open is ignored.
pub enum TunnelInput {
    Send(TunnelChannel, Bytes),
    Close(TunnelChannel),
}

/// Returns the data that arrives on each channel. The last item is always the error channel's whole
/// content, even if that is empty. Dropping the stream closes the connection.
pub async fn open(
    client: &Client,
    request: TunnelRequest,
    input: Incoming<TunnelInput>,
) -> Result<Outgoing<(TunnelChannel, Bytes)>, Status> {
    let socket = upgrade(client, &request).await?;
    let (read_half, write_half) = tokio::io::split(socket);

    // A client's streams have odd IDs.
    let mut channels: OpenChannels = (1..).step_by(2).zip(request.channels).collect();
    let openings: Vec<_> = channels
        .iter()
        .map(|(id, channel)| opening(*id, *channel, &request.headers))
        .collect();
    let (to_writer, from_reader) = mpsc::channel(16);
    let writer = TunnelWriter {
        socket: write_half,
        encoder: Encoder::default(),
        channels: channels.clone(),
        from_reader,
    };
    let writing = tokio::spawn(writer.run(openings, input));

    channels.retain(|(_, channel)| !channel.is_input_only());
    let reader = TunnelReader {
        socket: read_half,
        decoder: Decoder::default(),
        buffer: BytesMut::new(),
        channels,
        error_content: Some(BytesMut::new()),
        to_writer,
        _writing: AbortOnDropHandle::new(writing),
    };
    let output = stream::try_unfold(reader, async |mut reader| {
        let item = reader.next().await?;
        Ok(item.map(|item| (item, reader)))
    });
    Ok(output.boxed())
}

async fn upgrade(client: &Client, request: &TunnelRequest) -> Result<Socket, Status> {
    let request = http::Request::post(&request.path)
        .header("connection", "Upgrade")
        .header("upgrade", "SPDY/3.1")
        .header("x-stream-protocol-version", request.protocol)
        .body(Body::empty())
        .map_err(broken_stream)?;
    let response = client
        .send(request)
        .await
        .map_err(|error| stream_status(error.into()))?;
    if response.status() != http::StatusCode::SWITCHING_PROTOCOLS {
        return Err(stream_status(refusal(response).await));
    }
    let upgraded = hyper::upgrade::on(response).await.map_err(broken_stream)?;
    Ok(TokioIo::new(upgraded))
}

/// The body of a refusal is a Kubernetes Status, or else plain text.
async fn refusal(response: http::Response<Body>) -> ApiError {
    let code = response.status().as_u16();
    let body = response
        .into_body()
        .collect_bytes()
        .await
        .unwrap_or_default();
    let message = match serde_json::from_slice::<kube::core::Status>(&body) {
        Ok(status) => status.message,
        Err(_) => String::from_utf8_lossy(&body).into_owned(),
    };
    ApiError {
        code: Some(code),
        message: one_line(&message),
    }
}

fn opening(id: u32, channel: TunnelChannel, headers: &[(&str, String)]) -> Frame {
    let stream_type = ("streamtype".to_owned(), channel.stream_type().to_owned());
    let headers = headers
        .iter()
        .map(|(name, value)| (name.to_string(), value.clone()));
    Frame::Open {
        stream: id,
        headers: headers.chain([stream_type]).collect(),
        fin: false,
    }
}

struct TunnelWriter {
    socket: WriteHalf<Socket>,
    encoder: Encoder,
    /// The channels that we have not closed.
    channels: OpenChannels,
    /// The peer's replies to our openings, and its pings.
    from_reader: mpsc::Receiver<Frame>,
}

impl TunnelWriter {
    /// Opens each channel once the one before has been accepted, and sends input after the last.
    /// Runs until it is aborted or a write fails.
    async fn run(mut self, openings: Vec<Frame>, input: Incoming<TunnelInput>) -> io::Result<()> {
        let mut input = input.chain(stream::pending());
        let mut openings = openings.into_iter();
        let mut awaits_reply = true;
        let mut frames = Vec::from_iter(openings.next());
        loop {
            self.write(frames).await?;
            frames = tokio::select! {
                Some(frame) = self.from_reader.recv() => match frame {
                    Frame::Reply { .. } => {
                        let next_opening = openings.next();
                        awaits_reply = next_opening.is_some();
                        Vec::from_iter(next_opening)
                    }
                    // A ping is answered with itself.
                    ping => vec![ping],
                },
                Some(input) = input.next(), if !awaits_reply => self.frames_for(input),
                () = sleep(PING_INTERVAL) => vec![Frame::Ping(1)],
            };
        }
    }

    async fn write(&mut self, frames: Vec<Frame>) -> io::Result<()> {
        let mut buffer = Vec::new();
        for frame in frames {
            self.encoder.encode(&frame, &mut buffer);
        }
        self.socket.write_all(&buffer).await?;
        self.socket.flush().await
    }

    fn frames_for(&mut self, input: TunnelInput) -> Vec<Frame> {
        let (TunnelInput::Send(channel, _) | TunnelInput::Close(channel)) = input;
        let Some(&(stream, _)) = self.channels.iter().find(|(_, open)| *open == channel) else {
            return Vec::new();
        };
        match input {
            TunnelInput::Send(_, data) => data
                .chunks(FRAME_BYTES)
                .map(|part| Frame::Data {
                    stream,
                    data: data.slice_ref(part),
                    fin: false,
                })
                .collect(),
            TunnelInput::Close(_) => {
                self.channels.retain(|(id, _)| *id != stream);
                vec![Frame::Data {
                    stream,
                    data: Bytes::new(),
                    fin: true,
                }]
            }
        }
    }
}

struct TunnelReader {
    socket: ReadHalf<Socket>,
    decoder: Decoder,
    buffer: BytesMut,
    /// The channels that may still bring data.
    channels: OpenChannels,
    /// What the error channel has brought. This is `None` once it has been passed on.
    error_content: Option<BytesMut>,
    to_writer: mpsc::Sender<Frame>,
    _writing: AbortOnDropHandle<io::Result<()>>,
}

impl TunnelReader {
    async fn next(&mut self) -> Result<Option<(TunnelChannel, Bytes)>, Status> {
        while !self.channels.is_empty() {
            let Some(frame) = self
                .decoder
                .decode(&mut self.buffer)
                .map_err(broken_stream)?
            else {
                self.fill_buffer().await;
                continue;
            };
            if let Some(item) = self.handle(frame) {
                return Ok(Some(item));
            }
        }
        let error_content = self.error_content.take();
        Ok(error_content.map(|content| (TunnelChannel::Error, content.freeze())))
    }

    /// A kubelet may just drop the connection once it has sent everything, so a read that fails
    /// counts as the end of every channel.
    async fn fill_buffer(&mut self) {
        self.buffer.reserve(2 * FRAME_BYTES);
        if let Ok(0) | Err(_) = self.socket.read_buf(&mut self.buffer).await {
            self.channels.clear();
        }
    }

    /// Returns the frame's data, if that is to be passed on now.
    fn handle(&mut self, frame: Frame) -> Option<(TunnelChannel, Bytes)> {
        match frame {
            Frame::Data { stream, data, fin } => {
                let &(_, channel) = self.channels.iter().find(|(id, _)| *id == stream)?;
                if fin {
                    self.close(stream);
                }
                if channel == TunnelChannel::Error {
                    let content = self.error_content.as_mut()?;
                    content.extend(data.iter().take(MAX_ERROR_BYTES - content.len()));
                } else if !data.is_empty() {
                    return Some((channel, data));
                }
            }
            Frame::Reset { stream, .. } => self.close(stream),
            // Pings with odd IDs are the answers to ours.
            Frame::Ping(id) if id % 2 == 1 => {}
            Frame::Reply { .. } | Frame::Ping(_) => {
                // The reader never waits for the writer, which may be blocked on the socket.
                let _ = self.to_writer.try_send(frame);
            }
            Frame::Open { .. } | Frame::GoAway => {}
        }
        None
    }

    fn close(&mut self, stream: u32) {
        self.channels.retain(|(id, _)| *id != stream);
    }
}
