//! The time for which this process may act as the leader.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::Poll,
    time::{Duration, SystemTime},
};

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

/// The time for which this process may act as the leader, with that leadership's fencing token.
/// Clones share it.
///
/// A step of the wall clock can make a term lapse. The next renewal of the Lease then proves that
/// nobody else has led, and all that waited goes on.
///
/// The default lasts for ever with token 0, for a service that runs without an election.
#[derive(Clone)]
pub struct Term {
    /// `None` for the default.
    bounds: Option<watch::Sender<TermBounds>>,
    wall_clock: Arc<dyn Fn() -> SystemTime + Send + Sync>,
}

#[derive(Clone, Copy)]
struct TermBounds {
    token: u64,
    end: TermEnd,
}

/// One moment by two clocks, because the monotonic clock stands still while a machine is suspended.
/// The earlier of the two counts.
#[derive(Clone, Copy)]
pub(crate) struct TermEnd {
    monotonic: Instant,
    wall: SystemTime,
}

impl Default for Term {
    fn default() -> Self {
        Self {
            bounds: None,
            wall_clock: Arc::new(SystemTime::now),
        }
    }
}

impl Term {
    /// A term that an election has yet to grant.
    pub(crate) fn not_begun(wall_clock: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        let end = TermEnd {
            monotonic: Instant::now(),
            wall: SystemTime::UNIX_EPOCH,
        };
        Self {
            bounds: Some(watch::Sender::new(TermBounds { token: 0, end })),
            wall_clock: Arc::new(wall_clock),
        }
    }

    /// The moment that is `duration` from now.
    pub(crate) fn end_after(&self, duration: Duration) -> TermEnd {
        TermEnd {
            monotonic: Instant::now() + duration,
            wall: (self.wall_clock)() + duration,
        }
    }

    /// Begins or extends the term. The default term is never changed.
    pub(crate) fn set(&self, token: u64, end: TermEnd) {
        if let Some(bounds) = &self.bounds {
            bounds.send_replace(TermBounds { token, end });
        }
    }

    pub(crate) fn end_now(&self) {
        self.set(0, self.end_after(Duration::ZERO));
    }

    /// Returns once the term has run out without being extended.
    pub(crate) async fn expired(&self) {
        loop {
            let left = self.time_left();
            if left.is_zero() {
                return;
            }
            sleep(left).await;
        }
    }

    fn time_left(&self) -> Duration {
        match &self.bounds {
            Some(bounds) => self.time_until(bounds.borrow().end),
            None => Duration::MAX,
        }
    }

    fn time_until(&self, end: TermEnd) -> Duration {
        let by_wall_clock = end.wall.duration_since((self.wall_clock)());
        let by_monotonic_clock = end.monotonic.saturating_duration_since(Instant::now());
        by_monotonic_clock.min(by_wall_clock.unwrap_or_default())
    }

    /// The fencing token. Outside the term this waits for a renewal, which may never come.
    ///
    /// Ask for it right before each action: a process that wakes from a freeze may run any task
    /// before the one that notices that the term is over.
    pub async fn token(&self) -> u64 {
        let Some(bounds) = &self.bounds else {
            return 0;
        };
        let mut renewals = bounds.subscribe();
        loop {
            let TermBounds { token, end } = *renewals.borrow_and_update();
            if !self.time_until(end).is_zero() {
                return token;
            }
            // This cannot fail, since `self` holds a sender.
            let _ = renewals.changed().await;
        }
    }

    /// Does the work, but polls it only within the term.
    pub(crate) async fn confine<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            let until_lapse = poll_fn(|context| {
                if self.time_left().is_zero() {
                    return Poll::Ready(None);
                }
                work.as_mut().poll(context).map(Some)
            });
            if let Some(result) = until_lapse.await {
                return result;
            }
            self.token().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn nothing_gets_a_token_outside_the_term() {
        assert_eq!(Term::default().token().now_or_never(), Some(0));
        let term = Term::not_begun(SystemTime::now);
        assert_eq!(term.token().now_or_never(), None);
        term.set(7, term.end_after(Duration::from_secs(600)));
        assert_eq!(term.token().now_or_never(), Some(7));
        tokio::time::advance(Duration::from_secs(600)).await;
        assert_eq!(term.token().now_or_never(), None);
    }
}
