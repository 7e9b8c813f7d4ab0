//! The conditions that a kubelet owns, and our mark on run-once pods. All others stay as they are.

use std::collections::HashSet;

use farnode_core::{keys, non_empty, text::one_line};
use farnode_rules::meta::api_time;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodCondition, PodStatus};

use super::{
    container_state::{all_statuses, has_run, has_succeeded},
    containers::KindedStatus,
};
use crate::core::{notice::Notice, spec::ContainerKind};

const SANDBOX: &str = "PodReadyToStartContainers";
const SCHEDULED: &str = "PodScheduled";
const DISRUPTION: &str = "DisruptionTarget";

/// `Ok` for a condition that is true, else why it is false.
type Truth = Result<(), Notice>;

/// The condition of this type, if it is true.
pub fn find_true<'a>(status: Option<&'a PodStatus>, kind: &str) -> Option<&'a PodCondition> {
    let mut conditions = status?.conditions.iter().flatten();
    conditions.find(|condition| condition.type_ == kind && condition.status == "True")
}

fn is_true(status: Option<&PodStatus>, kind: &str) -> bool {
    find_true(status, kind).is_some()
}

/// Whether the status shows that a provider has held the pod.
pub fn was_taken(pod: &Pod) -> bool {
    is_true(pod.status.as_ref(), SANDBOX) || all_statuses(pod).any(has_run)
}

/// Whether the scheduler placed the pod, or its node has admitted it.
pub fn is_scheduled(pod: &Pod) -> bool {
    is_true(pod.status.as_ref(), SCHEDULED)
}

pub fn unmark_scheduled(status: &mut PodStatus) {
    remove(status, SCHEDULED);
}

pub fn remove(status: &mut PodStatus, kind: &str) {
    if let Some(conditions) = &mut status.conditions {
        conditions.retain(|condition| condition.type_ != kind);
    }
}

/// Whether the pod is marked as one that may have been sent to its provider.
pub fn is_dispatched(pod: &Pod) -> bool {
    is_true(pod.status.as_ref(), keys::DISPATCHED)
}

pub fn mark_dispatched(status: &mut PodStatus, now: Timestamp) {
    set(status, keys::DISPATCHED, Ok(()), now);
}

/// Whether the pod is marked as one that may have passed this gate.
pub fn is_dispatched_behind(pod: &Pod, gate_id: &str) -> bool {
    let mark = find_true(pod.status.as_ref(), keys::DISPATCHED);
    mark.is_some_and(|mark| mark.message == Some(one_line(gate_id)))
}

pub fn mark_dispatched_behind(status: &mut PodStatus, gate_id: &str, now: Timestamp) {
    let mark = set(status, keys::DISPATCHED, Ok(()), now);
    mark.reason = Some("Gate".to_owned());
    mark.message = Some(one_line(gate_id));
}

/// Takes back the mark of [`mark_dispatched`].
pub fn mark_declined(status: &mut PodStatus, now: Timestamp) {
    let why = Notice::new("Declined", "the provider did not take the pod");
    set(status, keys::DISPATCHED, Err(why), now);
}

/// When the pod became the target of a disruption.
pub fn disrupted_since(pod: &Pod) -> Option<Timestamp> {
    let condition = find_true(pod.status.as_ref(), DISRUPTION)?;
    Some(condition.last_transition_time.as_ref()?.0)
}

/// If an eviction in the cluster came first, its reason and message stay.
pub fn mark_disrupted(status: &mut PodStatus, why: Notice, now: Timestamp) {
    if is_true(Some(status), DISRUPTION) {
        return;
    }
    let condition = set(status, DISRUPTION, Ok(()), now);
    condition.reason = non_empty(why.reason);
    condition.message = non_empty(why.message);
}

pub fn node_not_ready() -> Notice {
    Notice::new("NodeNotReady", "the pod's node is not ready")
}

pub fn mark_node_not_ready(status: &mut PodStatus, now: Timestamp) {
    if is_true(Some(status), "Ready") {
        set(status, "Ready", Err(node_not_ready()), now);
    }
}

