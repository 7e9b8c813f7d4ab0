//! Performs the plan's steps for the pods of one provider.

mod cluster;
mod provider;

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_clients::provider::Session;
use farnode_kube::{
    ApiError, Term,
    events::{self, Recorder},
    names::{PodUid, ProviderName, is_dns_subdomain},
    queue::Next,
};
use farnode_proto::{
    cache::Object,
    provider::{Capability, PodStatus},
};
use farnode_server::{Address, trace};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Instrument;

use crate::{
    admission,
    announce::event_reason,
    claims::{Claim, Claims},
    inputs::{self, BoundPod, Hold, Inputs, Lookup},
    memory::{Identity, Memory},
    mirror::{Copied, Mirror},
    plan::{self, Facts, Link, Outage, Step, Wanted},
    services::{Directory, Services},
    sources::{self, Source, Sources},
    status,
    tokens::Issuer,
    world::{Connection, NodeFacts, View, World},
};

/// After this many steps in a row, a pod goes to the back of the queue.
const STEPS_A_TURN: usize = 8;

/// What the workers of all providers share.
pub struct Shared {
    pub client: Client,
    pub world: Arc<World>,
    /// For what is no single provider's. Each has a recorder of its own, so that its floods drop only its own Events.
    pub events: Recorder,
    pub sources: Arc<Sources>,
    pub services: Services,
    pub admission: admission::Ledger,
    pub issuer: Issuer,
    pub settings: inputs::Settings,
    pub deadline: Duration,
    pub disruption_timeout: Duration,
    pub term: Term,
    pub cache: Address,
    pub claims: Claims,
    pub mirror_services: bool,
    /// The time between comparisons of a provider's objects with the cluster's.
    pub object_resync: Duration,
}

pub struct Reconciler {
    shared: Arc<Shared>,
    provider: ProviderName,
    mirror: Arc<Mirror>,
    events: Recorder,
    last_recount: tokio::sync::Mutex<Option<cluster::Recount>>,
    memories: Mutex<HashMap<PodUid, Memory>>,
}

/// One pod's turn at a worker.
struct Turn<'a> {
    lane: &'a Reconciler,
    shared: &'a Shared,
    uid: &'a PodUid,
    memory: Memory,
    forget: bool,
    /// Kept between its steps, since working them out is most of a pod's CPU time. Whatever else they depend on
    /// must `add` the pod to its queue when it changes: after a `nudge` there may be no other turn.
    parsed: Option<(Arc<Object>, Arc<BoundPod>)>,
    built: Option<Built>,
}

/// A pod's inputs, and what they were built from.
struct Built {
    inputs: Arc<Result<Inputs, Hold>>,
    resource_version: String,
    session: u64,
    node: Arc<NodeFacts>,
}

impl Reconciler {
    pub fn new(
        shared: Arc<Shared>,
        provider: ProviderName,
        mirror: Arc<Mirror>,
        events: Recorder,
    ) -> Self {
        Self {
            shared,
            provider,
            mirror,
            events,
            last_recount: Default::default(),
            memories: Mutex::default(),
        }
    }

    pub async fn work(self, workers: usize) {
        let this = Arc::new(self);
        this.shared
            .world
            .queue(&this.provider)
            .run("pods", workers, |uid| this.clone().reconcile(uid))
            .await;
    }

