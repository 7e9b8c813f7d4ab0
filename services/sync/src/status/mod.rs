//! A pod's status, derived as a kubelet derives it. Whatever sync does not own is carried over.

mod conditions;
mod containers;

use std::net::IpAddr;

pub use conditions::{disrupted_since, is_dispatched, is_scheduled, set_dispatched, was_taken};
pub use containers::{all_statuses, has_run};
pub use farnode_kube::pods::is_terminal;
use farnode_kube::{api_time, non_empty};
use farnode_proto::provider as proto;
use farnode_server::text::one_line;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{HostIP, Pod, PodIP, PodStatus};

use crate::{inputs::restart_policy, world::NodeFacts};
use containers::Role;

/// A cause, for a status and an Event.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub reason: String,
    pub message: String,
}

impl Notice {
    pub fn new(reason: &str, message: impl AsRef<str>) -> Self {
        Self {
            reason: one_line(reason),
            message: one_line(message.as_ref()),
        }
    }
}

/// What is known of a pod.
#[derive(Clone, Copy)]
pub enum Report<'a> {
    /// The provider holds it. A notice says what is wrong besides.
    Observed(&'a proto::PodStatus, Option<&'a Notice>),
    /// The provider does not hold it yet, or no longer does.
    Waiting(Option<&'a Notice>),
    /// Nothing of it runs, and nothing will.
    Ended(Option<&'a Notice>),
}

/// Whether, by the provider's word alone, nothing of the pod runs and nothing is due to.
pub fn has_ended(pod: &Pod, observed: &proto::PodStatus) -> bool {
    let policy = restart_policy(pod);
    let final_code = |name: &str| {
        let ended = observed
            .containers
            .iter()
            .find(|container| container.name == name)?
            .terminated()?;
        Some(ended.exit_code).filter(|code| !policy.restarts_after(*code))
    };
    let with_role = |wanted| {
        containers::specs(pod)
            .filter(move |(_, role)| *role == wanted)
            .map(|(spec, _)| &spec.name)
    };
    let init_failed =
        with_role(Role::Init).any(|name| final_code(name).is_some_and(|code| code != 0));
    let work_done = with_role(Role::App).all(|name| final_code(name).is_some());
    observed.stopped
        || ((init_failed || work_done)
            && observed
                .containers
                .iter()
                .all(|container| container.running().is_none()))
}

/// The valid addresses among these, at most one of each family, as Kubernetes requires.
pub fn one_of_each_family<'a>(addresses: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut kept: Vec<IpAddr> = Vec::new();
    for ip in addresses
        .filter_map(|text| text.trim().parse::<IpAddr>().ok())
        .map(|ip| ip.to_canonical())
    {
        if kept.iter().all(|other| other.is_ipv4() != ip.is_ipv4()) {
            kept.push(ip);
        }
    }
    kept.iter().map(ToString::to_string).collect()
}

pub fn derive(pod: &Pod, report: Report, node: &NodeFacts, now: Timestamp) -> PodStatus {
    let mut status = pod.status.clone().unwrap_or_default();
    let (observed, ended, given) = match report {
        Report::Observed(observed, notice) => (Some(observed), has_ended(pod, observed), notice),
        Report::Waiting(notice) => (None, false, notice),
        Report::Ended(notice) => (None, true, notice),
    };
    let from_provider = observed.filter(|seen| !seen.reason.is_empty() && (seen.stopped || !ended));
    // A pod that was deleted first ends for that reason. A restarted provider may take its own stop for a disruption.
    let disruptable = pod.metadata.deletion_timestamp.is_none() || disrupted_since(pod).is_some();
    let disruption = observed
        .and_then(|seen| seen.disruption.as_ref())
        .filter(|_| disruptable)
        .map(|why| Notice::new(&why.reason, &why.message));
    let notice = given
        .cloned()
        .or(disruption.clone())
        .or(from_provider.map(|seen| Notice::new(&seen.reason, &seen.message)));

    let containers = containers::derive(pod, observed, ended, notice.as_ref(), now);
    let apps = || {
        containers
            .iter()
            .filter(|(_, role)| *role == Role::App)
            .map(|(container, _)| container)
    };
    let phase = match ended {
        true if notice.is_none() && apps().all(containers::has_succeeded) => "Succeeded",
        true => "Failed",
        false if status.phase.as_deref() == Some("Running") || apps().all(has_run) => "Running",
        false => "Pending",
    };
    status.phase = Some(phase.to_owned());
    status.reason = notice.as_ref().map(|notice| notice.reason.clone());
    status.message = notice.and_then(|notice| non_empty(notice.message));
    status.start_time.get_or_insert(api_time(now));
    status.observed_generation = pod.metadata.generation;
    if !node.ips.is_empty() {
        status.host_ip = node.ips.first().cloned();
        status.host_ips = Some(
            node.ips
                .iter()
                .map(|ip| HostIP { ip: ip.clone() })
                .collect(),
        );
    }
    if let Some(ips) = observed.and_then(|seen| non_empty(one_of_each_family(seen.ips.iter()))) {
        status.pod_ip = ips.first().cloned();
        status.pod_ips = Some(ips.into_iter().map(|ip| PodIP { ip }).collect());
    }
    let obstacle = disruption
        .clone()
        .or((!node.ready).then(conditions::node_not_ready));
    conditions::derive(
        pod,
        &mut status,
        &containers,
        observed.is_some(),
        obstacle,
        now,
    );
    if let Some(why) = disruption {
        conditions::mark_disrupted(pod, &mut status, why, now);
    }

    // By name, as a kubelet lists them; init containers in their order.
    let (mut apps, inits): (Vec<_>, Vec<_>) = containers
        .into_iter()
        .partition(|(_, role)| *role == Role::App);
    apps.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
    status.container_statuses =
        non_empty(apps.into_iter().map(|(container, _)| container).collect());
    status.init_container_statuses =
        non_empty(inits.into_iter().map(|(container, _)| container).collect());
    status.ephemeral_container_statuses =
        non_empty(containers::refuse_ephemeral(pod, &node.provider));
    status
}

/// The status of a pod that waits for its provider. It is not marked as scheduled, as that would spare it admission.
pub fn unjudged(pod: &Pod, notice: &Notice, node: &NodeFacts, now: Timestamp) -> PodStatus {
    let mut status = derive(pod, Report::Waiting(Some(notice)), node, now);
    status
        .conditions
        .get_or_insert_default()
        .retain(|condition| condition.type_ != "PodScheduled" || is_scheduled(pod));
    status
}

/// The status as it is, but unready because its node is.
pub fn unready(pod: &Pod, now: Timestamp) -> PodStatus {
    let mut status = pod.status.clone().unwrap_or_default();
    conditions::mark_node_not_ready(pod, &mut status, now);
    status
}

#[cfg(test)]
mod tests;
