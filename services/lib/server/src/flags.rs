//! Flags that every server takes, and parsers for flag values.

use std::time::Duration;

use jiff::Timestamp;

use crate::{Address, LogArgs, tls::TlsArgs};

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

    /// With TLS, the DNS names of the certificates that may call it [default: farnode-admin, and the services that need it]
    #[arg(long, value_name = "IDENTITY", value_delimiter = ',', value_parser = identity, requires = "tls_cert_file")]
    pub allow_peer: Vec<String>,

    #[command(flatten)]
    pub log: LogArgs,

    #[command(flatten)]
    pub tls: TlsArgs,
}

impl ServerArgs {
    /// Whether any address may be used, and not just loopback and Unix sockets.
    pub fn may_leave_machine(&self) -> bool {
        self.insecure || self.tls.is_on()
    }
}

fn identity(text: &str) -> Result<String, &'static str> {
    let name = rustls::pki_types::DnsName::try_from(text.trim());
    name.map(|name| name.as_ref().to_owned())
        .map_err(|_| "an identity is a DNS name, such as farnode-sync")
}

/// The longest duration that is accepted, so that any can be added to any clock.
pub const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

/// Parses `30s`, `5m` or `1h 30m`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(&text.trim().to_lowercase())
        .map_err(|error| format!("{error}; write a duration as 30s or 5m"))?;
    Some(duration)
        .filter(|duration| *duration <= LONGEST)
        .ok_or_else(|| "a duration can be a year at most".to_owned())
}

/// Parses an RFC 3339 time, or a duration that counts from `now`.
pub fn moment(text: &str, now: Timestamp) -> Result<Timestamp, String> {
    let after = || now.checked_add(duration(text).ok()?).ok();
    text.trim().parse().ok().or_else(after).ok_or_else(|| {
        "write a duration such as 2m, or a time such as 2030-01-02T15:04:05Z".to_owned()
    })
}

/// Like [`duration`], for periods and deadlines, where zero makes no sense.
pub fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|period| !period.is_zero())
        .ok_or_else(|| "it must be longer than zero".to_owned())
}

/// A duration as flags are written, to the second unless it is shorter.
pub fn show(duration: Duration) -> String {
    let rounded = if duration.as_secs() > 0 {
        Duration::from_secs(duration.as_secs())
    } else {
        duration
    };
    show_exactly(rounded)
}

pub fn show_exactly(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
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
