//! `farnode nodes`: the taint service's client.

mod client;
mod drain;
mod drain_display;
mod edit;
mod list;

use anyhow::anyhow;
use farnode_server::{Address, text, tls::TlsArgs};
use tonic::Status;

use self::client::NodeArg;

#[derive(clap::Args)]
pub struct NodesArgs {
    /// The taint service
    #[arg(
        long,
        value_name = "ADDR",
        default_value = "127.0.0.1:7441",
        global = true
    )]
    server: Address,

    /// Dial without TLS beyond loopback and Unix sockets
    #[arg(long, global = true)]
    insecure: bool,

    #[command(subcommand)]
    command: NodesCommand,

    #[command(flatten)]
    tls: TlsArgs,
}

#[derive(clap::Subcommand)]
enum NodesCommand {
    /// List every node, real or virtual
    List(list::NodeListArgs),
    /// Add a taint, or change its value
    Taint {
        #[command(flatten)]
        target: NodeArg,
        /// The value defaults to Exists
        #[arg(value_name = "KEY[=VALUE]:EFFECT")]
        taint: String,
    },
    /// Remove a taint, or all with that key
    Untaint {
        #[command(flatten)]
        target: NodeArg,
        #[arg(value_name = "KEY[:EFFECT]")]
        taint: String,
    },
    /// Keep new pods off a node
    Cordon(NodeArg),
    /// Let new pods onto a node again, and cancel any drain of it
    Uncordon(NodeArg),
    /// Evict a node's pods
    Drain(drain::NodeDrainArgs),
}

pub async fn run(args: NodesArgs) -> anyhow::Result<()> {
    let may_leave_machine = args.insecure || args.tls.is_on();
    args.server.check_private(may_leave_machine)?;
    args.tls.install()?;

    dispatch(&args.server, args.command)
        .await
        .map_err(|status| anyhow!(text::status(&status)))
}

async fn dispatch(server: &Address, command: NodesCommand) -> Result<(), Status> {
    let client = client::connect(server).await?;
    match command {
        NodesCommand::List(args) => list::run(client, args).await,
        NodesCommand::Taint { target, taint } => edit::taint(client, target.node, &taint).await,
        NodesCommand::Untaint { target, taint } => edit::untaint(client, target.node, &taint).await,
        NodesCommand::Cordon(target) => edit::cordon(client, target.node).await,
        NodesCommand::Uncordon(target) => edit::uncordon(client, target.node).await,
        NodesCommand::Drain(args) => drain::run(server, client, args).await,
    }
}
