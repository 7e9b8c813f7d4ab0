//! Carries out the actions on one provider's copies.

use std::{sync::Arc, time::Duration};

use farnode_clients::provider::ProviderSession;
use farnode_core::keys;
use farnode_kube::{
    ApiError,
    events::{self, Recorder},
    paths,
    queue::Next,
};
use farnode_proto::{
    object::{Key, Kind},
    provider::ApplyObjectRequest,
};
use farnode_server::text;
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, GetParams},
    core::Request,
};

use super::{
    claim_api,
    table::{CopyJob, CopyTable},
};
use crate::{
    calls::FencedCalls,
    core::{
        claim::VolumeClaim,
        copy_plan::{CopyAction, LOST, WantedCopy},
        original::Original,
        policy::verdict::tightened,
    },
};

pub struct CopyWorker {
    pub table: Arc<CopyTable>,
    pub client: Client,
    pub calls: FencedCalls,
    pub events: Recorder,
}

/// Why an action failed, for people.
struct CopyFailure(String);

impl From<ApiError> for CopyFailure {
    fn from(error: ApiError) -> Self {
        Self(error.message)
    }
}

impl From<kube::Error> for CopyFailure {
    fn from(error: kube::Error) -> Self {
        ApiError::from(error).into()
    }
}

impl From<tonic::Status> for CopyFailure {
    fn from(status: tonic::Status) -> Self {
        Self(text::status(&status))
    }
}

impl CopyWorker {
    /// Works on up to `workers` objects at once, for ever.
    pub async fn run(self, workers: usize) {
        let this = Arc::new(self);
        let reconcile = |key| this.clone().reconcile(key);
        this.table.queue.run("objects", workers, reconcile).await;
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Next {
        self.pass_on_warning(&key);
        let job = match self.table.begin_job(&key) {
            Ok(job) => job,
            Err(next) => return next,
        };
        let provider = &self.table.provider;
        tracing::debug!(%provider, %key, action = ?job.action, "mirroring");

        let result = self.perform(&key, &job).await;
        let error = result.err().map(|failure| failure.0);
        if let Some(error) = &error {
            tracing::warn!(
                %provider, %key, error,
                "cannot bring the provider's copy in line; retrying"
            );
            let about = reference(&key, job.original.as_deref());
            let message = format!("provider {provider}: {error}");
            self.events.warning(about, "FailedMirror", &message);
        }
        self.table.end_job(&key, error);
        Next::After(Duration::ZERO)
    }

    /// Records what the provider has newly said of its copy of a policy.
    fn pass_on_warning(&self, key: &Key) {
        if let Some(warning) = self.table.take_new_warning(key)
            && let Some(policy) = self.table.index.policies.get(key)
        {
            let notice = tightened(key.kind, &policy.name, &warning);
            let about = reference(key, Some(&policy.original(0)));
            self.events.warning(about, &notice.reason, &notice.message);
        }
    }

    /// If the original has gone since the job began, this does nothing, and the next job deals with
    /// that.
    async fn perform(&self, key: &Key, job: &CopyJob) -> Result<(), CopyFailure> {
        match &job.action {
            CopyAction::Apply(_) => match &job.original {
                Some(original) => self.apply(key, original, job).await,
                None => Ok(()),
            },
            CopyAction::Delete => self.delete(key, job).await,
            CopyAction::RecordState(state) => match self.table.claim(key) {
                Some(claim) => self.record_state(&claim, state).await,
                None => Ok(()),
            },
            CopyAction::ReleaseClaim => match self.table.claim(key) {
                Some(claim) => self.release_claim(&job.session, &claim).await,
                None => Ok(()),
            },
        }
    }

    async fn apply(
        &self,
        key: &Key,
        original: &Original,
        job: &CopyJob,
    ) -> Result<(), CopyFailure> {
        // Storage that was made once must be found, not made again empty.
        let must_exist =
            matches!(&job.wanted, WantedCopy::Storage(storage) if storage.recorded.is_some());
        let request = ApplyObjectRequest {
            key: key.to_string(),
            uid: original.uid.clone(),
            digest: original.digest.clone(),
            manifest_json: original.manifest_json(key),
            must_exist,
            ..Default::default()
        };
        Ok(self.calls.apply_object(&job.session, request).await?)
    }

    async fn delete(&self, key: &Key, job: &CopyJob) -> Result<(), CopyFailure> {
        // A Service's copy that is made again has another address, so the cache's word that the
        // original is gone is not enough.
        let cache_lacks_service = key.kind == Kind::Service && job.wanted == WantedCopy::Absent;
        if cache_lacks_service && self.is_service_still_shared(key).await? {
            return Ok(());
        }
        let key = key.to_string();
        Ok(self.calls.delete_object(&job.session, key).await?)
    }

    async fn is_service_still_shared(&self, key: &Key) -> Result<bool, ApiError> {
        let path = paths::collection(key.kind, Some(&key.namespace));
        let request = Request::new(path).get(&key.name, &GetParams::default())?;
        match farnode_kube::answers::text(&self.client, request).await {
            Ok(json) => Ok(Original::of_service_or_slice(key.kind, &json, |_| false).is_some()),
            Err(error) if error.is(404) => Ok(false),
            Err(error) => Err(error),
        }
    }

    async fn record_state(&self, claim: &VolumeClaim, state: &str) -> Result<(), CopyFailure> {
        let edit = claim_api::edit(&self.client, claim, |claim| {
            let annotations = claim.annotations_mut();
            annotations.insert(keys::CLAIM_STATE.to_owned(), state.to_owned());
        });
        match edit.await {
            // The claim has changed, which queues it again.
            Err(error) if error.is(409) => return Ok(()),
            result => result?,
        }

        let about = events::about(&claim.object);
        let message = format!("its storage at provider {} is {state}", self.table.provider);
        if state == LOST {
            self.events.warning(about, "ProviderStorage", &message);
        } else {
            self.events.normal(about, "ProviderStorage", &message);
        }
        Ok(())
    }

    /// Deletes a deleted claim's storage, unless that is to be retained, and lets the claim go.
    async fn release_claim(
        &self,
        session: &ProviderSession,
        cached: &VolumeClaim,
    ) -> Result<(), CopyFailure> {
        let live = claim_api::read_again(&self.client, cached).await?;
        let Some(claim) = live.filter(VolumeClaim::awaits_release) else {
            return Ok(());
        };

        // With no volume, either the storage has been deleted already, or there never was any.
        let volumes = Api::<PersistentVolume>::all(self.client.clone());
        let name = claim.placeholder_name();
        let volume = volumes.get_opt(&name).await?;
        let policy = volume.and_then(|volume| volume.spec?.persistent_volume_reclaim_policy);
        if policy.is_some_and(|policy| policy != "Retain") {
            let key = claim.key.to_string();
            self.calls.delete_object(session, key).await?;
            volumes.delete(&name, &DeleteParams::default()).await?;
        }

        let edit = claim_api::edit(&self.client, &claim, |claim| {
            let finalizers = claim.finalizers_mut();
            finalizers.retain(|finalizer| finalizer != keys::CLAIM_FINALIZER);
        });
        Ok(edit.await?)
    }
}

/// The original, as the subject of an Event.
fn reference(key: &Key, original: Option<&Original>) -> ObjectReference {
    ObjectReference {
        api_version: Some(key.kind.api_version().to_owned()),
        kind: Some(key.kind.to_string()),
        namespace: Some(key.namespace.clone()),
        name: Some(key.name.clone()),
        uid: original.map(|original| original.uid.clone()),
        ..Default::default()
    }
}
