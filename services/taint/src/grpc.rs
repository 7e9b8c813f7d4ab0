//! The TaintService.

use std::{sync::Arc, time::Duration};

use farnode_kube::{ApiError, names::is_dns_subdomain, non_empty, taints};
use farnode_proto::taint::{taint_service_server::TaintService, *};
use farnode_server::{
    feed::{Batch, Change},
    text::one_line,
};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as k8s;
use kube::ResourceExt;
use tonic::{Request, Response, Status};

use crate::{
    drain::{self, Drainer, state},
    nodes::{Nodes, instance_id, summarize},
};

/// How long a call waits for the cache before it gives up.
const CACHE_WAIT: Duration = Duration::from_secs(3);

pub struct Service {
    pub nodes: Arc<Nodes>,
    pub drainer: Arc<Drainer>,
}

type Reply<T> = Result<Response<T>, Status>;

fn invalid(error: impl ToString) -> Status {
    Status::invalid_argument(error.to_string())
}

pub fn api_status(error: ApiError) -> Status {
    match error.code {
        Some(404) => Status::not_found(error.message),
        Some(401 | 403) => Status::permission_denied(error.message),
        Some(400 | 422) => Status::invalid_argument(error.message),
        _ => Status::unavailable(format!("the API server failed; try again: {error}")),
    }
}

impl Service {
    async fn current(&self) -> Result<(), Status> {
        let waited = tokio::time::timeout(CACHE_WAIT, async {
            self.nodes
                .changes()
                .wait_for(|current| *current)
                .await
                .is_ok()
        });
        waited.await.map(drop).map_err(|_| {
            Status::unavailable("the informer cache has no current list of nodes; try again")
        })
    }

    /// The live Node with this name or, failing that, this instance ID.
    async fn resolve(&self, given: &str) -> Result<k8s::Node, Status> {
        let given = given.trim();
        if given.is_empty() {
            return Err(invalid(
                "no node is named; give a node's name or its instance ID",
            ));
        }
        let live = async |name: &str| match self.nodes.live(name).await {
            Err(error) if error.is(404) => Ok(None),
            other => other.map(Some).map_err(api_status),
        };
        if is_dns_subdomain(given)
            && let Some(node) = live(given).await?
        {
            return Ok(node);
        }
        self.current().await?;
        let mut names: Vec<_> = self
            .nodes
            .all()
            .iter()
            .filter(|node| instance_id(node) == given)
            .map(|node| node.name_any())
            .collect();
        names.sort();
        let found = match &names[..] {
            [] => None,
            // The cache may be behind, and the name may be another machine's by now.
            [name] => live(name).await?.filter(|node| instance_id(node) == given),
            _ => {
                let message = format!(
                    "several nodes have the instance ID {given:?}; give the name of one: {}",
                    names.join(", ")
                );
                return Err(Status::failed_precondition(one_line(&message)));
            }
        };
        let unknown = || {
            format!(
                "no node has the name or instance ID {:?}; list the nodes to see theirs",
                one_line(given)
            )
        };
        found.ok_or_else(|| Status::not_found(unknown()))
    }

    async fn edit(
        &self,
        given: &str,
        change: impl FnMut(&mut k8s::Node),
    ) -> Result<(Option<Node>, bool), Status> {
        let name = self.resolve(given).await?.name_any();
        let (node, changed) = self.nodes.edit(&name, change).await.map_err(api_status)?;
        Ok((Some(summarize(&node)), changed))
    }
}

#[tonic::async_trait]
impl TaintService for Service {
    type DrainStream = BoxStream<'static, Result<DrainResponse, Status>>;
    type WatchNodesStream = BoxStream<'static, Result<WatchNodesResponse, Status>>;

    async fn list_nodes(&self, _: Request<ListNodesRequest>) -> Reply<ListNodesResponse> {
        self.current().await?;
        let mut nodes: Vec<_> = self
            .nodes
            .summaries
            .select(|_| true)
            .iter()
            .map(|summary| summary.0.clone())
            .collect();
        nodes.sort_by(|a, b| (&a.instance_id, &a.name).cmp(&(&b.instance_id, &b.name)));
        Ok(Response::new(ListNodesResponse { nodes }))
    }

