//! Exponential waits between attempts.

use std::time::Duration;

/// Waits that double from `first` up to `longest`.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// The wait after the first failure.
    pub first: Duration,
    /// No wait is longer than this.
    pub longest: Duration,
}

impl Backoff {
    /// A back-off with both waits given in milliseconds.
    pub const fn from_millis(first: u64, longest: u64) -> Self {
        Self {
            first: Duration::from_millis(first),
            longest: Duration::from_millis(longest),
        }
    }

    /// The wait after this many failures in a row, counted from 1.
    pub fn after(self, failures: u32) -> Duration {
        self.first
            .saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)))
            .min(self.longest)
    }

    /// Like [`Backoff::after`], but up to a quarter shorter at random, so that callers that failed
    /// together do not retry together.
    pub fn jittered(self, failures: u32) -> Duration {
        self.after(failures).mul_f64(1.0 - fastrand::f64() / 4.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_cap_and_never_overflow() {
        let waits =
            [1, 2, 3, 12, u32::MAX].map(|n| Backoff::from_millis(5, 10_000).after(n).as_millis());
        assert_eq!(waits, [5, 10, 20, 10_000, 10_000]);
    }
}
