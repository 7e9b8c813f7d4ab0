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

/// Any two-way stream of bytes, such as a socket with or without TLS.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Whether a connection's peer may call. tonic puts it into the extensions of each request.
#[derive(Clone, Copy, PartialEq)]
pub enum PeerAccess {
    Allowed,
    /// The peer has a valid certificate, but no identity that the server allows. Its connection is
    /// kept, so that each call can be told why it is refused.
    Denied,
}

pub struct AcceptedConnection {
    stream: Box<dyn Io>,
    access: PeerAccess,
}

/// The listener's connections, after their TLS handshakes if this process uses TLS. It never ends,
/// and leaves out a connection whose handshake fails.
pub fn over_tcp(
    listener: TcpListener,
    allowed: Arc<[String]>,
) -> impl Stream<Item = Result<AcceptedConnection, Infallible>> {
    let sockets = stream::unfold(listener, async |listener| {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => return Some((socket, listener)),
                // The process has most likely run out of file descriptors, and will get some back.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    });
    let handshakes = sockets
        .map(move |socket| handshake(socket, allowed.clone()))
        .buffer_unordered(HANDSHAKES_AT_ONCE);
    handshakes.filter_map(async |outcome| match outcome {
        Ok(connection) => Some(Ok(connection)),
        Err(error) => {
            tracing::debug!(%error, "refused a connection");
            None
        }
    })
}

async fn handshake(socket: TcpStream, allowed: Arc<[String]>) -> io::Result<AcceptedConnection> {
    socket.set_nodelay(true)?;
    let Some(credentials) = tls::installed() else {
        return Ok(AcceptedConnection {
            stream: Box::new(socket),
            access: PeerAccess::Allowed,
        });
    };

    let (stream, is_allowed) =
        timeout(HANDSHAKE_TIMEOUT, credentials.accept(socket, &allowed)).await??;
    let access = if is_allowed {
        PeerAccess::Allowed
    } else {
        PeerAccess::Denied
    };
    Ok(AcceptedConnection {
        stream: Box::new(stream),
        access,
    })
}

impl Connected for AcceptedConnection {
    type ConnectInfo = PeerAccess;

    fn connect_info(&self) -> PeerAccess {
        self.access
    }
}

impl AsyncRead for AcceptedConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for AcceptedConnection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