    async fn watch_nodes(&self, _: Request<WatchNodesRequest>) -> Reply<Self::WatchNodesStream> {
        self.current().await?;
        let responses = stream::unfold(
            self.nodes.summaries.subscribe(|_| true),
            async |mut subscription| {
                let mut response = WatchNodesResponse::default();
                match subscription.next().await {
                    Batch::Snapshot {
                        first,
                        items,
                        complete,
                    } => {
                        (response.snapshot_start, response.snapshot_complete) = (first, complete);
                        response
                            .nodes
                            .extend(items.iter().map(|summary| summary.0.clone()));
                    }
                    Batch::Changes(changes) => {
                        changes
                            .into_iter()
                            .for_each(|(change, summary)| match change {
                                Change::Applied => response.nodes.push(summary.0.clone()),
                                Change::Removed | Change::Left => {
                                    response.deleted.push(summary.0.name.clone())
                                }
                            })
                    }
                }
                Some((Ok(response), subscription))
            },
        );
        Ok(Response::new(responses.boxed()))
    }

    async fn taint(&self, request: Request<TaintRequest>) -> Reply<TaintResponse> {
        let TaintRequest {
            node,
            key,
            value,
            effect,
        } = request.into_inner();
        let taint = taints::new(&key, non_empty(value.trim()).unwrap_or("Exists"), &effect)
            .map_err(invalid)?;
        let (node, changed) = self
            .edit(&node, |node| {
                taints::edit(node, |held| taints::set(held, &taint, Timestamp::now()))
            })
            .await?;
        Ok(Response::new(TaintResponse { node, changed }))
    }

    async fn untaint(&self, request: Request<UntaintRequest>) -> Reply<UntaintResponse> {
        let UntaintRequest { node, key, effect } = request.into_inner();
        let key = taints::key(&key).map_err(invalid)?;
        let effect = non_empty(effect.trim())
            .map(taints::effect)
            .transpose()
            .map_err(invalid)?;
        let stays = |taint: &k8s::Taint| {
            taint.key != key || effect.is_some_and(|effect| taint.effect != effect)
        };
        let (node, changed) = self
            .edit(&node, |node| taints::edit(node, |held| held.retain(stays)))
            .await?;
        Ok(Response::new(UntaintResponse { node, changed }))
    }

    async fn cordon(&self, request: Request<CordonRequest>) -> Reply<CordonResponse> {
        let (node, changed) = self.edit(&request.get_ref().node, state::cordon).await?;
        Ok(Response::new(CordonResponse { node, changed }))
    }

    async fn uncordon(&self, request: Request<UncordonRequest>) -> Reply<UncordonResponse> {
        let (node, changed) = self.edit(&request.get_ref().node, state::uncordon).await?;
        Ok(Response::new(UncordonResponse { node, changed }))
    }

    async fn drain(&self, request: Request<DrainRequest>) -> Reply<Self::DrainStream> {
        let request = request.into_inner();
        let order = state::Order::from_request(&request).map_err(invalid)?;
        let mut node = self.resolve(&request.node).await?;
        if !self.drainer.covers(&node) {
            return Err(Status::failed_precondition(format!(
                "the node {} is outside this service's --drain-selector",
                node.name_any()
            )));
        }
        if request.dry_run {
            return Ok(Response::new(
                drain::report::dry_run(&self.drainer, &node.name_any(), &order).await?,
            ));
        }
        if !request.follow_only {
            let name = node.name_any();
            node = self
                .nodes
                .edit(&name, |node| state::order(node, &order, Timestamp::now()))
                .await
                .map_err(api_status)?
                .0;
        }
        Ok(Response::new(drain::report::follow(
            self.nodes.clone(),
            node,
        )))
    }

    async fn cancel_drain(
        &self,
        request: Request<CancelDrainRequest>,
    ) -> Reply<CancelDrainResponse> {
        let (node, changed) = self.edit(&request.get_ref().node, state::cancel).await?;
        Ok(Response::new(CancelDrainResponse { node, changed }))
    }
}
