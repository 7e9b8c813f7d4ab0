//! The informer cache: one list and watch of the API server for each kind, shared by its readers.

mod batching;
mod grpc;
mod informer;
mod kinds;
mod store;

use std::{sync::Arc, time::Duration};

use farnode_kube::{KubeArgs, client::ConfigError};
use farnode_proto::cache::informer_cache_server::InformerCacheServer;
use farnode_server::{Address, Server, ServerArgs, apart, flags, tls};

#[derive(Debug, clap::Args)]
#[command(mut_arg("listen", |listen| listen.default_value("127.0.0.1:7440")))]
pub struct Args {
    /// How long a kind, or a node's pods, are kept after their last reader has left
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = flags::period)]
    linger: Duration,

    #[command(flatten)]
    kube: KubeArgs,

    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kube(#[from] ConfigError),
    #[error(transparent)]
    Server(#[from] farnode_server::Error),
}

pub async fn run(args: Args) -> Result<(), Error> {
    let client = args.kube.client(&args.kube.cluster().await?)?;
    let server = Server::start(
        &args.server,
        tls::CACHE,
        Address::loopback(0),
        &[tls::SYNC, tls::TAINT, tls::ADMIN],
    )
    .await?;
    let informers: Vec<_> = kinds::ALL
        .iter()
        .map(|kind| Arc::new(informer::Informer::new(kind)))
        .collect();
    let server = server.with(InformerCacheServer::new(grpc::Service::new(
        informers.clone(),
    )));
    // Kinds load on demand, so there is nothing to wait for.
    server.health().set(true);
    let run = |informer: Arc<informer::Informer>| {
        let client = client.clone();
        apart(async move { informer.run(&client, args.linger).await })
    };
    let work = async {
        futures::future::join_all(informers.into_iter().map(run)).await;
    };
    Ok(server.run(work).await?)
}
