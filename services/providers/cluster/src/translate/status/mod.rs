//! What a remote pod's state means at home.

use std::collections::HashMap;

use farnode_proto::{
    provider::{
        ContainerRunning, ContainerStatus, ContainerTerminated, ContainerWaiting, Disruption,
        PodStatus, container_status::State,
    },
    time::from_timestamp,
};
use farnode_rules::{
    decode::decode,
    pods::{container_statuses, is_terminal},
    raw::RawObject,
};
use k8s_openapi::api::core::v1::{self as k8s, Pod};
use kube::ResourceExt;

use super::{
    copy_state::{condition, init_and_app_containers, phase},
    ending, gate,
    home_names::with_home_names,
    leftovers, readiness,
    record::OriginRecord,
    resize,
};

/// The exit code that a kubelet gives a container which could not start.
const COULD_NOT_START: i32 = 128;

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
    let earlier = status.containers.clone();
    update_containers(&mut status.containers, pod);
    let obstacle = readiness::follow_copy(&mut status.containers, pod);
    status.resize_problem = resize::problem(pod);

    let addresses = remote.pod_ips.iter().flatten();
    status.ips = addresses.map(|address| address.ip.clone()).collect();
    status.host_ips = host_ips(&remote);
    if status.disruption.is_none() {
        status.disruption = disruption(pod, intent, presence);
    }
    status.stopped = presence == CopyPresence::Gone || is_terminal(Some(&remote));
    update_reason(status, pod, remote, presence);

    if !status.stopped {
        if !is_outcome_known(status, pod, intent) {
            ending::keep_back_last_end(&mut status.containers, &earlier, pod);
        }
        if let Some(obstacle) = obstacle
            && status.reason.is_empty()
        {
            status.reason = "RemoteNotReady".to_owned();
            status.message = obstacle;
        }
    }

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

/// Whether the copy's phase, when it comes, can add nothing to how the pod has ended.
fn is_outcome_known(status: &PodStatus, pod: &Pod, intent: &DeletionIntent) -> bool {
    let only_leftovers_run =
        leftovers::are_being_ended(pod) && ending::have_all_succeeded(&status.containers, pod);
    *intent == DeletionIntent::Stop || status.disruption.is_some() || only_leftovers_run
}

/// A kubelet before Kubernetes 1.29 gives only the first.
fn host_ips(remote: &k8s::PodStatus) -> Vec<String> {
    match &remote.host_ips {
        Some(all) => all.iter().map(|address| address.ip.clone()).collect(),
        None => Vec::from_iter(remote.host_ip.clone()),
    }
}

/// `own` has the containers from home, and none that the remote has added.
fn update_containers(own: &mut [ContainerStatus], pod: &Pod) {
    let recorded = OriginRecord::of(pod).pod.unwrap_or_default();
    let reports: HashMap<_, _> = container_statuses(pod)
        .map(|one| (&one.name, one))
        .collect();
    let has_succeeded = phase(pod) == Some("Succeeded");
    for container in own {
        if let Some(report) = reports.get(&container.name) {
            *container = container_status(report);
            container.resources = resize::in_force(report, pod, &recorded.resources);
            if let Some(State::Waiting(waiting)) = &mut container.state {
                waiting.message = with_home_names(&waiting.message, pod.labels());
            }
        }
        if let Some(why) = recorded.refused_containers.get(&container.name) {
            container.state = Some(State::Terminated(ContainerTerminated {
                exit_code: COULD_NOT_START,
                reason: "StartError".to_owned(),
                message: why.clone(),
                ..Default::default()
            }));
        }
        // The phase says nothing of an ephemeral container, or of one that the remote has removed.
        if has_succeeded
            && container.terminated().is_none()
            && init_and_app_containers(pod).any(|one| one.name == container.name)
        {
            container.terminate(0, "", String::new());
        }
    }
}

fn container_status(remote: &k8s::ContainerStatus) -> ContainerStatus {
    let remote_state = remote.state.clone().unwrap_or_default();
    let state = if let Some(running) = remote_state.running {
        Some(State::Running(ContainerRunning {
            started_at: running.started_at.map(|time| from_timestamp(time.0)),
            starting: remote.started == Some(false),
            unready: !remote.ready,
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
        stop_signal: remote.stop_signal.clone().unwrap_or_default(),
        resources: None,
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
    let has_finished = phase(pod) == Some("Succeeded")
        || leftovers::are_being_ended(pod)
        || has_failed_only_by_addition(status, pod, &remote);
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

/// Whether the copy has failed only by the exit code of a container that the remote has added.
fn has_failed_only_by_addition(status: &PodStatus, pod: &Pod, remote: &k8s::PodStatus) -> bool {
    let apps = remote.container_statuses.iter().flatten();
    let mut ends = apps.filter_map(|container| container.state.as_ref()?.terminated.as_ref());
    phase(pod) == Some("Failed")
        && remote.reason.is_none()
        && ends.any(|end| end.exit_code != 0)
        && ending::have_all_succeeded(&status.containers, pod)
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
mod tests;
