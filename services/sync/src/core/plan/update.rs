//! When a pod that its provider lists is sent again.

use farnode_proto::{
    provider::{self as proto, Revision},
    time::to_timestamp,
};

use super::{
    facts::{ConnectedProvider, PodFacts, WantedPod},
    step::{ApplyMode, PodStep, ProviderCall},
};
use crate::core::state::Delivery;

/// The apply of the next revision, if the provider's is not the wanted one or a token in it is due.
/// Otherwise a rest, or a wait until then.
pub fn due_call(
    facts: &PodFacts,
    report: &proto::PodStatus,
    provider: ConnectedProvider,
) -> Result<ProviderCall, PodStep> {
    let (WantedPod::Complete { digest } | WantedPod::Incomplete { digest, .. }) = facts.wanted
    else {
        return Err(PodStep::Rest);
    };
    let listed = report.revision.clone().unwrap_or_default();
    if let Some(step) = reason_not_to_send(facts, digest, &listed, provider) {
        return Err(step);
    }

    // A provider that has lost a part of the pod lists an empty digest.
    let held = match facts.state.delivery.last_sent() {
        Some(sent) if listed.digest.is_empty() => sent,
        _ => &listed,
    };
    let mode = if !report.gate_id.is_empty() {
        ApplyMode::OpenGate(report.gate_id.clone())
    } else if held.digest == digest {
        ApplyMode::Refresh
    } else {
        ApplyMode::Update
    };
    let revision = facts.next_revision(digest, listed.number, listed.earlier_restarts);
    Ok(ProviderCall::Apply(revision, mode))
}

/// A rest or a wait, if the provider has the wanted content or is about to list it.
fn reason_not_to_send(
    facts: &PodFacts,
    digest: &str,
    listed: &Revision,
    provider: ConnectedProvider,
) -> Option<PodStep> {
    let delivery = &facts.state.delivery;
    let last_sent = delivery.last_sent();
    if last_sent.is_some_and(|sent| sent.number > listed.number) {
        return match delivery {
            // The provider's watch has yet to show the revision.
            Delivery::Accepted { revision, at }
                if revision.digest == digest && *at >= provider.snapshot_begun =>
            {
                Some(PodStep::Rest)
            }
            // The last revision could still arrive, so even the content that the provider lists
            // must be sent again, under a higher number.
            _ => None,
        };
    }

    if listed.digest != digest {
        return None;
    }
    match to_timestamp(listed.tokens_renew_at) {
        Some(due) => facts.time_until(due).map(PodStep::Wait),
        None => Some(PodStep::Rest),
    }
}
