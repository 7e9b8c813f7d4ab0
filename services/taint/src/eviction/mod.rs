//! Evicts pods, for drains and for replicas that move home.

pub mod workload;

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

use self::workload::{Workload, WorkloadReader};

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
    pub workloads: WorkloadReader,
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

    /// Succeeds if the pod is gone, too. A disruption budget refuses with 429, and with 500 if the
    /// pod has several.
    pub async fn evict(
        &self,
        pod: &Pod,
        grace_seconds: Option<u32>,
        mode: EvictionMode,
    ) -> Result<(), ApiError> {
        unless_gone(self.request_eviction(pod, grace_seconds, mode).await)
    }

    /// Like [`Evictor::evict`], but deletes a pod that a disruption budget blocks.
    pub async fn evict_or_delete(
        &self,
        pod: &Pod,
        grace_seconds: Option<u32>,
        mode: EvictionMode,
    ) -> Result<(), ApiError> {
        match self.evict(pod, grace_seconds, mode).await {
            Err(error) if error.is(429) || error.is(500) => {
                unless_gone(self.delete(pod, grace_seconds, mode).await)
            }
            other => other,
        }
    }

    /// Fails if the workload is short of a replica, and says so. Otherwise one replica may be
    /// evicted while the lock is held.
    pub async fn spare_replica(&self, workload: &Workload) -> Result<MutexGuard<'_, ()>, String> {
        let lock = self.replica_lock.lock().await;
        let available = self.workloads.available_replicas(workload).await;
        let available = available.map_err(replicas_unknown)?;
        if available < workload.spec.replicas {
            return Err(workload.shortage(available));
        }
        Ok(lock)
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

/// What a pod waits for when its workload cannot be read.
pub fn replicas_unknown(error: ApiError) -> String {
    format!("cannot tell whether its workload has all its replicas: {error}")
}

fn unless_gone(result: Result<(), ApiError>) -> Result<(), ApiError> {
    match result {
        // The pod is gone, or another has its name. The next list shows that one if it is here.
        Err(error) if error.is(404) || error.is(409) => Ok(()),
        other => other,
    }
}
