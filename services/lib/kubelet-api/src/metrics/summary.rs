//! Writes a reading as `/stats/summary`, which has rates of CPU use where providers give totals.

use std::collections::HashMap;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::reading::{PodReading, PodRef, Reading, Sample};

/// The shortest time that a rate is taken over, so that nothing is divided by zero.
const MIN_RATE_SECONDS: f64 = 1e-3;

/// One node's samples. A container's key is `UID/NAME`, a pod's is its UID, and the node's is "".
type Samples = HashMap<String, Sample>;

/// The samples of each node's last summary, from which the next one's rates are worked out.
#[derive(Default)]
pub struct LastSamples(Mutex<HashMap<String, Samples>>);

pub fn summary(reading: &Reading, last_samples: &LastSamples) -> Value {
    let name = &reading.node_name;
    let mut writer = StatsWriter {
        previous: last_samples.0.lock().remove(name).unwrap_or_default(),
        current: Samples::new(),
    };

    let mut pods = Vec::new();
    for (pod, usage) in &reading.pods {
        pods.push(writer.pod(pod, usage));
    }
    let mut node = json!({"nodeName": name});
    writer.add_usage(&mut node, String::new(), reading.node, None);

    last_samples.0.lock().insert(name.clone(), writer.current);
    json!({"node": node, "pods": pods})
}

/// Writes the parts of one summary, and collects their samples for the next.
struct StatsWriter {
    previous: Samples,
    current: Samples,
}

impl StatsWriter {
    fn pod(&mut self, pod: &PodRef, usage: &PodReading) -> Value {
        let mut containers = Vec::new();
        for (name, container) in &usage.containers {
            let mut stats = json!({"name": name, "startTime": container.started_at});
            let key = format!("{}/{name}", pod.uid);
            let started_at = Some(container.started_at);
            self.add_usage(&mut stats, key, container.sample, started_at);
            containers.push(stats);
        }

        let started_at = usage.started_at();
        let mut stats = json!({
            "podRef": {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid},
            "startTime": started_at,
            "containers": containers,
        });
        self.add_usage(&mut stats, pod.uid.clone(), usage.total(), started_at);
        stats
    }

    /// Adds `cpu` and `memory` to the stats of a container, a pod or the node.
    fn add_usage(
        &mut self,
        stats: &mut Value,
        key: String,
        sample: Sample,
        started_at: Option<Timestamp>,
    ) {
        // With no earlier sample of the same counter, the rate is the average since the start.
        let baseline = match self.previous.get(&key) {
            Some(previous) if precedes(previous, &sample) => Some(*previous),
            _ => started_at.map(Sample::zero_at),
        };
        stats["cpu"] = json!({
            "time": sample.time,
            "usageCoreNanoSeconds": sample.cpu_nanoseconds,
            "usageNanoCores": baseline.map(|baseline| nanocores(&baseline, &sample)),
        });
        stats["memory"] = json!({"time": sample.time, "workingSetBytes": sample.memory_bytes});
        self.current.insert(key, sample);
    }
}

/// False if time has not moved on, or if the counter has been reset, as by a restart.
fn precedes(earlier: &Sample, later: &Sample) -> bool {
    earlier.time < later.time && earlier.cpu_nanoseconds <= later.cpu_nanoseconds
}

fn nanocores(from: &Sample, to: &Sample) -> u64 {
    let used = (to.cpu_nanoseconds - from.cpu_nanoseconds) as f64;
    let seconds = from.time.duration_until(to.time).as_secs_f64();
    (used / seconds.max(MIN_RATE_SECONDS)) as u64
}
