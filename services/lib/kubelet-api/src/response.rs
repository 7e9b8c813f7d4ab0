//! The answer to a request that fails.

use axum::response::{AppendHeaders, IntoResponse, Response};
use farnode_kube::ApiError;
use farnode_server::text::one_line;
use http::{HeaderName, StatusCode};

/// A status code, and a message that is sent as one line of plain text.
#[derive(Debug)]
pub struct ErrorResponse {
    code: StatusCode,
    pub message: String,
    header: Option<(HeaderName, String)>,
}

impl ErrorResponse {
    pub fn new(code: StatusCode, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            header: None,
        }
    }

    pub fn with_header(self, name: HeaderName, value: impl Into<String>) -> Self {
        Self {
            header: Some((name, value.into())),
            ..self
        }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }
}

impl From<ApiError> for ErrorResponse {
    fn from(error: ApiError) -> Self {
        Self::internal(format!("a request to the API server failed: {error}"))
    }
}

impl IntoResponse for ErrorResponse {
    fn into_response(self) -> Response {
        let headers = AppendHeaders(self.header);
        (self.code, headers, one_line(&self.message)).into_response()
    }
}
