//! Requests for a drain, as a Node stores them.
//!
//! Each *source* has one request. The operator's is in the four [`OPERATOR_KEYS`], which people
//! type. Any other is a [`StoredDrainRequest`], in an annotation named after its source.
//!
//! A taint service of the first release reads only the operator's annotations. So while those are
//! free, node-controller keeps a *mirror* of the provider's request in them.

use std::collections::{BTreeMap, BTreeSet};

use farnode_core::keys;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The source of a request that names none.
pub const OPERATOR: &str = "operator";

/// The source of what a node's provider asks for, also by withdrawing the node.
pub const PROVIDER: &str = "provider";

/// The source of what `--drain-on-condition` asks for.
pub const CONDITION: &str = "condition";

/// The annotations that make up the operator's request.
pub const OPERATOR_KEYS: [&str; 4] = [
    keys::DRAIN,
    keys::DRAIN_DEADLINE,
    keys::DRAIN_TIMEOUT,
    keys::DRAIN_OPTIONS,
];

/// The request of any source but the operator. It is JSON of version 1, which every later release
/// must read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredDrainRequest {
    version: u32,
    /// Why, for people.
    pub reason: String,
    /// When the machine will go regardless.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Timestamp>,
    /// As the operator's annotation has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<String>,
    /// As the operator's annotation has them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub options: Option<String>,
}

impl StoredDrainRequest {
    /// A request with no timeout and no options.
    pub fn new(reason: String, deadline: Option<Timestamp>) -> Self {
        Self {
            version: 1,
            reason,
            deadline,
            timeout: None,
            options: None,
        }
    }

    /// `None` if the source has no request, or a damaged one.
    pub fn read(node: &Node, source: &str) -> Option<Self> {
        serde_json::from_str(annotation(node, &request_key(source))?).ok()
    }

    /// The value of its annotation.
    pub fn to_json(&self) -> String {
        json!(self).to_string()
    }

    /// The same request in the operator's annotations.
    pub fn as_operators(&self) -> BTreeMap<String, String> {
        let values = [
            Some(self.reason.clone()),
            self.deadline.map(|deadline| deadline.to_string()),
            self.timeout.clone(),
            self.options.clone(),
        ];
        let entries = OPERATOR_KEYS.into_iter().zip(values);
        entries
            .filter_map(|(key, value)| Some((key.to_owned(), value?)))
            .collect()
    }
}

/// The annotation that holds a source's request.
pub fn request_key(source: &str) -> String {
    format!("{}{source}", keys::DRAIN_REQUEST_PREFIX)
}

/// The source and the JSON of each request but the operator's, sorted by source.
pub fn stored_requests(node: &Node) -> impl Iterator<Item = (&str, &str)> {
    let annotations = node.metadata.annotations.iter().flatten();
    annotations.filter_map(|(key, json)| {
        let source = key.strip_prefix(keys::DRAIN_REQUEST_PREFIX)?;
        Some((source, json.as_str()))
    })
}

/// Those of the [`OPERATOR_KEYS`] that the Node has, with their values.
pub fn operators_annotations(node: &Node) -> BTreeMap<String, String> {
    OPERATOR_KEYS
        .into_iter()
        .filter_map(|key| Some((key.to_owned(), annotation(node, key)?.to_owned())))
        .collect()
}

/// Whether the operator's annotations are node-controller's mirror. Whoever changes one of them
/// makes them all the operator's.
pub fn has_mirror(node: &Node) -> bool {
    /// The part of node-controller's record that says which annotations it has set.
    #[derive(Deserialize)]
    struct ManagedAnnotations {
        annotations: BTreeSet<String>,
    }

    let Some(request) = StoredDrainRequest::read(node, PROVIDER) else {
        return false;
    };
    let managed = annotation(node, keys::MANAGED)
        .and_then(|json| serde_json::from_str::<ManagedAnnotations>(json).ok());
    managed.is_some_and(|managed| managed.annotations.contains(keys::DRAIN))
        && request.as_operators() == operators_annotations(node)
}

fn annotation<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    let annotations = node.metadata.annotations.as_ref()?;
    annotations.get(key).map(String::as_str)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This is what version 1 writes. Every later release must read it.
    #[test]
    fn a_request_of_version_1_is_read_and_written_as_it_was() {
        let stored = json!({
            "version": 1,
            "reason": "r",
            "deadline": "2026-01-01T00:00:00Z",
            "timeout": "5m",
            "options": "force",
        });
        let node =
            json!({"metadata": {"annotations": {"drain.farnode.dev/a": stored.to_string()}}});
        let node = serde_json::from_value(node).unwrap();

        let request = StoredDrainRequest::read(&node, "a").unwrap();
        assert_eq!(json!(request), stored);
        assert_eq!(request.as_operators()[keys::DRAIN_TIMEOUT], "5m");
    }
}
