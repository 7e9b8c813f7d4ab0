//! `farnode dev`: a real local control plane, and each farnode service as a process of its own.
//!
//! The end-to-end tests use the same parts.

pub mod control_plane;
pub mod janitor;
mod launch;
mod pki;
pub mod process;
pub mod programs;
mod progress;
mod site;
mod workspace;

use std::path::PathBuf;

use farnode_clients::provider::Provider;
pub use launch::run;
pub use progress::Progress;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to keep the cluster, its kubeconfig and the logs, for later runs too [default: a temporary directory]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,

    /// Join this cluster instead of starting one. Its users can then run commands on this machine
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// A provider of your own, besides the process provider. Repeat it, or separate by commas
    #[arg(long = "provider", value_name = "NAME=ADDR", value_delimiter = ',', num_args = 1..)]
    providers: Vec<Provider>,

    /// Also start a second cluster, whose pods are processes too, as the node `remote`
    #[arg(long)]
    remote: bool,

    /// The name of this machine's node, and of its provider
    #[arg(long, value_name = "NAME", default_value = "local", value_parser = farnode_kube::names::node_name)]
    node: String,

    /// Where to look first for etcd, the Kubernetes programs and kubectl [default: $KUBEBUILDER_ASSETS]
    #[arg(long, value_name = "DIR")]
    bin_dir: Option<PathBuf>,

    /// Dial providers without TLS beyond loopback and Unix sockets
    #[arg(long)]
    insecure: bool,

    #[command(flatten)]
    tls: farnode_server::tls::TlsArgs,
}

/// What failed, and why. Everything here ends up as one line for a person, so there are no kinds to match on.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

trait Explain<T> {
    fn explain(self, what: impl std::fmt::Display) -> Result<T, Error>;
}

impl<T, E: std::error::Error> Explain<T> for Result<T, E> {
    fn explain(self, what: impl std::fmt::Display) -> Result<T, Error> {
        self.map_err(|error| Error(format!("{what}: {}", farnode_server::text::causes(&error))))
    }
}
