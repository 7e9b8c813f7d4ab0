//! Calls the taint service, over one connection that is replaced when a call on it fails.

use std::time::Duration;

use farnode_clients::{call_with_deadline, check_health, connect};
use farnode_proto::{
    MAX_RESPONSE_BYTES,
    taint::{
        CancelDrainRequest, DrainPhase, DrainRequest, DrainResponse, ListNodesRequest, Node,
        taint_service_client::TaintServiceClient,
    },
    time,
};
use farnode_server::{Address, Health, text, tls};
use futures::future::try_join_all;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};
use tonic::{Code, Status, Streaming, transport::Channel};

use crate::{
    notice::InstanceId,
    plan::{NoticeDrain, NoticeSource},
    retry::RetryPacer,
};

const CALL_DEADLINE: Duration = Duration::from_secs(10);

/// How long one call follows a drain. The call is then repeated, which finds a dead connection.
pub const LONGEST_FOLLOW: Duration = Duration::from_secs(30);

/// The least time between two lists of all nodes, however many notices ask.
const LIST_SPACING: Duration = Duration::from_millis(250);

const HEALTH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, thiserror::Error)]
#[error("the taint service failed: {0}")]
pub struct TaintCallError(String);

/// Where a drain stood when a call stopped following it.
///
/// The drains of several Nodes end as the greatest of theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FollowedDrain {
    NoNode,
    Drained,
    Failed,
    /// The node is outside the taint service's `--drain-selector`.
    Declined,
    UnderWay,
    Cancelled,
}

pub struct TaintCaller {
    address: Address,
    channel: parking_lot::Mutex<Option<Channel>>,
    last_list: Mutex<Option<NodeListing>>,
}

struct NodeListing {
    began: Instant,
    nodes: Result<Vec<Node>, TaintCallError>,
}

impl TaintCaller {
    pub fn new(address: Address) -> Self {
        Self {
            address,
            channel: parking_lot::Mutex::default(),
            last_list: Mutex::default(),
        }
    }

    /// Keeps the process ready only while the taint service is. It never returns.
    pub async fn report_health(&self, health: &Health) {
        let mut was_serving = true;
        loop {
            let checked = self
                .check_health()
                .await
                .map_err(|status| self.failed(&status));
            if was_serving && let Err(error) = &checked {
                tracing::warn!("{error}");
            }
            was_serving = checked.is_ok();
            health.set(was_serving);
            sleep(HEALTH_INTERVAL).await;
        }
    }

    async fn check_health(&self) -> Result<(), Status> {
        check_health(self.channel().await?, "", CALL_DEADLINE).await
    }

    /// The instance's Nodes, from a list that began after this call did. Callers share lists.
    ///
    /// There are several if a machine has joined again under another name.
    pub async fn nodes_of(&self, instance: &InstanceId) -> Result<Vec<Node>, TaintCallError> {
        let asked = Instant::now();
        let mut last_list = self.last_list.lock().await;
        let listing = match last_list.take() {
            Some(listing) if listing.began > asked => listing,
            older => {
                if let Some(older) = older {
                    sleep(LIST_SPACING.saturating_sub(older.began.elapsed())).await;
                }
                NodeListing {
                    began: Instant::now(),
                    nodes: self.list().await.map_err(|status| self.failed(&status)),
                }
            }
        };
        let nodes = last_list
            .insert(listing)
            .nodes
            .as_ref()
            .map_err(Clone::clone)?;
        let is_instances = |node: &&Node| node.instance_id == instance.as_str();
        Ok(nodes.iter().filter(is_instances).cloned().collect())
    }

    /// Like [`Self::nodes_of`], but tries until the taint service answers.
    pub async fn wait_for_nodes(&self, instance: &InstanceId) -> Vec<Node> {
        let mut retries = RetryPacer::default();
        loop {
            match self.nodes_of(instance).await {
                Ok(nodes) => return nodes,
                Err(error) => retries.after_failure(error).await,
            }
        }
    }

    async fn list(&self) -> Result<Vec<Node>, Status> {
        let mut client = self.client().await?;
        let listing = call_with_deadline(CALL_DEADLINE, ListNodesRequest {}, |request| {
            client.list_nodes(request)
        });
        Ok(listing.await?.nodes)
    }

    /// Whether these Nodes are within the taint service's `--drain-selector`. It changes nothing.
    pub async fn would_drain(&self, nodes: &[Node]) -> Result<bool, TaintCallError> {
        for node in nodes {
            let request = DrainRequest {
                node: node.name.clone(),
                follow_only: true,
                ..Default::default()
            };
            match self.call_drain(request).await {
                Err(status) if status.code() == Code::FailedPrecondition => return Ok(false),
                Err(status) if status.code() != Code::Aborted => return Err(self.failed(&status)),
                // ABORTED says only that the node has no drain to follow.
                Ok(_) | Err(_) => {}
            }
        }
        Ok(true)
    }

