//! Finds a pod's *workload*, which is its Deployment, ReplicaSet or StatefulSet, and counts that
//! workload's available replicas.

use std::collections::{HashMap, hash_map::Entry};

use farnode_clients::cache;
use farnode_kube::{ApiError, answers};
use farnode_rules::{decode::decode, pods};
use farnode_server::Address;
use k8s_openapi::{
    api::{
        apps::v1::{Deployment, ReplicaSet, StatefulSet},
        core::v1::Pod,
    },
    apimachinery::pkg::apis::meta::v1::{LabelSelector, OwnerReference},
};
use kube::{
    Api, Client, Resource,
    api::{GetParams, ListParams, ObjectMeta},
    core::{Request, Selector},
};
use serde::Deserialize;

use super::plan::is_ready;

/// The longest selector that is put into a URL. Escaping can make it three times as long.
const MAX_SELECTOR_BYTES: usize = 8 << 10;

/// What Deployments, ReplicaSets and StatefulSets have in common.
#[derive(Deserialize)]
pub struct Workload {
    pub kind: String,
    pub metadata: ObjectMeta,
    pub spec: WorkloadSpec,
    #[serde(default)]
    status: WorkloadStatus,
}

#[derive(Deserialize)]
pub struct WorkloadSpec {
    pub replicas: usize,
    selector: LabelSelector,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadStatus {
    available_replicas: usize,
}

pub struct WorkloadReader {
    pub client: Client,
    pub cache: Address,
}

impl WorkloadReader {
    /// The pod's StatefulSet or ReplicaSet, or that ReplicaSet's Deployment.
    pub async fn workload_of(&self, pod: &Pod) -> Result<Option<Workload>, ApiError> {
        let Some(owner) = self.controller_of(&pod.metadata).await? else {
            return Ok(None);
        };
        let owners_owner = self.controller_of(&owner.metadata).await?;
        Ok(Some(owners_owner.unwrap_or(owner)))
    }

    /// A workload's status lags behind an eviction. So when it shows all replicas as available, the
    /// pods are counted afresh.
    pub async fn available_replicas(&self, workload: &Workload) -> Result<usize, ApiError> {
        if workload.status.available_replicas < workload.spec.replicas {
            return Ok(workload.status.available_replicas);
        }
        let selector = Selector::try_from(workload.spec.selector.clone())
            .map_err(|error| ApiError::other(&error))?;
        let namespace = workload.metadata.namespace.as_deref().unwrap_or_default();
        let api = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let mut candidates = answers::list(&api, &narrowed_by(&selector)).await?;
        candidates.retain(|pod| is_ready(pod) && pod.metadata.deletion_timestamp.is_none());

        // Selectors can overlap, so each pod's controller is followed up to its workload, once.
        let mut belongs_by_controller = HashMap::new();
        let mut available = 0;
        for pod in &candidates {
            let controller = pods::controller(&pod.metadata).map(|owner| &owner.uid);
            let belongs = match belongs_by_controller.entry(controller) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(unknown) => *unknown.insert(self.belongs_to(pod, workload).await?),
            };
            if belongs {
                available += 1;
            }
        }
        Ok(available)
    }

    async fn belongs_to(&self, pod: &Pod, workload: &Workload) -> Result<bool, ApiError> {
        let own = self.workload_of(pod).await?;
        Ok(own.is_some_and(|own| own.metadata.uid == workload.metadata.uid))
    }

    /// The object's controller, if that is a workload which exists and is not being deleted.
    async fn controller_of(&self, object: &ObjectMeta) -> Result<Option<Workload>, ApiError> {
        let namespace = object.namespace.as_deref().unwrap_or_default();
        let Some(owner) = pods::controller(object) else {
            return Ok(None);
        };
        let Some(collection) = workload_collection(owner, namespace) else {
            return Ok(None);
        };

        let json = match cache::get(&self.cache, &owner.kind, namespace, &owner.name).await {
            Ok(cached) if cached.uid == owner.uid => cached.json,
            // The workload's absence would let the pod go, so only the API server can confirm it.
            _ => {
                let request = Request::new(collection).get(&owner.name, &GetParams::default())?;
                match answers::text(&self.client, request).await {
                    Ok(json) => json,
                    Err(error) if error.is(404) => return Ok(None),
                    Err(error) => return Err(error),
                }
            }
        };
        let workload: Workload = decode(&json)?;
        let is_the_owner = workload.metadata.uid.as_ref() == Some(&owner.uid);
        if !is_the_owner || workload.metadata.deletion_timestamp.is_some() {
            return Ok(None);
        }
        Ok(Some(workload))
    }
}

/// A list of what the selector matches, or of everything if no URL could hold the selector.
fn narrowed_by(selector: &Selector) -> ListParams {
    let text = selector.to_string();
    if text.len() > MAX_SELECTOR_BYTES {
        return ListParams::default();
    }
    ListParams::default().labels(&text)
}

/// The path of the owner's collection, or `None` if the owner is not a workload.
fn workload_collection(owner: &OwnerReference, namespace: &str) -> Option<String> {
    if owner.api_version != "apps/v1" {
        return None;
    }
    match owner.kind.as_str() {
        "Deployment" => Some(Deployment::url_path(&(), Some(namespace))),
        "ReplicaSet" => Some(ReplicaSet::url_path(&(), Some(namespace))),
        "StatefulSet" => Some(StatefulSet::url_path(&(), Some(namespace))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Expression;

    use super::*;

    #[test]
    fn a_selector_of_any_size_gives_a_request_that_can_be_sent() {
        for count in [1, 10, 100, 1000, 10_000, 100_000] {
            let values = (0..count).map(|value| value.to_string()).collect();
            let params = narrowed_by(&Expression::In("app".into(), values).into());
            assert_eq!(params.label_selector.is_some(), count <= 1000);
            assert!(Request::new("/api/v1/pods").list(&params).is_ok());
        }
    }
}