/// Sets the conditions from the containers, and from the phase that is already in `status`. An
/// obstacle keeps the pod unready whatever its containers say.
pub fn derive(
    pod: &Pod,
    status: &mut PodStatus,
    containers: &[KindedStatus],
    is_listed: bool,
    obstacle: Option<Notice>,
    now: Timestamp,
) {
    let unfinished = match status.phase.as_deref() {
        Some("Succeeded") => Err(Notice::new("PodCompleted", "")),
        Some("Failed") => Err(Notice::new("PodFailed", "")),
        _ => Ok(()),
    };
    // This stays true for a pod that its provider has lost, as the record that it once had it.
    let sandbox = if unfinished.is_ok() && (is_listed || is_true(Some(status), SANDBOX)) {
        Ok(())
    } else {
        Err(Notice::new("", ""))
    };
    let containers_ready = unfinished.and_then(|()| all_ready(containers));
    let ready = containers_ready
        .clone()
        .and_then(|()| all_gates_open(pod, status))
        .and(obstacle.map_or(Ok(()), Err));

    set(status, SANDBOX, sandbox, now);
    set(status, "Initialized", initialized(containers), now);
    set(status, "Ready", ready, now);
    set(status, "ContainersReady", containers_ready, now);
    set(status, SCHEDULED, Ok(()), now);
}

fn initialized(containers: &[KindedStatus]) -> Truth {
    let an_app_has_run = containers
        .iter()
        .any(|container| container.kind == ContainerKind::App && has_run(&container.status));
    if an_app_has_run {
        return Ok(());
    }
    let incomplete = containers.iter().filter(|container| match container.kind {
        ContainerKind::Init => !has_succeeded(&container.status),
        ContainerKind::Sidecar => container.status.started != Some(true),
        ContainerKind::App | ContainerKind::Ephemeral => false,
    });
    true_if_none(incomplete, "ContainersNotInitialized", "incomplete")
}

fn all_ready(containers: &[KindedStatus]) -> Truth {
    let unready = containers
        .iter()
        .filter(|container| matches!(container.kind, ContainerKind::Sidecar | ContainerKind::App))
        .filter(|container| !container.status.ready);
    true_if_none(unready, "ContainersNotReady", "unready")
}

/// False if there are any such containers, with a message that names them.
fn true_if_none<'a>(
    containers: impl Iterator<Item = &'a KindedStatus>,
    reason: &str,
    adjective: &str,
) -> Truth {
    let names: Vec<&str> = containers
        .map(|container| container.status.name.as_str())
        .collect();
    if names.is_empty() {
        return Ok(());
    }
    let message = format!("containers with {adjective} status: [{}]", names.join(" "));
    Err(Notice::new(reason, message))
}

fn all_gates_open(pod: &Pod, status: &PodStatus) -> Truth {
    let conditions = status.conditions.iter().flatten();
    let open: HashSet<&str> = conditions
        .filter(|condition| condition.status == "True")
        .map(|condition| condition.type_.as_str())
        .collect();
    let closed: Vec<&str> = pod
        .spec
        .iter()
        .flat_map(|spec| spec.readiness_gates.iter().flatten())
        .map(|gate| gate.condition_type.as_str())
        .filter(|kind| !open.contains(kind))
        .collect();
    if closed.is_empty() {
        return Ok(());
    }
    let message = format!("readiness gates that are not true: [{}]", closed.join(" "));
    Err(Notice::new("ReadinessGatesNotReady", message))
}

/// Sets one condition, and returns it. Its transition time moves only when it flips.
pub fn set<'a>(
    status: &'a mut PodStatus,
    kind: &str,
    truth: Truth,
    now: Timestamp,
) -> &'a mut PodCondition {
    let mut new = PodCondition {
        type_: kind.to_owned(),
        status: "True".to_owned(),
        last_transition_time: Some(api_time(now)),
        observed_generation: status.observed_generation,
        ..Default::default()
    };
    if let Err(why) = truth {
        new.status = "False".to_owned();
        new.reason = non_empty(why.reason);
        new.message = non_empty(why.message);
    }

    let conditions = status.conditions.get_or_insert_default();
    let Some(index) = conditions.iter().position(|old| old.type_ == kind) else {
        return conditions.push_mut(new);
    };
    let old = &mut conditions[index];
    if old.status == new.status && old.last_transition_time.is_some() {
        new.last_transition_time = old.last_transition_time.take();
    }
    *old = new;
    old
}
