//! Waits between the attempts at one thing.

use farnode_core::Backoff;

/// The waits between attempts. They are short, because a spot instance has two minutes.
const RETRY: Backoff = Backoff::from_millis(250, 5000);

#[derive(Default)]
pub struct RetryPacer {
    failures: u32,
}

impl RetryPacer {
    /// Waits longer each time.
    pub async fn pause(&mut self) {
        self.failures = self.failures.saturating_add(1);
        tokio::time::sleep(RETRY.jittered(self.failures)).await;
    }

    /// Logs why an attempt failed, and pauses.
    pub async fn after_failure(&mut self, problem: impl std::fmt::Display) {
        tracing::warn!("{problem}; trying again");
        self.pause().await;
    }
}
