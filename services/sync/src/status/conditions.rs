//! The conditions that a kubelet owns, and our mark on run-once pods. All others are left as they are.

use farnode_kube::{api_time, keys, non_empty};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition, PodStatus};

use super::{
    Notice,
    containers::{Role, all_statuses, has_passed, has_run},
};

const SANDBOX: &str = "PodReadyToStartContainers";
const DISRUPTION: &str = "DisruptionTarget";

/// `Ok` for a condition that holds, else why it does not.
type Verdict = Result<(), Notice>;

fn holds(status: Option<&PodStatus>, kind: &str) -> bool {
    let mut conditions = status
        .into_iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == kind && condition.status == "True")
}

/// Whether the status shows that a provider has held the pod.
pub fn was_taken(pod: &Pod) -> bool {
    holds(pod.status.as_ref(), SANDBOX) || all_statuses(pod).any(has_run)
}

/// Whether the scheduler placed the pod, or its node has admitted it.
pub fn is_scheduled(pod: &Pod) -> bool {
    holds(pod.status.as_ref(), "PodScheduled")
}

pub fn is_dispatched(pod: &Pod) -> bool {
    holds(pod.status.as_ref(), keys::DISPATCHED)
}

pub fn set_dispatched(pod: &Pod, status: &mut PodStatus, dispatched: bool, now: Timestamp) {
    let verdict = if dispatched {
        Ok(())
    } else {
        Err(Notice::new("Declined", "the provider did not take the pod"))
    };
    set(pod, status, keys::DISPATCHED, verdict, now);
}

/// Since when the pod has been on its way out.
pub fn disrupted_since(pod: &Pod) -> Option<Timestamp> {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    Some(
        conditions
            .find(|held| held.type_ == DISRUPTION && held.status == "True")?
            .last_transition_time
            .as_ref()?
            .0,
    )
}

/// An eviction in the cluster that came first keeps its own words.
pub fn mark_disrupted(pod: &Pod, status: &mut PodStatus, why: Notice, now: Timestamp) {
    if !holds(Some(status), DISRUPTION) {
        set(pod, status, DISRUPTION, Ok(()), now);
        for condition in status
            .conditions
            .iter_mut()
            .flatten()
            .filter(|held| held.type_ == DISRUPTION)
        {
            (condition.reason, condition.message) = (
                non_empty(why.reason.clone()),
                non_empty(why.message.clone()),
            );
        }
    }
}

pub fn node_not_ready() -> Notice {
    Notice::new("NodeNotReady", "the pod's node is not ready")
}

pub fn mark_node_not_ready(pod: &Pod, status: &mut PodStatus, now: Timestamp) {
    if holds(Some(status), "Ready") {
        set(pod, status, "Ready", Err(node_not_ready()), now);
    }
}

/// Sets the conditions from the containers, and from the phase that is already in `status`. An obstacle keeps
/// the pod unready whatever its containers say.
pub fn derive(
    pod: &Pod,
    status: &mut PodStatus,
    containers: &[(ContainerStatus, Role)],
    held: bool,
    obstacle: Option<Notice>,
    now: Timestamp,
) {
    let none_lack = |reason, what, lacks: &dyn Fn(&ContainerStatus, Role) -> bool| {
        let names: Vec<_> = containers
            .iter()
            .filter(|(status, role)| lacks(status, *role))
            .map(|(status, _)| &*status.name)
            .collect();
        if names.is_empty() {
            Ok(())
        } else {
            Err(Notice::new(
                reason,
                format!("containers with {what} status: [{}]", names.join(" ")),
            ))
        }
    };
    let outcome = match status.phase.as_deref() {
        Some("Succeeded") => Err(Notice::new("PodCompleted", "")),
        Some("Failed") => Err(Notice::new("PodFailed", "")),
        _ => Ok(()),
    };
    // It stays true for a pod that the provider has lost, as the record that it once had it.
    let sandbox = outcome.is_ok() && (held || holds(Some(status), SANDBOX));
    let initialized = match containers
        .iter()
        .any(|(status, role)| *role == Role::App && has_run(status))
    {
        true => Ok(()),
        false => none_lack("ContainersNotInitialized", "incomplete", &|status, role| {
            role != Role::App && !has_passed(status, role)
        }),
    };
    let containers_ready = outcome.and(none_lack(
        "ContainersNotReady",
        "unready",
        &|status, role| role != Role::Init && !status.ready,
    ));
    let ready = containers_ready
        .clone()
        .and(gates(pod, status))
        .and(obstacle.map_or(Ok(()), Err));

    set(
        pod,
        status,
        SANDBOX,
        if sandbox {
            Ok(())
        } else {
            Err(Notice::new("", ""))
        },
        now,
    );
    set(pod, status, "Initialized", initialized, now);
    set(pod, status, "Ready", ready, now);
    set(pod, status, "ContainersReady", containers_ready, now);
    set(pod, status, "PodScheduled", Ok(()), now);
}

fn gates(pod: &Pod, status: &PodStatus) -> Verdict {
    let gates = pod
        .spec
        .iter()
        .flat_map(|spec| spec.readiness_gates.iter().flatten());
    let closed: Vec<_> = gates
        .map(|gate| &*gate.condition_type)
        .filter(|kind| !holds(Some(status), kind))
        .collect();
    match closed.is_empty() {
        true => Ok(()),
        false => Err(Notice::new(
            "ReadinessGatesNotReady",
            format!("readiness gates that are not true: [{}]", closed.join(" ")),
        )),
    }
}

/// Sets one condition. Its transition time moves only when it flips.
fn set(pod: &Pod, status: &mut PodStatus, kind: &str, verdict: Verdict, now: Timestamp) {
    let mut fresh = PodCondition {
        type_: kind.to_owned(),
        status: if verdict.is_ok() { "True" } else { "False" }.to_owned(),
        reason: verdict
            .as_ref()
            .err()
            .and_then(|why| non_empty(why.reason.clone())),
        message: verdict.err().and_then(|why| non_empty(why.message)),
        last_transition_time: Some(api_time(now)),
        last_probe_time: None,
        observed_generation: pod.metadata.generation,
    };
    let conditions = status.conditions.get_or_insert_default();
    match conditions.iter_mut().find(|held| held.type_ == kind) {
        None => conditions.push(fresh),
        Some(held) => {
            if held.status == fresh.status && held.last_transition_time.is_some() {
                fresh.last_transition_time = held.last_transition_time.take();
            }
            *held = fresh;
        }
    }
}
