//! Patches each DaemonSet as the rules want it, whenever it or a Node changes.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use farnode_clients::{
    cache,
    reflector::{CacheWatchStore, Changes, ObjectName, name_of, reflect},
};
use farnode_core::keys;
use farnode_kube::{
    ApiError, answers,
    events::{self, Recorder},
    patch,
    queue::{Next, Queue},
};
use farnode_rules::{decode::decode, placement::MAX_PLACEMENT_RULES};
use farnode_server::Address;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Node};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, PatchParams},
};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{
    pin::DaemonSetPin,
    rules::{DaemonSetChange, DaemonSetRules, has_too_many_rules, lands_on, restore},
};
use crate::nodes::ClusterNodes;

const WORKERS: usize = 8;

/// Changes to Nodes within this time share one look at the DaemonSets.
const NODE_DEBOUNCE: Duration = Duration::from_millis(500);

pub struct DaemonSetPlacer {
    client: Client,
    nodes: Arc<ClusterNodes>,
    events: Recorder,
    rules: DaemonSetRules,
    sets: Mutex<HashMap<ObjectName, Arc<DaemonSet>>>,
    work: Queue<ObjectName>,
    /// The pinned DaemonSets that have been warned of having no node to run on.
    warned: Mutex<BTreeSet<ObjectName>>,
    /// The DaemonSets that `farnode uninstall` has asked us to restore. The rules no longer apply
    /// to them, until this process ends.
    uninstalled: Mutex<BTreeSet<ObjectName>>,
}

impl CacheWatchStore for &DaemonSetPlacer {
    fn names(&self) -> Vec<ObjectName> {
        self.sets.lock().keys().cloned().collect()
    }

    fn update(&mut self, changes: Changes) {
        for key in changes.removed() {
            self.sets.lock().remove(key);
            self.warned.lock().remove(key);
        }
        for object in &changes.applied {
            if let Ok(set) = decode::<DaemonSet>(&object.json) {
                self.sets.lock().insert(name_of(object), set.into());
                self.work.add(name_of(object));
            }
        }
    }
}

impl DaemonSetPlacer {
    pub fn new(
        client: Client,
        nodes: Arc<ClusterNodes>,
        events: Recorder,
        rules: DaemonSetRules,
    ) -> Self {
        Self {
            client,
            nodes,
            events,
            rules,
            sets: Mutex::default(),
            work: Queue::default(),
            warned: Mutex::default(),
            uninstalled: Mutex::default(),
        }
    }

    /// Runs until dropped, or returns at once if both rules are off.
    pub async fn run(self: &Arc<Self>, cache_address: &Address) {
        if !self.rules.pin && !self.rules.exclude {
            return;
        }
        // With only some of the Nodes, a label could seem to be out of use.
        let mut node_changes = self.nodes.changes();
        let _ = node_changes.wait_for(|is_current| *is_current).await;

        let follow_nodes = async {
            while node_changes.changed().await.is_ok() {
                self.queue_all();
                sleep(NODE_DEBOUNCE).await;
            }
        };
        let follow_sets = reflect(cache_address, cache::select("DaemonSet", ""), &**self);
        let workers = self
            .work
            .run("daemonsets", WORKERS, |key| self.clone().reconcile(key));
        tokio::join!(follow_nodes, follow_sets, workers);
    }

    fn queue_all(&self) {
        for key in self.sets.lock().keys() {
            self.work.add(key.clone());
        }
    }

    async fn reconcile(self: Arc<Self>, key: ObjectName) -> Next {
        let set = self.sets.lock().get(&key).cloned();
        let Some(set) = set.filter(|set| set.metadata.deletion_timestamp.is_none()) else {
            return Next::Rest;
        };
        match self.place(&key, &set).await {
            Ok(next) => next,
            // Our DaemonSet is out of date, and the cache will bring the change.
            Err(error) if error.is(409) || error.is(404) => Next::Retry,
            Err(error) => {
                let (namespace, daemonset) = &key;
                tracing::warn!(
                    namespace,
                    daemonset,
                    %error,
                    "cannot change the DaemonSet; retrying"
                );
                self.events
                    .warning(events::about(&*set), "PlacementFailed", &error.message);
                Next::Retry
            }
        }
    }

