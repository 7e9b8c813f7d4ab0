//! Keeps a store in step with a [`watch`] of the API server.
//!
//! A watch that breaks can miss deletions, so it lists again, and whatever the new list lacks is
//! gone. The reflector works out what that is. The store stays with its owner, who usually keeps it
//! under one lock with other state, and also puts the answers to its own writes into it.

use std::{collections::HashSet, hash::Hash};

use kube::Client;
use serde::de::DeserializeOwned;

use crate::{
    api_error::ApiError,
    watch::{self, Event, WatchTarget},
};

/// How an object came to the store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Via {
    /// In a list. It can be older than what is held for two reasons: the owner wrote the object
    /// during the list, or etcd was restored. A store that refuses it stays wrong after a restore.
    List,
    /// As a change. It can be older than the answer to one of the owner's own writes.
    Watch,
}

/// What a reflector keeps current. The methods are called one at a time and in the watch's order,
/// and must not block.
pub trait WatchStore {
    /// What the watch's events carry.
    type Object;

    /// What tells the objects apart.
    ///
    /// If the owner writes to the store too, a key must include the UID. Otherwise an object that
    /// the owner creates during a list would be removed in place of an earlier one of the same
    /// name.
    type Key: Eq + Hash;

    /// The object's key, as [`WatchStore::begin_list`] would return it.
    fn key(object: &Self::Object) -> Self::Key;

    /// A list begins, perhaps in place of one that was interrupted. Returns the keys that are held
    /// now, which are the only ones that this list can find to be gone.
    fn begin_list(&mut self) -> HashSet<Self::Key>;

    /// The object exists, in this state. The state need not differ from the one that is held. The
    /// object may have replaced another of its name, with no `delete` for that one.
    fn apply(&mut self, object: Self::Object, via: Via);

    /// The watch saw the object deleted, or cease to match, in this state. The store may not hold
    /// it.
    fn delete(&mut self, last: Self::Object);

    /// The list is whole. The `unlisted` keys were held when it began, and their objects are gone.
    /// The store must remove those that it still holds: `delete` is not called for them.
    fn end_list(&mut self, unlisted: HashSet<Self::Key>);

    /// A request failed and will be tried again. The store may be behind until then.
    fn watch_failed(&mut self, _error: ApiError) {}
}

/// Turns one watch's events into calls of one store. It does no I/O.
pub struct Reflector<K> {
    /// During a list, the keys that it has not held so far.
    unlisted: Option<HashSet<K>>,
}

impl<K> Default for Reflector<K> {
    fn default() -> Self {
        Self { unlisted: None }
    }
}

impl<K: Eq + Hash> Reflector<K> {
    /// Passes the watch's next event on to the store. An object is found to be gone only by its
    /// deletion or by a whole list, never by a failure or a list that was interrupted.
    pub fn handle<S: WatchStore<Key = K>>(&mut self, store: &mut S, event: Event<S::Object>) {
        match event {
            Event::Listing => self.unlisted = Some(store.begin_list()),
            Event::Applied(object) => match &mut self.unlisted {
                Some(unlisted) => {
                    unlisted.remove(&S::key(&object));
                    store.apply(object, Via::List);
                }
                None => store.apply(object, Via::Watch),
            },
            Event::Listed => store.end_list(self.unlisted.take().unwrap_or_default()),
            Event::Deleted(last) => store.delete(last),
            Event::Failed(error) => store.watch_failed(error),
            Event::Watching => {}
        }
    }
}

/// Keeps the store in step with the target's objects until dropped, logging each outage once.
///
/// An object that cannot be decoded is logged and left out, so a list counts it as gone.
pub async fn reflect<S>(client: &Client, target: &WatchTarget, mut store: S)
where
    S: WatchStore<Object: DeserializeOwned>,
{
    let mut reflector = Reflector::default();
    watch::follow(client, target, |event| reflector.handle(&mut store, event)).await;
}

/// What is learnt of the one object of a [`WatchTarget::named`].
#[derive(Debug)]
pub enum Observation<T> {
    /// It exists, in this state.
    Present(T),
    /// It was deleted, or a whole list lacked it. This can come twice in a row.
    Missing,
    /// A request failed, which says nothing of whether the object exists.
    Failed(ApiError),
}

/// The store for a [`WatchTarget::named`]. It holds nothing, and passes on each observation.
pub struct OneObject<'a, T> {
    observe: Box<dyn FnMut(Observation<T>) + Send + 'a>,
}

