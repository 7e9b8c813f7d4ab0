//! Follows the Services and EndpointSlices of one namespace that has pods at a provider.

use std::sync::Arc;

use farnode_clients::{
    cache,
    reflector::{CacheWatchStore, Changes, ObjectName, reflect},
};
use farnode_proto::{
    cache::Selector,
    object::{Key, Kind},
};
use tokio_util::task::AbortOnDropHandle;

use super::table::CopyTable;
use crate::core::original::Original;

/// Keeps the table's originals of the namespace current, until the handle is dropped.
pub fn spawn_follower(table: Arc<CopyTable>, namespace: String) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        tokio::join!(
            follow_kind(&table, &namespace, Kind::Service),
            follow_kind(&table, &namespace, Kind::EndpointSlice),
        );
    }))
}

async fn follow_kind(table: &CopyTable, namespace: &str, kind: Kind) {
    let selector = Selector {
        namespace: namespace.to_owned(),
        ..cache::select(&kind.to_string(), "")
    };
    let store = OriginalsOfKind {
        table,
        namespace,
        kind,
    };
    reflect(&table.settings.cache, selector, store).await;
}

/// The table, as the store of one kind in one namespace.
struct OriginalsOfKind<'a> {
    table: &'a CopyTable,
    namespace: &'a str,
    kind: Kind,
}

impl CacheWatchStore for OriginalsOfKind<'_> {
    fn names(&self) -> Vec<ObjectName> {
        let keys = self.table.service_keys(self.namespace).into_iter();
        keys.filter(|key| key.kind == self.kind)
            .map(|key| (key.namespace, key.name))
            .collect()
    }

    fn update(&mut self, changes: Changes) {
        let table = self.table;
        let is_providers_node =
            |node: &str| table.index.pods.provider_of(node).as_ref() == Some(&table.provider);
        let key_of = |name: &str| Key::new(self.kind, self.namespace, name);

        let mut entries = Vec::new();
        for object in &changes.applied {
            let original =
                Original::of_service_or_slice(self.kind, &object.json, is_providers_node);
            entries.push((key_of(&object.name), original));
        }
        for (_, name) in changes.removed() {
            entries.push((key_of(name), None));
        }
        let loaded = changes.is_snapshot.then_some(self.kind);
        table.update_services(self.namespace, entries, loaded);
    }
}
