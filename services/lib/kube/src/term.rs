//! The time for which this process may act as the leader.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::time::Instant;

/// Clones share it. The default lasts for ever with token 0, for a service that runs without an election.
#[derive(Clone, Default)]
pub struct Term(Option<Arc<Mutex<Bounds>>>);

struct Bounds {
    token: u64,
    end: Instant,
    /// The monotonic clock stands still while a machine is suspended.
    wall_end: SystemTime,
}

impl Term {
    /// One that has not begun.
    pub(crate) fn elective() -> Self {
        Self(Some(Arc::new(Mutex::new(Bounds {
            token: 0,
            end: Instant::now(),
            wall_end: SystemTime::UNIX_EPOCH,
        }))))
    }

    pub(crate) fn set(&self, token: u64, end: Instant) {
        let wall_end = SystemTime::now() + end.saturating_duration_since(Instant::now());
        self.0.iter().for_each(|bounds| {
            *bounds.lock() = Bounds {
                token,
                end,
                wall_end,
            }
        });
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.0.as_ref().map_or(Duration::MAX, |bounds| {
            let bounds = bounds.lock();
            let by_wall = bounds
                .wall_end
                .duration_since(SystemTime::now())
                .unwrap_or_default();
            bounds
                .end
                .saturating_duration_since(Instant::now())
                .min(by_wall)
        })
    }

    /// The fencing token, to be asked for right before each action. Outside the term it never comes: a process that
    /// wakes from a freeze may run any task before the one that notices.
    pub async fn token(&self) -> u64 {
        if self.time_left().is_zero() {
            std::future::pending::<()>().await;
        }
        self.0.as_ref().map_or(0, |bounds| bounds.lock().token)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn nothing_gets_a_token_outside_the_term() {
        assert_eq!(Term::default().token().now_or_never(), Some(0));
        let term = Term::elective();
        assert_eq!(term.token().now_or_never(), None);
        term.set(7, Instant::now() + Duration::from_secs(600));
        assert_eq!(term.token().now_or_never(), Some(7));
        tokio::time::advance(Duration::from_secs(600)).await;
        assert_eq!(term.token().now_or_never(), None);
    }
}
