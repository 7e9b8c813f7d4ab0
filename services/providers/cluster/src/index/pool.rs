//! The remote's nodes, and what other people's pods take of them.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use farnode_kube::{
    ApiError,
    reflector::{self, Reflector, Via},
    watch::{self, WatchTarget},
};
use farnode_rules::resources::{self, Amounts, add};
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use crate::{
    remote::health::RemoteApiHealth,
    translate::{
        origin::CopyOrigin,
        pool::{self, GroupKey, PoolGroup, PoolSettings, RemoteNodeFacts},
    },
};

/// The field selector of the pods that take room on a node.
const BOUND_AND_UNFINISHED: &str = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";

/// A summary of each object, by its key. This is `None` until the first list has ended.
type SummaryMap<V> = Mutex<Option<HashMap<String, V>>>;

pub struct RemotePoolIndex {
    origin: Arc<CopyOrigin>,
    settings: Arc<PoolSettings>,
    /// `--unschedulable-timeout`.
    unschedulable_timeout: Duration,
    /// By name.
    nodes: SummaryMap<RemoteNodeFacts>,
    /// By UID.
    foreign_pods: SummaryMap<ForeignPod>,
    capacity_changed: Notify,
}

/// A pod in the remote that is not ours.
#[derive(PartialEq)]
struct ForeignPod {
    node: String,
    requests: Amounts,
}

impl RemotePoolIndex {
    pub fn new(
        origin: Arc<CopyOrigin>,
        settings: Arc<PoolSettings>,
        unschedulable_timeout: Duration,
    ) -> Self {
        Self {
            origin,
            settings,
            unschedulable_timeout,
            nodes: Mutex::default(),
            foreign_pods: Mutex::default(),
            capacity_changed: Notify::new(),
        }
    }

    pub fn node(&self, name: &str) -> Option<RemoteNodeFacts> {
        self.nodes.lock().as_ref()?.get(name).cloned()
    }

    /// The pool's groups, or `None` until the remote has been listed.
    pub fn groups(&self) -> Option<BTreeMap<GroupKey, PoolGroup>> {
        let foreign_pods = self.foreign_pods.lock();
        let mut taken = HashMap::<&str, Amounts>::new();
        for pod in foreign_pods.as_ref()?.values() {
            let total = taken.entry(&pod.node).or_default();
            *total = add(std::mem::take(total), &pod.requests);
        }
        let nodes = self.nodes.lock();
        Some(pool::groups(&self.settings, nodes.as_ref()?, &taken))
    }

    /// How long a remote pod gets to find a place: no time at all, if no node could ever hold it.
    /// With a fixed capacity the remote may add larger nodes, so today's say nothing.
    pub fn placement_timeout(&self, spec: &PodSpec) -> Duration {
        if self.settings.fixed_capacity.is_none()
            && let Some(nodes) = &*self.nodes.lock()
            && pool::is_too_large(spec, nodes)
        {
            return Duration::ZERO;
        }
        self.unschedulable_timeout
    }

    /// Has our nodes' offers computed again. Whoever changes a pod's credit calls this too.
    pub fn mark_capacity_changed(&self) {
        self.capacity_changed.notify_one();
    }

    /// Returns once the capacity has changed since the last return. Only one task may wait.
    pub async fn capacity_changed(&self) {
        self.capacity_changed.notified().await;
    }

    /// Watches the remote's nodes and pods until dropped.
    pub async fn follow(&self, client: &Client, health: &RemoteApiHealth) {
        tokio::join!(
            self.follow_nodes(client, health),
            self.follow_foreign_pods(client, health)
        );
    }

    async fn follow_nodes(&self, client: &Client, health: &RemoteApiHealth) {
        let target = WatchTarget {
            path: "/api/v1/nodes".to_owned(),
            ..Default::default()
        };
        let summarize = |node: Node| (node.name_any(), Some(RemoteNodeFacts::of(node)));
        let store = PoolSummaryStore::new(&self.nodes, &self.capacity_changed, health);
        store.follow(client, &target, summarize).await;
    }

    async fn follow_foreign_pods(&self, client: &Client, health: &RemoteApiHealth) {
        // A fixed capacity does not depend on them.
        if self.settings.fixed_capacity.is_some() {
            *self.foreign_pods.lock() = Some(HashMap::new());
            return;
        }
        let target = WatchTarget {
            path: "/api/v1/pods".to_owned(),
            labels: None,
            fields: Some(BOUND_AND_UNFINISHED.to_owned()),
        };
        let summarize = |pod: Pod| (pod.uid().unwrap_or_default(), self.as_foreign(&pod));
        let store = PoolSummaryStore::new(&self.foreign_pods, &self.capacity_changed, health);
        store.follow(client, &target, summarize).await;
    }

    /// Our own pods do not count, since the scheduler at home already counts them.
    fn as_foreign(&self, pod: &Pod) -> Option<ForeignPod> {
        if self.origin.owns(pod.labels()) {
            return None;
        }
        let spec = pod.spec.as_ref()?;
        Some(ForeignPod {
            node: spec.node_name.clone()?,
            requests: resources::requests(spec),
        })
    }
}

/// Keeps a [`SummaryMap`] in step with a watch.
///
/// A list replaces the whole map at once. Half a list beside the old pods would count the same room
/// as taken twice, and pods at home would be refused for that.
struct PoolSummaryStore<'a, V> {
    summaries: &'a SummaryMap<V>,
    /// The list that is under way.
    listing: HashMap<String, V>,
    changed: &'a Notify,
    health: &'a RemoteApiHealth,
}

impl<'a, V: PartialEq> PoolSummaryStore<'a, V> {
    fn new(summaries: &'a SummaryMap<V>, changed: &'a Notify, health: &'a RemoteApiHealth) -> Self {
        Self {
            summaries,
            listing: HashMap::new(),
            changed,
            health,
        }
    }

    /// `summarize` gives an object's key and, if the object counts, its summary.
    async fn follow<K: DeserializeOwned>(
        mut self,
        client: &Client,
        target: &WatchTarget,
        summarize: impl Fn(K) -> (String, Option<V>),
    ) {
        let mut reflector = Reflector::default();
        watch::follow(client, target, |event| {
            reflector.handle(&mut self, event.map(&summarize));
        })
        .await;
    }
}

impl<V: PartialEq> reflector::WatchStore for PoolSummaryStore<'_, V> {
    type Object = (String, Option<V>);
    type Key = String;

    fn key((key, _): &Self::Object) -> String {
        key.clone()
    }

    /// The list replaces everything, so the reflector need not work out what it lacks.
    fn begin_list(&mut self) -> HashSet<String> {
        self.listing.clear();
        HashSet::new()
    }

    fn apply(&mut self, (key, summary): Self::Object, via: Via) {
        let mut summaries = self.summaries.lock();
        let entries = match via {
            Via::List => &mut self.listing,
            Via::Watch => summaries.get_or_insert_default(),
        };
        if entries.get(&key) == summary.as_ref() {
            return;
        }
        match summary {
            Some(summary) => entries.insert(key, summary),
            None => entries.remove(&key),
        };
        self.changed.notify_one();
    }

    fn delete(&mut self, (key, _): Self::Object) {
        self.apply((key, None), Via::Watch);
    }

    fn end_list(&mut self, _: HashSet<String>) {
        *self.summaries.lock() = Some(std::mem::take(&mut self.listing));
        self.changed.notify_one();
    }

    fn watch_failed(&mut self, error: ApiError) {
        self.health.note_error(error.message);
    }
}
