//! A *placeholder* is a pod that asks the scheduler whether home has room for a replica. It has the
//! replica's requests and placement rules, and nothing else of it. It never runs.

use farnode_core::keys;
use farnode_rules::resources;
use k8s_openapi::api::core::v1::{Affinity, PodAffinityTerm, PodSpec, Toleration};
use serde_json::{Map, Value, json};

use super::grant::{OverflowGrant, toleration};

/// No registry has this name, and it is never pulled. The chart's admission policy demands it.
const IMAGE: &str = "placeholder.invalid/none";

/// Any real pod takes a placeholder's room, and the cluster autoscaler adds no node for a pod below
/// -10.
const PRIORITY: i32 = -11;

pub fn priority_class(name: &str) -> Value {
    json!({
        "metadata": {"name": name},
        "value": PRIORITY,
        "preemptionPolicy": "Never",
        "description": "farnode's placeholder pods, which look for room for overflowed replicas",
    })
}

/// The replica's spec as its replacement will have it, which is without the grant.
pub fn without_grant(spec: &PodSpec, grant: &OverflowGrant) -> PodSpec {
    let granted: Vec<Toleration> = grant
        .providers
        .iter()
        .map(|name| toleration(name))
        .collect();
    let mut spec = spec.clone();
    if let Some(tolerations) = &mut spec.tolerations {
        tolerations.retain(|toleration| !granted.contains(toleration));
    }
    spec
}

/// The placeholder for a replica with this spec and namespace, of the ReplicaSet with this UID.
pub fn placeholder(
    spec: &PodSpec,
    namespace: &str,
    replica_set: &str,
    class: &str,
    account: &str,
) -> Value {
    let mut requests = Map::new();
    let mut limits = Map::new();
    for (name, amount) in resources::requests(spec) {
        // Kubernetes does not overcommit these, and wants a limit that equals the request.
        if name.contains('/') || name.starts_with("hugepages-") {
            limits.insert(name.clone(), json!(amount.to_string()));
        }
        if name != "pods" {
            requests.insert(name, json!(amount.to_string()));
        }
    }
    json!({
        "metadata": {
            "name": format!("farnode-placeholder-{replica_set}"),
            "labels": {keys::PLACEHOLDER: replica_set, keys::OVERFLOW: "disabled"},
        },
        "spec": {
            "containers": [{
                "name": "placeholder",
                "image": IMAGE,
                "imagePullPolicy": "Never",
                "resources": {"requests": requests, "limits": limits},
                "securityContext": {
                    "allowPrivilegeEscalation": false,
                    "capabilities": {"drop": ["ALL"]},
                },
            }],
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": 65532,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            // A provider that refuses such a pod leaves it Pending, so it keeps its room.
            "restartPolicy": "Always",
            "serviceAccountName": account,
            "terminationGracePeriodSeconds": 0,
            "priorityClassName": class,
            "schedulerName": spec.scheduler_name,
            "nodeSelector": spec.node_selector,
            "tolerations": spec.tolerations,
            "affinity": spec.affinity.clone().map(|all| required_affinity(all, namespace)),
        },
    })
}

/// The rules that must hold, for a pod that is not in the replica's namespace.
fn required_affinity(mut affinity: Affinity, namespace: &str) -> Affinity {
    let mut terms: Vec<&mut PodAffinityTerm> = Vec::new();
    if let Some(near) = &mut affinity.pod_affinity {
        near.preferred_during_scheduling_ignored_during_execution = None;
        let required = &mut near.required_during_scheduling_ignored_during_execution;
        terms.extend(required.iter_mut().flatten());
    }
    if let Some(apart) = &mut affinity.pod_anti_affinity {
        apart.preferred_during_scheduling_ignored_during_execution = None;
        let required = &mut apart.required_during_scheduling_ignored_during_execution;
        terms.extend(required.iter_mut().flatten());
    }
    for term in terms {
        // The API server has merged these into the term's selector already.
        term.match_label_keys = None;
        term.mismatch_label_keys = None;
        if term.namespace_selector.is_none() && term.namespaces.iter().all(Vec::is_empty) {
            term.namespaces = Some(vec![namespace.to_owned()]);
        }
    }
    affinity
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_has_the_replicas_size_and_rules_and_none_of_its_content() {
        let term = json!({"topologyKey": "zone", "labelSelector": {}, "matchLabelKeys": ["a"]});
        let apart = json!({"requiredDuringSchedulingIgnoredDuringExecution": [term]});
        let spec = json!({
            "serviceAccountName": "secret",
            "volumes": [{"name": "secret", "secret": {"secretName": "secret"}}],
            "overhead": {"cpu": "100m"},
            "nodeSelector": {"disk": "ssd"},
            "containers": [{
                "name": "secret",
                "image": "secret",
                "env": [{"name": "secret", "value": "secret"}],
                "resources": {"requests": {"cpu": "1", "example.test/gpu": "2"}},
            }],
            "affinity": {"podAntiAffinity": apart},
        });
        let made = placeholder(
            &serde_json::from_value(spec).unwrap(),
            "shop",
            "uid",
            "low",
            "none",
        );
        assert!(!made.to_string().contains("secret"), "{made}");

        let spec = &made["spec"];
        let resources = json!({
            "requests": {"cpu": "1100m", "example.test/gpu": "2"},
            "limits": {"example.test/gpu": "2"},
        });
        assert_eq!(spec["containers"][0]["resources"], resources);
        assert_eq!(spec["nodeSelector"]["disk"], "ssd");
        assert_eq!(
            spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"],
            json!([{"topologyKey": "zone", "labelSelector": {}, "namespaces": ["shop"]}])
        );
    }
}
