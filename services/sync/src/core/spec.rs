//! Reads a pod's spec, with Kubernetes' defaults.

use std::time::Duration;

use farnode_proto::provider::RestartPolicy;
pub use farnode_rules::pods::{ContainerKind, containers_with_kinds, has_unknown_rule};
use farnode_rules::{pods::restart_rules, resources::amounts};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, ResourceRequirements};

/// A pod's init containers, sidecars among them, and then its other containers.
pub fn all_containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    let inits = spec.init_containers.iter().flatten();
    inits.chain(&spec.containers)
}

/// The pod's own policy, which a container's can replace.
pub fn restart_policy(pod: &Pod) -> RestartPolicy {
    let spec = pod.spec.as_ref();
    match parse_policy(spec.and_then(|spec| spec.restart_policy.as_deref())) {
        RestartPolicy::Unspecified => RestartPolicy::Always,
        policy => policy,
    }
}

fn parse_policy(written: Option<&str>) -> RestartPolicy {
    match written {
        Some("Always") => RestartPolicy::Always,
        Some("Never") => RestartPolicy::Never,
        Some("OnFailure") => RestartPolicy::OnFailure,
        _ => RestartPolicy::Unspecified,
    }
}

/// The policy that takes the place of the pod's. It is unspecified if there is none.
pub fn own_policy(container: &Container, kind: ContainerKind) -> RestartPolicy {
    match kind {
        ContainerKind::Init | ContainerKind::App => {
            parse_policy(container.restart_policy.as_deref())
        }
        ContainerKind::Sidecar | ContainerKind::Ephemeral => RestartPolicy::Unspecified,
    }
}

/// Whether a container that exited with this code may start again.
pub fn may_restart(pod: &Pod, container: &Container, kind: ContainerKind, exit_code: i32) -> bool {
    let policy = match (kind, own_policy(container, kind)) {
        (ContainerKind::Sidecar, _) => return true,
        (ContainerKind::Ephemeral, _) => return false,
        (_, RestartPolicy::Unspecified) => restart_policy(pod),
        (_, own) => own,
    };
    policy.restarts_after(exit_code) || restart_rules(container).any(|rule| rule.matches(exit_code))
}

/// Whether the pod, or any of its containers, has this policy.
pub fn has_policy(pod: &Pod, policy: RestartPolicy) -> bool {
    restart_policy(pod) == policy
        || containers_with_kinds(pod).any(|(container, kind)| own_policy(container, kind) == policy)
}

/// The pod's own grace period. A deletion may ask for another.
pub fn grace_period(pod: &Pod) -> Duration {
    let spec = pod.spec.as_ref();
    let seconds = spec.and_then(|spec| spec.termination_grace_period_seconds);
    Duration::from_secs(seconds.unwrap_or(30).try_into().unwrap_or_default())
}

/// A container's requests and limits, without its claims.
pub fn requests_and_limits(resources: Option<&ResourceRequirements>) -> ResourceRequirements {
    ResourceRequirements {
        claims: None,
        ..resources.cloned().unwrap_or_default()
    }
}

/// Whether any request or limit differs, however it is spelt.
pub fn differ_in_size(a: &ResourceRequirements, b: &ResourceRequirements) -> bool {
    a != b
        && (amounts(a.requests.as_ref()) != amounts(b.requests.as_ref())
            || amounts(a.limits.as_ref()) != amounts(b.limits.as_ref()))
}
