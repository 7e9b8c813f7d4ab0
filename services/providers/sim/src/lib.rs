//! The sim provider: any number of nodes whose pods only pretend to run, for load tests and for trying schedulers.

mod pods;
mod script;
mod streams;

use std::sync::Arc;

use farnode_kube::{names::node_name, quantity::Amount};
use farnode_proto::provider::Node;
use farnode_provider_kit::Ledger;
use farnode_server::{Address, Error, Server, ServerArgs, tls};

#[derive(Debug, clap::Args)]
#[command(mut_arg("listen", |listen| listen.default_value("127.0.0.1:7450")))]
pub struct Args {
    /// How many nodes to offer
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(..=10_000))]
    nodes: u16,

    /// Nodes are named PREFIX-0, PREFIX-1 and so on
    #[arg(long, value_name = "PREFIX", default_value = "sim", value_parser = prefix)]
    node_prefix: String,

    /// Each node's CPUs
    #[arg(long, value_name = "QUANTITY", default_value = "32", value_parser = Amount::check)]
    cpu: String,

    /// Each node's memory
    #[arg(long, value_name = "QUANTITY", default_value = "128Gi", value_parser = Amount::check)]
    memory: String,

    /// How many pods each node takes
    #[arg(long, value_name = "N", default_value_t = 5000)]
    pods: u32,

    #[command(flatten)]
    server: ServerArgs,
}

fn prefix(text: &str) -> Result<String, &'static str> {
    node_name(&format!("{text}-9999")).map(|_| text.to_owned())
}

pub async fn run(args: Args) -> Result<(), Error> {
    let server = Server::start(
        &args.server,
        "farnode-provider-sim",
        Address::loopback(0),
        tls::PROVIDER_CALLERS,
    )
    .await?;
    let ledger = Ledger::default();
    let capacity = [
        ("cpu", args.cpu),
        ("memory", args.memory),
        ("pods", args.pods.to_string()),
        ("ephemeral-storage", "1Ti".to_owned()),
    ];
    for index in 0..args.nodes {
        let name = format!("{}-{index}", args.node_prefix);
        let capacity = capacity
            .iter()
            .map(|(name, quantity)| (name.to_string(), quantity.clone()))
            .collect();
        ledger.offer(Node {
            provider_id: format!("sim:///{name}"),
            name,
            capacity,
            ..Default::default()
        });
    }
    farnode_provider_kit::mount(server, ledger.clone(), Arc::new(pods::Sim::new(ledger)))
        .run(std::future::pending())
        .await
}
