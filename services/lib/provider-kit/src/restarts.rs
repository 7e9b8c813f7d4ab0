//! The kubelet's waits between a container's restarts.

use std::time::Duration;

use farnode_server::{Backoff, flags};

/// No wait at first, then `base`, doubling up to 30 times that. Running for 60 times `base` starts over.
pub struct CrashLoop {
    base: Duration,
    exits: u32,
}

impl CrashLoop {
    pub const BASE: Duration = Duration::from_secs(10);

    pub fn new(base: Duration) -> Self {
        Self { base, exits: 0 }
    }

    /// The wait before the next start, after a run of this length.
    pub fn after_run(&mut self, length: Duration) -> Duration {
        self.exits = if length >= self.base * 60 {
            1
        } else {
            self.exits.saturating_add(1)
        };
        match self.exits {
            1 => Duration::ZERO,
            exits => Backoff {
                first: self.base,
                longest: self.base * 30,
            }
            .after(exits - 1),
        }
    }

    /// Shows the wait in a container's status.
    pub fn show(wait: Duration, container: &mut farnode_proto::provider::ContainerStatus) {
        let message = format!(
            "back-off {} restarting container {}",
            flags::show(wait),
            container.name
        );
        container.wait("CrashLoopBackOff", message);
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
