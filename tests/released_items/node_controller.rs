//! The released items of `farnode-node-controller`. This file never changes; see main.rs.

use std::fmt::{Debug, Display};

use farnode_clients::provider::ProvidersError;
use farnode_kube::client::ConfigError;
use farnode_node_controller::{Args, Error};

// farnode_node_controller

async fn run(args: Args) -> Result<(), Error> {
    farnode_node_controller::run(args).await
}

// farnode_node_controller::Args

fn args_traits()
where
    Args: Debug + Send + Sync + clap::Args,
{
}

// farnode_node_controller::Error

fn error_variants() {
    let _: fn(ProvidersError) -> Error = Error::Providers;
    let _: fn(String) -> Error = Error::UnknownProvider;
    let _: fn(farnode_kubelet_api::Error) -> Error = Error::Kubelet;
    let _: fn(ConfigError) -> Error = Error::Kube;
    let _: fn(farnode_server::Error) -> Error = Error::Server;
}

fn error_traits()
where
    Error: Debug + Display + Send + Sync + std::error::Error + From<ConfigError>,
    Error: From<ProvidersError> + From<farnode_kubelet_api::Error> + From<farnode_server::Error>,
{
}
