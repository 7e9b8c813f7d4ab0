//! The provider's StreamProvider. Exec and attach are relayed to the pod's supervisor, which holds its processes.

use std::os::unix::net::UnixStream;

use farnode_clients::{Hangup, Requests};
use farnode_proto::provider::{
    AttachRequest, ExecRequest, LogsRequest, ProcessStart, StatsResponse,
    process_input::Kind as Input, process_output::Kind as Output,
    stream_provider_client::StreamProviderClient,
};
use farnode_provider_kit::{
    Status, async_trait,
    streams::{Incoming, Outgoing, Streams},
};
use farnode_server::Connection;
use futures::{StreamExt, TryStreamExt, future::ready, stream};
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tokio_util::io::ReaderStream;
use tonic::transport::Channel;

use crate::{backend::Processes, log_reader, stats, supervisor::STREAMS_SOCKET};

const CHUNK_BYTES: usize = 64 << 10;

impl Processes {
    async fn supervisor(
        &self,
        uid: &str,
    ) -> Result<(StreamProviderClient<Channel>, Hangup), Status> {
        self.ledger.held(uid)?;
        let socket = self
            .monitor(uid)?
            .dir
            .with_socket(STREAMS_SOCKET, |path| UnixStream::connect(path));
        let socket = socket
            .and_then(|socket| crate::init::stream(socket.into()))
            .map_err(|_| Status::failed_precondition("the pod is not running"))?;
        let opened = farnode_clients::over(Connection::Right(socket), "localhost").await;
        opened
            .map(|(channel, hangup)| (StreamProviderClient::new(channel), hangup))
            .map_err(|error| Status::unavailable(error.to_string()))
    }
}

/// The outputs among the responses. The connection closes when they are dropped.
fn outputs<T: Send + 'static>(
    responses: tonic::Response<tonic::Streaming<T>>,
    hangup: Hangup,
    output: fn(T) -> Option<Output>,
) -> Outgoing<Output> {
    let outputs = responses.into_inner().try_filter_map(move |response| {
        let _open = &hangup;
        ready(Ok(output(response)))
    });
    outputs.boxed()
}

#[async_trait]
impl Streams for Processes {
    async fn logs(&self, request: LogsRequest) -> Result<Outgoing<Vec<u8>>, Status> {
        let reporter = self.ledger.held(&request.uid)?;
        log_reader::serve(&self.monitor(&request.uid)?.dir, reporter, request).await
    }

    async fn exec(
        &self,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        let (mut client, hangup) = self.supervisor(&start.uid).await?;
        let requests = stream::iter([Input::Start(start)])
            .chain(input)
            .map(|kind| ExecRequest { input: kind.into() });
        Ok(outputs(
            client.exec(Requests(requests.boxed())).await?,
            hangup,
            |response| response.output?.kind,
        ))
    }

    async fn attach(
        &self,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        let (mut client, hangup) = self.supervisor(&start.uid).await?;
        let requests = stream::iter([Input::Start(start)])
            .chain(input)
            .map(|kind| AttachRequest { input: kind.into() });
        Ok(outputs(
            client.attach(Requests(requests.boxed())).await?,
            hangup,
            |response| response.output?.kind,
        ))
    }

    async fn port_forward(
        &self,
        uid: String,
        port: u16,
        mut input: Incoming<Vec<u8>>,
    ) -> Result<Outgoing<Vec<u8>>, Status> {
        if self.ledger.held(&uid)?.read(|pod| pod.stopped) {
            return Err(Status::failed_precondition("the pod is not running"));
        }
        let loopback = [
            std::net::Ipv6Addr::LOCALHOST.into(),
            std::net::Ipv4Addr::LOCALHOST.into(),
        ]
        .map(|ip| std::net::SocketAddr::new(ip, port));
        let socket = TcpStream::connect(&loopback[..]).await.map_err(|error| {
            Status::unavailable(format!("cannot connect to port {port}: {error}"))
        })?;
        let _ = socket.set_nodelay(true);
        let (from_pod, mut to_pod) = socket.into_split();
        let sending = async move {
            while let Some(data) = input.next().await
                && to_pod.write_all(&data).await.is_ok()
            {}
            // Dropping this half is the half-close.
            drop(to_pod);
            std::future::pending::<()>().await;
        };
        // A reset ends the connection as a close does.
        let received = ReaderStream::with_capacity(from_pod, CHUNK_BYTES)
            .filter_map(|read| ready(read.ok().map(|data| Ok(data.to_vec()))));
        Ok(crate::supervisor::beside(received, sending))
    }

    async fn stats(&self, node: &str) -> Result<StatsResponse, Status> {
        let pods = self.ledger.pods_on(node);
        tokio::task::spawn_blocking(move || stats::read(&pods))
            .await
            .map_err(|error| Status::internal(error.to_string()))
    }
}
