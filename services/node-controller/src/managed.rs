//! Remembers which entries of a Node are ours.

use std::collections::{BTreeMap, BTreeSet};

use farnode_core::keys;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

/// The keys of the entries that we set, stored as JSON in an annotation of the Node. Only these are
/// removed when an offer no longer has them.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ManagedKeys {
    pub version: u32,
    pub labels: BTreeSet<String>,
    pub annotations: BTreeSet<String>,
    pub taints: BTreeSet<String>,
    pub conditions: BTreeSet<String>,
    pub resources: BTreeSet<String>,
}

impl ManagedKeys {
    /// Empty if the Node has no record that can be read.
    pub fn read(node: &Node) -> Self {
        let json = node.annotations().get(keys::MANAGED);
        let stored = json.and_then(|json| serde_json::from_str(json).ok());
        stored.unwrap_or(Self {
            version: 1,
            ..Default::default()
        })
    }

    pub fn write(&self, node: &mut Node) {
        let json = serde_json::json!(self).to_string();
        node.annotations_mut()
            .insert(keys::MANAGED.to_owned(), json);
    }
}

/// Replaces the labels or annotations that we set before with those that we set now.
pub fn replace_entries(
    held: &mut BTreeMap<String, String>,
    before: &BTreeSet<String>,
    ours: BTreeMap<String, String>,
) {
    held.retain(|key, _| !before.contains(key));
    held.extend(ours);
}
