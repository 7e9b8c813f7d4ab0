//! A work queue: each key is worked on by one task at a time, and again if it was added meanwhile.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    hash::Hash,
    sync::LazyLock,
    time::Duration,
};

use farnode_server::{Backoff, metrics};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::Bucket;

/// The usual waits between an item's attempts.
pub const RETRY: Backoff = Backoff::from_millis(5, 10_000);

static DEPTH: LazyLock<metrics::Gauges> =
    LazyLock::new(|| metrics::gauges("queue_depth", "Items that wait for a worker"));
static RETRIES: LazyLock<metrics::Counter> =
    LazyLock::new(|| metrics::counter("retries", "Attempts that failed, and will be made again"));

/// When a key is worked on again, if nothing adds it sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Rest,
    After(Duration),
    /// After a back-off that grows with each `Retry` in a row.
    Retry,
}

pub struct Queue<K> {
    state: Mutex<State<K>>,
    wake: Notify,
    retries: Bucket,
}

struct State<K> {
    ready: VecDeque<K>,
    timers: BTreeSet<(Instant, K)>,
    entries: HashMap<K, Entry>,
}

#[derive(Default)]
struct Entry {
    added: bool,
    running: bool,
    /// It was nudged while running, and its worker has not looked since.
    unseen: bool,
    timer: Option<Instant>,
    failures: u32,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        let state = State {
            ready: VecDeque::new(),
            timers: BTreeSet::new(),
            entries: HashMap::new(),
        };
        Self {
            state: Mutex::new(state),
            wake: Notify::new(),
            retries: Bucket::per_second(100, 1000),
        }
    }
}

