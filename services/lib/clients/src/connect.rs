//! One gRPC connection, and deadlines on it.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll},
    time::Duration,
};

use farnode_server::{Address, Backoff, Connection, Io, flags, metrics, text, tls, trace};
use futures::{Stream, stream::BoxStream};
use hyper_util::rt::TokioIo;
use tonic::{
    Response, Status,
    transport::{Channel, Endpoint},
};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tracing::Instrument;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Short, because the time until a restarted peer is noticed counts against its grace.
pub const RECONNECT: Backoff = Backoff::from_millis(25, 500);

static CALLS: LazyLock<metrics::Timings> = LazyLock::new(|| {
    metrics::timings(
        "rpc_client_seconds",
        "The time that a gRPC call of ours took, streams aside",
    )
});

/// Closes a connection when dropped. Dropping its channel does not, while a call is still stuck in sending.
pub struct Hangup(OwnedFd);

impl Drop for Hangup {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }
}

/// A channel that never reconnects, so that all its calls reach one and the same server process.
async fn channel(connection: impl Io + 'static, authority: &str) -> io::Result<Channel> {
    let mut connection = Some(connection);
    let once = tower::service_fn(move |_| {
        let lost = || io::Error::new(io::ErrorKind::NotConnected, "the connection was lost");
        std::future::ready(connection.take().map(TokioIo::new).ok_or_else(lost))
    });
    let endpoint =
        Endpoint::from_shared(format!("http://{authority}")).map_err(io::Error::other)?;
    endpoint
        .connect_with_connector(once)
        .await
        .map_err(io::Error::other)
}

impl Hangup {
    fn of(connection: &Connection) -> io::Result<Self> {
        let socket = match connection {
            Connection::Left(socket) => socket.as_fd(),
            Connection::Right(socket) => socket.as_fd(),
        };
        socket.try_clone_to_owned().map(Self)
    }
}

/// A channel over an open connection, which lasts as long as the [`Hangup`].
pub async fn over(connection: Connection, authority: &str) -> io::Result<(Channel, Hangup)> {
    let hangup = Hangup::of(&connection)?;
    Ok((channel(connection, authority).await?, hangup))
}

/// With TLS, the server must have the `identity`, or a certificate for the address's host.
pub async fn connect(address: &Address, identity: &str) -> Result<Channel, Status> {
    dial(address, identity, |_| Ok(()))
        .await
        .map(|(channel, ())| channel)
}

/// The same, for a connection that lasts as long as the [`Hangup`].
pub async fn connect_owned(address: &Address, identity: &str) -> Result<(Channel, Hangup), Status> {
    dial(address, identity, Hangup::of).await
}

async fn dial<T>(
    address: &Address,
    identity: &str,
    keep: fn(&Connection) -> io::Result<T>,
) -> Result<(Channel, T), Status> {
    let open = async {
        let connection = address.connect().await?;
        let kept = keep(&connection)?;
        let channel = match (connection, address, tls::installed()) {
            (Connection::Left(socket), Address::Tcp { host, .. }, Some(credentials)) => {
                channel(
                    credentials.connect(socket, host, identity).await?,
                    &address.to_string(),
                )
                .await
            }
            (plain, Address::Tcp { .. }, _) => channel(plain, &address.to_string()).await,
            (plain, Address::Unix(_), _) => channel(plain, "localhost").await,
        };
        Ok((channel?, kept))
    };
    let opened: io::Result<_> = tokio::time::timeout(CONNECT_TIMEOUT, open)
        .await
        .map_err(io::Error::from)
        .flatten();
    opened.map_err(|error| {
        Status::unavailable(format!(
            "cannot connect to {address}: {}",
            text::causes(&error)
        ))
    })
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
    // Each request's type is named after its method.
    let method = std::any::type_name::<Q>()
        .rsplit("::")
        .next()
        .unwrap_or_default()
        .trim_end_matches("Request");
    let (began, span) = (tokio::time::Instant::now(), trace::outgoing(method));
    if let Some(parent) =
        farnode_kube::non_empty(trace::header(&span)).and_then(|header| header.parse().ok())
    {
        request.metadata_mut().insert(trace::HEADER, parent);
    }
    let answer = match tokio::time::timeout(deadline, call(request))
        .instrument(span.clone())
        .await
    {
        Ok(Ok(response)) => Ok(response.into_inner()),
        // tonic reports its own timer as CANCELLED.
        Ok(Err(status)) if began.elapsed() < deadline => Err(status),
        _ => Err(late()),
    };
    let code = format!(
        "{:?}",
        answer
            .as_ref()
            .map_or_else(Status::code, |_| tonic::Code::Ok)
    );
    trace::note_outcome(&span, &code, answer.is_err());
    CALLS.observe(&[("method", method), ("code", &code)], began.elapsed());
    answer
}

/// Succeeds if the server's gRPC health check says SERVING for the service, or for "" as a whole.
pub async fn check_health(
    channel: Channel,
    service: &str,
    deadline: Duration,
) -> Result<(), Status> {
    let (mut client, request) = (
        HealthClient::new(channel),
        HealthCheckRequest {
            service: service.to_owned(),
        },
    );
    match within(deadline, request, |request| client.check(request))
        .await?
        .status()
    {
        ServingStatus::Serving => Ok(()),
        other => Err(Status::unavailable(format!(
            "the service is {}",
            other.as_str_name()
        ))),
    }
}

pub async fn is_serving(address: &Address) -> bool {
    async { check_health(connect(address, "").await?, "", CONNECT_TIMEOUT).await }
        .await
        .is_ok()
}