    async fn reconcile(self: Arc<Self>, uid: PodUid) -> Next {
        let memory = self.memories.lock().remove(&uid).unwrap_or_default();
        let mut turn = Turn {
            lane: &self,
            shared: &self.shared,
            uid: &uid,
            memory,
            forget: false,
            parsed: None,
            built: None,
        };
        let (mut next, mut span) = (None, None);
        for _ in 0..STEPS_A_TURN {
            let view = self.shared.world.view(
                &self.provider,
                &uid,
                turn.memory
                    .identity
                    .as_ref()
                    .map(|identity| &*identity.node),
            );
            turn.learn(&view);
            let span = span.get_or_insert_with(|| turn.span(view.pod.as_deref()));
            next = turn
                .step(view)
                .instrument(span.clone())
                .await
                .unwrap_or_else(|error| {
                    span.in_scope(
                        || tracing::warn!(%error, "a request to the API server failed; retrying"),
                    );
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

impl Lookup for Turn<'_> {
    fn source(&self, kind: sources::Kind, name: &str) -> Source {
        self.shared.sources.read(
            &(self.lane.provider.clone(), self.uid.clone()),
            &sources::Key::new(kind, self.namespace(), name),
        )
    }

    fn claim(&self, name: &str) -> Option<Option<Arc<Claim>>> {
        self.shared.claims.get(self.namespace(), name)
    }

    fn copies(&self, keys: &[sources::Key]) -> Vec<Copied> {
        self.lane.mirror.need(self.uid, self.namespace(), keys)
    }

    fn services(&self) -> Option<Arc<Directory>> {
        self.shared.services.read()
    }
}

impl Turn<'_> {
    fn namespace(&self) -> &str {
        self.memory
            .identity
            .as_ref()
            .map_or("", |identity| &identity.namespace)
    }

    fn learn(&mut self, view: &View) {
        let memory = &mut self.memory;
        memory.first_seen.get_or_insert_with(Instant::now);
        memory.deleted |= view.deleted;
        if view.observed.is_some() && matches!(view.connection, Connection::Up { .. }) {
            memory.note_held();
        }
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

    fn span(&self, pod: Option<&Object>) -> tracing::Span {
        let Some(Identity {
            namespace,
            name,
            node,
        }) = &self.memory.identity
        else {
            return tracing::Span::none();
        };
        let (uid, trace_id) = (&**self.uid, trace::id_of_pod(self.uid));
        let span = tracing::error_span!("pod", provider = %self.lane.provider, node, pod = %format_args!("{namespace}/{name}"), uid, trace_id);
        trace::in_pod(span, uid, pod.map_or("", |pod| &pod.traceparent))
    }

    fn parse(&mut self, pod: &Arc<Object>) -> serde_json::Result<Arc<BoundPod>> {
        let parsed = match self.parsed.take() {
            Some(parsed) if Arc::ptr_eq(&parsed.0, pod) => parsed,
            _ => (pod.clone(), BoundPod::parse(&pod.json)?.into()),
        };
        Ok(self.parsed.insert(parsed).1.clone())
    }

    fn inputs(
        &mut self,
        bound: &BoundPod,
        node: &Arc<NodeFacts>,
        session: &Session,
    ) -> Arc<Result<Inputs, Hold>> {
        let resource_version = bound
            .typed
            .metadata
            .resource_version
            .clone()
            .unwrap_or_default();
        let built = match self.built.take() {
            Some(built)
                if (&built.resource_version, built.session) == (&resource_version, session.id)
                    && Arc::ptr_eq(&built.node, node) =>
            {
                built
            }
            _ => {
                let inputs =
                    inputs::build(bound, node, &session.info, &self.shared.settings, self).into();
                Built {
                    inputs,
                    resource_version,
                    session: session.id,
                    node: node.clone(),
                }
            }
        };
        self.built.insert(built).inputs.clone()
    }

    /// Does one step. `None` means that another may follow at once.
    async fn step(&mut self, view: View) -> Result<Option<Next>, ApiError> {
        let (Some(node), Some(_)) = (&view.node, &self.memory.identity) else {
            // Unless all that brought us here is a provider's report about another's pod.
            if !view.foreign {
                self.account(None);
            }
            self.forget = true;
            return Ok(Some(Next::Rest));
        };
        let bound = view.pod.as_ref().map(|pod| self.parse(pod)).transpose()?;
        let pod = bound.as_ref().map(|bound| &bound.typed);
        let live = bound
            .as_ref()
            .filter(|bound| !self.memory.gone && !status::is_terminal(bound.typed.status.as_ref()));
        self.account(live.map(|live| &live.typed));

        let session = if let Connection::Up { session, .. } = &view.connection {
            Some(session)
        } else {
            None
        };
        let sendable = live
            .filter(|live| !plan::ignores_inputs(&live.typed, &self.memory))
            .filter(|live| match &view.observed {
                Some(observed) => !observed.stopped,
                None => !farnode_kube::pods::is_unwelcome_daemon(&live.typed.metadata),
            });
        let inputs = sendable
            .zip(session)
            .map(|(bound, session)| self.inputs(bound, node, session));
        let inputs = inputs.as_deref();
        if let Some(pod) = pod {
            self.pass_on_events(
                pod,
                view.observed.as_deref(),
                inputs.and_then(|inputs| inputs.as_ref().ok()),
            );
        }
        let link = match &view.connection {
            Connection::Down { since, error } => Err(Outage {
                since: *since,
                error,
            }),
            Connection::Up {
                session,
                snapshot_begun,
            } => Ok(Link {
                session: session.id,
                snapshot_begun: *snapshot_begun,
                durable: session.info.can(Capability::Durable),
                wanted: inputs.map(|inputs| {
                    inputs.as_ref().map(|inputs| Wanted {
                        digest: &inputs.digest,
                        gap: inputs.gaps.first(),
                    })
                }),
            }),
        };
        let (observed, now, time) = (view.observed.as_deref(), Instant::now(), Timestamp::now());
        let step = plan::next_step(&Facts {
            pod,
            observed,
            link,
            node,
            memory: &self.memory,
            now,
            time,
            disruption_timeout: self.shared.disruption_timeout,
        });

        match (step, session, pod.zip(view.pod.as_deref())) {
            (Step::Wait(wait), ..) => return Ok(Some(Next::After(wait))),
            (Step::Forget, ..) => {
                // While the cache still lists it, only the memory says that it is gone.
                self.forget = view.pod.is_none();
                return Ok(Some(Next::Rest));
            }
            (Step::Resnapshot, ..) => {
                self.shared
                    .world
                    .snapshot_wanted(&self.lane.provider)
                    .notify_one();
                return Ok(Some(Next::Rest));
            }
            (Step::Confirm, ..) => self.confirm(view.pod.as_deref()).await?,
            (Step::Admit, _, Some((pod, known))) => self.admit(pod, known, node).await?,
            (Step::Apply(revision), Some(session), Some((pod, _))) => {
                if let Some(Ok(inputs)) = inputs {
                    self.apply(session, pod, inputs, revision).await;
                }
            }
            (Step::Stop(grace), Some(session), _) => self.stop(session, pod, grace).await,
            (Step::Bury, Some(session), _) => self.bury(session, pod).await,
            (Step::Remove, Some(session), _) => self.remove(session).await,
            (Step::Write(status), _, Some((pod, known))) => {
                drop(self.write(pod, known, *status).await?)
            }
            (Step::Mark(status), _, Some((pod, known))) => {
                // Set first: the write may land even if its answer does not.
                self.memory.marked = true;
                self.memory.marked = self.write(pod, known, *status).await?;
            }
            (Step::Delete, _, Some((_, known))) => self.delete(known, Some(0)).await?,
            (Step::Evict, _, Some((_, known))) => self.delete(known, None).await?,
            _ => return Ok(Some(Next::Rest)),
        }
        Ok(None)
    }

    /// Counts a live pod against its node, or lets go of all that one held once it is not.
    fn account(&mut self, live: Option<&Pod>) {
        match (live, &self.memory.identity) {
            (Some(pod), _) if self.memory.taken || status::is_scheduled(pod) => {
                self.shared.admission.hold(self.uid, pod)
            }
            (Some(_), _) | (None, None) => {}
            (None, Some(identity)) => {
                self.shared.admission.release(&identity.node, self.uid);
                self.lane.mirror.release(self.uid);
                self.shared
                    .sources
                    .release(&(self.lane.provider.clone(), self.uid.clone()));
                self.memory.tokens.clear();
            }
        }
    }

    /// Leaves Events for what the provider has newly said, and for what is wrong that the status does not show.
    fn pass_on_events(&mut self, pod: &Pod, observed: Option<&PodStatus>, inputs: Option<&Inputs>) {
        let recorder = &self.lane.events;
        if let Some(observed) = observed {
            let newest = observed.events.last().map_or(0, |event| event.sequence);
            // What a pod that we found running has on record was passed on before our restart.
            let adopted = self.memory.sent.is_none() && status::was_taken(pod);
            let seen = self
                .memory
                .last_event
                .unwrap_or(if adopted { newest } else { 0 });
            self.memory.last_event = Some(newest);
            for event in observed
                .events
                .iter()
                .rev()
                .take(16)
                .rev()
                .filter(|event| event.sequence > seen)
            {
                let record = if event.warning {
                    Recorder::warning
                } else {
                    Recorder::routine
                };
                record(recorder, events::about(pod), &event.reason, &event.message);
            }
        }
        if let Some(inputs) = inputs {
            let notices: Vec<_> = inputs
                .warnings
                .iter()
                .chain(inputs.gaps.iter().filter(|_| observed.is_some()))
                .cloned()
                .collect();
            for notice in notices
                .iter()
                .filter(|notice| !self.memory.warned.contains(notice))
            {
                recorder.warning(
                    events::about(pod),
                    event_reason(&notice.reason),
                    &notice.message,
                );
            }
            self.memory.warned = notices;
        }
    }
}
