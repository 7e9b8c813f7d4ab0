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
    replicas: usize,
    available_replicas: usize,
    /// A ReplicaSet has none.
    updated_replicas: Option<usize>,
}

impl Workload {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// How many replicas its status calls available, if those are too few.
    pub fn too_few_available(&self) -> Option<usize> {
        Some(self.status.available_replicas).filter(|count| *count < self.spec.replicas)
    }

    /// Whether its status shows all replicas available, and no rollout or scaling under way.
    pub fn is_settled(&self) -> bool {
        let wanted = self.spec.replicas;
        let is_updated = match self.status.updated_replicas {
            Some(updated) => updated == wanted,
            None => self.kind == "ReplicaSet",
        };
        is_updated && self.status.replicas == wanted && self.too_few_available().is_none()
    }

    /// Tells one of its pods why that has to wait.
    pub fn shortage(&self, available: usize) -> String {
        let wanted = self.spec.replicas;
        let kind = &self.kind;
        let name = self.name();
        format!("its {kind} {name} has {available} of {wanted} replicas available")
    }

    fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }
}

pub struct WorkloadReader {
    pub client: Client,
    pub cache: Address,
}

impl WorkloadReader {
    /// The pod's StatefulSet or ReplicaSet, or that ReplicaSet's Deployment.
    pub async fn workload_of(&self, pod: &ObjectMeta) -> Result<Option<Workload>, ApiError> {
        let Some(owner) = self.controller_of(pod).await? else {
            return Ok(None);
        };
        let owners_owner = self.controller_of(&owner.metadata).await?;
        Ok(Some(owners_owner.unwrap_or(owner)))
    }

    /// A workload's status lags behind an eviction. So when it shows all replicas as available, the
    /// pods are counted afresh.
    pub async fn available_replicas(&self, workload: &Workload) -> Result<usize, ApiError> {
        if let Some(available) = workload.too_few_available() {
            return Ok(available);
        }
        Ok(self.replicas(workload, "", pods::is_ready).await?.len())
    }

    /// One of the workload's replicas for which the scheduler has found no node.
    pub async fn unschedulable_replica(
        &self,
        workload: &Workload,
    ) -> Result<Option<Pod>, ApiError> {
        let is_stuck = |pod: &Pod| pods::unschedulable(pod).is_some();
        let mut stuck = self.replicas(workload, "spec.nodeName=", is_stuck).await?;
        Ok(stuck.pop())
    }

    /// The workload's replicas that have a node, and have not ended.
    pub async fn scheduled_replicas(&self, workload: &Workload) -> Result<Vec<Pod>, ApiError> {
        let is_live = |pod: &Pod| !pods::is_terminal(pod.status.as_ref());
        self.replicas(workload, "spec.nodeName!=", is_live).await
    }

    /// Lists those of the workload's pods that match and are not being deleted.
    async fn replicas(
        &self,
        workload: &Workload,
        fields: &str,
        is_wanted: impl Fn(&Pod) -> bool,
    ) -> Result<Vec<Pod>, ApiError> {
        let selector = Selector::try_from(workload.spec.selector.clone())
            .map_err(|error| ApiError::other(&error))?;
        let api = Api::<Pod>::namespaced(self.client.clone(), workload.namespace());
        let mut candidates = answers::list(&api, &narrowed_by(&selector).fields(fields)).await?;
        candidates.retain(|pod| is_wanted(pod) && pod.metadata.deletion_timestamp.is_none());

        // Selectors can overlap, so each pod's controller is followed up to its workload, once.
        let mut belongs_by_controller = HashMap::new();
        let mut replicas = Vec::new();
        for pod in candidates {
            let controller = pods::controller(&pod.metadata).map(|owner| owner.uid.clone());
            let belongs = match belongs_by_controller.entry(controller) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(unknown) => *unknown.insert(self.belongs_to(&pod, workload).await?),
            };
            if belongs {
                replicas.push(pod);
            }
        }
        Ok(replicas)
    }

    async fn belongs_to(&self, pod: &Pod, workload: &Workload) -> Result<bool, ApiError> {
        let own = self.workload_of(&pod.metadata).await?;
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
