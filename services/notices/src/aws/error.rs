//! Why AWS cannot be called at all, or why one call failed.

use serde_json::Value;

/// AWS has no code of its own for this, so we make one up from its message.
pub const NO_ACTIVE_HOOK: &str = "NoActiveLifecycleAction";

/// The `AWS_*` variables or files cannot be used. The text says which, and what to try.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct AwsSetupError(pub(super) String);

#[derive(Debug, thiserror::Error)]
#[error("{action} failed: {failure}")]
pub struct AwsCallError {
    pub action: &'static str,
    pub failure: AwsFailure,
}

#[derive(Debug, thiserror::Error)]
pub enum AwsFailure {
    #[error("{0}")]
    Credentials(String),
    #[error("{0}")]
    NoAnswer(String),
    #[error("AWS answered {code}{}", advice(code))]
    Refused { code: String },
    #[error("the answer cannot be read; check the endpoint")]
    Unreadable,
}

impl AwsCallError {
    pub fn unreadable(action: &'static str) -> Self {
        Self {
            action,
            failure: AwsFailure::Unreadable,
        }
    }

    pub fn has_code(&self, wanted: &str) -> bool {
        matches!(&self.failure, AwsFailure::Refused { code } if code == wanted)
    }
}

impl AwsFailure {
    /// Takes the code from an error in JSON or in XML. Without one, the HTTP status stands in.
    pub fn refusal(status: http::StatusCode, body: &[u8]) -> Self {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let xml = String::from_utf8_lossy(body);
        let code = match json["__type"].as_str() {
            Some(qualified) => qualified.rsplit('#').next(),
            None => xml
                .split("<Code>")
                .nth(1)
                .and_then(|rest| rest.split('<').next()),
        };
        let code = match code {
            Some("ValidationError") if xml.contains("No active Lifecycle Action") => {
                NO_ACTIVE_HOOK.to_owned()
            }
            Some(code) if is_error_code(code) => code.to_owned(),
            _ => format!("HTTP {}", status.as_u16()),
        };
        Self::Refused { code }
    }
}

/// Whether the text has the form of an error's code, which leaves no room for a token.
pub fn is_error_code(text: &str) -> bool {
    let is_plain = text
        .bytes()
        .all(|byte| byte.is_ascii_alphabetic() || byte == b'.');
    is_plain && (1..=64).contains(&text.len())
}

fn advice(code: &str) -> &'static str {
    match code {
        "AccessDenied" | "AccessDeniedException" | "UnauthorizedOperation" => {
            "; allow this call in the IAM policy"
        }
        "QueueDoesNotExist" | "AWS.SimpleQueueService.NonExistentQueue" => "; check --queue-url",
        "InvalidClientTokenId" | "SignatureDoesNotMatch" | "AuthFailure" | "ExpiredToken" => {
            "; check the credentials, the region and the clock"
        }
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_code_of_a_refusal_is_shown() {
        let cases = [
            (
                r#"{"__type":"com.amazonaws.sqs#QueueDoesNotExist","message":"token 1"}"#,
                "AWS answered QueueDoesNotExist; check --queue-url",
            ),
            (
                "<Error><Code>ValidationError</Code><Message>token 1</Message></Error>",
                "AWS answered ValidationError",
            ),
            ("<Code>token 1</Code>", "AWS answered HTTP 400"),
            ("token 1", "AWS answered HTTP 400"),
        ];
        for (body, shown) in cases {
            let failure = AwsFailure::refusal(http::StatusCode::BAD_REQUEST, body.as_bytes());
            assert_eq!(failure.to_string(), shown);
        }
    }
}
