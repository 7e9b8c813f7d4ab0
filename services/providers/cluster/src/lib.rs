//! The cluster provider: a second Kubernetes cluster, the remote, as a node of the home cluster.

mod backend;
mod events;
mod flags;
mod handback;
mod namespaces;
mod neighbours;
mod nodes;
mod objects;
mod origin;
mod pods;
mod pool;
mod remote;
mod review;
mod status;
mod store;
mod streams;
mod translate;

use std::sync::Arc;

use farnode_kube::client::{Cluster, ConfigError};
use farnode_provider_kit::Ledger;
use farnode_server::{Address, Server, tls};
pub use flags::Args;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--client-kubeconfig")]
    Kube(#[from] ConfigError),
    #[error(transparent)]
    Server(#[from] farnode_server::Error),
}

pub async fn run(args: Args) -> Result<(), Error> {
    let remote = remote::Remote::new(
        Cluster::from_file(&args.client_kubeconfig).await?,
        args.client_qps,
        args.client_burst,
    )?;
    let server = Server::start(
        &args.server,
        "farnode-provider-cluster",
        Address::loopback(0),
        tls::PROVIDER_CALLERS,
    )
    .await?;
    farnode_server::raise_file_limit();
    let ledger = Ledger::default();
    let provider = Arc::new(backend::Provider::new(args, remote, ledger.clone()));
    Ok(
        farnode_provider_kit::mount(server, ledger, provider.clone())
            .run(provider.run())
            .await?,
    )
}
