//! Takes a change of a pod's resources to its copy, and tells home how far it has come.
//!
//! The remote's LimitRanges and webhooks may have altered the copy's resources. So home's values
//! are compared with those in the record, and never with the copy's own.

use std::collections::{BTreeMap, BTreeSet};

use farnode_proto::provider::{ContainerResources, ResizeProblem};
use k8s_openapi::{
    api::core::v1::{self as k8s, Pod},
    apimachinery::pkg::api::resource::Quantity,
};
use serde_json::{Map, Value, json};

use super::{
    copy_state::{condition, init_and_app_containers},
    json::{items, string_map, text},
    record::{RecordedResources, WHOLE_POD},
};

const RESIZABLE_LISTS: [&str; 2] = ["initContainers", "containers"];

/// By the container's name, or under [`WHOLE_POD`].
pub type ResourcesByContainer = BTreeMap<String, RecordedResources>;

/// All the resources in a pod's spec.
pub fn resources_in(spec: &Value) -> ResourcesByContainer {
    let of = |holder: &Value| RecordedResources {
        requests: string_map(&holder["resources"]["requests"]),
        limits: string_map(&holder["resources"]["limits"]),
    };
    let containers = RESIZABLE_LISTS.iter().flat_map(|list| items(&spec[list]));
    let mut all: ResourcesByContainer = containers
        .map(|container| (text(&container["name"]).to_owned(), of(container)))
        .collect();
    if !spec["resources"].is_null() {
        all.insert(WHOLE_POD.to_owned(), of(spec));
    }
    all
}

/// The patch for the resize subresource, with only the quantities that have changed at home since
/// they were `recorded`. `None` if there are none.
pub fn patch(wanted_spec: &Value, recorded: &ResourcesByContainer, copy: &Value) -> Option<Value> {
    let wanted = resources_in(wanted_spec);
    let in_copy = resources_in(&copy["spec"]);
    let changes_of = |name: &str| {
        let wanted = wanted.get(name)?;
        // A container that the remote has removed must not come back.
        let in_copy = in_copy.get(name)?;
        match recorded.get(name) {
            Some(recorded) => changes(recorded, wanted),
            None => changes(&only_named_in(wanted, in_copy), wanted),
        }
    };

    let mut spec = Map::new();
    for list in RESIZABLE_LISTS {
        let mut resized = Vec::new();
        for container in items(&wanted_spec[list]) {
            if let Some(resources) = changes_of(text(&container["name"])) {
                resized.push(json!({
                    "name": container["name"],
                    "resources": resources,
                    "resizePolicy": container["resizePolicy"],
                }));
            }
        }
        if !resized.is_empty() {
            spec.insert(list.to_owned(), resized.into());
        }
    }
    if let Some(resources) = changes_of(WHOLE_POD) {
        spec.insert("resources".to_owned(), resources);
    }
    (!spec.is_empty()).then(|| json!({"spec": spec}))
}

/// The merge patch from one to the other, unless they are equal.
fn changes(from: &RecordedResources, to: &RecordedResources) -> Option<Value> {
    let mut patch = Value::Null;
    for (field, from, to) in [
        ("requests", &from.requests, &to.requests),
        ("limits", &from.limits, &to.limits),
    ] {
        for resource in BTreeSet::from_iter(from.keys().chain(to.keys())) {
            if from.get(resource) != to.get(resource) {
                patch[field][resource] = json!(to.get(resource));
            }
        }
    }
    farnode_core::non_empty(patch)
}

/// What stands in for a record that an earlier release wrote: the copy's own resources, less those
/// that home does not name.
fn only_named_in(home: &RecordedResources, in_copy: &RecordedResources) -> RecordedResources {
    let mut named = in_copy.clone();
    named
        .requests
        .retain(|name, _| home.requests.contains_key(name));
    named
        .limits
        .retain(|name, _| home.limits.contains_key(name));
    named
}

/// A container's resources as home is to see them. Where the copy has what its own spec asks for,
/// that is home's value, so that an alteration by the remote does not look like an endless resize.
pub fn in_force(
    status: &k8s::ContainerStatus,
    copy: &Pod,
    recorded: &ResourcesByContainer,
) -> Option<ContainerResources> {
    let container = init_and_app_containers(copy).find(|one| one.name == status.name)?;
    let asked = container.resources.clone().unwrap_or_default();
    let actual = status.resources.clone().unwrap_or_else(|| asked.clone());
    let Some(home) = recorded.get(&status.name) else {
        return Some(ContainerResources {
            requests: as_text(actual.requests),
            limits: as_text(actual.limits),
        });
    };
    Some(ContainerResources {
        requests: as_at_home(&home.requests, asked.requests, actual.requests),
        limits: as_at_home(&home.limits, asked.limits, actual.limits),
    })
}

type RemoteQuantities = Option<BTreeMap<String, Quantity>>;

