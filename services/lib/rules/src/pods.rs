//! Facts about a pod that more than one service asks for.

use farnode_core::keys;
use farnode_proto::provider::RestartRule;
use k8s_openapi::{
    api::core::v1::{Container, ContainerStatus, Pod, PodCondition, PodStatus},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};

/// The one owner that manages the object, such as a pod's ReplicaSet, if it has one.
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

/// The part that a container plays in its pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ContainerKind {
    /// It runs to its end before the next starts.
    Init,
    /// An init container that goes on running.
    Sidecar,
    /// One of `containers`.
    App,
    /// It was added to the running pod.
    Ephemeral,
}

/// A pod's containers in the order in which they start, each with its kind. Ephemeral ones are not
/// among them.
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

/// Whether any of the container's rules does something else than restart it.
pub fn has_unknown_rule(container: &Container) -> bool {
    let mut rules = container.restart_policy_rules.iter().flatten();
    rules.any(|rule| rule.action != "Restart")
}

/// The container's rules on exit codes. One with no exit codes matches nothing, and is left out.
pub fn restart_rules(container: &Container) -> impl Iterator<Item = RestartRule> {
    let rules = container.restart_policy_rules.iter().flatten();
    rules.filter_map(|rule| {
        let codes = rule.exit_codes.as_ref()?;
        Some(RestartRule {
            exit_codes: codes.values.clone().unwrap_or_default(),
            negated: codes.operator == "NotIn",
        })
    })
}

/// The statuses of a pod's containers, of every kind.
pub fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod.status.iter().flat_map(|status| {
        [
            &status.init_container_statuses,
            &status.container_statuses,
            &status.ephemeral_container_statuses,
        ]
    });
    lists.flatten().flatten()
}

/// Whether the pod's phase is Succeeded or Failed, which it never leaves.
pub fn is_terminal(status: Option<&PodStatus>) -> bool {
    matches!(
        status.and_then(|status| status.phase.as_deref()),
        Some("Succeeded" | "Failed")
    )
}

/// The pod's condition of this type, whatever its status.
pub fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == kind)
}

/// Whether the pod's condition Ready is `True`.
pub fn is_ready(pod: &Pod) -> bool {
    condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

/// The scheduler's verdict, if it has found no node for the pod, not even by preemption.
pub fn unschedulable(pod: &Pod) -> Option<&PodCondition> {
    let nominated = pod.status.as_ref()?.nominated_node_name.as_deref();
    if node_name(pod).is_some() || nominated.is_some_and(|node| !node.is_empty()) {
        return None;
    }
    let scheduled = condition(pod, "PodScheduled")?;
    let has_failed =
        scheduled.status == "False" && scheduled.reason.as_deref() == Some("Unschedulable");
    has_failed.then_some(scheduled)
}

/// The node that the pod is bound to.
pub fn node_name(pod: &Pod) -> Option<&str> {
    let name = pod.spec.as_ref()?.node_name.as_deref();
    name.filter(|name| !name.is_empty())
}

/// Whether the pod's controller is a DaemonSet.
pub fn is_of_daemon_set(pod: &ObjectMeta) -> bool {
    controller(pod).is_some_and(|owner| owner.kind == "DaemonSet")
}

/// Why a drain leaves the pod where it is, in words for a message. `None` if a drain evicts it.
pub fn stays_on_drain(pod: &ObjectMeta) -> Option<&'static str> {
    let is_mirror_pod = pod
        .annotations
        .as_ref()
        .is_some_and(|annotations| annotations.contains_key("kubernetes.io/config.mirror"));
    if is_mirror_pod {
        Some("a mirror pod")
    } else if is_of_daemon_set(pod) {
        Some("a DaemonSet's pod")
    } else {
        None
    }
}

/// Whether the key is set to `true`, as an annotation or as a label.
pub fn is_marked(object: &ObjectMeta, key: &str) -> bool {
    is_set_to(object, key, "true")
}

/// Whether the key is set to the word, as an annotation or as a label. Letter case and surrounding
/// space do not matter.
pub fn is_set_to(object: &ObjectMeta, key: &str, word: &str) -> bool {
    let mut values = [&object.annotations, &object.labels]
        .into_iter()
        .flatten()
        .filter_map(|entries| entries.get(key));
    values.any(|value| value.trim().eq_ignore_ascii_case(word))
}

/// Whether the pod keeps out of overflow. A mistyped value does, since a provider would be given
/// the pod's Secrets.
pub fn refuses_overflow(pod: &ObjectMeta) -> bool {
    let mut values = [&pod.annotations, &pod.labels]
        .into_iter()
        .flatten()
        .filter_map(|entries| entries.get(keys::OVERFLOW));
    values.any(|value| !value.trim().eq_ignore_ascii_case("enabled"))
}

/// Whether it is a DaemonSet's pod that has not opted in to virtual nodes.
pub fn is_unwelcome_daemon(pod: &ObjectMeta) -> bool {
    is_of_daemon_set(pod) && !is_marked(pod, keys::ALLOW_DAEMONSET)
}
