//! Admits a pod to its node. A rejection fails the pod, so it rests on what the API server says.

use std::{collections::HashSet, sync::Arc, time::Instant};

use farnode_core::names::PodUid;
use farnode_kube::{ApiError, answers};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client, api::ListParams};
use tokio::sync::Mutex;

use crate::{
    core::{node::NodeFacts, state::Admission},
    index::Index,
};

pub struct Admitter {
    index: Arc<Index>,
    client: Client,
    /// The lock is held during a recount.
    last_recount: Mutex<Option<Recount>>,
}

/// What the API server said of a node when a pod did not seem to fit it.
struct Recount {
    node_name: String,
    began: Instant,
    node: Option<NodeFacts>,
}

impl Admitter {
    pub fn new(index: Arc<Index>, client: Client) -> Self {
        Self {
            index,
            client,
            last_recount: Mutex::default(),
        }
    }

    /// An admitted pod is counted against its node from here on.
    pub async fn judge(
        &self,
        uid: &PodUid,
        pod: &Pod,
        node_name: &str,
        cached_node: &NodeFacts,
    ) -> Result<Admission, ApiError> {
        let allocations = &self.index.allocations;
        if allocations.admit(uid, pod, cached_node).is_ok() {
            return Ok(Admission::Admitted);
        }
        let live_node = self.recount(node_name).await?;
        match allocations.admit(uid, pod, live_node.as_ref().unwrap_or(cached_node)) {
            Ok(()) => Ok(Admission::Admitted),
            Err(why) => Ok(Admission::Rejected(why)),
        }
    }

    /// Stops counting the node's pods that have ended, and reads the Node. All the pods that wait
    /// during one recount share the next, or a crowd that does not fit would cost a list each.
    async fn recount(&self, node_name: &str) -> Result<Option<NodeFacts>, ApiError> {
        let wanted_at = Instant::now();
        let mut last_recount = self.last_recount.lock().await;
        if let Some(last) = &*last_recount
            && last.node_name == node_name
            && last.began > wanted_at
        {
            return Ok(last.node.clone());
        }

        let began = Instant::now();
        // These are read before the list, which would lack a pod that was admitted during it.
        let counted = self.index.allocations.pods_on(node_name);
        let unfinished = self.unfinished_pods(node_name).await?;
        for uid in counted.iter().filter(|uid| !unfinished.contains(*uid)) {
            self.index.allocations.release(node_name, uid);
        }

        let nodes = Api::<Node>::all(self.client.clone());
        let node = NodeFacts::of(answers::get(&nodes, node_name).await?);
        *last_recount = Some(Recount {
            node_name: node_name.to_owned(),
            began,
            node: node.clone(),
        });
        Ok(node)
    }

    async fn unfinished_pods(&self, node_name: &str) -> Result<HashSet<PodUid>, ApiError> {
        let params = ListParams::default().fields(&format!(
            "spec.nodeName={node_name},status.phase!=Succeeded,status.phase!=Failed"
        ));
        let pods = Api::<Pod>::all(self.client.clone());
        let listed = answers::list_metadata(&pods, &params).await?;
        let uids = listed.iter().filter_map(|pod| pod.uid.as_deref());
        Ok(uids.map(PodUid::from).collect())
    }
}
