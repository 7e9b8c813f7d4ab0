//! The taint service: lists, taints and drains any node, and keeps DaemonSets where they belong.

mod daemonsets;
mod drain;
mod grpc;
mod nodes;

use std::{num::NonZeroUsize, sync::Arc};

use farnode_kube::{
    KubeArgs,
    client::ConfigError,
    election::{Election, ElectionArgs},
    events::Recorder,
    names, selector,
};
use farnode_proto::taint::taint_service_server::TaintServiceServer;
use farnode_server::{Address, AddressError, Server, ServerArgs, tls};
use kube::core::Selector;

pub use crate::daemonsets::restore as restore_daemon_set;
use crate::{daemonsets::Placer, drain::Drainer, nodes::Nodes};

#[derive(Debug, clap::Args)]
#[command(mut_arg("listen", |listen| listen.default_value("127.0.0.1:7441")))]
pub struct Args {
    /// The informer cache
    #[arg(long, value_name = "ADDR")]
    cache: Address,

    /// How many nodes are drained at once. The rest are queued, unless they have a deadline
    #[arg(long, value_name = "N", default_value = "10")]
    max_concurrent_drains: NonZeroUsize,

    /// Drain only nodes whose labels match this selector [default: any node]
    #[arg(long, value_name = "SELECTOR", value_parser = selector::parse)]
    drain_selector: Option<Selector>,

    /// Pin marked DaemonSets to labelled nodes
    #[arg(long, default_value_t = true)]
    pin_daemonsets: bool,

    /// While any Node has this label, marked DaemonSets are pinned to the Nodes where it is "true"
    #[arg(long, value_name = "KEY", default_value = "servicelb.flomesh.io/enablelb", value_parser = label_key)]
    daemonset_node_label: String,

    /// The label that marks a DaemonSet for pinning, by being "false"
    #[arg(long, value_name = "KEY", default_value = "servicelb.flomesh.io/nodeselector", value_parser = label_key)]
    daemonset_marker_label: String,

    /// Add a node affinity to DaemonSets that would land on virtual nodes. This rolls each of them once
    #[arg(long)]
    exclude_daemonsets: bool,

    #[command(flatten)]
    election: ElectionArgs,

    #[command(flatten)]
    kube: KubeArgs,

    #[command(flatten)]
    server: ServerArgs,
}

fn label_key(text: &str) -> Result<String, String> {
    let valid = names::is_label_key(text.trim()).then(|| text.trim().to_owned());
    valid.ok_or_else(|| {
        format!(
            "a label's key has {}, after an optional DNS prefix and '/'",
            names::LABEL_SYNTAX
        )
    })
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--cache")]
    Cache(#[from] AddressError),
    #[error(transparent)]
    Kube(#[from] ConfigError),
    #[error(transparent)]
    Server(#[from] farnode_server::Error),
}

pub async fn run(args: Args) -> Result<(), Error> {
    args.cache.check_private(args.server.may_leave_machine())?;
    let cluster = args.kube.cluster().await?;
    let election = Election::new(&args.election, &cluster, "taint")?;
    // Edits of Nodes are compare-and-swap, so every replica makes them.
    let (serving, client) = (
        args.kube.client(&cluster)?,
        args.kube.client(&cluster.during(&election.term))?,
    );
    // A disruption budget also answers 429, and that is news for the drain, not something to sit out.
    let evictions = args.kube.client(&cluster.without_retries())?;
    let server = Server::start(
        &args.server,
        tls::TAINT,
        Address::loopback(0),
        &[tls::ADMIN],
    )
    .await?;

    let (events, send_events) = Recorder::new(client.clone(), "farnode-taint");
    let nodes = Arc::new(Nodes::new(serving.clone()));
    let evictor = drain::Evictor::new(
        serving,
        evictions,
        election.term.clone(),
        args.cache.clone(),
    );
    let scope = args.drain_selector.unwrap_or_default();
    let drainer = Arc::new(Drainer::new(
        nodes.clone(),
        evictor,
        events.clone(),
        args.max_concurrent_drains.get(),
        scope,
    ));
    let rules = daemonsets::Rules {
        node_label: args.daemonset_node_label,
        marker_label: args.daemonset_marker_label,
        pin: args.pin_daemonsets,
        exclude: args.exclude_daemonsets,
    };
    let placer = Arc::new(Placer::new(client, nodes.clone(), events, rules));

    let health = server.health();
    let server = server.with(TaintServiceServer::new(grpc::Service {
        nodes: nodes.clone(),
        drainer: drainer.clone(),
    }));
    let lead = async {
        tokio::join!(drainer.run(), placer.run(&args.cache), send_events);
    };
    let work = async {
        tokio::select! {
        () = nodes.follow(&args.cache, health) => {}
        () = election.lead(|| {}, Default::default, lead) => {}
        }
    };
    let served = server.run(work).await;
    election.resign().await;
    Ok(served?)
}
