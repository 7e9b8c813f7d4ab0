//! sync: takes pods down to their providers, and their status back up.

mod admission;
mod announce;
mod by_node;
mod claims;
mod follow;
mod inputs;
mod link;
mod memory;
mod mirror;
mod plan;
mod reconcile;
mod services;
mod sources;
mod status;
mod tokens;
mod world;

use std::{net::IpAddr, num::NonZeroUsize, sync::Arc, time::Duration};

use farnode_clients::{
    provider::{self, Provider, ProvidersError},
    standing,
};
use farnode_kube::{
    KubeArgs,
    client::ConfigError,
    election::{Election, ElectionArgs},
    events::Recorder,
    names::is_dns_subdomain,
};
use farnode_server::{Address, AddressError, Server, ServerArgs, apart, flags, text, tls};
use futures::{FutureExt, future::join_all};

use crate::{
    mirror::Mirror,
    reconcile::{Reconciler, Shared},
    sources::Sources,
    world::World,
};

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

    /// Send service account tokens to providers that ask for them
    #[arg(long, default_value_t = true)]
    enable_serviceaccount: bool,

    /// Replace a token after this percentage of its life, or after a day
    #[arg(long, value_name = "PERCENT", default_value = "80", value_parser = percentage)]
    token_renewal: f64,

    /// Where pods reach the API server, for their KUBERNETES_* variables [default: its Service's address, or for pods
    /// in another cluster the one that sync uses]
    #[arg(long, value_name = "URL", value_parser = host_and_port)]
    home_api_server: Option<(String, u16)>,

    /// The cluster's name servers, separated by commas [default: the Service kube-system/kube-dns]
    #[arg(long, value_name = "IP", value_delimiter = ',', value_parser = |text: &str| text.trim().parse::<IpAddr>())]
    cluster_dns: Vec<IpAddr>,

    /// The cluster's DNS domain
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local", value_parser = domain)]
    cluster_domain: String,

    /// What is kept in step with providers that take objects, besides ConfigMaps and Secrets. Separate by commas
    #[arg(
        long,
        value_name = "NAMES",
        default_value = "PVControllers,ServiceControllers"
    )]
    enable_controllers: String,

    /// How many objects of one provider are worked on at once
    #[arg(long, value_name = "N", default_value = "50")]
    object_sync_workers: NonZeroUsize,

    /// The time between full comparisons of a provider's objects with the cluster's
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = flags::period)]
    object_resync: Duration,

    /// How long a pod that its provider is taking away may take to end, before it is deleted so as to be replaced
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = flags::duration)]
    disruption_timeout: Duration,

    #[command(flatten)]
    election: ElectionArgs,

    #[command(flatten)]
    kube: KubeArgs,

    #[command(flatten)]
    server: ServerArgs,
}

/// Whether claims are on, and whether Services are.
fn controllers(names: &str) -> [bool; 2] {
    const KNOWN: [&str; 2] = ["PVControllers", "ServiceControllers"];
    let names: Vec<_> = names
        .split(',')
        .map(str::trim)
        .filter(|name| !name.is_empty())
        .collect();
    for name in names
        .iter()
        .filter(|name| !KNOWN.iter().any(|known| known.eq_ignore_ascii_case(name)))
    {
        tracing::warn!(
            name = text::one_line(name),
            "--enable-controllers has an unknown name; the known ones are {}",
            KNOWN.join(" and ")
        );
    }
    KNOWN.map(|known| names.iter().any(|name| known.eq_ignore_ascii_case(name)))
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').parse().ok();
    number
        .filter(|number| (0.1..=95.0).contains(number))
        .ok_or("use a number from 0.1 to 95")
}

