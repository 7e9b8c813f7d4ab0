//! Keeps one provider's copies of objects in step with the cluster. This file knows who needs what, and what the
//! provider holds.

mod plan;
mod services;
mod work;

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
};

use farnode_clients::provider::{self, Entries, Page, Session};
use farnode_kube::{
    events::Recorder,
    names::{PodUid, ProviderName},
    queue::Queue,
};
use farnode_proto::{
    object::{Key, Kind},
    provider::{Capability, ObjectStatus, WatchObjectsResponse},
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::{reconcile::Shared, sources::Source};
use plan::{Attempt, Desire};

/// How far an object has come, for a pod that needs it.
#[derive(Debug, PartialEq)]
pub enum Copied {
    Yes,
    Soon,
    No(String),
}

/// What is sent of an object.
#[derive(PartialEq)]
pub struct Original {
    uid: String,
    digest: String,
    manifest: Value,
}

impl Original {
    pub fn new(uid: &str, manifest: Value) -> Self {
        Self {
            uid: uid.to_owned(),
            digest: farnode_kube::digest(format!("{uid}{manifest}")),
            manifest,
        }
    }
}

pub struct Mirror {
    pub provider: ProviderName,
    events: Recorder,
    shared: Arc<Shared>,
    queue: Queue<Key>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Set while `held` is from its snapshot.
    session: Option<Session>,
    held: HashMap<Key, ObjectStatus>,
    /// Each live pod's namespace, and what it names.
    pods: HashMap<PodUid, (String, HashSet<Key>)>,
    users: HashMap<Key, HashSet<PodUid>>,
    namespaces: HashMap<String, Namespace>,
    attempts: HashMap<Key, Attempt>,
}

/// One that has live pods.
#[derive(Default)]
struct Namespace {
    pods: usize,
    services: services::Directory,
    follower: Option<AbortOnDropHandle<()>>,
}

impl Mirror {
    pub fn new(shared: Arc<Shared>, provider: ProviderName, events: Recorder) -> Self {
        Self {
            provider,
            events,
            shared,
            queue: Queue::default(),
            state: Mutex::default(),
        }
    }

    /// `None` while the provider is not connected.
    pub fn can(&self, capability: Capability) -> Option<bool> {
        self.state
            .lock()
            .session
            .as_ref()
            .map(|session| session.info.can(capability))
    }

    /// How many copies the provider lists, claims aside.
    pub fn copies(&self) -> usize {
        self.state
            .lock()
            .held
            .keys()
            .filter(|key| key.kind != Kind::PersistentVolumeClaim)
            .count()
    }

    pub fn look_at(&self, key: &Key) {
        self.queue.add(key.clone());
    }

    /// Notes what a live pod needs. It is queued whenever an answer changes.
    pub fn need(self: &Arc<Self>, pod: &PodUid, namespace: &str, keys: &[Key]) -> Vec<Copied> {
        let state = &mut *self.state.lock();
        if !state.pods.contains_key(pod) {
            state
                .namespaces
                .entry(namespace.to_owned())
                .or_default()
                .pods += 1;
        }
        let wants_services = self.shared.mirror_services
            && state
                .session
                .as_ref()
                .is_some_and(|session| session.info.can(Capability::Services));
        if let Some(entry) = state
            .namespaces
            .get_mut(namespace)
            .filter(|_| wants_services)
        {
            entry
                .follower
                .get_or_insert_with(|| self.follow_services(namespace));
        }
        state
            .pods
            .entry(pod.clone())
            .or_insert_with(|| (namespace.to_owned(), HashSet::new()))
            .1
            .extend(keys.iter().cloned());
        let answer = |key: &Key| {
            state
                .users
                .entry(key.clone())
                .or_default()
                .insert(pod.clone());
            let copied = match state.session {
                Some(_) => plan::progress(
                    &self.desire(state, key),
                    state.held.get(key),
                    state.attempts.get(key),
                ),
                None => Copied::Soon,
            };
            if copied != Copied::Yes {
                self.look_at(key);
            }
            copied
        };
        keys.iter().map(answer).collect()
    }

    pub fn release(&self, pod: &PodUid) {
        let state = &mut *self.state.lock();
        let Some((namespace, keys)) = state.pods.remove(pod) else {
            return;
        };
        for key in keys {
            if state
                .users
                .get_mut(&key)
                .is_some_and(|users| users.remove(pod) && users.is_empty())
            {
                state.users.remove(&key);
                self.queue.add(key);
            }
        }
        let left = state.namespaces.get_mut(&namespace).map(|entry| {
            entry.pods -= 1;
            entry.pods
        });
        if left == Some(0) {
            state.namespaces.remove(&namespace);
            state
                .held
                .keys()
                .filter(|key| key.namespace == namespace)
                .for_each(|key| self.look_at(key));
        }
    }

    fn desire(&self, state: &State, key: &Key) -> Desire {
        let used = state.users.contains_key(key);
        match key.kind {
            Kind::ConfigMap | Kind::Secret if !used => Desire::Unused,
            Kind::ConfigMap | Kind::Secret => match self.shared.sources.peek(key) {
                Source::Present(content) => Desire::Present(content.digest.clone()),
                Source::Missing => Desire::Absent,
                Source::Loading | Source::Failed(_) => Desire::Unknown,
            },
            Kind::Service | Kind::EndpointSlice => {
                match state
                    .namespaces
                    .get(&key.namespace)
                    .filter(|_| self.shared.mirror_services)
                {
                    None => Desire::Unused,
                    Some(namespace) => namespace.services.desire(key),
                }
            }
            Kind::PersistentVolumeClaim => match self.claim(key) {
                Some(claim) => Desire::Claim {
                    digest: claim.original().digest,
                    recorded: claim.state().map(str::to_owned),
                    used: used && claim.is_bound_for(&self.provider),
                    deleted: claim.is_deleted(),
                    released: claim.is_ours_to_end() && !used,
                },
                None => Desire::Unknown,
            },
        }
    }

    fn claim(&self, key: &Key) -> Option<Arc<crate::claims::Claim>> {
        let claim = self.shared.claims.get(&key.namespace, &key.name).flatten();
        claim.filter(|claim| claim.key == *key && claim.provider() == Some(&self.provider))
    }

    fn wake_users(&self, state: &State, key: &Key) {
        state
            .users
            .get(key)
            .into_iter()
            .flatten()
            .for_each(|pod| self.shared.world.queue(&self.provider).add(pod.clone()));
    }

    /// Follows the provider's objects for as long as the session lasts.
    pub async fn follow(&self, session: &Session) -> Result<Infallible, Status> {
        if !session.info.takes_objects() {
            self.connect(session, Entries::new());
            return std::future::pending().await;
        }
        if session.info.can(Capability::Claims) && self.shared.settings.bind_claims {
            self.shared.claims.start();
        }
        loop {
            let (mut watch, objects) = provider::snapshot(session.watch_objects()).await?;
            tracing::debug!(provider = %self.provider, objects = objects.len(), "comparing the provider's objects");
            self.connect(session, objects);
            let due = tokio::time::Instant::now() + self.shared.object_resync;
            while let Ok(changes) = tokio::time::timeout_at(due, watch.changes()).await {
                self.observe(&mut self.state.lock(), changes?);
                self.queue.room(WatchObjectsResponse::LIMIT).await;
            }
        }
    }

    fn connect(&self, session: &Session, mut objects: Entries<ObjectStatus>) {
        let state = &mut *self.state.lock();
        state
            .held
            .keys()
            .for_each(|key| _ = objects.entry(key.to_string()).or_default());
        self.observe(state, objects);
        if state.session.replace(session.clone()).is_none() {
            state.attempts.clear();
            state
                .pods
                .keys()
                .for_each(|pod| self.shared.world.queue(&self.provider).add(pod.clone()));
        }
        let services = state
            .namespaces
            .values()
            .flat_map(|namespace| namespace.services.keys());
        state
            .users
            .keys()
            .chain(services)
            .chain(&self.shared.claims.of(&self.provider))
            .for_each(|key| self.look_at(key));
    }

    fn observe(&self, state: &mut State, changes: Entries<ObjectStatus>) {
        for (key, status) in changes
            .into_iter()
            .filter_map(|(key, status)| Some((key.parse::<Key>().ok()?, status)))
        {
            if state.held.get(&key) != status.as_ref() {
                self.wake_users(state, &key);
            }
            match status {
                Some(status) => state.held.insert(key.clone(), status),
                None => state.held.remove(&key),
            };
            if key.kind == Kind::Service {
                let namespace = state.namespaces.get(&key.namespace);
                namespace
                    .iter()
                    .flat_map(|namespace| namespace.services.slices_of(&key.name))
                    .for_each(|slice| self.look_at(slice));
            }
            self.queue.add(key);
        }
    }

    pub fn disconnect(&self) {
        self.state.lock().session = None;
    }
}