fn as_at_home(
    home: &BTreeMap<String, String>,
    asked: RemoteQuantities,
    actual: RemoteQuantities,
) -> BTreeMap<String, String> {
    let asked = as_text(asked);
    let actual = as_text(actual);
    let mut shown = BTreeMap::new();
    for (resource, at_home) in home {
        if actual.get(resource) == asked.get(resource) {
            shown.insert(resource.clone(), at_home.clone());
        } else if let Some(still) = actual.get(resource) {
            shown.insert(resource.clone(), still.clone());
        }
    }
    shown
}

fn as_text(quantities: RemoteQuantities) -> BTreeMap<String, String> {
    let entries = quantities.into_iter().flatten();
    entries.map(|(name, amount)| (name, amount.0)).collect()
}

/// The resources that the copy asks for, in words.
pub fn describe_size(copy: &Pod) -> String {
    let of_containers = init_and_app_containers(copy).map(|one| (&*one.name, &one.resources));
    let of_pod = copy.spec.iter().map(|spec| ("the pod", &spec.resources));
    let mut parts = Vec::new();
    for (name, resources) in of_containers.chain(of_pod) {
        let resources = resources.clone().unwrap_or_default();
        for (kind, quantities) in [("request", resources.requests), ("limit", resources.limits)] {
            for (resource, amount) in as_text(quantities) {
                parts.push(format!("{resource} {kind} {amount} for {name}"));
            }
        }
    }
    parts.join(", ")
}

/// Why the remote's kubelet has not resized the copy, if it says.
pub fn problem(copy: &Pod) -> Option<ResizeProblem> {
    let mut conditions = ["PodResizePending", "PodResizeInProgress"]
        .into_iter()
        .filter_map(|type_| condition(copy, type_, "True"));
    conditions.find_map(|condition| {
        let message = condition.message.as_deref().unwrap_or_default();
        Some(ResizeProblem {
            reason: farnode_core::non_empty(condition.reason.clone()?)?,
            message: format!("in the remote cluster: {message}"),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(resources: Value) -> Value {
        json!({"containers": [{"name": "c", "resources": resources}]})
    }

    fn asking(cpu: &str, memory: &str) -> Value {
        json!({"requests": {"cpu": cpu, "memory": memory}})
    }

    /// The remote has rounded the CPU up, and added a limit.
    fn altered(memory: &str) -> Value {
        json!({"requests": {"cpu": "250m", "memory": memory}, "limits": {"cpu": "1"}})
    }

    #[test]
    fn only_what_has_changed_at_home_is_sent() {
        let recorded = resources_in(&spec(asking("100m", "1Gi")));
        let copy = json!({"spec": spec(altered("1Gi"))});
        let sent = |wanted, recorded: &ResourcesByContainer| {
            let patch = patch(&spec(wanted), recorded, &copy)?;
            Some(patch["spec"]["containers"][0]["resources"].clone())
        };
        let more_memory = Some(json!({"requests": {"memory": "2Gi"}}));
        assert_eq!(sent(asking("100m", "1Gi"), &recorded), None);
        assert_eq!(sent(asking("100m", "2Gi"), &recorded), more_memory);

        let of_release = ResourcesByContainer::new();
        assert_eq!(sent(asking("250m", "1Gi"), &of_release), None);
        assert_eq!(sent(asking("250m", "2Gi"), &of_release), more_memory);
    }

    #[test]
    fn the_pods_own_resources_are_resized_too() {
        let sized = |cpu| json!({"resources": {"limits": {"cpu": cpu}}});
        let copy = json!({"spec": sized("1")});
        let patch = patch(&sized("2"), &resources_in(&sized("1")), &copy);
        assert_eq!(patch, Some(json!({"spec": sized("2")})));
    }

    #[test]
    fn home_sees_its_own_values_once_the_copy_has_what_it_asks_for() {
        let recorded = resources_in(&spec(asking("100m", "2Gi")));
        let copy = serde_json::from_value(json!({"spec": spec(altered("2Gi"))})).unwrap();
        for memory in ["1Gi", "2Gi"] {
            let status = json!({"name": "c", "resources": altered(memory)});
            let status = serde_json::from_value(status).unwrap();
            let shown = in_force(&status, &copy, &recorded).unwrap();
            assert_eq!(json!(shown.requests), asking("100m", memory)["requests"]);
            assert!(shown.limits.is_empty());
        }
    }

    #[test]
    fn only_a_condition_with_a_reason_is_a_problem() {
        for (type_, reason) in [
            ("PodResizePending", Some("Deferred")),
            ("PodResizeInProgress", Some("Error")),
            ("PodResizeInProgress", None),
        ] {
            let condition = json!({"type": type_, "status": "True", "reason": reason});
            let copy = serde_json::from_value(json!({"status": {"conditions": [condition]}}));
            let found = problem(&copy.unwrap()).map(|problem| problem.reason);
            assert_eq!(found.as_deref(), reason);
        }
    }
}
