//! Serves all of the contract but its streams, from a ledger and a back end.

use std::sync::Arc;

use farnode_proto::provider::{
    cluster_service_provider_server::ClusterServiceProvider, node_provider_server::NodeProvider,
    object_provider_server::ObjectProvider, pod_provider_server::PodProvider,
    service_link_provider_server::ServiceLinkProvider, *,
};
use farnode_server::{
    GrpcResult,
    feed::{Batch, Change, Feed, Item},
    text::one_line,
};
use farnode_telemetry::trace;
use futures::{StreamExt, TryStreamExt, stream};
use tonic::{Request, Response, Status};
use tracing::{Instrument, Span};

use crate::{
    backend::{Backend, Part},
    ledger::{Ledger, LedgerItem},
    mutations::GuardedBackend,
    streams::Outgoing,
};

#[derive(Clone)]
pub struct LedgerService {
    provider: Arc<GuardedBackend>,
}

impl LedgerService {
    pub fn new(ledger: Ledger, backend: Arc<dyn Backend>) -> Self {
        Self {
            provider: Arc::new(GuardedBackend::new(ledger, backend)),
        }
    }

    fn span_of_listed_pod(&self, uid: &str) -> Span {
        let Some(reporter) = self.provider.ledger.pod(uid) else {
            return Span::none();
        };
        reporter.read(|pod| pod_span(uid, &pod.node_name, &pod.namespace, &pod.name))
    }
}

/// A span that names the pod in every line logged within it, at whatever log level.
fn pod_span(uid: &str, node: &str, namespace: &str, name: &str) -> Span {
    let uid = one_line(uid);
    let node = one_line(node);
    let pod = one_line(&format!("{namespace}/{name}"));
    tracing::error_span!("pod", node, pod, uid, trace_id = trace::id_of_pod(&uid))
}

#[tonic::async_trait]
impl NodeProvider for LedgerService {
    type WatchNodesStream = Outgoing<WatchNodesResponse>;

    async fn get_info(&self, request: Request<GetInfoRequest>) -> GrpcResult<GetInfoResponse> {
        let backend = &self.provider.backend;
        backend.greet(&request.get_ref().cluster_id)?;
        Ok(Response::new(backend.info()))
    }

    async fn ping(&self, _: Request<PingRequest>) -> GrpcResult<PingResponse> {
        self.provider.backend.ping().await?;
        Ok(Response::new(PingResponse {}))
    }

    async fn watch_nodes(
        &self,
        _: Request<WatchNodesRequest>,
    ) -> GrpcResult<Self::WatchNodesStream> {
        self.provider.backend.loaded(Part::Nodes).await?;
        let ledger = self.provider.ledger.clone();
        let responses = watch(&self.provider.ledger.nodes, move |page| {
            let mut withdrawn = page.removed;
            if page.snapshot_complete {
                withdrawn = ledger.withdrawn_nodes();
            }
            WatchNodesResponse {
                nodes: page.changed,
                withdrawn,
                snapshot_complete: page.snapshot_complete,
            }
        });
        Ok(Response::new(responses))
    }
}

#[tonic::async_trait]
impl PodProvider for LedgerService {
    type WatchPodsStream = Outgoing<WatchPodsResponse>;

    async fn apply_pod(&self, request: Request<ApplyPodRequest>) -> GrpcResult<ApplyPodResponse> {
        let request = request.into_inner();
        let span = match &request.pod {
            Some(pod) => pod_span(&pod.uid, &pod.node_name, &pod.namespace, &pod.name),
            None => Span::none(),
        };
        let provider = self.provider.clone();
        run_to_end(async move { provider.apply(request).await }.instrument(span)).await
    }

    async fn stop_pod(&self, request: Request<StopPodRequest>) -> GrpcResult<StopPodResponse> {
        let request = request.into_inner();
        let span = self.span_of_listed_pod(&request.uid);
        let provider = self.provider.clone();
        run_to_end(async move { provider.stop(request).await }.instrument(span)).await
    }

    async fn remove_pod(
        &self,
        request: Request<RemovePodRequest>,
    ) -> GrpcResult<RemovePodResponse> {
        let request = request.into_inner();
        let span = self.span_of_listed_pod(&request.uid);
        let provider = self.provider.clone();
        run_to_end(async move { provider.remove(request).await }.instrument(span)).await
    }

    async fn watch_pods(&self, _: Request<WatchPodsRequest>) -> GrpcResult<Self::WatchPodsStream> {
        self.provider.backend.loaded(Part::Pods).await?;
        let responses = watch(&self.provider.ledger.pods, |page| WatchPodsResponse {
            pods: page.changed,
            removed: page.removed,
            snapshot_complete: page.snapshot_complete,
        });
        Ok(Response::new(responses))
    }
}

