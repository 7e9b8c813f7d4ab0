//! A set of items that subscribers follow: a snapshot, then changes.
//!
//! A subscriber takes its snapshot and registers under one lock, so it misses nothing. Its queue keeps only the
//! newest state of each item and is bounded: on overflow it gets a new snapshot. Writers never wait for a reader.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    hash::Hash,
    ops::RangeBounds,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// A batch ends once it holds this much.
const BATCH_BYTES: usize = 1 << 20;

/// How many distinct items a subscriber may fall behind by, unless the feed sets its own limit.
const QUEUE_LIMIT: usize = 10_000;

pub trait Item: PartialEq + Send + Sync + 'static {
    type Key: Ord + Hash + Clone + Send + Sync;

    fn key(&self) -> Self::Key;

    /// About how many bytes it takes on the wire.
    fn size(&self) -> usize;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Applied,
    Removed,
    /// Still in the feed, but outside the subscriber's filter.
    Left,
}

#[derive(Debug, PartialEq)]
pub enum Batch<T> {
    Snapshot {
        first: bool,
        items: Vec<Arc<T>>,
        complete: bool,
    },
    Changes(Vec<(Change, Arc<T>)>),
}

pub struct Feed<T: Item>(Arc<Mutex<State<T>>>);

struct State<T: Item> {
    items: BTreeMap<T::Key, Arc<T>>,
    subscribers: Vec<Weak<Subscriber<T>>>,
    queue_limit: usize,
}

struct Subscriber<T: Item> {
    filter: Box<dyn Fn(&T) -> bool + Send + Sync>,
    queue: Mutex<Queue<T>>,
    wake: Notify,
}

struct Queue<T: Item> {
    order: VecDeque<T::Key>,
    newest: HashMap<T::Key, (Change, Arc<T>)>,
    overflowed: bool,
}

impl<T: Item> Queue<T> {
    fn empty(overflowed: bool) -> Self {
        Self {
            order: VecDeque::new(),
            newest: HashMap::new(),
            overflowed,
        }
    }
}

impl<T: Item> Default for Feed<T> {
    fn default() -> Self {
        Self::with_queue_limit(QUEUE_LIMIT)
    }
}

impl<T: Item> Clone for Feed<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Item> Feed<T> {
    pub fn with_queue_limit(queue_limit: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            items: BTreeMap::new(),
            subscribers: Vec::new(),
            queue_limit,
        })))
    }

    /// Adds or replaces an item. Subscribers hear of it only if it differs.
    pub fn put(&self, item: T) {
        let (key, item) = (item.key(), Arc::new(item));
        let mut state = self.0.lock();
        let old = state.items.insert(key.clone(), item.clone());
        if old.as_ref() != Some(&item) {
            state.publish(&key, |wanted| match wanted(&item) {
                true => Some((Change::Applied, item.clone())),
                false => old
                    .as_deref()
                    .is_some_and(wanted)
                    .then(|| (Change::Left, item.clone())),
            });
        }
    }

    pub fn remove(&self, key: &T::Key) {
        let mut state = self.0.lock();
        if let Some(old) = state.items.remove(key) {
            state.publish(key, |wanted| {
                wanted(&old).then(|| (Change::Removed, old.clone()))
            });
        }
    }

    pub fn count(&self) -> usize {
        self.0.lock().items.len()
    }

    pub fn get(&self, key: &T::Key) -> Option<Arc<T>> {
        self.first_in(key..=key)
    }

    pub fn first_in(&self, range: impl RangeBounds<T::Key>) -> Option<Arc<T>> {
        self.0
            .lock()
            .items
            .range(range)
            .next()
            .map(|(_, item)| item.clone())
    }

    /// The matching items, in the order of their keys.
    pub fn select(&self, filter: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        self.0.lock().select(&filter)
    }

    pub fn subscribe(
        &self,
        filter: impl Fn(&T) -> bool + Send + Sync + 'static,
    ) -> Subscription<T> {
        let queue = Mutex::new(Queue::empty(false));
        let subscriber = Arc::new(Subscriber {
            filter: Box::new(filter),
            queue,
            wake: Notify::new(),
        });
        let mut state = self.0.lock();
        state
            .subscribers
            .retain(|subscriber| subscriber.strong_count() > 0);
        state.subscribers.push(Arc::downgrade(&subscriber));
        let snapshot = Some((true, state.select(&subscriber.filter).into()));
        Subscription {
            feed: self.clone(),
            subscriber,
            snapshot,
        }
    }
}

impl<T: Item> State<T> {
    fn select(&self, filter: &dyn Fn(&T) -> bool) -> Vec<Arc<T>> {
        self.items
            .values()
            .filter(|item| filter(item))
            .cloned()
            .collect()
    }

    fn publish(
        &self,
        key: &T::Key,
        change: impl Fn(&dyn Fn(&T) -> bool) -> Option<(Change, Arc<T>)>,
    ) {
        for subscriber in self.subscribers.iter().filter_map(Weak::upgrade) {
            let Some(change) = change(&subscriber.filter) else {
                continue;
            };
            let mut queue = subscriber.queue.lock();
            if !queue.overflowed && queue.newest.insert(key.clone(), change).is_none() {
                queue.order.push_back(key.clone());
            }
            if queue.order.len() > self.queue_limit {
                *queue = Queue::empty(true);
            }
            subscriber.wake.notify_one();
        }
    }
}

