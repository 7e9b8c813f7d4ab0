//! Tells people, in Events, why their pods do not overflow.

use std::time::Duration;

use farnode_clients::reflector::ObjectName;
use farnode_core::duration::later;
use farnode_kube::{
    Bucket,
    events::{self, Recorder},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::index::OverflowIndex;

/// Kubernetes deletes an Event after an hour.
const REPEAT_AFTER: Duration = Duration::from_secs(30 * 60);

const STAYS_REASON: &str = "NotOverflowed";

pub struct OverflowAnnouncer<'a> {
    events: &'a Recorder,
    /// The recorder drops what its queue cannot hold, so a burst of pods is told bit by bit.
    pace: Bucket,
}

fn is_recent(announced_at: Timestamp) -> bool {
    Timestamp::now() < later(announced_at, REPEAT_AFTER)
}

impl<'a> OverflowAnnouncer<'a> {
    pub fn new(events: &'a Recorder) -> Self {
        Self {
            events,
            pace: Bucket::per_second(20, 200),
        }
    }

    /// Tells each Namespace what is wrong with its annotations.
    pub fn mistakes(&self, index: &mut OverflowIndex) {
        for (namespace, entry) in &mut index.namespaces {
            if let Err(error) = &entry.policy
                && !entry.announced_at.is_some_and(is_recent)
            {
                entry.announced_at = Some(Timestamp::now());
                let message = format!("no pod overflows until this is corrected: {error}");
                tracing::warn!(namespace, "{message}");
                self.events
                    .warning(entry.about.clone(), "InvalidOverflow", &message);
            }
        }
    }

    /// Tells a pod why it stays, unless it has lately been told the same. Returns false if that has
    /// to wait.
    pub fn stay(&self, index: &mut OverflowIndex, name: &ObjectName, why: String) -> bool {
        let Some(waiting) = index.waiting.get_mut(name) else {
            return true;
        };
        let announced = &mut waiting.history.announced;
        if matches!(announced, Some((told, at)) if *told == why && is_recent(*at)) {
            return true;
        }
        if !self.pace.try_take() {
            return false;
        }
        let message = format!("the pod waits for room at home: {why}");
        self.events
            .warning(events::about(&waiting.pod), STAYS_REASON, &message);
        *announced = Some((why, Timestamp::now()));
        true
    }

    pub fn evicted(&self, pod: &Pod) {
        let message = "evicted, since its provider refuses it";
        self.events
            .warning(events::about(pod), STAYS_REASON, message);
    }
}
