//! What a remote pod's state means at home.

use farnode_proto::{
    provider::{
        ContainerRunning, ContainerStatus, ContainerTerminated, ContainerWaiting, Disruption,
        PodStatus, container_status::State,
    },
    time::from_timestamp,
};
use farnode_rules::{decode::decode, pods::is_terminal, raw::RawObject};
use k8s_openapi::api::core::v1::{self as k8s, Pod, PodCondition};

use super::{gate, leftovers};

/// Why we are deleting a remote pod, if we are.
#[derive(Clone, Debug, PartialEq)]
pub enum DeletionIntent {
    None,
    /// sync has asked us to stop the pod.
    Stop,
    /// The pod found no place in the remote. This holds the message for its owner.
    HandBack(String),
}

/// Whether a remote pod still exists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CopyPresence {
    /// It exists, or we cannot rule that out.
    MayExist,
    /// It has left the remote for certain.
    Gone,
}

/// A pod that our types cannot read counts as one with no fields.
pub fn typed_pod(raw: &RawObject) -> Pod {
    decode(&raw.json).unwrap_or_default()
}

/// Brings the status at home up to the remote pod. A status that says `stopped` is final.
pub fn update(status: &mut PodStatus, pod: &Pod, intent: &DeletionIntent, presence: CopyPresence) {
    if status.stopped {
        return;
    }
    let remote = pod.status.clone().unwrap_or_default();

    // When a node falls silent, the remote's node controller changes only the pod's condition.
    let is_node_silent = condition(pod, "ContainersReady", "True").is_some()
        && condition(pod, "Ready", "False").is_some();
    let has_succeeded = phase(pod) == Some("Succeeded");
    let lists = [&remote.init_container_statuses, &remote.container_statuses];
    for container in &mut status.containers {
        let mut reports = lists.into_iter().flatten().flatten();
        if let Some(report) = reports.find(|report| report.name == container.name) {
            *container = container_status(report, is_node_silent);
        }
        if has_succeeded && container.terminated().is_none() {
            container.terminate(0, "", String::new());
        }
    }

    let addresses = remote.pod_ips.iter().flatten();
    status.ips = addresses.map(|address| address.ip.clone()).collect();
    if status.disruption.is_none() {
        status.disruption = disruption(pod, intent, presence);
    }
    status.stopped = presence == CopyPresence::Gone || is_terminal(Some(&remote));
    update_reason(status, pod, remote, presence);

    status.gate_id.clear();
    if let Some(id) = gate::id(pod)
        && !status.stopped
    {
        status.gate_id = id.to_owned();
        status.revision.get_or_insert_default().digest.clear();
    }
}

/// What the remote's scheduler has against the pod.
pub fn scheduling_message(pod: &Pod) -> Option<String> {
    let unscheduled = condition(pod, "PodScheduled", "False")?;
    // The condition stays for a moment after our own gate has opened.
    if unscheduled.reason.as_deref() == Some("SchedulingGated") && !gate::has_others(pod) {
        return None;
    }
    let message = unscheduled
        .message
        .as_deref()
        .unwrap_or("it cannot be scheduled");
    Some(format!("in the remote cluster: {message}"))
}

/// The disruption of a pod that is handed back.
pub fn handed_back(message: String) -> Disruption {
    Disruption {
        reason: "RemoteUnschedulable".to_owned(),
        message,
    }
}

fn phase(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

fn condition<'a>(pod: &'a Pod, type_: &str, status: &str) -> Option<&'a PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions
        .iter()
        .find(|condition| condition.type_ == type_ && condition.status == status)
}

