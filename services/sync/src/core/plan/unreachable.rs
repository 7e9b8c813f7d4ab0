//! The plan for a pod whose provider cannot be reached. Unreachable never means gone, so no pod
//! ends here.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;

use super::{
    ending,
    facts::{PodFacts, ProviderOutage},
    step::PodStep,
};
use crate::core::{
    notice::Notice,
    status::{self, Situation},
};

/// How long a provider may be unreachable before the pods that wait for it say so.
const QUIET_OUTAGE: Duration = Duration::from_secs(3);

pub fn next_step(facts: &PodFacts, pod: &Pod, outage: ProviderOutage) -> PodStep {
    if status::has_terminal_phase(pod) {
        return ending::finish(facts, pod, Situation::Ended(None));
    }

    let waits_to_start = ending::requested_grace(pod).is_none() && !facts.may_have_run(pod);
    if waits_to_start {
        return facts.not_before(outage.since + QUIET_OUTAGE, || {
            let message = format!(
                "provider {} cannot be reached: {}",
                facts.node.provider, outage.error
            );
            let notice = Notice::new("ProviderUnavailable", message);
            let status = status::awaiting_provider(
                pod,
                &notice,
                facts.spec_changes(),
                facts.node,
                facts.time,
            );
            facts.write(pod, status)
        });
    }

    if facts.node.ready {
        PodStep::Rest
    } else {
        facts.write(pod, status::on_unready_node(pod, facts.time))
    }
}
