//! Reads a pod's spec, with Kubernetes' defaults.

use std::time::Duration;

use farnode_proto::provider::RestartPolicy;
use farnode_rules::pods::is_sidecar;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};

/// The part that a container plays in its pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ContainerKind {
    Init,
    Sidecar,
    App,
}

/// A pod's init containers, sidecars among them, and then its other containers.
pub fn all_containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    let inits = spec.init_containers.iter().flatten();
    inits.chain(&spec.containers)
}

/// A pod's containers in the order in which they start, each with its kind.
pub fn containers_with_kinds(pod: &Pod) -> impl Iterator<Item = (&Container, ContainerKind)> {
    pod.spec.iter().flat_map(|spec| {
        let inits = spec.init_containers.iter().flatten().map(|init| {
            if is_sidecar(init) {
                (init, ContainerKind::Sidecar)
            } else {
                (init, ContainerKind::Init)
            }
        });
        let apps = spec.containers.iter().map(|app| (app, ContainerKind::App));
        inits.chain(apps)
    })
}

pub fn restart_policy(pod: &Pod) -> RestartPolicy {
    let spec = pod.spec.as_ref();
    match spec.and_then(|spec| spec.restart_policy.as_deref()) {
        Some("Never") => RestartPolicy::Never,
        Some("OnFailure") => RestartPolicy::OnFailure,
        _ => RestartPolicy::Always,
    }
}

/// The pod's own grace period. A deletion may ask for another.
pub fn grace_period(pod: &Pod) -> Duration {
    let spec = pod.spec.as_ref();
    let seconds = spec.and_then(|spec| spec.termination_grace_period_seconds);
    Duration::from_secs(seconds.unwrap_or(30).try_into().unwrap_or_default())
}
