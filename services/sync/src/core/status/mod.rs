//! A pod's status, derived as a kubelet derives it. Whatever sync does not own is carried over.

mod conditions;
mod container_state;
mod containers;
mod resources;

use farnode_core::non_empty;
use farnode_proto::provider as proto;
use farnode_rules::{meta::api_time, pods::is_terminal};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, ContainerStatus, HostIP, Pod, PodIP, PodStatus};

pub use self::{
    conditions::{
        disrupted_since, is_dispatched, is_dispatched_behind, is_scheduled, mark_declined,
        mark_dispatched, mark_dispatched_behind, was_taken,
    },
    container_state::{all_statuses, ephemeral_statuses, has_run, running, terminated},
    containers::was_refused,
    resources::{RESIZE_IN_PROGRESS, RESIZE_PENDING, pending_resize},
};
use self::{containers::KindedStatus, resources::ResizeState};
use super::{
    node::{NodeFacts, one_of_each_family},
    notice::Notice,
    spec::{ContainerKind, containers_with_kinds, may_restart},
};

/// Where a pod is. In each case, a notice says what sync knows to be wrong with it.
#[derive(Clone, Copy)]
pub enum Situation<'a> {
    /// Its provider lists it, with this report.
    Listed(&'a proto::PodStatus, Option<&'a Notice>),
    /// Its provider does not hold it yet, or no longer does.
    Waiting(Option<&'a Notice>),
    /// Nothing of it runs, and nothing will.
    Ended(Option<&'a Notice>),
}

/// What has become of the changes to a pod's spec.
#[derive(Clone, Copy, Default)]
pub struct SpecChanges<'a> {
    /// The provider lists the newest revision that sync has for it.
    pub are_delivered: bool,
    /// The provider is known not to run ephemeral containers.
    pub lacks_ephemeral: bool,
    /// Why the pod's new resources are not in that revision.
    pub held_resize: Option<&'a Notice>,
}

/// Whether the pod's phase is Succeeded or Failed.
pub fn has_terminal_phase(pod: &Pod) -> bool {
    is_terminal(pod.status.as_ref())
}

/// Whether, by the provider's report alone, nothing of the pod runs and nothing is due to.
pub fn has_ended(pod: &Pod, report: &proto::PodStatus) -> bool {
    if report.stopped {
        return true;
    }
    let mut reported = report.containers.iter();
    if reported.any(|container| container.running().is_some()) {
        return false;
    }

    let by_name = containers::reported_by_name(report);
    let final_exit_code = |container: &Container, kind| {
        let code = by_name.get(&*container.name)?.terminated()?.exit_code;
        (!may_restart(pod, container, kind, code)).then_some(code)
    };
    let final_exit_codes = |wanted: ContainerKind| {
        containers_with_kinds(pod)
            .filter(move |(_, kind)| *kind == wanted)
            .map(|(container, kind)| final_exit_code(container, kind))
    };
    let an_init_has_failed = final_exit_codes(ContainerKind::Init)
        .flatten()
        .any(|code| code != 0);
    let all_apps_are_done = final_exit_codes(ContainerKind::App).all(|code| code.is_some());
    an_init_has_failed || all_apps_are_done
}

/// The pod's whole new status. The same situation gives the same status at a later time.
pub fn derive(
    pod: &Pod,
    situation: Situation,
    changes: SpecChanges,
    node: &NodeFacts,
    now: Timestamp,
) -> PodStatus {
    let (report, ended, own_notice) = match situation {
        Situation::Listed(report, notice) => (Some(report), has_ended(pod, report), notice),
        Situation::Waiting(notice) => (None, false, notice),
        Situation::Ended(notice) => (None, true, notice),
    };
    let disruption = report.and_then(|report| disruption(pod, report));
    let notice = own_notice
        .or(disruption.as_ref())
        .cloned()
        .or_else(|| providers_notice(report?, ended));
    let mut containers = containers::derive(pod, report, ended, notice.as_ref(), now);
    if changes.lacks_ephemeral {
        containers::refuse_ephemeral(&mut containers, &node.provider);
    }
    let resize = resources::derive(
        pod,
        report,
        changes.are_delivered,
        changes.held_resize,
        &mut containers,
    );

    let mut status = pod.status.clone().unwrap_or_default();
    status.phase = Some(phase(&status, &containers, ended, notice.as_ref()).to_owned());
    status.reason = notice.as_ref().map(|notice| notice.reason.clone());
    status.message = notice.and_then(|notice| non_empty(notice.message));
    status.start_time.get_or_insert(api_time(now));
    if ended || (changes.are_delivered && !resize.is_pending()) {
        status.observed_generation = pod.metadata.generation;
    } else if pod.metadata.generation.is_some() {
        // The first generation is the pod as it was made, which is no change.
        status.observed_generation.get_or_insert(1);
    }
    set_addresses(&mut status, node, report);

    let obstacle = match &disruption {
        Some(disruption) => Some(disruption.clone()),
        None if !node.ready => Some(conditions::node_not_ready()),
        None => None,
    };
    let is_listed = report.is_some();
    conditions::derive(pod, &mut status, &containers, is_listed, obstacle, now);
    if let Some(disruption) = disruption {
        conditions::mark_disrupted(&mut status, disruption, now);
    }
    let resize = if ended { ResizeState::Done } else { resize };
    resize.set_conditions(pod, &mut status, now);

    set_containers(&mut status, containers);
    status
}

