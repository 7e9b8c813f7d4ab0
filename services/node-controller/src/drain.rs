//! Writes a provider's request for a drain into its Node, and touches nobody else's.

use std::collections::BTreeMap;

use farnode_core::keys;
use farnode_rules::drains::{self, OPERATOR_KEYS, PROVIDER, StoredDrainRequest};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::managed::ManagedKeys;

const WITHDRAWAL_REASON: &str = "withdrawn by its provider";

/// Makes this the provider's request, and mirrors it if the operator's annotations are free.
pub fn ask(node: &mut Node, request: &StoredDrainRequest) {
    take_back(node);
    let mut ours = BTreeMap::from([(drains::request_key(PROVIDER), request.to_json())]);
    if drains::operators_annotations(node).is_empty() {
        ours.extend(request.as_operators());
    }

    let mut managed = ManagedKeys::read(node);
    managed.annotations.extend(ours.keys().cloned());
    managed.write(node);
    node.annotations_mut().extend(ours);
}

/// Asks for the drain of a withdrawn node. If the provider has asked for one already, that keeps
/// its reason, and its deadline if it is sooner.
pub fn ask_for_withdrawal(node: &mut Node, deadline: Timestamp) {
    let mut request = StoredDrainRequest::read(node, PROVIDER)
        .or_else(|| released_request(node))
        .unwrap_or_else(|| StoredDrainRequest::new(WITHDRAWAL_REASON.to_owned(), None));
    request.deadline = Some(request.deadline.map_or(deadline, |own| own.min(deadline)));
    ask(node, &request);
}

/// Removes the provider's request, and its mirror unless the operator has made that theirs.
pub fn take_back(node: &mut Node) {
    let request_key = drains::request_key(PROVIDER);
    let mut managed = ManagedKeys::read(node);

    let mut ours = vec![request_key.as_str()];
    if drains::has_mirror(node) {
        ours.extend(OPERATOR_KEYS);
    } else if !managed.annotations.contains(&request_key) {
        ours.extend(released_keys(node, &managed));
    }
    node.annotations_mut()
        .retain(|key, _| !ours.contains(&key.as_str()));

    managed
        .annotations
        .retain(|key| *key != request_key && !OPERATOR_KEYS.contains(&key.as_str()));
    managed.write(node);
}

/// Those of the operator's annotations that the first release wrote for the provider. It had no
/// other place for the request, and did not list a withdrawal's among its managed keys.
fn released_keys(node: &Node, managed: &ManagedKeys) -> Vec<&'static str> {
    let annotations = node.annotations();
    let reason = annotations.get(keys::DRAIN).map(String::as_str);
    let is_withdrawn = annotations.contains_key(keys::WITHDRAWN_AT);

    let mut ours = Vec::new();
    let owns_reason = managed.annotations.contains(keys::DRAIN)
        || (is_withdrawn && reason == Some(WITHDRAWAL_REASON));
    if owns_reason {
        ours.push(keys::DRAIN);
    }
    if managed.annotations.contains(keys::DRAIN_DEADLINE) || (is_withdrawn && owns_reason) {
        ours.push(keys::DRAIN_DEADLINE);
    }
    ours
}

/// The provider's request, if the first release wrote it.
fn released_request(node: &Node) -> Option<StoredDrainRequest> {
    let managed = ManagedKeys::read(node);
    if managed.annotations.contains(&drains::request_key(PROVIDER)) {
        return None;
    }
    let mut ours = drains::operators_annotations(node);
    let our_keys = released_keys(node, &managed);
    ours.retain(|key, _| our_keys.contains(&key.as_str()));

    let deadline = ours
        .get(keys::DRAIN_DEADLINE)
        .and_then(|at| at.parse().ok());
    Some(StoredDrainRequest::new(ours.remove(keys::DRAIN)?, deadline))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn node(annotations: Value) -> Node {
        serde_json::from_value(json!({"metadata": {"annotations": annotations}})).unwrap()
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn within_an_hour() -> StoredDrainRequest {
        StoredDrainRequest::new("spot".into(), Some(at(3600)))
    }

    fn operators(node: &Node) -> Value {
        json!(drains::operators_annotations(node))
    }

    #[test]
    fn free_annotations_get_a_mirror_that_goes_with_the_request() {
        let mut node = Node::default();
        ask(&mut node, &within_an_hour());
        assert_eq!(operators(&node), json!(within_an_hour().as_operators()));

        let asked = node.clone();
        ask(&mut node, &within_an_hour());
        assert_eq!(node, asked);

        take_back(&mut node);
        assert!(node.annotations().keys().eq([keys::MANAGED]));
    }

    #[test]
    fn the_operators_request_is_neither_changed_nor_cancelled() {
        let mut changed_mirror = Node::default();
        ask(&mut changed_mirror, &within_an_hour());
        changed_mirror
            .annotations_mut()
            .insert(keys::DRAIN_DEADLINE.into(), "2m".into());
        let same_words = node(json!(within_an_hour().as_operators()));
        let other = node(json!({keys::DRAIN: "kernel", keys::DRAIN_TIMEOUT: "5m"}));

        for mut node in [changed_mirror, same_words, other] {
            let before = operators(&node);
            for _ in 0..2 {
                ask(&mut node, &within_an_hour());
                assert_eq!(operators(&node), before);
            }
            let stored = StoredDrainRequest::read(&node, PROVIDER);
            assert_eq!(stored, Some(within_an_hour()));

            take_back(&mut node);
            assert_eq!(operators(&node), before);
            assert_eq!(drains::stored_requests(&node).count(), 0);
        }
    }

    #[test]
    fn what_the_first_release_wrote_is_still_the_providers() {
        let managed = json!({"version": 1, "annotations": [keys::DRAIN, keys::DRAIN_DEADLINE]});
        let asked = node(json!({
            keys::MANAGED: managed.to_string(),
            keys::DRAIN: "spot",
            keys::DRAIN_DEADLINE: at(10),
        }));
        let withdrawn = node(json!({
            keys::WITHDRAWN_AT: at(0),
            keys::DRAIN: WITHDRAWAL_REASON,
            keys::DRAIN_DEADLINE: at(10),
        }));
        for released in [asked, withdrawn] {
            let mut leaving = released.clone();
            ask_for_withdrawal(&mut leaving, at(20));
            assert_eq!(operators(&leaving), operators(&released));
            assert!(drains::has_mirror(&leaving));

            for mut node in [released, leaving] {
                take_back(&mut node);
                assert_eq!(operators(&node), json!({}));
            }
        }
    }
}
