//! What keeps a copy unready besides its own containers: those that the remote has added, the
//! remote's readiness gates, or its silent node. Home knows of none of these.

use std::collections::HashSet;

use farnode_proto::provider::{ContainerStatus, container_status::State};
use farnode_rules::pods::{container_statuses, is_sidecar};
use k8s_openapi::api::core::v1::{self as k8s, Pod};

use super::copy_state::{app_containers, condition, init_containers};

/// The reasons for which a container waits while all is well.
const ORDINARY_WAITS: [&str; 2] = ["ContainerCreating", "PodInitializing"];

/// If the pod's own containers would make it ready at home while its copy is not, marks them as
/// unready. Returns what the remote has added that holds the pod back, for people.
pub fn follow_copy(own: &mut [ContainerStatus], copy: &Pod) -> Option<String> {
    let sidecars = init_containers(copy).filter(|init| is_sidecar(init));
    let serving: HashSet<_> = sidecars
        .chain(app_containers(copy))
        .map(|one| &one.name)
        .collect();
    let are_own_ready = own
        .iter()
        .filter(|container| serving.contains(&container.name))
        .all(|container| container.running().is_some_and(|run| !run.unready));

    let own_names: HashSet<_> = own.iter().map(|container| &container.name).collect();
    let is_added = |name: &String| {
        let is_init = || init_containers(copy).any(|init| init.name == *name);
        !own_names.contains(name) && (serving.contains(name) || is_init())
    };
    let is_in_the_way = |added: &k8s::ContainerStatus| {
        is_failing(added) || (are_own_ready && !added.ready && serving.contains(&added.name))
    };
    let mut obstacles: Vec<_> = container_statuses(copy)
        .filter(|container| is_added(&container.name) && is_in_the_way(container))
        .map(|container| format!("the container {}", container.name))
        .collect();
    if are_own_ready {
        obstacles.extend(closed_gates(copy).map(|gate| format!("the readiness gate {gate}")));
    }

    // When a node falls silent, the remote's node controller changes only the pod's condition.
    let is_unready = condition(copy, "Ready", "False").is_some() || !obstacles.is_empty();
    if are_own_ready && is_unready {
        for container in own.iter_mut() {
            if let Some(State::Running(running)) = &mut container.state {
                running.unready = true;
            }
        }
    }
    if obstacles.is_empty() {
        return None;
    }
    let obstacles = obstacles.join(", ");
    Some(format!(
        "the pod waits for what the remote cluster has added to it: {obstacles}"
    ))
}

fn is_failing(container: &k8s::ContainerStatus) -> bool {
    let waiting = container
        .state
        .as_ref()
        .and_then(|state| state.waiting.as_ref());
    let reason = waiting.and_then(|waiting| waiting.reason.as_deref());
    reason.is_some_and(|reason| !ORDINARY_WAITS.contains(&reason))
}

/// The pod's own gates stay at home, so any that the copy has are the remote's.
fn closed_gates(copy: &Pod) -> impl Iterator<Item = &str> {
    let gates = copy
        .spec
        .iter()
        .flat_map(|spec| &spec.readiness_gates)
        .flatten();
    gates
        .map(|gate| gate.condition_type.as_str())
        .filter(|gate| condition(copy, gate, "True").is_none())
}
