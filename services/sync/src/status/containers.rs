//! The statuses of a pod's containers.

use farnode_kube::{api_time, non_empty, pods::is_sidecar};
use farnode_proto::{
    provider::{self as proto, container_status::State},
    time::to_timestamp,
};
use farnode_server::text::{clip, one_line};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    Container, ContainerState, ContainerStateRunning, ContainerStateTerminated,
    ContainerStateWaiting, ContainerStatus, Pod,
};

use super::Notice;
use crate::inputs::restart_policy;

const MAX_TERMINATION_MESSAGE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Init,
    Sidecar,
    App,
}

/// A pod's containers in the order in which they start.
pub fn specs(pod: &Pod) -> impl Iterator<Item = (&Container, Role)> {
    pod.spec.iter().flat_map(|spec| {
        let role = |init: &Container| {
            if is_sidecar(init) {
                Role::Sidecar
            } else {
                Role::Init
            }
        };
        let inits = spec
            .init_containers
            .iter()
            .flatten()
            .map(move |init| (init, role(init)));
        inits.chain(spec.containers.iter().map(|app| (app, Role::App)))
    })
}

pub fn all_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| {
            status
                .init_container_statuses
                .iter()
                .chain(&status.container_statuses)
        })
        .flatten()
}

fn terminated(state: &Option<ContainerState>) -> Option<&ContainerStateTerminated> {
    state.as_ref()?.terminated.as_ref()
}

fn running(status: &ContainerStatus) -> Option<&ContainerStateRunning> {
    status.state.as_ref()?.running.as_ref()
}

pub fn has_run(status: &ContainerStatus) -> bool {
    running(status).is_some()
        || terminated(&status.state)
            .or(terminated(&status.last_state))
            .is_some()
}

pub fn has_succeeded(status: &ContainerStatus) -> bool {
    terminated(&status.state).is_some_and(|ended| ended.exit_code == 0)
}

/// Whether an init container or a sidecar has let the next container start.
pub fn has_passed(status: &ContainerStatus, role: Role) -> bool {
    if role == Role::Sidecar {
        status.started == Some(true)
    } else {
        has_succeeded(status)
    }
}

fn ended(state: ContainerStateTerminated) -> Option<ContainerState> {
    Some(ContainerState {
        terminated: Some(state),
        ..Default::default()
    })
}

fn waiting(reason: &str, message: &str) -> Option<ContainerState> {
    let waiting = ContainerStateWaiting {
        reason: Some(one_line(reason)),
        message: non_empty(one_line(message)),
    };
    Some(ContainerState {
        waiting: Some(waiting),
        ..Default::default()
    })
}

pub fn derive(
    pod: &Pod,
    observed: Option<&proto::PodStatus>,
    pod_ended: bool,
    notice: Option<&Notice>,
    now: Timestamp,
) -> Vec<(ContainerStatus, Role)> {
    let has_inits = specs(pod).any(|(_, role)| role != Role::App);
    let creating = if has_inits {
        "PodInitializing"
    } else {
        "ContainerCreating"
    };
    let idle = match notice {
        // To a kubelet, a pod whose volumes are not ready is still being created.
        Some(notice) if notice.reason == "FailedMount" => Notice::new(creating, &notice.message),
        notice => notice.cloned().unwrap_or(Notice::new(creating, "")),
    };
    let mut turn_came = true;
    let statuses = specs(pod).map(|(spec, role)| {
        let blank = ContainerStatus {
            name: spec.name.clone(),
            ..Default::default()
        };
        let previous = all_statuses(pod)
            .find(|status| status.name == spec.name)
            .unwrap_or(&blank);
        // The API server refuses a status in which a container that may not restart has done so.
        let is_final = |ended: &ContainerStateTerminated| {
            role != Role::Sidecar && !restart_policy(pod).restarts_after(ended.exit_code)
        };
        let mut status = match observed {
            _ if terminated(&previous.state).is_some_and(is_final) => previous.clone(),
            Some(observed) => reported(pod, spec, previous, observed, &idle, now),
            None => unheld(spec, previous, &idle),
        };
        if pod_ended && (turn_came || has_run(&status)) {
            close(&mut status, notice);
        }
        if role == Role::Init {
            status.ready = has_succeeded(&status);
        }
        turn_came &= role != Role::Init || status.ready;
        status.last_state.get_or_insert_default();
        (status, role)
    });
    statuses.collect()
}

/// Ephemeral containers end at once, so that `kubectl debug` does not wait for them for ever.
pub fn refuse_ephemeral(pod: &Pod, provider: &str) -> Vec<ContainerStatus> {
    let specs = pod
        .spec
        .iter()
        .flat_map(|spec| spec.ephemeral_containers.iter().flatten());
    let refused = specs.map(|spec| {
        let message = Some(format!(
            "provider {provider} does not support ephemeral containers"
        ));
        let state = ended(ContainerStateTerminated {
            exit_code: 128,
            reason: Some("ProviderUnsupported".to_owned()),
            message,
            ..Default::default()
        });
        let (name, image) = (spec.name.clone(), spec.image.clone().unwrap_or_default());
        ContainerStatus {
            name,
            image,
            state,
            last_state: Some(ContainerState::default()),
            ..Default::default()
        }
    });
    refused.collect()
}

