//! One gRPC connection, and deadlines on it.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use farnode_server::{Address, Backoff, Connection, flags, text};
use futures::{Stream, stream::BoxStream};
use hyper_util::rt::TokioIo;
use tonic::{
    Response, Status,
    transport::{Channel, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Short, because the time until a restarted peer is noticed counts against its grace.
pub const RECONNECT: Backoff = Backoff::from_millis(25, 500);

/// Closes a connection when dropped. Dropping its channel does not, while a call is still stuck in sending.
pub struct Hangup(OwnedFd);

impl Drop for Hangup {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }
}

/// A channel that never reconnects, so that all its calls reach one and the same server process.
async fn channel(connection: Connection, authority: &str) -> io::Result<Channel> {
    let mut connection = Some(connection);
    let once = tower::service_fn(move |_| {
        let lost = || io::Error::new(io::ErrorKind::NotConnected, "the connection was lost");
        std::future::ready(connection.take().map(TokioIo::new).ok_or_else(lost))
    });
    let endpoint = Endpoint::from_shared(format!("http://{authority}")).map_err(io::Error::other)?;
    endpoint.connect_with_connector(once).await.map_err(io::Error::other)
}

/// A channel over an open connection, which lasts as long as the [`Hangup`].
pub async fn over(connection: Connection, authority: &str) -> io::Result<(Channel, Hangup)> {
    let socket = match &connection {
        Connection::Left(socket) => socket.as_fd(),
        Connection::Right(socket) => socket.as_fd(),
    };
    let hangup = Hangup(socket.try_clone_to_owned()?);
    Ok((channel(connection, authority).await?, hangup))
}

pub async fn connect(address: &Address) -> Result<Channel, Status> {
    dial(address, |connection, authority| async move { channel(connection, &authority).await }).await
}

pub async fn dial<T, F>(address: &Address, wrap: impl FnOnce(Connection, String) -> F) -> Result<T, Status>
where
    F: Future<Output = io::Result<T>>,
{
    let authority = if let Address::Tcp { .. } = address { address.to_string() } else { "localhost".to_owned() };
    let opened = tokio::time::timeout(CONNECT_TIMEOUT, async { wrap(address.connect().await?, authority).await });
    let opened = opened.await.map_err(io::Error::from).flatten();
    opened.map_err(|error| Status::unavailable(format!("cannot connect to {address}: {}", text::causes(&error))))
}

/// The requests of a streaming call. Handed a `BoxStream` itself, tonic makes a future that rustc cannot prove `Send`.
pub struct Requests<T>(pub BoxStream<'static, T>);

impl<T> Stream for Requests<T> {
    type Item = T;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        self.0.as_mut().poll_next(context)
    }
}

/// Makes a call under a deadline, which the server is told too.
pub async fn within<Q, R, F>(
    deadline: Duration,
    request: Q,
    call: impl FnOnce(tonic::Request<Q>) -> F,
) -> Result<R, Status>
where
    F: Future<Output = Result<Response<R>, Status>>,
{
    let late = || Status::deadline_exceeded(format!("no answer within {}", flags::show(deadline)));
    let mut request = tonic::Request::new(request);
    request.set_timeout(deadline);
    let began = tokio::time::Instant::now();
    match tokio::time::timeout(deadline, call(request)).await {
        Ok(Ok(response)) => Ok(response.into_inner()),
        // tonic reports its own timer as CANCELLED.
        Ok(Err(status)) if began.elapsed() < deadline => Err(status),
        _ => Err(late()),
    }
}

/// Succeeds if the server's gRPC health check says SERVING for the service, or for "" as a whole.
pub async fn check_health(address: &Address, service: &str, deadline: Duration) -> Result<(), Status> {
    let (mut client, request) =
        (HealthClient::new(connect(address).await?), HealthCheckRequest { service: service.to_owned() });
    match within(deadline, request, |request| client.check(request)).await?.status() {
        ServingStatus::Serving => Ok(()),
        other => Err(Status::unavailable(format!("the service is {}", other.as_str_name()))),
    }
}

pub async fn is_serving(address: &Address) -> bool {
    check_health(address, "", CONNECT_TIMEOUT).await.is_ok()
}
