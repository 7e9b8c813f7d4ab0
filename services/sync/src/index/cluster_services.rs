//! The cluster's Services with their EndpointSlices, and which of them each provider has yet to be
//! sent. They are followed from the first time that a provider is to have them.

use std::collections::{BTreeSet, HashMap};

use farnode_clients::{
    cache,
    reflector::{CacheWatchStore, Changes, ObjectName, name_of, reflect},
};
use farnode_core::names::ProviderName;
use farnode_proto::object::Kind;
use farnode_server::Address;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Notify, watch};

use crate::core::cluster_services::{AssembledService, ClusterServiceTable, MAX_SERVICE_BYTES};

#[derive(Default)]
pub struct ClusterServiceIndex {
    state: Mutex<ClusterServiceState>,
    needed: Notify,
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct ClusterServiceState {
    table: ClusterServiceTable,
    loaded_kinds: BTreeSet<Kind>,
    /// It has only the providers that are connected, and granted the Services.
    backlogs: HashMap<ProviderName, ServiceBacklog>,
}

/// What a provider has yet to be sent.
struct ServiceBacklog {
    unsent: BTreeSet<ObjectName>,
    lacks_inventory: bool,
}

/// As much of a backlog as goes into one call.
#[derive(Default)]
pub struct ServicePage {
    pub services: Vec<AssembledService>,
    pub removed: Vec<ObjectName>,
    /// The names of all Services, on the page that first empties the backlog.
    pub inventory: Option<Vec<ObjectName>>,
}

/// One provider's view of the index, which begins with every Service. A provider has one at a time.
pub struct ServiceSubscription<'a> {
    index: &'a ClusterServiceIndex,
    provider: &'a ProviderName,
    changed: watch::Receiver<()>,
}

impl ClusterServiceIndex {
    pub fn subscribe<'a>(&'a self, provider: &'a ProviderName) -> ServiceSubscription<'a> {
        self.needed.notify_one();
        let mut state = self.state.lock();
        let backlog = ServiceBacklog {
            unsent: state.table.service_names().into_iter().collect(),
            lacks_inventory: true,
        };
        state.backlogs.insert(provider.clone(), backlog);
        ServiceSubscription {
            index: self,
            provider,
            changed: self.changed.subscribe(),
        }
    }

    /// Never returns.
    pub async fn follow(&self, cache: &Address) {
        self.needed.notified().await;
        let follow = |kind: Kind| {
            let store = ClusterServiceUpdater { index: self, kind };
            reflect(cache, cache::select(&kind.to_string(), ""), store)
        };
        tokio::join!(follow(Kind::Service), follow(Kind::EndpointSlice));
    }
}

impl ServiceSubscription<'_> {
    /// Waits until there is something to send, and takes it off the backlog.
    pub async fn next_page(&mut self) -> ServicePage {
        loop {
            let page = self.index.state.lock().take_page(self.provider);
            if let Some(page) = page {
                return page;
            }
            let _ = self.changed.changed().await;
        }
    }
}

impl Drop for ServiceSubscription<'_> {
    fn drop(&mut self) {
        self.index.state.lock().backlogs.remove(self.provider);
    }
}

impl ClusterServiceState {
    fn take_page(&mut self, provider: &ProviderName) -> Option<ServicePage> {
        // Services without their slices would take working endpoints away from the provider.
        let is_loaded = self.loaded_kinds.len() == 2;
        let backlog = self.backlogs.get_mut(provider)?;
        if !is_loaded || (backlog.unsent.is_empty() && !backlog.lacks_inventory) {
            return None;
        }

        let mut page = ServicePage::default();
        let mut bytes = 0;
        while bytes < MAX_SERVICE_BYTES
            && let Some(name) = backlog.unsent.pop_first()
        {
            match self.table.assemble(&name) {
                Some(assembled) => {
                    bytes += assembled.service.encoded_len();
                    page.services.push(assembled);
                }
                None => page.removed.push(name),
            }
        }
        if backlog.unsent.is_empty() && backlog.lacks_inventory {
            backlog.lacks_inventory = false;
            page.inventory = Some(self.table.service_names());
        }
        Some(page)
    }
}

struct ClusterServiceUpdater<'a> {
    index: &'a ClusterServiceIndex,
    kind: Kind,
}

impl CacheWatchStore for ClusterServiceUpdater<'_> {
    fn names(&self) -> Vec<ObjectName> {
        let table = &self.index.state.lock().table;
        match self.kind {
            Kind::Service => table.service_names(),
            _ => table.slice_names(),
        }
    }

    fn update(&mut self, changes: Changes) {
        let applied = changes.applied.iter();
        let applied = applied.map(|object| (name_of(object), Some(object.json.as_str())));
        let removed = changes.removed().map(|name| (name.clone(), None));

        let mut state = self.index.state.lock();
        for (name, json) in applied.chain(removed) {
            let changed = match self.kind {
                Kind::Service => state.table.set_service(name, json),
                _ => state.table.set_slice(name, json),
            };
            for backlog in state.backlogs.values_mut() {
                backlog.unsent.extend(changed.iter().cloned());
            }
        }
        state.loaded_kinds.insert(self.kind);
        self.index.changed.send_replace(());
    }
}

#[cfg(test)]
mod tests {
    use farnode_proto::cache::Object;
    use futures::FutureExt;
    use serde_json::json;

    use super::*;

    /// Each Service takes 3 MiB, so two fill a page.
    fn load(index: &ClusterServiceIndex, kind: Kind, names: &[&str]) {
        let object = |name: &&str| {
            let spec = json!({"ports": [{"port": 1, "name": "p".repeat(3 << 20)}]});
            let metadata = json!({"namespace": "ns", "name": name, "uid": "u"});
            Object {
                namespace: "ns".into(),
                name: name.to_string(),
                json: json!({"metadata": metadata, "spec": spec}).to_string(),
                ..Default::default()
            }
        };
        ClusterServiceUpdater { index, kind }.update(Changes {
            applied: names.iter().map(object).collect(),
            ..Default::default()
        });
    }

    #[test]
    fn the_inventory_follows_the_last_service_and_then_only_changes_are_sent() {
        let index = ClusterServiceIndex::default();
        let provider = "p".into();
        let mut subscription = index.subscribe(&provider);
        let mut next = || {
            let page = subscription.next_page().now_or_never()?;
            Some((page.services.len(), page.inventory.map(|all| all.len())))
        };

        load(&index, Kind::Service, &["a", "b", "c"]);
        assert_eq!(next(), None);
        load(&index, Kind::EndpointSlice, &[]);
        assert_eq!(
            [next(), next(), next()],
            [Some((2, None)), Some((1, Some(3))), None]
        );
        load(&index, Kind::Service, &["c", "d"]);
        assert_eq!([next(), next()], [Some((1, None)), None]);
    }
}
