//! What to do next for one object. Pure.

use std::time::Duration;

use farnode_kube::keys;
use farnode_proto::provider::ObjectStatus;
use farnode_server::{Backoff, text};
use tokio::time::Instant;

use super::Copied;

pub const RETRY: Backoff = Backoff::from_millis(1000, 30_000);

/// The state of a claim whose storage its provider once had, and no longer has.
pub const LOST: &str = "Lost";

/// What the cluster wants of a copy.
#[derive(Clone, Debug, PartialEq)]
pub enum Desire {
    Unknown,
    /// With this digest.
    Present(String),
    /// The original is gone, or is not to be shared.
    Absent,
    /// No pod that we know of needs it.
    Unused,
    Claim {
        digest: String,
        /// The state that the claim shows in the cluster.
        recorded: Option<String>,
        used: bool,
        deleted: bool,
        /// It is being deleted, and only our finalizer waits.
        released: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// With this digest.
    Apply(String),
    Delete,
    /// Show this state on the claim.
    Record(String),
    /// Delete the claim's storage, and let go of the claim.
    EndClaim,
}

/// The last action, for as long as its effect has not been seen.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub action: Action,
    pub count: u32,
    pub retry_at: Instant,
    pub error: Option<String>,
}

fn needed(desire: &Desire, held: Option<&ObjectStatus>) -> Option<Action> {
    let differs = |digest: &String| {
        held.is_none_or(|held| held.digest != *digest)
            .then(|| Action::Apply(digest.clone()))
    };
    match desire {
        Desire::Unknown => None,
        Desire::Present(digest) => differs(digest),
        Desire::Absent | Desire::Unused => held.map(|_| Action::Delete),
        Desire::Claim { released: true, .. } => Some(Action::EndClaim),
        Desire::Claim {
            digest,
            recorded,
            used,
            deleted,
            ..
        } => {
            let word = |held: &ObjectStatus| {
                Some(text::one_line(text::clip(&held.state, 63))).filter(|word| !word.is_empty())
            };
            let state = held
                .map(|held| word(held).unwrap_or_else(|| "Pending".to_owned()))
                .or(recorded.as_ref().map(|_| LOST.to_owned()));
            match state {
                Some(state) if Some(&state) != recorded.as_ref() => Some(Action::Record(state)),
                // Storage that has gone is never made again: it would be empty.
                Some(_) if held.is_none() => None,
                None if !used => None,
                _ => differs(digest).filter(|_| !deleted),
            }
        }
    }
}

/// The action that is due, or else how long until one is. `in_doubt` says whether the provider may be running a pod
/// whose needs we do not know.
pub fn next_step(
    desire: &Desire,
    held: Option<&ObjectStatus>,
    attempt: Option<&Attempt>,
    in_doubt: impl FnOnce() -> bool,
    now: Instant,
) -> Option<Result<Action, Duration>> {
    let action = needed(desire, held)?;
    Some(match attempt {
        Some(attempt) if attempt.action == action && now < attempt.retry_at => {
            Err(attempt.retry_at - now)
        }
        _ if *desire == Desire::Unused && in_doubt() => Err(RETRY.first * 2),
        _ => Ok(action),
    })
}

/// Whether a pod that needs the object may start.
pub fn progress(desire: &Desire, held: Option<&ObjectStatus>, attempt: Option<&Attempt>) -> Copied {
    match (needed(desire, held), desire) {
        (Some(action), _) => attempt
            .filter(|attempt| attempt.action == action)
            .and_then(|attempt| attempt.error.clone())
            .map_or(Copied::Soon, Copied::No),
        // What it lists may be on its way out.
        (None, Desire::Present(_))
            if attempt.is_some_and(|attempt| attempt.action == Action::Delete) =>
        {
            Copied::Soon
        }
        (None, Desire::Claim { deleted: true, .. }) => Copied::No("it is being deleted".to_owned()),
        (None, Desire::Claim { .. }) if held.is_none() => Copied::No(format!(
            "its storage is gone from the provider. To go on with an empty disk, remove the claim's annotation {}",
            keys::CLAIM_STATE
        )),
        (None, _) => Copied::Yes,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(digest: &str, state: &str) -> Option<ObjectStatus> {
        Some(ObjectStatus {
            key: String::new(),
            digest: digest.into(),
            state: state.into(),
        })
    }

    #[test]
    fn nothing_is_deleted_in_doubt_and_a_repeat_waits() {
        let (now, copy) = (Instant::now(), held("a", ""));
        let step =
            |desire, attempt, doubt| next_step(&desire, copy.as_ref(), attempt, || doubt, now);
        assert_eq!(step(Desire::Unknown, None, false), None);
        assert!(matches!(step(Desire::Unused, None, true), Some(Err(_))));
        assert_eq!(step(Desire::Unused, None, false), Some(Ok(Action::Delete)));
        assert_eq!(step(Desire::Present("a".into()), None, false), None);

        let failed = Attempt {
            action: Action::Apply("b".into()),
            count: 1,
            retry_at: now + RETRY.first,
            error: Some("no".into()),
        };
        assert_eq!(
            step(Desire::Present("b".into()), Some(&failed), false),
            Some(Err(RETRY.first))
        );
        assert_eq!(
            step(Desire::Present("c".into()), Some(&failed), false),
            Some(Ok(Action::Apply("c".into())))
        );
        assert_eq!(
            progress(&Desire::Present("b".into()), copy.as_ref(), Some(&failed)),
            Copied::No("no".into())
        );
    }

    #[test]
    fn a_claim_is_made_once_and_ends_only_when_released() {
        for bits in 0..32 {
            let [listed, was_made, used, deleted, released] =
                [1, 2, 4, 8, 16].map(|bit| bits & bit != 0);
            let (copy, recorded) = (
                held("d", "Bound").filter(|_| listed),
                was_made.then(|| "Bound".to_owned()),
            );
            let desire = Desire::Claim {
                digest: "d".into(),
                recorded,
                used,
                deleted,
                released,
            };
            let action = needed(&desire, copy.as_ref());
            assert_eq!(action == Some(Action::EndClaim), released, "{desire:?}");
            assert_ne!(action, Some(Action::Delete));
            assert_eq!(
                matches!(action, Some(Action::Apply(_))),
                used && !(listed || was_made || deleted || released)
            );
            assert_eq!(
                progress(&desire, copy.as_ref(), None) == Copied::Yes,
                listed && was_made && !deleted && !released
            );
        }
    }
}
