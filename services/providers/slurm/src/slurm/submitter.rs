//! Lets pods take turns at `sbatch`, at a fixed rate.
//!
//! A *lane* holds the pods whose jobs count against the same submit limits. After a limit has been
//! hit, one pod of that lane may try after each round, and other lanes are not held up.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{self, OwnedMutexGuard},
    time::{Instant, sleep_until},
};

use super::rounds::{RoundResult, Rounds};

/// The lanes, and the pace that they share.
pub struct Submitter {
    rounds: Arc<Rounds>,
    interval: Duration,
    lanes: Mutex<HashMap<String, Weak<SubmitLane>>>,
    /// When the next `sbatch` may start. It is locked while one runs.
    next_due: Arc<sync::Mutex<Instant>>,
}

#[derive(Default)]
pub struct SubmitLane {
    queue: Arc<sync::Mutex<()>>,
    /// When a limit was last hit, and what Slurm said. A success clears it.
    limit: Mutex<Option<(Instant, String)>>,
}

impl SubmitLane {
    /// What Slurm said of the limit at which the lane waits, if it does.
    pub fn limit(&self) -> Option<String> {
        self.limit
            .lock()
            .as_ref()
            .map(|(_, message)| message.clone())
    }

    pub fn set_limit(&self, message: Option<String>) {
        *self.limit.lock() = message.map(|message| (Instant::now(), message));
    }

    fn may_try(&self, result: &RoundResult) -> bool {
        let limit = self.limit.lock();
        let has_waited = limit
            .as_ref()
            .is_none_or(|(hit, _)| result.listing_since(*hit).is_some());
        has_waited && result.outage.is_none()
    }
}

/// The right to run `sbatch` once. Dropping it lets the next pod go on.
pub struct SubmitTurn {
    _lane: OwnedMutexGuard<()>,
    _pace: OwnedMutexGuard<Instant>,
}

impl Submitter {
    pub fn new(rounds: Arc<Rounds>, interval: Duration) -> Self {
        Self {
            rounds,
            interval,
            lanes: Mutex::default(),
            next_due: Arc::new(Instant::now().into()),
        }
    }

    /// The lane of this name, which lasts for as long as a pod holds it.
    pub fn lane(&self, name: String) -> Arc<SubmitLane> {
        let mut lanes = self.lanes.lock();
        lanes.retain(|_, lane| lane.strong_count() > 0);
        let lane = lanes.get(&name).and_then(Weak::upgrade).unwrap_or_default();
        lanes.insert(name, Arc::downgrade(&lane));
        lane
    }

    /// Waits for a turn, in the order of the calls. None is given during an outage.
    pub async fn turn(&self, lane: &SubmitLane) -> SubmitTurn {
        let first_in_lane = lane.queue.clone().lock_owned().await;
        let _ = self
            .rounds
            .subscribe()
            .wait_for(|result| lane.may_try(result))
            .await;

        let mut next_due = self.next_due.clone().lock_owned().await;
        sleep_until(*next_due).await;
        *next_due = Instant::now() + self.interval;
        SubmitTurn {
            _lane: first_in_lane,
            _pace: next_due,
        }
    }
}
