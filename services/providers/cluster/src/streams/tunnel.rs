//! The client's side of a SPDY connection. Every kubelet speaks it, and unlike the older WebSocket protocols it can
//! close one direction.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use farnode_kube::ApiError;
use farnode_kubelet_api::spdy::codec::{Decoder, Encoder, Frame};
use farnode_provider_kit::{
    Status,
    streams::{Incoming, Outgoing},
};
use futures::{StreamExt, stream};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use kube::{Client, client::Body};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf},
    sync::mpsc,
};
use tokio_util::task::AbortOnDropHandle;

use super::{broken, refusal};

/// So that a load balancer in front of the remote does not take a quiet terminal for dead.
const PING_INTERVAL: Duration = Duration::from_secs(15);

const FRAME_BYTES: usize = 32 << 10;
const MAX_ERROR_BYTES: usize = 16 << 10;

/// A stream's kind.
type Kind = &'static str;

/// Opens a stream of each kind. In `input`, `None` closes one. What the "error" stream says comes last, whole, and
/// also if it is nothing.
pub async fn open(
    client: &Client,
    path: &str,
    protocol: &str,
    kinds: &[Kind],
    headers: &[(&str, String)],
    input: Incoming<(Kind, Option<Bytes>)>,
) -> Result<Outgoing<(Kind, Bytes)>, Status> {
    let request = http::Request::post(path)
        .header("connection", "Upgrade")
        .header("upgrade", "SPDY/3.1")
        .header("x-stream-protocol-version", protocol);
    let response = client
        .send(request.body(Body::empty()).map_err(broken)?)
        .await
        .map_err(|error| refusal(error.into()))?;
    if response.status() != http::StatusCode::SWITCHING_PROTOCOLS {
        let (code, body) = (
            Some(response.status().as_u16()),
            response
                .into_body()
                .collect_bytes()
                .await
                .unwrap_or_default(),
        );
        let message = serde_json::from_slice::<kube::core::Status>(&body).map_or_else(
            |_| String::from_utf8_lossy(&body).into(),
            |status| status.message,
        );
        return Err(refusal(ApiError {
            code,
            message: farnode_server::text::one_line(&message),
        }));
    }
    let (socket, output) = tokio::io::split(TokioIo::new(
        hyper::upgrade::on(response).await.map_err(broken)?,
    ));
    let streams: Vec<_> = (1..).step_by(2).zip(kinds.iter().copied()).collect();
    let openings = streams.iter().map(|(id, kind)| {
        let headers = headers
            .iter()
            .map(|(name, value)| (name.to_string(), value.clone()));
        Frame::Open {
            stream: *id,
            headers: headers
                .chain([("streamtype".to_owned(), kind.to_string())])
                .collect(),
            fin: false,
        }
    });
    let (heard, hearing) = mpsc::channel(16);
    let writer = AbortOnDropHandle::new(tokio::spawn(write(
        output,
        openings.collect(),
        streams.clone(),
        hearing,
        input,
    )));
    let open = streams
        .into_iter()
        .filter(|(_, kind)| !["stdin", "resize"].contains(kind))
        .collect();
    let reader = Reader {
        socket,
        decoder: Decoder::default(),
        buffer: BytesMut::new(),
        open,
        said: Some(BytesMut::new()),
        heard,
        _writer: writer,
    };
    Ok(stream::try_unfold(reader, async |mut reader| {
        Ok(reader.next().await?.map(|item| (item, reader)))
    })
    .boxed())
}

async fn write(
    mut output: WriteHalf<TokioIo<Upgraded>>,
    openings: Vec<Frame>,
    mut streams: Vec<(u32, Kind)>,
    mut hearing: mpsc::Receiver<Frame>,
    input: Incoming<(Kind, Option<Bytes>)>,
) -> std::io::Result<()> {
    let (mut encoder, mut input, mut openings) = (
        Encoder::default(),
        input.chain(stream::pending()),
        openings.into_iter(),
    );
    // Each stream is opened once the one before has been accepted, and data waits for the last.
    let (mut frames, mut opening) = (Vec::from_iter(openings.next()), true);
    loop {
        let mut buffer = Vec::new();
        frames
            .drain(..)
            .for_each(|frame| encoder.encode(&frame, &mut buffer));
        output.write_all(&buffer).await?;
        output.flush().await?;
        tokio::select! {
            Some(frame) = hearing.recv() => match frame {
                Frame::Reply { .. } => {
                    frames.extend(openings.next());
                    opening = !frames.is_empty();
                }
                ping => frames.push(ping),
            },
            Some((kind, data)) = input.next(), if !opening => {
                let Some(&(stream, _)) = streams.iter().find(|(_, open)| *open == kind) else { continue };
                match data {
                    Some(data) => frames.extend(data.chunks(FRAME_BYTES).map(|part| Frame::Data { stream, data: data.slice_ref(part), fin: false })),
                    None => {
                        frames.push(Frame::Data { stream, data: Bytes::new(), fin: true });
                        streams.retain(|(_, open)| *open != kind);
                    }
                }
            }
            () = tokio::time::sleep(PING_INTERVAL) => frames.push(Frame::Ping(1)),
        }
    }
}

struct Reader {
    socket: ReadHalf<TokioIo<Upgraded>>,
    decoder: Decoder,
    buffer: BytesMut,
    /// The streams that may still bring something.
    open: Vec<(u32, Kind)>,
    /// `None` once it has been passed on.
    said: Option<BytesMut>,
    heard: mpsc::Sender<Frame>,
    _writer: AbortOnDropHandle<std::io::Result<()>>,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<(Kind, Bytes)>, Status> {
        while !self.open.is_empty() {
            match self.decoder.decode(&mut self.buffer).map_err(broken)? {
                None => {
                    self.buffer.reserve(2 * FRAME_BYTES);
                    // A kubelet may drop the connection with no farewell once it has said all.
                    if self
                        .socket
                        .read_buf(&mut self.buffer)
                        .await
                        .unwrap_or_default()
                        == 0
                    {
                        self.open.clear();
                    }
                }
                Some(Frame::Data { stream, data, fin }) => {
                    let kind = self
                        .open
                        .iter()
                        .find(|(id, _)| *id == stream)
                        .map(|(_, kind)| *kind);
                    self.open.retain(|(id, _)| !fin || *id != stream);
                    match (kind, &mut self.said) {
                        (Some("error"), Some(said)) => {
                            said.extend(data.iter().take(MAX_ERROR_BYTES - said.len()))
                        }
                        (Some(kind), _) if !data.is_empty() => return Ok(Some((kind, data))),
                        _ => {}
                    }
                }
                Some(Frame::Reset { stream, .. }) => self.open.retain(|(id, _)| *id != stream),
                // Odd pings are the echoes of ours.
                Some(Frame::Ping(id)) if id % 2 == 1 => {}
                Some(frame @ (Frame::Reply { .. } | Frame::Ping(_))) => {
                    drop(self.heard.try_send(frame))
                }
                Some(Frame::Open { .. } | Frame::GoAway) => {}
            }
        }
        Ok(self.said.take().map(|said| ("error", said.freeze())))
    }
}
