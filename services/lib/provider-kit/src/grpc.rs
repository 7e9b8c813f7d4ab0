//! NodeProvider, PodProvider and ObjectProvider over a ledger and a back end.

use std::sync::Arc;

use farnode_proto::provider::{
    node_provider_server::NodeProvider, object_provider_server::ObjectProvider,
    pod_provider_server::PodProvider, *,
};
use farnode_server::{
    feed::{Batch, Change, Feed, Item},
    text::one_line,
    trace,
};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tonic::{Request, Response, Status};
use tracing::{Instrument, Span};

use crate::{Part, ledger::Entry, mutations::Provider};

#[derive(Clone)]
pub struct Service(pub Arc<Provider>);

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

/// What is logged within it names the pod.
fn span(uid: &str, node: &str, namespace: &str, name: &str) -> Span {
    let [uid, node, pod] = [uid, node, &format!("{namespace}/{name}")].map(one_line);
    tracing::error_span!("pod", node, pod, uid, trace_id = trace::id_of_pod(&uid))
}

impl Service {
    fn span_of(&self, uid: &str) -> Span {
        let held = self.0.ledger.pod(uid);
        held.map_or_else(Span::none, |held| {
            held.read(|pod| span(uid, &pod.node_name, &pod.namespace, &pod.name))
        })
    }
}

#[tonic::async_trait]
impl NodeProvider for Service {
    type WatchNodesStream = Stream<WatchNodesResponse>;

    async fn get_info(&self, request: Request<GetInfoRequest>) -> Reply<GetInfoResponse> {
        self.0.backend.greet(&request.get_ref().cluster_id)?;
        Ok(Response::new(self.0.backend.info()))
    }

    async fn ping(&self, _: Request<PingRequest>) -> Reply<PingResponse> {
        self.0
            .backend
            .ping()
            .await
            .map(|()| Response::new(PingResponse {}))
    }

    async fn watch_nodes(&self, _: Request<WatchNodesRequest>) -> Reply<Self::WatchNodesStream> {
        self.0.backend.loaded(Part::Nodes).await?;
        watch(
            &self.0.ledger.nodes,
            |nodes, withdrawn, snapshot_complete| WatchNodesResponse {
                nodes,
                withdrawn,
                snapshot_complete,
            },
        )
    }
}

#[tonic::async_trait]
impl PodProvider for Service {
    type WatchPodsStream = Stream<WatchPodsResponse>;

    async fn apply_pod(&self, request: Request<ApplyPodRequest>) -> Reply<ApplyPodResponse> {
        let provider = self.0.clone();
        let span = request
            .get_ref()
            .pod
            .as_ref()
            .map_or_else(Span::none, |pod| {
                span(&pod.uid, &pod.node_name, &pod.namespace, &pod.name)
            });
        detached(async move { provider.apply(request.into_inner()).await }.instrument(span)).await
    }

    async fn stop_pod(&self, request: Request<StopPodRequest>) -> Reply<StopPodResponse> {
        let (provider, span) = (self.0.clone(), self.span_of(&request.get_ref().uid));
        detached(async move { provider.stop(request.into_inner()).await }.instrument(span)).await
    }

    async fn remove_pod(&self, request: Request<RemovePodRequest>) -> Reply<RemovePodResponse> {
        let (provider, span) = (self.0.clone(), self.span_of(&request.get_ref().uid));
        detached(async move { provider.remove(request.into_inner()).await }.instrument(span)).await
    }

    async fn watch_pods(&self, _: Request<WatchPodsRequest>) -> Reply<Self::WatchPodsStream> {
        self.0.backend.loaded(Part::Pods).await?;
        watch(&self.0.ledger.pods, |pods, removed, snapshot_complete| {
            WatchPodsResponse {
                pods,
                removed,
                snapshot_complete,
            }
        })
    }
}

#[tonic::async_trait]
impl ObjectProvider for Service {
    type WatchObjectsStream = Stream<WatchObjectsResponse>;

    async fn apply_object(
        &self,
        request: Request<ApplyObjectRequest>,
    ) -> Reply<ApplyObjectResponse> {
        let provider = self.0.clone();
        detached(async move { provider.apply_object(request.into_inner()).await }).await
    }

    async fn delete_object(
        &self,
        request: Request<DeleteObjectRequest>,
    ) -> Reply<DeleteObjectResponse> {
        let provider = self.0.clone();
        detached(async move { provider.delete_object(request.into_inner()).await }).await
    }

    async fn watch_objects(
        &self,
        _: Request<WatchObjectsRequest>,
    ) -> Reply<Self::WatchObjectsStream> {
        self.0.objects_loaded().await?;
        watch(
            &self.0.ledger.objects,
            |objects, removed, snapshot_complete| WatchObjectsResponse {
                objects,
                removed,
                snapshot_complete,
            },
        )
    }
}

/// tonic drops a handler whose caller has left. Half a mutation would be a pod that runs and is not listed.
async fn detached<R: Send + 'static>(
    mutation: impl Future<Output = Result<R, Status>> + Send + 'static,
) -> Reply<R> {
    tokio::spawn(mutation)
        .await
        .map_err(|_| Status::internal("the provider panicked"))?
        .map(Response::new)
}

fn watch<T: Clone, R: Send + 'static>(
    feed: &Feed<Entry<T>>,
    page: fn(Vec<T>, Vec<String>, bool) -> R,
) -> Reply<Stream<R>>
where
    Entry<T>: Item<Key = String>,
{
    let pages = stream::try_unfold(
        (feed.subscribe(|_| true), false),
        move |(mut subscription, begun)| async move {
            let response = match subscription.next().await {
                // A provider's stream has one snapshot, so that the caller knows when it began.
                Batch::Snapshot { first: true, .. } if begun => {
                    return Err(Status::unavailable(
                        "the caller fell too far behind; watch again",
                    ));
                }
                Batch::Snapshot {
                    items, complete, ..
                } => page(
                    items.iter().map(|item| item.0.clone()).collect(),
                    Vec::new(),
                    complete,
                ),
                Batch::Changes(changes) => {
                    let (changed, gone): (Vec<_>, Vec<_>) = changes
                        .iter()
                        .partition(|(change, _)| *change == Change::Applied);
                    let changed = changed.iter().map(|(_, item)| item.0.clone()).collect();
                    page(
                        changed,
                        gone.iter().map(|(_, item)| item.key()).collect(),
                        false,
                    )
                }
            };
            Ok(Some((response, (subscription, true))))
        },
    );
    Ok(Response::new(pages.boxed()))
}
