//! Records the Events that a pod is owed.

use farnode_kube::events::{Recorder, about};
use k8s_openapi::api::core::v1::Pod;

use crate::core::{events::OwedEvent, notice::Notice};

/// Each provider has its own, so that a flood of Events drops only that provider's.
#[derive(Clone)]
pub struct PodEvents(pub Recorder);

impl PodEvents {
    pub fn record(&self, pod: &Pod, events: Vec<OwedEvent>) {
        for event in events {
            if event.warning {
                self.0.warning(about(pod), &event.reason, &event.message);
            } else {
                self.0.routine(about(pod), &event.reason, &event.message);
            }
        }
    }

    pub fn warn(&self, pod: &Pod, notice: &Notice) {
        self.0.warning(about(pod), &notice.reason, &notice.message);
    }
}
