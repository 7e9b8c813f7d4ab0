//! Follows our Nodes, and the pods bound to them, through the cache.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use farnode_clients::{
    cache::{self, Update},
    reflector::{CacheWatchStore, Changes, ObjectName, reflect},
};
use farnode_core::{keys, names::NodeName};
use farnode_proto::cache::{Object, Selector};
use farnode_rules::decode::decode;
use farnode_server::{Address, Health};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::Notify;

use super::{allocations::AllocationIndex, pods::PodIndex};
use crate::core::{node::NodeFacts, status};

/// Keeps the index's Nodes and pods current, for ever.
pub struct ClusterFollower {
    pub cache: Address,
    pub pods: Arc<PodIndex>,
    pub allocations: Arc<AllocationIndex>,
    /// It is set once the Nodes have been loaded.
    pub health: Health,
    /// The time between the passes that forget deleted Nodes.
    pub prune_interval: Duration,
}

impl ClusterFollower {
    pub async fn run(self) {
        let nodes_changed = Notify::new();
        let nodes = OurNodes {
            index: &self.pods,
            changed: &nodes_changed,
            health: &self.health,
        };
        tokio::join!(
            reflect(&self.cache, cache::select("Node", keys::PROVIDER), nodes),
            self.follow_pods(&nodes_changed),
        );
    }

    /// When the set of nodes changes, the old watch serves until the new one has its snapshot.
    ///
    /// The reflector does not fit here. A snapshot must replace the pods in the same instant as the
    /// set of nodes that it covers, and a pod that it lacks does not count as deleted.
    async fn follow_pods(&self, nodes_changed: &Notify) {
        let mut current = NodePodWatch::open(&self.cache, BTreeSet::new());
        let mut next: Option<NodePodWatch> = None;
        let mut prune = tokio::time::interval(self.prune_interval);
        loop {
            tokio::select! {
                () = nodes_changed.notified(), if next.is_none() => {
                    let nodes = self.pods.node_names();
                    if nodes != current.nodes {
                        next = Some(NodePodWatch::open(&self.cache, nodes));
                    }
                }
                Some(update) = async { next.as_mut()?.updates.next().await } => {
                    if let Update::Snapshot(pods) = update
                        && let Some(loaded) = next.take()
                    {
                        self.count_pods_of_new_nodes(&pods, &current.nodes);
                        current = loaded;
                        self.pods.replace_pods(current.nodes.clone(), pods);
                    }
                }
                Some(update) = current.updates.next() => match update {
                    Update::Snapshot(pods) => self.pods.replace_pods(current.nodes.clone(), pods),
                    Update::Applied(pod) => self.pods.put_pod(pod),
                    Update::Deleted(pod) => self.pods.delete_pod(&pod.uid),
                    Update::Left(_) | Update::Current(_) => {}
                },
                _ = prune.tick() => {
                    self.pods.prune_nodes();
                    nodes_changed.notify_one();
                }
            }
        }
    }

    /// These pods must be counted before any worker can judge a new pod against them.
    fn count_pods_of_new_nodes(&self, pods: &[Object], old_nodes: &BTreeSet<NodeName>) {
        for object in pods {
            if !old_nodes.contains(object.node_name.as_str())
                && let Ok(pod) = decode::<Pod>(&object.json)
                && status::is_scheduled(&pod)
                && !status::has_terminal_phase(&pod)
            {
                self.allocations.count(&object.uid.as_str().into(), &pod);
            }
        }
    }
}

/// The index, as the store of the watch of Nodes.
struct OurNodes<'a> {
    index: &'a PodIndex,
    changed: &'a Notify,
    health: &'a Health,
}

impl CacheWatchStore for OurNodes<'_> {
    fn names(&self) -> Vec<ObjectName> {
        let names = self.index.node_names().into_iter();
        names
            .map(|name| (String::new(), name.to_string()))
            .collect()
    }

    fn update(&mut self, changes: Changes) {
        for (_, name) in &changes.deleted {
            self.index.delete_node(name);
        }
        // A Node that has lost the provider label is somebody else's now, and so are its pods.
        for (_, name) in &changes.left {
            self.index.set_node(name.as_str().into(), None);
        }
        for node in &changes.applied {
            let facts = decode(&node.json)
                .ok()
                .and_then(NodeFacts::of)
                .filter(|facts| self.index.serves(&facts.provider));
            self.index.set_node(node.name.as_str().into(), facts);
        }
        if changes.is_snapshot {
            self.health.set(true);
        }
        self.changed.notify_one();
    }
}

/// A watch of the pods of some nodes.
struct NodePodWatch {
    nodes: BTreeSet<NodeName>,
    updates: BoxStream<'static, Update>,
}

impl NodePodWatch {
    fn open(cache: &Address, nodes: BTreeSet<NodeName>) -> Self {
        // The cache serves pods only for named nodes, so with none there is nothing to ask it.
        let updates = if nodes.is_empty() {
            let nothing = stream::iter([Update::Snapshot(Vec::new())]);
            nothing.chain(stream::pending()).boxed()
        } else {
            let selector = Selector {
                node_names: nodes.iter().map(ToString::to_string).collect(),
                ..cache::select("Pod", "")
            };
            cache::follow(cache, selector)
        };
        Self { nodes, updates }
    }
}
