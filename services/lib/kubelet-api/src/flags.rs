//! The flags of the kubelet API.

use std::{net::IpAddr, ops::RangeInclusive, path::PathBuf, time::Duration};

use farnode_server::{Address, flags};

/// The flags of the kubelet API, to be flattened into those of a service.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Kubelet API")]
#[group(id = "kubelet-api")]
pub struct KubeletApiArgs {
    /// Where to serve logs, exec, port-forward and metrics for every node, over HTTPS
    /// [default: off]
    #[arg(long, value_name = "HOST:PORT")]
    pub(crate) kubelet_listen: Option<Address>,

    /// Also give each node a port of its own from this range, which serves that node alone
    /// [default: off]
    #[arg(
        long,
        value_name = "FIRST-LAST",
        value_parser = flags::port_range,
        requires = "kubelet_listen"
    )]
    pub(crate) kubelet_node_ports: Option<RangeInclusive<u16>>,

    /// The address that the API server reaches those ports at [default: the one listened on]
    #[arg(long, value_name = "IP")]
    pub(crate) advertise_address: Option<IpAddr>,

    /// The authorities of client certificates [default: the cluster's client CA]
    #[arg(long, value_name = "FILE")]
    pub(crate) client_ca_file: Option<PathBuf>,

    /// The serving certificate, reloaded when it changes [default: a self-signed one]
    #[arg(long, value_name = "FILE", requires = "kubelet_key_file")]
    pub(crate) kubelet_cert_file: Option<PathBuf>,

    /// Its private key
    #[arg(long, value_name = "FILE", requires = "kubelet_cert_file")]
    pub(crate) kubelet_key_file: Option<PathBuf>,

    /// Ask the cluster for the serving certificate, and rotate it. The next two flags imply this
    #[arg(long)]
    pub(crate) kubelet_csr: bool,

    /// The signer to ask [default: kubernetes.io/kubelet-serving]
    #[arg(long, value_name = "NAME")]
    pub(crate) csr_signer: Option<String>,

    /// Approve our own requests
    #[arg(long)]
    pub(crate) approve_csr: bool,

    /// Close an exec, attach or port-forward that has carried nothing for this long
    #[arg(long, value_name = "DURATION", default_value = "4h", value_parser = flags::period)]
    pub(crate) stream_idle_timeout: Duration,

    /// Close an exec, attach or forwarded connection whose pod takes no input for this long
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = flags::period)]
    pub(crate) stream_stall_timeout: Duration,
}
