//! The released items of `farnode-conformance`. This file never changes; see main.rs.

use std::{
    fmt::{Debug, Display},
    path::PathBuf,
};

use farnode_conformance::{Args, Error};
use farnode_server::{Address, AddressError};

// farnode_conformance

async fn run(args: Args) -> Result<(), Error> {
    farnode_conformance::run(args).await
}

// farnode_conformance::Args

fn args_traits()
where
    Args: Debug + Send + Sync + clap::Args,
{
}

// farnode_conformance::Error

fn error_variants() {
    let _: fn(AddressError) -> Error = Error::Address;
    let _: fn(farnode_server::tls::Error) -> Error = Error::Tls;
    let _: fn(String) -> Error = Error::NoSuchCheck;
    let _: fn(Address, String) -> Error = Error::Unreachable;
    let _: fn(PathBuf, std::io::Error) -> Error = Error::Junit;
    let _: fn(std::io::Error) -> Error = Error::Signals;
    let _: Error = Error::Interrupted;
    let _: fn(String) -> Error = Error::Leftovers;
    let _: fn(usize) -> Error = Error::Failed;
}

fn error_traits()
where
    Error: Debug + Display + Send + Sync + std::error::Error + From<AddressError>,
    Error: From<farnode_server::tls::Error>,
{
}
