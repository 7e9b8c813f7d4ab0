//! A job's time limit: how it is written, and when its pod must begin to stop.

use std::time::Duration;

use farnode_core::duration;
use jiff::Timestamp;

/// What is left of the limit after the grace period, for the kill and the last records.
const MARGIN: Duration = Duration::from_secs(5);

/// A limit in minutes, rounded up, from `90m` or from one of Slurm's forms.
pub fn parse(text: &str) -> Result<u64, String> {
    let seconds = match slurm_seconds(text.trim()) {
        Some(seconds) => seconds,
        None => duration::duration(text)
            .map_err(|_| "expected a time such as 90m, 1:30:00 or 2-12".to_owned())?
            .as_secs(),
    };
    // To Slurm, zero means no limit.
    if seconds == 0 || seconds > duration::LONGEST.as_secs() {
        return Err("a time limit is from one minute to one year".to_owned());
    }
    Ok(seconds.div_ceil(60))
}

/// Reads `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.
fn slurm_seconds(text: &str) -> Option<u64> {
    let numbers = text.split(['-', ':']).map(|part| part.parse::<u32>().ok());
    let numbers: Vec<u32> = numbers.collect::<Option<_>>()?;
    let has_days = text.split(':').next()?.contains('-');
    if text.matches('-').count() != usize::from(has_days) {
        return None;
    }
    let units: &[u64] = match (has_days, numbers.len()) {
        (true, ..=4) => &[86_400, 3600, 60, 1],
        (false, 1 | 2) => &[60, 1],
        (false, 3) => &[3600, 60, 1],
        _ => return None,
    };
    let parts = numbers.iter().zip(units);
    Some(parts.map(|(number, unit)| u64::from(*number) * unit).sum())
}

/// Minutes, for people.
pub fn show(minutes: u64) -> String {
    duration::show(Duration::from_secs(minutes * 60))
}

/// How many seconds before its limit a job asks Slurm for a warning. Slurm takes no larger number.
pub fn warning_seconds(grace: Duration) -> u16 {
    let ahead = grace + 2 * MARGIN;
    ahead.as_secs().try_into().unwrap_or(u16::MAX)
}

/// When a pod is stopped, so that it has ended by its job's limit.
pub struct LimitStop {
    pub begins_at: Timestamp,
    grace: Duration,
    end: Timestamp,
}

impl LimitStop {
    /// For a job that runs from `start` to `end`. A pod with a long grace period still gets half of
    /// that time to work.
    pub fn new(start: Timestamp, end: Timestamp, grace: Duration) -> Self {
        let grace = grace.min(duration::elapsed(start, end) / 2);
        Self {
            begins_at: end - MARGIN - grace,
            grace,
            end,
        }
    }

    /// The pod's grace if it begins to stop now. It is less if the warning came late.
    pub fn grace_at(&self, now: Timestamp) -> Duration {
        self.grace
            .min(duration::elapsed(now, self.end - MARGIN / 2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_read_as_people_and_slurm_write_them() {
        for (text, minutes) in [
            ("90", 90),
            (" 1H30m ", 90),
            ("10s", 1),
            ("30:01", 31),
            ("1:30:00", 90),
            ("2-12", 3600),
            ("1-0:30", 1470),
            ("1-00:00:01", 1441),
        ] {
            assert_eq!(parse(text), Ok(minutes), "{text}");
        }
        for bad in [
            "", "0", "0:00", "-5", "1-2-3", "1:2-3", "1:2:3:4", "infinite", "400-0", "5; id",
        ] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_pod_gets_its_grace_before_the_limit_but_at_most_half_of_its_time() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (grace, begins) in [(0, 595), (30, 565), (3600, 295)] {
            let stop = LimitStop::new(at(0), at(600), Duration::from_secs(grace));
            assert_eq!(stop.begins_at, at(begins));
            assert_eq!(at(begins) + stop.grace_at(at(begins + 1)), at(595));
            assert_eq!(stop.grace_at(at(598)), Duration::ZERO);
        }
    }
}
