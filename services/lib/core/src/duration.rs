//! Durations as people write and read them, and between two times.

use std::time::Duration;

use jiff::Timestamp;

/// The longest duration that is accepted, so that any can be added to any clock.
pub const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

/// Parses `30s`, `5m` or `1h 30m`, up to [`LONGEST`]. The error tells a user what to write instead.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(&text.trim().to_lowercase())
        .map_err(|error| format!("{error}; write a duration as 30s or 5m"))?;
    if duration > LONGEST {
        return Err("a duration can be a year at most".to_owned());
    }
    Ok(duration)
}

/// Like [`duration`], but refuses zero, which makes no sense for a period or a deadline.
pub fn period(text: &str) -> Result<Duration, String> {
    let period = duration(text)?;
    if period.is_zero() {
        return Err("it must be longer than zero".to_owned());
    }
    Ok(period)
}

/// A duration in the syntax of flags, rounded down to whole seconds unless it is under a second.
pub fn show(duration: Duration) -> String {
    let rounded = if duration.as_secs() > 0 {
        Duration::from_secs(duration.as_secs())
    } else {
        duration
    };
    show_exactly(rounded)
}

/// A duration in the syntax of flags, with no rounding.
pub fn show_exactly(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

/// The time from `start` to `end`, or zero if `end` comes first.
pub fn elapsed(start: Timestamp, end: Timestamp) -> Duration {
    end.duration_since(start).try_into().unwrap_or_default()
}

/// The time that is so much later, or the last that there is.
pub fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit_and_have_limits() {
        assert_eq!(duration(" 5M "), Ok(Duration::from_secs(300)));
        assert_eq!(duration("1m30s"), Ok(Duration::from_secs(90)));
        assert!(duration("30").unwrap_err().contains("30s or 5m"));
        assert!(duration("9999y").is_err());
        assert!(period("0s").is_err());
    }
}
