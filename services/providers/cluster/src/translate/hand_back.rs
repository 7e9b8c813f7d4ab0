//! When a pod that finds no place in the remote is *handed back*: failed at home, so that its
//! controller replaces it.
//!
//! The scheduler may well choose the same node for the replacement. So each generation of one
//! controller's pods waits longer than the last.

use std::{collections::HashMap, time::Duration};

use farnode_core::{Backoff, duration};
use jiff::Timestamp;

/// The least that each generation after the first waits.
const GENERATION_BACKOFF: Backoff = Backoff::from_millis(10_000, 300_000);

/// A controller that has had no pod handed back for this long starts afresh.
const FORGET_AFTER: Duration = Duration::from_secs(1800);

/// A pod that has found no place in the remote.
pub struct UnplacedPod<'a> {
    /// The UID of its controller at home.
    pub controller: Option<&'a str>,
    pub waiting_since: Timestamp,
    /// How long it waits if no back-off applies. This is zero for a pod that fits no node.
    pub timeout: Duration,
}

impl UnplacedPod<'_> {
    /// Tells the pod's owner why it is handed back. `cause` is what the remote said.
    pub fn hand_back_message(&self, cause: Option<&str>) -> String {
        let why = if self.timeout.is_zero() {
            "it fits no single node of the remote cluster".to_owned()
        } else {
            let timeout = duration::show(self.timeout);
            format!("it found no place in the remote cluster for {timeout}")
        };
        match cause {
            Some(cause) => format!("the pod is handed back: {why} ({cause})"),
            None => format!("the pod is handed back: {why}"),
        }
    }
}

/// What has been handed back lately, by the UID of the controller.
#[derive(Default)]
pub struct HandBackHistory(HashMap<String, HandedBackGenerations>);

struct HandedBackGenerations {
    count: u32,
    /// When the first pod of the latest generation was handed back. A pod that was already waiting
    /// then belongs to that generation.
    latest_at: Timestamp,
}

impl HandedBackGenerations {
    fn are_recent(&self, now: Timestamp) -> bool {
        now < self.latest_at + FORGET_AFTER
    }

    /// How many of these generations came before the pod's own.
    fn before(&self, pod: &UnplacedPod) -> u32 {
        if pod.waiting_since < self.latest_at {
            self.count - 1
        } else {
            self.count
        }
    }
}

impl HandBackHistory {
    /// How much longer the pod waits. Zero means that it is due to be handed back.
    pub fn remaining_wait(&self, pod: &UnplacedPod, now: Timestamp) -> Duration {
        let earlier_generations = pod
            .controller
            .and_then(|controller| self.0.get(controller))
            .filter(|generations| generations.are_recent(now))
            .map_or(0, |generations| generations.before(pod));
        let wait = match earlier_generations {
            0 => pod.timeout,
            earlier => GENERATION_BACKOFF.after(earlier).max(pod.timeout),
        };
        Duration::try_from(now.duration_until(pod.waiting_since + wait)).unwrap_or_default()
    }

    /// Records that the pod is handed back.
    pub fn record(&mut self, pod: &UnplacedPod, now: Timestamp) {
        self.0.retain(|_, generations| generations.are_recent(now));
        let Some(controller) = pod.controller else {
            return;
        };
        let none_yet = HandedBackGenerations {
            count: 0,
            latest_at: pod.waiting_since,
        };
        let generations = self.0.entry(controller.to_owned()).or_insert(none_yet);
        if pod.waiting_since >= generations.latest_at {
            generations.count = generations.count.saturating_add(1);
            generations.latest_at = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_generation_waits_longer_and_its_pods_wait_alike() {
        let mut history = HandBackHistory::default();
        let mut now = Timestamp::UNIX_EPOCH;
        let mut waits = Vec::new();
        for _generation in 0..8 {
            let pod = UnplacedPod {
                controller: Some("rs"),
                waiting_since: now,
                timeout: Duration::ZERO,
            };
            let wait = history.remaining_wait(&pod, now);
            waits.push(wait.as_secs());
            now += wait + Duration::from_millis(1);
            for _replica in 0..3 {
                assert_eq!(history.remaining_wait(&pod, now), Duration::ZERO);
                history.record(&pod, now);
            }
        }
        assert_eq!(waits, [0, 10, 20, 40, 80, 160, 300, 300]);

        let of_another_controller = UnplacedPod {
            controller: Some("job"),
            waiting_since: now,
            timeout: Duration::from_secs(7),
        };
        assert_eq!(
            history
                .remaining_wait(&of_another_controller, now)
                .as_secs(),
            7
        );
    }
}
