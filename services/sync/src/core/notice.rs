//! What is wrong with a pod, in the form that its status and its Events take.

use farnode_core::text::one_line;

/// A reason in CamelCase, and a message for people. Each is one line of bounded length.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub reason: String,
    pub message: String,
}

impl Notice {
    pub fn new(reason: &str, message: impl AsRef<str>) -> Self {
        Self {
            reason: one_line(reason),
            message: one_line(message.as_ref()),
        }
    }
}
