//! How a check ends, and the assertions that end one early.

use std::fmt::Display;

use farnode_server::text;
use tonic::{Code, Status};

/// Why a check ended early.
pub enum CheckExit {
    /// The provider broke the rule. The text follows `got:` in the report.
    Violation(String),
    /// The check does not apply, for this reason.
    Skip(String),
}

pub type CheckResult<T = ()> = Result<T, CheckExit>;

/// An error that a check passes on with `?` is one that the provider should not have given.
impl From<Status> for CheckExit {
    fn from(status: Status) -> Self {
        let code = code_name(status.code());
        Self::Violation(format!("{code}: {}", text::status(&status)))
    }
}

/// A violation unless the condition holds. `got` says what the provider gave instead.
pub fn require(condition: bool, got: impl Display) -> CheckResult {
    if condition {
        return Ok(());
    }
    Err(CheckExit::Violation(got.to_string()))
}

/// A violation unless the answer is an error with this code.
pub fn require_code<T>(answer: Result<T, Status>, code: Code) -> CheckResult {
    let got = match answer {
        Err(status) if status.code() == code => return Ok(()),
        Err(status) => format!("{} ({})", code_name(status.code()), text::status(&status)),
        Ok(_) => "OK".to_owned(),
    };
    let due = code_name(code);
    Err(CheckExit::Violation(format!("{got}, where {due} is due")))
}

/// A code as the contract spells it, such as NOT_FOUND.
fn code_name(code: Code) -> String {
    let mut name = String::new();
    for letter in format!("{code:?}").chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_uppercase());
    }
    name
}
