//! What one of our pods could do to those that it shares the remote with.

use farnode_kube::references::{containers, each};
use farnode_proto::object::Kind;
use farnode_provider_kit::Status;
use serde_json::Value;

use crate::{backend::Provider, namespaces::POD_SECURITY, remote::Resource, translate::entries};

/// A namespace that was there before us, such as `default`, may have no policy at all. Its owner has then not agreed
/// to pods that reach the machines, and with them everybody's Secrets.
pub fn check_host_access(spec: &mut Value, namespace: &Value) -> Result<(), Status> {
    let reaches_host = ["hostPID", "hostIPC", "hostNetwork"]
        .iter()
        .any(|field| spec[field] == true)
        || each(spec.get_mut("volumes")).any(|volume| volume.get("hostPath").is_some())
        || containers(spec).any(|container| container["securityContext"]["privileged"] == true);
    if reaches_host && namespace["labels"][POD_SECURITY].is_null() {
        return Err(Status::failed_precondition(format!(
            "it asks for access to the remote's machines, which needs the label {POD_SECURITY}=privileged on the remote namespace"
        )));
    }
    Ok(())
}

impl Provider {
    /// The names of other people's Services that would send traffic to a pod with these labels.
    pub async fn foreign_selectors(&self, namespace: &str, labels: &Value) -> Vec<String> {
        let path = Resource::Object(Kind::Service).path(Some(namespace));
        let list = self
            .remote
            .send("GET", &path, None)
            .await
            .unwrap_or_default();
        let mut list: Value = serde_json::from_str(&list).unwrap_or_default();
        let foreign = each(list.get_mut("items")).filter(|service| {
            let selector = entries(&service["spec"]["selector"]);
            let selects =
                !selector.is_empty() && selector.iter().all(|(key, value)| labels[key] == **value);
            selects
                && !self
                    .origin()
                    .is_ok_and(|origin| origin.owns(&entries(&service["metadata"]["labels"])))
        });
        foreign
            .filter_map(|service| Some(service["metadata"]["name"].as_str()?.to_owned()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn host_access_needs_the_namespaces_owner_to_have_chosen_a_policy() {
        let privileged = json!({"containers": [{"securityContext": {"privileged": true}}]});
        for mut spec in [
            json!({"hostPID": true}),
            json!({"volumes": [{"hostPath": {}}]}),
            privileged,
        ] {
            assert!(check_host_access(&mut spec, &json!({})).is_err());
            assert!(
                check_host_access(&mut spec, &json!({"labels": {POD_SECURITY: "privileged"}}))
                    .is_ok()
            );
        }
        assert!(
            check_host_access(
                &mut json!({"containers": [{}], "hostPID": false}),
                &json!({})
            )
            .is_ok()
        );
    }
}
