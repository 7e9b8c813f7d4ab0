use std::time::Duration;

use serde_json::{Value, json};

use super::*;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn node(annotations: Value, spec: Value) -> Node {
    let node = json!({"metadata": {"annotations": annotations}, "spec": spec});
    serde_json::from_value(node).unwrap()
}

fn draining(mut node: Node, order: &DrainOrder) -> Node {
    request(&mut node, order, at(1));
    start(&mut node, at(1));
    node
}

fn plain() -> DrainOrder {
    DrainOrder {
        reason: "r".into(),
        timeout: Some(Duration::from_millis(1500)),
        force: true,
        ..Default::default()
    }
}

#[test]
fn cancelling_undoes_only_what_the_drain_did() {
    let another_order = DrainOrder {
        force: false,
        ..plain()
    };
    for spec in [
        json!({}),
        json!({"unschedulable": true, "taints": [{"key": "theirs", "effect": "NoSchedule"}]}),
    ] {
        let before = node(json!({"theirs": "1"}), spec);
        let mut node = draining(before.clone(), &plain());
        assert!(is_cordoned(&node));

        request(&mut node, &another_order, at(2));
        start(&mut node, at(2));
        cancel(&mut node);
        assert_eq!(node, before);
    }
}

#[test]
fn a_cordon_during_a_drain_outlasts_it() {
    let mut node = draining(Node::default(), &plain());
    cordon(&mut node);
    start(&mut node, at(2));
    cancel(&mut node);
    assert!(is_cordoned(&node));
}

#[test]
fn the_same_order_joins_and_another_keeps_the_deadline() {
    let urgent = DrainOrder {
        deadline: Some(at(100)),
        ..plain()
    };
    let first = draining(Node::default(), &urgent);
    let mut node = first.clone();
    request(&mut node, &urgent, at(2));
    assert_eq!(node, first);

    let impatient = DrainOrder {
        reason: "other".into(),
        timeout: Some(Duration::from_secs(1)),
        ..plain()
    };
    request(&mut node, &impatient, at(3));
    assert_eq!(node, first);

    let sooner = DrainOrder {
        deadline: Some(at(50)),
        ..Default::default()
    };
    request(&mut node, &sooner, at(4));
    let expected = DrainOrder {
        deadline: Some(at(50)),
        ..urgent
    };
    assert_eq!(DrainOrder::read(&node, at(4)), Ok(expected));
    assert!(!DrainRecord::read(&first).unwrap().is_current(&node));
}

#[test]
fn annotations_are_read_as_people_type_them() {
    let typed = json!({
        keys::DRAIN: "spot",
        keys::DRAIN_DEADLINE: " 2M",
        keys::DRAIN_OPTIONS: "Force, --delete-blocked\r\n",
    });
    let expected = DrainOrder {
        reason: "spot".into(),
        deadline: Some(at(130)),
        force: true,
        delete_blocked: true,
        ..Default::default()
    };
    assert_eq!(
        DrainOrder::read(&node(typed, json!({})), at(10)),
        Ok(expected)
    );
}

#[test]
fn an_annotation_that_cannot_be_read_fails_the_drain_and_is_named() {
    for key in [
        keys::DRAIN_DEADLINE,
        keys::DRAIN_TIMEOUT,
        keys::DRAIN_OPTIONS,
    ] {
        let mut node = node(json!({keys::DRAIN: "x", key: "soon"}), json!({}));
        acknowledge(&mut node, at(1));
        let record = DrainRecord::read(&node).unwrap();
        assert_eq!(record.phase, RecordedPhase::Failed);
        assert!(record.message.starts_with(key), "{record:?}");
    }
}

#[test]
fn removing_the_annotation_or_the_cordon_cancels() {
    let mut without_annotation = draining(Node::default(), &plain());
    without_annotation.annotations_mut().remove(keys::DRAIN);
    let mut without_cordon = draining(Node::default(), &plain());
    without_cordon.spec.as_mut().unwrap().unschedulable = None;

    for mut node in [without_annotation, without_cordon] {
        acknowledge(&mut node, at(2));
        assert!(node.annotations().is_empty(), "{node:?}");
        assert_eq!(node.spec, Some(Default::default()));
    }
}
