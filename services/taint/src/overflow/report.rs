//! What has overflowed, for `farnode status`.

use std::collections::BTreeMap;

use farnode_rules::resources::{self, Amounts};
use k8s_openapi::api::core::v1::{Event, Namespace, Pod};
use kube::ResourceExt;

use super::{
    pods::GrantedPod,
    policy::{OverflowPolicy, not_listed},
};

/// One namespace's overflow, in words.
#[derive(Debug, PartialEq)]
pub struct OverflowSummary {
    /// The namespace's name.
    pub namespace: String,
    /// What its overflowed pods request, against any limit: `pods 3/20, cpu 1500m, memory 1Gi`.
    pub usage: String,
    /// Its settings, or what is wrong with them.
    pub notes: String,
}

/// A summary for each namespace that has opted in, or that still has overflowed pods. `pods` are
/// those with the label `farnode.dev/overflowed`, and `events` those with the reason
/// `InvalidOverflow`.
pub fn summarize_overflow(
    namespaces: &[Namespace],
    pods: &[Pod],
    events: &[Event],
) -> Vec<OverflowSummary> {
    let policies: BTreeMap<_, _> = namespaces
        .iter()
        .filter_map(|namespace| Some((namespace.name_any(), OverflowPolicy::read(namespace)?)))
        .collect();
    let mut usage: BTreeMap<_, _> = policies
        .keys()
        .map(|name| (name.clone(), Amounts::new()))
        .collect();
    for pod in pods.iter().filter_map(GrantedPod::read) {
        if !pod.requests.is_empty() {
            resources::add_to(usage.entry(pod.namespace).or_default(), &pod.requests);
        }
    }

    let summarize = |(namespace, used): (String, Amounts)| {
        let policy = policies.get(&namespace);
        let notes = match policy {
            Some(Ok(policy)) => match unlisted_provider(&namespace, policy, events) {
                Some(name) => {
                    format!("GRANTS NOTHING, unless the operator has since listed {name}")
                }
                None => settings(policy),
            },
            Some(Err(error)) => format!("GRANTS NOTHING: {error}"),
            None => "no longer enabled".to_owned(),
        };
        OverflowSummary {
            usage: against_limit(&used, policy.and_then(|it| it.as_ref().ok())),
            namespace,
            notes,
        }
    };
    usage.into_iter().map(summarize).collect()
}

/// A provider of the policy that the taint service has lately called unlisted. Only that service
/// knows the operator's list.
fn unlisted_provider<'a>(
    namespace: &str,
    policy: &'a OverflowPolicy,
    events: &[Event],
) -> Option<&'a String> {
    let messages: Vec<_> = events
        .iter()
        .filter(|event| event.involved_object.name.as_deref() == Some(namespace))
        .filter_map(|event| event.message.as_deref())
        .collect();
    let is_unlisted = |name: &&String| messages.iter().any(|it| it.contains(&not_listed(name)));
    policy.providers.iter().find(is_unlisted)
}

/// Pods choose the names of other resources, so only those with a limit are shown.
pub(super) fn shown_resources(policy: Option<&OverflowPolicy>) -> Vec<&str> {
    let mut shown = vec!["pods", "cpu", "memory"];
    for resource in policy.iter().flat_map(|policy| policy.limit.keys()) {
        if !shown.contains(&resource.as_str()) {
            shown.push(resource);
        }
    }
    shown
}

fn against_limit(used: &Amounts, policy: Option<&OverflowPolicy>) -> String {
    let describe = |resource: &str| {
        let amount = used.get(resource).copied().unwrap_or_default();
        match policy.and_then(|policy| policy.limit.get(resource)) {
            Some(limit) => format!("{resource} {amount}/{limit}"),
            None => format!("{resource} {amount}"),
        }
    };
    let parts: Vec<_> = shown_resources(policy).into_iter().map(describe).collect();
    parts.join(", ")
}

fn settings(policy: &OverflowPolicy) -> String {
    let mut notes = format!("after {}", farnode_core::duration::show(policy.wait));
    if !policy.providers.is_empty() {
        notes += &format!(", to {}", policy.providers.join(" then "));
    }
    if policy.returns {
        notes += ", and back";
    }
    notes
}
