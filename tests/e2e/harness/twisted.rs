//! A provider that passes every call on to an honest one, and twists the messages on their way.

use std::{any::Any, sync::Arc};

use farnode_clients::Requests;
use farnode_proto::{
    MAX_REQUEST_BYTES,
    provider::{
        node_provider_client::NodeProviderClient, node_provider_server::*,
        object_provider_client::ObjectProviderClient, object_provider_server::*,
        pod_provider_client::PodProviderClient, pod_provider_server::*,
        stream_provider_client::StreamProviderClient, stream_provider_server::*, *,
    },
};
use farnode_server::{Address, Server};
use futures::{StreamExt, stream::BoxStream};
use tonic::{Request, Response, Status, Streaming, transport::Channel};

/// Sees every request and message, and each answer as a `Result`.
pub type Twist = Arc<dyn Fn(&mut dyn Any) + Send + Sync>;

pub fn on<T: 'static>(change: impl Fn(&mut T) + Send + Sync + 'static) -> Twist {
    Arc::new(move |any| any.downcast_mut().into_iter().for_each(&change))
}

#[derive(Clone)]
pub struct Twisted {
    honest: Channel,
    twist: Twist,
}

impl Twisted {
    pub async fn serve(
        address: &Address,
        honest: &Address,
        twist: Twist,
    ) -> tokio::task::JoinHandle<()> {
        let this = Self {
            honest: farnode_clients::connect(honest, "").await.unwrap(),
            twist,
        };
        let server = Server::bind(address)
            .await
            .unwrap()
            .with(NodeProviderServer::new(this.clone()));
        let server = server
            .with(StreamProviderServer::new(this.clone()))
            .with(ObjectProviderServer::new(this.clone()));
        let server =
            server.with(PodProviderServer::new(this).max_decoding_message_size(MAX_REQUEST_BYTES));
        tokio::spawn(async { server.serve().await.unwrap() })
    }

    fn bend<T: 'static>(&self, mut value: T) -> T {
        (self.twist)(&mut value);
        value
    }

    fn one<T: 'static>(&self, request: Request<T>) -> T {
        self.bend(request.into_inner())
    }

    fn many<T: Send + 'static>(&self, requests: Request<Streaming<T>>) -> Requests<T> {
        let this = self.clone();
        Requests(
            requests
                .into_inner()
                .filter_map(async |message| message.ok())
                .map(move |message| this.bend(message))
                .boxed(),
        )
    }

    fn answer<T: 'static>(&self, answer: Reply<T>) -> Reply<T> {
        let answer = answer
            .map(|answer| self.bend(answer.into_inner()))
            .map_err(|status| self.bend(status));
        self.bend(answer).map(Response::new)
    }

    fn stream<T: Send + 'static>(&self, answer: Reply<Streaming<T>>) -> Reply<Stream<T>> {
        let (this, stream) = (
            self.clone(),
            answer.map_err(|status| self.bend(status))?.into_inner(),
        );
        Ok(Response::new(
            stream
                .map(move |message| {
                    this.answer(message.map(Response::new))
                        .map(Response::into_inner)
                })
                .boxed(),
        ))
    }
}

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

macro_rules! relay {
    ($service:ident, $client:ident; $($alias:ident = $item:ty),*; $($method:ident($take:ident $request:ty) $give:ident $reply:ty),*) => {
        #[tonic::async_trait]
        impl $service for Twisted {
            $(type $alias = Stream<$item>;)*
            $(async fn $method(&self, request: Request<$request>) -> Reply<$reply> {
                self.$give($client::new(self.honest.clone()).$method(self.$take(request)).await)
            })*
        }
    };
}

relay!(NodeProvider, NodeProviderClient; WatchNodesStream = WatchNodesResponse;
    get_info(one GetInfoRequest) answer GetInfoResponse,
    ping(one PingRequest) answer PingResponse,
    watch_nodes(one WatchNodesRequest) stream Stream<WatchNodesResponse>);

relay!(PodProvider, PodProviderClient; WatchPodsStream = WatchPodsResponse;
    apply_pod(one ApplyPodRequest) answer ApplyPodResponse,
    stop_pod(one StopPodRequest) answer StopPodResponse,
    remove_pod(one RemovePodRequest) answer RemovePodResponse,
    watch_pods(one WatchPodsRequest) stream Stream<WatchPodsResponse>);

relay!(ObjectProvider, ObjectProviderClient; WatchObjectsStream = WatchObjectsResponse;
    apply_object(one ApplyObjectRequest) answer ApplyObjectResponse,
    delete_object(one DeleteObjectRequest) answer DeleteObjectResponse,
    watch_objects(one WatchObjectsRequest) stream Stream<WatchObjectsResponse>);

relay!(StreamProvider, StreamProviderClient;
    LogsStream = LogsResponse, ExecStream = ExecResponse, AttachStream = AttachResponse, PortForwardStream = PortForwardResponse;
    logs(one LogsRequest) stream Stream<LogsResponse>,
    exec(many Streaming<ExecRequest>) stream Stream<ExecResponse>,
    attach(many Streaming<AttachRequest>) stream Stream<AttachResponse>,
    port_forward(many Streaming<PortForwardRequest>) stream Stream<PortForwardResponse>,
    stats(one StatsRequest) answer StatsResponse);