/// The status of a pod that waits for an unreachable provider. It does not mark the pod as
/// scheduled, since that would spare it admission.
pub fn awaiting_provider(
    pod: &Pod,
    why: &Notice,
    changes: SpecChanges,
    node: &NodeFacts,
    now: Timestamp,
) -> PodStatus {
    let mut status = derive(pod, Situation::Waiting(Some(why)), changes, node, now);
    if !is_scheduled(pod) {
        conditions::unmark_scheduled(&mut status);
    }
    status
}

/// The status as it is, but unready because its node is.
pub fn on_unready_node(pod: &Pod, now: Timestamp) -> PodStatus {
    let mut status = pod.status.clone().unwrap_or_default();
    conditions::mark_node_not_ready(&mut status, now);
    status
}

/// Why the provider is taking the pod away. A pod that was deleted first ends because of that, even
/// if a restarted provider takes its own stop for a disruption.
fn disruption(pod: &Pod, report: &proto::PodStatus) -> Option<Notice> {
    let disruption = report.disruption.as_ref()?;
    if pod.metadata.deletion_timestamp.is_some() && disrupted_since(pod).is_none() {
        return None;
    }
    Some(Notice::new(&disruption.reason, &disruption.message))
}

/// The provider's own reason. It does not count for a pod whose containers ended by themselves,
/// since their exit codes alone say how that went.
fn providers_notice(report: &proto::PodStatus, ended: bool) -> Option<Notice> {
    let ended_by_itself = ended && !report.stopped;
    if report.reason.is_empty() || ended_by_itself {
        return None;
    }
    Some(Notice::new(&report.reason, &report.message))
}

fn phase(
    previous: &PodStatus,
    containers: &[KindedStatus],
    ended: bool,
    notice: Option<&Notice>,
) -> &'static str {
    let mut apps = containers
        .iter()
        .filter(|container| container.kind == ContainerKind::App)
        .map(|container| &container.status);
    if ended {
        let has_succeeded = notice.is_none() && apps.all(container_state::has_succeeded);
        return if has_succeeded { "Succeeded" } else { "Failed" };
    }
    if previous.phase.as_deref() == Some("Running") || apps.all(has_run) {
        "Running"
    } else {
        "Pending"
    }
}

/// An address that is no longer known stays as it was.
fn set_addresses(status: &mut PodStatus, node: &NodeFacts, report: Option<&proto::PodStatus>) {
    let reported = report.iter().flat_map(|report| &report.host_ips);
    let host_ips = non_empty(one_of_each_family(reported.map(String::as_str)));
    let host_ips = host_ips.unwrap_or_else(|| node.ips.clone());
    if let Some(first) = host_ips.first() {
        status.host_ip = Some(first.clone());
        status.host_ips = Some(host_ips.into_iter().map(|ip| HostIP { ip }).collect());
    }

    let reported = report.iter().flat_map(|report| &report.ips);
    let pod_ips = one_of_each_family(reported.map(String::as_str));
    if let Some(first) = pod_ips.first() {
        status.pod_ip = Some(first.clone());
        status.pod_ips = Some(pod_ips.into_iter().map(|ip| PodIP { ip }).collect());
    }
}

/// As a kubelet lists them: init containers in their order, and the others by name.
fn set_containers(status: &mut PodStatus, containers: Vec<KindedStatus>) {
    let mut inits: Vec<ContainerStatus> = Vec::new();
    let mut apps: Vec<ContainerStatus> = Vec::new();
    let mut ephemeral: Vec<ContainerStatus> = Vec::new();
    for container in containers {
        match container.kind {
            ContainerKind::Init | ContainerKind::Sidecar => inits.push(container.status),
            ContainerKind::App => apps.push(container.status),
            ContainerKind::Ephemeral => ephemeral.push(container.status),
        }
    }
    apps.sort_by(|a, b| a.name.cmp(&b.name));
    ephemeral.sort_by(|a, b| a.name.cmp(&b.name));
    status.ephemeral_container_statuses = non_empty(ephemeral);
    status.init_container_statuses = non_empty(inits);
    status.container_statuses = non_empty(apps);
}

#[cfg(test)]
mod tests;
