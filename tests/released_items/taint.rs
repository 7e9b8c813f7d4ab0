//! The released items of `farnode-taint`. This file never changes; see main.rs.

use std::fmt::{Debug, Display};

use farnode_kube::client::ConfigError;
use farnode_server::AddressError;
use farnode_taint::{Args, Error};
use k8s_openapi::api::apps::v1::DaemonSet;

// farnode_taint

const _: fn(&mut DaemonSet) = farnode_taint::restore_daemon_set;

async fn run(args: Args) -> Result<(), Error> {
    farnode_taint::run(args).await
}

// farnode_taint::Args

fn args_traits()
where
    Args: Debug + Send + Sync + clap::Args,
{
}

// farnode_taint::Error

fn error_variants() {
    let _: fn(AddressError) -> Error = Error::Cache;
    let _: fn(ConfigError) -> Error = Error::Kube;
    let _: fn(farnode_server::Error) -> Error = Error::Server;
}

fn error_traits()
where
    Error: Debug + Display + Send + Sync + std::error::Error + From<AddressError>,
    Error: From<ConfigError> + From<farnode_server::Error>,
{
}
