//! The cluster provider: a second Kubernetes cluster, the *remote*, as a node of the *home*
//! cluster.
//!
//! In come sync's calls, with pods and objects from home, and the remote's watches. Out go
//! *copies* of those pods and objects to the remote, and our nodes and the copies' states to home,
//! through provider-kit's ledger. Nothing is kept on disk: each copy carries labels that mark it as
//! ours and a record of its original, from which a new process takes over.
//!
//! Each layer imports only those that are listed below it.
//!
//! | module | job |
//! | --- | --- |
//! | `backend` | the contract's calls, and the choice of the home cluster |
//! | `home` | builds the parts for that cluster from the `flags`, and runs their background work |
//! | `act` | starts, changes and reviews pods; copies objects; offers nodes; streams and stats |
//! | `index` | what is known: our pods, our other objects, and the remote's nodes |
//! | `remote` | requests, logs and tunnels to the remote API server, and its health |
//! | `translate` | pure: names and marks, copies, policies, status, capacity, handing back |
//!
//! A pod goes from `act::start` through `translate::pod` to the remote. Each change there comes
//! back through `index::pods` and `translate::status` to the ledger, and queues a work item for
//! `act::review`.

#![warn(missing_docs)]

mod act;
mod backend;
mod flags;
mod home;
mod index;
mod remote;
mod translate;

use std::sync::Arc;

use farnode_kube::client::{Cluster, ConfigError};
use farnode_provider_kit::Ledger;
use farnode_server::{Address, Server, tls};

pub use crate::flags::ClusterProviderArgs;
use crate::{
    backend::ClusterBackend,
    remote::{api::RemoteApi, health::RemoteApiHealth},
};

/// Why the provider could not start, or stopped serving.
#[derive(Debug, thiserror::Error)]
pub enum ClusterProviderError {
    /// The remote's kubeconfig cannot be used.
    #[error("--client-kubeconfig")]
    Kube(#[from] ConfigError),
    /// The gRPC server could not start, or failed.
    #[error(transparent)]
    Server(#[from] farnode_server::ServerError),
}

/// Serves the provider contract until the process is asked to stop. The remote's pods run on after
/// that. A remote that cannot be reached is no error here: it makes Ping fail.
pub async fn run(args: ClusterProviderArgs) -> Result<(), ClusterProviderError> {
    let cluster = Cluster::from_file(&args.client_kubeconfig).await?;
    let health = RemoteApiHealth::new(&cluster, args.remote_grace)?;
    let monitor = cluster.monitor()?;
    let api = RemoteApi::new(cluster, args.client_qps, args.client_burst)?;
    let server = Server::start(
        &args.server,
        "farnode-provider-cluster",
        Address::loopback(0),
        tls::PROVIDER_CALLERS,
    )
    .await?;
    farnode_server::raise_file_limit();

    let ledger = Ledger::default();
    let backend = Arc::new(ClusterBackend::new(args, api, health, ledger.clone()));
    let server = farnode_provider_kit::mount(server, ledger, backend.clone());
    let readiness = server.health();
    let work = monitor.during(backend.run(), |problem| readiness.set_problem(problem));
    Ok(server.run(work).await?)
}

// Released paths.
#[doc(hidden)]
pub use self::{ClusterProviderArgs as Args, ClusterProviderError as Error};
