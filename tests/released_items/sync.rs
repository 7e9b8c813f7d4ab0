//! The released items of `farnode-sync`. This file never changes; see main.rs.

use std::fmt::{Debug, Display};

use farnode_clients::provider::ProvidersError;
use farnode_kube::client::ConfigError;
use farnode_server::AddressError;
use farnode_sync::{Args, Error};

// farnode_sync

async fn run(args: Args) -> Result<(), Error> {
    farnode_sync::run(args).await
}

// farnode_sync::Args

fn args_traits()
where
    Args: Debug + Send + Sync + clap::Args,
{
}

// farnode_sync::Error

fn error_variants() {
    let _: fn(AddressError) -> Error = Error::Cache;
    let _: fn(ProvidersError) -> Error = Error::Providers;
    let _: fn(ConfigError) -> Error = Error::Kube;
    let _: fn(farnode_server::Error) -> Error = Error::Server;
}

fn error_traits()
where
    Error: Debug + Display + Send + Sync + std::error::Error + From<AddressError>,
    Error: From<ConfigError> + From<ProvidersError> + From<farnode_server::Error>,
{
}
