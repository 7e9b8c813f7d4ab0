//! The parts of a pod's revision that the remote has refused, while it took the rest.
//!
//! The revision is echoed all the same, and the status says what is missing. So that nothing is
//! lost, sync is asked for the pod again from time to time, and by the next process at once.

use std::collections::BTreeMap;

use farnode_core::Backoff;
use farnode_proto::provider::{PodStatus, ResizeProblem};
use jiff::Timestamp;

/// The waits between attempts. What the remote refuses is seldom allowed a moment later.
const RETRY: Backoff = Backoff::from_millis(1000, 60_000);

#[derive(Clone, Default, PartialEq)]
pub struct UnappliedChanges {
    pub resize: Option<ResizeProblem>,
    /// Why each ephemeral container is not in the copy, by its name.
    pub containers: BTreeMap<String, String>,
}

impl UnappliedChanges {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Says in the status what the copy lacks, and why.
    pub fn show(&self, status: &mut PodStatus) {
        if self.resize.is_some() {
            status.resize_problem.clone_from(&self.resize);
        }
        for container in &mut status.containers {
            if let Some(why) = self.containers.get(&container.name) {
                container.wait("CreateContainerError", why.clone());
            }
        }
    }
}

/// When sync is next asked for a pod whose copy lacks a part of it.
#[derive(Clone, Copy)]
pub struct ResendSchedule {
    attempts: u32,
    pub due: Timestamp,
}

impl ResendSchedule {
    /// The schedule after one more attempt that has left something undone.
    pub fn after(earlier: Option<Self>, now: Timestamp) -> Self {
        let attempts = earlier.map_or(1, |earlier| earlier.attempts.saturating_add(1));
        Self {
            attempts,
            due: now + RETRY.after(attempts),
        }
    }
}