fn container_status(remote: &k8s::ContainerStatus, is_node_silent: bool) -> ContainerStatus {
    let remote_state = remote.state.clone().unwrap_or_default();
    let state = if let Some(running) = remote_state.running {
        Some(State::Running(ContainerRunning {
            started_at: running.started_at.map(|time| from_timestamp(time.0)),
            starting: remote.started == Some(false),
            unready: !remote.ready || is_node_silent,
        }))
    } else if let Some(terminated) = &remote_state.terminated {
        Some(State::Terminated(termination(terminated)))
    } else {
        remote_state.waiting.map(|waiting| {
            State::Waiting(ContainerWaiting {
                reason: waiting.reason.unwrap_or_default(),
                message: waiting.message.unwrap_or_default(),
            })
        })
    };
    let last_run = remote.last_state.as_ref();
    ContainerStatus {
        name: remote.name.clone(),
        state,
        last_termination: last_run
            .and_then(|run| run.terminated.as_ref())
            .map(termination),
        restart_count: remote.restart_count.unsigned_abs(),
        container_id: remote.container_id.clone().unwrap_or_default(),
        image: remote.image.clone(),
        image_id: remote.image_id.clone(),
        ..Default::default()
    }
}

fn termination(remote: &k8s::ContainerStateTerminated) -> ContainerTerminated {
    ContainerTerminated {
        exit_code: remote.exit_code,
        reason: remote.reason.clone().unwrap_or_default(),
        message: remote.message.clone().unwrap_or_default(),
        started_at: remote
            .started_at
            .as_ref()
            .map(|time| from_timestamp(time.0)),
        finished_at: remote
            .finished_at
            .as_ref()
            .map(|time| from_timestamp(time.0)),
    }
}

fn update_reason(
    status: &mut PodStatus,
    pod: &Pod,
    remote: k8s::PodStatus,
    presence: CopyPresence,
) {
    let has_finished = phase(pod) == Some("Succeeded") || leftovers::are_being_ended(pod);
    if phase(pod) == Some("Failed") && !has_finished {
        // With no exit code to blame, only a reason makes the pod fail at home too.
        let mut ends = status
            .containers
            .iter()
            .filter_map(|container| container.terminated());
        let has_failed_container = ends.any(|end| end.exit_code != 0);
        let fallback = if has_failed_container {
            ""
        } else {
            "RemoteFailed"
        };
        status.reason = remote.reason.unwrap_or_else(|| fallback.to_owned());
        status.message = remote.message.unwrap_or_default();
    } else if has_finished || presence == CopyPresence::Gone {
        status.reason.clear();
        status.message.clear();
    } else if let Some(message) = scheduling_message(pod) {
        status.reason = "RemotePending".to_owned();
        status.message = message;
    } else {
        status.reason = remote.reason.unwrap_or_default();
        status.message = remote.message.unwrap_or_default();
    }
}

fn disruption(pod: &Pod, intent: &DeletionIntent, presence: CopyPresence) -> Option<Disruption> {
    match intent {
        DeletionIntent::None => disruption_by_remote(pod, presence),
        DeletionIntent::HandBack(message) if presence == CopyPresence::Gone => {
            Some(handed_back(message.clone()))
        }
        // A pod that is not gone yet may still find a node.
        DeletionIntent::HandBack(_) => None,
        DeletionIntent::Stop => None,
    }
}

/// The eviction or deletion of the pod by somebody in the remote, if there was one.
fn disruption_by_remote(pod: &Pod, presence: CopyPresence) -> Option<Disruption> {
    let was_interrupted = was_interrupted(pod);

    // The condition alone can be left by an eviction that never took place.
    if let Some(target) = condition(pod, "DisruptionTarget", "True")
        && (was_interrupted || phase(pod) == Some("Failed"))
    {
        let details = [target.reason.as_deref(), target.message.as_deref()];
        let details = Vec::from_iter(details.into_iter().flatten()).join(": ");
        return Some(Disruption {
            reason: "RemoteEvicted".to_owned(),
            message: format!("the pod was evicted in the remote cluster ({details})"),
        });
    }

    let went_unfinished = presence == CopyPresence::Gone && !is_terminal(pod.status.as_ref());
    if was_interrupted || went_unfinished {
        return Some(Disruption {
            reason: "RemoteDeleted".to_owned(),
            message: "the pod was deleted in the remote cluster".to_owned(),
        });
    }
    None
}

