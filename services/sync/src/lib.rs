//! sync: takes pods down to their providers, and their status back up.

mod follow;
mod inputs;
mod link;
mod memory;
mod plan;
mod reconcile;
mod status;
mod world;

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use farnode_clients::provider::{self, Provider, ProvidersError};
use farnode_kube::{KubeArgs, client::ConfigError, events::Recorder};
use farnode_server::{Address, AddressError, Server, ServerArgs, flags};

use crate::{reconcile::Reconciler, world::World};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The informer cache
    #[arg(long, value_name = "ADDR")]
    cache: Address,

    /// A provider, under the same name as for node-controller. Repeat it, or separate by commas
    #[arg(long = "provider", value_name = "NAME=ADDR", required = true, value_delimiter = ',', num_args = 1..)]
    providers: Vec<Provider>,

    /// How many pods of one provider are worked on at once
    #[arg(long, value_name = "N", default_value = "50")]
    pod_sync_workers: NonZeroUsize,

    /// The deadline of each call to a provider
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = flags::period)]
    provider_timeout: Duration,

    #[command(flatten)]
    kube: KubeArgs,

    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--cache")]
    Cache(#[from] AddressError),
    #[error(transparent)]
    Providers(#[from] ProvidersError),
    #[error(transparent)]
    Kube(#[from] ConfigError),
    #[error(transparent)]
    Server(#[from] farnode_server::Error),
}

pub async fn run(args: Args) -> Result<(), Error> {
    args.cache.check_private(args.server.insecure)?;
    provider::check(&args.providers, args.server.insecure)?;
    let client = args.kube.client(&args.kube.cluster().await?)?;
    let server = Server::start(&args.server, Address::loopback(0)).await?;
    let health = server.health();

    let lead = async {
        let world = Arc::new(World::new(&args.providers));
        let (events, send_events) = Recorder::new(client.clone(), "farnode-sync");
        let providers = args.providers.iter().map(|provider| async {
            let reconciler = Arc::new(Reconciler {
                provider: provider.name.clone(),
                client: client.clone(),
                world: world.clone(),
                events: events.clone(),
                deadline: args.provider_timeout,
                memories: Default::default(),
            });
            tokio::join!(
                link::follow(provider, &world, args.provider_timeout),
                world.queue(&provider.name).run(args.pod_sync_workers.get(), |uid| reconciler.clone().reconcile(uid)),
            )
        });
        tokio::join!(follow::cluster(&args.cache, &world, health), futures::future::join_all(providers), send_events);
    };
    Ok(server.run(lead).await?)
}
