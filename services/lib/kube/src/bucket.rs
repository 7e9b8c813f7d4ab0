//! A token bucket that hands out waits, so that a retry can be scheduled without holding a worker.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A token bucket. It begins full.
///
/// It counts no tokens. It keeps only the time at which it will be full again, which each token
/// that is taken moves one interval later.
pub struct Bucket {
    interval: Duration,
    /// How far `full_at` may run ahead of the clock before callers wait.
    burst: Duration,
    full_at: Mutex<Instant>,
}

impl Bucket {
    /// A bucket that gains one token each `interval`, and holds up to `burst` of them.
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self {
            interval,
            burst: interval * burst,
            full_at: Mutex::new(Instant::now()),
        }
    }

    /// A bucket that gains `rate` tokens a second, and at least one.
    pub fn per_second(rate: u32, burst: u32) -> Self {
        Self::new(Duration::from_secs(1) / rate.max(1), burst)
    }

    /// Takes a token, perhaps a future one, and returns how long to wait before using it.
    pub fn reserve(&self) -> Duration {
        let now = Instant::now();
        let mut full_at = self.full_at.lock();
        *full_at = now.max(*full_at) + self.interval;
        (*full_at - now).saturating_sub(self.burst)
    }

    /// Takes a token if one is there now, and returns whether it did.
    pub fn try_take(&self) -> bool {
        let now = Instant::now();
        let mut full_at = self.full_at.lock();
        let next = now.max(*full_at) + self.interval;
        let available = next - now <= self.burst;
        if available {
            *full_at = next;
        }
        available
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_burst_is_free_and_the_rest_is_paced() {
        let bucket = Bucket::per_second(10, 2);
        assert_eq!(
            [(); 4].map(|()| bucket.reserve().as_millis()),
            [0, 0, 100, 200]
        );
        assert!(!bucket.try_take());
        tokio::time::advance(Duration::from_secs(60)).await;
        assert_eq!([(); 3].map(|()| bucket.try_take()), [true, true, false]);
    }
}