impl<'a, T> OneObject<'a, T> {
    /// A store that calls `observe` with each observation, in order.
    pub fn new(observe: impl FnMut(Observation<T>) + Send + 'a) -> Self {
        Self {
            observe: Box::new(observe),
        }
    }
}

impl<T> WatchStore for OneObject<'_, T> {
    type Object = T;
    type Key = ();

    fn key(_: &T) {}

    /// The object always counts as held, so that a first list without it reports it missing too.
    fn begin_list(&mut self) -> HashSet<()> {
        HashSet::from([()])
    }

    fn apply(&mut self, object: T, _: Via) {
        (self.observe)(Observation::Present(object));
    }

    fn delete(&mut self, _: T) {
        (self.observe)(Observation::Missing);
    }

    fn end_list(&mut self, unlisted: HashSet<()>) {
        if !unlisted.is_empty() {
            (self.observe)(Observation::Missing);
        }
    }

    fn watch_failed(&mut self, error: ApiError) {
        (self.observe)(Observation::Failed(error));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::{Event::*, *};

    type Held = BTreeMap<&'static str, Via>;

    impl WatchStore for Held {
        type Object = &'static str;
        type Key = &'static str;

        fn key(object: &&'static str) -> &'static str {
            object
        }

        fn begin_list(&mut self) -> HashSet<&'static str> {
            self.keys().copied().collect()
        }

        fn apply(&mut self, object: &'static str, via: Via) {
            self.insert(object, via);
        }

        fn delete(&mut self, last: &'static str) {
            self.remove(last);
        }

        fn end_list(&mut self, unlisted: HashSet<&'static str>) {
            self.retain(|key, _| !unlisted.contains(key));
        }
    }

    fn failure<T>() -> Event<T> {
        Failed(ApiError::other(&std::fmt::Error))
    }

    #[test]
    fn only_a_whole_list_removes_what_it_lacks() {
        let mut reflector = Reflector::default();
        let mut held = Held::new();
        let first_list = [Listing, Applied("a"), Applied("b"), Listed, Applied("c")];
        let broken_list = [Listing, Applied("a"), failure()];
        for event in first_list.into_iter().chain(broken_list) {
            reflector.handle(&mut held, event);
        }
        let all = [("a", Via::List), ("b", Via::List), ("c", Via::Watch)];
        assert_eq!(held, Held::from(all));

        // That the broken list held `a` counts for nothing.
        for event in [Listing, Applied("b"), Listed] {
            reflector.handle(&mut held, event);
        }
        assert_eq!(held, Held::from([("b", Via::List)]));
    }

    #[test]
    fn a_deletion_removes_its_object_and_a_failure_removes_nothing() {
        let mut reflector = Reflector::default();
        let mut held = Held::new();
        let list = [Listing, Applied("a"), Applied("b"), Listed];
        let watch = [Watching, Deleted("a"), failure(), Watching];
        for event in list.into_iter().chain(watch) {
            reflector.handle(&mut held, event);
        }
        assert_eq!(held, Held::from([("b", Via::List)]));
    }

    #[test]
    fn what_the_owner_adds_during_a_list_outlasts_that_list_but_not_the_next() {
        let mut reflector = Reflector::default();
        let mut held = Held::new();
        reflector.handle(&mut held, Listing);
        held.insert("own", Via::Watch);
        reflector.handle(&mut held, Listed);
        assert!(held.contains_key("own"));

        reflector.handle(&mut held, Listing);
        reflector.handle(&mut held, Listed);
        assert!(held.is_empty());
    }

    #[test]
    fn one_object_is_missing_after_a_list_without_it_but_never_after_a_failure() {
        let mut seen = Vec::new();
        let mut store = OneObject::new(|observation| {
            seen.push(match observation {
                Observation::Present(state) => state,
                Observation::Missing => "missing",
                Observation::Failed(_) => "failed",
            });
        });
        let mut reflector = Reflector::default();
        let events = [
            vec![Listing, failure()],
            vec![Listing, Listed, Watching, Applied("new")],
            vec![Listing, Applied("listed"), Listed, Deleted("listed")],
        ];
        for event in events.into_iter().flatten() {
            reflector.handle(&mut store, event);
        }
        drop(store);
        assert_eq!(seen, ["failed", "missing", "new", "listed", "missing"]);
    }
}
