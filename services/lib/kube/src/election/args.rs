//! The flags of an election.

use std::time::Duration;

use farnode_core::{duration::period, names::is_dns_subdomain};

/// The flags that let a service run as several replicas.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Failover")]
pub struct ElectionArgs {
    /// Work only while holding a Lease, so that other replicas can stand by
    #[arg(long)]
    pub(super) leader_elect: bool,

    /// The Lease's namespace [default: the pod's, or the kubeconfig's]
    #[arg(long, value_name = "NAME", value_parser = name)]
    pub(super) leader_elect_namespace: Option<String>,

    /// The Lease's name [default: farnode-SERVICE]
    #[arg(long, value_name = "NAME", value_parser = name)]
    pub(super) leader_elect_name: Option<String>,

    /// How long a standby waits for a silent leader, in whole seconds. The leader stops after two
    /// thirds of it
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = whole_seconds)]
    pub(super) leader_elect_lease_duration: Duration,
}

fn name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_lowercase();
    if !is_dns_subdomain(&name) {
        return Err("use letters, digits, '-' and '.'");
    }
    Ok(name)
}

fn whole_seconds(text: &str) -> Result<Duration, String> {
    let duration = period(text)?;
    if duration.subsec_nanos() != 0 {
        return Err("use whole seconds".to_owned());
    }
    Ok(duration)
}
