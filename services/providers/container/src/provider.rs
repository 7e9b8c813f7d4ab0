//! The provider's process: sets the node up, or finds it again, and serves the contract.

use std::{
    collections::BTreeSet,
    net::{IpAddr, UdpSocket},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use farnode_pod_runner::{
    host_path::ListedPath,
    machine,
    provider::{self, SupervisedPods},
    state::StateDir,
};
use farnode_provider_kit::Ledger;
use farnode_server::{Server, tls};

use crate::{
    claims::ClaimStore,
    devices::offer::{self, OfferedDevices},
    error::ContainerProviderError,
    flags::{ContainerProviderArgs, Egress, NetworkArgs},
    launcher::ContainerLauncher,
    layout::{STATE_VERSION, refuse_foreign, write_json},
    node::{Node, refuse_other_user, services::feed::ServiceFeed, watchdog::NetworkWatchdog},
    puller,
    runtime::RuncSettings,
    shutdown::shut_down,
};

/// How often the store is checked against its limit. Each pull does so too, but an image becomes
/// unused only when its pods end.
const COLLECT_INTERVAL: Duration = Duration::from_secs(60);

/// How often it is checked that the claims still have their storage.
const CLAIM_SCAN_INTERVAL: Duration = Duration::from_secs(5);

/// Serves until SIGTERM or SIGINT, which stop no pod. With `--halt` or `--wipe`, it shuts the node
/// down instead, and returns.
///
/// It fails at the start if the flags, the machine or the state directory cannot run containers.
pub async fn run(args: ContainerProviderArgs) -> Result<(), ContainerProviderError> {
    match &args.node {
        Some(name) if !args.halt && !args.wipe => serve(name, &args).await,
        _ => shut_down(&args).await,
    }
}

async fn serve(name: &str, args: &ContainerProviderArgs) -> Result<(), ContainerProviderError> {
    let unusable = |error| ContainerProviderError::State(args.state_dir.clone(), error);
    let network = args.network.settings(name);
    network
        .check(args.capacity.pods)
        .map_err(ContainerProviderError::Setup)?;
    check_published(&network.published)?;
    let pull_settings = args
        .images
        .pulls
        .settings()
        .map_err(|error| ContainerProviderError::Setup(error.to_string()))?;
    let host_paths = args.host_paths()?;

    refuse_foreign(&args.state_dir).map_err(unusable)?;
    refuse_other_user(&args.state_dir)?;
    let state = StateDir::open(&args.state_dir, STATE_VERSION).map_err(unusable)?;
    let server = start_server(args, &state).await?;
    // It may log, which works only once the server has started.
    let devices =
        offer::offer(&args.resource, &args.cdi_dir).map_err(ContainerProviderError::Setup)?;

    let mut node = Node::open(&state, args.id_range).await?;
    let settings = supervisor_settings(args, &node, host_paths)?;
    expose_needed_paths(&mut node, &settings, &devices);
    let node = Arc::new(node);
    node.trial(&settings.runc)
        .map_err(ContainerProviderError::setup)?;
    write_json(&node.layout.pull_settings(), &pull_settings).map_err(unusable)?;
    write_json(&node.layout.offered_devices(), &devices).map_err(unusable)?;

    let services = Arc::new(ServiceFeed::new(&node.layout));
    let mut watchdog = NetworkWatchdog::start(node.clone(), &network, services.clone())
        .await
        .map_err(ContainerProviderError::setup)?;
    set_up_egress(&mut watchdog, &args.network).await?;

    let ledger = Ledger::default();
    let addresses = vec![network.range.gateway().to_string()];
    let mut offer = args
        .capacity
        .node("container", name, addresses, state.path());
    for resource in &args.resource {
        offer
            .capacity
            .insert(resource.name.clone(), resource.count.to_string());
    }
    ledger.offer(offer);

    let claims = Arc::new(ClaimStore::open(node.clone(), ledger.clone()).map_err(unusable)?);
    let launcher = Arc::new(ContainerLauncher {
        node: node.clone(),
        settings,
        claims: claims.clone(),
        services,
    });
    let backend = SupervisedPods::recover(state, vec![name.to_owned()], launcher, &ledger)
        .map_err(unusable)?;
    let server = farnode_provider_kit::mount(server, ledger, Arc::new(backend));
    let upkeep = async {
        tokio::join!(watchdog.run(), collect_images(node), scan_claims(claims));
    };
    Ok(server.run(upkeep).await?)
}

/// Fails now, and not at each port, if the machine does not have one of the addresses.
fn check_published(addresses: &[IpAddr]) -> Result<(), ContainerProviderError> {
    for ip in addresses {
        // A network whose loopback is down has no use for it, and runs pods all the same.
        if !ip.is_loopback()
            && let Err(error) = UdpSocket::bind((*ip, 0))
        {
            return Err(ContainerProviderError::Setup(format!(
                "--publish-address {ip}: {error}"
            )));
        }
    }
    Ok(())
}

fn expose_needed_paths(node: &mut Node, settings: &RuncSettings, devices: &OfferedDevices) {
    node.expose_program(&settings.runc);
    for (_, path) in &settings.trust_variables {
        node.expose(path);
    }
    for listed in &settings.host_paths {
        node.expose(&listed.real);
    }
    let edits = devices
        .values()
        .flatten()
        .flat_map(|device| [&device.shared, &device.own]);
    for path in BTreeSet::from_iter(edits.flat_map(|edits| edits.host_paths())) {
        node.expose(path);
    }
}

async fn start_server(
    args: &ContainerProviderArgs,
    state: &StateDir,
) -> Result<Server, ContainerProviderError> {
    let address = provider::listen_address(&args.server, state).map_err(|error| {
        ContainerProviderError::Setup(format!(
            "cannot listen in the state directory: {error}, or pass --listen"
        ))
    })?;
    let service = "farnode-provider-container";
    Ok(Server::start(&args.server, service, address, tls::PROVIDER_CALLERS).await?)
}

/// Fails if runc cannot be found.
fn supervisor_settings(
    args: &ContainerProviderArgs,
    node: &Node,
    host_paths: Vec<ListedPath>,
) -> Result<RuncSettings, ContainerProviderError> {
    let runc = machine::find_program(&args.runc).map_err(|why| {
        ContainerProviderError::Setup(format!(
            "{why}; install runc 1.2 or newer, or name it with --runc"
        ))
    })?;
    let hidden: Vec<PathBuf> = args
        .hide
        .iter()
        .chain([&node.layout.0])
        .filter_map(|path| path.canonicalize().ok())
        .collect();
    Ok(RuncSettings {
        layout: node.layout.clone(),
        runc,
        highest_id: node.ids.highest(),
        host_image: args.host_image,
        hidden,
        host_paths,
        published: args.network.published(),
        pod_range: args.network.pod_cidr,
        cluster_domain: args.network.cluster_domain.clone(),
        restart_backoff: args.restart_backoff,
        pull_progress_interval: args.images.pull_progress_interval,
        trust_variables: puller::trust_variables(),
    })
}

/// Starts or stops pasta, as `--egress` says. Under `auto`, a failure is only a warning.
async fn set_up_egress(
    watchdog: &mut NetworkWatchdog,
    args: &NetworkArgs,
) -> Result<(), ContainerProviderError> {
    if args.egress == Egress::None {
        return watchdog
            .stop_egress()
            .await
            .map_err(ContainerProviderError::setup);
    }
    let Err(why) = watchdog.start_egress(&args.pasta).await else {
        return Ok(());
    };
    if args.egress == Egress::Pasta {
        return Err(ContainerProviderError::Setup(format!(
            "pasta does not work here: {why}"
        )));
    }
    tracing::warn!("pods have no way out of the node, since pasta does not work here: {why}");
    Ok(())
}

/// Brings the image store down to its limit at each interval, for ever.
async fn collect_images(node: Arc<Node>) {
    loop {
        tokio::time::sleep(COLLECT_INTERVAL).await;
        let node = node.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || node.collect_images()).await {
            tracing::warn!(%error, "cannot collect unused images");
        }
    }
}

async fn scan_claims(claims: Arc<ClaimStore>) {
    loop {
        tokio::time::sleep(CLAIM_SCAN_INTERVAL).await;
        let claims = claims.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || claims.scan()).await {
            tracing::warn!(%error, "cannot check the storage of claims");
        }
    }
}
