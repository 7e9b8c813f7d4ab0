//! What to do next for one pod. The caller performs the step, notes its result in the pod's
//! [`state`](super::state), and asks again.
//!
//! | the cluster has the pod | its provider      | decided in    |
//! | ----------------------- | ----------------- | ------------- |
//! | yes                     | does not list it  | `unlisted`    |
//! | yes                     | lists it          | `listed`      |
//! | yes                     | has it gated      | `gated`       |
//! | yes                     | cannot be reached | `unreachable` |
//! | no                      | may still have it | `orphan`      |

mod ending;
mod facts;
mod gated;
mod listed;
mod orphan;
mod step;
mod unlisted;
mod unreachable;
mod update;

use farnode_core::keys;
use farnode_rules::pods::is_unwelcome_daemon;
use k8s_openapi::api::core::v1::Pod;

pub use self::{
    ending::FORCED_GRACE,
    facts::{ConnectedProvider, PodFacts, ProviderOutage, Reachability, RunOnceGuard, WantedPod},
    step::{ApplyMode, ClusterRequest, PodStep, ProviderCall},
};
use super::{
    notice::Notice,
    state::{Admission, PodShutdown, PodState},
    status::{self, Situation},
};

pub fn next_step(facts: &PodFacts) -> PodStep {
    let Some(pod) = facts.live_pod() else {
        return orphan::next_step(facts);
    };
    // Once the Node is deleted, all that is left for sync to do is to end its pods.
    if !facts.node.exists && ending::requested_grace(pod).is_none() {
        return PodStep::Rest;
    }
    if is_withheld(facts, pod) {
        return withhold(facts, pod);
    }

    let provider = match facts.provider {
        Reachability::Connected(provider) => provider,
        Reachability::Unreachable(outage) => return unreachable::next_step(facts, pod, outage),
    };
    let step = match facts.report {
        Some(report) => listed::next_step(facts, pod, report, provider),
        None => unlisted::next_step(facts, pod, provider),
    };
    step.or(|| wait_for_deadline(facts, pod))
}

/// Whether the next step is the same whatever the pod's inputs, so that they are not to be built.
/// Building them copies the pod's Secrets to some providers, which only an admitted pod may cause.
pub fn ignores_inputs(pod: &Pod, state: &PodState) -> bool {
    let is_to_be_stopped = pod.metadata.deletion_timestamp.is_some()
        && !matches!(state.shutdown, PodShutdown::Stopping { .. })
        && state.failed_call.is_none();
    is_to_be_stopped || !is_admitted(pod, state)
}

fn is_admitted(pod: &Pod, state: &PodState) -> bool {
    match state.admission {
        _ if state.delivery.was_taken() => true,
        Admission::Unjudged => {
            status::is_scheduled(pod) || status::was_taken(pod) || status::is_dispatched(pod)
        }
        Admission::Admitted | Admission::Refused(_) => true,
        Admission::Rejected(_) => false,
    }
}

/// Whether this is a DaemonSet's pod that is not allowed on virtual nodes, and has never been sent.
fn is_withheld(facts: &PodFacts, pod: &Pod) -> bool {
    let may_be_at_provider = facts.report.is_some()
        || facts.state.delivery.last_sent().is_some()
        || (matches!(facts.provider, Reachability::Unreachable(_)) && facts.may_have_run(pod));
    !may_be_at_provider && !facts.allows_daemon_sets && is_unwelcome_daemon(&pod.metadata)
}

/// The pod stays Pending, since its DaemonSet would replace a failed pod without end.
fn withhold(facts: &PodFacts, pod: &Pod) -> PodStep {
    if ending::requested_grace(pod).is_some() {
        return ending::finish(facts, pod, Situation::Ended(None));
    }
    let message = format!(
        "DaemonSet pods do not run on virtual nodes. While this one is Pending it uses up the \
         DaemonSet's maxUnavailable, which stalls its rollouts on real nodes too. To cure that, \
         give the DaemonSet the required node affinity {{key: {}, operator: DoesNotExist}}, or \
         run farnode taint with --exclude-daemonsets. To run the pod here, annotate its template \
         {}=true.",
        keys::PROVIDER,
        keys::ALLOW_DAEMONSET,
    );
    facts.write_waiting(pod, &Notice::new("DaemonSetNotAllowed", message))
}

fn wait_for_deadline(facts: &PodFacts, pod: &Pod) -> PodStep {
    let deadline = ending::active_deadline(pod);
    match deadline.and_then(|deadline| facts.time_until(deadline)) {
        Some(wait) => PodStep::Wait(wait),
        None => PodStep::Rest,
    }
}

#[cfg(test)]
mod tests;
