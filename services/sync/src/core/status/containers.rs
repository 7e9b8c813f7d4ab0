//! Derives the statuses of a pod's containers.

use std::collections::HashMap;

use farnode_core::{
    non_empty,
    text::{clip, one_line},
};
use farnode_proto::{
    provider::{self as proto, container_status::State},
    time::to_timestamp,
};
use farnode_rules::meta::api_time;
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{
        Container, ContainerState, ContainerStateRunning, ContainerStateTerminated,
        ContainerStatus, Pod,
    },
    apimachinery::pkg::apis::meta::v1::Time,
};

use super::container_state::{
    all_statuses, ephemeral_statuses, has_run, has_succeeded, last_terminated, running,
    running_state, terminated, terminated_state, waiting_state,
};
use crate::core::{
    limits::MAX_PARTS,
    notice::Notice,
    spec::{ContainerKind, containers_with_kinds, may_restart},
};

const MAX_TERMINATION_MESSAGE: usize = 4096;

/// Why an ephemeral container has ended that was never sent.
const REFUSED: &str = "ProviderUnsupported";

/// A container's status, with the part that the container plays.
pub struct KindedStatus {
    pub status: ContainerStatus,
    pub kind: ContainerKind,
}

/// The statuses in the order in which the containers start.
pub fn derive(
    pod: &Pod,
    report: Option<&proto::PodStatus>,
    pod_ended: bool,
    notice: Option<&Notice>,
    now: Timestamp,
) -> Vec<KindedStatus> {
    let why_waiting = why_waiting(pod, notice);
    let previous_by_name: HashMap<&str, _> = all_statuses(pod)
        .chain(ephemeral_statuses(pod))
        .map(|status| (&*status.name, status))
        .collect();
    let reported_by_name = report.map(reported_by_name).unwrap_or_default();
    let unreported = proto::ContainerStatus::default();

    let mut earlier_inits_succeeded = true;
    let mut statuses = Vec::new();
    let ephemeral = ephemeral_containers(pod);
    for (spec, kind) in containers_to_show(pod, &ephemeral) {
        let blank = ContainerStatus {
            name: spec.name.clone(),
            ..Default::default()
        };
        let previous = *previous_by_name.get(&*spec.name).unwrap_or(&&blank);
        let reported = *reported_by_name.get(&*spec.name).unwrap_or(&&unreported);

        let mut status = match report {
            // The API server refuses a status in which a container that may not restart has done
            // so.
            _ if has_ended_for_good(pod, spec, previous, kind) => previous.clone(),
            Some(report) => from_report(pod, spec, previous, report, reported, &why_waiting, now),
            None => without_report(spec, previous, &why_waiting),
        };
        // As with a kubelet, a container whose turn never came goes on waiting in an ended pod.
        if pod_ended && (earlier_inits_succeeded || has_run(&status)) {
            mark_ended(&mut status, notice);
        }
        if kind == ContainerKind::Ephemeral {
            end_if_lost(&mut status, previous);
            status.ready = false;
        }
        if kind == ContainerKind::Init {
            status.ready = has_succeeded(&status);
            earlier_inits_succeeded &= status.ready;
        }
        status.last_state.get_or_insert_default();
        statuses.push(KindedStatus { status, kind });
    }
    statuses
}

/// A pod with more containers than any budget allows shows only its first app. A status for each
/// could pass the API server's limit on an object, and then the pod's refusal could not be written.
fn containers_to_show<'a>(
    pod: &'a Pod,
    ephemeral: &'a [Container],
) -> Vec<(&'a Container, ContainerKind)> {
    let mut containers: Vec<_> = containers_with_kinds(pod).collect();
    if containers.len() > MAX_PARTS {
        containers.retain(|(_, kind)| *kind == ContainerKind::App);
        containers.truncate(1);
    }
    let ephemeral = ephemeral.iter().take(MAX_PARTS);
    containers.extend(ephemeral.map(|spec| (spec, ContainerKind::Ephemeral)));
    containers
}

/// The pod's ephemeral containers, with as much of each as its status shows.
fn ephemeral_containers(pod: &Pod) -> Vec<Container> {
    let specs = pod.spec.iter();
    specs
        .flat_map(|spec| spec.ephemeral_containers.iter().flatten())
        .map(|spec| Container {
            name: spec.name.clone(),
            image: spec.image.clone(),
            ..Default::default()
        })
        .collect()
}

