//! Evicts one pod, if its disruption budget and its workload allow.

use farnode_kube::{ApiError, Term, answers};
use farnode_server::Address;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams, Preconditions},
    core::Request,
};
use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard};

use super::{plan::PlannedEviction, workload::WorkloadReader};

#[derive(Clone, Copy, PartialEq)]
pub enum EvictionMode {
    /// Only the leader evicts, so this waits for its term.
    Real,
    /// The API server says what it would do. Any replica may ask that.
    DryRun,
}

pub struct Evictor {
    client: Client,
    /// This client does not retry on 429, which is how a disruption budget refuses.
    eviction_client: Client,
    term: Term,
    workloads: WorkloadReader,
    /// This is held from counting a workload's replicas until the eviction, so that two evictions
    /// cannot both rely on the same count.
    replica_lock: Mutex<()>,
}

impl Evictor {
    pub fn new(client: Client, eviction_client: Client, term: Term, cache: Address) -> Self {
        Self {
            workloads: WorkloadReader {
                client: client.clone(),
                cache,
            },
            client,
            eviction_client,
            term,
            replica_lock: Mutex::new(()),
        }
    }

    /// Lists a node's pods from the API server.
    pub async fn pods_on(&self, node: &str) -> Result<Vec<Pod>, ApiError> {
        let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
        answers::list(&Api::all(self.client.clone()), &params).await
    }

    /// `Err` says what blocks the pod.
    pub async fn evict(
        &self,
        pod: &Pod,
        eviction: PlannedEviction,
        mode: EvictionMode,
    ) -> Result<(), String> {
        let _replica_lock = if eviction.needs_all_replicas {
            self.check_replicas(pod).await?
        } else {
            None
        };

        let mut result = self
            .request_eviction(pod, eviction.grace_seconds, mode)
            .await;
        // 500 is the answer for a pod under several budgets.
        let is_blocked = result
            .as_ref()
            .is_err_and(|error| error.is(429) || error.is(500));
        if is_blocked && eviction.delete_if_blocked {
            result = self.delete(pod, eviction.grace_seconds, mode).await;
        }
        match result {
            Ok(()) => Ok(()),
            // The pod is gone, or another has its name. The next list shows that one if it is here.
            Err(error) if error.is(404) || error.is(409) => Ok(()),
            Err(error) => Err(error.message),
        }
    }

    /// Fails if the pod's workload is short of a replica. If replicas were counted, returns the
    /// lock to hold until the eviction.
    async fn check_replicas(&self, pod: &Pod) -> Result<Option<MutexGuard<'_, ()>>, String> {
        let unknown =
            |error| format!("cannot tell whether its workload has all its replicas: {error}");
        let workload = self.workloads.workload_of(pod).await.map_err(unknown)?;
        let Some(workload) = workload.filter(|workload| workload.spec.replicas > 1) else {
            return Ok(None);
        };

        let lock = self.replica_lock.lock().await;
        let available = self
            .workloads
            .available_replicas(&workload)
            .await
            .map_err(unknown)?;
        let wanted = workload.spec.replicas;
        if available < wanted {
            let kind = workload.kind;
            let name = workload.metadata.name.unwrap_or_default();
            return Err(format!(
                "its {kind} {name} has {available} of {wanted} replicas available"
            ));
        }
        Ok(Some(lock))
    }

    async fn request_eviction(
        &self,
        pod: &Pod,
        grace_seconds: Option<u32>,
        mode: EvictionMode,
    ) -> Result<(), ApiError> {
        let api = self.api_for(pod, mode).await;
        let name = pod.name_any();
        let params = PostParams {
            dry_run: mode == EvictionMode::DryRun,
            field_manager: None,
        };
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name},
            "deleteOptions": {
                "gracePeriodSeconds": grace_seconds,
                "preconditions": {"uid": pod.uid()},
            },
        });
        api.create_subresource::<_, Value>("eviction", &name, &params, &eviction)
            .await?;
        Ok(())
    }

    async fn delete(
        &self,
        pod: &Pod,
        grace_seconds: Option<u32>,
        mode: EvictionMode,
    ) -> Result<(), ApiError> {
        let api = self.api_for(pod, mode).await;
        let params = DeleteParams {
            dry_run: mode == EvictionMode::DryRun,
            grace_period_seconds: grace_seconds,
            preconditions: Some(Preconditions {
                uid: pod.uid(),
                resource_version: None,
            }),
            ..Default::default()
        };
        let request = Request::new(api.resource_url()).delete(&pod.name_any(), &params)?;
        answers::text(&self.eviction_client, request).await?;
        tracing::warn!(
            namespace = pod.namespace(),
            pod = pod.name_any(),
            dry_run = params.dry_run,
            "deleted a pod that a budget blocked"
        );
        Ok(())
    }

    /// The API through which to remove the pod, once this replica may do so.
    async fn api_for(&self, pod: &Pod, mode: EvictionMode) -> Api<Pod> {
        if mode == EvictionMode::Real {
            self.term.token().await;
        }
        Api::namespaced(
            self.eviction_client.clone(),
            &pod.namespace().unwrap_or_default(),
        )
    }
}
