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

/// A sync that has just started has yet to count the node's other pods. So for this long, it lets
/// an earlier one's verdict stand.
const WARM_UP: Duration = Duration::from_secs(3);

/// How long until the pod's held resize is judged for the first time, if it has not been.
pub fn wait_before_judging(record: &PodRecord) -> Option<Duration> {
    record.held_resize.as_ref()?.judged_in
}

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
        let judged_in = WARM_UP.checked_sub(record.first_seen.elapsed());
        let why = self
            .judge(uid, &current, pod, record, judged_in.is_some())
            .err()?;
        record.held_resize = Some(Box::new(HeldResize {
            why,
            sizes,
            judged_in,
        }));
        Some(current)
    }

    fn judge(
        &self,
        uid: &PodUid,
        current: &BoundPod,
        wanted: &BoundPod,
        record: &PodRecord,
        is_warming_up: bool,
    ) -> Result<(), Notice> {
        let provider = &self.node.provider;
        let has_started = record.state.delivery.was_taken() || status::was_taken(&wanted.typed);
        let lacks_resize = self
            .provider
            .is_some_and(|info| !info.can(Capability::Resize));
        if has_started && lacks_resize {
            self.allocations.count(uid, &current.typed);
            return Err(resize::unsupported(provider));
        }
        if resize::is_allocated(&wanted.typed) {
            self.allocations.count(uid, &wanted.typed);
            return Ok(());
        }
        if is_warming_up && let Some(verdict) = status::pending_resize(&wanted.typed) {
            self.allocations.count(uid, &current.typed);
            return Err(verdict);
        }
        self.allocations
            .resize(uid, &current.typed, &wanted.typed, self.node)
    }
}
