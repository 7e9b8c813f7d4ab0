use std::time::Duration;

use farnode_rules::drains;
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
    request(&mut node, OPERATOR, order, at(1));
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

        request(&mut node, OPERATOR, &another_order, at(2));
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
    request(&mut node, OPERATOR, &urgent, at(2));
    assert_eq!(node, first);

    let impatient = DrainOrder {
        reason: "other".into(),
        timeout: Some(Duration::from_secs(1)),
        ..plain()
    };
    request(&mut node, OPERATOR, &impatient, at(3));
    assert_eq!(node, first);

    let sooner = DrainOrder {
        deadline: Some(at(50)),
        ..Default::default()
    };
    request(&mut node, OPERATOR, &sooner, at(4));
    let expected = DrainOrder {
        deadline: Some(at(50)),
        ..urgent
    };
    assert_eq!(requests::read(&node, OPERATOR, at(4)), Ok(expected));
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
        requests::read(&node(typed, json!({})), OPERATOR, at(10)),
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

fn order_of(node: &Node) -> DrainOrder {
    let record = DrainRecord::read_unfinished(node).unwrap();
    requests::merge(node, &record).order.unwrap()
}

fn by(second: i64) -> DrainOrder {
    DrainOrder {
        reason: format!("by {second}"),
        deadline: Some(at(second)),
        ..Default::default()
    }
}

#[test]
fn whatever_sources_ask_and_cancel_the_soonest_deadline_of_the_rest_holds() {
    let mut random = fastrand::Rng::with_seed(19);
    for _ in 0..200 {
        let untouched = node(json!({"theirs": "1"}), json!({}));
        let mut node = untouched.clone();
        let mut deadlines = std::collections::BTreeMap::new();
        for second in 0..20 {
            let source = random.choice([OPERATOR, "a", "b"]).unwrap();
            if random.bool() {
                let deadline = random.i64(100..200);
                request(&mut node, source, &by(deadline), at(second));
                start(&mut node, at(second));
                let own = deadlines.entry(source).or_insert(deadline);
                *own = deadline.min(*own);
            } else {
                withdraw(&mut node, source, at(second));
                deadlines.remove(source);
            }

            assert!(requests::sources(&node).iter().eq(deadlines.keys()));
            match deadlines.values().min() {
                Some(soonest) => assert_eq!(order_of(&node).deadline, Some(at(*soonest))),
                None => assert_eq!(node, untouched),
            }
        }
    }
}

#[test]
fn one_sources_timeout_or_mistake_does_not_end_anothers_drain() {
    let mut node = draining(Node::default(), &plain());
    request(&mut node, "hook", &DrainOrder::default(), at(2));
    let order = order_of(&node);
    assert!(order.timeout.is_none() && order.force);

    node.annotations_mut()
        .insert(keys::DRAIN_DEADLINE.into(), "soon".into());
    acknowledge(&mut node, at(3));
    assert_eq!(order_of(&node), DrainOrder::default());

    node.annotations_mut().remove(keys::DRAIN);
    acknowledge(&mut node, at(4));
    assert!(drains::operators_annotations(&node).is_empty() && is_cordoned(&node));
}

#[test]
fn another_sources_request_does_not_put_off_a_deadline_that_is_a_duration() {
    let typed = json!({keys::DRAIN: "x", keys::DRAIN_DEADLINE: "2m"});
    let mut node = node(typed, json!({}));
    acknowledge(&mut node, at(10));
    request(&mut node, "a", &by(900), at(50));
    withdraw(&mut node, "a", at(60));
    assert_eq!(order_of(&node).deadline, Some(at(130)));
}

#[test]
fn a_mirror_is_not_the_operators_request() {
    let stored = by(3600).to_stored();
    let mut annotations = json!(stored.as_operators());
    annotations[drains::request_key(drains::PROVIDER)] = json!(stored.to_json());
    annotations[keys::MANAGED] = json!(json!({"annotations": [keys::DRAIN]}).to_string());
    let mut mirrored = node(annotations, json!({}));
    acknowledge(&mut mirrored, at(1));

    let mut node = mirrored.clone();
    withdraw(&mut node, OPERATOR, at(2));
    assert_eq!(node, mirrored);

    for order in [plain(), by(120), by(3600)] {
        let mut node = mirrored.clone();
        request(&mut node, OPERATOR, &order, at(2));
        assert_eq!(requests::sources(&node), [OPERATOR, drains::PROVIDER]);
        assert_eq!(requests::read(&node, OPERATOR, at(2)), Ok(order));
    }
}

#[test]
fn a_deadline_that_the_machine_has_outlived_does_not_hurry_a_later_drain() {
    let mut node = draining(Node::default(), &by(10));
    let mut record = DrainRecord::read(&node).unwrap();
    record.phase = RecordedPhase::Failed;
    record.write(&mut node);

    for source in ["hook", "other"] {
        request(&mut node, source, &DrainOrder::default(), at(500));
        assert_eq!(order_of(&node).deadline, None);
    }
    // Whoever asks anew means it.
    request(&mut node, OPERATOR, &by(600), at(501));
    assert_eq!(order_of(&node).deadline, Some(at(600)));
}

#[test]
fn a_request_whose_drain_the_first_release_has_cancelled_is_not_revived() {
    let left = json!({drains::request_key("aws-spot"): by(10).to_stored().to_json()});
    let mut node = node(left, json!({}));
    acknowledge(&mut node, at(500));
    assert!(node.annotations().is_empty());
}
