//! The released items of `farnode-provider-cluster`. This file never changes; see main.rs.

use std::fmt::{Debug, Display};

use farnode_kube::client::ConfigError;
use farnode_provider_cluster::{Args, Error};

// farnode_provider_cluster

async fn run(args: Args) -> Result<(), Error> {
    farnode_provider_cluster::run(args).await
}

// farnode_provider_cluster::Args

fn args_traits()
where
    Args: Debug + Send + Sync + clap::Args,
{
}

// farnode_provider_cluster::Error

fn error_variants() {
    let _: fn(ConfigError) -> Error = Error::Kube;
    let _: fn(farnode_server::Error) -> Error = Error::Server;
}

fn error_traits()
where
    Error: Debug + Display + Send + Sync + std::error::Error + From<ConfigError>,
    Error: From<farnode_server::Error>,
{
}
