//! Asks a server whether it is ready, by gRPC's health check.

use std::time::Duration;

use farnode_server::Address;
use tonic::{Status, transport::Channel};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::{
    call::call_with_deadline,
    connect::{CONNECT_TIMEOUT, connect},
};

/// Succeeds if the server says SERVING for the `service`, which is empty for the server as a whole.
/// Any other answer is UNAVAILABLE.
pub async fn check_health(
    channel: Channel,
    service: &str,
    deadline: Duration,
) -> Result<(), Status> {
    let mut client = HealthClient::new(channel);
    let request = HealthCheckRequest {
        service: service.to_owned(),
    };
    let response = call_with_deadline(deadline, request, |request| client.check(request)).await?;
    match response.status() {
        ServingStatus::Serving => Ok(()),
        other => Err(Status::unavailable(format!(
            "the service is {}",
            other.as_str_name()
        ))),
    }
}

/// Whether a new connection reaches a server that is ready. Any failure counts as no.
pub async fn is_serving(address: &Address) -> bool {
    let Ok(channel) = connect(address, "").await else {
        return false;
    };
    check_health(channel, "", CONNECT_TIMEOUT).await.is_ok()
}
