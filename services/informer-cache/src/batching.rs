//! Holds a reader's changes back while there are many, and sends them in batches.
//!
//! Waking up for a change costs the cache, its reader and the reader's providers more CPU time than
//! the change itself.

use std::time::Duration;

use farnode_kube::Bucket;
use farnode_server::feed::{Batch, Item, Subscription};
use tokio::time::{Instant, sleep_until};

/// Up to this many changes a second, and as many in a burst, are sent without delay.
const UNDELAYED_CHANGES: u32 = 100;

/// The time from one batch to the next, beyond that rate.
const PAUSE: Duration = Duration::from_millis(50);

pub struct Batching<T: Item> {
    subscription: Subscription<T>,
    /// Has a token for each change that may be sent without delay.
    budget: Bucket,
    paused_until: Option<Instant>,
}

impl<T: Item> Batching<T> {
    pub fn new(subscription: Subscription<T>) -> Self {
        Self {
            subscription,
            budget: Bucket::per_second(UNDELAYED_CHANGES, UNDELAYED_CHANGES),
            paused_until: None,
        }
    }

    /// The subscription's next batch. Safe to cancel.
    pub async fn next(&mut self) -> Batch<T> {
        if let Some(time) = self.paused_until {
            sleep_until(time).await;
        }
        let batch = self.subscription.next().await;

        let within_budget = match &batch {
            Batch::Changes(changes) => changes.iter().all(|_| self.budget.try_take()),
            Batch::Snapshot { .. } => true,
        };
        // More changes wait after a full batch. A pause then would cap the reader's throughput.
        self.paused_until = if within_budget || self.subscription.has_changes() {
            None
        } else {
            Some(Instant::now() + PAUSE)
        };
        batch
    }
}

#[cfg(test)]
mod tests {
    use farnode_server::feed::Feed;
    use tokio::time::{sleep, timeout};

    use super::*;

    #[derive(PartialEq)]
    struct TimedItem {
        number: usize,
        bytes: usize,
        made_at: Instant,
    }

    impl Item for TimedItem {
        type Key = usize;

        fn key(&self) -> usize {
            self.number
        }

        fn size(&self) -> usize {
            self.bytes
        }
    }

    /// Makes a change of this size after each gap. Returns how many ms each waited, by batch.
    async fn waits(gaps_in_ms: impl Iterator<Item = u64>, bytes: usize) -> Vec<Vec<u128>> {
        let feed = Feed::<TimedItem>::default();
        let mut reader = Batching::new(feed.subscribe(|_| true));
        let _empty_snapshot = reader.next().await;

        let write = async {
            for (number, gap) in gaps_in_ms.enumerate() {
                if gap > 0 {
                    sleep(Duration::from_millis(gap)).await;
                }
                feed.put(TimedItem {
                    number,
                    bytes,
                    made_at: Instant::now(),
                });
            }
        };
        let mut batches = Vec::new();
        let read = async {
            let quiet = Duration::from_secs(60);
            while let Ok(Batch::Changes(changes)) = timeout(quiet, reader.next()).await {
                let waits = changes.iter().map(|(_, item)| item.made_at.elapsed());
                batches.push(waits.map(|wait| wait.as_millis()).collect());
            }
        };
        tokio::join!(write, read);
        batches
    }

    #[tokio::test(start_paused = true)]
    async fn a_trickle_is_never_held_back() {
        assert_eq!(waits([10; 1000].into_iter(), 1).await, [[0]; 1000]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_comes_in_batches_until_it_is_over() {
        let batches = waits([2; 1000].into_iter().chain([1000, 1, 1]), 1).await;
        let all = batches.concat();
        assert_eq!(all.len(), 1003);
        assert!(batches.len() < 200, "{batches:?}");
        assert!(all.iter().all(|wait| *wait <= 50), "{batches:?}");
        assert_eq!(all[1000..], [0, 0, 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_backlog_is_sent_without_a_pause() {
        let batches = waits([0; 1000].into_iter(), 10 << 10).await;
        assert!(batches.len() > 5);
        assert_eq!(batches.concat(), [0; 1000]);
    }
}
