//! Keeps each DaemonSet as the rules want it.

mod rules;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use farnode_clients::cache::{self, Update};
use farnode_kube::{
    ApiError,
    events::{self, Recorder},
    keys, patch,
    queue::{Next, Queue},
};
use farnode_proto::cache::Object;
use farnode_server::Address;
use futures::StreamExt;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Node};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, PatchParams},
};
use parking_lot::Mutex;
pub use rules::{Rules, restore};

use self::rules::Change;
use crate::nodes::Nodes;

const WORKERS: usize = 8;

/// Changes to Nodes within this time share one look at the DaemonSets.
const NODE_DEBOUNCE: Duration = Duration::from_millis(500);

/// Namespace and name.
type Key = (String, String);

pub struct Placer {
    client: Client,
    nodes: Arc<Nodes>,
    events: Recorder,
    rules: Rules,
    sets: Mutex<HashMap<Key, Arc<DaemonSet>>>,
    queue: Queue<Key>,
    /// Pinned DaemonSets that have been warned of having no node.
    stranded: Mutex<BTreeSet<Key>>,
    /// Those that `farnode uninstall` has had restored. They are left alone until this process ends.
    released: Mutex<BTreeSet<Key>>,
}

impl Placer {
    pub fn new(client: Client, nodes: Arc<Nodes>, events: Recorder, rules: Rules) -> Self {
        let (sets, queue, stranded, released) = Default::default();
        Self {
            client,
            nodes,
            events,
            rules,
            sets,
            queue,
            stranded,
            released,
        }
    }

    pub async fn run(self: &Arc<Self>, address: &Address) {
        if !self.rules.pin && !self.rules.exclude {
            return;
        }
        let mut changes = self.nodes.changes();
        let _ = changes.wait_for(|current| *current).await;
        let follow_nodes = async {
            while changes.changed().await.is_ok() {
                self.sets
                    .lock()
                    .keys()
                    .for_each(|key| self.queue.add(key.clone()));
                tokio::time::sleep(NODE_DEBOUNCE).await;
            }
        };
        let follow_sets =
            cache::follow(address, cache::select("DaemonSet", "")).for_each(async |update| {
                match update {
                    Update::Snapshot(objects) => {
                        self.sets.lock().clear();
                        objects.into_iter().for_each(|object| self.put(object));
                    }
                    Update::Applied(object) => self.put(object),
                    Update::Deleted(object) | Update::Left(object) => {
                        let key = (object.namespace, object.name);
                        self.sets.lock().remove(&key);
                        self.stranded.lock().remove(&key);
                    }
                    Update::Current(_) => {}
                }
            });
        tokio::join!(
            follow_nodes,
            follow_sets,
            self.queue
                .run("daemonsets", WORKERS, |key| self.clone().reconcile(key))
        );
    }

    fn put(&self, object: Object) {
        if let Ok(set) = serde_json::from_str::<DaemonSet>(&object.json) {
            let key = (object.namespace, object.name);
            self.sets.lock().insert(key.clone(), set.into());
            self.queue.add(key);
        }
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Next {
        let Some(set) = self
            .sets
            .lock()
            .get(&key)
            .cloned()
            .filter(|set| set.metadata.deletion_timestamp.is_none())
        else {
            return Next::Rest;
        };
        match self.place(&key, &set).await {
            Ok(next) => next,
            // The cache will bring the newer one.
            Err(error) if error.is(409) || error.is(404) => Next::Retry,
            Err(error) => {
                tracing::warn!(namespace = key.0, daemonset = key.1, %error, "cannot change the DaemonSet; retrying");
                self.events
                    .warning(events::about(&*set), "PlacementFailed", &error.message);
                Next::Retry
            }
        }
    }

    async fn place(&self, key: &Key, set: &DaemonSet) -> Result<Next, ApiError> {
        let (nodes, mut wanted) = (self.nodes.all(), set.clone());
        if set.annotations().contains_key(keys::UNINSTALL) {
            self.released.lock().insert(key.clone());
            restore(&mut wanted);
        }
        let changes = if self.released.lock().contains(key) {
            Vec::new()
        } else {
            self.rules.apply(&mut wanted, &nodes)
        };
        for change in &changes {
            // Undoing a pin rolls the DaemonSet, so the label's absence is for the API server to confirm.
            if let Change::Unpinned(label) = change {
                let labelled = ListParams::default().labels(label).limit(1);
                if !Api::<Node>::all(self.client.clone())
                    .list_metadata(&labelled)
                    .await?
                    .items
                    .is_empty()
                {
                    return Ok(Next::Retry);
                }
            }
        }
        if let Some(patch) = patch::between(&set.metadata, set, &wanted) {
            Api::<DaemonSet>::namespaced(self.client.clone(), &key.0)
                .patch(&key.1, &PatchParams::default(), &patch)
                .await?;
            changes.iter().for_each(|change| self.announce(set, change));
        }
        match rules::pin_of(&wanted)
            .filter(|_| !nodes.iter().any(|node| rules::lands_on(&wanted, node)))
        {
            None => drop(self.stranded.lock().remove(key)),
            Some(pin) if self.stranded.lock().insert(key.clone()) => {
                let message = format!(
                    "pinned to nodes labelled {}=true, but there is no such node that it can run on",
                    pin.node_label
                );
                tracing::warn!(namespace = key.0, daemonset = key.1, "{message}");
                self.events
                    .warning(events::about(set), "NoEligibleNode", &message);
            }
            Some(_) => {}
        }
        Ok(Next::Rest)
    }

    fn announce(&self, set: &DaemonSet, change: &Change) {
        let (reason, message) = match change {
            Change::Pinned(label) => ("Pinned", format!("added the node selector {label}=true")),
            Change::Unpinned(label) => (
                "Unpinned",
                format!("took back the node selector {label}=true, since no node has that label"),
            ),
            Change::Excluded => (
                "ExcludedFromVirtualNodes",
                format!("added the node affinity {} DoesNotExist", keys::PROVIDER),
            ),
            Change::Readmitted => (
                "AllowedOnVirtualNodes",
                format!(
                    "took back the node affinity, since its pods have {}",
                    keys::ALLOW_DAEMONSET
                ),
            ),
        };
        tracing::info!(
            namespace = set.namespace(),
            daemonset = set.name_any(),
            "{message}"
        );
        self.events.normal(events::about(set), reason, &message);
    }
}
