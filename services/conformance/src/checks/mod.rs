//! Every check, in a file for each part of the contract, and the choice among them by `--only`.

mod apply;
mod changes;
mod features;
mod logs;
mod nodes;
mod objects;
mod port_forward;
mod restart;
mod sessions;
mod stats;
mod stop;

use crate::{check::Check, error::ConformanceError};

const GROUPS: &[&[Check]] = &[
    nodes::ALL,
    apply::ALL,
    stop::ALL,
    features::ALL,
    changes::ALL,
    logs::ALL,
    stats::ALL,
    sessions::ALL,
    port_forward::ALL,
    objects::ALL,
    restart::ALL,
];

/// The checks that match any of the patterns, or all if there is no pattern. Fails if a pattern
/// matches no check.
pub fn select(patterns: &[String]) -> Result<Vec<&'static Check>, ConformanceError> {
    let mut checks: Vec<_> = GROUPS.iter().copied().flatten().collect();
    for pattern in patterns {
        if !checks.iter().any(|check| matches(check, pattern)) {
            return Err(ConformanceError::NoSuchCheck(pattern.clone()));
        }
    }
    if !patterns.is_empty() {
        checks.retain(|check| patterns.iter().any(|pattern| matches(check, pattern)));
    }
    Ok(checks)
}

/// A pattern is a check's name, or the start of one and then `*`.
fn matches(check: &Check, pattern: &str) -> bool {
    let pattern = pattern.trim().to_lowercase().replace('_', "-");
    match pattern.strip_suffix('*') {
        Some(prefix) => check.name().starts_with(prefix),
        None => check.name() == pattern,
    }
}
