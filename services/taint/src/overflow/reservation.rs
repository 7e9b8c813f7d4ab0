//! A *reservation* holds a pod's share of its namespace's limit and of a node, from the sending of
//! its grant until the watches show what came of that.

use std::time::Duration;

use farnode_clients::reflector::ObjectName;
use farnode_core::duration::later;
use farnode_kube::ApiError;
use farnode_rules::resources::Amounts;
use jiff::Timestamp;

/// How long a watch that works may take to bring a change.
const WATCH_DELAY: Duration = Duration::from_secs(5);

/// A request that got no answer may be carried out for this long: the API server's own timeout, and
/// a margin.
const UNANSWERED_TIME: Duration = Duration::from_secs(70);

pub struct GrantReservation {
    pub pod: ObjectName,
    /// The version of the pod that the patch can land on.
    pub version: String,
    pub provider: String,
    pub node: String,
    pub requests: Amounts,
    pub progress: GrantProgress,
    /// Whatever its progress, it is kept until then, since a watch may have news of it.
    pub kept_until: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GrantProgress {
    Sending,
    /// The API server has stored the grant, and our watch has yet to show it.
    Accepted,
    /// The watch has shown the grant. The scheduler has yet to bind the pod.
    Seen,
    /// The last attempt failed. It may have landed all the same, or an earlier one.
    Failed,
}

/// Whether the API server will not have this patch, however often it is sent.
pub fn is_rejection(error: &ApiError) -> bool {
    matches!(error.code, Some(400 | 403 | 413 | 422))
}

impl GrantReservation {
    pub fn note_seen(&mut self, now: Timestamp) {
        self.progress = GrantProgress::Seen;
        self.kept_until = later(now, WATCH_DELAY);
    }

    pub fn note_answer(&mut self, answer: &Result<(), ApiError>, now: Timestamp) {
        if self.progress == GrantProgress::Seen {
            return;
        }
        let Err(error) = answer else {
            self.progress = GrantProgress::Accepted;
            return;
        };
        let doubt = if is_rejection(error) || error.is(429) {
            Duration::ZERO
        } else if error.is(404) || error.is(409) {
            // What got there first may be the last leader's grant.
            WATCH_DELAY
        } else {
            UNANSWERED_TIME
        };
        self.progress = GrantProgress::Failed;
        self.kept_until = self.kept_until.max(later(now, doubt));
    }

    pub fn is_needed(&self, awaits_scheduler: bool, now: Timestamp) -> bool {
        match self.progress {
            GrantProgress::Sending | GrantProgress::Accepted => true,
            GrantProgress::Seen => awaits_scheduler || now < self.kept_until,
            GrantProgress::Failed => now < self.kept_until,
        }
    }
}
