//! Passes calls on to a pod's supervisor, which holds its processes and its network.

use std::time::Duration;

use farnode_clients::{Hangup, Requests};
use farnode_proto::provider::{
    AttachRequest, ExecRequest, PodStatus, PortForwardRequest, ProbeCount, ProcessStart,
    StatsRequest, StatsResponse, process_input::Kind as Input, process_output::Kind as Output,
    stream_provider_client::StreamProviderClient,
};
use farnode_provider_kit::{
    Status,
    streams::{Incoming, Outgoing},
};
use farnode_server::Connection;
use futures::{StreamExt, TryStreamExt, future, stream};
use tonic::transport::Channel;

use super::launcher::Usages;
use crate::{files, state::PodDir};

/// A supervisor that takes longer is left out of the node's stats.
const STATS_TIMEOUT: Duration = Duration::from_secs(3);

async fn connect(dir: &PodDir) -> Result<(StreamProviderClient<Channel>, Hangup), Status> {
    let Ok(Some(socket)) = files::connect(&dir.streams_socket()) else {
        return Err(Status::failed_precondition("the pod is not running"));
    };
    let opened = farnode_clients::over(Connection::Right(socket), "localhost").await;
    let (channel, hangup) = opened.map_err(|error| Status::unavailable(error.to_string()))?;
    Ok((StreamProviderClient::new(channel), hangup))
}

/// The stream of what `content` takes out of each response. The connection closes when that stream
/// is dropped.
fn contents<R: Send + 'static, T: Send + 'static>(
    responses: tonic::Response<tonic::Streaming<R>>,
    hangup: Hangup,
    content: fn(R) -> Option<T>,
) -> Outgoing<T> {
    let contents = responses.into_inner().try_filter_map(move |response| {
        // The closure owns the connection.
        let _owned = &hangup;
        future::ready(Ok(content(response)))
    });
    contents.boxed()
}

pub(super) async fn exec(
    dir: &PodDir,
    start: ProcessStart,
    input: Incoming<Input>,
) -> Result<Outgoing<Output>, Status> {
    let (mut client, hangup) = connect(dir).await?;
    let requests = stream::iter([Input::Start(start)])
        .chain(input)
        .map(|kind| ExecRequest { input: kind.into() });
    let responses = client.exec(Requests(requests.boxed())).await?;
    Ok(contents(responses, hangup, |response| {
        response.output?.kind
    }))
}

pub(super) async fn attach(
    dir: &PodDir,
    start: ProcessStart,
    input: Incoming<Input>,
) -> Result<Outgoing<Output>, Status> {
    let (mut client, hangup) = connect(dir).await?;
    let requests = stream::iter([Input::Start(start)])
        .chain(input)
        .map(|kind| AttachRequest { input: kind.into() });
    let responses = client.attach(Requests(requests.boxed())).await?;
    Ok(contents(responses, hangup, |response| {
        response.output?.kind
    }))
}

/// Has the supervisor connect to a port in its pod's network. Fails with FAILED_PRECONDITION if the
/// pod has no supervisor.
pub async fn port_forward(
    dir: &PodDir,
    port: u16,
    input: Incoming<Vec<u8>>,
) -> Result<Outgoing<Vec<u8>>, Status> {
    let (mut client, hangup) = connect(dir).await?;
    let first = PortForwardRequest {
        port: port.into(),
        ..Default::default()
    };
    let rest = input.map(|data| PortForwardRequest {
        data,
        ..Default::default()
    });
    let responses = client
        .port_forward(Requests(stream::iter([first]).chain(rest).boxed()))
        .await?;
    Ok(contents(responses, hangup, |response| Some(response.data)))
}

/// Asks each pod's supervisor what its containers use. A pod whose supervisor does not answer is
/// left out.
pub async fn usages(pods: Vec<(PodDir, PodStatus)>) -> Usages {
    let answers = future::join_all(
        pods.iter()
            .map(|(dir, _)| stats(dir, StatsRequest::default())),
    )
    .await;

    let mut usages = Usages::new();
    for ((_, pod), answer) in pods.iter().zip(answers) {
        let Some(stats) = answer else {
            continue;
        };
        for container in stats.containers {
            if let Some(usage) = container.usage {
                usages.insert((pod.uid.clone(), container.name), usage);
            }
        }
    }
    usages
}

/// Asks a pod's supervisor for the counts of its probes. There are none if it does not answer.
pub(super) async fn probe_counts(dir: PodDir, uid: String) -> Vec<ProbeCount> {
    let request = StatsRequest {
        probes_only: true,
        ..Default::default()
    };
    let mut counts = stats(&dir, request).await.unwrap_or_default().probes;
    for count in &mut counts {
        count.uid.clone_from(&uid);
    }
    counts
}

async fn stats(dir: &PodDir, request: StatsRequest) -> Option<StatsResponse> {
    let (mut client, _hangup) = connect(dir).await.ok()?;
    let call = client.stats(request);
    let in_time = tokio::time::timeout(STATS_TIMEOUT, call).await.ok()?;
    Some(in_time.ok()?.into_inner())
}
