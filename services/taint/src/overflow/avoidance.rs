//! Which providers and nodes are passed over for a while, so that no pod goes round in circles.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_core::{Backoff, duration::later};
use farnode_rules::nodes::{is_node_ready, provider_of};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

/// Failures count as repeats until there has been none for this many times the first wait.
const MEMORY: u32 = 128;

/// The waits after repeated failures of one thing.
pub struct FailureStreak {
    failures: u32,
    pub until: Timestamp,
}

impl FailureStreak {
    /// The streak after a failure. Failures during a wait began before it, so they add nothing.
    pub fn after(earlier: Option<Self>, failed_at: Timestamp, first_wait: Duration) -> Self {
        let failures = match earlier {
            Some(earlier) if failed_at < earlier.until => return earlier,
            Some(earlier) if !earlier.is_forgotten(failed_at, first_wait) => earlier.failures + 1,
            _ => 1,
        };
        let backoff = Backoff {
            first: first_wait,
            longest: first_wait * 64,
        };
        Self {
            failures,
            until: later(failed_at, backoff.after(failures)),
        }
    }

    fn is_forgotten(&self, now: Timestamp, first_wait: Duration) -> bool {
        now >= later(self.until, first_wait * MEMORY)
    }
}

pub struct Avoidance {
    first_wait: Duration,
    /// By namespace and provider, so that one tenant's odd pod costs no other a provider.
    providers: HashMap<(String, String), FailureStreak>,
    /// By the node's name.
    outages: HashMap<String, FailureStreak>,
    was_ready: HashMap<String, bool>,
    /// The time, the namespace and the node of each pod that has not been counted yet.
    handed_back: Vec<(Timestamp, String, String)>,
}

impl Avoidance {
    pub fn new(first_wait: Duration) -> Self {
        Self {
            first_wait,
            providers: HashMap::new(),
            outages: HashMap::new(),
            was_ready: HashMap::new(),
            handed_back: Vec::new(),
        }
    }

    /// Notes a pod that came back from this node. It counts at the next [`Avoidance::note_nodes`],
    /// which knows the node's provider.
    pub fn note_handed_back(&mut self, namespace: &str, node: &str, at: Timestamp) {
        self.handed_back
            .push((at, namespace.to_owned(), node.to_owned()));
    }

    /// Takes in the providers' nodes, and forgets what is long past.
    pub fn note_nodes(&mut self, nodes: &[Arc<Node>], now: Timestamp) {
        self.handed_back.sort();
        for (at, namespace, node) in self.handed_back.drain(..) {
            let node = nodes
                .iter()
                .find(|it| it.metadata.name.as_ref() == Some(&node));
            if let Some(provider) = node.and_then(|node| provider_of(node)) {
                let key = (namespace, provider.to_owned());
                let streak = FailureStreak::after(self.providers.remove(&key), at, self.first_wait);
                self.providers.insert(key, streak);
            }
        }

        let is_ready: HashMap<_, _> = nodes
            .iter()
            .map(|node| (node.name_any(), is_node_ready(node)))
            .collect();
        for (name, is_ready) in &is_ready {
            if !is_ready && self.was_ready.get(name) == Some(&true) {
                let streak = FailureStreak::after(self.outages.remove(name), now, self.first_wait);
                self.outages.insert(name.clone(), streak);
            }
        }
        self.was_ready = is_ready;

        let first_wait = self.first_wait;
        self.outages
            .retain(|_, streak| !streak.is_forgotten(now, first_wait));
        self.providers
            .retain(|_, streak| !streak.is_forgotten(now, first_wait));
    }

    pub fn avoids_provider(&self, namespace: &str, provider: &str, now: Timestamp) -> bool {
        let streak = self
            .providers
            .get(&(namespace.to_owned(), provider.to_owned()));
        streak.is_some_and(|streak| now < streak.until)
    }

    pub fn avoids_node(&self, name: &str, now: Timestamp) -> bool {
        self.outages
            .get(name)
            .is_some_and(|streak| now < streak.until)
    }

    /// When the next of the waits ends.
    pub fn next_end(&self, now: Timestamp) -> Option<Timestamp> {
        let streaks = self.providers.values().chain(self.outages.values());
        streaks
            .map(|streak| streak.until)
            .filter(|until| *until > now)
            .min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn node(is_ready: bool) -> Arc<Node> {
        let ready = if is_ready { "True" } else { "False" };
        let node = serde_json::json!({
            "metadata": {"name": "node", "labels": {farnode_core::keys::PROVIDER: "p"}},
            "status": {"conditions": [{"type": "Ready", "status": ready}]},
        });
        Arc::new(serde_json::from_value(node).unwrap())
    }

    #[test]
    fn repeats_double_the_wait_but_a_burst_counts_once() {
        let mut avoidance = Avoidance::new(Duration::from_secs(30));
        for (failed_at, until) in [(0, 30), (10, 30), (40, 100), (100, 220), (90_000, 90_030)] {
            avoidance.note_handed_back("n", "node", at(failed_at));
            avoidance.note_nodes(&[node(true)], at(failed_at));
            assert_eq!(avoidance.next_end(at(failed_at)), Some(at(until)));
            assert!(!avoidance.avoids_provider("other", "p", at(failed_at)));
        }
    }

    #[test]
    fn a_node_that_flaps_is_avoided_though_it_is_ready_again_but_a_new_one_is_not() {
        let mut avoidance = Avoidance::new(Duration::from_secs(30));
        for (second, is_ready, is_avoided) in [
            (0, false, false),
            (1, true, false),
            (2, false, true),
            (3, true, true),
            (32, true, false),
        ] {
            avoidance.note_nodes(&[node(is_ready)], at(second));
            assert_eq!(
                avoidance.avoids_node("node", at(second)),
                is_avoided,
                "{second}"
            );
        }
    }
}
