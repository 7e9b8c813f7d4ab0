//! The kubelet's waits between a container's restarts.

use std::time::Duration;

use farnode_core::{Backoff, duration};
use farnode_proto::provider::ContainerStatus;

/// The back-off of one container. Its first restart is immediate. The second waits `base`, and each
/// further one twice as long, up to 30 times `base`. A run that lasts 60 times `base` resets it.
#[derive(Clone, Debug)]
pub struct CrashLoop {
    base: Duration,
    exits: u32,
}

impl CrashLoop {
    /// A kubelet's first wait.
    pub const BASE: Duration = Duration::from_secs(10);

    /// The back-off of a container that has not run yet.
    pub fn new(base: Duration) -> Self {
        Self { base, exits: 0 }
    }

    /// Counts an exit after a run of this length, and returns the wait before the next start.
    pub fn after_run(&mut self, length: Duration) -> Duration {
        if length >= self.base * 60 {
            self.exits = 0;
        }
        self.exits = self.exits.saturating_add(1);
        match self.exits {
            1 => Duration::ZERO,
            exits => kubelet_backoff(self.base).after(exits - 1),
        }
    }

    /// Shows the wait in a container's status.
    pub fn show(wait: Duration, container: &mut ContainerStatus) {
        container.wait(CRASH_LOOP_REASON, crash_loop_message(wait, &container.name));
    }
}

pub(crate) const CRASH_LOOP_REASON: &str = "CrashLoopBackOff";

pub(crate) fn crash_loop_message(wait: Duration, container: &str) -> String {
    format!(
        "back-off {} restarting container {container}",
        duration::show(wait)
    )
}

/// A kubelet spaces out restarts and failed pulls alike.
pub(crate) fn kubelet_backoff(base: Duration) -> Backoff {
    Backoff {
        first: base,
        longest: base * 30,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_are_the_kubelets() {
        let mut crashes = CrashLoop::new(CrashLoop::BASE);
        let waits = [1, 1, 1, 1, 1, 1, 1, 1, 600, 1]
            .map(|ran| crashes.after_run(Duration::from_secs(ran)).as_secs());
        assert_eq!(waits, [0, 10, 20, 40, 80, 160, 300, 300, 0, 10]);
    }
}
