//! A turn's requests to the API server.

use std::{collections::HashSet, sync::LazyLock};

use farnode_kube::{
    ApiError,
    events::{self, Recorder},
    patch,
    raw::RawObject,
};
use farnode_proto::cache::Object;
use farnode_server::metrics;
use k8s_openapi::api::core::v1::{Node, Pod, PodStatus};
use kube::{
    Api,
    api::{DeleteParams, GetParams, ListParams, Preconditions},
    core::Request,
};
use tokio::time::Instant;

use super::Turn;
use crate::{announce, memory::Identity, world::NodeFacts};

static STARTS: LazyLock<metrics::Timings> = LazyLock::new(|| {
    metrics::timings(
        "pod_start_seconds",
        "The time from the first sight of a pod until its status says that it has started",
    )
});

/// What the API server said of a node when a pod did not seem to fit it.
pub struct Recount {
    name: String,
    began: Instant,
    node: Option<NodeFacts>,
}

fn pods(namespace: &str) -> Request {
    Request::new(format!("/api/v1/namespaces/{namespace}/pods"))
}

impl Turn<'_> {
    /// Reads the pod from the API server.
    pub(super) async fn confirm(&mut self, known: Option<&Object>) -> Result<(), ApiError> {
        let Some(Identity {
            namespace, name, ..
        }) = &self.memory.identity
        else {
            return Ok(());
        };
        let asked_at = Instant::now();
        match self
            .request(pods(namespace).get(name, &GetParams::default())?)
            .await
        {
            Ok(live) if live.uid == **self.uid => {
                self.memory.confirmed_at = Some(asked_at);
                known
                    .into_iter()
                    .for_each(|known| self.shared.world.refresh_pod(known, live.clone()));
            }
            Err(error) if !error.is(404) => return Err(error),
            _ => self.memory.gone = true,
        }
        Ok(())
    }

    /// Judges whether the pod fits. A refusal fails it, so that rests on what the API server says, not the cache.
    pub(super) async fn admit(
        &mut self,
        pod: &Pod,
        known: &Object,
        node: &NodeFacts,
    ) -> Result<(), ApiError> {
        let ledger = &self.shared.admission;
        if ledger.admit(self.uid, pod, node).is_err() {
            let live_node = self.recount(&known.node_name).await?;
            self.memory.refusal = ledger
                .admit(self.uid, pod, live_node.as_ref().unwrap_or(node))
                .err();
        }
        self.memory.judged = true;
        Ok(())
    }

    /// Stops counting the node's pods that have ended, and reads the Node. Pods that wait for this share the next
    /// one, or a crowd that does not fit would cost a list each.
    async fn recount(&self, name: &str) -> Result<Option<NodeFacts>, ApiError> {
        let (wanted_at, mut last) = (Instant::now(), self.lane.last_recount.lock().await);
        if let Some(last) = last
            .as_ref()
            .filter(|last| last.name == name && last.began > wanted_at)
        {
            return Ok(last.node.clone());
        }
        let (ledger, client, began) = (&self.shared.admission, &self.shared.client, Instant::now());
        let counted = ledger.holders(name);
        let unfinished = ListParams::default().fields(&format!(
            "spec.nodeName={name},status.phase!=Succeeded,status.phase!=Failed"
        ));
        let listed = Api::<Pod>::all(client.clone())
            .list_metadata(&unfinished)
            .await?;
        let live: HashSet<_> = listed
            .into_iter()
            .filter_map(|pod| pod.metadata.uid)
            .collect();
        counted
            .iter()
            .filter(|uid| !live.contains(&***uid))
            .for_each(|uid| ledger.release(name, uid));
        let node = NodeFacts::of(Api::<Node>::all(client.clone()).get(name).await?);
        *last = Some(Recount {
            name: name.to_owned(),
            began,
            node: node.clone(),
        });
        Ok(node)
    }

    /// Writes the status. Returns false if the pod had changed, in which case it has been read anew.
    pub(super) async fn write(
        &mut self,
        pod: &Pod,
        known: &Object,
        status: PodStatus,
    ) -> Result<bool, ApiError> {
        // A PUT costs the API server much less than a patch, and the pod's UID and resourceVersion guard it as well.
        let Some(body) =
            patch::replace_part(&known.json, "status", &pod.status.as_ref(), &Some(&status))?
        else {
            return Ok(true);
        };
        // Validation would have it decode the body twice, only to warn of fields that it has sent itself.
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}/status?fieldValidation=Ignore",
            known.namespace, known.name
        );
        let request = http::Request::put(path)
            .header(http::header::CONTENT_TYPE, "application/json")
            .body(body);
        let request = request.map_err(|error| ApiError::other(&error))?;
        let written = match self.request(request).await {
            Ok(written) => written,
            // A wrong UID can give 422, but so does a status that is invalid.
            Err(error) if error.is(404) || error.is(409) || error.is(422) => {
                self.confirm(Some(known)).await?;
                return if error.is(422) && !self.memory.gone {
                    Err(error)
                } else {
                    Ok(false)
                };
            }
            Err(error) => return Err(error),
        };
        tracing::debug!(
            phase = status.phase,
            reason = status.reason,
            "wrote the status"
        );
        let is_pending = |status: &PodStatus| {
            status
                .phase
                .as_deref()
                .is_none_or(|phase| phase == "Pending")
        };
        if pod.status.as_ref().is_none_or(is_pending) && !is_pending(&status) && self.memory.taken {
            STARTS.observe(
                &[("provider", &self.lane.provider)],
                self.memory
                    .first_seen
                    .map(|seen| seen.elapsed())
                    .unwrap_or_default(),
            );
        }
        let said = self.memory.setback.as_ref().map(|setback| &setback.notice);
        for event in announce::events(
            pod,
            &status,
            said.or(self
                .memory
                .refusal
                .as_ref()
                .filter(|_| self.memory.sent.is_some())),
        ) {
            let record = if event.warning {
                Recorder::warning
            } else {
                Recorder::routine
            };
            record(
                &self.lane.events,
                events::about(pod),
                &event.reason,
                &event.message,
            );
        }
        // Only the status has changed, and the inputs do not depend on it.
        self.built
            .iter_mut()
            .for_each(|built| built.resource_version.clone_from(&written.resource_version));
        let unchanged = written.resource_version == known.resource_version;
        self.memory.altered = unchanged.then(|| (status, written.resource_version.clone()).into());
        self.shared.world.refresh_pod(known, written);
        Ok(true)
    }

    pub(super) async fn delete(
        &mut self,
        known: &Object,
        grace_period_seconds: Option<u32>,
    ) -> Result<(), ApiError> {
        tracing::debug!("deleting");
        let preconditions = Some(Preconditions {
            uid: Some(known.uid.clone()),
            resource_version: None,
        });
        let params = DeleteParams {
            grace_period_seconds,
            preconditions,
            ..Default::default()
        };
        match self
            .request(pods(&known.namespace).delete(&known.name, &params)?)
            .await
        {
            // The answer is the pod as marked for deletion, whether or not finalizers keep it for a while.
            Ok(last) => self.shared.world.refresh_pod(known, last),
            Err(error) if error.is(404) || error.is(409) => self.memory.gone = true,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn request(&self, request: http::Request<Vec<u8>>) -> Result<Object, ApiError> {
        let body = self.shared.client.request_text(request).await?;
        let RawObject {
            namespace,
            name,
            uid,
            resource_version,
            node_name,
            json,
            ..
        } = RawObject::parse(&body, "v1", "Pod")?;
        Ok(Object {
            namespace,
            name,
            uid,
            resource_version,
            node_name,
            json,
            traceparent: String::new(),
        })
    }
}
