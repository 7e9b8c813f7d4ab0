//! Flags that every server takes, and parsers for flag values.

use std::time::Duration;

use crate::{Address, LogArgs};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArgs {
    /// Where to serve gRPC, with health and reflection: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<Address>,

    /// Where to serve /metrics, /healthz and /readyz over HTTP [default: off]
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics_listen: Option<Address>,

    /// Listen and dial without TLS beyond loopback and Unix sockets
    #[arg(long)]
    pub insecure: bool,

    #[command(flatten)]
    pub log: LogArgs,
}

/// Parses `30s`, `5m` or `1h 30m`. A year is the most, so that the result can be added to any clock.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(&text.trim().to_lowercase())
        .map_err(|error| format!("{error}; write a duration as 30s or 5m"))?;
    if duration > Duration::from_secs(366 * 24 * 3600) {
        return Err("a duration can be a year at most".to_owned());
    }
    Ok(duration)
}

/// Like [`duration`], for periods and deadlines, where zero makes no sense.
pub fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|period| !period.is_zero()).ok_or_else(|| "it must be longer than zero".to_owned())
}

/// A duration as flags are written, to the second unless it is shorter.
pub fn show(duration: Duration) -> String {
    let rounded = if duration.as_secs() > 0 { Duration::from_secs(duration.as_secs()) } else { duration };
    humantime::format_duration(rounded).to_string()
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
