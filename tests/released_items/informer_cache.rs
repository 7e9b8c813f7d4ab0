//! The released items of `farnode-informer-cache`. This file never changes; see main.rs.

use std::fmt::{Debug, Display};

use farnode_informer_cache::{Args, Error};
use farnode_kube::client::ConfigError;

// farnode_informer_cache

async fn run(args: Args) -> Result<(), Error> {
    farnode_informer_cache::run(args).await
}

// farnode_informer_cache::Args

fn args_traits()
where
    Args: Debug + Send + Sync + clap::Args,
{
}

// farnode_informer_cache::Error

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
