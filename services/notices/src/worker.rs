//! What the work on every notice shares.

use farnode_core::Backoff;

use crate::{aws::AwsClient, plan::NoticePolicy, taint::TaintCaller};

/// The waits between attempts. They are short, because a spot instance has two minutes.
const RETRY: Backoff = Backoff::from_millis(250, 5000);

pub struct NoticeWorker {
    pub aws: AwsClient,
    pub taint: TaintCaller,
    pub policy: NoticePolicy,
}

/// How the work on a notice ended. A message is deleted after any of these but `Unclaimed`.
///
/// A notice for several instances ends as the greatest of theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NoticeOutcome {
    /// It names nothing that is this cluster's to drain.
    Unclaimed,
    /// It asks for nothing, or no longer holds.
    Ignored,
    /// Requests for a drain were taken back.
    Withdrawn,
    /// The instance has no Node, or no longer has one.
    NoNode,
    Drained,
    /// The drain failed or was cancelled, or is no longer waited for.
    NotDrained,
}

impl NoticeOutcome {
    /// The outcome's label in logs and metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Unclaimed => "unclaimed",
            Self::Ignored => "ignored",
            Self::Withdrawn => "withdrawn",
            Self::NoNode => "no-node",
            Self::Drained => "drained",
            Self::NotDrained => "not-drained",
        }
    }
}

/// Spaces the attempts at one thing.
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
