//! The contract's start gate, as a scheduling gate of the copy: no node gets a pod that has one.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

const NAME: &str = "farnode.dev/start";

/// Kubernetes takes a gate only on a pod that is being created.
pub fn add(manifest: &mut Value) {
    manifest["spec"]["schedulingGates"] = json!([{"name": NAME}]);
}

/// Has a strategic merge patch remove our gate, and leave any that the remote has added.
pub fn open(patch: &mut Value) {
    patch["spec"]["schedulingGates"] = json!([{"name": NAME, "$patch": "delete"}]);
}

fn names(copy: &Pod) -> impl Iterator<Item = &str> {
    let gates = copy.spec.iter().flat_map(|spec| &spec.scheduling_gates);
    gates.flatten().map(|gate| gate.name.as_str())
}

/// The gate's ID, if the copy is behind our gate and can still start. The copy's UID serves.
pub fn id(copy: &Pod) -> Option<&str> {
    if copy.metadata.deletion_timestamp.is_some() || !names(copy).any(|name| name == NAME) {
        return None;
    }
    copy.metadata.uid.as_deref()
}

/// Whether somebody in the remote keeps the copy from being scheduled.
pub fn has_others(copy: &Pod) -> bool {
    names(copy).any(|name| name != NAME)
}
