//! When a pod that finds no place in the remote is handed back. Pure.
//!
//! Its controller will replace it, and the scheduler may well choose the same node. So each generation of one
//! controller's pods waits longer than the last.

use std::{collections::HashMap, time::Duration};

use farnode_server::Backoff;
use jiff::Timestamp;

const WAITS: Backoff = Backoff::from_millis(10_000, 300_000);

/// A controller that has had no pod handed back for this long starts afresh.
const MEMORY: Duration = Duration::from_secs(1800);

#[derive(Default)]
pub struct Pace(HashMap<String, Rounds>);

struct Rounds {
    count: u32,
    /// When the last one began. A pod from before that belongs to it.
    began: Timestamp,
}

/// A pod without a place.
pub struct Waiting<'a> {
    pub controller: Option<&'a str>,
    pub since: Timestamp,
    /// Zero for one that fits no node.
    pub patience: Duration,
}

impl Pace {
    /// How much longer the pod waits.
    pub fn remaining(&self, pod: &Waiting, now: Timestamp) -> Duration {
        let rounds = pod
            .controller
            .and_then(|controller| self.0.get(controller))
            .filter(|rounds| now < rounds.began + MEMORY);
        let earlier = rounds.map_or(0, |rounds| {
            rounds.count - u32::from(pod.since < rounds.began)
        });
        let wait = if earlier == 0 {
            pod.patience
        } else {
            WAITS.after(earlier).max(pod.patience)
        };
        Duration::try_from(now.duration_until(pod.since + wait)).unwrap_or_default()
    }

    pub fn count(&mut self, pod: &Waiting, now: Timestamp) {
        self.0.retain(|_, rounds| now < rounds.began + MEMORY);
        let Some(controller) = pod.controller else {
            return;
        };
        let rounds = self.0.entry(controller.to_owned()).or_insert(Rounds {
            count: 0,
            began: pod.since,
        });
        if pod.since >= rounds.began {
            *rounds = Rounds {
                count: rounds.count.saturating_add(1),
                began: now,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_generation_waits_longer_and_its_pods_wait_alike() {
        let (mut pace, mut now, mut waits) = (Pace::default(), Timestamp::UNIX_EPOCH, Vec::new());
        for _ in 0..8 {
            let pod = Waiting {
                controller: Some("rs"),
                since: now,
                patience: Duration::ZERO,
            };
            waits.push(pace.remaining(&pod, now).as_secs());
            now += pace.remaining(&pod, now) + Duration::from_millis(1);
            for _replica in 0..3 {
                assert_eq!(pace.remaining(&pod, now), Duration::ZERO);
                pace.count(&pod, now);
            }
        }
        assert_eq!(waits, [0, 10, 20, 40, 80, 160, 300, 300]);
        let other = Waiting {
            controller: Some("job"),
            since: now,
            patience: Duration::from_secs(7),
        };
        assert_eq!(pace.remaining(&other, now).as_secs(), 7);
    }
}
