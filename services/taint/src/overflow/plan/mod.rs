//! Decides which waiting pods are granted which provider now.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use farnode_clients::reflector::ObjectName;
use farnode_core::duration::later;
use farnode_rules::{
    nodes::{is_node_ready, provider_of},
    placement::{self, MAX_PLACEMENT_RULES},
    resources::{self, Amounts},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::{
    claims::{ClaimPlace, claims_of},
    fit::{OverflowCandidate, OverflowNode, OverflowProvider},
    index::OverflowIndex,
    neighbours::{Neighbour, RequiredAffinities},
    pods::WaitingPod,
    policy::OverflowPolicy,
    reservation::GrantProgress,
};

/// How many grants are on their way at once. One namespace's burst leaves room for the others.
const MAX_SENDING: usize = 64;
const MAX_SENDING_IN_NAMESPACE: usize = 16;

/// The least time between two grants to one pod. The scheduler's own back-off is up to 10 s.
const SHORTEST_SECOND_WAIT: Duration = Duration::from_secs(15);

#[derive(Debug, Default)]
pub struct OverflowPlan {
    pub grants: Vec<PlannedGrant>,
    /// The pods whose wait is over but that stay at home, and why.
    pub staying: Vec<(ObjectName, String)>,
    /// When to plan again, even if nothing changes.
    pub next: Option<Timestamp>,
}

#[derive(Debug, PartialEq)]
pub struct PlannedGrant {
    pub pod: ObjectName,
    pub provider: String,
    /// The node whose room is kept for the pod. The scheduler may choose another.
    pub node: String,
}

/// Serves higher priorities first, and then older pods. `nodes` are those of the listed providers.
pub fn plan(index: &OverflowIndex, nodes: &[Arc<Node>], now: Timestamp) -> OverflowPlan {
    let mut plan = OverflowPlan::default();
    let mut wake_times = Vec::from_iter(index.avoidance.next_end(now));
    wake_times.extend(index.reservations.values().map(|it| it.kept_until));

    let mut due = Vec::new();
    for (name, pod) in &index.waiting {
        match due_at(index, name, pod) {
            Some(at) if at <= now => due.push((name, pod)),
            at => wake_times.extend(at),
        }
    }
    plan.next = wake_times.into_iter().filter(|at| *at > now).min();
    if due.is_empty() {
        return plan;
    }
    due.sort_by_key(|(name, pod)| (Reverse(pod.priority()), pod.pod.creation_timestamp(), *name));

    let mut sending: HashMap<&str, usize> = HashMap::new();
    for reservation in index.reservations.values() {
        if reservation.progress == GrantProgress::Sending {
            *sending.entry(&reservation.pod.0).or_default() += 1;
        }
    }
    let mut all_sending: usize = sending.values().sum();
    let mut planner = GrantPlanner::new(index, nodes, now);
    for (name, pod) in due {
        let in_namespace = sending.entry(&name.0).or_default();
        if all_sending >= MAX_SENDING || *in_namespace >= MAX_SENDING_IN_NAMESPACE {
            continue;
        }
        match planner.grant(name, pod) {
            Ok(grant) => {
                plan.grants.push(grant);
                *in_namespace += 1;
                all_sending += 1;
            }
            Err(why) => plan.staying.push((name.clone(), why)),
        }
    }
    plan
}

/// When the pod's wait is over. `None` while a grant is under way, or if its namespace has left.
fn due_at(index: &OverflowIndex, name: &ObjectName, pod: &WaitingPod) -> Option<Timestamp> {
    let policy = index.namespaces.get(&name.0)?.policy.as_ref();
    let reservation = index.reservations.get(pod.uid());
    let is_under_way = reservation.is_some_and(|it| it.progress != GrantProgress::Failed);
    let granted = index.granted.get(pod.uid());
    let is_cache_behind =
        granted.is_some_and(|it| it.node.is_some() || pod.grant.as_ref() != Some(&it.grant));
    if is_under_way || is_cache_behind {
        return None;
    }

    let wait = policy.map(|policy| policy.wait).unwrap_or_default();
    let end = match &pod.grant {
        // A pod that its provider has not taken waits anew for the next.
        Some(grant) => later(grant.at, wait.max(SHORTEST_SECOND_WAIT)),
        None => later(pod.history.since, wait),
    };
    let paused_until = match &pod.history.paused {
        Some((version, until)) if version == pod.version() => Some(*until),
        _ => None,
    };
    Some(end)
        .max(paused_until)
        .max(pod.awaits_scheduler_until())
}

/// The limits and the room that are left, as one plan uses them up.
struct GrantPlanner<'a> {
    index: &'a OverflowIndex,
    providers: HashMap<&'a str, OverflowProvider<'a>>,
    /// The namespace and the node of each granted pod that its provider has no room for.
    held_up: HashSet<(&'a str, &'a str)>,
    usage: HashMap<String, Amounts>,
    now: Timestamp,
}

