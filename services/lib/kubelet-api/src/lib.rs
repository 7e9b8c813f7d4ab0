//! The kubelet's HTTPS API, for all of a node-controller's nodes on one port, relayed to their providers.

mod auth;
mod certificate;
mod csr;
mod logs;
mod metrics;
mod port_forward;
mod process;
mod routes;
mod serve;
pub mod spdy;
mod tls;
mod upgrade;

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

pub use certificate::Trouble;
use farnode_clients::provider::Provider;
use farnode_server::{Address, flags};
use kube::Client;
use tokio::{net::TcpListener, sync::watch};

use crate::spdy::Patience;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Kubelet API")]
#[group(id = "kubelet-api")]
pub struct Args {
    /// Where to serve logs, exec, port-forward and metrics for every node, over HTTPS [default: off]
    #[arg(long, value_name = "HOST:PORT")]
    kubelet_listen: Option<Address>,

    /// The address that the API server reaches that port at [default: the one listened on]
    #[arg(long, value_name = "IP")]
    advertise_address: Option<IpAddr>,

    /// The authorities of client certificates [default: the cluster's client CA]
    #[arg(long, value_name = "FILE")]
    client_ca_file: Option<PathBuf>,

    /// The serving certificate, reloaded when it changes [default: a self-signed one]
    #[arg(long, value_name = "FILE", requires = "kubelet_key_file")]
    kubelet_cert_file: Option<PathBuf>,

    /// Its private key
    #[arg(long, value_name = "FILE", requires = "kubelet_cert_file")]
    kubelet_key_file: Option<PathBuf>,

    /// Ask the cluster for the serving certificate, and rotate it. The next two flags imply this
    #[arg(long)]
    kubelet_csr: bool,

    /// The signer to ask [default: kubernetes.io/kubelet-serving]
    #[arg(long, value_name = "NAME")]
    csr_signer: Option<String>,

    /// Approve our own requests
    #[arg(long)]
    approve_csr: bool,

    /// Close an exec, attach or port-forward that has carried nothing for this long
    #[arg(long, value_name = "DURATION", default_value = "4h", value_parser = flags::period)]
    stream_idle_timeout: Duration,

    /// Close one whose pod has taken none of its waiting input for this long
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = flags::period)]
    stream_stall_timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--kubelet-listen must be HOST:PORT, since the API server connects to it")]
    NotTcp,
    #[error("cannot listen on {0}")]
    Listen(Address, #[source] std::io::Error),
    #[error(
        "--kubelet-listen is on every address, so pass --advertise-address with the one that the API server should use"
    )]
    NoAddress,
    #[error("the serving certificate can come from files or from a CSR, but not from both")]
    TwoSources,
    #[error("cannot use {0}: {1}")]
    Credentials(String, String),
}

/// The nodes that are served.
pub trait Nodes: Send + Sync + 'static {
    fn provider_of(&self, node: &str) -> Option<Provider>;

    /// The node's name, if there is exactly one.
    fn only(&self) -> Option<String>;
}

/// A bound server that does not answer yet.
pub struct KubeletApi {
    listener: TcpListener,
    tls: tokio_rustls::TlsAcceptor,
    /// What Nodes publish.
    pub address: SocketAddr,
    certificate: certificate::Keeper,
    authorities: tls::Authorities,
    patience: Patience,
}

impl KubeletApi {
    /// `None` if the flags leave it off.
    pub async fn bind(args: &Args) -> Result<Option<Self>, Error> {
        let Some(listen) = &args.kubelet_listen else {
            return Ok(None);
        };
        let Address::Tcp { host, port } = listen else {
            return Err(Error::NotTcp);
        };
        let cannot_listen = |error| Error::Listen(listen.clone(), error);
        let listener = TcpListener::bind((host.as_str(), *port))
            .await
            .map_err(cannot_listen)?;
        let bound = listener.local_addr().map_err(cannot_listen)?;
        let ip = Some(args.advertise_address.unwrap_or(bound.ip()))
            .filter(|ip| !ip.is_unspecified())
            .ok_or(Error::NoAddress)?;
        let (certificate, authorities) = (
            certificate::Keeper::new(args, ip)?,
            tls::Authorities::new(args.client_ca_file.clone())?,
        );
        Ok(Some(Self {
            listener,
            tls: tls::acceptor(certificate.current())?,
            address: SocketAddr::new(ip, bound.port()),
            certificate,
            authorities,
            patience: Patience {
                idle: args.stream_idle_timeout,
                stall: args.stream_stall_timeout,
            },
        }))
    }

    /// What keeps the serving certificate from being the one that was asked for.
    pub fn trouble(&self) -> watch::Receiver<Option<Trouble>> {
        self.certificate.trouble()
    }

    /// Serves for ever. The client should be its own, since anybody who can connect causes requests through it.
    pub async fn run(self, client: Client, nodes: Arc<dyn Nodes>) {
        tracing::info!(address = %self.address, "serving the kubelet API");
        let authorities = Arc::new(self.authorities);
        let gate = auth::Gate::new(client.clone(), authorities.clone());
        let routes = Arc::new(routes::Routes {
            client: client.clone(),
            nodes,
            gate,
            patience: self.patience,
            rates: Default::default(),
        });
        tokio::join!(
            serve::accept(self.listener, self.tls, routes),
            self.certificate.run(&client),
            authorities.follow(&client),
        );
    }
}
