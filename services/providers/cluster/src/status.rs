//! What a remote pod's state means at home. Pure.

use farnode_kube::pods::is_terminal;
use farnode_proto::{
    provider::{
        ContainerRunning, ContainerStatus, ContainerTerminated, ContainerWaiting, Disruption,
        PodStatus, container_status::State,
    },
    time::from_timestamp,
};
use k8s_openapi::api::core::v1::{self as k8s, Pod, PodCondition};

pub const UNSCHEDULABLE: &str = "RemoteUnschedulable";

/// Why we are deleting a remote pod, if we are.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Intent {
    #[default]
    None,
    Stop,
    /// With the message for its owner.
    HandBack(String),
}

fn condition<'a>(pod: &'a Pod, kind: &str, status: &str) -> Option<&'a PodCondition> {
    pod.status
        .iter()
        .flat_map(|all| all.conditions.iter().flatten())
        .find(|held| held.type_ == kind && held.status == status)
}

/// What the remote scheduler has against the pod.
pub fn scheduling_message(pod: &Pod) -> Option<String> {
    condition(pod, "PodScheduled", "False").map(|held| {
        format!(
            "in the remote cluster: {}",
            held.message.as_deref().unwrap_or("it cannot be scheduled")
        )
    })
}

fn ended(state: &k8s::ContainerStateTerminated) -> ContainerTerminated {
    ContainerTerminated {
        exit_code: state.exit_code,
        reason: state.reason.clone().unwrap_or_default(),
        message: state.message.clone().unwrap_or_default(),
        started_at: state.started_at.as_ref().map(|time| from_timestamp(time.0)),
        finished_at: state
            .finished_at
            .as_ref()
            .map(|time| from_timestamp(time.0)),
    }
}

fn container(remote: &k8s::ContainerStatus, node_in_trouble: bool) -> ContainerStatus {
    let state = remote.state.clone().unwrap_or_default();
    let running = state.running.map(|running| ContainerRunning {
        started_at: running.started_at.map(|time| from_timestamp(time.0)),
        starting: remote.started == Some(false),
        unready: !remote.ready || node_in_trouble,
    });
    let waiting = state.waiting.map(|why| ContainerWaiting {
        reason: why.reason.unwrap_or_default(),
        message: why.message.unwrap_or_default(),
    });
    ContainerStatus {
        name: remote.name.clone(),
        state: running
            .map(State::Running)
            .or(state.terminated.as_ref().map(ended).map(State::Terminated))
            .or(waiting.map(State::Waiting)),
        last_termination: remote
            .last_state
            .as_ref()
            .and_then(|last| last.terminated.as_ref())
            .map(ended),
        restart_count: remote.restart_count.unsigned_abs(),
        container_id: remote.container_id.clone().unwrap_or_default(),
        image: remote.image.clone(),
        image_id: remote.image_id.clone(),
    }
}

/// Whether a deletion cut the pod short, rather than tidying it away after its end.
fn was_interrupted(pod: &Pod) -> bool {
    let Some(deadline) = &pod.metadata.deletion_timestamp else {
        return false;
    };
    let asked_at = deadline.0.as_second()
        - pod
            .metadata
            .deletion_grace_period_seconds
            .unwrap_or_default();
    let states = pod
        .status
        .iter()
        .flat_map(|status| status.container_statuses.iter().flatten())
        .filter_map(|held| held.state.as_ref());
    let mut ends = states.filter_map(|state| state.terminated.as_ref()?.finished_at.as_ref());
    !is_terminal(pod.status.as_ref()) || ends.any(|end| end.0.as_second() >= asked_at)
}

fn disruption(pod: &Pod, intent: &Intent, gone: bool) -> Option<Disruption> {
    let (reason, message) = match (intent, condition(pod, "DisruptionTarget", "True")) {
        (Intent::Stop, _) => return None,
        (Intent::HandBack(message), _) => (UNSCHEDULABLE, gone.then(|| message.clone())?),
        // The condition alone can be left by an eviction that never took place.
        (_, Some(held))
            if was_interrupted(pod)
                || pod
                    .status
                    .as_ref()
                    .is_some_and(|status| status.phase.as_deref() == Some("Failed")) =>
        {
            let words = [&held.reason, &held.message]
                .into_iter()
                .flatten()
                .cloned()
                .collect::<Vec<_>>()
                .join(": ");
            (
                "RemoteEvicted",
                format!("the pod was evicted in the remote cluster ({words})"),
            )
        }
        _ if was_interrupted(pod) || (gone && !is_terminal(pod.status.as_ref())) => (
            "RemoteDeleted",
            "the pod was deleted in the remote cluster".to_owned(),
        ),
        _ => return None,
    };
    Some(Disruption {
        reason: reason.to_owned(),
        message,
    })
}

