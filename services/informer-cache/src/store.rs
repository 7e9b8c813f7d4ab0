//! The objects of one kind, kept in step with a list and a watch. Knows neither the network nor the time.

use std::collections::{BTreeSet, HashSet};

use farnode_kube::raw::RawObject;
use farnode_server::feed::{Feed, Item};

/// The part of a kind that can be loaded by itself: a node's name for pods, and "" for all of any other kind.
pub type Shard = String;

pub struct Entry(pub RawObject, pub Arrival);

/// When and in which span a state of an object came from the API server.
#[derive(Default)]
pub struct Arrival {
    pub at: Option<std::time::Instant>,
    pub traceparent: Box<str>,
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

/// Namespace, name and UID. With the UID in it, a reused name is a deletion and an addition, however far behind
/// a reader is.
type Key = (String, String, String);

impl Item for Entry {
    type Key = Key;

    fn key(&self) -> Key {
        (
            self.0.namespace.clone(),
            self.0.name.clone(),
            self.0.uid.clone(),
        )
    }

    fn size(&self) -> usize {
        self.0.json.len()
    }
}

#[derive(Default)]
pub struct Store {
    pub feed: Feed<Entry>,
    /// Objects of other shards are dropped on arrival.
    kept: BTreeSet<Shard>,
    /// The kept shards that a whole list has covered.
    loaded: BTreeSet<Shard>,
    /// What the list under way has held so far.
    listing: Option<HashSet<Key>>,
}

impl Store {
    pub fn is_loaded(&self, shard: &str) -> bool {
        self.loaded.contains(shard)
    }

    pub fn is_listing(&self) -> bool {
        self.listing.is_some()
    }

    pub fn find(&self, namespace: &str, name: &str) -> Option<std::sync::Arc<Entry>> {
        let from = (namespace.to_owned(), name.to_owned(), String::new());
        self.feed
            .first_in(from..)
            .filter(|entry| entry.0.namespace == namespace && entry.0.name == name)
    }

    /// A list begins, and keeps these shards too. One that was interrupted is forgotten, but not its objects:
    /// they stay until this list turns out not to hold them.
    pub fn begin_list(&mut self, shards: impl IntoIterator<Item = Shard>) {
        self.kept.extend(shards);
        self.listing = Some(HashSet::new());
    }

    pub fn keeps(&self, shard: &str) -> bool {
        self.kept.contains(shard)
    }

    pub fn apply(&mut self, object: RawObject, arrival: Arrival) {
        if let Some(earlier) = self
            .find(&object.namespace, &object.name)
            .filter(|held| held.0.uid != object.uid)
        {
            self.feed.remove(&earlier.key());
        }
        if self.keeps(&object.node_name) {
            let entry = Entry(object, arrival);
            if let Some(listed) = &mut self.listing {
                listed.insert(entry.key());
            }
            self.feed.put(entry);
        }
    }

    pub fn delete(&mut self, object: RawObject) {
        self.feed.remove(&Entry(object, Arrival::default()).key());
    }

    pub fn end_list(&mut self) {
        if let Some(listed) = self.listing.take() {
            self.remove_where(|entry| !listed.contains(&entry.key()));
            self.loaded = self.kept.clone();
        }
    }

    /// Drops shards that have no reader left.
    pub fn release(&mut self, shards: &BTreeSet<Shard>) {
        self.kept.retain(|shard| !shards.contains(shard));
        self.loaded.retain(|shard| !shards.contains(shard));
        self.remove_where(|entry| shards.contains(&entry.0.node_name));
    }

    fn remove_where(&self, doomed: impl Fn(&Entry) -> bool) {
        self.feed
            .select(doomed)
            .iter()
            .for_each(|entry| self.feed.remove(&entry.key()));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use farnode_server::feed::{Batch, Change, Subscription};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// What can happen to the cluster, the store and a reader.
    #[derive(Clone, Debug)]
    enum Step {
        /// Creates or edits an object. A new UID or node replaces it.
        Write {
            name: u8,
            replace: bool,
            node: u8,
            selected: bool,
        },
        Delete {
            name: u8,
        },
        /// The watch breaks: writes are missed until a list.
        Break,
        /// A list, which is interrupted after so many objects if there are more.
        List {
            pages: usize,
            add_node: Option<u8>,
        },
        Read {
            batches: usize,
        },
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            6 => (0..6u8, any::<bool>(), 0..3u8, any::<bool>())
                .prop_map(|(name, replace, node, selected)| Step::Write { name, replace, node, selected }),
            2 => (0..6u8).prop_map(|name| Step::Delete { name }),
            1 => Just(Step::Break),
            2 => (0..9usize, proptest::option::of(0..3u8)).prop_map(|(pages, add_node)| Step::List { pages, add_node }),
            2 => (1..3usize).prop_map(|batches| Step::Read { batches }),
        ]
    }

