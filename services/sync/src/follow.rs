//! Follows our Nodes, and the pods bound to them, through the cache.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use farnode_clients::cache::{self, Update};
use farnode_kube::{keys, names::NodeName};
use farnode_proto::cache::{Object, Selector};
use farnode_server::{Address, Health};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::Notify;

use crate::{
    admission::Ledger,
    reconcile::Shared,
    status,
    world::{NodeFacts, World},
};

const PRUNE_INTERVAL: Duration = Duration::from_secs(60);

pub async fn cluster(shared: Arc<Shared>, health: Health) {
    let (
        Shared {
            cache: address,
            world,
            admission,
            ..
        },
        nodes_changed,
    ) = (&*shared, Notify::new());
    tokio::join!(
        nodes(address, world, &nodes_changed, health),
        pods(address, world, admission, &nodes_changed)
    );
}

async fn nodes(address: &Address, world: &World, changed: &Notify, health: Health) {
    let mut updates = cache::follow(address, cache::select("Node", keys::PROVIDER));
    let set = |node: &Object| {
        world.set_node(
            node.name.as_str().into(),
            serde_json::from_str(&node.json)
                .ok()
                .and_then(NodeFacts::of)
                .filter(|facts| world.serves(&facts.provider)),
        )
    };
    while let Some(update) = updates.next().await {
        match update {
            Update::Snapshot(nodes) => {
                let listed: HashSet<&str> = nodes.iter().map(|node| &*node.name).collect();
                world
                    .node_names()
                    .iter()
                    .filter(|name| !listed.contains(&***name))
                    .for_each(|name| world.delete_node(name));
                nodes.iter().for_each(set);
                health.set(true);
            }
            Update::Applied(node) | Update::Left(node) => set(&node),
            Update::Deleted(node) => world.delete_node(&node.name),
            Update::Current(_) => continue,
        }
        changed.notify_one();
    }
}

/// A watch of some nodes' pods.
struct PodWatch {
    nodes: BTreeSet<NodeName>,
    updates: BoxStream<'static, Update>,
}

impl PodWatch {
    fn open(address: &Address, nodes: BTreeSet<NodeName>) -> Self {
        let updates = if nodes.is_empty() {
            stream::iter([Update::Snapshot(Vec::new())])
                .chain(stream::pending())
                .boxed()
        } else {
            let node_names = nodes.iter().map(ToString::to_string).collect();
            cache::follow(
                address,
                Selector {
                    node_names,
                    ..cache::select("Pod", "")
                },
            )
        };
        Self { nodes, updates }
    }
}

/// When the nodes change, the old watch serves until the new one has its snapshot.
async fn pods(address: &Address, world: &World, admission: &Ledger, nodes_changed: &Notify) {
    let (mut current, mut next) = (PodWatch::open(address, BTreeSet::new()), None::<PodWatch>);
    let mut prune = tokio::time::interval(PRUNE_INTERVAL);
    loop {
        tokio::select! {
            () = nodes_changed.notified(), if next.is_none() => {
                next = Some(world.node_names()).filter(|nodes| *nodes != current.nodes).map(|nodes| PodWatch::open(address, nodes));
            }
            Some(update) = async { next.as_mut()?.updates.next().await } => {
                if let Update::Snapshot(pods) = update
                    && let Some(ready) = next.take()
                {
                    // Counted before any worker can judge a new pod against them.
                    let fresh = pods.iter().filter(|pod| !current.nodes.contains(pod.node_name.as_str()));
                    for (uid, pod) in fresh.filter_map(|pod| Some((&pod.uid, serde_json::from_str::<Pod>(&pod.json).ok()?))) {
                        if status::is_scheduled(&pod) && !status::is_terminal(pod.status.as_ref()) {
                            admission.hold(&uid.as_str().into(), &pod);
                        }
                    }
                    current = ready;
                    world.replace_pods(current.nodes.clone(), pods);
                }
            }
            Some(update) = current.updates.next() => match update {
                Update::Snapshot(pods) => world.replace_pods(current.nodes.clone(), pods),
                Update::Applied(pod) => world.put_pod(pod),
                Update::Deleted(pod) => world.delete_pod(&pod.uid),
                Update::Left(_) | Update::Current(_) => {}
            },
            _ = prune.tick() => {
                world.prune_nodes();
                nodes_changed.notify_one();
            }
        }
    }
}
