//! The error of a request to the API server.

use std::fmt;

use farnode_core::text;

/// A failed request to the API server, shown on one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiError {
    /// The HTTP status, if the server answered.
    pub code: Option<u16>,
    /// What went wrong, as one bounded line with no control characters.
    pub message: String,
}

impl ApiError {
    /// Whether the server answered with this HTTP status.
    pub fn is(&self, code: u16) -> bool {
        self.code == Some(code)
    }

    /// A failure that has no HTTP status, described by the error and its causes.
    pub fn other(error: &dyn std::error::Error) -> Self {
        Self {
            code: None,
            message: text::causes(error),
        }
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                // Only the cause names the budget that blocks an eviction.
                let mut causes = status.details.iter().flat_map(|details| &details.causes);
                let message = match causes.find(|cause| cause.reason == "DisruptionBudget") {
                    Some(budget) => &budget.message,
                    None => &status.message,
                };
                Self {
                    code: Some(status.code),
                    message: text::one_line(message),
                }
            }
            other => Self::other(&other),
        }
    }
}

impl From<kube::core::request::Error> for ApiError {
    fn from(error: kube::core::request::Error) -> Self {
        Self::other(&error)
    }
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        // serde's own message quotes the value that it could not read, which may be a secret.
        Self {
            code: None,
            message: format!("unexpected JSON at column {}", error.column()),
        }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}
