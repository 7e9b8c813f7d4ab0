//! Facts about a Node that more than one service asks for.

use farnode_core::keys;
use k8s_openapi::api::core::v1::Node;

/// Whether the Node's condition Ready is `True`, and not `False`, `Unknown` or missing.
pub fn is_node_ready(node: &Node) -> bool {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Whether the Node is marked unschedulable.
pub fn is_cordoned(node: &Node) -> bool {
    let spec = node.spec.as_ref();
    spec.is_some_and(|spec| spec.unschedulable == Some(true))
}

/// The provider that the Node is labelled with.
pub fn provider_of(node: &Node) -> Option<&str> {
    let labels = node.metadata.labels.as_ref()?;
    labels.get(keys::PROVIDER).map(String::as_str)
}

/// The Node's resourceVersion, which is empty if the Node has never been stored.
pub fn version(node: &Node) -> &str {
    node.metadata
        .resource_version
        .as_deref()
        .unwrap_or_default()
}
