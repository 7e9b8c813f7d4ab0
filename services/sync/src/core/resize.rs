//! Finds a pod's resize, and keeps one that is not granted from its provider.
//!
//! The record of what a container has is its status, so a restarted sync needs nothing else.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use farnode_rules::resources::amounts;
use k8s_openapi::api::core::v1::{Pod, ResourceRequirements};

use super::{
    notice::Notice,
    spec::{containers_with_kinds, differ_in_size, requests_and_limits},
    status,
};

/// Requests and limits, by the name of their container.
pub type ContainerSizes = BTreeMap<String, ResourceRequirements>;

/// A resize that is deferred or infeasible.
pub struct HeldResize {
    pub why: Notice,
    /// What the provider is sent in its place. It is fixed when the hold begins: were it to follow
    /// the provider's reports, an earlier resize that is still under way would go back and forth.
    pub sizes: ContainerSizes,
    /// Set if the verdict may be an earlier sync's: when to judge it. Any other stands until the
    /// pod, its node or the room there changes.
    pub judged_in: Option<Duration>,
}

/// The resources in force, of the containers whose spec asks for others.
pub fn sizes_to_change(pod: &Pod) -> ContainerSizes {
    let in_force: HashMap<&str, _> = status::all_statuses(pod)
        .filter_map(|status| Some((&*status.name, status.resources.as_ref()?)))
        .collect();
    let mut sizes = ContainerSizes::new();
    for (spec, _) in containers_with_kinds(pod) {
        if let Some(&has) = in_force.get(&*spec.name)
            && differ_in_size(has, &requests_and_limits(spec.resources.as_ref()))
        {
            sizes.insert(spec.name.clone(), has.clone());
        }
    }
    sizes
}

/// Whether the status shows that the node has set aside what the spec requests.
pub fn is_allocated(pod: &Pod) -> bool {
    let allocated: HashMap<&str, _> = status::all_statuses(pod)
        .map(|status| (&*status.name, status.allocated_resources.as_ref()))
        .collect();
    containers_with_kinds(pod).all(|(spec, _)| {
        let requests = spec
            .resources
            .as_ref()
            .and_then(|own| own.requests.as_ref());
        amounts(requests) == amounts(allocated.get(&*spec.name).copied().flatten())
    })
}

pub fn unsupported(provider: &str) -> Notice {
    let why = format!("provider {provider} does not support resizing in place");
    Notice::new("Infeasible", why)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(wanted: Value, status: Value) -> Pod {
        let spec = json!({"containers": [{"name": "a", "resources": wanted}]});
        let pod = json!({"spec": spec, "status": {"containerStatuses": [status]}});
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn a_resize_is_a_difference_from_what_the_status_shows() {
        let memory = |amount| json!({"limits": {"memory": amount}});
        let has = |resources| json!({"name": "a", "resources": resources});
        let is_resized = |wanted, status| !sizes_to_change(&pod(wanted, status)).is_empty();
        assert!(is_resized(memory("2Gi"), has(memory("1Gi"))));
        assert!(is_resized(memory("2Gi"), has(json!({}))));
        assert!(!is_resized(memory("1024Mi"), has(memory("1Gi"))));
        assert!(!is_resized(memory("2Gi"), json!({"name": "a"})));
    }
}
