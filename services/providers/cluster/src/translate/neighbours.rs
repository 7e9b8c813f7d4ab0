//! What one of our pods could do to those that it shares the remote with.

use std::collections::BTreeMap;

use farnode_core::non_empty;
use farnode_provider_kit::Status;
use farnode_rules::references::{containers, each};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use serde_json::Value;

use super::origin::CopyOrigin;

/// Label of a namespace: the Pod Security level that the remote enforces in it.
pub const POD_SECURITY_LABEL: &str = "pod-security.kubernetes.io/enforce";

/// Refuses a pod that reaches the remote's machines, unless its namespace has a Pod Security level.
///
/// A namespace that was there before us, such as `default`, may have no policy at all. Its owner
/// has then not agreed to pods that reach the machines, and with them everybody's Secrets.
pub fn check_host_access(spec: &mut Value, namespace_metadata: &Value) -> Result<(), Status> {
    let has_policy = !namespace_metadata["labels"][POD_SECURITY_LABEL].is_null();
    if reaches_host(spec) && !has_policy {
        return Err(Status::failed_precondition(format!(
            "it asks for access to the remote's machines, which needs the label \
             {POD_SECURITY_LABEL}=privileged on the remote namespace"
        )));
    }
    Ok(())
}

fn reaches_host(spec: &mut Value) -> bool {
    let host_namespaces = ["hostPID", "hostIPC", "hostNetwork"];
    host_namespaces.iter().any(|field| spec[field] == true)
        || each(spec.get_mut("volumes")).any(|volume| volume.get("hostPath").is_some())
        || containers(spec).any(|container| container["securityContext"]["privileged"] == true)
}

/// The labels that a Service's pods must have.
pub type ServiceSelector = BTreeMap<String, String>;

/// The selector of a Service that is somebody else's. `None` for one that selects no pod.
pub fn foreign_selector(origin: &CopyOrigin, service: Service) -> Option<ServiceSelector> {
    if origin.owns(service.labels()) {
        return None;
    }
    non_empty(service.spec?.selector?)
}

pub fn selects(selector: &ServiceSelector, pod_labels: &Value) -> bool {
    selector
        .iter()
        .all(|(key, value)| pod_labels[key] == **value)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn host_access_needs_the_namespaces_owner_to_have_chosen_a_policy() {
        let no_policy = json!({});
        let policy = json!({"labels": {POD_SECURITY_LABEL: "privileged"}});
        for mut spec in [
            json!({"hostPID": true}),
            json!({"volumes": [{"hostPath": {}}]}),
            json!({"containers": [{"securityContext": {"privileged": true}}]}),
        ] {
            assert!(check_host_access(&mut spec, &no_policy).is_err());
            assert!(check_host_access(&mut spec, &policy).is_ok());
        }
        let mut confined = json!({"containers": [{}], "hostPID": false});
        assert!(check_host_access(&mut confined, &no_policy).is_ok());
    }
}