/// Brings the status up to the remote pod, which with `gone` has left the remote for certain. An end is final.
pub fn update(status: &mut PodStatus, pod: &Pod, intent: &Intent, gone: bool) {
    if status.stopped {
        return;
    }
    let remote = pod.status.clone().unwrap_or_default();
    // The remote's node controller changes only the pod's condition when a node falls silent.
    let node_in_trouble = condition(pod, "ContainersReady", "True").is_some()
        && condition(pod, "Ready", "False").is_some();
    for held in &mut status.containers {
        let mut reported = remote
            .init_container_statuses
            .iter()
            .chain(&remote.container_statuses)
            .flatten();
        if let Some(reported) = reported.find(|reported| reported.name == held.name) {
            *held = container(reported, node_in_trouble);
        }
        if remote.phase.as_deref() == Some("Succeeded") && held.terminated().is_none() {
            held.terminate(0, "", String::new());
        }
    }
    status.ips = remote
        .pod_ips
        .iter()
        .flatten()
        .map(|address| address.ip.clone())
        .collect();
    status.disruption = status
        .disruption
        .take()
        .or_else(|| disruption(pod, intent, gone));
    status.stopped = gone || is_terminal(Some(&remote));

    let has_failed_container = status
        .containers
        .iter()
        .any(|held| held.terminated().is_some_and(|end| end.exit_code != 0));
    let failure = remote
        .reason
        .clone()
        .or((!has_failed_container).then(|| "RemoteFailed".to_owned()));
    (status.reason, status.message) = match (remote.phase.as_deref(), scheduling_message(pod)) {
        (Some("Succeeded"), _) => Default::default(),
        (Some("Failed"), _) => (
            failure.unwrap_or_default(),
            remote.message.unwrap_or_default(),
        ),
        _ if gone => Default::default(),
        (_, Some(message)) => ("RemotePending".to_owned(), message),
        _ => (
            remote.reason.unwrap_or_default(),
            remote.message.unwrap_or_default(),
        ),
    };
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Whether the pod has stopped, and why it has failed or is disrupted.
    fn outcome(steps: &[(&str, Option<&str>, bool)], intent: Intent) -> (bool, String) {
        let mut status = PodStatus {
            containers: vec![ContainerStatus::new("c")],
            ..Default::default()
        };
        for (phase, deleted_at, gone) in steps {
            let ended =
                json!({"terminated": {"exitCode": 0, "finishedAt": "2030-01-01T00:00:10Z"}});
            let state: Value = if *phase == "Running" {
                json!({"running": {}})
            } else {
                ended
            };
            let container = json!({"name": "c", "image": "", "imageID": "", "ready": true, "restartCount": 0, "state": state});
            let metadata = json!({"deletionTimestamp": deleted_at.map(|second| format!("2030-01-01T00:00:{second}Z"))});
            let pod = json!({"metadata": metadata, "status": {"phase": phase, "containerStatuses": [container]}});
            update(
                &mut status,
                &serde_json::from_value(pod).unwrap(),
                &intent,
                *gone,
            );
        }
        (
            status.stopped,
            status.disruption.map_or(status.reason, |why| why.reason),
        )
    }

    #[test]
    fn a_deletion_fails_a_pod_only_if_it_came_before_the_end_and_not_from_us() {
        let expect = |stopped, reason: &str| (stopped, reason.to_owned());
        assert_eq!(
            outcome(&[("Running", Some("05"), false)], Intent::None),
            expect(false, "RemoteDeleted")
        );
        assert_eq!(
            outcome(&[("Succeeded", Some("05"), true)], Intent::None),
            expect(true, "RemoteDeleted")
        );
        assert_eq!(
            outcome(&[("Running", None, true)], Intent::None),
            expect(true, "RemoteDeleted")
        );
        assert_eq!(
            outcome(&[("Succeeded", Some("20"), true)], Intent::None),
            expect(true, "")
        );
        assert_eq!(
            outcome(
                &[("Succeeded", None, false), ("Succeeded", Some("10"), true)],
                Intent::None
            ),
            expect(true, "")
        );
        assert_eq!(
            outcome(&[("Succeeded", Some("05"), true)], Intent::Stop),
            expect(true, "")
        );
        assert_eq!(
            outcome(&[("Failed", None, false)], Intent::None),
            expect(true, "RemoteFailed")
        );
    }

    #[test]
    fn a_pod_is_handed_back_only_once_its_copy_is_gone() {
        let intent = || Intent::HandBack("no room".into());
        assert_eq!(
            outcome(&[("Running", Some("05"), false)], intent()),
            (false, String::new())
        );
        assert_eq!(
            outcome(&[("Running", Some("05"), true)], intent()),
            (true, UNSCHEDULABLE.to_owned())
        );
    }
}
