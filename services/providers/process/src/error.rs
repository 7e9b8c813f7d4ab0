//! Why the provider cannot run.

use std::{io, path::PathBuf};

/// Why the provider could not start, serve or halt.
#[derive(Debug, thiserror::Error)]
pub enum ProcessProviderError {
    /// The state directory at this path cannot be used, or its pods could not be halted.
    #[error("cannot use the state directory {}", .0.display())]
    State(PathBuf, #[source] io::Error),
    /// Pods cannot be run on this machine in the way that the flags ask for.
    #[error("{0}")]
    Isolation(String),
    /// The gRPC server failed.
    #[error(transparent)]
    Server(#[from] farnode_server::ServerError),
}
