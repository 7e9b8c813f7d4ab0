//! Why a server cannot start, or has stopped.

use std::io;

use crate::{
    address::{Address, AddressError},
    tls::TlsError,
};

/// Why a server cannot start, or has stopped. Each of these ends the process.
#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    /// An address in the flags may not be used.
    #[error(transparent)]
    Address(#[from] AddressError),
    /// A TLS file cannot be used.
    #[error(transparent)]
    Tls(#[from] TlsError),
    /// The `OTEL_*` variables are not valid.
    #[error("cannot export traces: {0}")]
    Traces(String),
    /// The address cannot be bound, as when it is in use.
    #[error("cannot listen on {0}")]
    Listen(Address, #[source] io::Error),
    /// Serving gRPC failed after the start.
    #[error("the gRPC server failed")]
    Grpc(#[from] tonic::transport::Error),
    /// The built-in descriptors of the APIs cannot be read.
    #[error("cannot set up gRPC reflection")]
    Reflection(#[from] tonic_reflection::server::Error),
    /// Serving HTTP, catching signals or reading a socket's address failed.
    #[error("the server failed")]
    Io(#[from] io::Error),
}