fn reported(
    pod: &Pod,
    spec: &Container,
    previous: &ContainerStatus,
    observed: &proto::PodStatus,
    idle: &Notice,
    now: Timestamp,
) -> ContainerStatus {
    let unreported = proto::ContainerStatus::default();
    let seen = observed
        .containers
        .iter()
        .find(|seen| seen.name == spec.name)
        .unwrap_or(&unreported);
    let earlier = observed
        .revision
        .as_ref()
        .and_then(|revision| revision.earlier_restarts.get(&spec.name));
    let count = seen
        .restart_count
        .saturating_add(earlier.copied().unwrap_or_default());
    let restart_count = i32::try_from(count)
        .unwrap_or(i32::MAX)
        .max(previous.restart_count);
    let same_run = restart_count == previous.restart_count;
    let container_id = match seen.container_id.as_str() {
        "" => format!(
            "farnode://{}-{}-{restart_count}",
            pod.metadata.uid.as_deref().unwrap_or_default(),
            spec.name
        ),
        given => one_line(given),
    };

    // Times that the provider leaves out are those at which we first saw the state.
    let known_start = running(previous)
        .filter(|_| same_run)
        .and_then(|running| running.started_at.clone());
    let convert = |given: &proto::ContainerTerminated, known: Option<&ContainerStateTerminated>| {
        ContainerStateTerminated {
            exit_code: given.exit_code,
            reason: non_empty(one_line(&given.reason)).or(Some(
                if given.exit_code == 0 {
                    "Completed"
                } else {
                    "Error"
                }
                .to_owned(),
            )),
            message: non_empty(clip(&given.message, MAX_TERMINATION_MESSAGE).to_owned()),
            started_at: to_timestamp(given.started_at)
                .map(api_time)
                .or(known.map_or(known_start.clone(), |known| known.started_at.clone())),
            finished_at: to_timestamp(given.finished_at)
                .map(api_time)
                .or(known.and_then(|known| known.finished_at.clone()))
                .or(Some(api_time(now))),
            container_id: Some(container_id.clone()),
            signal: None,
        }
    };
    let state = match &seen.state {
        Some(State::Running(running)) => {
            let started_at = to_timestamp(running.started_at)
                .map(api_time)
                .or(known_start.clone())
                .or(Some(api_time(now)));
            Some(ContainerState {
                running: Some(ContainerStateRunning { started_at }),
                ..Default::default()
            })
        }
        Some(State::Terminated(given)) => ended(convert(
            given,
            terminated(&previous.state).filter(|_| same_run),
        )),
        Some(State::Waiting(given)) if !given.reason.is_empty() => {
            waiting(&given.reason, &given.message)
        }
        _ => waiting(&idle.reason, &idle.message),
    };
    let last_state = match &seen.last_termination {
        Some(given) => ended(convert(
            given,
            terminated(&previous.last_state).filter(|_| same_run),
        )),
        None if same_run => previous.last_state.clone(),
        None => unheld(spec, previous, idle).last_state,
    };
    let mut status = ContainerStatus {
        name: spec.name.clone(),
        image: non_empty(one_line(&seen.image))
            .or(spec.image.clone())
            .unwrap_or_default(),
        image_id: one_line(&seen.image_id),
        ready: seen
            .running()
            .is_some_and(|running| !running.starting && !running.unready),
        started: Some(seen.running().is_some_and(|running| !running.starting)),
        restart_count,
        state,
        last_state,
        ..Default::default()
    };
    status.container_id = has_run(&status).then_some(container_id);
    status
}

/// A container that no provider holds. If it ran, that run has ended unseen.
fn unheld(spec: &Container, previous: &ContainerStatus, idle: &Notice) -> ContainerStatus {
    let last = running(previous)
        .map(|_| unknown_end(previous))
        .or(terminated(&previous.state).cloned());
    ContainerStatus {
        image: spec.image.clone().unwrap_or_default(),
        ready: false,
        started: Some(false),
        state: waiting(&idle.reason, &idle.message),
        last_state: last.map_or_else(|| previous.last_state.clone(), ended),
        ..previous.clone()
    }
}

/// Makes the status that of a container in a pod that has ended.
fn close(status: &mut ContainerStatus, notice: Option<&Notice>) {
    if terminated(&status.state).is_some() {
        return;
    }
    let unknown = unknown_end(status);
    status.state = match notice {
        _ if running(status).is_some() => ended(unknown),
        _ if has_run(status) => status.last_state.take(),
        Some(Notice { reason, message }) => ended(ContainerStateTerminated {
            reason: Some(reason.clone()),
            message: non_empty(message.clone()),
            ..unknown
        }),
        None => ended(unknown),
    };
    (status.ready, status.started) = (false, Some(false));
}

/// How a kubelet describes the end of a container that it cannot find.
fn unknown_end(status: &ContainerStatus) -> ContainerStateTerminated {
    ContainerStateTerminated {
        exit_code: 137,
        reason: Some("ContainerStatusUnknown".to_owned()),
        message: Some("the provider has no record of how this container ended".to_owned()),
        started_at: running(status).and_then(|running| running.started_at.clone()),
        container_id: status.container_id.clone(),
        ..Default::default()
    }
}
