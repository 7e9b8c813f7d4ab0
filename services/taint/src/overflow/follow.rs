//! Keeps the index in step with the cluster. While no namespace has opted in, only Namespaces and
//! granted pods are watched.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use farnode_clients::{
    cache,
    reflector::{CacheWatchStore, Changes, ObjectName, name_of, reflect},
};
use farnode_core::keys;
use farnode_kube::{
    events,
    reflector::{Reflector, Via, WatchStore},
    watch::{self, Event, WatchTarget},
};
use farnode_proto::cache::Selector;
use farnode_rules::decode::decode;
use farnode_server::Address;
use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::{Namespace, Pod},
    storage::v1::StorageClass,
};
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch::Sender};

use super::{
    claims::ClaimFacts,
    index::{OverflowIndex, OverflowNamespace},
    pods::{GrantedPod, ResidentPod, WaitingPod},
    policy::OverflowPolicy,
};

// The watches, by the names that they have among the stale ones.
const NAMESPACES: &str = "Namespace";
const WAITING: &str = "UnscheduledPod";
const CLAIMS: &str = "PersistentVolumeClaim";
const CLASSES: &str = "StorageClass";
const RESIDENTS: &str = "Pod";
const GRANTED: &str = "granted pods";

/// Takes in an object's JSON, or its end. Returns whether that may change a plan.
type TakeIn = fn(&mut OverflowIndex, ObjectName, Option<&str>, Via) -> bool;

pub struct OverflowWatches {
    pub index: Mutex<OverflowIndex>,
    /// Signals a change that may change a plan.
    pub changed: Notify,
    /// The watches that may be behind.
    stale: Mutex<HashSet<&'static str>>,
    /// The namespaces whose pods and claims are kept, and the nodes whose pods are.
    namespaces: Sender<Vec<String>>,
    nodes: Sender<Vec<String>>,
}

impl OverflowWatches {
    pub fn new(providers: Vec<String>, backoff: Duration) -> Self {
        Self {
            index: OverflowIndex::new(providers, backoff).into(),
            changed: Notify::new(),
            stale: HashSet::from([NAMESPACES, GRANTED]).into(),
            namespaces: Sender::default(),
            nodes: Sender::default(),
        }
    }

    pub fn are_current(&self) -> bool {
        self.stale.lock().is_empty()
    }

    /// Has the watches cover the namespaces that have opted in, and the providers' nodes. Until
    /// they do, they are not current.
    pub fn cover(&self, mut nodes: Vec<String>) {
        let namespaces: Vec<_> = self.index.lock().namespaces.keys().cloned().collect();
        if namespaces.is_empty() {
            nodes.clear();
        }
        nodes.sort();
        if *self.namespaces.borrow() != namespaces {
            self.stale.lock().extend([WAITING, CLAIMS, CLASSES]);
            self.namespaces.send_replace(namespaces);
        }
        if *self.nodes.borrow() != nodes {
            self.stale.lock().insert(RESIDENTS);
            self.nodes.send_replace(nodes);
        }
    }

    /// Runs until dropped.
    pub async fn run(&self, cache: &Address, client: &Client) {
        let mut namespaces = self.store(NAMESPACES, take_in_namespace);
        tokio::join!(
            reflect(cache, cache::select(NAMESPACES, ""), &mut namespaces),
            self.follow(cache, WAITING, take_in_waiting),
            self.follow(cache, CLAIMS, take_in_claim),
            self.follow(cache, CLASSES, take_in_class),
            self.follow(cache, RESIDENTS, take_in_resident),
            self.follow_granted(client),
        );
    }

    fn store(&self, kind: &'static str, take_in: TakeIn) -> OverflowCacheStore<'_> {
        OverflowCacheStore {
            watches: self,
            kind,
            take_in,
            names: HashSet::new(),
            has_snapshot: false,
        }
    }

    /// Follows a kind, and begins anew whenever other namespaces or nodes are to be covered.
    async fn follow(&self, cache: &Address, kind: &'static str, take_in: TakeIn) {
        let is_by_node = kind == RESIDENTS;
        let scope = if is_by_node {
            &self.nodes
        } else {
            &self.namespaces
        };
        let mut scope = scope.subscribe();
        let mut store = self.store(kind, take_in);
        loop {
            let covered = scope.borrow_and_update().clone();
            store.has_snapshot = false;
            let follow = async {
                if covered.is_empty() {
                    store.clear();
                    return std::future::pending().await;
                }
                let selector = Selector {
                    node_names: if is_by_node { covered } else { Vec::new() },
                    ..cache::select(kind, "")
                };
                reflect(cache, selector, &mut store).await;
            };
            tokio::select! {
                // The old watch must not call itself current once more.
                biased;
                _ = scope.changed() => {}
                () = follow => {}
            }
        }
    }

    async fn follow_granted(&self, client: &Client) {
        let target = WatchTarget {
            path: "/api/v1/pods".to_owned(),
            labels: Some(keys::OVERFLOWED.to_owned()),
            fields: None,
        };
        let mut reflector = Reflector::default();
        let mut store = GrantedPodStore(self);
        let on_event = |event: Event<Pod>| {
            let is_current = match event {
                Event::Listing | Event::Failed(_) => Some(false),
                Event::Watching => Some(true),
                Event::Applied(_) | Event::Deleted(_) | Event::Listed => None,
            };
            reflector.handle(&mut store, event);
            if let Some(is_current) = is_current {
                self.set_current(GRANTED, is_current);
            }
        };
        watch::follow(client, &target, on_event).await;
    }

    fn set_current(&self, watch: &'static str, is_current: bool) {
        let mut stale = self.stale.lock();
        if !is_current {
            stale.insert(watch);
        } else if stale.remove(watch) {
            self.changed.notify_one();
        }
    }
}

struct OverflowCacheStore<'a> {
    watches: &'a OverflowWatches,
    kind: &'static str,
    take_in: TakeIn,
    names: HashSet<ObjectName>,
    has_snapshot: bool,
}