/// Whether a deletion cut the pod short, rather than tidying it away after its end.
fn was_interrupted(pod: &Pod) -> bool {
    let Some(deadline) = &pod.metadata.deletion_timestamp else {
        return false;
    };
    let grace = pod
        .metadata
        .deletion_grace_period_seconds
        .unwrap_or_default();
    let deleted_at = deadline.0.as_second() - grace;
    let ended_after_deletion = pod
        .status
        .iter()
        .flat_map(|status| status.container_statuses.iter().flatten())
        .filter_map(|container| {
            container
                .state
                .as_ref()?
                .terminated
                .as_ref()?
                .finished_at
                .as_ref()
        })
        .any(|finished_at| finished_at.0.as_second() >= deleted_at);
    !is_terminal(pod.status.as_ref()) || ended_after_deletion
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{CopyPresence::*, *};

    /// A remote pod whose container, unless it is running, ended at second 10.
    fn pod(phase: &str, deleted_at_second: Option<u8>) -> Pod {
        let time = |second: u8| format!("2030-01-01T00:00:{second:02}Z");
        let state = match phase {
            "Running" => json!({"running": {}}),
            _ => json!({"terminated": {"exitCode": 0, "finishedAt": time(10)}}),
        };
        let container = json!({
            "name": "c",
            "image": "",
            "imageID": "",
            "ready": true,
            "restartCount": 0,
            "state": state,
        });
        let pod = json!({
            "metadata": {"deletionTimestamp": deleted_at_second.map(time)},
            "status": {"phase": phase, "containerStatuses": [container]},
        });
        serde_json::from_value(pod).unwrap()
    }

    /// After these states: whether the pod has stopped, and why it has failed or is disrupted.
    fn outcome(states: &[(Pod, CopyPresence)], intent: &DeletionIntent) -> String {
        let mut status = PodStatus {
            containers: vec![ContainerStatus::new("c")],
            ..Default::default()
        };
        for (pod, presence) in states {
            update(&mut status, pod, intent, *presence);
        }
        let state = if status.stopped { "stopped" } else { "live" };
        let reason = status.disruption.map_or(status.reason, |why| why.reason);
        format!("{state} {reason}").trim_end().to_owned()
    }

    #[test]
    fn a_deletion_fails_a_pod_only_if_it_came_before_the_end_and_not_from_us() {
        let not_by_us = DeletionIntent::None;
        for (pod, presence, expected) in [
            (pod("Running", Some(5)), MayExist, "live RemoteDeleted"),
            (pod("Succeeded", Some(5)), Gone, "stopped RemoteDeleted"),
            (pod("Running", None), Gone, "stopped RemoteDeleted"),
            (pod("Succeeded", Some(20)), Gone, "stopped"),
            (pod("Failed", None), MayExist, "stopped RemoteFailed"),
        ] {
            assert_eq!(outcome(&[(pod, presence)], &not_by_us), expected);
        }

        let ended_first = [
            (pod("Succeeded", None), MayExist),
            (pod("Succeeded", Some(10)), Gone),
        ];
        assert_eq!(outcome(&ended_first, &not_by_us), "stopped");

        let interrupted = [(pod("Succeeded", Some(5)), Gone)];
        assert_eq!(outcome(&interrupted, &DeletionIntent::Stop), "stopped");
    }

    #[test]
    fn a_pod_is_handed_back_only_once_its_copy_is_gone() {
        let intent = DeletionIntent::HandBack("no room".into());
        let after = |presence| outcome(&[(pod("Running", Some(5)), presence)], &intent);
        assert_eq!(after(MayExist), "live");
        assert_eq!(after(Gone), "stopped RemoteUnschedulable");
    }
}
