//! `farnode nodes`: the taint service's client.

mod drain;
mod list;

use std::time::Duration;

use anyhow::anyhow;
use farnode_clients::within;
use farnode_kube::taints::TaintError;
use farnode_proto::{
    MAX_RESPONSE_BYTES,
    taint::{taint_service_client::TaintServiceClient, *},
};
use farnode_server::{
    Address,
    text::{self, say},
    tls,
};
use tonic::{Status, transport::Channel};

const DEADLINE: Duration = Duration::from_secs(60);

type Client = TaintServiceClient<Channel>;

#[derive(clap::Args)]
pub struct Args {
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
    action: Action,

    #[command(flatten)]
    tls: tls::TlsArgs,
}

#[derive(clap::Args)]
struct Target {
    /// A node's name or its instance ID
    node: String,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List every node, real or virtual
    List(list::Args),
    /// Add a taint, or change its value
    Taint {
        #[command(flatten)]
        target: Target,
        /// The value defaults to Exists
        #[arg(value_name = "KEY[=VALUE]:EFFECT")]
        taint: String,
    },
    /// Remove a taint, or all with that key
    Untaint {
        #[command(flatten)]
        target: Target,
        #[arg(value_name = "KEY[:EFFECT]")]
        taint: String,
    },
    /// Keep new pods off a node
    Cordon(Target),
    /// Let new pods onto a node again, and cancel any drain of it
    Uncordon(Target),
    /// Evict a node's pods
    Drain(drain::Args),
}

async fn connect(server: &Address) -> Result<Client, Status> {
    Ok(
        Client::new(farnode_clients::connect(server, tls::TAINT).await?)
            .max_decoding_message_size(MAX_RESPONSE_BYTES),
    )
}

fn say_changed(node: Option<Node>, changed: bool, what: &str) {
    say(format_args!(
        "node/{} {}{what}",
        text::one_line(&node.unwrap_or_default().name),
        if changed { "" } else { "already " }
    ));
}

/// Splits `KEY[=VALUE][:EFFECT]`. The service judges the parts.
fn split(taint: &str) -> [String; 3] {
    let (pair, effect) = taint.rsplit_once(':').unwrap_or((taint, ""));
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    [key, value, effect].map(str::to_owned)
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    args.server
        .check_private(args.insecure || args.tls.is_on())?;
    args.tls.install()?;
    act(&args.server, args.action)
        .await
        .map_err(|status| anyhow!(text::status(&status)))
}

async fn act(server: &Address, action: Action) -> Result<(), Status> {
    let mut client = connect(server).await?;
    match action {
        Action::List(args) => args.print(
            &within(DEADLINE, ListNodesRequest {}, |request| {
                client.list_nodes(request)
            })
            .await?
            .nodes,
        ),
        Action::Taint { taint, .. } if !taint.contains(':') => {
            return Err(Status::invalid_argument(TaintError::Syntax.to_string()));
        }
        Action::Taint {
            target: Target { node },
            taint,
        } => {
            let [key, value, effect] = split(&taint);
            let answer = within(
                DEADLINE,
                TaintRequest {
                    node,
                    key,
                    value,
                    effect,
                },
                |request| client.taint(request),
            )
            .await?;
            say_changed(answer.node, answer.changed, "tainted");
        }
        Action::Untaint {
            target: Target { node },
            taint,
        } => {
            // kubectl's users end it with a dash.
            let [key, _, effect] = split(taint.trim().trim_end_matches('-'));
            let answer = within(DEADLINE, UntaintRequest { node, key, effect }, |request| {
                client.untaint(request)
            })
            .await?;
            say_changed(answer.node, answer.changed, "untainted");
        }
        Action::Cordon(Target { node }) => {
            let answer = within(DEADLINE, CordonRequest { node }, |request| {
                client.cordon(request)
            })
            .await?;
            say_changed(answer.node, answer.changed, "cordoned");
        }
        Action::Uncordon(Target { node }) => {
            let answer = within(DEADLINE, UncordonRequest { node }, |request| {
                client.uncordon(request)
            })
            .await?;
            say_changed(answer.node, answer.changed, "uncordoned");
        }
        Action::Drain(args) => drain::run(server, client, args).await?,
    }
    Ok(())
}
