//! How often each probe of a pod has passed and failed, over all runs of its container.

use std::collections::BTreeMap;

use farnode_proto::provider::ProbeCount;
use parking_lot::Mutex;

/// The counts, by the container's name and the probe's type.
#[derive(Default)]
pub struct ProbeCounter(Mutex<BTreeMap<(String, &'static str), ProbeCount>>);

impl ProbeCounter {
    /// Counts one check.
    pub fn count(&self, container: &str, probe_type: &'static str, passed: bool) {
        let mut counts = self.0.lock();
        let entry = counts.entry((container.to_owned(), probe_type));
        let count = entry.or_insert_with(|| ProbeCount {
            container: container.to_owned(),
            probe_type: probe_type.to_owned(),
            ..Default::default()
        });
        if passed {
            count.successes += 1;
        } else {
            count.failures += 1;
        }
    }

    /// Every probe that has been checked. The pod's UID is not filled in.
    pub fn all(&self) -> Vec<ProbeCount> {
        self.0.lock().values().cloned().collect()
    }
}
