//! Serves StreamProvider through a trait whose every method is optional.

use std::sync::Arc;

use farnode_proto::provider::{
    process_input::Kind as Input,
    process_output::Kind as Output,
    stream_provider_server::{StreamProvider, StreamProviderServer},
    *,
};
use farnode_server::GrpcResult;
use futures::{StreamExt, TryStreamExt, future::ready, stream::BoxStream};
use tonic::{Request, Response, Status, Streaming};

/// What a call sends. It is read only as fast as the user reads, and is dropped when the user
/// leaves. An error ends the call with that status.
pub type Outgoing<T> = BoxStream<'static, Result<T, Status>>;

/// What a call receives after its first message. It ends when the caller stops sending, or when the
/// connection breaks.
pub type Incoming<T> = BoxStream<'static, T>;

/// What `kubectl logs`, `exec`, `attach`, `port-forward` and `top` need of a provider.
///
/// Each method fails with `UNIMPLEMENTED` by default, and farnode calls it only if the provider
/// declares its capability. An error's message is shown to the user.
#[tonic::async_trait]
pub trait Streams: Send + Sync + 'static {
    /// A container's stdout and stderr together. [`crate::logs`] can apply the request's options.
    async fn logs(&self, _request: LogsRequest) -> Result<Outgoing<Vec<u8>>, Status> {
        unsupported("logs")
    }

    /// Runs a command in a container. The output must end with the command's exit code.
    async fn exec(
        &self,
        _start: ProcessStart,
        _input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        unsupported("exec")
    }

    /// Connects to a container's own process. The output may end without an exit code.
    async fn attach(
        &self,
        _start: ProcessStart,
        _input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        unsupported("attach")
    }

    /// Carries one TCP connection to a port of a pod. The port is never 0.
    async fn port_forward(
        &self,
        _uid: String,
        _port: u16,
        _input: Incoming<Vec<u8>>,
    ) -> Result<Outgoing<Vec<u8>>, Status> {
        unsupported("port-forward")
    }

    /// The CPU time and memory that a node and its containers use.
    async fn stats(&self, _node: &str) -> Result<StatsResponse, Status> {
        unsupported("stats")
    }

    /// How often the probes of a node's pods have passed and failed. It is asked only of a provider
    /// with stats, and by default there are no counts.
    async fn probe_counts(&self, _node: &str) -> Result<Vec<ProbeCount>, Status> {
        Ok(Vec::new())
    }
}

fn unsupported<T>(feature: &str) -> Result<T, Status> {
    let message = format!("this provider does not support {feature}");
    Err(Status::unimplemented(message))
}

/// Passes each call to a [`Streams`]. An invalid first message fails with `INVALID_ARGUMENT`.
pub struct StreamsAdapter {
    streams: Arc<dyn Streams>,
}

/// StreamProvider by itself, for a server that is not a whole provider. [`mount`](crate::mount)
/// includes it.
pub fn service(streams: Arc<dyn Streams>) -> StreamProviderServer<StreamsAdapter> {
    StreamProviderServer::new(StreamsAdapter { streams })
}

#[tonic::async_trait]
impl StreamProvider for StreamsAdapter {
    type AttachStream = Outgoing<AttachResponse>;
    type ExecStream = Outgoing<ExecResponse>;
    type LogsStream = Outgoing<LogsResponse>;
    type PortForwardStream = Outgoing<PortForwardResponse>;

    async fn logs(&self, request: Request<LogsRequest>) -> GrpcResult<Self::LogsStream> {
        let output = self.streams.logs(request.into_inner()).await?;
        let responses = output.map_ok(|data| LogsResponse { data });
        Ok(Response::new(responses.boxed()))
    }

    async fn exec(
        &self,
        requests: Request<Streaming<ExecRequest>>,
    ) -> GrpcResult<Self::ExecStream> {
        let (start, input) = split_start(requests, |request| request.input).await?;
        let output = self.streams.exec(start, input).await?;
        let responses = output.map_ok(|kind| ExecResponse {
            output: kind.into(),
        });
        Ok(Response::new(responses.boxed()))
    }

    async fn attach(
        &self,
        requests: Request<Streaming<AttachRequest>>,
    ) -> GrpcResult<Self::AttachStream> {
        let (start, input) = split_start(requests, |request| request.input).await?;
        let output = self.streams.attach(start, input).await?;
        let responses = output.map_ok(|kind| AttachResponse {
            output: kind.into(),
        });
        Ok(Response::new(responses.boxed()))
    }

    async fn port_forward(
        &self,
        requests: Request<Streaming<PortForwardRequest>>,
    ) -> GrpcResult<Self::PortForwardStream> {
        let mut requests = until_error(requests);
        let first = requests.next().await.unwrap_or_default();
        let Ok(port @ 1..) = u16::try_from(first.port) else {
            return Err(Status::invalid_argument(
                "the first message must name a port from 1 to 65535",
            ));
        };

        let input = requests.map(|request| request.data).boxed();
        let output = self.streams.port_forward(first.uid, port, input).await?;
        let responses = output.map_ok(|data| PortForwardResponse { data });
        Ok(Response::new(responses.boxed()))
    }

    async fn stats(&self, request: Request<StatsRequest>) -> GrpcResult<StatsResponse> {
        let request = request.into_inner();
        if !request.probes_only {
            return Ok(Response::new(self.streams.stats(&request.node_name).await?));
        }
        Ok(Response::new(StatsResponse {
            probes: self.streams.probe_counts(&request.node_name).await?,
            ..Default::default()
        }))
    }
}

/// A call's messages, until they end or the connection breaks.
fn until_error<T: Send + 'static>(requests: Request<Streaming<T>>) -> Incoming<T> {
    requests
        .into_inner()
        .take_while(|message| ready(message.is_ok()))
        .filter_map(|message| ready(message.ok()))
        .boxed()
}

/// Splits the messages of an exec or attach into its start and the input that follows.
async fn split_start<T: Send + 'static>(
    requests: Request<Streaming<T>>,
    input_of: fn(T) -> Option<ProcessInput>,
) -> Result<(ProcessStart, Incoming<Input>), Status> {
    let mut inputs = until_error(requests)
        .filter_map(move |message| ready(input_of(message).and_then(|input| input.kind)))
        .boxed();
    match inputs.next().await {
        Some(Input::Start(start)) => Ok((start, inputs)),
        _ => Err(Status::invalid_argument(
            "the first message must be the start",
        )),
    }
}

// A released name.
#[doc(hidden)]
pub use StreamsAdapter as Service;