/// An ephemeral container never starts again, so one that ran and now waits has ended unseen.
fn end_if_lost(status: &mut ContainerStatus, previous: &ContainerStatus) {
    if running(previous).is_some() && running(status).is_none() && terminated(status).is_none() {
        *status = previous.clone();
        mark_ended(status, None);
    }
}

pub fn reported_by_name(report: &proto::PodStatus) -> HashMap<&str, &proto::ContainerStatus> {
    // Of two with one name, the first counts.
    let containers = report.containers.iter().rev();
    containers
        .map(|container| (&*container.name, container))
        .collect()
}

/// Ends the ephemeral containers that have yet to run, or `kubectl debug` would wait for ever.
pub fn refuse_ephemeral(containers: &mut [KindedStatus], provider: &str) {
    for KindedStatus { status, kind } in containers {
        if *kind == ContainerKind::Ephemeral && !has_run(status) {
            status.state = Some(terminated_state(ContainerStateTerminated {
                exit_code: 128,
                reason: Some(REFUSED.to_owned()),
                message: Some(format!(
                    "provider {provider} does not support ephemeral containers"
                )),
                ..Default::default()
            }));
        }
    }
}

/// Whether [`refuse_ephemeral`] has ended this container.
pub fn was_refused(status: &ContainerStatus) -> bool {
    terminated(status).is_some_and(|ended| ended.reason.as_deref() == Some(REFUSED))
}

/// The reason for a waiting container for which the provider gives none.
fn why_waiting(pod: &Pod, notice: Option<&Notice>) -> Notice {
    let has_inits = containers_with_kinds(pod).any(|(_, kind)| kind != ContainerKind::App);
    let creating = if has_inits {
        "PodInitializing"
    } else {
        "ContainerCreating"
    };
    match notice {
        // To a kubelet, a pod whose volumes are not ready is still being created.
        Some(notice) if notice.reason == "FailedMount" => Notice::new(creating, &notice.message),
        Some(notice) => notice.clone(),
        None => Notice::new(creating, ""),
    }
}

fn has_ended_for_good(
    pod: &Pod,
    spec: &Container,
    status: &ContainerStatus,
    kind: ContainerKind,
) -> bool {
    terminated(status).is_some_and(|ended| !may_restart(pod, spec, kind, ended.exit_code))
}

fn from_report(
    pod: &Pod,
    spec: &Container,
    previous: &ContainerStatus,
    report: &proto::PodStatus,
    reported: &proto::ContainerStatus,
    why_waiting: &Notice,
    now: Timestamp,
) -> ContainerStatus {
    // The count never falls, whatever the provider says.
    let restart_count = restart_count(report, reported, &spec.name).max(previous.restart_count);
    let container_id = if reported.container_id.is_empty() {
        let uid = pod.metadata.uid.as_deref().unwrap_or_default();
        format!("farnode://{uid}-{}-{restart_count}", spec.name)
    } else {
        one_line(&reported.container_id)
    };
    let same_run = (restart_count == previous.restart_count).then_some(previous);
    let run = RunDefaults {
        container_id: &container_id,
        started_at: same_run
            .and_then(running)
            .and_then(|running| running.started_at.clone()),
        now,
    };

    let state = match &reported.state {
        Some(State::Running(running)) => run.running(running),
        Some(State::Terminated(ended)) => run.terminated(ended, same_run.and_then(terminated)),
        Some(State::Waiting(waiting)) if !waiting.reason.is_empty() => {
            waiting_state(&waiting.reason, &waiting.message)
        }
        _ => waiting_state(&why_waiting.reason, &why_waiting.message),
    };
    let last_state = match &reported.last_termination {
        Some(ended) => Some(run.terminated(ended, same_run.and_then(last_terminated))),
        None if same_run.is_some() => previous.last_state.clone(),
        None => last_state_after(previous),
    };

    let has_started = reported.running().is_some_and(|running| !running.starting);
    let is_unready = reported.running().is_some_and(|running| running.unready);
    let image = non_empty(one_line(&reported.image)).or_else(|| spec.image.clone());
    let mut status = ContainerStatus {
        name: spec.name.clone(),
        image: image.unwrap_or_default(),
        image_id: one_line(&reported.image_id),
        ready: has_started && !is_unready,
        started: Some(has_started),
        restart_count,
        state: Some(state),
        last_state,
        stop_signal: non_empty(one_line(&reported.stop_signal)),
        ..Default::default()
    };
    if has_run(&status) {
        status.container_id = Some(container_id);
    }
    status
}

