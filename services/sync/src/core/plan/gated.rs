//! The plan for a wanted pod that its provider holds behind a gate: mark it, then open the gate.
//!
//! No instant is unsafe. Before the mark nothing has run, so the pod can be sent again. After it,
//! the provider lists the pod until somebody else deletes it. The mark names one gate for good, so
//! a pod that is made a second time never starts.

use farnode_proto::provider as proto;
use k8s_openapi::api::core::v1::Pod;

use super::{
    ending,
    facts::{ConnectedProvider, PodFacts, WantedPod},
    step::{ClusterRequest, PodStep},
    update,
};
use crate::core::{
    inputs::Blocker,
    status::{self, Situation},
};

pub fn next_step(
    facts: &PodFacts,
    pod: &Pod,
    report: &proto::PodStatus,
    provider: ConnectedProvider,
) -> PodStep {
    if !facts.is_confirmed(provider) {
        return PodStep::Confirm;
    }
    let is_marked = status::is_dispatched_behind(pod, &report.gate_id);
    if !is_marked && (status::is_dispatched(pod) || status::was_taken(pod)) {
        // The terminal phase then has this one stopped.
        return ending::finish(facts, pod, Situation::Ended(Some(&facts.lost_notice())));
    }

    match facts.wanted {
        WantedPod::Complete { .. } => {}
        WantedPod::Incomplete { gap: why, .. }
        | WantedPod::Blocked(Blocker::Wait(why) | Blocker::Refuse(why)) => {
            return facts.write_waiting(pod, why);
        }
        WantedPod::Blocked(Blocker::Loading) | WantedPod::Nothing => return PodStep::Rest,
    }

    let waiting = |failure| facts.derive_status(pod, Situation::Waiting(failure));
    if !is_marked {
        let mut status = waiting(None);
        status::mark_dispatched_behind(&mut status, &report.gate_id, facts.time);
        return PodStep::Request(ClusterRequest::WriteStatus(status.into()));
    }
    match update::due_call(facts, report, provider) {
        Ok(open) => facts
            .call(open, provider)
            .or(|| facts.write(pod, waiting(facts.state.failure_notice()))),
        Err(rest_or_wait) => rest_or_wait,
    }
}
