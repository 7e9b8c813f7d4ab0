//! Performs the plan's actions.

use std::{sync::Arc, time::Duration};

use farnode_clients::{provider::Session, within};
use farnode_kube::{ApiError, events, keys, queue::Next};
use farnode_proto::{
    object::{Key, Kind},
    provider::{ApplyObjectRequest, DeleteObjectRequest},
};
use farnode_server::text;
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, GetParams},
    core::Request,
};
use serde_json::json;
use tokio::time::Instant;

use super::{
    Mirror, Original, State,
    plan::{self, Action, Attempt, Desire, LOST, RETRY},
    services,
};
use crate::{claims::Claim, sources::Source};

/// Why an action failed, for people.
struct Failure(String);

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self(error.message)
    }
}

impl From<tonic::Status> for Failure {
    fn from(status: tonic::Status) -> Self {
        Self(text::status(&status))
    }
}

impl Mirror {
    pub async fn work(self: &Arc<Self>, workers: usize) {
        self.queue
            .run("objects", workers, |key| self.clone().reconcile(key))
            .await;
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Next {
        let (session, desire, action, original) = match self.begin(&mut self.state.lock(), &key) {
            Ok(begun) => begun,
            Err(next) => return next,
        };
        tracing::debug!(provider = %self.provider, %key, ?action, "mirroring");
        let result = match (&action, &original, self.claim(&key)) {
            (Action::Apply(_), Some(original), _) => {
                self.apply(&session, &key, original, &desire).await
            }
            (Action::Delete, ..) => self.delete(&session, &key, &desire).await,
            (Action::Record(state), _, Some(claim)) => self.record(&claim, state).await,
            (Action::EndClaim, _, Some(claim)) => self.end_claim(&session, &claim).await,
            _ => Ok(()),
        };
        if let Err(Failure(error)) = &result {
            tracing::warn!(provider = %self.provider, %key, error, "cannot bring the provider's copy in line; retrying");
            self.events.warning(
                about(&key, original.as_deref()),
                "FailedMirror",
                &format!("provider {}: {error}", self.provider),
            );
        }
        let state = &mut *self.state.lock();
        if let Some(attempt) = state.attempts.get_mut(&key) {
            // After a success too: that is how long the watch gets to show it.
            attempt.retry_at =
                Instant::now() + RETRY.jittered(attempt.count).max(self.queue.retry_turn());
            attempt.error = result.err().map(|Failure(error)| error);
        }
        self.wake_users(state, &key);
        Next::After(Duration::ZERO)
    }

    /// Decides under the lock that pods ask under, so that none is told of a copy that is about to go.
    #[allow(clippy::type_complexity)]
    fn begin(
        &self,
        state: &mut State,
        key: &Key,
    ) -> Result<(Session, Desire, Action, Option<Arc<Original>>), Next> {
        let session = state
            .session
            .clone()
            .filter(|session| session.info.can(key.kind.capability()))
            .ok_or(Next::Rest)?;
        let (desire, now) = (self.desire(state, key), Instant::now());
        let in_doubt = || {
            self.shared
                .world
                .runs_other_pods(&self.provider, &key.namespace, |pod| {
                    state.pods.contains_key(pod)
                })
        };
        let Some(step) = plan::next_step(
            &desire,
            state.held.get(key),
            state.attempts.get(key),
            in_doubt,
            now,
        ) else {
            // A deleted copy gets the time to go, and one that somebody keeps changing is not rewritten without pause.
            let pending =
                |attempt: &&Attempt| state.held.contains_key(key) && now < attempt.retry_at;
            if let Some(attempt) = state.attempts.get(key).filter(pending) {
                return Err(Next::After(attempt.retry_at - now));
            }
            if state.attempts.remove(key).is_some() {
                self.wake_users(state, key);
            }
            return Err(Next::Rest);
        };
        let action = step.map_err(Next::After)?;
        let services = state
            .namespaces
            .get(&key.namespace)
            .map(|namespace| &namespace.services);
        // A slice waits for its Service's copy, or it could divert the traffic of somebody else's.
        if action != Action::Delete
            && services
                .and_then(|all| all.parent(key))
                .is_some_and(|service| !state.held.contains_key(&service))
        {
            return Err(Next::Rest);
        }
        let original = match (key.kind, self.shared.sources.peek(key)) {
            (_, Source::Present(content)) => Some(
                Original {
                    uid: content.uid.clone(),
                    digest: content.digest.clone(),
                    manifest: content.manifest(key.kind),
                }
                .into(),
            ),
            (Kind::PersistentVolumeClaim, _) => {
                self.claim(key).map(|claim| claim.original().into())
            }
            _ => services.and_then(|services| services.get(key)).cloned(),
        };
        let last = state
            .attempts
            .remove(key)
            .filter(|last| last.action == action);
        let (count, error) =
            last.map_or((1, None), |last| (last.count.saturating_add(1), last.error));
        state.attempts.insert(
            key.clone(),
            Attempt {
                action: action.clone(),
                count,
                retry_at: now,
                error,
            },
        );
        Ok((session, desire, action, original))
    }

    async fn apply(
        &self,
        session: &Session,
        key: &Key,
        original: &Original,
        desire: &Desire,
    ) -> Result<(), Failure> {
        let mut manifest = original.manifest.clone();
        (manifest["apiVersion"], manifest["kind"]) =
            (json!(key.kind.api_version()), json!(key.kind.to_string()));
        (
            manifest["metadata"]["namespace"],
            manifest["metadata"]["name"],
        ) = (json!(key.namespace), json!(key.name));
        let request = ApplyObjectRequest {
            key: key.to_string(),
            uid: original.uid.clone(),
            digest: original.digest.clone(),
            manifest_json: manifest.to_string(),
            must_exist: matches!(
                desire,
                Desire::Claim {
                    recorded: Some(_),
                    ..
                }
            ),
            fencing_token: self.shared.term.token().await,
        };
        within(self.shared.deadline, request, |request| async {
            session.objects().apply_object(request).await
        })
        .await?;
        Ok(())
    }

    async fn delete(&self, session: &Session, key: &Key, desire: &Desire) -> Result<(), Failure> {
        // A Service that is made again has another address, so a cache that is behind must not cause this.
        if key.kind == Kind::Service && *desire == Desire::Absent {
            let request = Request::new(key.kind.path(Some(&key.namespace)))
                .get(&key.name, &GetParams::default())
                .map_err(ApiError::from)?;
            match self
                .shared
                .client
                .request_text(request)
                .await
                .map_err(ApiError::from)
            {
                Ok(json) if services::original(key.kind, &json, |_| false).is_some() => {
                    return Ok(());
                }
                Err(error) if !error.is(404) => return Err(error.into()),
                _ => {}
            }
        }
        let request = DeleteObjectRequest {
            key: key.to_string(),
            fencing_token: self.shared.term.token().await,
        };
        within(self.shared.deadline, request, |request| async {
            session.objects().delete_object(request).await
        })
        .await?;
        Ok(())
    }

    async fn record(&self, claim: &Claim, state: &str) -> Result<(), Failure> {
        let note = |claim: &mut k8s_openapi::api::core::v1::PersistentVolumeClaim| {
            drop(
                claim
                    .annotations_mut()
                    .insert(keys::CLAIM_STATE.to_owned(), state.to_owned()),
            )
        };
        match claim.edit(&self.shared.client, note).await {
            Err(error) if error.is(409) => return Ok(()),
            other => other?,
        }
        let record = if state == LOST {
            events::Recorder::warning
        } else {
            events::Recorder::normal
        };
        record(
            &self.events,
            events::about(&claim.object),
            "ProviderStorage",
            &format!("its storage at provider {} is {state}", self.provider),
        );
        Ok(())
    }

    async fn end_claim(&self, session: &Session, cached: &Claim) -> Result<(), Failure> {
        let client = &self.shared.client;
        let Some(claim) = cached
            .read_again(client)
            .await?
            .filter(Claim::is_ours_to_end)
        else {
            return Ok(());
        };
        let volumes = Api::<PersistentVolume>::all(client.clone());
        let volume = volumes
            .get_opt(&claim.placeholder())
            .await
            .map_err(ApiError::from)?;
        // Without a volume, this has either been done or there never was storage.
        if volume
            .and_then(|volume| volume.spec?.persistent_volume_reclaim_policy)
            .is_some_and(|policy| policy != "Retain")
        {
            self.delete(session, &claim.key, &Desire::Absent).await?;
            volumes
                .delete(&claim.placeholder(), &DeleteParams::default())
                .await
                .map_err(ApiError::from)?;
        }
        Ok(claim
            .edit(client, |claim| {
                claim
                    .finalizers_mut()
                    .retain(|held| held != keys::CLAIM_FINALIZER)
            })
            .await?)
    }
}

fn about(key: &Key, original: Option<&Original>) -> ObjectReference {
    ObjectReference {
        api_version: Some(key.kind.api_version().to_owned()),
        kind: Some(key.kind.to_string()),
        namespace: Some(key.namespace.clone()),
        name: Some(key.name.clone()),
        uid: original.map(|original| original.uid.clone()),
        ..Default::default()
    }
}
