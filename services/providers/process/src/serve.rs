//! Starts the provider, or halts its pods.

use std::{io, path::Path, sync::Arc};

use farnode_pod_runner::{
    machine,
    provider::{self, SupervisedPods},
    state::StateDir,
};
use farnode_provider_kit::Ledger;
use farnode_server::{Address, Server, tls};

use crate::{
    container_id, error::ProcessProviderError, flags::ProcessProviderArgs,
    launcher::ProcessLauncher, settings::ProcessSettings,
};

/// The format of the state directory, which `farnode_pod_runner::state` describes.
const STATE_VERSION: &str = "1";

/// Serves until SIGTERM or SIGINT, and leaves the pods running. With `--halt`, it ends their
/// processes instead of serving.
pub async fn run(args: ProcessProviderArgs) -> Result<(), ProcessProviderError> {
    match &args.node {
        Some(node) if !args.halt => serve(&args, node).await,
        _ => halt(&args.state_dir)
            .await
            .map_err(|error| ProcessProviderError::State(args.state_dir.clone(), error)),
    }
}

async fn halt(state_dir: &Path) -> io::Result<()> {
    // The directory's lock keeps out a provider, which would start the pods again.
    let state = StateDir::open_existing(state_dir, STATE_VERSION)?;
    provider::halt(&state, container_id::kill_leftovers).await
}

async fn serve(args: &ProcessProviderArgs, node: &str) -> Result<(), ProcessProviderError> {
    let unusable = |error| ProcessProviderError::State(args.state_dir.clone(), error);
    let state = StateDir::open(&args.state_dir, STATE_VERSION).map_err(unusable)?;
    let address = provider::listen_address(&args.server, &state)?;
    let server = Server::start(
        &args.server,
        "farnode-provider-process",
        address.clone(),
        tls::PROVIDER_CALLERS,
    )
    .await?;

    let ips = match args.pod_ip.or_else(machine::own_ip) {
        Some(ip) => vec![ip.to_string()],
        None => Vec::new(),
    };
    let ledger = Ledger::default();
    ledger.offer(
        args.capacity
            .node("process", node, ips.clone(), state.path()),
    );

    let program = std::env::current_exe().map_err(|error| {
        ProcessProviderError::Isolation(format!("cannot find the farnode program: {error}"))
    })?;
    let socket = match &address {
        Address::Unix(path) => Some(path.as_path()),
        Address::Tcp { .. } => None,
    };
    let settings = ProcessSettings {
        program,
        restart_backoff: args.restart_backoff,
        isolation: args.isolation.resolve(&state, socket)?,
        ips,
    };

    let launcher = Arc::new(ProcessLauncher { settings });
    let backend = SupervisedPods::recover(state, vec![node.to_owned()], launcher, &ledger)
        .map_err(unusable)?;
    let server = farnode_provider_kit::mount(server, ledger, Arc::new(backend));
    Ok(server.run(std::future::pending()).await?)
}
