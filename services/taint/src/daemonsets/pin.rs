//! Pins a DaemonSet to the nodes with a label, and undoes that exactly.

use farnode_core::{keys, non_empty};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// How to undo a pin. It is stored in an annotation of the DaemonSet, as JSON of version 1. It
/// holds the labels' keys, since the flags may have changed by then.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DaemonSetPin {
    version: u32,
    pub node_label: String,
    marker_label: String,
    /// What the node selector had under `node_label` before.
    replaced: Option<String>,
}

impl DaemonSetPin {
    /// `None` if we have not pinned the DaemonSet, or if the annotation is damaged.
    pub fn read(set: &DaemonSet) -> Option<Self> {
        serde_json::from_str(set.annotations().get(keys::PINNED)?).ok()
    }

    /// Selects the nodes whose `node_label` is "true", and sets the DaemonSet's marker to "true".
    pub fn apply(set: &mut DaemonSet, node_label: &str, marker_label: &str) {
        // Its owner can reset the marker and leave the selector, whose entry is then still ours.
        if let Some(earlier) = Self::read(set) {
            earlier.undo(set);
        }

        let spec = set.spec.template.spec.get_or_insert_default();
        let selector = spec.node_selector.get_or_insert_default();
        let pin = Self {
            version: 1,
            node_label: node_label.to_owned(),
            marker_label: marker_label.to_owned(),
            replaced: selector.insert(node_label.to_owned(), "true".to_owned()),
        };
        set.annotations_mut()
            .insert(keys::PINNED.to_owned(), json!(pin).to_string());
        set.labels_mut()
            .insert(marker_label.to_owned(), "true".to_owned());
    }

    /// An entry of the selector that somebody has changed since the pin is left as it is.
    pub fn undo(&self, set: &mut DaemonSet) {
        let spec = set.spec.template.spec.get_or_insert_default();
        let mut selector = spec.node_selector.take().unwrap_or_default();
        if selector
            .get(&self.node_label)
            .is_some_and(|value| value == "true")
        {
            match &self.replaced {
                Some(value) => selector.insert(self.node_label.clone(), value.clone()),
                None => selector.remove(&self.node_label),
            };
        }
        spec.node_selector = non_empty(selector);

        if let Some(marker) = set.labels_mut().get_mut(&self.marker_label) {
            *marker = "false".to_owned();
        }
        set.annotations_mut().remove(keys::PINNED);
    }
}
