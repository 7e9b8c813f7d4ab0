//! StreamProvider behind a trait whose every call is optional.

use std::sync::Arc;

use farnode_proto::provider::{
    process_input::Kind as Input,
    process_output::Kind as Output,
    stream_provider_server::{StreamProvider, StreamProviderServer},
    *,
};
use futures::{StreamExt, TryStreamExt, future::ready, stream::BoxStream};
use tonic::{Request, Response, Status, Streaming};

/// What a call sends. Dropping it means that the user has left.
pub type Outgoing<T> = BoxStream<'static, Result<T, Status>>;

/// What a call receives after its start.
pub type Incoming<T> = BoxStream<'static, T>;

fn lacking<T>(feature: &str) -> Result<T, Status> {
    Err(Status::unimplemented(format!(
        "this provider does not support {feature}"
    )))
}

#[tonic::async_trait]
pub trait Streams: Send + Sync + 'static {
    async fn logs(&self, _request: LogsRequest) -> Result<Outgoing<Vec<u8>>, Status> {
        lacking("logs")
    }

    async fn exec(
        &self,
        _start: ProcessStart,
        _input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        lacking("exec")
    }

    async fn attach(
        &self,
        _start: ProcessStart,
        _input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        lacking("attach")
    }

    async fn port_forward(
        &self,
        _uid: String,
        _port: u16,
        _input: Incoming<Vec<u8>>,
    ) -> Result<Outgoing<Vec<u8>>, Status> {
        lacking("port-forward")
    }

    async fn stats(&self, _node: &str) -> Result<StatsResponse, Status> {
        lacking("stats")
    }
}

pub struct Service(Arc<dyn Streams>);

pub fn service(streams: Arc<dyn Streams>) -> StreamProviderServer<Service> {
    StreamProviderServer::new(Service(streams))
}

/// The messages up to the end of the requests, or up to the break of the connection.
fn until_error<T: Send + 'static>(requests: Request<Streaming<T>>) -> Incoming<T> {
    requests
        .into_inner()
        .take_while(|message| ready(message.is_ok()))
        .filter_map(|message| ready(message.ok()))
        .boxed()
}

async fn begin<T: Send + 'static>(
    requests: Request<Streaming<T>>,
    input: fn(T) -> Option<ProcessInput>,
) -> Result<(ProcessStart, Incoming<Input>), Status> {
    let mut inputs = until_error(requests)
        .filter_map(move |message| ready(input(message).and_then(|input| input.kind)))
        .boxed();
    match inputs.next().await {
        Some(Input::Start(start)) => Ok((start, inputs)),
        _ => Err(Status::invalid_argument(
            "the first message must be the start",
        )),
    }
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl StreamProvider for Service {
    type AttachStream = Outgoing<AttachResponse>;
    type ExecStream = Outgoing<ExecResponse>;
    type LogsStream = Outgoing<LogsResponse>;
    type PortForwardStream = Outgoing<PortForwardResponse>;

    async fn logs(&self, request: Request<LogsRequest>) -> Reply<Self::LogsStream> {
        Ok(Response::new(
            self.0
                .logs(request.into_inner())
                .await?
                .map_ok(|data| LogsResponse { data })
                .boxed(),
        ))
    }

    async fn exec(&self, requests: Request<Streaming<ExecRequest>>) -> Reply<Self::ExecStream> {
        let (start, input) = begin(requests, |request| request.input).await?;
        Ok(Response::new(
            self.0
                .exec(start, input)
                .await?
                .map_ok(|kind| ExecResponse {
                    output: kind.into(),
                })
                .boxed(),
        ))
    }

    async fn attach(
        &self,
        requests: Request<Streaming<AttachRequest>>,
    ) -> Reply<Self::AttachStream> {
        let (start, input) = begin(requests, |request| request.input).await?;
        Ok(Response::new(
            self.0
                .attach(start, input)
                .await?
                .map_ok(|kind| AttachResponse {
                    output: kind.into(),
                })
                .boxed(),
        ))
    }

    async fn port_forward(
        &self,
        requests: Request<Streaming<PortForwardRequest>>,
    ) -> Reply<Self::PortForwardStream> {
        let mut requests = until_error(requests);
        let first = requests.next().await.unwrap_or_default();
        let port = u16::try_from(first.port).ok().filter(|port| *port > 0);
        let port = port.ok_or_else(|| {
            Status::invalid_argument("the first message must name a port from 1 to 65535")
        })?;
        let output = self
            .0
            .port_forward(
                first.uid,
                port,
                requests.map(|request| request.data).boxed(),
            )
            .await?;
        Ok(Response::new(
            output.map_ok(|data| PortForwardResponse { data }).boxed(),
        ))
    }

    async fn stats(&self, request: Request<StatsRequest>) -> Reply<StatsResponse> {
        self.0
            .stats(&request.get_ref().node_name)
            .await
            .map(Response::new)
    }
}
