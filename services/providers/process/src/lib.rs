//! The process provider: one node, whose containers are process groups on this machine.
//!
//! Each pod has a supervisor, a small process of its own that starts, restarts and stops the containers and records
//! what they do in the state directory. The provider only passes on orders and reports, so pods outlive it.

mod backend;
mod check;
mod host;
pub mod init;
mod isolation;
mod log_reader;
mod logs;
mod monitor;
mod state;
mod stats;
mod streams;
pub mod supervisor;

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use farnode_provider_kit::Ledger;
use farnode_server::{Address, Server, ServerArgs, flags, tls};

use crate::state::StateDir;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The node's name
    #[arg(long, value_name = "NAME", required_unless_present = "halt", value_parser = farnode_kube::names::node_name)]
    node: Option<String>,

    /// Where pods' records, files and logs are kept. Unless --listen is given, it serves on provider.sock there
    #[arg(long, value_name = "DIR")]
    state_dir: PathBuf,

    /// Serve nothing: end every process of the state directory's pods, as a shutdown of the machine would
    #[arg(long)]
    halt: bool,

    #[command(flatten)]
    node_shape: host::Args,

    #[command(flatten)]
    isolation: isolation::Args,

    /// The first wait between a container's restarts. It doubles up to 30 times this
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = flags::period)]
    restart_backoff: Duration,

    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the state directory {}", .0.display())]
    State(PathBuf, #[source] io::Error),
    #[error("{0}")]
    Isolation(String),
    #[error(transparent)]
    Server(#[from] farnode_server::Error),
}

pub async fn run(args: Args) -> Result<(), Error> {
    let unusable = |error| Error::State(args.state_dir.clone(), error);
    let Some(node) = args.node.as_ref().filter(|_| !args.halt) else {
        return monitor::halt(&args.state_dir).await.map_err(unusable);
    };
    let state = StateDir::open(&args.state_dir).map_err(unusable)?;
    let default = match &args.server.listen {
        Some(address) => address.clone(),
        None => Address::unix(state.path().join("provider.sock"))
            .map_err(farnode_server::Error::from)?,
    };
    let server = Server::start(
        &args.server,
        "farnode-provider-process",
        default.clone(),
        tls::PROVIDER_CALLERS,
    )
    .await?;
    let socket = if let Address::Unix(path) = default {
        Some(path)
    } else {
        None
    };

    let ledger = Ledger::default();
    ledger.offer(host::describe(node, &args.node_shape, state.path()));
    let settings = supervisor::Settings {
        program: std::env::current_exe().map_err(|error| {
            Error::Isolation(format!("cannot find the farnode program: {error}"))
        })?,
        restart_backoff: args.restart_backoff,
        isolation: args.isolation.settle(state.path(), socket.into_iter())?,
        ips: args.node_shape.ips(),
    };
    let backend = backend::Processes::recover(state, node, settings, &ledger).map_err(unusable)?;
    Ok(
        farnode_provider_kit::mount(server, ledger, Arc::new(backend))
            .run(std::future::pending())
            .await?,
    )
}
