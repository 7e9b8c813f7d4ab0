//! node-controller: owns the Node and the Lease of every node that its providers offer.

mod heartbeat;
mod link;
mod offer;
mod plan;
mod reconcile;
mod render;
mod world;

use std::{collections::BTreeSet, num::NonZeroUsize, sync::Arc, time::Duration};

use farnode_clients::{
    provider::{self, Provider, ProvidersError},
    standing,
};
use farnode_kube::{
    Bucket, KubeArgs,
    client::ConfigError,
    election::{Election, ElectionArgs},
    events::Recorder,
    taints,
};
use farnode_kubelet_api::KubeletApi;
use farnode_server::{Address, Server, ServerArgs, flags, tls};
use k8s_openapi::api::core::v1::Taint;

use crate::{heartbeat::Heartbeats, reconcile::Reconciler, world::World};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A provider and the name that its nodes are labelled with. Repeat it, or separate by commas
    #[arg(long = "provider", value_name = "NAME=ADDR", required = true, value_delimiter = ',', num_args = 1..)]
    providers: Vec<Provider>,

    /// The taint of every node [default: virtual-kubelet.io/provider=NAME:NoSchedule]
    #[arg(long, value_name = "KEY[=VALUE]:EFFECT", value_parser = taints::parse)]
    taint: Option<Taint>,

    /// Leave that taint off
    #[arg(long)]
    disable_taint: bool,

    /// Leave it off this provider's nodes only. Repeat it, or separate by commas
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    untainted_provider: Vec<String>,

    /// Send heartbeats through Leases; if false, through each Node's status
    #[arg(long, default_value_t = true)]
    node_leases: bool,

    /// The time between a node's heartbeats. Its Lease lasts four times as long
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = flags::period)]
    heartbeat_interval: Duration,

    /// Create a Node again when somebody deletes it
    #[arg(long, default_value_t = true)]
    recreate_node: bool,

    /// How long a provider may be silent before its nodes turn NotReady
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = flags::period)]
    provider_grace: Duration,

    /// How long a node that its provider no longer lists stays, NotReady, before it is deleted
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = flags::duration)]
    node_retention: Duration,

    /// How long a node that its provider withdraws is drained for, at most, before it is deleted
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = flags::duration)]
    withdraw_timeout: Duration,

    /// How many Nodes of one provider are written at once
    #[arg(long, value_name = "N", default_value = "16")]
    node_sync_workers: NonZeroUsize,

    #[command(flatten)]
    kubelet: farnode_kubelet_api::Args,

    #[command(flatten)]
    election: ElectionArgs,

    #[command(flatten)]
    kube: KubeArgs,

    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Providers(#[from] ProvidersError),
    #[error("--untainted-provider names {0:?}, but no --provider has that name")]
    UnknownProvider(String),
    #[error(transparent)]
    Kubelet(#[from] farnode_kubelet_api::Error),
    #[error(transparent)]
    Kube(#[from] ConfigError),
    #[error(transparent)]
    Server(#[from] farnode_server::Error),
}

pub async fn run(args: Args) -> Result<(), Error> {
    provider::check(&args.providers, args.server.may_leave_machine())?;
    let names = || {
        args.providers
            .iter()
            .map(|provider| provider.name.to_string())
    };
    let mut untainted: BTreeSet<_> = args
        .untainted_provider
        .iter()
        .map(|name| name.trim().to_owned())
        .collect();
    if let Some(unknown) = untainted
        .iter()
        .find(|given| names().all(|name| name != **given))
    {
        return Err(Error::UnknownProvider(unknown.clone()));
    }
    untainted.extend(names().filter(|_| args.disable_taint));
    let cluster = args.kube.cluster().await?;
    let election = Election::new(&args.election, &cluster, "node-controller")?;
    let cluster = cluster.during(&election.term);
    let client = args.kube.client(&cluster)?;
    // Heartbeats have their own connections, and pace themselves, so that no other work can delay them.
    let heartbeat_client = cluster.client(Bucket::per_second(u32::MAX, 1))?;
    let kubelet_client = args.kube.client(&cluster)?;
    let kubelet = KubeletApi::bind(&args.kubelet).await?;
    farnode_server::raise_file_limit();
    let server = Server::start(
        &args.server,
        tls::NODE_CONTROLLER,
        Address::loopback(0),
        &[tls::ADMIN],
    )
    .await?;
    let health = server.health();

    let lead = async {
        let api_version = reconcile::api_version(&client).await;
        let cluster_id = farnode_kube::cluster_id(&client).await;
        let world = Arc::new(World::new(&args.providers));
        let recorder = |provider: &Provider| {
            let (events, send_events) = Recorder::new(client.clone(), "farnode-node-controller");
            ((provider.name.clone(), events), send_events)
        };
        let (events, senders): (_, Vec<_>) = args.providers.iter().map(recorder).unzip();
        let heartbeats = Arc::new(Heartbeats::new(
            heartbeat_client,
            args.heartbeat_interval,
            args.node_leases,
        ));
        let settings = render::Settings {
            taint: args.taint.clone(),
            untainted,
            recreate: args.recreate_node,
            retention: args.node_retention,
            withdraw_timeout: args.withdraw_timeout,
            kubelet: kubelet.as_ref().map(|kubelet| kubelet.address),
        };
        let reconciler = Arc::new(Reconciler::new(
            client.clone(),
            world.clone(),
            events,
            settings,
            api_version,
        ));
        let serve_kubelet = async {
            if let Some(kubelet) = kubelet {
                let (trouble, nodes) = (
                    kubelet.trouble(),
                    world::Served {
                        world: world.clone(),
                        providers: args.providers.clone(),
                    },
                );
                tokio::join!(
                    reconciler.follow_certificate(trouble),
                    kubelet.run(kubelet_client, Arc::new(nodes))
                );
            }
        };
        let providers = args.providers.iter().map(|provider| async {
            let work = |node| reconciler.clone().reconcile(provider.name.clone(), node);
            tokio::join!(
                link::follow(provider, &cluster_id, &world, args.provider_grace),
                world
                    .queue(&provider.name)
                    .run("nodes", args.node_sync_workers.get(), work),
            )
        });
        tokio::join!(
            world.follow_nodes(&client, health.clone()),
            heartbeats.run(world.beating()),
            reconciler.follow_api_version(),
            serve_kubelet,
            futures::future::join_all(providers),
            futures::future::join_all(senders),
        );
    };
    let served = server
        .run(election.lead(|| health.set(true), standing::all, lead))
        .await;
    election.resign().await;
    Ok(served?)
}