fn host_and_port(text: &str) -> Result<(String, u16), &'static str> {
    let url = text.trim().parse::<http::Uri>().ok().filter(|url| {
        url.scheme_str().is_none_or(|scheme| scheme == "https") && url.path().len() <= 1
    });
    let address = url.and_then(|url| {
        Some((
            url.host()?.trim_matches(['[', ']']).to_owned(),
            url.port_u16().unwrap_or(443),
        ))
    });
    address.ok_or("expected https://HOST[:PORT], with no path")
}

fn domain(text: &str) -> Result<String, &'static str> {
    Some(text.trim().trim_matches('.').to_lowercase())
        .filter(|domain| is_dns_subdomain(domain))
        .ok_or("expected a DNS name such as cluster.local")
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
    args.cache.check_private(args.server.may_leave_machine())?;
    provider::check(&args.providers, args.server.may_leave_machine())?;
    let cluster = args.kube.cluster().await?;
    let election = Election::new(&args.election, &cluster, "sync")?;
    let cluster = cluster.during(&election.term);
    let client = args.kube.client(&cluster)?;
    let server =
        Server::start(&args.server, tls::SYNC, Address::loopback(0), &[tls::ADMIN]).await?;
    // Each watched ConfigMap and Secret takes a connection.
    farnode_server::raise_file_limit();
    let health = server.health();
    let [bind_claims, mirror_services] = controllers(&args.enable_controllers);
    let own_address = || {
        cluster
            .url()
            .authority()
            .and_then(|address| host_and_port(address.as_str()).ok())
    };
    let outside_api_server = args
        .home_api_server
        .clone()
        .or_else(own_address)
        .map(|(host, port)| Address::Tcp { host, port }.to_string());

    let lead = async {
        let cluster_id = farnode_kube::cluster_id(&client).await;
        let world = Arc::new(World::new(&args.providers));
        let recorder = || Recorder::new(client.clone(), "farnode-sync");
        let (events, send_events) = recorder();
        let shared = Arc::new(Shared {
            client: client.clone(),
            world: world.clone(),
            events,
            sources: Arc::new(Sources::new(client.clone(), world.clone())),
            services: Default::default(),
            admission: Default::default(),
            issuer: tokens::Issuer {
                client: client.clone(),
                renew_after: args.token_renewal / 100.0,
            },
            settings: inputs::Settings {
                send_tokens: args.enable_serviceaccount,
                api_server: args.home_api_server.clone(),
                cluster_dns: args.cluster_dns.clone(),
                cluster_domain: args.cluster_domain.clone(),
                outside_api_server: outside_api_server.unwrap_or_default(),
                bind_claims,
            },
            deadline: args.provider_timeout,
            disruption_timeout: args.disruption_timeout,
            term: election.term.clone(),
            cache: args.cache.clone(),
            claims: Default::default(),
            mirror_services,
            object_resync: args.object_resync,
        });
        let mut parts = vec![apart(send_events).boxed()];
        let mut mirrors = Vec::new();
        for provider in &args.providers {
            let (events, send_events) = recorder();
            let mirror = Arc::new(Mirror::new(
                shared.clone(),
                provider.name.clone(),
                events.clone(),
            ));
            let reconciler = Reconciler::new(
                shared.clone(),
                provider.name.clone(),
                mirror.clone(),
                events,
            );
            parts.extend([
                apart(link::follow(
                    provider.clone(),
                    cluster_id.clone(),
                    shared.clone(),
                    mirror.clone(),
                ))
                .boxed(),
                apart(reconciler.work(args.pod_sync_workers.get())).boxed(),
                apart(send_events).boxed(),
            ]);
            mirrors.push(mirror);
        }
        tokio::join!(
            apart(follow::cluster(shared.clone(), health.clone())),
            join_all(parts),
            join_all(
                mirrors
                    .iter()
                    .map(|mirror| mirror.work(args.object_sync_workers.get()))
            ),
            shared.services.follow(&args.cache, &world),
            claims::run(&shared, &mirrors),
        );
    };
    let served = server
        .run(election.lead(|| health.set(true), standing::all, lead))
        .await;
    election.resign().await;
    Ok(served?)
}
