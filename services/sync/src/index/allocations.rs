//! What the admitted, unfinished pods take of each node.

use std::collections::HashMap;

use farnode_core::names::PodUid;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use parking_lot::Mutex;

use crate::core::{
    admission::{NodeAllocation, PodDemand},
    node::NodeFacts,
    notice::Notice,
};

#[derive(Default)]
pub struct AllocationIndex {
    by_node: Mutex<HashMap<String, NodeAllocation>>,
}

impl AllocationIndex {
    /// Counts a pod that is past admission.
    pub fn count(&self, uid: &PodUid, pod: &Pod) {
        if let Some((spec, node_name)) = binding(pod) {
            let demand = PodDemand::of(spec);
            let mut by_node = self.by_node.lock();
            let allocation = by_node.entry(node_name.to_owned()).or_default();
            allocation.add(uid, demand);
        }
    }

    /// Counts the pod if it fits. That is one step, so that two pods cannot both take the last of
    /// something.
    pub fn admit(&self, uid: &PodUid, pod: &Pod, node: &NodeFacts) -> Result<(), Notice> {
        let Some((spec, node_name)) = binding(pod) else {
            return Ok(());
        };
        let mut by_node = self.by_node.lock();
        let allocation = by_node.entry(node_name.to_owned()).or_default();
        allocation.admit(uid, spec, node)
    }

    /// Counts a running pod as `wanted` if that fits, and otherwise as `current`.
    pub fn resize(
        &self,
        uid: &PodUid,
        current: &Pod,
        wanted: &Pod,
        node: &NodeFacts,
    ) -> Result<(), Notice> {
        let (Some((current, node_name)), Some(wanted)) = (binding(current), &wanted.spec) else {
            return Ok(());
        };
        let mut by_node = self.by_node.lock();
        let allocation = by_node.entry(node_name.to_owned()).or_default();
        allocation.resize(uid, current, wanted, node)
    }

    /// The node's pods whose deferred resize may fit by now. Each is returned once.
    pub fn take_due_resizes(&self, node: &str) -> Vec<PodUid> {
        match self.by_node.lock().get_mut(node) {
            Some(allocation) => allocation.take_due_resizes(),
            None => Vec::new(),
        }
    }

    pub fn release(&self, node: &str, uid: &str) {
        let mut by_node = self.by_node.lock();
        if let Some(allocation) = by_node.get_mut(node) {
            allocation.remove(uid);
            if allocation.pods().next().is_none() {
                by_node.remove(node);
            }
        }
    }

    /// The pods that are counted against the node.
    pub fn pods_on(&self, node: &str) -> Vec<PodUid> {
        match self.by_node.lock().get(node) {
            Some(allocation) => allocation.pods().cloned().collect(),
            None => Vec::new(),
        }
    }
}

/// The pod's spec, and the name of its node.
fn binding(pod: &Pod) -> Option<(&PodSpec, &str)> {
    let spec = pod.spec.as_ref()?;
    Some((spec, spec.node_name.as_deref()?))
}
