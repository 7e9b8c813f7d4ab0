//! What can be wrong with a cluster's configuration. No message quotes a credential.

use farnode_core::text;
use kube::config::KubeconfigError;

/// Why a cluster's configuration cannot be used. It says where that configuration came from.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {origin}: {problem}")]
pub struct ConfigError {
    origin: String,
    problem: String,
}

/// A [`ConfigError`] that has yet to be told where the configuration came from.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigProblem(String);

impl ConfigProblem {
    pub fn new(message: impl AsRef<str>) -> Self {
        Self(text::one_line(message.as_ref()))
    }

    pub fn caused_by(error: impl std::error::Error) -> Self {
        Self(text::causes(&error))
    }

    pub fn within(self, origin: &str) -> ConfigError {
        ConfigError {
            origin: origin.to_owned(),
            problem: self.0,
        }
    }
}

impl From<KubeconfigError> for ConfigProblem {
    fn from(error: KubeconfigError) -> Self {
        let KubeconfigError::Parse(error) = error else {
            return Self::caused_by(error);
        };
        // Below its first line the parser quotes the file, credentials and all.
        let message = error.to_string();
        let place = message.lines().next().unwrap_or_default();
        Self::new(format!("it is not a valid kubeconfig: {place}"))
    }
}