/// One reader's place in a [`Feed`]. Dropping it unsubscribes.
pub struct Subscription<T: Item> {
    feed: Feed<T>,
    subscriber: Arc<Subscriber<T>>,
    /// What is left of the snapshot being sent, and whether none of it has been.
    snapshot: Option<(bool, VecDeque<Arc<T>>)>,
}

impl<T: Item> Subscription<T> {
    /// Waits for the next batch. Safe to cancel.
    pub async fn next(&mut self) -> Batch<T> {
        loop {
            if let Some(batch) = self.try_next() {
                return batch;
            }
            self.subscriber.wake.notified().await;
        }
    }

    pub fn has_changes(&self) -> bool {
        !self.subscriber.queue.lock().order.is_empty()
    }

    pub fn try_next(&mut self) -> Option<Batch<T>> {
        if self.subscriber.queue.lock().overflowed {
            let state = self.feed.0.lock();
            *self.subscriber.queue.lock() = Queue::empty(false);
            self.snapshot = Some((true, state.select(&self.subscriber.filter).into()));
        }
        if let Some((first, mut rest)) = self.snapshot.take() {
            let items = fill(|| rest.pop_front(), |item| item.size());
            let complete = rest.is_empty();
            self.snapshot = (!complete).then_some((false, rest));
            return Some(Batch::Snapshot {
                first,
                items,
                complete,
            });
        }
        let queue = &mut *self.subscriber.queue.lock();
        let changes = fill(
            || queue.newest.remove(&queue.order.pop_front()?),
            |(_, item)| item.size(),
        );
        (!changes.is_empty()).then_some(Batch::Changes(changes))
    }
}

/// Takes entries until there are no more or the batch is full.
fn fill<E>(mut next: impl FnMut() -> Option<E>, size: impl Fn(&E) -> usize) -> Vec<E> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while bytes < BATCH_BYTES
        && let Some(entry) = next()
    {
        bytes += size(&entry);
        batch.push(entry);
    }
    batch
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq)]
    struct Entry(u32, usize);

    impl Item for Entry {
        type Key = u32;
        fn key(&self) -> u32 {
            self.0
        }
        fn size(&self) -> usize {
            self.1
        }
    }

    fn changes(list: &[(Change, u32, usize)]) -> Option<Batch<Entry>> {
        Some(Batch::Changes(
            list.iter()
                .map(|&(change, key, size)| (change, Arc::new(Entry(key, size))))
                .collect(),
        ))
    }

    #[test]
    fn a_large_snapshot_comes_in_chunks_with_one_marker() {
        let feed = Feed::default();
        (0..5).for_each(|key| feed.put(Entry(key, BATCH_BYTES / 2)));
        let mut reader = feed.subscribe(|_| true);
        let shape: Vec<_> = std::iter::from_fn(|| match reader.try_next()? {
            Batch::Snapshot {
                first,
                items,
                complete,
            } => Some((first, items.len(), complete)),
            Batch::Changes(_) => panic!("nothing changed"),
        })
        .collect();
        assert_eq!(
            shape,
            [(true, 2, false), (false, 2, false), (false, 1, true)]
        );
    }

    #[test]
    fn a_reader_gets_only_the_newest_state_and_hears_of_leaving() {
        let feed = Feed::default();
        let mut reader = feed.subscribe(|entry: &Entry| entry.1 < 10);
        assert_eq!(
            reader.try_next(),
            Some(Batch::Snapshot {
                first: true,
                items: vec![],
                complete: true
            })
        );
        [Entry(1, 1), Entry(2, 1), Entry(1, 2), Entry(3, 50)]
            .into_iter()
            .for_each(|entry| feed.put(entry));
        assert_eq!(
            reader.try_next(),
            changes(&[(Change::Applied, 1, 2), (Change::Applied, 2, 1)])
        );
        feed.put(Entry(1, 2));
        assert_eq!(reader.try_next(), None);
        feed.put(Entry(1, 11));
        feed.remove(&2);
        feed.remove(&3);
        assert_eq!(
            reader.try_next(),
            changes(&[(Change::Left, 1, 11), (Change::Removed, 2, 1)])
        );
    }

    #[test]
    fn overflow_gives_a_new_snapshot_to_that_reader_alone() {
        let feed = Feed::with_queue_limit(2);
        let (mut slow, mut quick) = (feed.subscribe(|_| true), feed.subscribe(|_| true));
        slow.try_next();
        quick.try_next();
        for key in 0..4 {
            feed.put(Entry(key, 1));
            assert_eq!(quick.try_next(), changes(&[(Change::Applied, key, 1)]));
        }
        let items = feed.select(|_| true);
        assert_eq!(
            slow.try_next(),
            Some(Batch::Snapshot {
                first: true,
                items,
                complete: true
            })
        );
        assert_eq!(slow.try_next(), None);
    }
}
