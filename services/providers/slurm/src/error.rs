//! Why the provider cannot run.

use std::{io, path::PathBuf};

/// Why the provider could not start or serve.
#[derive(Debug, thiserror::Error)]
pub enum SlurmProviderError {
    /// The state directory at this path cannot be used.
    #[error("cannot use the state directory {}", .0.display())]
    State(PathBuf, #[source] io::Error),
    /// The flags do not fit this machine or its Slurm.
    #[error("{0}")]
    Setup(String),
    /// The gRPC server failed.
    #[error(transparent)]
    Server(#[from] farnode_server::ServerError),
}
