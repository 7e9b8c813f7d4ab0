//! What to do next for a provider's copy of one object.

use std::time::{Duration, Instant};

use farnode_core::{Backoff, keys, non_empty, text};
use farnode_proto::provider::ObjectStatus;

/// The waits between two attempts at the same action.
pub const RETRY: Backoff = Backoff::from_millis(1000, 30_000);

/// How soon a copy that only looks unused is considered again.
const UNUSED_RECHECK: Duration = Duration::from_secs(2);

/// The state of a claim whose storage its provider once had, and no longer has.
pub const LOST: &str = "Lost";

/// What the cluster wants of a copy.
#[derive(Clone, Debug, PartialEq)]
pub enum WantedCopy {
    /// The original has not been loaded.
    Unknown,
    /// A copy with this digest.
    Present(String),
    /// The original is gone, or is not to be shared.
    Absent,
    /// No pod that sync knows of needs it.
    Unused,
    Storage(WantedStorage),
}

/// What the cluster wants of a claim's storage. Unlike other copies, it cannot be made again.
#[derive(Clone, Debug, PartialEq)]
pub struct WantedStorage {
    pub digest: String,
    /// The state that the claim shows in the cluster.
    pub recorded: Option<String>,
    /// The claim is bound, and a pod at the provider names it.
    pub used: bool,
    /// The claim is being deleted.
    pub deleted: bool,
    /// The claim is being deleted, and only our finalizer keeps it.
    pub released: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CopyAction {
    /// Send the original, which has this digest.
    Apply(String),
    Delete,
    /// Show this state on the claim.
    RecordState(String),
    /// Delete the claim's storage, and remove our finalizer.
    ReleaseClaim,
}

#[derive(Debug, PartialEq)]
pub enum CopyStep {
    /// The copy is as it should be.
    Rest,
    Wait(Duration),
    Do(CopyAction),
}

/// The last action, for as long as its effect has not been seen.
#[derive(Clone, Debug)]
pub struct CopyAttempt {
    pub action: CopyAction,
    /// How many times in a row it has been tried.
    pub count: u32,
    pub retry_at: Instant,
    pub error: Option<String>,
}

/// How far a copy has come, for a pod that needs it.
#[derive(Clone, Debug, PartialEq)]
pub enum CopyProgress {
    Done,
    Underway,
    /// The text says why the pod cannot have it.
    Blocked(String),
}

/// `listed` is the copy as its provider reports it. `has_unknown_pods` says whether the provider
/// may be running a pod whose needs sync does not know, and which may be using the copy.
pub fn next_step(
    wanted: &WantedCopy,
    listed: Option<&ObjectStatus>,
    attempt: Option<&CopyAttempt>,
    has_unknown_pods: impl FnOnce() -> bool,
    now: Instant,
) -> CopyStep {
    let Some(action) = needed_action(wanted, listed) else {
        return CopyStep::Rest;
    };
    if let Some(attempt) = attempt
        && attempt.action == action
        && now < attempt.retry_at
    {
        return CopyStep::Wait(attempt.retry_at - now);
    }
    if *wanted == WantedCopy::Unused && has_unknown_pods() {
        return CopyStep::Wait(UNUSED_RECHECK);
    }
    CopyStep::Do(action)
}

/// Whether a pod that needs the object may start.
pub fn progress(
    wanted: &WantedCopy,
    listed: Option<&ObjectStatus>,
    attempt: Option<&CopyAttempt>,
) -> CopyProgress {
    let attempt_at = |action: CopyAction| attempt.filter(|attempt| attempt.action == action);
    if let Some(action) = needed_action(wanted, listed) {
        return match attempt_at(action).and_then(|attempt| attempt.error.clone()) {
            Some(error) => CopyProgress::Blocked(error),
            None => CopyProgress::Underway,
        };
    }
    match wanted {
        // The provider still lists the copy, but has been told to delete it.
        WantedCopy::Present(_) if attempt_at(CopyAction::Delete).is_some() => {
            CopyProgress::Underway
        }
        WantedCopy::Storage(storage) if storage.deleted => {
            CopyProgress::Blocked("it is being deleted".to_owned())
        }
        WantedCopy::Storage(_) if listed.is_none() => CopyProgress::Blocked(format!(
            "its storage is gone from the provider. To go on with an empty disk, remove the \
             claim's annotation {}",
            keys::CLAIM_STATE
        )),
        _ => CopyProgress::Done,
    }
}

fn needed_action(wanted: &WantedCopy, listed: Option<&ObjectStatus>) -> Option<CopyAction> {
    match wanted {
        WantedCopy::Unknown => None,
        WantedCopy::Present(digest) => apply_if_different(digest, listed),
        WantedCopy::Absent | WantedCopy::Unused => listed.and(Some(CopyAction::Delete)),
        WantedCopy::Storage(storage) => needed_for_storage(storage, listed),
    }
}

fn apply_if_different(digest: &str, listed: Option<&ObjectStatus>) -> Option<CopyAction> {
    match listed {
        Some(listed) if listed.digest == digest => None,
        _ => Some(CopyAction::Apply(digest.to_owned())),
    }
}

fn needed_for_storage(wanted: &WantedStorage, listed: Option<&ObjectStatus>) -> Option<CopyAction> {
    if wanted.released {
        return Some(CopyAction::ReleaseClaim);
    }

    let state = match listed {
        Some(listed) => Some(reported_state(listed)),
        None if wanted.recorded.is_some() => Some(LOST.to_owned()),
        None => None,
    };
    if state != wanted.recorded {
        return state.map(CopyAction::RecordState);
    }

    // Storage that has gone is never made again, since it would be empty.
    let is_first_use = wanted.used && wanted.recorded.is_none();
    if wanted.deleted || !(listed.is_some() || is_first_use) {
        return None;
    }
    apply_if_different(&wanted.digest, listed)
}

/// The provider's word for the state of a claim's storage, made fit for an annotation.
fn reported_state(listed: &ObjectStatus) -> String {
    let word = text::one_line(text::clip(&listed.state, 63));
    non_empty(word).unwrap_or_else(|| "Pending".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(digest: &str, state: &str) -> ObjectStatus {
        ObjectStatus {
            key: String::new(),
            digest: digest.into(),
            state: state.into(),
            ..Default::default()
        }
    }

    #[test]
    fn nothing_is_deleted_in_doubt_and_a_repeat_waits() {
        let now = Instant::now();
        let copy = listed("a", "");
        let step = |wanted, attempt, doubt| next_step(&wanted, Some(&copy), attempt, || doubt, now);
        let present = |digest: &str| WantedCopy::Present(digest.into());

        assert_eq!(step(WantedCopy::Unknown, None, false), CopyStep::Rest);
        assert_eq!(
            step(WantedCopy::Unused, None, true),
            CopyStep::Wait(UNUSED_RECHECK)
        );
        assert_eq!(
            step(WantedCopy::Unused, None, false),
            CopyStep::Do(CopyAction::Delete)
        );
        assert_eq!(step(present("a"), None, false), CopyStep::Rest);

        let failed = CopyAttempt {
            action: CopyAction::Apply("b".into()),
            count: 1,
            retry_at: now + RETRY.first,
            error: Some("no".into()),
        };
        assert_eq!(
            step(present("b"), Some(&failed), false),
            CopyStep::Wait(RETRY.first)
        );
        assert_eq!(
            step(present("c"), Some(&failed), false),
            CopyStep::Do(CopyAction::Apply("c".into()))
        );
        assert_eq!(
            progress(&present("b"), Some(&copy), Some(&failed)),
            CopyProgress::Blocked("no".into())
        );
    }

    #[test]
    fn a_claim_is_made_once_and_ends_only_when_released() {
        for bits in 0..32 {
            let [is_listed, was_made, used, deleted, released] =
                [1, 2, 4, 8, 16].map(|bit| bits & bit != 0);
            let copy = is_listed.then(|| listed("d", "Bound"));
            let wanted = WantedCopy::Storage(WantedStorage {
                digest: "d".into(),
                recorded: was_made.then(|| "Bound".to_owned()),
                used,
                deleted,
                released,
            });

            let action = needed_action(&wanted, copy.as_ref());
            assert_eq!(
                action == Some(CopyAction::ReleaseClaim),
                released,
                "{wanted:?}"
            );
            assert_ne!(action, Some(CopyAction::Delete));
            assert_eq!(
                matches!(action, Some(CopyAction::Apply(_))),
                used && !(is_listed || was_made || deleted || released)
            );
            assert_eq!(
                progress(&wanted, copy.as_ref(), None) == CopyProgress::Done,
                is_listed && was_made && !deleted && !released
            );
        }
    }
}
