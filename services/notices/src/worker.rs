//! What the work on every notice shares.

use crate::{aws::AwsClient, plan::NoticePolicy, taint::TaintCaller};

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
