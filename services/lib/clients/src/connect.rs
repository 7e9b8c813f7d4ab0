//! One gRPC connection, and deadlines on it.

use std::{io, time::Duration};

use farnode_server::{Address, Backoff, flags, text};
use hyper_util::rt::TokioIo;
use tonic::{
    Response, Status,
    transport::{Channel, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Short, because the time until a restarted peer is noticed counts against its grace.
pub const RECONNECT: Backoff = Backoff::from_millis(25, 500);

/// Opens a channel that never reconnects, so that all its calls reach one and the same server process.
pub async fn connect(address: &Address) -> Result<Channel, Status> {
    let opened = async {
        let mut connection = Some(address.connect().await?);
        let once = tower::service_fn(move |_| {
            let lost = || io::Error::new(io::ErrorKind::NotConnected, "the connection was lost");
            std::future::ready(connection.take().map(TokioIo::new).ok_or_else(lost))
        });
        let authority = if let Address::Tcp { .. } = address { address.to_string() } else { "localhost".to_owned() };
        let endpoint = Endpoint::from_shared(format!("http://{authority}")).map_err(io::Error::other)?;
        endpoint.connect_with_connector(once).await.map_err(io::Error::other)
    };
    let opened = tokio::time::timeout(CONNECT_TIMEOUT, opened).await.map_err(io::Error::from).flatten();
    opened.map_err(|error| Status::unavailable(format!("cannot connect to {address}: {}", text::causes(&error))))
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