    fn wanted(object: &RawObject) -> bool {
        object.node_name == "0" && !object.labels.is_empty()
    }

    /// A client that keeps objects by name, as a careless one would.
    struct Reader {
        subscription: Subscription<Entry>,
        seen: BTreeMap<String, (String, String)>,
    }

    impl Reader {
        fn read(&mut self, batches: usize) {
            for batch in std::iter::from_fn(|| self.subscription.try_next()).take(batches) {
                let changes = match batch {
                    Batch::Changes(changes) => changes,
                    Batch::Snapshot { first, items, .. } => {
                        self.seen.retain(|_, _| !first);
                        items
                            .into_iter()
                            .map(|item| (Change::Applied, item))
                            .collect()
                    }
                };
                for (change, entry) in changes {
                    let RawObject {
                        name,
                        uid,
                        resource_version,
                        ..
                    } = entry.0.clone();
                    if change != Change::Applied {
                        self.seen.remove(&name);
                    } else if let Some((held, version)) = self
                        .seen
                        .insert(name, (uid.clone(), resource_version.clone()))
                    {
                        assert_eq!(held, uid, "a new UID came with no deletion before it");
                        assert!(
                            !farnode_kube::is_older(&resource_version, &version),
                            "an object went back in time"
                        );
                    }
                }
            }
        }
    }

    fn versions<'a>(
        objects: impl Iterator<Item = &'a RawObject>,
    ) -> BTreeMap<String, (String, String)> {
        objects
            .map(|object| {
                (
                    object.name.clone(),
                    (object.uid.clone(), object.resource_version.clone()),
                )
            })
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_store_and_its_reader_match_a_plain_map(steps in proptest::collection::vec(step(), 0..60), limit in 1..8usize) {
            let mut store = Store { feed: Feed::with_queue_limit(limit), ..Default::default() };
            let mut reader = Reader { subscription: store.feed.subscribe(|entry| wanted(&entry.0)), seen: BTreeMap::new() };
            let mut cluster: BTreeMap<u8, RawObject> = BTreeMap::new();
            let (mut nodes, mut watching) = (BTreeSet::from(["0".to_owned()]), false);

            let settle = [Step::List { pages: usize::MAX, add_node: None }, Step::Read { batches: usize::MAX }];
            for (version, step) in steps.into_iter().chain(settle).enumerate() {
                match step {
                    Step::Write { name, replace, node, selected } => {
                        let (uid, node_name) = match cluster.get(&name) {
                            Some(old) if !replace => (old.uid.clone(), old.node_name.clone()),
                            _ => (format!("uid-{version}"), node.to_string()),
                        };
                        let labels = selected.then(|| ("k".to_owned(), "v".to_owned())).into_iter().collect();
                        let (name_text, resource_version) = (name.to_string(), version.to_string());
                        let object = RawObject { name: name_text, uid, node_name, labels, resource_version, ..Default::default() };
                        cluster.insert(name, object.clone());
                        if watching {
                            store.apply(object, Arrival::default());
                        }
                    }
                    Step::Delete { name } => cluster.remove(&name).filter(|_| watching).into_iter().for_each(|old| store.delete(old)),
                    Step::Break => watching = false,
                    Step::List { pages, add_node } => {
                        let new_node = add_node.map(|node| node.to_string()).filter(|node| nodes.insert(node.clone()));
                        store.begin_list(nodes.clone());
                        cluster.values().take(pages).for_each(|object| store.apply(object.clone(), Arrival::default()));
                        prop_assert!(new_node.is_none_or(|node| !store.is_loaded(&node)));
                        watching = pages >= cluster.len();
                        if watching {
                            store.end_list();
                        }
                    }
                    Step::Read { batches } => reader.read(batches),
                }
                if watching {
                    let held = store.feed.select(|_| true);
                    let expected = versions(cluster.values().filter(|object| nodes.contains(&object.node_name)));
                    prop_assert_eq!(versions(held.iter().map(|entry| &entry.0)), expected.clone());
                    prop_assert_eq!(held.len(), expected.len());
                    prop_assert!(nodes.iter().all(|node| store.is_loaded(node)));
                }
            }
            prop_assert_eq!(reader.seen, versions(cluster.values().filter(|object| wanted(object))));
        }
    }

    #[test]
    fn a_released_shard_is_neither_held_nor_loaded() {
        let on = |node: &str| RawObject {
            name: node.into(),
            node_name: node.into(),
            ..Default::default()
        };
        let mut store = Store::default();
        store.begin_list(["a".into(), "b".into()]);
        store.apply(on("a"), Arrival::default());
        store.release(&BTreeSet::from(["a".into()]));
        [on("a"), on("b")]
            .into_iter()
            .for_each(|object| store.apply(object, Arrival::default()));
        store.end_list();
        assert!(!store.is_loaded("a") && store.find("", "a").is_none());
        assert!(store.is_loaded("b") && store.find("", "b").is_some());
    }
}