    async fn place(&self, key: &ObjectName, set: &DaemonSet) -> Result<Next, ApiError> {
        let nodes = self.nodes.all();
        let mut wanted = set.clone();
        if set.annotations().contains_key(keys::UNINSTALL) {
            self.uninstalled.lock().insert(key.clone());
            restore(&mut wanted);
        }
        let changes = if self.uninstalled.lock().contains(key) {
            Vec::new()
        } else {
            self.rules.apply(&mut wanted, &nodes)
        };

        // Undoing a pin rolls the DaemonSet, so the API server must confirm that the label is gone.
        for change in &changes {
            if let DaemonSetChange::Unpinned(label) = change
                && self.any_live_node_has(label).await?
            {
                return Ok(Next::Retry);
            }
        }

        if wanted != *set
            && let Some(patch) = patch::between(&set.metadata, set, &wanted)
        {
            let (namespace, name) = key;
            let api = Api::<DaemonSet>::namespaced(self.client.clone(), namespace);
            answers::patch(&api, name, &PatchParams::default(), &patch).await?;
            for change in &changes {
                self.announce(set, change);
            }
        }
        self.warn_of_problem(key, &wanted, &nodes);
        Ok(Next::Rest)
    }

    async fn any_live_node_has(&self, label: &str) -> Result<bool, ApiError> {
        let params = ListParams::default().labels(label);
        let nodes = Api::<Node>::all(self.client.clone());
        Ok(!answers::list_metadata(&nodes, &params).await?.is_empty())
    }

    /// Warns once each time that a DaemonSet comes to have a problem.
    fn warn_of_problem(&self, key: &ObjectName, set: &DaemonSet, nodes: &[Arc<Node>]) {
        let Some((reason, message)) = self.problem(set, nodes) else {
            self.warned.lock().remove(key);
            return;
        };
        let is_first_warning = self.warned.lock().insert(key.clone());
        if is_first_warning {
            let (namespace, daemonset) = key;
            tracing::warn!(namespace, daemonset, "{message}");
            self.events.warning(events::about(set), reason, &message);
        }
    }

    /// An Event's reason and message.
    fn problem(&self, set: &DaemonSet, nodes: &[Arc<Node>]) -> Option<(&'static str, String)> {
        let pin = DaemonSetPin::read(set);
        if pin.is_none() && !self.rules.exclude {
            return None;
        }
        if has_too_many_rules(set) {
            let message = format!(
                "it has more than {MAX_PLACEMENT_RULES} selectors, tolerations, affinity rules and \
                 values, so farnode does not work out which nodes it lands on"
            );
            return Some(("PlacementTooLarge", message));
        }
        let label = pin?.node_label;
        if nodes.iter().any(|node| lands_on(set, node)) {
            return None;
        }
        let message = format!(
            "pinned to nodes labelled {label}=true, but there is no such node that it can run on"
        );
        Some(("NoEligibleNode", message))
    }

    fn announce(&self, set: &DaemonSet, change: &DaemonSetChange) {
        let (reason, message) = match change {
            DaemonSetChange::Pinned(label) => {
                ("Pinned", format!("added the node selector {label}=true"))
            }
            DaemonSetChange::Unpinned(label) => (
                "Unpinned",
                format!("took back the node selector {label}=true, since no node has that label"),
            ),
            DaemonSetChange::Excluded => (
                "ExcludedFromVirtualNodes",
                format!("added the node affinity {} DoesNotExist", keys::PROVIDER),
            ),
            DaemonSetChange::Readmitted => (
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
