//! The ConfigMaps and Secrets that live pods name. Each has a watch of its own at the API server,
//! for as long as a pod names it.
//!
//! A source is *stale* while its watch fails. Pods that their provider holds keep what was last
//! read. A new pod is told that the source cannot be read, just as if it were the first to name it.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use farnode_core::names::{PodUid, ProviderName};
use farnode_kube::{
    ApiError, Bucket, paths,
    reflector::{Observation, OneObject, Reflector},
    watch::{self, Event, WatchTarget},
};
use farnode_proto::object::Key;
use kube::Client;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::pods::PodIndex;
use crate::core::source::{SourceContent, SourceState};

/// Whether a pod may be given a stale source.
#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    Current,
    LastKnown,
}

pub struct SourceIndex {
    client: Client,
    pods: Arc<PodIndex>,
    tables: Mutex<SourceTables>,
    /// Limits the log lines about stale sources, since one outage can hit thousands.
    warnings: Bucket,
}

#[derive(Default)]
struct SourceTables {
    watched: HashMap<Key, WatchedSource>,
    named_by: HashMap<PodUid, BTreeSet<Key>>,
}

struct WatchedSource {
    state: SourceState,
    /// The pods to wake when it changes.
    users: HashSet<(ProviderName, PodUid)>,
    outage: Option<SourceOutage>,
    _watch: AbortOnDropHandle<()>,
}

/// The time from a failure of a loaded source's watch until the source is current again.
struct SourceOutage {
    error: String,
    /// Whether a new pod has asked for the source. If none has, the outage wakes no pod.
    holds_a_pod: bool,
    is_logged: bool,
}

impl SourceIndex {
    pub fn new(client: Client, pods: Arc<PodIndex>) -> Self {
        Self {
            client,
            pods,
            tables: Mutex::default(),
            warnings: Bucket::new(Duration::from_secs(10), 10),
        }
    }

    /// The source as it is known now. From here on, the pod is woken whenever that changes.
    pub fn subscribe(
        self: &Arc<Self>,
        provider: &ProviderName,
        pod: &PodUid,
        key: Key,
        freshness: Freshness,
    ) -> SourceState {
        let tables = &mut *self.tables.lock();
        let named = tables.named_by.entry(pod.clone()).or_default();
        named.insert(key.clone());

        let watched = tables.watched.entry(key).or_insert_with_key(|key| {
            let watch = tokio::spawn(self.clone().follow(key.clone()));
            WatchedSource {
                state: SourceState::Loading,
                users: HashSet::new(),
                outage: None,
                _watch: AbortOnDropHandle::new(watch),
            }
        });
        watched.users.insert((provider.clone(), pod.clone()));
        match &mut watched.outage {
            Some(outage) if freshness == Freshness::Current => {
                outage.holds_a_pod = true;
                SourceState::Stale(outage.error.clone())
            }
            _ => watched.state.clone(),
        }
    }

    /// The source, without starting a watch. One that no pod names counts as loading.
    pub fn peek(&self, key: &Key) -> SourceState {
        match self.tables.lock().watched.get(key) {
            Some(watched) => watched.state.clone(),
            None => SourceState::Loading,
        }
    }

    /// Ends all of a pod's subscriptions. Its references cannot change, so this is for its end.
    pub fn release(&self, provider: &ProviderName, pod: &PodUid) {
        let tables = &mut *self.tables.lock();
        let user = (provider.clone(), pod.clone());
        for key in tables.named_by.remove(pod).unwrap_or_default() {
            let Some(watched) = tables.watched.get_mut(&key) else {
                continue;
            };
            watched.users.remove(&user);
            if watched.users.is_empty() {
                tables.watched.remove(&key);
            }
        }
    }

    async fn follow(self: Arc<Self>, key: Key) {
        let mut is_loaded = false;
        let mut store = OneObject::new(|observation| match observation {
            Observation::Present(state) => {
                is_loaded = true;
                self.set(&key, state);
            }
            Observation::Missing => {
                is_loaded = true;
                self.set(&key, SourceState::Missing);
            }
            Observation::Failed(error) if is_loaded => self.note_failure(&key, error),
            Observation::Failed(error) => self.set(&key, SourceState::Failed(error.message)),
        });
        let parse = |json: &str| match SourceContent::parse(key.kind, json) {
            Some(content) => SourceState::Present(content.into()),
            None => SourceState::Failed("it is unreadable".to_owned()),
        };

        // `reflect` would log an outage once for each of thousands of objects.
        let path = paths::collection(key.kind, Some(&key.namespace));
        let target = WatchTarget::named(path, &key.name);
        let mut reflector = Reflector::default();
        loop {
            let list_again = Notify::new();
            let following = watch::follow_json(&self.client, &target, |event| {
                let is_listed = matches!(event, Event::Listed);
                let is_watching = matches!(event, Event::Watching);
                reflector.handle(&mut store, event.map(parse));
                // A watch that resumes has yet to deliver the changes that it missed, and does not
                // say when it has. A pod that waits would start before them, so it needs a list.
                if is_watching && self.holds_a_pod(&key) {
                    list_again.notify_one();
                } else if is_watching || is_listed {
                    self.end_outage(&key);
                }
            });
            tokio::select! {
                () = following => {}
                () = list_again.notified() => {}
            }
        }
    }

    fn set(&self, key: &Key, state: SourceState) {
        let mut tables = self.tables.lock();
        if let Some(watched) = tables.watched.get_mut(key)
            && watched.state != state
        {
            watched.state = state;
            self.wake_users(watched);
        }
    }

    fn note_failure(&self, key: &Key, error: ApiError) {
        let mut tables = self.tables.lock();
        let Some(watched) = tables.watched.get_mut(key) else {
            return;
        };
        let outage = watched.outage.get_or_insert(SourceOutage {
            error: String::new(),
            holds_a_pod: false,
            is_logged: false,
        });
        // A 410 is routine, although the source is stale until the list that follows it.
        if !outage.is_logged && !error.is(410) && self.warnings.try_take() {
            outage.is_logged = true;
            tracing::warn!(
                object = %key,
                %error,
                "cannot watch an object; running pods keep what was last read, and new pods wait"
            );
        }
        outage.error = error.message;
    }

    fn holds_a_pod(&self, key: &Key) -> bool {
        let tables = self.tables.lock();
        let watched = tables.watched.get(key);
        let outage = watched.and_then(|watched| watched.outage.as_ref());
        outage.is_some_and(|outage| outage.holds_a_pod)
    }

    fn end_outage(&self, key: &Key) {
        let mut tables = self.tables.lock();
        if let Some(watched) = tables.watched.get_mut(key)
            && let Some(outage) = watched.outage.take()
        {
            if outage.is_logged {
                tracing::info!(object = %key, "watching an object again");
            }
            if outage.holds_a_pod {
                self.wake_users(watched);
            }
        }
    }

    fn wake_users(&self, watched: &WatchedSource) {
        for (provider, uid) in &watched.users {
            self.pods.queue(provider).wake(uid.clone());
        }
    }
}
