//! What a grant changes in a pod, and how its marks are taken off again.

use farnode_core::keys;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Taint, Toleration};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// A ReplicaSet that scales in deletes the pods with the lowest cost first. The default is 0.
const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
const REMOTE_COST: &str = "-100";

/// What a pod has been granted. It is stored in an annotation of the pod, as JSON of version 1,
/// which every later release must read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OverflowGrant {
    version: u32,
    /// A copy of the pod has its marks too, but was granted nothing.
    uid: String,
    /// In the order in which they were granted.
    pub providers: Vec<String>,
    /// When the last of them was.
    pub at: Timestamp,
    /// A digest of what the scheduler had last said of the pod by then.
    pub verdict: String,
    /// The pod's deletion cost is ours, and not its owner's.
    owns_cost: bool,
}

impl OverflowGrant {
    /// `None` if this very pod has no grant.
    pub fn read(pod: &Pod) -> Option<Self> {
        let grant: Self =
            serde_json::from_str(pod.annotations().get(keys::OVERFLOW_GRANT)?).ok()?;
        (pod.metadata.uid.as_ref() == Some(&grant.uid)).then_some(grant)
    }

    pub fn includes(&self, provider: &str) -> bool {
        self.providers.iter().any(|granted| granted == provider)
    }
}

/// The taint that keeps pods off this provider's nodes, and off no other's.
pub fn provider_taint(provider: &str) -> Taint {
    Taint {
        key: keys::PROVIDER_TAINT.to_owned(),
        value: Some(provider.to_owned()),
        effect: "NoSchedule".to_owned(),
        time_added: None,
    }
}

pub fn toleration(provider: &str) -> Toleration {
    let taint = provider_taint(provider);
    Toleration {
        key: Some(taint.key),
        operator: Some("Equal".to_owned()),
        value: taint.value,
        effect: Some(taint.effect),
        toleration_seconds: None,
    }
}

/// The merge patch that grants the provider. It lands only on this version of the pod, so never on
/// one that has found a node since.
pub fn granting_patch(pod: &Pod, verdict: &str, provider: &str, now: Timestamp) -> Value {
    let mut grant = OverflowGrant::read(pod).unwrap_or_else(|| OverflowGrant {
        version: 1,
        uid: pod.uid().unwrap_or_default(),
        providers: Vec::new(),
        at: now,
        verdict: String::new(),
        owns_cost: false,
    });
    grant.providers.push(provider.to_owned());
    grant.at = now;
    verdict.clone_into(&mut grant.verdict);

    let mut annotations = json!({});
    if !pod.annotations().contains_key(DELETION_COST) {
        annotations[DELETION_COST] = json!(REMOTE_COST);
        grant.owns_cost = true;
    }
    annotations[keys::OVERFLOW_GRANT] = json!(json!(grant).to_string());

    let own = pod.spec.as_ref().and_then(|spec| spec.tolerations.clone());
    let mut tolerations = own.unwrap_or_default();
    tolerations.push(toleration(provider));
    json!({
        "metadata": {
            "uid": pod.metadata.uid,
            "resourceVersion": pod.metadata.resource_version,
            "labels": {keys::OVERFLOWED: "true"},
            "annotations": annotations,
        },
        "spec": {"tolerations": tolerations},
    })
}

/// Whether the pod's deletion cost is still the one that its grant gave it.
pub fn has_our_cost(pod: &Pod, grant: &OverflowGrant) -> bool {
    let cost = pod.annotations().get(DELETION_COST);
    grant.owns_cost && cost.is_some_and(|cost| cost == REMOTE_COST)
}

/// The merge patch for a pod that has landed at home after all. Kubernetes lets nobody remove the
/// toleration.
pub fn unmarking_patch(uid: &str, has_our_cost: bool) -> Value {
    let mut annotations = json!({keys::OVERFLOW_GRANT: null});
    if has_our_cost {
        annotations[DELETION_COST] = Value::Null;
    }
    json!({
        "metadata": {"uid": uid, "labels": {keys::OVERFLOWED: null}, "annotations": annotations},
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(uid: &str, annotations: Value) -> Pod {
        let pod = json!({"metadata": {"uid": uid, "annotations": annotations}});
        serde_json::from_value(pod).unwrap()
    }

    /// This is what version 1 writes. Every later release must read it.
    #[test]
    fn a_grant_of_version_1_is_read_and_belongs_to_one_pod() {
        let stored = json!({
            "version": 1,
            "uid": "u",
            "providers": ["a"],
            "at": "1970-01-01T00:00:00Z",
            "verdict": "v",
            "ownsCost": true,
        });
        let patch = granting_patch(&pod("u", json!({})), "v", "a", Timestamp::UNIX_EPOCH);
        let annotations = &patch["metadata"]["annotations"];
        assert_eq!(annotations[keys::OVERFLOW_GRANT], stored.to_string());

        let granted = pod("u", annotations.clone());
        assert!(has_our_cost(
            &granted,
            &OverflowGrant::read(&granted).unwrap()
        ));
        assert_eq!(OverflowGrant::read(&pod("copy", annotations.clone())), None);
    }

    #[test]
    fn the_owners_deletion_cost_stays() {
        let own = pod("u", json!({DELETION_COST: REMOTE_COST}));
        let patch = granting_patch(&own, "v", "a", Timestamp::UNIX_EPOCH);
        let mut annotations = patch["metadata"]["annotations"].clone();
        assert!(annotations.get(DELETION_COST).is_none());

        annotations[DELETION_COST] = json!(REMOTE_COST);
        let granted = pod("u", annotations);
        assert!(!has_our_cost(
            &granted,
            &OverflowGrant::read(&granted).unwrap()
        ));
    }
}
