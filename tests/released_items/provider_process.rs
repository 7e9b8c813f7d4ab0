//! The released items of `farnode-provider-process`. This file never changes; see main.rs.

use std::{
    fmt::{Debug, Display},
    path::PathBuf,
};

use farnode_provider_process::{Args, Error, init, supervisor};

// farnode_provider_process

async fn run(args: Args) -> Result<(), Error> {
    farnode_provider_process::run(args).await
}

// farnode_provider_process::Args

fn args_traits()
where
    Args: Debug + Send + Sync + clap::Args,
{
}

// farnode_provider_process::Error

fn error_variants() {
    let _: fn(PathBuf, std::io::Error) -> Error = Error::State;
    let _: fn(String) -> Error = Error::Isolation;
    let _: fn(farnode_server::Error) -> Error = Error::Server;
}

fn error_traits()
where
    Error: Debug + Display + Send + Sync + std::error::Error + From<farnode_server::Error>,
{
}

// farnode_provider_process::init

const _: &str = init::SUBCOMMAND;

async fn init_run() -> std::io::Result<()> {
    init::run().await
}

// farnode_provider_process::supervisor

const _: &str = supervisor::SUBCOMMAND;

async fn supervisor_run(args: supervisor::Args) -> std::io::Result<()> {
    supervisor::run(args).await
}

// farnode_provider_process::supervisor::Args

fn supervisor_args_traits()
where
    supervisor::Args: Debug + Send + Sync + clap::Args,
{
}
