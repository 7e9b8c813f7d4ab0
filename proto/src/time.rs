//! Conversions of protobuf's times. Values out of range never panic.

use std::time::Duration;

pub use prost_types::{Duration as ProtoDuration, Timestamp as ProtoTimestamp};

/// The current time.
pub fn now() -> ProtoTimestamp {
    from_timestamp(jiff::Timestamp::now())
}

/// The same instant, as protobuf's type.
pub fn from_timestamp(time: jiff::Timestamp) -> ProtoTimestamp {
    ProtoTimestamp {
        seconds: time.as_second(),
        nanos: time.subsec_nanosecond(),
    }
}

/// The same instant, as jiff's type. It is `None` for a time that is unset, out of range, or before
/// the end of the first second of 1970.
pub fn to_timestamp(time: Option<ProtoTimestamp>) -> Option<jiff::Timestamp> {
    let time = time.filter(|time| time.seconds > 0)?;
    jiff::Timestamp::new(time.seconds, time.nanos).ok()
}

/// The same duration, as protobuf's type. One that is too long becomes the longest there is.
pub fn from_duration(duration: Duration) -> ProtoDuration {
    duration.try_into().unwrap_or(ProtoDuration {
        seconds: i64::MAX,
        nanos: 0,
    })
}

/// The same duration, as the standard type. It is zero when unset or negative, and at most ten
/// years, so that it can be added to any clock.
pub fn to_duration(duration: Option<ProtoDuration>) -> Duration {
    const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
    duration
        .and_then(|duration| Duration::try_from(duration).ok())
        .unwrap_or_default()
        .min(LONGEST)
}
