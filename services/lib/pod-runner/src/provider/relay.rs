//! Passes calls on to a pod's supervisor, which holds its processes and its network.

use std::{collections::HashMap, path::Path, time::Duration};

use farnode_clients::{Hangup, Requests};
use farnode_proto::provider::{
    AttachRequest, ExecRequest, PodStatus, PortForwardRequest, ProbeCount, ProcessStart,
    StatsRequest, StatsResponse, Usage, process_input::Kind as Input,
    process_output::Kind as Output, stream_provider_client::StreamProviderClient,
};
use farnode_provider_kit::{
    Status,
    streams::{Incoming, Outgoing},
};
use farnode_server::Connection;
use futures::{StreamExt, TryStreamExt, future, stream};
use tokio::net::UnixStream;
use tonic::transport::Channel;

use crate::{files, state::PodDir};

/// What containers use, by their pod's UID and their name.
pub type Usages = HashMap<(String, String), Usage>;

/// A supervisor that takes longer is left out of the node's stats.
const STATS_TIMEOUT: Duration = Duration::from_secs(3);

/// Connects to a supervisor on this machine. Fails with FAILED_PRECONDITION if the pod has none.
pub(super) fn dial(dir: &PodDir) -> Result<UnixStream, Status> {
    let socket = files::connect(&dir.streams_socket()).ok().flatten();
    socket.ok_or_else(|| Status::failed_precondition("the pod is not running"))
}

async fn connect(socket: UnixStream) -> Result<(StreamProviderClient<Channel>, Hangup), Status> {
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
    socket: UnixStream,
    start: ProcessStart,
    input: Incoming<Input>,
) -> Result<Outgoing<Output>, Status> {
    let (mut client, hangup) = connect(socket).await?;
    let requests = stream::iter([Input::Start(start)])
        .chain(input)
        .map(|kind| ExecRequest { input: kind.into() });
    let responses = client.exec(Requests(requests.boxed())).await?;
    Ok(contents(responses, hangup, |response| {
        response.output?.kind
    }))
}

pub(super) async fn attach(
    socket: UnixStream,
    start: ProcessStart,
    input: Incoming<Input>,
) -> Result<Outgoing<Output>, Status> {
    let (mut client, hangup) = connect(socket).await?;
    let requests = stream::iter([Input::Start(start)])
        .chain(input)
        .map(|kind| AttachRequest { input: kind.into() });
    let responses = client.attach(Requests(requests.boxed())).await?;
    Ok(contents(responses, hangup, |response| {
        response.output?.kind
    }))
}

/// Has the supervisor connect to a port in its pod's network.
pub(super) async fn port_forward(
    socket: UnixStream,
    port: u16,
    input: Incoming<Vec<u8>>,
) -> Result<Outgoing<Vec<u8>>, Status> {
    let (mut client, hangup) = connect(socket).await?;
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
    let ask = async |dir: &PodDir| stats(&dir.streams_socket(), StatsRequest::default()).await;
    let answers = future::join_all(pods.iter().map(|(dir, _)| ask(dir))).await;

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

/// Asks the supervisor at a socket of this machine for the counts of its probes. There are none if
/// it does not answer.
pub async fn probe_counts(socket: &Path) -> Vec<ProbeCount> {
    let request = StatsRequest {
        probes_only: true,
        ..Default::default()
    };
    stats(socket, request).await.unwrap_or_default().probes
}

/// Asks the supervisor at a socket of this machine for its stats. `None` if it does not answer.
pub async fn stats(socket: &Path, request: StatsRequest) -> Option<StatsResponse> {
    let (mut client, _hangup) = connect(files::connect(socket).ok()??).await.ok()?;
    let call = client.stats(request);
    let in_time = tokio::time::timeout(STATS_TIMEOUT, call).await.ok()?;
    Some(in_time.ok()?.into_inner())
}
