use farnode_rules::placement::MAX_PLACEMENT_RULES;
use serde_json::{Value, json};

use super::{DaemonSetChange::*, *};

fn apply(set: &mut DaemonSet, nodes: &[Arc<Node>]) -> Vec<DaemonSetChange> {
    let rules = DaemonSetRules {
        node_label: "lb".into(),
        marker_label: "marker".into(),
        pin: true,
        exclude: true,
    };
    rules.apply(set, nodes)
}

fn daemon_set(labels: Value, mut pod_spec: Value) -> DaemonSet {
    pod_spec["containers"] = json!([]);
    let set = json!({
        "metadata": {"labels": labels, "annotations": {}},
        "spec": {"selector": {}, "template": {"spec": pod_spec}},
    });
    serde_json::from_value(set).unwrap()
}

fn selecting(labels: Value, node_selector: Value) -> DaemonSet {
    daemon_set(labels, json!({"nodeSelector": node_selector}))
}

/// A node, which is tainted if its labels make it a virtual one.
fn node(labels: Value) -> Arc<Node> {
    let mut node = json!({"metadata": {"name": "n", "labels": labels}, "spec": {}});
    if labels.get(keys::PROVIDER).is_some() {
        node["spec"]["taints"] = json!([{"key": "virtual", "effect": "NoSchedule"}]);
    }
    Arc::new(serde_json::from_value(node).unwrap())
}

#[test]
fn a_pin_is_undone_exactly() {
    let labelled = [node(json!({"lb": "any"}))];
    for selector in [
        json!(null),
        json!({"zone": "a"}),
        json!({"lb": "theirs"}),
        json!({"lb": "true"}),
    ] {
        let before = selecting(json!({"marker": "false"}), selector);
        let mut set = before.clone();
        assert_eq!(apply(&mut set, &labelled), [Pinned("lb".into())]);
        assert_eq!(apply(&mut set, &labelled), []);
        assert_eq!(json!(set.spec.template.spec)["nodeSelector"]["lb"], "true");

        // Its owner resets the marker, so it is pinned a second time.
        set.labels_mut().insert("marker".into(), "false".into());
        apply(&mut set, &labelled);

        assert_eq!(apply(&mut set, &[]), [Unpinned("lb".into())]);
        assert_eq!(set, before);
    }
}

#[test]
fn somebody_elses_pin_is_not_undone() {
    let mut set = selecting(json!({"marker": "true"}), json!({"lb": "true"}));
    assert_eq!(apply(&mut set, &[]), []);
}

/// This is what version 1 writes. Every later release must read it.
#[test]
fn a_pin_of_version_1_is_undone() {
    let pin = r#"{"markerLabel":"m","nodeLabel":"k","replaced":"was","version":1}"#;
    let mut set = selecting(json!({"m": "true"}), json!({"k": "true"}));
    set.annotations_mut()
        .insert(keys::PINNED.into(), pin.into());
    apply(&mut set, &[]);
    assert_eq!(set, selecting(json!({"m": "false"}), json!({"k": "was"})));
}

#[test]
fn exclusion_keeps_the_meaning_of_the_affinity_on_every_real_node() {
    let in_zone =
        |name| json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [name]}]});
    let requiring = |terms| {
        let required = json!({"nodeSelectorTerms": terms});
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}})
    };
    let real_nodes = [
        json!({}),
        json!({"zone": "a"}),
        json!({"zone": "b"}),
        json!({"zone": "c"}),
    ]
    .map(node);
    let virtual_nodes = [node(json!({keys::PROVIDER: "p", "zone": "a"}))];

    for affinity in [
        json!(null),
        requiring(json!([in_zone("a"), in_zone("b")])),
        requiring(json!([in_zone("a"), {}])),
    ] {
        let pod_spec = json!({"affinity": affinity, "tolerations": [{"operator": "Exists"}]});
        let mut before = daemon_set(json!({}), pod_spec);
        let mut after = before.clone();
        assert_eq!(apply(&mut after, &virtual_nodes), [Excluded]);
        assert_eq!(apply(&mut after, &virtual_nodes), []);
        for node in &real_nodes {
            assert_eq!(lands_on(&after, node), lands_on(&before, node));
        }

        for set in [&mut before, &mut after] {
            let opting_in = json!({"labels": {keys::ALLOW_DAEMONSET: "true"}});
            set.spec.template.metadata = serde_json::from_value(opting_in).unwrap();
            apply(set, &virtual_nodes);
        }
        assert_eq!(after, before);
    }

    let mut intolerant = daemon_set(json!({}), json!({}));
    assert_eq!(apply(&mut intolerant, &virtual_nodes), []);
}

#[test]
fn a_set_with_too_many_rules_is_not_held_against_the_nodes() {
    let nodes = [node(json!({keys::PROVIDER: "p"}))];
    let changes = |tolerations: usize| {
        let tolerations = vec![json!({"operator": "Exists"}); tolerations];
        apply(
            &mut daemon_set(json!({}), json!({"tolerations": tolerations})),
            &nodes,
        )
    };
    assert_eq!(changes(MAX_PLACEMENT_RULES), [Excluded]);
    assert_eq!(changes(MAX_PLACEMENT_RULES + 1), []);
}
