//! The provider's error, and how an I/O error gets its context.

use std::{fmt::Display, io, path::PathBuf};

use farnode_core::text::causes;

/// Why the provider, or `farnode images`, cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum ContainerProviderError {
    /// The state directory cannot be read or written, or is not ours.
    #[error("cannot use the state directory {}", .0.display())]
    State(PathBuf, #[source] io::Error),
    /// A flag's value cannot be used, or the machine lacks something. The text says what to try.
    #[error("{0}")]
    Setup(String),
    /// The image store has failed.
    #[error(transparent)]
    Images(#[from] farnode_images::ImageError),
    /// The gRPC server has failed.
    #[error(transparent)]
    Server(#[from] farnode_server::ServerError),
}

impl ContainerProviderError {
    pub(crate) fn setup(error: io::Error) -> Self {
        Self::Setup(error.to_string())
    }
}

/// Names the action that failed in an error.
pub(crate) trait ActionContext<T> {
    /// The error reads "cannot ACTION: CAUSES". It loses its [`io::ErrorKind`].
    fn cannot(self, action: impl Display) -> io::Result<T>;
}

impl<T, E: std::error::Error> ActionContext<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> io::Result<T> {
        self.map_err(|error| io::Error::other(format!("cannot {action}: {}", causes(&error))))
    }
}