#[tonic::async_trait]
impl ObjectProvider for LedgerService {
    type WatchObjectsStream = Outgoing<WatchObjectsResponse>;

    async fn apply_object(
        &self,
        request: Request<ApplyObjectRequest>,
    ) -> GrpcResult<ApplyObjectResponse> {
        let provider = self.provider.clone();
        run_to_end(async move { provider.apply_object(request.into_inner()).await }).await
    }

    async fn delete_object(
        &self,
        request: Request<DeleteObjectRequest>,
    ) -> GrpcResult<DeleteObjectResponse> {
        let provider = self.provider.clone();
        run_to_end(async move { provider.delete_object(request.into_inner()).await }).await
    }

    async fn watch_objects(
        &self,
        _: Request<WatchObjectsRequest>,
    ) -> GrpcResult<Self::WatchObjectsStream> {
        self.provider.objects_loaded().await?;
        let responses = watch(&self.provider.ledger.objects, |page| WatchObjectsResponse {
            objects: page.changed,
            removed: page.removed,
            snapshot_complete: page.snapshot_complete,
        });
        Ok(Response::new(responses))
    }
}

#[tonic::async_trait]
impl ServiceLinkProvider for LedgerService {
    async fn set_service_links(
        &self,
        request: Request<SetServiceLinksRequest>,
    ) -> GrpcResult<SetServiceLinksResponse> {
        let provider = self.provider.clone();
        run_to_end(async move { provider.set_service_links(request.into_inner()).await }).await
    }
}

#[tonic::async_trait]
impl ClusterServiceProvider for LedgerService {
    async fn update_services(
        &self,
        request: Request<UpdateServicesRequest>,
    ) -> GrpcResult<UpdateServicesResponse> {
        let provider = self.provider.clone();
        run_to_end(async move { provider.update_services(request.into_inner()).await }).await
    }
}

/// Runs a mutation in a task of its own, because tonic drops a handler whose caller has left. Half
/// a mutation could leave a pod that runs and is not listed.
async fn run_to_end<R: Send + 'static>(
    mutation: impl Future<Output = Result<R, Status>> + Send + 'static,
) -> GrpcResult<R> {
    match tokio::spawn(mutation).await {
        Ok(result) => result.map(Response::new),
        Err(_) => Err(Status::internal("the provider panicked")),
    }
}

/// What the messages of the three watches have in common.
struct LedgerPage<T> {
    changed: Vec<T>,
    removed: Vec<String>,
    snapshot_complete: bool,
}

impl<T: Clone> LedgerPage<T>
where
    LedgerItem<T>: Item<Key = String>,
{
    fn new(batch: Batch<LedgerItem<T>>) -> Self {
        match batch {
            Batch::Snapshot {
                items, complete, ..
            } => Self {
                changed: items.iter().map(|item| item.0.clone()).collect(),
                removed: Vec::new(),
                snapshot_complete: complete,
            },
            Batch::Changes(changes) => {
                let mut changed = Vec::new();
                let mut removed = Vec::new();
                for (change, item) in changes {
                    match change {
                        Change::Applied => changed.push(item.0.clone()),
                        Change::Removed | Change::Left => removed.push(item.key()),
                    }
                }
                Self {
                    changed,
                    removed,
                    snapshot_complete: false,
                }
            }
        }
    }
}

/// One snapshot of a feed, and then its changes.
fn watch<T: Clone + Send + 'static, R: Send + 'static>(
    feed: &Feed<LedgerItem<T>>,
    to_response: impl Fn(LedgerPage<T>) -> R + Send + 'static,
) -> Outgoing<R>
where
    LedgerItem<T>: Item<Key = String>,
{
    let subscription = feed.subscribe(|_| true);
    let pages = stream::try_unfold(
        (subscription, 0u64),
        move |(mut subscription, sent)| async move {
            let batch = subscription.next().await;
            // A feed sends a slow reader a new snapshot. The contract allows only one on a stream,
            // so that the caller knows when it began.
            let begins_snapshot = matches!(batch, Batch::Snapshot { first: true, .. });
            if begins_snapshot && sent > 0 {
                return Err(Status::unavailable(
                    "the caller fell too far behind; watch again",
                ));
            }
            Ok(Some((LedgerPage::new(batch), (subscription, sent + 1))))
        },
    );
    pages.map_ok(to_response).boxed()
}
