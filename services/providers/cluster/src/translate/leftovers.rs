//! Containers that the remote has added to a copy, and that would run on after the pod's own.
//!
//! A deadline ends them, since deleting the copy would take its logs too.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{copy_state::app_containers, ending::restarts_after};

/// It is on a copy that we have given a deadline for this reason.
pub const FINISHED_ANNOTATION: &str = "farnode.dev/origin-finished";

/// Whether the containers from home have ended for good, while an added one has not.
/// `home_images` has an entry for each container from home.
pub fn keep_running(copy: &Pod, home_images: &BTreeMap<String, String>) -> bool {
    let has_ended = |status: &&ContainerStatus| {
        let end = status
            .state
            .as_ref()
            .and_then(|state| state.terminated.as_ref());
        let container = app_containers(copy).find(|one| one.name == status.name);
        end.zip(container)
            .is_some_and(|(end, container)| !restarts_after(copy, container, end.exit_code))
    };
    let containers = copy
        .status
        .iter()
        .flat_map(|status| &status.container_statuses);
    let (own, added): (Vec<_>, Vec<_>) = containers
        .flatten()
        .partition(|container| home_images.contains_key(&container.name));
    !own.is_empty() && own.iter().all(has_ended) && !added.iter().all(has_ended)
}

/// The patch that has the remote's kubelet end the copy.
pub fn ending_patch() -> Value {
    json!({
        "metadata": {"annotations": {FINISHED_ANNOTATION: "true"}},
        "spec": {"activeDeadlineSeconds": 1},
    })
}

/// Whether the copy has had that patch. Its failure in the remote is then none of the pod's.
pub fn are_being_ended(copy: &Pod) -> bool {
    copy.annotations().contains_key(FINISHED_ANNOTATION)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_added_container_that_outlasts_the_pods_own_is_left_over() {
        let home_images = BTreeMap::from([("own".to_owned(), "image".to_owned())]);
        let status = |name: &str, exit_code: Option<i32>| {
            let state = match exit_code {
                Some(code) => json!({"terminated": {"exitCode": code}}),
                None => json!({"running": {}}),
            };
            json!({"name": name, "state": state})
        };
        for (policy, own, added, is_left_over) in [
            ("Never", Some(0), None, true),
            ("Never", Some(1), None, true),
            ("Never", None, None, false),
            ("Never", Some(0), Some(1), false),
            ("OnFailure", Some(0), Some(1), true),
            ("OnFailure", Some(1), None, false),
            ("Always", Some(0), None, false),
        ] {
            let containers = json!([{"name": "own"}, {"name": "added"}]);
            let copy = json!({
                "spec": {"restartPolicy": policy, "containers": containers},
                "status": {"containerStatuses": [status("own", own), status("added", added)]},
            });
            let pod = serde_json::from_value(copy.clone()).unwrap();
            assert_eq!(keep_running(&pod, &home_images), is_left_over, "{copy}");
        }
    }
}
