//! Facts about a pod that more than one service asks for.

use k8s_openapi::{
    api::core::v1::{Container, PodStatus},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::api::ObjectMeta;

use crate::keys;

pub fn controller(object: &ObjectMeta) -> Option<&OwnerReference> {
    object
        .owner_references
        .iter()
        .flatten()
        .find(|owner| owner.controller == Some(true))
}

/// Whether an init container goes on running beside the others.
pub fn is_sidecar(init: &Container) -> bool {
    init.restart_policy.as_deref() == Some("Always")
}

pub fn is_terminal(status: Option<&PodStatus>) -> bool {
    matches!(
        status.and_then(|status| status.phase.as_deref()),
        Some("Succeeded" | "Failed")
    )
}

pub fn is_of_daemon_set(pod: &ObjectMeta) -> bool {
    controller(pod).is_some_and(|owner| owner.kind == "DaemonSet")
}

/// Why a drain leaves the pod where it is, if it does.
pub fn stays_on_drain(pod: &ObjectMeta) -> Option<&'static str> {
    let mirror = pod
        .annotations
        .as_ref()
        .is_some_and(|annotations| annotations.contains_key("kubernetes.io/config.mirror"));
    mirror
        .then_some("a mirror pod")
        .or(is_of_daemon_set(pod).then_some("a DaemonSet's pod"))
}

/// Whether the key is set to `true`, as an annotation or as a label.
pub fn is_marked(object: &ObjectMeta, key: &str) -> bool {
    is_set_to(object, key, "true")
}

pub fn is_set_to(object: &ObjectMeta, key: &str, word: &str) -> bool {
    let mut values = [&object.annotations, &object.labels]
        .into_iter()
        .flatten()
        .filter_map(|entries| entries.get(key));
    values.any(|value| value.trim().eq_ignore_ascii_case(word))
}

/// Whether it is a DaemonSet's pod that has not opted in to virtual nodes.
pub fn is_unwelcome_daemon(pod: &ObjectMeta) -> bool {
    is_of_daemon_set(pod) && !is_marked(pod, keys::ALLOW_DAEMONSET)
}
