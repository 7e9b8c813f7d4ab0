//! Streams a drain's progress to a caller. The progress is read from the Node, so any replica can
//! do this, whichever carries out the drain.

use std::{sync::Arc, time::Duration};

use farnode_core::duration;
use farnode_proto::taint::{DrainPhase, DrainResponse};
use farnode_rules::{meta::is_older, nodes::version};
use futures::{Stream, stream};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};
use tonic::{Code, Status};

use super::{
    messages::{count, with_pods},
    record::{DrainRecord, LeftPod, RecordedPhase},
    requests::{self, DrainSource},
};
use crate::nodes::ClusterNodes;

/// What ends a caller's stream before the drain ends.
pub struct DrainCaller {
    pub source: DrainSource,
    /// It has made the source's request, and does not merely follow.
    pub has_asked: bool,
    pub timeout: Option<Duration>,
}

/// Streams each new record of the Node's drain, from this state of the Node on. The stream ends
/// with the drain or with the caller's own request, and with an error unless the node was drained.
pub fn follow(
    nodes: Arc<ClusterNodes>,
    from: Node,
    caller: DrainCaller,
) -> impl Stream<Item = Result<DrainResponse, Status>> {
    let mut changes = nodes.changes();
    changes.mark_changed();
    let follower = DrainFollower {
        nodes,
        changes,
        node: Arc::new(from),
        caller,
        began: Instant::now(),
        last_sent: None,
    };
    stream::try_unfold(follower, async |mut follower| {
        let response = follower.next().await?;
        Ok(response.map(|response| (response, follower)))
    })
}

struct DrainFollower {
    nodes: Arc<ClusterNodes>,
    changes: watch::Receiver<bool>,
    /// The newest state of the Node so far. At first it may be newer than the cache's.
    node: Arc<Node>,
    caller: DrainCaller,
    began: Instant,
    last_sent: Option<DrainRecord>,
}

impl DrainFollower {
    async fn next(&mut self) -> Result<Option<DrainResponse>, Status> {
        match &self.last_sent {
            Some(record) if record.phase == RecordedPhase::Drained => return Ok(None),
            Some(record) if record.phase == RecordedPhase::Failed => return Err(failure(record)),
            _ => {}
        }
        while self.wait_for_change().await? {
            let record = self.read_record().await?;
            if self.last_sent.as_ref() != Some(&record) {
                let response = response(self.node.name_any(), &record);
                self.last_sent = Some(record);
                return Ok(Some(response));
            }
        }
        Ok(None)
    }

    /// Returns false if no change can come any more.
    async fn wait_for_change(&mut self) -> Result<bool, Status> {
        let Some(timeout) = self.timeout_of_caller_alone() else {
            return Ok(self.changes.changed().await.is_ok());
        };
        if let Ok(changed) = timeout_at(self.began + timeout, self.changes.changed()).await {
            return Ok(changed.is_ok());
        }
        let message = format!(
            "timed out after {}; the drain goes on, since it is asked for by: {}",
            duration::show(timeout),
            requests::sources(&self.node).join(", ")
        );
        let left = self.last_sent.as_ref().map_or(&[][..], |last| &last.pods);
        Err(Status::deadline_exceeded(with_pods(&message, left)))
    }

    /// The caller's timeout, if another source keeps it from ending the drain.
    fn timeout_of_caller_alone(&self) -> Option<Duration> {
        let timeout = self.caller.timeout?;
        let record = DrainRecord::read(&self.node)?;
        let order = requests::merge(&self.node, &record).order?;
        (order.timeout != Some(timeout) && requests::sources(&self.node).len() > 1)
            .then_some(timeout)
    }

    async fn read_record(&mut self) -> Result<DrainRecord, Status> {
        let name = self.node.name_any();
        if let Some(cached) = self.nodes.get(&name) {
            if !is_older(version(&cached), version(&self.node)) {
                self.node = cached;
            }
        } else if let Ok(None) = self.nodes.live(&name).await {
            // The API server was asked because the cache may just not have the Node yet.
            return Err(Status::not_found("the node was deleted"));
        }
        let mut record = DrainRecord::read(&self.node).ok_or_else(|| {
            Status::aborted("the node has no drain; if it had one, that was cancelled")
        })?;
        let DrainCaller {
            source, has_asked, ..
        } = &self.caller;
        if *has_asked && !requests::has_request(&self.node, source) {
            return Err(Status::aborted("the request was cancelled"));
        }
        if record.is_spent(source) && !record.has_ended() {
            record.phase = RecordedPhase::Failed;
            record.timed_out = true;
            record.message = format!(
                "the deadline has passed, with {} left; the drain goes on for other sources",
                count(record.left as usize, "pod")
            );
        }
        Ok(record)
    }
}

fn response(node: String, record: &DrainRecord) -> DrainResponse {
    DrainResponse {
        node,
        phase: DrainPhase::from(record.phase).into(),
        message: record.message.clone(),
        gone: record.gone,
        left: record.left,
        pods: record.pods.iter().map(LeftPod::to_proto).collect(),
    }
}

fn failure(record: &DrainRecord) -> Status {
    let code = if record.timed_out {
        Code::DeadlineExceeded
    } else {
        Code::FailedPrecondition
    };
    Status::new(code, with_pods(&record.message, &record.pods))
}