impl<K: Clone + Ord + Hash + Send + 'static> Queue<K> {
    pub fn add(&self, key: K) {
        self.state.lock().add(key);
        self.wake.notify_one();
    }

    /// Like [`Queue::add`], unless the key is being worked on and its worker will yet [`Queue::look`].
    pub fn nudge(&self, key: K) {
        if let Some(entry) = self
            .state
            .lock()
            .entries
            .get_mut(&key)
            .filter(|entry| entry.running)
        {
            return entry.unseen = true;
        }
        self.add(key);
    }

    /// For a worker that is about to read its key's state: the nudges so far need no further run.
    pub fn look(&self, key: &K) {
        self.state
            .lock()
            .entries
            .get_mut(key)
            .into_iter()
            .for_each(|entry| entry.unseen = false);
    }

    /// Counts a retry, and returns the least that it has to wait. Each queue has a budget of its own, so that one
    /// provider's failures delay no other's retries.
    pub fn retry_turn(&self) -> Duration {
        RETRIES.inc();
        self.retries.reserve()
    }

    /// Returns once at most so many keys wait. A peer that invents keys must not be read faster than they are worked off.
    pub async fn room(&self, most: usize) {
        while self.state.lock().ready.len() > most {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Works on up to `workers` keys at once, for ever. A panic in `work` is passed on. Queues of one `name` share a metric.
    pub async fn run<F>(&self, name: &str, workers: usize, work: impl Fn(K) -> F)
    where
        F: Future<Output = Next> + Send + 'static,
    {
        let (mut running, depth, mut counted) = (JoinSet::new(), DEPTH.with(&[("queue", name)]), 0);
        LazyLock::force(&RETRIES);
        loop {
            let ((keys, timer), waiting) = {
                let mut state = self.state.lock();
                (
                    state.take(workers - running.len()),
                    state.ready.len() as i64,
                )
            };
            depth.inc_by(waiting - std::mem::replace(&mut counted, waiting));
            for key in keys {
                let work = work(key.clone());
                running.spawn(async move { (key, work.await) });
            }
            tokio::select! {
                () = self.wake.notified() => {}
                () = sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => {}
                Some(done) = running.join_next() => match done {
                    Ok((key, next)) => self.state.lock().finish(key, next, || self.retry_turn()),
                    Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                    Err(_) => return,
                },
            }
        }
    }
}

impl<K: Clone + Ord + Hash> State<K> {
    fn add(&mut self, key: K) {
        let entry = self.entries.entry(key.clone()).or_default();
        if let Some(at) = entry.timer.take() {
            self.timers.remove(&(at, key.clone()));
        }
        if !std::mem::replace(&mut entry.added, true) && !entry.running {
            self.ready.push_back(key);
        }
    }

    /// Up to `room` keys to work on, and when the next timer is due.
    fn take(&mut self, room: usize) -> (Vec<K>, Option<Instant>) {
        let now = Instant::now();
        while let Some((_, key)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.add(key.clone());
        }
        let keys: Vec<K> = self.ready.drain(..room.min(self.ready.len())).collect();
        for key in &keys {
            let entry = self.entries.entry(key.clone()).or_default();
            (entry.added, entry.running) = (false, true);
        }
        (keys, self.timers.first().map(|(at, _)| *at))
    }

    fn finish(&mut self, key: K, next: Next, retry_turn: impl FnOnce() -> Duration) {
        let Some(entry) = self.entries.get_mut(&key) else {
            return;
        };
        entry.running = false;
        entry.added |= std::mem::take(&mut entry.unseen);
        entry.failures = if next == Next::Retry {
            entry.failures.saturating_add(1)
        } else {
            0
        };
        let delay = match next {
            _ if entry.added => return self.ready.push_back(key),
            Next::Rest => {
                self.entries.remove(&key);
                return;
            }
            Next::After(delay) => delay,
            Next::Retry => RETRY.jittered(entry.failures).max(retry_turn()),
        };
        self.timers
            .insert((*entry.timer.insert(Instant::now() + delay), key));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures::FutureExt;
    use tokio::time::{sleep, timeout};

    use super::*;

    /// Runs the queue for a minute of paused time, and returns each start as (key, milliseconds).
    async fn starts<F>(queue: &Queue<u8>, workers: usize, work: impl Fn(u8) -> F) -> Vec<(u8, u128)>
    where
        F: Future<Output = Next> + Send + 'static,
    {
        let (begun, log) = (Instant::now(), Mutex::new(Vec::new()));
        let logged = |key| {
            log.lock().push((key, begun.elapsed().as_millis()));
            work(key)
        };
        timeout(Duration::from_secs(60), queue.run("test", workers, logged))
            .await
            .unwrap_err();
        log.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn a_stuck_key_holds_one_worker_only() {
        let queue = Queue::default();
        [0, 1, 1, 2].into_iter().for_each(|key| queue.add(key));
        let work = async |key| {
            sleep(Duration::from_secs(if key == 0 { 3600 } else { 1 })).await;
            Next::Rest
        };
        assert_eq!(starts(&queue, 2, work).await, [(0, 0), (1, 0), (2, 1000)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_added_while_running_runs_once_more_afterwards() {
        let queue = Arc::new(Queue::default());
        queue.add(7);
        let adder = queue.clone();
        tokio::spawn(async move {
            sleep(Duration::from_millis(10)).await;
            (0..3).for_each(|_| adder.add(7));
        });
        let work = async |_| {
            sleep(Duration::from_secs(1)).await;
            Next::Rest
        };
        assert_eq!(starts(&queue, 4, work).await, [(7, 0), (7, 1000)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_look_answers_only_the_nudges_before_it() {
        let queue = Queue::default();
        [0, 1, 2].into_iter().for_each(|key| queue.nudge(key));
        let begun = Instant::now();
        let work = |key| {
            match key {
                _ if !begun.elapsed().is_zero() => {}
                0 => {
                    queue.nudge(key);
                    queue.look(&key);
                }
                1 => {
                    queue.look(&key);
                    queue.nudge(key);
                }
                _ => {
                    queue.add(key);
                    queue.look(&key);
                }
            }
            sleep(Duration::from_secs(1)).map(|()| Next::Rest)
        };
        let mut starts = starts(&queue, 3, work).await;
        starts.sort();
        assert_eq!(starts, [(0, 0), (1, 0), (1, 1000), (2, 0), (2, 1000)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_storm_of_retries_is_paced_and_delays_no_other_queue() {
        let (stormy, calm) = (Queue::<u8>::default(), Queue::default());
        assert_eq!(
            (0..7000).map(|_| stormy.retry_turn()).max(),
            Some(Duration::from_secs(60))
        );
        calm.add(1);
        assert!(starts(&calm, 1, async |_| Next::Retry).await[1].1 <= 6);
    }

    #[tokio::test(start_paused = true)]
    async fn there_is_no_room_until_the_backlog_is_worked_off() {
        let queue = Queue::default();
        (0..10).for_each(|key| queue.add(key));
        timeout(Duration::from_secs(60), queue.room(9))
            .await
            .unwrap_err();
        starts(&queue, 1, async |_| Next::Rest).await;
        timeout(Duration::ZERO, queue.room(0)).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn retries_back_off_to_ten_seconds_and_never_give_up() {
        let queue = Queue::default();
        queue.add(1);
        let starts = starts(&queue, 1, async |_| Next::Retry).await;
        let gaps: Vec<_> = starts
            .windows(2)
            .map(|pair| pair[1].1 - pair[0].1)
            .collect();
        assert!(
            gaps[0] <= 6 && (7500..=10_001).contains(gaps.last().unwrap()),
            "{gaps:?}"
        );
        assert!(starts.last().unwrap().1 >= 50_000);
    }
}
