//! Counts a pod against its node, and grants or holds its resize.

use std::time::Duration;

use farnode_core::names::PodUid;
use farnode_proto::provider::{Capability, GetInfoResponse};

use super::record::PodRecord;
use crate::{
    core::{
        inputs::BoundPod,
        node::NodeFacts,
        notice::Notice,
        resize::{self, HeldResize},
        status,
    },
    index::allocations::AllocationIndex,
};

/// How often a resize that is held is judged again.
pub const RETRY: Duration = Duration::from_secs(3);

/// Where a pod that is past admission runs.
pub struct ResizeJudge<'a> {
    pub allocations: &'a AllocationIndex,
    pub node: &'a NodeFacts,
    /// `None` while the provider cannot be reached.
    pub provider: Option<&'a GetInfoResponse>,
}

impl ResizeJudge<'_> {
    /// Counts the pod for what it may have. If that is not what its spec says, the record says why,
    /// and the result is the pod as its provider is to be sent it.
    pub fn count(&self, uid: &PodUid, pod: &BoundPod, record: &mut PodRecord) -> Option<BoundPod> {
        let earlier = record.held_resize.take();
        let mut sizes = resize::sizes_to_change(&pod.typed);
        if sizes.is_empty() {
            self.allocations.count(uid, &pod.typed);
            return None;
        }
        if let Some(earlier) = earlier {
            sizes.extend(earlier.sizes);
        }

        let current = pod.with_sizes(&sizes).ok()?;
        let why = self.judge(uid, &current, pod, record).err()?;
        record.held_resize = Some(Box::new(HeldResize { why, sizes }));
        Some(current)
    }

    fn judge(
        &self,
        uid: &PodUid,
        current: &BoundPod,
        wanted: &BoundPod,
        record: &PodRecord,
    ) -> Result<(), Notice> {
        let provider = &self.node.provider;
        if self
            .provider
            .is_some_and(|info| !info.can(Capability::Resize))
        {
            self.allocations.count(uid, &current.typed);
            return Err(resize::unsupported(provider));
        }
        if resize::is_allocated(&wanted.typed) {
            self.allocations.count(uid, &wanted.typed);
            return Ok(());
        }
        // A sync that has just started has yet to count the node's other pods, so it lets an
        // earlier one's verdict stand for a moment.
        if record.first_seen.elapsed() < RETRY
            && let Some(verdict) = status::pending_resize(&wanted.typed)
        {
            self.allocations.count(uid, &current.typed);
            return Err(verdict);
        }
        self.allocations
            .resize(uid, &current.typed, &wanted.typed, self.node)
    }
}
