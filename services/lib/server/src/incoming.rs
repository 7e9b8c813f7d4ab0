//! Accepts the connections of a gRPC server, and finds out who is at their other end.

use std::{
    convert::Infallible,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{Stream, StreamExt, stream};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tonic::transport::server::Connected;

use crate::tls;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKES_AT_ONCE: usize = 512;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// In the extensions of a request whose peer has a valid certificate, but no identity that the server allows.
#[derive(Clone, Copy, PartialEq)]
pub struct Stranger(pub bool);

pub struct Accepted(Box<dyn Io>, Stranger);

pub fn over_tcp(
    listener: TcpListener,
    allowed: Arc<[String]>,
) -> impl Stream<Item = Result<Accepted, Infallible>> {
    let sockets = stream::unfold(listener, async |listener| {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => return Some((socket, listener)),
                // Out of file descriptors, most likely, which passes.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    });
    let greeted = sockets
        .map(move |socket| greet(socket, allowed.clone()))
        .buffer_unordered(HANDSHAKES_AT_ONCE);
    greeted.filter_map(async |accepted| {
        accepted
            .inspect_err(|error| tracing::debug!(%error, "refused a connection"))
            .ok()
            .map(Ok)
    })
}

async fn greet(socket: TcpStream, allowed: Arc<[String]>) -> io::Result<Accepted> {
    socket.set_nodelay(true)?;
    let Some(credentials) = tls::installed() else {
        return Ok(Accepted(Box::new(socket), Stranger(false)));
    };
    let (stream, is_allowed) =
        timeout(HANDSHAKE_TIMEOUT, credentials.accept(socket, &allowed)).await??;
    Ok(Accepted(Box::new(stream), Stranger(!is_allowed)))
}

impl Connected for Accepted {
    type ConnectInfo = Stranger;

    fn connect_info(&self) -> Stranger {
        self.1
    }
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
