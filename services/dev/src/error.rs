//! The one error of this crate.

use std::fmt::Display;

use farnode_server::text::causes;

/// What failed, and why. It ends up as one line for a person, so there are no kinds to match on.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DevError(pub(crate) String);

pub trait Explain<T> {
    /// Turns an error into `WHAT: CAUSE`.
    fn explain(self, what: impl Display) -> Result<T, DevError>;
}

impl<T, E: std::error::Error> Explain<T> for Result<T, E> {
    fn explain(self, what: impl Display) -> Result<T, DevError> {
        self.map_err(|error| DevError(format!("{what}: {}", causes(&error))))
    }
}
