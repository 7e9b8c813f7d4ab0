//! Evicts one pod, if its budget and its workload allow.

use std::collections::{HashMap, hash_map::Entry};

use farnode_clients::cache;
use farnode_kube::{ApiError, pods};
use farnode_server::Address;
use k8s_openapi::{
    api::core::v1::Pod,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, OwnerReference},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, GetParams, ListParams, ObjectMeta, PostParams, Preconditions},
    core::{Request, Selector},
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::plan::{Eviction, is_ready};

pub struct Evictor {
    client: Client,
    /// Does not retry on 429.
    evictions: Client,
    /// Any replica may do a dry run, but only the leader the real thing.
    term: farnode_kube::Term,
    cache: Address,
    /// Held from counting a workload's replicas until the eviction, so that two drains cannot both take one.
    counting: Mutex<()>,
}

/// What Deployments, ReplicaSets and StatefulSets have in common.
#[derive(Deserialize)]
struct Workload {
    kind: String,
    metadata: ObjectMeta,
    spec: WorkloadSpec,
    #[serde(default)]
    status: WorkloadStatus,
}

#[derive(Deserialize)]
struct WorkloadSpec {
    replicas: usize,
    selector: LabelSelector,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadStatus {
    available_replicas: usize,
}

impl Evictor {
    pub fn new(
        client: Client,
        evictions: Client,
        term: farnode_kube::Term,
        cache: Address,
    ) -> Self {
        Self {
            client,
            evictions,
            term,
            cache,
            counting: Mutex::new(()),
        }
    }

    /// A fresh list of a node's pods.
    pub async fn pods_on(&self, node: &str) -> Result<Vec<Pod>, ApiError> {
        let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
        Ok(Api::<Pod>::all(self.client.clone())
            .list(&params)
            .await?
            .items)
    }

    /// `Err` says what blocks the pod.
    pub async fn evict(&self, pod: &Pod, eviction: Eviction, dry_run: bool) -> Result<(), String> {
        let unknown =
            |error| format!("cannot tell whether its workload has all its replicas: {error}");
        let workload = if eviction.mind_replicas {
            self.workload(pod).await.map_err(unknown)?
        } else {
            None
        };
        let mut counting = None;
        if let Some(workload) = workload.filter(|workload| workload.spec.replicas > 1) {
            counting = Some(self.counting.lock().await);
            let (available, wanted) = (
                self.available(&workload).await.map_err(unknown)?,
                workload.spec.replicas,
            );
            if available < wanted {
                let name = workload.metadata.name.unwrap_or_default();
                return Err(format!(
                    "its {} {name} has {available} of {wanted} replicas available",
                    workload.kind
                ));
            }
        }
        let result = match self.request_eviction(pod, eviction, dry_run).await {
            // 500 is the answer for a pod under several budgets.
            Err(error) if eviction.or_delete && (error.is(429) || error.is(500)) => {
                self.delete(pod, eviction, dry_run).await
            }
            other => other,
        };
        drop(counting);
        // Gone, or replaced by a pod of the same name, which the next list shows if it is on this node.
        result.or_else(|error| {
            if error.is(404) || error.is(409) {
                Ok(())
            } else {
                Err(error.message)
            }
        })
    }

    async fn wait_for_term(&self, dry_run: bool) {
        if !dry_run {
            self.term.token().await;
        }
    }

