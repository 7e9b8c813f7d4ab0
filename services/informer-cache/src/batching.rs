//! Holds a reader's changes back while they come thick and fast.
//!
//! Waking up for a change costs the cache, its reader and the reader's providers more than the change itself.

use std::time::Duration;

use farnode_kube::Bucket;
use farnode_server::feed::{Batch, Item, Subscription};
use tokio::time::{Instant, sleep_until};

/// So many changes a second, and as many in a burst, are each sent at once.
const PROMPT_CHANGES: u32 = 100;

/// Beyond that, the time from one batch to the next.
const PAUSE: Duration = Duration::from_millis(50);

pub struct Batching<T: Item> {
    subscription: Subscription<T>,
    prompt: Bucket,
    paused_until: Option<Instant>,
}

impl<T: Item> Batching<T> {
    pub fn new(subscription: Subscription<T>) -> Self {
        Self {
            subscription,
            prompt: Bucket::per_second(PROMPT_CHANGES, PROMPT_CHANGES),
            paused_until: None,
        }
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Batch<T> {
        if let Some(time) = self.paused_until {
            sleep_until(time).await;
        }
        let batch = self.subscription.next().await;
        let busy = matches!(&batch, Batch::Changes(changes) if !changes.iter().all(|_| self.prompt.try_take()));
        // A pause after a full batch would cap the reader's throughput.
        self.paused_until =
            (busy && !self.subscription.has_changes()).then(|| Instant::now() + PAUSE);
        batch
    }
}

#[cfg(test)]
mod tests {
    use farnode_kube::raw::RawObject;
    use farnode_server::feed::Feed;
    use tokio::time::{sleep, timeout};

    use super::*;
    use crate::store::{Arrival, Entry};

    /// Makes changes of this size, each after its gap in ms. Returns how many ms each waited, by batch.
    async fn waits(gaps: impl Iterator<Item = u64>, bytes: usize) -> Vec<Vec<u128>> {
        let (feed, begun, mut batches) = (Feed::default(), Instant::now(), Vec::new());
        let mut reader = Batching::new(feed.subscribe(|_| true));
        reader.next().await;
        let write = async {
            for (number, gap) in gaps.enumerate() {
                if gap > 0 {
                    sleep(Duration::from_millis(gap)).await;
                }
                let (name, uid) = (number.to_string(), begun.elapsed().as_millis().to_string());
                feed.put(Entry(
                    RawObject {
                        name,
                        uid,
                        json: " ".repeat(bytes),
                        ..Default::default()
                    },
                    Arrival::default(),
                ));
            }
        };
        let read = async {
            while let Ok(Batch::Changes(changes)) =
                timeout(Duration::from_secs(60), reader.next()).await
            {
                let made_at = changes
                    .iter()
                    .map(|(_, entry)| entry.0.uid.parse::<u128>().unwrap());
                batches.push(made_at.map(|at| begun.elapsed().as_millis() - at).collect());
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
        assert!(
            batches.len() < 200 && all.iter().all(|wait| *wait <= 50),
            "{batches:?}"
        );
        assert_eq!(all[1000..], [0, 0, 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_backlog_is_sent_without_a_pause() {
        let batches = waits([0; 1000].into_iter(), 10 << 10).await;
        assert!(batches.len() > 5);
        assert_eq!(batches.concat(), [0; 1000]);
    }
}
