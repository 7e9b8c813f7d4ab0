//! Reads and makes the state in a container's status.

use farnode_core::{non_empty, text::one_line};
use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateRunning, ContainerStateTerminated, ContainerStateWaiting,
    ContainerStatus, Pod,
};

/// The statuses of a pod's init containers, and then of its other containers.
pub fn all_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.iter().flat_map(|status| {
        let inits = status.init_container_statuses.iter().flatten();
        inits.chain(status.container_statuses.iter().flatten())
    })
}

pub fn ephemeral_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod.status.iter();
    lists.flat_map(|status| status.ephemeral_container_statuses.iter().flatten())
}

pub fn running(status: &ContainerStatus) -> Option<&ContainerStateRunning> {
    status.state.as_ref()?.running.as_ref()
}

pub fn terminated(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    status.state.as_ref()?.terminated.as_ref()
}

/// How the run before the present one ended.
pub fn last_terminated(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    status.last_state.as_ref()?.terminated.as_ref()
}

/// Whether the container runs, or ever has.
pub fn has_run(status: &ContainerStatus) -> bool {
    running(status).is_some() || terminated(status).is_some() || last_terminated(status).is_some()
}

pub fn has_succeeded(status: &ContainerStatus) -> bool {
    terminated(status).is_some_and(|ended| ended.exit_code == 0)
}

pub fn running_state(running: ContainerStateRunning) -> ContainerState {
    ContainerState {
        running: Some(running),
        ..Default::default()
    }
}

pub fn terminated_state(ended: ContainerStateTerminated) -> ContainerState {
    ContainerState {
        terminated: Some(ended),
        ..Default::default()
    }
}

pub fn waiting_state(reason: &str, message: &str) -> ContainerState {
    let waiting = ContainerStateWaiting {
        reason: Some(one_line(reason)),
        message: non_empty(one_line(message)),
    };
    ContainerState {
        waiting: Some(waiting),
        ..Default::default()
    }
}
