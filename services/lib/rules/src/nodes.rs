//! Facts about a Node that more than one service asks for.

use k8s_openapi::api::core::v1::Node;

/// Whether the Node's condition Ready is `True`, and not `False`, `Unknown` or missing.
pub fn is_node_ready(node: &Node) -> bool {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// The Node's resourceVersion, which is empty if the Node has never been stored.
pub fn version(node: &Node) -> &str {
    node.metadata
        .resource_version
        .as_deref()
        .unwrap_or_default()
}
