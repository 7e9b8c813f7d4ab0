//! The cluster's NetworkPolicies and disruption budgets.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use farnode_clients::reflector::ObjectName;
use farnode_proto::object::{Key, Kind};
use parking_lot::Mutex;

use crate::core::policy::{PodPolicy, verdict::PolicyCurrency};

#[derive(Default)]
pub struct PolicyIndex(Mutex<HashMap<Kind, PoliciesOfKind>>);

#[derive(Default)]
struct PoliciesOfKind {
    currency: PolicyCurrency,
    /// By namespace, and by the name in their key. `None` until the first snapshot.
    loaded: Option<HashMap<String, BTreeMap<String, Arc<PodPolicy>>>>,
}

impl PolicyIndex {
    pub fn currency(&self, kind: Kind) -> PolicyCurrency {
        self.0.lock().entry(kind).or_default().currency
    }

    /// Returns whether that is a change.
    pub fn set_currency(&self, kind: Kind, currency: PolicyCurrency) -> bool {
        let mut kinds = self.0.lock();
        let policies = kinds.entry(kind).or_default();
        std::mem::replace(&mut policies.currency, currency) != currency
    }

    /// The policies that select a pod, as last known. `None` until the kind is loaded.
    pub fn selecting(
        &self,
        kind: Kind,
        namespace: &str,
        labels: &BTreeMap<String, String>,
    ) -> Option<Vec<Arc<PodPolicy>>> {
        let kinds = self.0.lock();
        let in_namespace = kinds.get(&kind)?.loaded.as_ref()?.get(namespace);
        let policies = in_namespace.into_iter().flat_map(BTreeMap::values);
        Some(
            policies
                .filter(|one| one.selects(labels))
                .cloned()
                .collect(),
        )
    }

    pub fn is_loaded(&self, kind: Kind) -> bool {
        self.0.lock().entry(kind).or_default().loaded.is_some()
    }

    pub fn get(&self, key: &Key) -> Option<Arc<PodPolicy>> {
        let kinds = self.0.lock();
        let in_namespace = kinds.get(&key.kind)?.loaded.as_ref()?.get(&key.namespace)?;
        in_namespace.get(&key.name).cloned()
    }

    pub fn names(&self, kind: Kind) -> Vec<ObjectName> {
        let mut kinds = self.0.lock();
        let namespaces = kinds.entry(kind).or_default().loaded.iter().flatten();
        namespaces
            .flat_map(|(_, policies)| policies.values())
            .map(|policy| (policy.key.namespace.clone(), policy.name.clone()))
            .collect()
    }

    /// Takes in changes that belong together, of which `None` is a deletion. Returns what each
    /// replaces.
    pub fn update(
        &self,
        kind: Kind,
        changes: &[(Key, Option<Arc<PodPolicy>>)],
    ) -> Vec<Option<Arc<PodPolicy>>> {
        let mut kinds = self.0.lock();
        let namespaces = kinds
            .entry(kind)
            .or_default()
            .loaded
            .get_or_insert_default();
        let mut replaced = Vec::new();
        for (key, policy) in changes {
            let in_namespace = namespaces.entry(key.namespace.clone()).or_default();
            replaced.push(match policy {
                Some(policy) => in_namespace.insert(key.name.clone(), policy.clone()),
                None => in_namespace.remove(&key.name),
            });
            if in_namespace.is_empty() {
                namespaces.remove(&key.namespace);
            }
        }
        replaced
    }
}