impl<'a> GrantPlanner<'a> {
    fn new(index: &'a OverflowIndex, nodes: &[Arc<Node>], now: Timestamp) -> Self {
        let mut taken = index.taken();
        let mut neighbours = index.neighbours();
        let mut providers = HashMap::new();
        for name in &index.providers {
            let mut own = Vec::new();
            for node in nodes.iter().filter(|node| provider_of(node) == Some(name)) {
                let node_name = node.name_any();
                let is_dependable =
                    is_node_ready(node) && !index.avoidance.avoids_node(&node_name, now);
                let taken = taken.remove(&node_name).unwrap_or_default();
                let pods = neighbours.remove(node_name.as_str()).unwrap_or_default();
                own.push(OverflowNode::new(node.clone(), is_dependable, taken, pods));
            }
            own.sort_by(|a, b| a.name.cmp(&b.name));
            providers.insert(name.as_str(), OverflowProvider::new(name, own));
        }
        let held_up = (index.granted.values())
            .filter(|pod| pod.finds_provider_full)
            .filter_map(|pod| Some((pod.namespace.as_str(), pod.node.as_deref()?)));
        Self {
            index,
            providers,
            held_up: held_up.collect(),
            usage: index.usage(),
            now,
        }
    }

    /// Chooses a provider and counts the pod, or says why it stays.
    fn grant(&mut self, name: &ObjectName, pod: &'a WaitingPod) -> Result<PlannedGrant, String> {
        let (namespace, _) = name;
        let index = self.index;
        let policy = index.namespaces[namespace].policy.as_ref();
        let policy = policy.map_err(|error| format!("its namespace has a mistake in {error}"))?;
        let candidate = candidate(index, namespace, pod)?;
        let (provider, node_index) = self.first_fit(namespace, policy, &candidate)?;
        let is_counted =
            index.granted.contains_key(pod.uid()) || index.reservations.contains_key(pod.uid());
        if !is_counted {
            let used = self.usage.entry(namespace.clone()).or_default();
            if let Some(limit) = policy.limit_passed_by(used, &pod.requests) {
                return Err(format!("it would pass its namespace's limit of {limit}"));
            }
            resources::add_to(used, &pod.requests);
        }

        let mut node_name = String::new();
        if let Some(chosen) = self.providers.get_mut(provider) {
            let node = &mut chosen.nodes[node_index];
            resources::add_to(&mut node.taken, &pod.requests);
            node.pods.push(Neighbour::of(&pod.pod));
            node_name.clone_from(&node.name);
        }
        Ok(PlannedGrant {
            pod: name.clone(),
            provider: provider.to_owned(),
            node: node_name,
        })
    }

    /// The first provider that can run the pod, and the index of its node. The error has each
    /// provider's reason.
    fn first_fit<'p>(
        &self,
        namespace: &str,
        policy: &'p OverflowPolicy,
        pod: &OverflowCandidate,
    ) -> Result<(&'p str, usize), String> {
        let mut reasons = Vec::new();
        for name in &policy.providers {
            let is_avoided = self
                .index
                .avoidance
                .avoids_provider(namespace, name, self.now);
            let provider = &self.providers[name.as_str()];
            let is_held_up = |node: &OverflowNode| self.held_up.contains(&(namespace, &node.name));
            match provider.place(pod) {
                Ok(_) if provider.nodes.iter().any(is_held_up) => reasons.push(format!(
                    "provider {name} has said that it is full to a pod of this namespace"
                )),
                Ok(_) if is_avoided => reasons.push(format!(
                    "provider {name} is passed over for a while, since it has handed back or \
                     refused a pod of this namespace"
                )),
                Ok(node_index) => return Ok((name, node_index)),
                Err(why) => reasons.push(format!("provider {name} {why}")),
            }
        }
        Err(reasons.join("; "))
    }
}

/// Fails for a pod that no provider could run, whatever its nodes.
fn candidate<'a>(
    index: &'a OverflowIndex,
    namespace: &str,
    waiting: &'a WaitingPod,
) -> Result<OverflowCandidate<'a>, String> {
    let spec = waiting.pod.spec.as_ref().ok_or("it has no spec")?;
    if placement::has_too_many_rules(spec) {
        return Err(format!(
            "it has more than {MAX_PLACEMENT_RULES} selectors, tolerations, affinity rules and \
             values"
        ));
    }
    if spec.resource_claims.iter().flatten().next().is_some() {
        return Err("its resourceClaims are for devices at home".to_owned());
    }

    let mut storage_nodes = Vec::new();
    for name in claims_of(&waiting.pod) {
        let claim = index.claims.get(&(namespace.to_owned(), name.clone()));
        match claim.map(|claim| claim.place(&index.own_classes)) {
            None => return Err(format!("its claim {name} does not exist")),
            Some(ClaimPlace::Home) => return Err(format!("its claim {name} is storage at home")),
            Some(ClaimPlace::OnNode(node)) => storage_nodes.push(node),
            Some(ClaimPlace::Anywhere) => {}
        }
    }
    Ok(OverflowCandidate {
        waiting,
        spec,
        storage_nodes,
        affinities: RequiredAffinities::of(&waiting.pod),
    })
}

#[cfg(test)]
mod tests;
