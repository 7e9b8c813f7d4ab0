//! Which hop holds a pod. Pure, but for the age of a Lease.

use std::fmt;

use farnode_kube::{is_node_ready, keys, placement, pods::is_terminal, report::Standing};
use k8s_openapi::api::core::v1::{Node, NodeCondition, Pod, PodSpec, PodStatus, Taint};
use kube::ResourceExt;

use super::Farnode;
use crate::cluster::{is_live, provider_of};

#[derive(Debug, PartialEq)]
pub enum Hop {
    Nobody,
    Scheduler,
    Sync,
    Provider,
    Remote,
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nobody => "nobody",
            Self::Scheduler => "the scheduler",
            Self::Sync => "sync",
            Self::Provider => "the provider",
            Self::Remote => "the remote",
        })
    }
}

impl Farnode {
    /// What live leaders say of a provider.
    pub fn standings(&self, provider: &str) -> impl Iterator<Item = &Standing> {
        self.leaders
            .iter()
            .filter(|leader| is_live(&leader.lease))
            .filter_map(move |leader| leader.report.providers.get(provider))
    }

    fn node(&self, name: &str) -> Option<&Node> {
        self.nodes
            .iter()
            .find(|node| node.metadata.name.as_deref() == Some(name))
    }

    fn selected_by(&self, spec: &PodSpec) -> impl Iterator<Item = &Node> {
        self.nodes
            .iter()
            .filter(move |node| placement::selects(spec, &node.name_any(), node.labels()))
    }

    /// Whether the sync that last served the provider, or else every sync, is known to have no leader.
    fn lacks_sync(&self, provider: &str) -> bool {
        let syncs = || {
            self.leaders
                .iter()
                .filter(|leader| leader.service == "sync")
        };
        let own: Vec<_> = syncs()
            .filter(|sync| sync.report.providers.contains_key(provider))
            .collect();
        let known = if own.is_empty() {
            syncs().collect()
        } else {
            own
        };
        !known.is_empty() && known.iter().all(|sync| !is_live(&sync.lease))
    }
}

fn conditions(node: &Node) -> impl Iterator<Item = &NodeCondition> {
    node.status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten())
}

fn words(reason: &Option<String>, message: &Option<String>) -> String {
    [reason, message]
        .into_iter()
        .flatten()
        .cloned()
        .collect::<Vec<_>>()
        .join(": ")
}

/// Why the node is not Ready, and why its logs do not work.
pub fn troubles(node: &Node) -> impl Iterator<Item = String> {
    let watched =
        conditions(node).filter(|held| ["Ready", keys::CERTIFICATE].contains(&&*held.type_));
    watched
        .filter(|held| held.status != "True")
        .map(|held| words(&held.reason, &held.message))
}

/// What node-controller says while the node's provider does not answer.
pub fn outage(node: &Node) -> Option<String> {
    conditions(node)
        .find(|held| held.reason.as_deref() == Some("ProviderUnavailable"))?
        .message
        .clone()
}

/// Whether the pod is on one of our nodes, or could be.
pub fn concerns(pod: &Pod, farnode: &Farnode) -> bool {
    pod.spec.as_ref().is_some_and(|spec| match &spec.node_name {
        Some(node) => farnode.node(node).is_some(),
        None => farnode.selected_by(spec).next().is_some(),
    })
}

