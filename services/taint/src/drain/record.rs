//! A drain's record: how far it has come. It is stored in an annotation of the Node, as JSON of
//! version 1, which every later release must read.

use std::collections::BTreeMap;

use farnode_core::{keys, text::clip};
use farnode_proto::taint as proto;
use farnode_rules::{drains, nodes::is_cordoned};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The most that the named pods may take of the record. All annotations share 256 KiB.
const MAX_NAMED_BYTES: usize = 160 << 10;

const MAX_POD_STATE_BYTES: usize = 300;

/// The names of the variants are stored, in the record and in an annotation of their own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RecordedPhase {
    Queued,
    Draining,
    /// The node had no evictable pod when the drain ended. This is not checked again.
    Drained,
    Failed,
}

impl From<RecordedPhase> for proto::DrainPhase {
    fn from(phase: RecordedPhase) -> Self {
        match phase {
            RecordedPhase::Queued => Self::Queued,
            RecordedPhase::Draining => Self::Draining,
            RecordedPhase::Drained => Self::Drained,
            RecordedPhase::Failed => Self::Failed,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DrainRecord {
    version: u32,
    pub phase: RecordedPhase,
    pub message: String,
    /// The operator's annotations as they were when the drain began. When they change, it starts
    /// over.
    order: Vec<Option<String>>,
    /// The other sources' requests, likewise.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    requests: BTreeMap<String, String>,
    pub ordered_at: Timestamp,
    /// When the operator's annotations were first seen, if another source has since made the drain
    /// start over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    typed_at: Option<Timestamp>,
    /// The sources whose deadline the machine has outlived. They have failed, and must neither end
    /// nor hurry the drain that others ask for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spent: Vec<String>,
    /// Every pod that is left should have ended long ago, so the drain has given up its place.
    #[serde(
        default,
        rename = "stalled",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub is_stalled: bool,
    /// The drain has closed the node to new pods, with a cordon and its taint.
    #[serde(rename = "closed")]
    pub has_closed_node: bool,
    /// The drain made the cordon, so cancelling the drain removes it.
    #[serde(rename = "cordoned")]
    pub owns_cordon: bool,
    /// The drain failed because its timeout or its deadline passed.
    pub timed_out: bool,
    /// How many pods have gone.
    pub gone: u32,
    /// How many pods are left.
    pub left: u32,
    /// The first of those that are left.
    pub pods: Vec<LeftPod>,
}

/// A pod that is still on the node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeftPod {
    pub namespace: String,
    pub name: String,
    /// What the pod waits for, in words.
    pub state: String,
}

impl LeftPod {
    pub fn new(pod: &Pod, state: &str) -> Self {
        Self {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            state: clip(state, MAX_POD_STATE_BYTES).to_owned(),
        }
    }

    pub fn to_proto(&self) -> proto::DrainPod {
        proto::DrainPod {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            state: self.state.clone(),
        }
    }
}

impl DrainRecord {
    /// The record of a new drain, for the requests that the Node has now.
    pub fn queued(node: &Node, now: Timestamp) -> Self {
        let order = operators_texts(node);
        let of_same_order = Self::read(node).filter(|old| old.had_operator() && old.order == order);
        Self {
            version: 1,
            phase: RecordedPhase::Queued,
            message: String::new(),
            order,
            requests: other_requests(node),
            ordered_at: now,
            typed_at: of_same_order.map(|old| old.typed_at()),
            spent: Vec::new(),
            is_stalled: false,
            has_closed_node: false,
            owns_cordon: false,
            timed_out: false,
            gone: 0,
            left: 0,
            pods: Vec::new(),
        }
    }

    /// `None` if the Node has no record, or a damaged one.
    pub fn read(node: &Node) -> Option<Self> {
        serde_json::from_str(node.annotations().get(keys::DRAIN_STATUS)?).ok()
    }

    /// The Node's record, if its drain is queued or draining.
    pub fn read_unfinished(node: &Node) -> Option<Self> {
        Self::read(node).filter(|record| !record.has_ended())
    }

    pub fn write(&self, node: &mut Node) {
        let annotations = node.annotations_mut();
        annotations.insert(keys::DRAIN_STATE.to_owned(), format!("{:?}", self.phase));
        annotations.insert(keys::DRAIN_STATUS.to_owned(), json!(self).to_string());
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, RecordedPhase::Drained | RecordedPhase::Failed)
    }

    /// The time from which a deadline counts that the operator has given as a duration.
    pub fn typed_at(&self) -> Timestamp {
        self.typed_at.unwrap_or(self.ordered_at)
    }

    /// Whether the Node had the annotation `farnode.dev/drain` when this drain began.
    pub fn had_operator(&self) -> bool {
        self.order.first().is_some_and(Option::is_some)
    }

    pub fn is_spent(&self, source: &str) -> bool {
        self.spent.iter().any(|spent| spent == source)
    }

    /// Whether this source's request is still the one that this drain began with.
    pub fn matches_request(&self, node: &Node, source: &str) -> bool {
        if source == drains::OPERATOR {
            return self.order == operators_texts(node);
        }
        self.requests.get(source) == node.annotations().get(&drains::request_key(source))
    }

    /// Whether the Node's requests are still those that this drain began with.
    pub fn matches_order(&self, node: &Node) -> bool {
        self.order == operators_texts(node) && self.requests == other_requests(node)
    }

    /// Whether somebody has uncordoned the node since the drain closed it.
    pub fn was_uncordoned(&self, node: &Node) -> bool {
        self.has_closed_node && !is_cordoned(node)
    }

    /// Whether the Node still asks for this very drain.
    pub fn is_current(&self, node: &Node) -> bool {
        self.matches_order(node)
            && Self::read(node).is_some_and(|stored| stored.ordered_at == self.ordered_at)
            && !self.was_uncordoned(node)
    }

    /// Counts the pods that are left and those that have gone, and names at most `most_named`.
    pub fn set_left(&mut self, left: &[LeftPod], most_named: usize) {
        let count = u32::try_from(left.len()).unwrap_or(u32::MAX);
        let newly_gone = self.left.saturating_sub(count);
        self.gone = self.gone.saturating_add(newly_gone);
        self.left = count;

        self.pods.clear();
        let mut bytes = 0;
        for pod in left.iter().take(most_named) {
            bytes += json!(pod).to_string().len();
            if bytes > MAX_NAMED_BYTES {
                break;
            }
            self.pods.push(pod.clone());
        }
    }
}

fn operators_texts(node: &Node) -> Vec<Option<String>> {
    let text = |key| node.annotations().get(key).cloned();
    drains::OPERATOR_KEYS.map(text).into()
}

fn other_requests(node: &Node) -> BTreeMap<String, String> {
    drains::stored_requests(node)
        .map(|(source, json)| (source.to_owned(), json.to_owned()))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// This is what version 1 writes. Every later release must read it.
    #[test]
    fn a_record_of_version_1_is_read_and_written_as_it_was() {
        let status = r#"{"version":1,"phase":"Draining","message":"","order":["r",null,null,null],
            "orderedAt":"2026-01-01T00:00:00Z","closed":true,"cordoned":true,"timedOut":false,
            "gone":1,"left":1,"pods":[{"namespace":"a","name":"b","state":"c"}]}"#;
        let node = json!({
            "metadata": {"annotations": {keys::DRAIN: "r", keys::DRAIN_STATUS: status}},
            "spec": {"unschedulable": true},
        });
        let node = serde_json::from_value(node).unwrap();

        let record = DrainRecord::read(&node).unwrap();
        assert!(record.is_current(&node));
        assert!(record.owns_cordon);
        assert_eq!(
            json!(record),
            serde_json::from_str::<Value>(status).unwrap()
        );
    }
}
