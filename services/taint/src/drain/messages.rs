//! The wording that real drains and dry runs share.

use farnode_core::text::one_line;

use super::record::LeftPod;

/// Such as "1 pod" or "2 pods".
pub fn count(number: usize, noun: &str) -> String {
    let ending = if number == 1 { "" } else { "s" };
    format!("{number} {noun}{ending}")
}

pub fn needs_flag(refused: &[LeftPod]) -> String {
    format!(
        "{} cannot be evicted without a flag",
        count(refused.len(), "pod")
    )
}

/// The message, followed by as many of the pods as fit on a line.
pub fn with_pods(message: &str, pods: &[LeftPod]) -> String {
    let named: String = pods
        .iter()
        .map(|pod| format!("; {}/{}: {}", pod.namespace, pod.name, pod.state))
        .collect();
    one_line(&format!("{message}{named}"))
}
