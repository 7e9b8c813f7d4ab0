//! The addresses of the cluster's Services. They are followed from the first time a pod needs them.

use std::{collections::HashSet, sync::Arc};

use farnode_clients::{
    cache,
    reflector::{CacheWatchStore, Changes, ObjectName, name_of, reflect},
};
use farnode_server::Address;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::pods::PodIndex;
use crate::core::service::{ServiceAddress, ServiceDirectory};

#[derive(Default)]
pub struct ServiceIndex {
    directory: Mutex<Option<Arc<ServiceDirectory>>>,
    needed: Notify,
}

impl ServiceIndex {
    /// `None` until they are loaded, which wakes every pod.
    pub fn read(&self) -> Option<Arc<ServiceDirectory>> {
        self.needed.notify_one();
        self.directory.lock().clone()
    }

    /// Never returns.
    pub async fn follow(&self, cache: &Address, pods: &PodIndex) {
        self.needed.notified().await;
        let store = ServiceUpdater { index: self, pods };
        reflect(cache, cache::select("Service", ""), store).await;
    }
}

struct ServiceUpdater<'a> {
    index: &'a ServiceIndex,
    pods: &'a PodIndex,
}

impl CacheWatchStore for ServiceUpdater<'_> {
    fn names(&self) -> Vec<ObjectName> {
        match &*self.index.directory.lock() {
            Some(directory) => directory.keys().cloned().collect(),
            None => Vec::new(),
        }
    }

    fn update(&mut self, changes: Changes) {
        let applied = changes
            .applied
            .iter()
            .map(|object| (name_of(object), ServiceAddress::parse(&object.json)));
        let removed = changes.removed().map(|name| (name.clone(), None));
        let entries: Vec<_> = applied.chain(removed).collect();

        let mut held = self.index.directory.lock();
        let is_first = held.is_none();
        let directory = held.get_or_insert_default();
        let mut changed_namespaces = HashSet::new();
        for (name, address) in entries {
            if directory.get(&name) == address.as_ref() {
                continue;
            }
            let (namespace, _) = &name;
            changed_namespaces.insert(namespace.clone());
            match address {
                Some(address) => Arc::make_mut(directory).insert(name, address),
                None => Arc::make_mut(directory).remove(&name),
            };
        }
        drop(held);

        // The pods' containers get the new links when they next start.
        if is_first || !changed_namespaces.is_empty() {
            self.pods.wake_pods(|pod| {
                changes.is_snapshot || changed_namespaces.contains(&pod.namespace)
            });
        }
    }
}