    async fn request_eviction(
        &self,
        pod: &Pod,
        eviction: Eviction,
        dry_run: bool,
    ) -> Result<(), ApiError> {
        self.wait_for_term(dry_run).await;
        let options =
            json!({"gracePeriodSeconds": eviction.grace, "preconditions": {"uid": pod.uid()}});
        let body = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name_any()}, "deleteOptions": options});
        let api =
            Api::<Pod>::namespaced(self.evictions.clone(), &pod.namespace().unwrap_or_default());
        api.create_subresource::<_, Value>(
            "eviction",
            &pod.name_any(),
            &PostParams {
                dry_run,
                field_manager: None,
            },
            &body,
        )
        .await?;
        Ok(())
    }

    async fn delete(&self, pod: &Pod, eviction: Eviction, dry_run: bool) -> Result<(), ApiError> {
        self.wait_for_term(dry_run).await;
        let preconditions = Some(Preconditions {
            uid: pod.uid(),
            resource_version: None,
        });
        let params = DeleteParams {
            dry_run,
            grace_period_seconds: eviction.grace,
            preconditions,
            ..Default::default()
        };
        Api::<Pod>::namespaced(self.evictions.clone(), &pod.namespace().unwrap_or_default())
            .delete(&pod.name_any(), &params)
            .await?;
        tracing::warn!(
            namespace = pod.namespace(),
            pod = pod.name_any(),
            dry_run,
            "deleted a pod that a budget blocked"
        );
        Ok(())
    }

    /// The pod's StatefulSet or ReplicaSet, or that ReplicaSet's Deployment.
    async fn workload(&self, pod: &Pod) -> Result<Option<Workload>, ApiError> {
        let Some(direct) = self.owner(&pod.metadata).await? else {
            return Ok(None);
        };
        Ok(Some(self.owner(&direct.metadata).await?.unwrap_or(direct)))
    }

    async fn owner(&self, of: &ObjectMeta) -> Result<Option<Workload>, ApiError> {
        let counted = |owner: &&OwnerReference| {
            owner.api_version == "apps/v1"
                && ["Deployment", "ReplicaSet", "StatefulSet"].contains(&&*owner.kind)
        };
        let Some(OwnerReference {
            kind, name, uid, ..
        }) = pods::controller(of).filter(counted)
        else {
            return Ok(None);
        };
        let namespace = of.namespace.as_deref().unwrap_or_default();
        let json = match cache::get(&self.cache, kind, namespace, name).await {
            Ok(object) if object.uid == *uid => object.json,
            // Its absence would let the pod go, so that is for the API server to say.
            _ => {
                let request = Request::new(format!(
                    "/apis/apps/v1/namespaces/{namespace}/{}s",
                    kind.to_lowercase()
                ));
                match self
                    .client
                    .request_text(request.get(name, &GetParams::default())?)
                    .await
                    .map_err(ApiError::from)
                {
                    Err(error) if error.is(404) => return Ok(None),
                    other => other?,
                }
            }
        };
        let workload: Workload = serde_json::from_str(&json)?;
        Ok(Some(workload).filter(|workload| {
            workload.metadata.uid.as_ref() == Some(uid)
                && workload.metadata.deletion_timestamp.is_none()
        }))
    }

    /// A workload's status lags behind an eviction, so when it looks whole, its pods are counted afresh.
    async fn available(&self, workload: &Workload) -> Result<usize, ApiError> {
        if workload.status.available_replicas < workload.spec.replicas {
            return Ok(workload.status.available_replicas);
        }
        let selector = Selector::try_from(workload.spec.selector.clone())
            .map_err(|error| ApiError::other(&error))?;
        let api = Api::<Pod>::namespaced(
            self.client.clone(),
            workload.metadata.namespace.as_deref().unwrap_or_default(),
        );
        let replicas = api
            .list(&ListParams::default().labels_from(&selector))
            .await?;
        // Selectors can overlap, so each pod's owner is followed up to the workload.
        let (mut is_its, mut count) = (HashMap::new(), 0);
        for pod in replicas
            .iter()
            .filter(|pod| is_ready(pod) && pod.metadata.deletion_timestamp.is_none())
        {
            let owner = pods::controller(&pod.metadata).map(|owner| &owner.uid);
            if let Entry::Vacant(unknown) = is_its.entry(owner) {
                unknown.insert(
                    self.workload(pod)
                        .await?
                        .is_some_and(|its| its.metadata.uid == workload.metadata.uid),
                );
            }
            count += usize::from(is_its[&owner]);
        }
        Ok(count)
    }
}
