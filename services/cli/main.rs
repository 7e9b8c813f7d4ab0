//! The `farnode` program: every service, provider and tool is one of its subcommands.

mod args;
mod cluster;
mod nodes;
mod output;
mod status;
mod uninstall;

use std::process::ExitCode;

use args::{Command, Provider};
use farnode_provider_process::supervisor;
use tokio::runtime::Builder;

/// The system's allocator takes a fifth of a pod's CPU time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    match run(args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", farnode_server::text::causes(&*error));
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    let mut runtime = match command {
        // These relay streams or work on files, which must not hold up heartbeats and pings.
        Command::NodeController(_)
        | Command::Provider(Provider::Process(_) | Provider::Cluster(_))
        | Command::Dev(_) => Builder::new_multi_thread(),
        // One thread is plenty for the rest, and saves both memory and the wake-ups between threads.
        _ => Builder::new_current_thread(),
    };
    let runtime = runtime.enable_all().build()?;
    let result: anyhow::Result<()> = runtime.block_on(async {
        match command {
            Command::Dev(args) => farnode_dev::run(args).await?,
            Command::InformerCache(args) => farnode_informer_cache::run(args).await?,
            Command::NodeController(args) => farnode_node_controller::run(args).await?,
            Command::Sync(args) => farnode_sync::run(args).await?,
            Command::Taint(args) => farnode_taint::run(args).await?,
            Command::Status(args) => status::run(args).await?,
            Command::Uninstall(args) => uninstall::run(args).await?,
            Command::Completions { shell } => farnode_server::text::say(args::completions(shell)),
            Command::Conformance(args) => farnode_conformance::run(args).await?,
            Command::Nodes(args) => nodes::run(args).await?,
            Command::Provider(Provider::Process(args)) => {
                farnode_provider_process::run(args).await?
            }
            Command::Provider(Provider::Cluster(args)) => {
                farnode_provider_cluster::run(args).await?
            }
            Command::Provider(Provider::Sim(args)) => farnode_provider_sim::run(args).await?,
            Command::Supervisor(args) => supervisor::run(args).await?,
            Command::Init => farnode_provider_process::init::run().await?,
            Command::Janitor => farnode_dev::janitor::run()?,
        }
        farnode_server::flush_spans().await;
        Ok(())
    });
    runtime.shutdown_timeout(std::time::Duration::from_secs(5));
    result.and_then(|()| Ok(farnode_kube::election::restart_if_deposed()?))
}