impl OverflowCacheStore<'_> {
    fn clear(&mut self) {
        let mut index = self.watches.index.lock();
        for name in self.names.drain() {
            (self.take_in)(&mut index, name, None, Via::List);
        }
        self.watches.set_current(self.kind, true);
    }
}

impl CacheWatchStore for &mut OverflowCacheStore<'_> {
    fn names(&self) -> Vec<ObjectName> {
        self.names.iter().cloned().collect()
    }

    fn update(&mut self, changes: Changes) {
        let mut index = self.watches.index.lock();
        let via = if changes.is_snapshot {
            Via::List
        } else {
            Via::Watch
        };
        let mut has_changed = false;
        for name in changes.removed() {
            self.names.remove(name);
            has_changed |= (self.take_in)(&mut index, name.clone(), None, via);
        }
        for object in &changes.applied {
            self.names.insert(name_of(object));
            has_changed |= (self.take_in)(&mut index, name_of(object), Some(&object.json), via);
        }
        if has_changed {
            self.watches.changed.notify_one();
        }
        if changes.is_snapshot {
            self.has_snapshot = true;
            self.watches.set_current(self.kind, true);
        }
    }

    fn set_current(&mut self, is_current: bool) {
        self.watches
            .set_current(self.kind, is_current && self.has_snapshot);
    }
}

fn take_in_namespace(
    index: &mut OverflowIndex,
    (_, name): ObjectName,
    json: Option<&str>,
    _: Via,
) -> bool {
    let namespace = json.and_then(|json| decode::<Namespace>(json).ok());
    let old = index.namespaces.remove(&name);
    if let Some(namespace) = namespace
        && let Some(policy) = OverflowPolicy::read(&namespace)
    {
        let policy = policy.and_then(|policy| policy.among(&index.providers));
        let entry = OverflowNamespace {
            about: events::about(&namespace),
            announced_at: old
                .filter(|old| old.policy == policy)
                .and_then(|old| old.announced_at),
            policy,
        };
        index.namespaces.insert(name, entry);
    }
    true
}

fn take_in_waiting(
    index: &mut OverflowIndex,
    name: ObjectName,
    json: Option<&str>,
    via: Via,
) -> bool {
    let pod = match json {
        Some(json) if index.namespaces.contains_key(&name.0) => {
            WaitingPod::read(json, via, Timestamp::now())
        }
        _ => None,
    };
    let waits = pod.is_some();
    index.put_waiting(name, pod);
    waits
}

fn take_in_claim(index: &mut OverflowIndex, name: ObjectName, json: Option<&str>, _: Via) -> bool {
    let claim = match json {
        Some(json) if index.namespaces.contains_key(&name.0) => decode(json).ok(),
        _ => None,
    };
    replace(&mut index.claims, name, claim.as_ref().map(ClaimFacts::of))
}

fn take_in_class(
    index: &mut OverflowIndex,
    (_, name): ObjectName,
    json: Option<&str>,
    _: Via,
) -> bool {
    let class = json.and_then(|json| decode::<StorageClass>(json).ok());
    if class.is_some_and(|class| class.provisioner == keys::PROVISIONER) {
        index.own_classes.insert(name)
    } else {
        index.own_classes.remove(&name)
    }
}

fn take_in_resident(
    index: &mut OverflowIndex,
    name: ObjectName,
    json: Option<&str>,
    _: Via,
) -> bool {
    replace(&mut index.residents, name, json.and_then(ResidentPod::read))
}

/// Sets or removes an entry, and returns whether that has changed it.
fn replace<T: PartialEq>(
    entries: &mut HashMap<ObjectName, T>,
    name: ObjectName,
    new: Option<T>,
) -> bool {
    let has_changed = entries.remove(&name) != new;
    entries.extend(new.map(|new| (name, new)));
    has_changed
}

struct GrantedPodStore<'a>(&'a OverflowWatches);

impl WatchStore for GrantedPodStore<'_> {
    type Object = Pod;
    type Key = String;

    fn key(pod: &Pod) -> String {
        pod.uid().unwrap_or_default()
    }

    fn begin_list(&mut self) -> HashSet<String> {
        self.0.index.lock().granted.keys().cloned().collect()
    }

    fn apply(&mut self, pod: Pod, via: Via) {
        let uid = Self::key(&pod);
        let pod = GrantedPod::read(&pod);
        let now = Timestamp::now();
        let mut index = self.0.index.lock();
        let old = index.granted.get(&uid);
        if old == pod.as_ref() {
            return;
        }
        if let Some(pod) = &pod
            && let Some(node) = &pod.node
            && let Some(returned_at) = pod.returned_at
            && old.is_none_or(|old| old.returned_at.is_none())
        {
            let at = if via == Via::Watch {
                now
            } else {
                returned_at.min(now)
            };
            index.avoidance.note_handed_back(&pod.namespace, node, at);
        }
        index.put_granted(&uid, pod, now);
        self.0.changed.notify_one();
    }

    fn delete(&mut self, last: Pod) {
        let now = Timestamp::now();
        self.0
            .index
            .lock()
            .put_granted(&Self::key(&last), None, now);
        self.0.changed.notify_one();
    }

    fn end_list(&mut self, unlisted: HashSet<String>) {
        let now = Timestamp::now();
        let mut index = self.0.index.lock();
        for uid in unlisted {
            index.put_granted(&uid, None, now);
        }
        index.note_granted_listed(now);
    }
}
