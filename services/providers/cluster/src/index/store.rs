//! Our remote objects of one kind, as known from their watch and from the answers to our writes.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use farnode_kube::{
    ApiError,
    reflector::{self, Reflector, Via},
    watch::{self, Event, OutageLog, WatchTarget},
};
use farnode_rules::{meta::is_older, raw::RawObject};
use kube::Client;
use parking_lot::Mutex;
use tokio::sync::watch::Sender;

use crate::{
    remote::{health::RemoteApiHealth, kind::RemoteKind},
    translate::origin::RemoteName,
};

/// Hears of each change to a store. It is called under the store's lock, so that it hears of them
/// in order, and so it must not read the store's objects.
pub trait RemoteStoreListener: Sync {
    fn on_applied(&self, kind: RemoteKind, object: &RawObject);

    /// The object was deleted, or it has lost our labels.
    fn on_removed(&self, kind: RemoteKind, last: &RawObject);
}

pub struct RemoteKindStore {
    kind: RemoteKind,
    objects: Mutex<HashMap<RemoteName, Arc<RawObject>>>,
    /// Whether the first list has ended.
    listed: Sender<bool>,
}

impl RemoteKindStore {
    pub fn new(kind: RemoteKind) -> Self {
        Self {
            kind,
            objects: Mutex::default(),
            listed: Sender::new(false),
        }
    }

    pub fn get(&self, name: &RemoteName) -> Option<Arc<RawObject>> {
        self.objects.lock().get(name).cloned()
    }

    pub fn in_namespace(&self, namespace: &str) -> Vec<Arc<RawObject>> {
        self.objects
            .lock()
            .values()
            .filter(|object| object.namespace == namespace)
            .cloned()
            .collect()
    }

    pub fn is_listed(&self) -> bool {
        *self.listed.borrow()
    }

    pub async fn wait_until_listed(&self) {
        let _ = self.listed.subscribe().wait_for(|listed| *listed).await;
    }

    /// Takes in an object, unless this state or a newer one is known.
    pub fn put(&self, object: RawObject, listener: &dyn RemoteStoreListener) {
        let name = RemoteName::of(&object);
        let mut objects = self.objects.lock();
        if let Some(known) = objects.get(&name) {
            if **known == object || is_older(&object.resource_version, &known.resource_version) {
                return;
            }
            if known.uid != object.uid {
                listener.on_removed(self.kind, known);
            }
        }
        listener.on_applied(self.kind, &object);
        objects.insert(name, object.into());
    }

    /// Removes this very object, and never a later one of its name.
    pub fn remove(&self, last: &RawObject, listener: &dyn RemoteStoreListener) {
        let name = RemoteName::of(last);
        let mut objects = self.objects.lock();
        if objects
            .get(&name)
            .is_some_and(|known| known.uid == last.uid)
        {
            objects.remove(&name);
            listener.on_removed(self.kind, last);
        }
    }

    /// Lists the objects that the label selector matches, then watches them, until dropped.
    ///
    /// It returns only if the kind is optional and the remote does not let us read it. The kind
    /// then counts as listed, so that nothing waits for it.
    pub async fn follow(
        &self,
        client: &Client,
        health: &RemoteApiHealth,
        selector: String,
        listener: &dyn RemoteStoreListener,
    ) {
        let target = WatchTarget {
            path: self.kind.collection_path(None),
            labels: Some(selector),
            fields: None,
        };
        let mut watched = WatchedStore {
            store: self,
            listener,
            health,
        };
        let mut outage = OutageLog::default();
        let mut reflector = Reflector::default();
        let is_denied = AtomicBool::new(false);
        let is_wanted = || !is_denied.load(Ordering::Relaxed);
        watch::follow_json_while(client, &target, is_wanted, |event| {
            if let Event::Failed(error) = &event
                && self.kind.is_optional()
                && (error.is(403) || error.is(404))
            {
                tracing::debug!(kind = %self.kind, %error, "doing without this kind");
                is_denied.store(true, Ordering::Relaxed);
                self.listed.send_replace(true);
                return;
            }
            outage.note(&target, &event);
            if let Ok(event) = event.try_map(|json| self.kind.parse(json)) {
                reflector.handle(&mut watched, event);
            }
        })
        .await;
    }
}

/// A store as the reflector sees it.
struct WatchedStore<'a> {
    store: &'a RemoteKindStore,
    listener: &'a dyn RemoteStoreListener,
    health: &'a RemoteApiHealth,
}

impl reflector::WatchStore for WatchedStore<'_> {
    type Object = RawObject;
    /// The UID.
    type Key = String;

    fn key(object: &RawObject) -> String {
        object.uid.clone()
    }

    fn begin_list(&mut self) -> HashSet<String> {
        let objects = self.store.objects.lock();
        objects.values().map(|object| Self::key(object)).collect()
    }

    fn apply(&mut self, object: RawObject, _: Via) {
        self.store.put(object, self.listener);
    }

    fn delete(&mut self, last: RawObject) {
        self.store.remove(&last, self.listener);
    }

    fn end_list(&mut self, unlisted: HashSet<String>) {
        let mut objects = self.store.objects.lock();
        for (_, last) in objects.extract_if(|_, object| unlisted.contains(&object.uid)) {
            self.listener.on_removed(self.store.kind, &last);
        }
        self.store.listed.send_replace(true);
    }

    fn watch_failed(&mut self, error: ApiError) {
        self.health.note_error(error.message);
    }
}
