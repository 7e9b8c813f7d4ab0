//! Which of one provider's pods each policy has selected.

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

use farnode_core::names::PodUid;
use farnode_proto::object::{Key, Kind};

use super::{budget::HealthyPodCount, verdict::PolicyCopyState};

/// A pod uses a policy from when that first selects it, until the pod ends. So no copy goes before
/// the change of labels that made it needless has reached the provider.
#[derive(Default)]
pub struct PolicyUsers {
    /// A pod is here for each kind whose policies it has been compared with.
    pods: HashMap<(PodUid, Kind), PoliciesOfPod>,
    policies: HashMap<Key, UsedPolicy>,
}

#[derive(Default)]
struct PoliciesOfPod {
    used: HashSet<Key>,
    /// The budgets that count the pod as healthy.
    counted_by: HashSet<Key>,
}

#[derive(Default)]
pub struct UsedPolicy {
    pub pods: HashSet<PodUid>,
    pub healthy: HealthyPodCount,
    /// What those pods are told of the copy.
    pub state: PolicyCopyState,
}

impl PolicyUsers {
    pub fn get(&self, key: &Key) -> Option<&UsedPolicy> {
        self.policies.get(key)
    }

    pub fn get_mut(&mut self, key: &Key) -> Option<&mut UsedPolicy> {
        self.policies.get_mut(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.policies.keys()
    }

    /// Whether it is known which policies of this kind the pod uses.
    pub fn knows(&self, pod: &PodUid, kind: Kind) -> bool {
        self.pods.contains_key(&(pod.clone(), kind))
    }

    /// Takes in all the policies of one kind that select the pod now. Returns the keys whose copies
    /// may have to change.
    pub fn set(
        &mut self,
        pod: &PodUid,
        kind: Kind,
        selecting: HashSet<Key>,
        is_healthy: bool,
        now: Instant,
    ) -> Vec<Key> {
        let own = self.pods.entry((pod.clone(), kind)).or_default();
        let mut changed = Vec::new();
        for key in &selecting {
            if own.used.insert(key.clone()) {
                let policy = self.policies.entry(key.clone()).or_default();
                if policy.pods.is_empty() {
                    changed.push(key.clone());
                }
                policy.pods.insert(pod.clone());
            }
        }

        let mut counted_by = selecting;
        if kind != Kind::PodDisruptionBudget || !is_healthy {
            counted_by.clear();
        }
        for key in counted_by.symmetric_difference(&own.counted_by) {
            let count = &mut self.policies.entry(key.clone()).or_default().healthy;
            if counted_by.contains(key) {
                count.add();
            } else {
                count.remove(now);
            }
            changed.push(key.clone());
        }
        own.counted_by = counted_by;
        changed
    }

    /// Forgets a pod that has ended. Returns the keys whose copies may have to change.
    pub fn release(&mut self, pod: &PodUid, now: Instant) -> Vec<Key> {
        let mut changed = Vec::new();
        for kind in Kind::POLICIES {
            let own = self.pods.remove(&(pod.clone(), kind)).unwrap_or_default();
            for key in own.used {
                let Some(policy) = self.policies.get_mut(&key) else {
                    continue;
                };
                policy.pods.remove(pod);
                if policy.pods.is_empty() {
                    self.policies.remove(&key);
                    changed.push(key);
                } else if own.counted_by.contains(&key) {
                    policy.healthy.remove(now);
                    changed.push(key);
                }
            }
        }
        changed
    }
}
