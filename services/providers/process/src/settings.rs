//! What the provider hands to each supervisor, as JSON.
//!
//! A provider can be older than the supervisor that it starts, so fields may only be added.

use std::{path::PathBuf, time::Duration};

use farnode_pod::fields::ShippedProvider;
use farnode_pod_runner::volumes::User;
use serde::{Deserialize, Serialize};

/// What the provider's flags say about pods.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessSettings {
    /// The farnode binary.
    pub program: PathBuf,
    pub restart_backoff: Duration,
    pub isolation: Isolation,
    /// The addresses of every pod.
    pub ips: Vec<String>,
}

/// How pods are kept from the machine and from each other.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Isolation {
    /// The bubblewrap program, if containers are sandboxed.
    pub bubblewrap: Option<PathBuf>,
    /// Set if pods run as another user than the provider.
    pub user: Option<User>,
    /// Paths that a sandbox shows besides the system's directories.
    pub shared: Vec<PathBuf>,
    /// Paths that a sandbox never shows.
    pub hidden: Vec<PathBuf>,
}

impl Isolation {
    /// The provider's column in the table of fields.
    pub fn field_decisions(&self) -> ShippedProvider {
        match self.bubblewrap {
            Some(_) => ShippedProvider::Process,
            None => ShippedProvider::BareProcess,
        }
    }
}
