//! Streams a drain's progress to a caller. The progress is read from the Node, so any replica can
//! do this, whichever carries out the drain.

use std::sync::Arc;

use farnode_proto::taint::{DrainPhase, DrainResponse};
use farnode_rules::{meta::is_older, nodes::version};
use futures::{Stream, stream};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::sync::watch;
use tonic::{Code, Status};

use super::{
    messages::with_pods,
    record::{DrainRecord, LeftPod, RecordedPhase},
};
use crate::nodes::ClusterNodes;

/// Streams each new record of the Node's drain, from this state of the Node on. The stream ends
/// with the drain, and with an error unless the node was drained.
pub fn follow(
    nodes: Arc<ClusterNodes>,
    from: Node,
) -> impl Stream<Item = Result<DrainResponse, Status>> {
    let mut changes = nodes.changes();
    changes.mark_changed();
    let follower = DrainFollower {
        nodes,
        changes,
        node: Arc::new(from),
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
    last_sent: Option<DrainRecord>,
}

impl DrainFollower {
    async fn next(&mut self) -> Result<Option<DrainResponse>, Status> {
        match &self.last_sent {
            Some(record) if record.phase == RecordedPhase::Drained => return Ok(None),
            Some(record) if record.phase == RecordedPhase::Failed => return Err(failure(record)),
            _ => {}
        }
        while self.changes.changed().await.is_ok() {
            let record = self.read_record().await?;
            if self.last_sent.as_ref() != Some(&record) {
                let response = response(self.node.name_any(), &record);
                self.last_sent = Some(record);
                return Ok(Some(response));
            }
        }
        Ok(None)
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
        DrainRecord::read(&self.node).ok_or_else(|| {
            Status::aborted("the node has no drain; if it had one, that was cancelled")
        })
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
