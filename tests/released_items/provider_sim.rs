//! The released items of `farnode-provider-sim`. This file never changes; see main.rs.

use std::fmt::Debug;

use farnode_provider_sim::Args;

// farnode_provider_sim

async fn run(args: Args) -> Result<(), farnode_server::Error> {
    farnode_provider_sim::run(args).await
}

// farnode_provider_sim::Args

fn args_traits()
where
    Args: Debug + Send + Sync + clap::Args,
{
}
