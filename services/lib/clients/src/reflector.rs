//! Keeps a store in step with a watch of the [`cache`].
//!
//! Each connection to the cache begins with a snapshot. The reflector turns that into the changes
//! that lead to it, so that a store has one way to take in both.

use std::collections::HashSet;

use farnode_proto::cache::{Object, Selector};
use farnode_server::Address;
use futures::StreamExt;

use crate::cache::{self, Update};

/// An object's namespace, which may be empty, and its name.
pub type ObjectName = (String, String);

/// The name that a [`CacheWatchStore`] knows the object by.
pub fn name_of(object: &Object) -> ObjectName {
    (object.namespace.clone(), object.name.clone())
}

/// Changes that belong together: one object's, or a whole snapshot's. No name is in it twice.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    /// Objects that exist in this state, which need not differ from the one that is held. In a
    /// snapshot, one may have replaced an object of the same name, which is then not in `deleted`.
    pub applied: Vec<Object>,
    /// Objects that were deleted, or that a snapshot lacks. A snapshot cannot tell those that have
    /// only ceased to match the selector, so they are here too.
    pub deleted: Vec<ObjectName>,
    /// Objects that still exist, but no longer match the selector.
    pub left: Vec<ObjectName>,
    /// Whether `applied` is every selected object, as it always is in a store's first changes. A
    /// snapshot is the truth even where it is older than what is held, as after a restore of etcd.
    pub is_snapshot: bool,
}

impl Changes {
    /// The objects that are no longer selected, for either reason.
    pub fn removed(&self) -> impl Iterator<Item = &ObjectName> {
        self.deleted.iter().chain(&self.left)
    }
}

/// What a reflector keeps current. The methods are called one at a time and in the watch's order,
/// and must not block.
pub trait CacheWatchStore {
    /// The objects that are held now. A snapshot can only find these to be deleted.
    fn names(&self) -> Vec<ObjectName>;

    /// Takes in the changes. A name that is removed may not be held. An applied object that the
    /// store cannot read keeps its old state, unless the store removes it.
    fn update(&mut self, changes: Changes);

    /// Says whether the cache can be reached and is following the API server. This can be called
    /// before the first snapshot. A snapshot also means that the cache is current, but comes with
    /// no call of this.
    fn set_current(&mut self, _is_current: bool) {}
}

/// Keeps the store in step with the selected objects until dropped. An outage removes nothing from
/// it.
pub async fn reflect(address: &Address, selector: Selector, mut store: impl CacheWatchStore) {
    let mut updates = cache::follow(address, selector);
    while let Some(update) = updates.next().await {
        handle(&mut store, update);
    }
}

fn handle(store: &mut impl CacheWatchStore, update: Update) {
    let mut changes = Changes::default();
    match update {
        Update::Snapshot(objects) => {
            let listed: HashSet<ObjectName> = objects.iter().map(name_of).collect();
            changes.deleted = store.names();
            changes.deleted.retain(|name| !listed.contains(name));
            changes.applied = objects;
            changes.is_snapshot = true;
        }
        Update::Applied(object) => changes.applied.push(object),
        Update::Deleted(object) => changes.deleted.push(name_of(&object)),
        Update::Left(object) => changes.left.push(name_of(&object)),
        Update::Current(is_current) => return store.set_current(is_current),
    }
    store.update(changes);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Holds `a/kept` and `b/kept`, and records its calls.
    #[derive(Default)]
    struct RecordingStore {
        updates: Vec<Changes>,
        currency: Vec<bool>,
    }

    impl CacheWatchStore for RecordingStore {
        fn names(&self) -> Vec<ObjectName> {
            vec![name_of(&object("a")), name_of(&object("b"))]
        }

        fn update(&mut self, changes: Changes) {
            self.updates.push(changes);
        }

        fn set_current(&mut self, is_current: bool) {
            self.currency.push(is_current);
        }
    }

    fn object(namespace: &str) -> Object {
        Object {
            namespace: namespace.to_owned(),
            name: "kept".to_owned(),
            ..Default::default()
        }
    }

    #[test]
    fn a_snapshot_deletes_what_it_lacks_and_an_outage_changes_nothing() {
        let mut store = RecordingStore::default();
        handle(&mut store, Update::Current(false));
        handle(&mut store, Update::Snapshot(vec![object("a"), object("c")]));
        handle(&mut store, Update::Left(object("a")));
        let snapshot = Changes {
            applied: vec![object("a"), object("c")],
            deleted: vec![name_of(&object("b"))],
            left: Vec::new(),
            is_snapshot: true,
        };
        let departure = Changes {
            left: vec![name_of(&object("a"))],
            ..Default::default()
        };
        assert_eq!(store.updates, [snapshot, departure]);
        assert_eq!(store.currency, [false]);
    }

    #[test]
    fn an_empty_snapshot_deletes_everything() {
        let mut store = RecordingStore::default();
        handle(&mut store, Update::Snapshot(Vec::new()));
        let expected = Changes {
            deleted: store.names(),
            is_snapshot: true,
            ..Default::default()
        };
        assert_eq!(store.updates, [expected]);
    }

    #[test]
    fn a_single_change_touches_no_other_object() {
        let mut store = RecordingStore::default();
        handle(&mut store, Update::Applied(object("c")));
        handle(&mut store, Update::Deleted(object("a")));
        let addition = Changes {
            applied: vec![object("c")],
            ..Default::default()
        };
        let deletion = Changes {
            deleted: vec![name_of(&object("a"))],
            ..Default::default()
        };
        assert_eq!(store.updates, [addition, deletion]);
    }

    #[test]
    fn both_deleted_and_departed_objects_count_as_removed() {
        let changes = Changes {
            applied: vec![object("a")],
            deleted: vec![name_of(&object("b"))],
            left: vec![name_of(&object("c"))],
            is_snapshot: false,
        };
        let namespaces: Vec<_> = changes.removed().map(|(namespace, _)| namespace).collect();
        assert_eq!(namespaces, ["b", "c"]);
    }
}