    async fn call_drain(&self, request: DrainRequest) -> Result<Streaming<DrainResponse>, Status> {
        let mut client = self.client().await?;
        call_with_deadline(CALL_DEADLINE, request, |request| client.drain(request)).await
    }

    /// Asks for a drain of each Node, or joins it, and follows it for at most `follow_for`.
    pub async fn drain(
        &self,
        nodes: &[Node],
        drain: &NoticeDrain,
        follow_for: Duration,
    ) -> Result<FollowedDrain, TaintCallError> {
        let drains = nodes
            .iter()
            .map(|node| self.drain_node(node, drain, follow_for));
        let endings = try_join_all(drains)
            .await
            .map_err(|status| self.failed(&status))?;
        Ok(endings.into_iter().max().unwrap_or(FollowedDrain::NoNode))
    }

    async fn drain_node(
        &self,
        node: &Node,
        drain: &NoticeDrain,
        follow_for: Duration,
    ) -> Result<FollowedDrain, Status> {
        let request = DrainRequest {
            node: node.name.clone(),
            source: drain.source_name(),
            reason: drain.reason.clone(),
            deadline: drain.deadline.map(time::from_timestamp),
            delete_blocked: drain.delete_blocked,
            // Such pods would go down with the machine anyway, and without a grace period.
            force: true,
            delete_emptydir_data: true,
            ..Default::default()
        };
        tracing::debug!(
            node = node.name,
            source = request.source,
            "asking for a drain"
        );

        let progress = match self.call_drain(request).await {
            Ok(progress) => progress,
            Err(status) if status.code() == Code::NotFound => return Ok(FollowedDrain::NoNode),
            Err(status) if status.code() == Code::FailedPrecondition => {
                tracing::debug!("leaving the instance alone: {}", text::status(&status));
                return Ok(FollowedDrain::Declined);
            }
            Err(status) => return Err(status),
        };
        let followed = timeout(follow_for, follow(progress)).await;
        followed.unwrap_or(Ok(FollowedDrain::UnderWay))
    }

    /// Takes back these sources' requests with this tag, or with any if it is empty.
    pub async fn withdraw(
        &self,
        nodes: &[Node],
        sources: &[NoticeSource],
        tag: &str,
    ) -> Result<(), TaintCallError> {
        for node in nodes {
            for source in sources {
                let start = format!("{}{tag}", source.name());
                // An older taint service lists no sources, and would cancel anybody's drain.
                for name in node
                    .drain_sources
                    .iter()
                    .filter(|it| it.starts_with(&start))
                {
                    let cancelled = self.cancel(node, name).await;
                    cancelled.map_err(|status| self.failed(&status))?;
                }
            }
        }
        Ok(())
    }

    async fn cancel(&self, node: &Node, source: &str) -> Result<(), Status> {
        let request = CancelDrainRequest {
            node: node.name.clone(),
            source: source.to_owned(),
        };
        let mut client = self.client().await?;
        call_with_deadline(CALL_DEADLINE, request, |request| {
            client.cancel_drain(request)
        })
        .await?;
        tracing::info!(node = node.name, source, "took back a request to drain");
        Ok(())
    }

    async fn client(&self) -> Result<TaintServiceClient<Channel>, Status> {
        let client = TaintServiceClient::new(self.channel().await?);
        Ok(client.max_decoding_message_size(MAX_RESPONSE_BYTES))
    }

    async fn channel(&self) -> Result<Channel, Status> {
        if let Some(channel) = self.channel.lock().clone() {
            return Ok(channel);
        }
        let channel = connect(&self.address, tls::TAINT).await?;
        Ok(self.channel.lock().get_or_insert(channel).clone())
    }

    /// Has the next call connect anew, since a channel never does so by itself.
    fn failed(&self, status: &Status) -> TaintCallError {
        *self.channel.lock() = None;
        TaintCallError(text::status(status))
    }
}

/// Reads a drain's progress to its end. Only a phase says that a drain has ended: a stream also
/// ends, with any code, when the taint service stops.
async fn follow(mut progress: Streaming<DrainResponse>) -> Result<FollowedDrain, Status> {
    loop {
        let response = match progress.message().await {
            Ok(Some(response)) => response,
            Ok(None) => return Err(Status::unavailable("the drain's progress broke off")),
            Err(status) if status.code() == Code::Aborted => return Ok(FollowedDrain::Cancelled),
            Err(status) if status.code() == Code::NotFound => return Ok(FollowedDrain::NoNode),
            Err(status) => return Err(status),
        };
        match response.phase() {
            DrainPhase::Drained => {
                tracing::info!(node = response.node, "the node is drained");
                return Ok(FollowedDrain::Drained);
            }
            DrainPhase::Failed => {
                let why = text::one_line(&response.message);
                tracing::warn!(node = response.node, "the drain failed: {why}");
                return Ok(FollowedDrain::Failed);
            }
            DrainPhase::Unspecified | DrainPhase::Queued | DrainPhase::Draining => {}
        }
    }
}