/// The restarts that the provider has counted, and those from before it last lost the pod.
fn restart_count(report: &proto::PodStatus, reported: &proto::ContainerStatus, name: &str) -> i32 {
    let revision = report.revision.as_ref();
    let earlier = revision.and_then(|revision| revision.earlier_restarts.get(name));
    let count = reported
        .restart_count
        .saturating_add(earlier.copied().unwrap_or_default());
    i32::try_from(count).unwrap_or(i32::MAX)
}

/// Fills in what a provider leaves out about a run. A missing time becomes the time at which sync
/// first saw the state.
struct RunDefaults<'a> {
    container_id: &'a str,
    /// The start that the previous status gives for this run.
    started_at: Option<Time>,
    now: Timestamp,
}

impl RunDefaults<'_> {
    fn running(&self, reported: &proto::ContainerRunning) -> ContainerState {
        let started_at = to_timestamp(reported.started_at)
            .map(api_time)
            .or_else(|| self.started_at.clone())
            .unwrap_or(api_time(self.now));
        running_state(ContainerStateRunning {
            started_at: Some(started_at),
        })
    }

    /// `known` is the same termination, as the previous status has it.
    fn terminated(
        &self,
        reported: &proto::ContainerTerminated,
        known: Option<&ContainerStateTerminated>,
    ) -> ContainerState {
        let default_reason = match reported.exit_code {
            0 => "Completed",
            _ => "Error",
        };
        let reason = non_empty(one_line(&reported.reason)).unwrap_or(default_reason.to_owned());
        let known_start = match known {
            Some(known) => known.started_at.clone(),
            None => self.started_at.clone(),
        };
        let started_at = to_timestamp(reported.started_at).map(api_time);
        let finished_at = to_timestamp(reported.finished_at)
            .map(api_time)
            .or_else(|| known?.finished_at.clone())
            .unwrap_or(api_time(self.now));
        terminated_state(ContainerStateTerminated {
            exit_code: reported.exit_code,
            reason: Some(reason),
            message: non_empty(clip(&reported.message, MAX_TERMINATION_MESSAGE).to_owned()),
            started_at: started_at.or(known_start),
            finished_at: Some(finished_at),
            container_id: Some(self.container_id.to_owned()),
            signal: None,
        })
    }
}

/// The status of a container that no provider holds.
fn without_report(spec: &Container, previous: &ContainerStatus, why: &Notice) -> ContainerStatus {
    ContainerStatus {
        image: spec.image.clone().unwrap_or_default(),
        ready: false,
        started: Some(false),
        state: Some(waiting_state(&why.reason, &why.message)),
        last_state: last_state_after(previous),
        ..previous.clone()
    }
}

/// The `lastState` once the previous status's run is over. If it was running, it has ended unseen.
fn last_state_after(previous: &ContainerStatus) -> Option<ContainerState> {
    if running(previous).is_some() {
        return Some(terminated_state(unknown_end(previous)));
    }
    match terminated(previous) {
        Some(ended) => Some(terminated_state(ended.clone())),
        None => previous.last_state.clone(),
    }
}

/// Makes the status that of a container in a pod that has ended.
fn mark_ended(status: &mut ContainerStatus, notice: Option<&Notice>) {
    if terminated(status).is_some() {
        return;
    }
    let mut end = unknown_end(status);
    status.state = if running(status).is_some() {
        Some(terminated_state(end))
    } else if has_run(status) {
        // It was waiting to restart, so its last run was its final one.
        status.last_state.take()
    } else {
        if let Some(notice) = notice {
            end.reason = Some(notice.reason.clone());
            end.message = non_empty(notice.message.clone());
        }
        Some(terminated_state(end))
    };
    status.ready = false;
    status.started = Some(false);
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