pub fn diagnose(pod: &Pod, farnode: &Farnode) -> (Hop, String) {
    let (spec, status) = (
        pod.spec.clone().unwrap_or_default(),
        pod.status.clone().unwrap_or_default(),
    );
    let deleted = pod.metadata.deletion_timestamp.is_some();
    let Some(name) = &spec.node_name else {
        return (Hop::Scheduler, unscheduled(&spec, &status, farnode));
    };
    let Some(node) = farnode.node(name) else {
        return (Hop::Nobody, format!("{name} is not one of farnode's nodes"));
    };
    let provider = provider_of(node);
    let back_end = if node.labels().contains_key(keys::CLUSTER_NODE) {
        Hop::Remote
    } else {
        Hop::Provider
    };
    let down = farnode.standings(provider).find(|standing| !standing.up);
    let down = down
        .map(|standing| {
            format!(
                "provider {provider} does not answer: {}",
                standing.last_error
            )
        })
        .or(outage(node));

    let ended = is_terminal(Some(&status));
    let ready = status
        .conditions
        .iter()
        .flatten()
        .any(|held| held.type_ == "Ready" && held.status == "True");
    let containers = || {
        status
            .init_container_statuses
            .iter()
            .chain(&status.container_statuses)
            .flatten()
    };
    let mut waits = containers().filter_map(|container| container.state.as_ref()?.waiting.as_ref());
    let wait = waits.find(|wait| wait.reason.as_deref() != Some("PodInitializing"));
    let (reason, message) = match wait.filter(|_| status.reason.is_none()) {
        Some(wait) => (&wait.reason, &wait.message),
        None => (&status.reason, &status.message),
    };
    let why = words(reason, message);
    match reason.as_deref().unwrap_or_default() {
        _ if ended && deleted && !pod.finalizers().is_empty() => (
            Hop::Nobody,
            format!(
                "it has ended, and is kept by the finalizers {}",
                pod.finalizers().join(", ")
            ),
        ),
        _ if ended && !deleted => (Hop::Nobody, format!("it has ended. {why}")),
        _ if ready && !deleted => (Hop::Nobody, "it is running and ready".to_owned()),
        _ if farnode.lacks_sync(provider) => (Hop::Sync, "sync has no live leader".to_owned()),
        _ if let Some(down) = down => (Hop::Provider, down),
        _ if deleted && ended => (
            Hop::Sync,
            "it has ended, and sync has not deleted it. Is sync running?".to_owned(),
        ),
        _ if deleted => (
            back_end,
            format!("its containers have not been reported as stopped. {why}"),
        ),
        reason if reason.starts_with("Remote") => (Hop::Remote, why),
        _ if why.contains("the remote cluster") => (Hop::Remote, why),
        reason if reason.starts_with("Provider") || reason == "FailedMirror" => {
            (Hop::Provider, why)
        }
        "FailedMount" | "CreateContainerConfigError" | "DaemonSetNotAllowed"
            if status.reason.is_some() || back_end == Hop::Provider =>
        {
            (Hop::Sync, why)
        }
        "" if containers().next().is_none() => (
            Hop::Sync,
            format!(
                "sync has not taken it up. Are sync and the cache running, and has sync --provider {provider}=…?"
            ),
        ),
        "" if !is_node_ready(node) => (
            Hop::Provider,
            format!(
                "its node is not Ready: {}",
                troubles(node).collect::<String>()
            ),
        ),
        "" => (
            back_end,
            "it runs, but an init container, a probe or a readiness gate has not passed".to_owned(),
        ),
        _ => (back_end, why),
    }
}

fn unscheduled(spec: &PodSpec, status: &PodStatus, farnode: &Farnode) -> String {
    let said = status
        .conditions
        .iter()
        .flatten()
        .find(|held| held.type_ == "PodScheduled");
    let said = said.map_or("it has not looked at the pod yet".to_owned(), |held| {
        words(&held.reason, &held.message)
    });
    // Taints under node.kubernetes.io say what state a node is in, and are not for tolerating.
    let bars = |taint: &&Taint| {
        taint.effect != "PreferNoSchedule"
            && !taint.key.starts_with("node.kubernetes.io/")
            && !placement::tolerates(spec, taint)
    };
    let barriers: Vec<_> = farnode
        .selected_by(spec)
        .map(|node| {
            node.spec
                .iter()
                .flat_map(|spec| spec.taints.iter().flatten())
                .find(bars)
                .map(|taint| (node, taint))
        })
        .collect();
    match barriers.first() {
        None => format!("its node selector or affinity matches none of farnode's nodes. {said}"),
        Some(Some((node, Taint { key, .. }))) if barriers.iter().all(Option::is_some) => {
            format!(
                "it lacks the toleration {{key: {key}, operator: Exists}}, which {} needs. {said}",
                node.name_any()
            )
        }
        _ => said,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn each_reason_leads_to_its_hop() {
        let node = |name: &str, labels: Value| {
            from_value(json!({"metadata": {"name": name, "labels": labels}})).unwrap()
        };
        let nodes = vec![
            node("near", json!({keys::PROVIDER: "a"})),
            node(
                "far",
                json!({keys::PROVIDER: "b", keys::CLUSTER_NODE: "true"}),
            ),
        ];
        let farnode = Farnode {
            nodes,
            ..Default::default()
        };
        let waiting = |reason| json!({"containerStatuses": [{"name": "c", "state": {"waiting": {"reason": reason}}}]});
        for (node, status, hop) in [
            ("real", json!({}), Hop::Nobody),
            ("near", json!({}), Hop::Sync),
            ("near", json!({"reason": "FailedMount"}), Hop::Sync),
            ("near", json!({"reason": "ProviderFull"}), Hop::Provider),
            ("near", waiting("ContainerCreating"), Hop::Provider),
            (
                "near",
                json!({"phase": "Failed", "reason": "ProviderRefused"}),
                Hop::Nobody,
            ),
            ("far", json!({"reason": "RemotePending"}), Hop::Remote),
            (
                "far",
                json!({"reason": "ProviderFull", "message": "the remote cluster: exceeded quota"}),
                Hop::Remote,
            ),
            ("far", waiting("ImagePullBackOff"), Hop::Remote),
        ] {
            let pod =
                from_value(json!({"spec": {"nodeName": node, "containers": []}, "status": status}))
                    .unwrap();
            assert_eq!(diagnose(&pod, &farnode).0, hop, "{node} {status}");
        }
    }
}
