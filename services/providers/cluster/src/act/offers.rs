//! Offers a node at home for each group of the pool, and keeps its capacity current.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use farnode_provider_kit::{Ledger, Status};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    index::{pod_table::QUOTA_REFUSAL_MEMORY, pods::RemotePodIndex, pool::RemotePoolIndex},
    translate::{
        offer::{CapacityCredit, node_offer},
        pool::{GroupKey, PoolGroup, PoolSettings},
    },
};

/// The least time between offers, since each costs a write at home.
const OFFER_SPACING: Duration = Duration::from_secs(1);

pub struct PoolOfferer {
    settings: Arc<PoolSettings>,
    ledger: Ledger,
    pods: Arc<RemotePodIndex>,
    pool: Arc<RemotePoolIndex>,
    /// The group behind each node that we offer, by the node's name.
    offered: Mutex<HashMap<String, GroupKey>>,
    /// Whether the first offers are in the ledger.
    has_offered: watch::Sender<bool>,
}

impl PoolOfferer {
    pub fn new(
        settings: Arc<PoolSettings>,
        ledger: Ledger,
        pods: Arc<RemotePodIndex>,
        pool: Arc<RemotePoolIndex>,
    ) -> Self {
        Self {
            settings,
            ledger,
            pods,
            pool,
            offered: Mutex::default(),
            has_offered: watch::Sender::new(false),
        }
    }

    /// The group behind one of our nodes. Fails for a node that we do not offer.
    pub fn group_of(&self, node: &str) -> Result<GroupKey, Status> {
        if self.settings.split_by.is_some() {
            return self.offered.lock().get(node).cloned().ok_or_else(|| {
                Status::failed_precondition(format!("the remote cluster has no nodes for {node}"))
            });
        }
        let only_node = &self.settings.node;
        if node != only_node {
            let message = format!("this provider's only node is {only_node}");
            return Err(Status::invalid_argument(message));
        }
        Ok(None)
    }

    pub async fn wait_until_offered(&self) {
        let _ = self.has_offered.subscribe().wait_for(|done| *done).await;
    }

    /// Keeps the offers current until dropped.
    pub async fn run(&self) {
        loop {
            // The offers are also computed without a change, since quota refusals expire.
            let _ = timeout(QUOTA_REFUSAL_MEMORY / 3, self.pool.capacity_changed()).await;
            let Some(mut groups) = self.pool.groups() else {
                continue;
            };
            let credits = self.account_for_our_pods(&mut groups);
            self.publish(groups, &credits);
            self.has_offered.send_replace(true);
            sleep(OFFER_SPACING).await;
        }
    }

    /// Adds the groups that have pods of ours but no nodes, and returns our pods' credits.
    fn account_for_our_pods(
        &self,
        groups: &mut BTreeMap<GroupKey, PoolGroup>,
    ) -> Vec<CapacityCredit> {
        let mut table = self.pods.table();
        // Withdrawing a node drains it, which a label that is missing for a moment must not cause.
        for group in table.groups().filter(|group| group.is_some()) {
            groups.entry(group.clone()).or_default();
        }
        table.forget_old_refusals(Timestamp::now());
        table.credits()
    }

    fn publish(&self, groups: BTreeMap<GroupKey, PoolGroup>, credits: &[CapacityCredit]) {
        let mut offered = self.offered.lock();
        let mut obsolete = offered.clone();
        for (key, group) in groups {
            let node = node_offer(&self.settings, key.as_deref(), &group, credits);
            obsolete.remove(&node.name);
            offered.insert(node.name.clone(), key);
            self.ledger.offer(node);
        }

        // A pool that has scaled to zero keeps its node, or nothing would ever scale it up again.
        if self.settings.fixed_capacity.is_some() {
            return;
        }
        for name in obsolete.keys() {
            self.ledger.withdraw(name);
            offered.remove(name);
        }
    }
}
