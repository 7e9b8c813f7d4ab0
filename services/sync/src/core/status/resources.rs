//! The resources in a pod's status, and the conditions of a resize.

use std::collections::{BTreeMap, HashMap};

use farnode_core::{non_empty, quantity::Amount};
use farnode_proto::provider as proto;
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{ContainerStatus, Pod, PodStatus, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};

use super::{
    conditions,
    container_state::all_statuses,
    containers::{KindedStatus, reported_by_name},
};
use crate::core::{
    notice::Notice,
    spec::{containers_with_kinds, differ_in_size, requests_and_limits},
};

pub const RESIZE_PENDING: &str = "PodResizePending";
pub const RESIZE_IN_PROGRESS: &str = "PodResizeInProgress";

/// How far the resources in force are from those of the spec.
pub enum ResizeState {
    Done,
    /// The change is on its way. The notice is empty unless it has met an error.
    InProgress(Notice),
    /// The change is deferred or infeasible.
    Pending(Notice),
}

/// Why the pod's status says that its resize is deferred or infeasible, if it does.
pub fn pending_resize(pod: &Pod) -> Option<Notice> {
    let condition = conditions::find_true(pod.status.as_ref(), RESIZE_PENDING)?;
    let message = condition.message.as_deref().unwrap_or_default();
    Some(Notice::new(condition.reason.as_deref()?, message))
}

/// Fills in the containers' resources, which are also the record that a resize is judged against.
///
/// `is_delivered` says that the report is about sync's newest revision, and `held` why that lacks
/// the spec's resources, if it does.
pub fn derive(
    pod: &Pod,
    report: Option<&proto::PodStatus>,
    is_delivered: bool,
    held: Option<&Notice>,
    containers: &mut [KindedStatus],
) -> ResizeState {
    let problem = report.and_then(|report| report.resize_problem.as_ref());
    let problem = problem.map(|problem| Notice::new(&problem.reason, &problem.message));
    let (pending, error) = match problem {
        Some(problem) if matches!(&*problem.reason, "Deferred" | "Infeasible") => {
            (Some(problem), None)
        }
        Some(problem) => (None, Some(Notice::new("Error", problem.message))),
        None => (None, None),
    };
    let pending = held.cloned().or(pending);

    let progress = ResizeProgress {
        // A pod that has yet to start will do so with whatever it has been granted.
        is_delivered: is_delivered || (report.is_none() && !conditions::was_taken(pod)),
        is_accepted: pending.is_none(),
    };
    // An API server that counts no generations knows no resizes, and would drop these fields.
    let has_differences =
        pod.metadata.generation.is_some() && progress.fill_in(pod, report, containers);
    match (pending, error) {
        (Some(why), _) => ResizeState::Pending(why),
        (None, Some(error)) => ResizeState::InProgress(error),
        (None, None) if has_differences => ResizeState::InProgress(Notice::new("", "")),
        (None, None) => ResizeState::Done,
    }
}

struct ResizeProgress {
    is_delivered: bool,
    /// Nobody has found the spec's resources too large.
    is_accepted: bool,
}

impl ResizeProgress {
    /// Returns whether any container has other resources than its spec says.
    fn fill_in(
        &self,
        pod: &Pod,
        report: Option<&proto::PodStatus>,
        containers: &mut [KindedStatus],
    ) -> bool {
        let specs: HashMap<&str, _> = containers_with_kinds(pod)
            .map(|(spec, _)| (&*spec.name, spec))
            .collect();
        let earlier: HashMap<&str, &ContainerStatus> = all_statuses(pod)
            .map(|status| (&*status.name, status))
            .collect();
        let reported = report.map(reported_by_name).unwrap_or_default();

        let mut has_differences = false;
        for KindedStatus { status, .. } in containers {
            let Some(spec) = specs.get(&*status.name) else {
                continue;
            };
            let wanted = requests_and_limits(spec.resources.as_ref());
            let earlier = earlier.get(&*status.name);
            let reported = reported.get(&*status.name);
            let in_force = match reported.and_then(|reported| reported.resources.as_ref()) {
                Some(reported) => from_report(&wanted, reported),
                None if self.is_delivered && self.is_accepted => wanted.clone(),
                None => earlier
                    .and_then(|earlier| earlier.resources.clone())
                    .unwrap_or_else(|| wanted.clone()),
            };

            has_differences |= differ_in_size(&wanted, &in_force);
            status.allocated_resources = if self.is_accepted {
                wanted.requests
            } else {
                in_force.requests.clone()
            };
            status.resources = Some(in_force);
        }
        has_differences
    }
}

fn from_report(
    wanted: &ResourceRequirements,
    reported: &proto::ContainerResources,
) -> ResourceRequirements {
    ResourceRequirements {
        requests: checked(wanted.requests.as_ref(), &reported.requests),
        limits: checked(wanted.limits.as_ref(), &reported.limits),
        claims: None,
    }
}

/// The valid quantities that a provider reports for the resources that the spec names. The API
/// server would refuse a status with any other.
fn checked(
    wanted: Option<&BTreeMap<String, Quantity>>,
    reported: &BTreeMap<String, String>,
) -> Option<BTreeMap<String, Quantity>> {
    let entries = wanted?.iter().filter_map(|(name, written)| {
        let amount = Amount::saturating_parse(reported.get(name)?)?;
        // The spec's own spelling is the one that the API server keeps.
        let quantity = if Amount::saturating_parse(&written.0) == Some(amount) {
            written.clone()
        } else {
            Quantity(amount.to_string())
        };
        Some((name.clone(), quantity))
    });
    non_empty(entries.collect())
}

impl ResizeState {
    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Pending(_))
    }

    /// As with a kubelet, each condition is there only while it is true.
    pub fn set_conditions(self, pod: &Pod, status: &mut PodStatus, now: Timestamp) {
        let current = match self {
            Self::Done => None,
            Self::InProgress(why) => Some((RESIZE_IN_PROGRESS, why)),
            Self::Pending(why) => Some((RESIZE_PENDING, why)),
        };
        for kind in [RESIZE_PENDING, RESIZE_IN_PROGRESS] {
            let Some((_, why)) = current.as_ref().filter(|(current, _)| *current == kind) else {
                conditions::remove(status, kind);
                continue;
            };
            let condition = conditions::set(status, kind, Ok(()), now);
            condition.reason = non_empty(why.reason.clone());
            condition.message = non_empty(why.message.clone());
            // It is about the newest spec, whether or not the provider has that.
            condition.observed_generation = pod.metadata.generation;
        }
    }
}
