//! What containers use, read from the remote's metrics API or from a kubelet's summary.

use std::collections::{HashMap, HashSet};

use farnode_core::quantity::Amount;
use farnode_proto::{
    provider::{ContainerStats, Usage},
    time::from_timestamp,
};
use jiff::Timestamp;
use serde_json::Value;

use super::{
    json::{items, text},
    origin::RemoteName,
};

/// By the remote pod and the container's name.
pub type UsageByContainer = HashMap<(RemoteName, String), Usage>;

/// Reads a list from the metrics API. That gives CPU as a rate and the contract wants a total, so
/// each rate is added to the container's `earlier` total for the time since then.
pub fn from_metrics(list: &Value, earlier: &UsageByContainer) -> UsageByContainer {
    let mut totals = UsageByContainer::new();
    for pod in items(&list["items"]) {
        let Ok(time) = text(&pod["timestamp"]).parse::<Timestamp>() else {
            continue;
        };
        for container in items(&pod["containers"]) {
            let key = container_key(&pod["metadata"], container);
            if let Some(total) = accumulate(&container["usage"], time, earlier.get(&key)) {
                totals.insert(key, total);
            }
        }
    }
    totals
}

/// Reads a kubelet's `/stats/summary`, which already has totals.
pub fn from_summary(summary: &Value) -> UsageByContainer {
    let mut totals = UsageByContainer::new();
    for pod in items(&summary["pods"]) {
        for container in items(&pod["containers"]) {
            if let Some(usage) = summary_usage(container) {
                totals.insert(container_key(&pod["podRef"], container), usage);
            }
        }
    }
    totals
}

/// Adds up what the containers on one of our nodes use. The CPU time of a container that has ended
/// stays in the total, since metrics-server rejects a node whose counter falls.
#[derive(Default)]
pub struct NodeUsageCounter {
    cpu_nanoseconds: u64,
    /// Each container's CPU time as last read, by its pod's UID and its name.
    counted: HashMap<(String, String), u64>,
}

impl NodeUsageCounter {
    /// Takes in a reading, and returns the node's usage. A container of one of the `live_pods` is
    /// remembered even if this reading lacks it, or it would be counted again.
    pub fn add(&mut self, containers: &[ContainerStats], live_pods: &HashSet<&str>) -> Usage {
        self.counted
            .retain(|(uid, _), _| live_pods.contains(uid.as_str()));
        let mut memory_bytes = 0_u64;
        for container in containers {
            let usage = container.usage.unwrap_or_default();
            let key = (container.uid.clone(), container.name.clone());
            let earlier = self.counted.insert(key, usage.cpu_nanoseconds).unwrap_or(0);
            // The counter of a container that has restarted begins again at zero.
            let used = usage
                .cpu_nanoseconds
                .checked_sub(earlier)
                .unwrap_or(usage.cpu_nanoseconds);
            self.cpu_nanoseconds = self.cpu_nanoseconds.saturating_add(used);
            memory_bytes = memory_bytes.saturating_add(usage.memory_bytes);
        }
        // metrics-server discards a reading with a zero in it, as that of an empty node would be.
        Usage {
            time: None,
            cpu_nanoseconds: self.cpu_nanoseconds.max(1),
            memory_bytes: memory_bytes.max(1),
        }
    }
}

fn container_key(pod_ref: &Value, container: &Value) -> (RemoteName, String) {
    let pod = RemoteName::new(text(&pod_ref["namespace"]), text(&pod_ref["name"]));
    (pod, text(&container["name"]).to_owned())
}

fn accumulate(rates: &Value, time: Timestamp, earlier: Option<&Usage>) -> Option<Usage> {
    let nanocores = nanocores(rates["cpu"].as_str()?)?;
    let memory: Amount = rates["memory"].as_str()?.parse().ok()?;

    // The first reading has no interval to multiply by, so its total is the least above zero.
    let mut cpu_nanoseconds = 1;
    if let Some(earlier) = earlier
        && let Some(then) = earlier.time
    {
        let seconds = (time.as_second() - then.seconds).max(0);
        let used = (nanocores * seconds as f64) as u64;
        cpu_nanoseconds = earlier.cpu_nanoseconds.saturating_add(used);
    }
    Some(Usage {
        time: Some(from_timestamp(time)),
        cpu_nanoseconds,
        memory_bytes: memory.in_units_of(Amount::ONE).try_into().ok()?,
    })
}

/// The metrics API usually gives nanocores, for which an [`Amount`] is too coarse.
fn nanocores(quantity: &str) -> Option<f64> {
    if let Some(count) = quantity.strip_suffix('n')
        && let Ok(count) = count.parse()
    {
        return Some(count);
    }
    let cores: Amount = quantity.parse().ok()?;
    Some(cores.millis() as f64 * 1e6)
}

fn summary_usage(container: &Value) -> Option<Usage> {
    let time = text(&container["cpu"]["time"]).parse().ok();
    Some(Usage {
        time: time.map(from_timestamp),
        cpu_nanoseconds: container["cpu"]["usageCoreNanoSeconds"].as_u64()?,
        memory_bytes: container["memory"]["workingSetBytes"].as_u64()?,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_nodes_counter_keeps_what_ended_or_restarted_containers_have_used() {
        let mut counter = NodeUsageCounter::default();
        let mut total_after = |live: &[&str], readings: &[(&str, u64)]| {
            let stats = readings
                .iter()
                .map(|&(uid, cpu_nanoseconds)| ContainerStats {
                    uid: uid.to_owned(),
                    usage: Some(Usage {
                        cpu_nanoseconds,
                        ..Default::default()
                    }),
                    ..Default::default()
                });
            let live = live.iter().copied().collect();
            counter.add(&Vec::from_iter(stats), &live).cpu_nanoseconds
        };
        assert_eq!(total_after(&["a", "b"], &[("a", 100), ("b", 50)]), 150);
        assert_eq!(total_after(&["b"], &[("b", 60)]), 160);
        // Its kubelet does not answer once, and later it restarts.
        assert_eq!(total_after(&["b"], &[]), 160);
        assert_eq!(total_after(&["b"], &[("b", 70)]), 170);
        assert_eq!(total_after(&["b"], &[("b", 5)]), 175);
    }

    #[test]
    fn rates_add_up_to_a_total_that_never_falls() {
        let mut totals = UsageByContainer::new();
        for (second, rate, expected) in [
            (10, "5n", 1),
            (20, "250m", 2_500_000_001),
            (20, "1", 2_500_000_001),
            (22, "7n", 2_500_000_015),
        ] {
            let pod = json!({
                "timestamp": format!("2030-01-01T00:00:{second}Z"),
                "containers": [{"name": "c", "usage": {"cpu": rate, "memory": "1Ki"}}],
            });
            totals = from_metrics(&json!({"items": [pod]}), &totals);

            let usage = totals.values().next().unwrap();
            assert_eq!(usage.cpu_nanoseconds, expected);
            assert_eq!(usage.memory_bytes, 1024);
        }
    }
}
