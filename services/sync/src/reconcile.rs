//! Performs the plan's steps for the pods of one provider.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_clients::{provider::Session, within};
use farnode_kube::{
    ApiError,
    events::{self, Recorder},
    names::{PodUid, ProviderName, is_dns_subdomain},
    patch,
    queue::Next,
    raw::RawObject,
};
use farnode_proto::{
    cache::Object,
    provider::{ApplyPodRequest, Capability, RemovePodRequest, Revision, StopPodRequest},
    time,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::{
    Client,
    api::{DeleteParams, GetParams, PatchParams, Preconditions},
    core::Request,
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;
use tracing::Instrument;

use crate::{
    inputs::{self, BoundPod, Inputs, restart_policy},
    memory::{Identity, Memory},
    plan::{self, Facts, Link, Outage, Step},
    world::{Connection, View, World},
};

/// After this many steps in a row, a pod goes to the back of the queue.
const STEPS_A_TURN: usize = 8;

pub struct Reconciler {
    pub provider: ProviderName,
    pub client: Client,
    pub world: Arc<World>,
    pub events: Recorder,
    pub deadline: Duration,
    pub memories: Mutex<HashMap<PodUid, Memory>>,
}

/// One pod's turn at a worker.
struct Turn<'a> {
    context: &'a Reconciler,
    uid: &'a PodUid,
    memory: Memory,
    forget: bool,
}

impl Reconciler {
    pub async fn reconcile(self: Arc<Self>, uid: PodUid) -> Next {
        let memory = self.memories.lock().remove(&uid).unwrap_or_default();
        let mut turn = Turn { context: &self, uid: &uid, memory, forget: false };
        let mut next = None;
        for _ in 0..STEPS_A_TURN {
            let view =
                self.world.view(&self.provider, &uid, turn.memory.identity.as_ref().map(|identity| &*identity.node));
            turn.learn(&view);
            let span = turn.span();
            next = turn.step(view).instrument(span.clone()).await.unwrap_or_else(|error| {
                span.in_scope(|| tracing::warn!(%error, "a request to the API server failed; retrying"));
                Some(Next::Retry)
            });
            if next.is_some() {
                break;
            }
        }
        if !turn.forget {
            self.memories.lock().insert(uid.clone(), turn.memory);
        }
        next.unwrap_or(Next::After(Duration::ZERO))
    }
}

impl Turn<'_> {
    fn learn(&mut self, view: &View) {
        let memory = &mut self.memory;
        memory.deleted |= view.deleted;
        memory.taken |= view.observed.is_some() && matches!(view.connection, Connection::Up { .. });
        let identity = |namespace: &str, name: &str, node: &str| Identity {
            namespace: namespace.into(),
            name: name.into(),
            node: node.into(),
        };
        if let Some(pod) = &view.pod {
            memory.identity = Some(identity(&pod.namespace, &pod.name, &pod.node_name));
        } else if let Some(seen) = view.observed.as_ref().filter(|_| memory.identity.is_none()) {
            // These go into a request's path.
            let valid = is_dns_subdomain(&seen.namespace) && is_dns_subdomain(&seen.name);
            memory.identity = valid.then(|| identity(&seen.namespace, &seen.name, &seen.node_name));
        }
    }

    fn span(&self) -> tracing::Span {
        let Some(Identity { namespace, name, node }) = &self.memory.identity else { return tracing::Span::none() };
        tracing::error_span!("pod", provider = %self.context.provider, node, pod = format!("{namespace}/{name}"), uid = &**self.uid)
    }

    /// Does one step. `None` means that another may follow at once.
    async fn step(&mut self, view: View) -> Result<Option<Next>, ApiError> {
        let (Some(node), Some(_)) = (&view.node, &self.memory.identity) else {
            self.forget = true;
            return Ok(Some(Next::Rest));
        };
        let bound = view.pod.as_ref().map(|pod| BoundPod::parse(&pod.json)).transpose()?;
        let pod = bound.as_ref().map(|bound| &bound.typed);
        let session = if let Connection::Up { session, .. } = &view.connection { Some(session) } else { None };
        let inputs = bound
            .as_ref()
            .zip(session)
            .map(|(bound, session)| inputs::build(bound, &self.context.provider, &session.info));
        let link = match &view.connection {
            Connection::Down { since, error } => Err(Outage { since: *since, error }),
            Connection::Up { session, snapshot_begun } => Ok(Link {
                session: session.id,
                snapshot_begun: *snapshot_begun,
                durable: session.info.can(Capability::Durable),
                wanted: inputs.as_ref().map(|inputs| inputs.as_ref().map(|inputs| &*inputs.digest)),
            }),
        };
        let (observed, now, time) = (view.observed.as_deref(), Instant::now(), Timestamp::now());
        let step = plan::next_step(&Facts { pod, observed, link, node, memory: &self.memory, now, time });

        match (step, session, pod.zip(view.pod.as_deref())) {
            (Step::Wait(wait), ..) => return Ok(Some(Next::After(wait))),
            (Step::Forget, ..) => {
                // While the cache still lists it, only the memory says that it is gone.
                self.forget = view.pod.is_none();
                return Ok(Some(Next::Rest));
            }
            (Step::Resnapshot, ..) => {
                self.context.world.snapshot_wanted(&self.context.provider).notify_one();
                return Ok(Some(Next::Rest));
            }
            (Step::Confirm, ..) => self.confirm(view.pod.as_deref()).await?,
            (Step::Apply(revision), Some(session), Some((pod, _))) => {
                if let Some(Ok(inputs)) = inputs {
                    self.apply(session, pod, inputs, revision).await;
                }
            }
            (Step::Stop(grace), Some(session), _) => self.stop(session, pod, grace).await,
            (Step::Remove, Some(session), _) => self.remove(session).await,
            (Step::Write(status), _, Some((pod, known))) => drop(self.write(pod, known, *status).await?),
            (Step::Mark(status), _, Some((pod, known))) => {
                // Set first: the write may land even if its answer does not.
                self.memory.marked = true;
                self.memory.marked = self.write(pod, known, *status).await?;
            }
            (Step::Delete, _, Some((_, known))) => self.delete(known).await?,
            _ => return Ok(Some(Next::Rest)),
        }
        Ok(None)
    }

    async fn apply(&mut self, session: &Session, pod: &Pod, inputs: Inputs, revision: Revision) {
        tracing::debug!(revision = revision.number, "applying");
        let request = ApplyPodRequest { pod: Some(inputs.pod), revision: Some(revision.clone()), fencing_token: 0 };
        let result =
            within(self.context.deadline, request, |request| async { session.pods().apply_pod(request).await }).await;
        self.memory.note_apply(revision, restart_policy(pod), session.id, result.as_ref().map(drop), Instant::now());
        self.report_setback(Some(pod));
    }

    async fn stop(&mut self, session: &Session, pod: Option<&Pod>, grace: Duration) {
        tracing::debug!(?grace, "stopping");
        let request = StopPodRequest {
            uid: self.uid.to_string(),
            grace_period: Some(time::from_duration(grace)),
            fencing_token: 0,
        };
        let unknown = match session.info.can(Capability::Pods) {
            true => within(self.context.deadline, request, |request| async { session.pods().stop_pod(request).await })
                .await
                .map(|answer| answer.unknown),
            false => Ok(true),
        };
        self.memory.note_stop(grace, session.id, unknown.as_ref().copied(), Instant::now());
        self.report_setback(pod);
    }

    async fn remove(&mut self, session: &Session) {
        tracing::debug!("removing");
        let request = RemovePodRequest { uid: self.uid.to_string(), fencing_token: 0 };
        let result =
            within(self.context.deadline, request, |request| async { session.pods().remove_pod(request).await }).await;
        self.memory.note_remove(session.id, result.as_ref().map(drop), Instant::now());
        self.report_setback(None);
    }

    fn report_setback(&self, pod: Option<&Pod>) {
        let Some(setback) = &self.memory.setback else { return };
        if setback.failures.is_power_of_two() {
            tracing::warn!(
                failures = setback.failures,
                error = setback.notice.message,
                "a call to the provider failed"
            );
        }
        if let Some(pod) = pod {
            self.context.events.warning(events::about(pod), &setback.notice.reason, &setback.notice.message);
        }
    }

    /// Reads the pod from the API server.
    async fn confirm(&mut self, known: Option<&Object>) -> Result<(), ApiError> {
        let Some(Identity { namespace, name, .. }) = &self.memory.identity else { return Ok(()) };
        let asked_at = Instant::now();
        match self.request(pods(namespace).get(name, &GetParams::default())?).await {
            Ok(live) if live.uid == **self.uid => {
                self.memory.confirmed_at = Some(asked_at);
                known.into_iter().for_each(|known| self.context.world.refresh_pod(known, live.clone()));
            }
            Err(error) if !error.is(404) => return Err(error),
            _ => self.memory.gone = true,
        }
        Ok(())
    }

    /// Writes the status. Returns false if the pod had changed, in which case it has been read anew.
    async fn write(&mut self, pod: &Pod, known: &Object, status: PodStatus) -> Result<bool, ApiError> {
        let Some(patch) = patch::between(&pod.metadata, &json!({"status": pod.status}), &json!({"status": status}))
        else {
            return Ok(true);
        };
        let request =
            pods(&known.namespace).patch_subresource("status", &known.name, &PatchParams::default(), &patch)?;
        let written = match self.request(request).await {
            Ok(written) => written,
            // A wrong UID gives 422, but so does a status that is invalid.
            Err(error) if error.is(404) || error.is(409) || error.is(422) => {
                self.confirm(Some(known)).await?;
                return if error.is(422) && !self.memory.gone { Err(error) } else { Ok(false) };
            }
            Err(error) => return Err(error),
        };
        tracing::debug!(phase = status.phase, "wrote the status");
        self.announce(pod, &status);
        let unchanged = written.resource_version == known.resource_version;
        self.memory.altered = unchanged.then(|| (status, written.resource_version.clone()).into());
        self.context.world.refresh_pod(known, written);
        Ok(true)
    }

    /// Leaves an Event when the pod's status gets a new reason, unless a failed call has already left one.
    fn announce(&self, pod: &Pod, status: &PodStatus) {
        let before = pod.status.as_ref().and_then(|status| status.reason.as_ref());
        let said = self.memory.setback.as_ref().map(|setback| &setback.notice).or(self.memory.refusal.as_ref());
        if let Some(reason) = status
            .reason
            .as_ref()
            .filter(|reason| before != Some(reason) && said.is_none_or(|said| said.reason != **reason))
        {
            tracing::info!(reason, message = status.message, phase = status.phase, "the pod has a new reason");
            self.context.events.warning(events::about(pod), reason, status.message.as_deref().unwrap_or_default());
        }
    }

    async fn delete(&mut self, known: &Object) -> Result<(), ApiError> {
        tracing::debug!("deleting");
        let preconditions = Some(Preconditions { uid: Some(known.uid.clone()), resource_version: None });
        let params = DeleteParams { grace_period_seconds: Some(0), preconditions, ..Default::default() };
        match self.request(pods(&known.namespace).delete(&known.name, &params)?).await {
            // The answer is the pod with no grace left, whether or not finalizers keep it for a while.
            Ok(last) => self.context.world.refresh_pod(known, last),
            Err(error) if error.is(404) || error.is(409) => self.memory.gone = true,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn request(&self, request: http::Request<Vec<u8>>) -> Result<Object, ApiError> {
        let body = self.context.client.request_text(request).await?;
        let RawObject { namespace, name, uid, resource_version, node_name, json, .. } =
            RawObject::parse(&body, "v1", "Pod")?;
        Ok(Object { namespace, name, uid, resource_version, node_name, json })
    }
}

fn pods(namespace: &str) -> Request {
    Request::new(format!("/api/v1/namespaces/{namespace}/pods"))
}
