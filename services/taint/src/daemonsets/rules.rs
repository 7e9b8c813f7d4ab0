//! Where a DaemonSet belongs, recomputed from the current Nodes each time. Pure.

use std::sync::Arc;

use farnode_kube::{keys, non_empty, placement, pods};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint},
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

pub struct Rules {
    pub node_label: String,
    pub marker_label: String,
    pub pin: bool,
    pub exclude: bool,
}

/// How to undo a pin: the JSON in its annotation. It has the keys, since the flags may have changed by then.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pin {
    version: u32,
    pub node_label: String,
    marker_label: String,
    /// What the selector had under that key before.
    replaced: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Pinned(String),
    Unpinned(String),
    Excluded,
    Readmitted,
}

pub fn pin_of(set: &DaemonSet) -> Option<Pin> {
    serde_json::from_str(set.annotations().get(keys::PINNED)?).ok()
}

fn pod_spec(set: &mut DaemonSet) -> &mut PodSpec {
    set.spec.template.spec.get_or_insert_default()
}

/// Whether the DaemonSet would put a pod on the node. Taints under node.kubernetes.io say what state a node is in
/// just now, and DaemonSets tolerate most of them unasked, so they do not count.
pub fn lands_on(set: &DaemonSet, node: &Node) -> bool {
    let bars = |taint: &&Taint| {
        taint.effect != "PreferNoSchedule"
            && !taint.key.starts_with("node.kubernetes.io/")
            && taint.key != keys::DRAIN
    };
    let mut taints = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten())
        .filter(bars);
    set.spec.template.spec.as_ref().is_some_and(|spec| {
        spec.node_name
            .as_ref()
            .is_none_or(|name| *name == node.name_any())
            && placement::selects(spec, &node.name_any(), node.labels())
            && taints.all(|taint| placement::tolerates(spec, taint))
    })
}

impl Rules {
    /// Changes the DaemonSet as the rules want it, and says how.
    pub fn apply(&self, set: &mut DaemonSet, nodes: &[Arc<Node>]) -> Vec<Change> {
        let in_use = |label: &str| nodes.iter().any(|node| node.labels().contains_key(label));
        let mut changes = Vec::new();
        if let Some(pin) = pin_of(set).filter(|pin| self.pin && !in_use(&pin.node_label)) {
            changes.push(unpin(set, pin));
        }
        let marked = set
            .labels()
            .get(&self.marker_label)
            .is_some_and(|marker| marker.eq_ignore_ascii_case("false"));
        if self.pin && marked && in_use(&self.node_label) {
            changes.push(self.pin(set));
        }

        let template = set.spec.template.metadata.as_ref();
        if template.is_some_and(|template| pods::is_marked(template, keys::ALLOW_DAEMONSET)) {
            changes.extend(
                set.annotations()
                    .contains_key(keys::EXCLUDED)
                    .then(|| readmit(set)),
            );
        } else if self.exclude
            && nodes
                .iter()
                .any(|node| node.labels().contains_key(keys::PROVIDER) && lands_on(set, node))
        {
            changes.push(exclude(set));
        }
        changes
    }

    fn pin(&self, set: &mut DaemonSet) -> Change {
        // Its owner can reset the marker and leave the selector, whose entry is then still ours.
        if let Some(earlier) = pin_of(set) {
            unpin(set, earlier);
        }
        let replaced = pod_spec(set)
            .node_selector
            .get_or_insert_default()
            .insert(self.node_label.clone(), "true".to_owned());
        let pin = Pin {
            version: 1,
            node_label: self.node_label.clone(),
            marker_label: self.marker_label.clone(),
            replaced,
        };
        set.annotations_mut()
            .insert(keys::PINNED.to_owned(), serde_json::json!(pin).to_string());
        set.labels_mut()
            .insert(self.marker_label.clone(), "true".to_owned());
        Change::Pinned(self.node_label.clone())
    }
}

/// Takes back all that we have changed.
pub fn restore(set: &mut DaemonSet) {
    if let Some(pin) = pin_of(set) {
        unpin(set, pin);
    }
    if set.annotations().contains_key(keys::EXCLUDED) {
        readmit(set);
    }
    set.annotations_mut().remove(keys::UNINSTALL);
}

fn unpin(set: &mut DaemonSet, pin: Pin) -> Change {
    let mut selector = pod_spec(set).node_selector.take().unwrap_or_default();
    if selector
        .get(&pin.node_label)
        .is_some_and(|value| value == "true")
    {
        selector.remove(&pin.node_label);
        selector.extend(pin.replaced.map(|value| (pin.node_label.clone(), value)));
    }
    pod_spec(set).node_selector = non_empty(selector);
    set.labels_mut()
        .entry(pin.marker_label)
        .and_modify(|marker| *marker = "false".to_owned());
    set.annotations_mut().remove(keys::PINNED);
    Change::Unpinned(pin.node_label)
}

fn not_virtual() -> NodeSelectorRequirement {
    NodeSelectorRequirement {
        key: keys::PROVIDER.to_owned(),
        operator: "DoesNotExist".to_owned(),
        values: None,
    }
}

/// Terms are alternatives, so the rule goes into each of them. An empty one matches nothing, and has to stay so.
fn exclude(set: &mut DaemonSet) -> Change {
    let affinity = pod_spec(set)
        .affinity
        .get_or_insert_default()
        .node_affinity
        .get_or_insert_default();
    let terms = &mut affinity
        .required_during_scheduling_ignored_during_execution
        .get_or_insert_default()
        .node_selector_terms;
    // If its owner has written the same rule, ours could not be told from theirs, and so is never taken back.
    let theirs_too = terms
        .iter()
        .flat_map(|term| term.match_expressions.iter().flatten())
        .any(|rule| *rule == not_virtual());
    if terms.is_empty() {
        terms.push(NodeSelectorTerm {
            match_expressions: Some(vec![not_virtual()]),
            match_fields: None,
        });
    }
    for term in terms.iter_mut().filter(|term| !placement::is_empty(term)) {
        let rules = term.match_expressions.get_or_insert_default();
        rules.extend((!rules.contains(&not_virtual())).then(not_virtual));
    }
    set.annotations_mut()
        .extend((!theirs_too).then(|| (keys::EXCLUDED.to_owned(), "1".to_owned())));
    Change::Excluded
}

fn readmit(set: &mut DaemonSet) -> Change {
    let mut affinity = pod_spec(set).affinity.take().unwrap_or_default();
    let mut node_affinity = affinity.node_affinity.take().unwrap_or_default();
    let required = &mut node_affinity.required_during_scheduling_ignored_during_execution;
    let mut matches_all = false;
    for term in required
        .iter_mut()
        .flat_map(|required| &mut required.node_selector_terms)
        .filter(|term| !placement::is_empty(term))
    {
        term.match_expressions = non_empty(
            term.match_expressions
                .take()
                .into_iter()
                .flatten()
                .filter(|rule| *rule != not_virtual())
                .collect(),
        );
        matches_all |= placement::is_empty(term);
    }
    required.take_if(|_| matches_all);
    affinity.node_affinity = non_empty(node_affinity);
    pod_spec(set).affinity = non_empty(affinity);
    set.annotations_mut().remove(keys::EXCLUDED);
    Change::Readmitted
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn rules() -> Rules {
        Rules {
            node_label: "lb".into(),
            marker_label: "marker".into(),
            pin: true,
            exclude: true,
        }
    }

    fn set(labels: Value, mut spec: Value) -> DaemonSet {
        spec["containers"] = json!([]);
        serde_json::from_value(json!({"metadata": {"labels": labels, "annotations": {}}, "spec": {"selector": {}, "template": {"spec": spec}}})).unwrap()
    }

    fn node(labels: Value) -> Arc<Node> {
        let taints = labels
            .get(keys::PROVIDER)
            .map(|_| json!([{"key": "virtual", "effect": "NoSchedule"}]));
        Arc::new(
            serde_json::from_value(
                json!({"metadata": {"name": "n", "labels": labels}, "spec": {"taints": taints}}),
            )
            .unwrap(),
        )
    }

    #[test]
    fn a_pin_is_undone_exactly_and_only_if_it_is_ours() {
        let labelled = [node(json!({"lb": "any"}))];
        for selector in [
            json!(null),
            json!({"zone": "a"}),
            json!({"lb": "theirs"}),
            json!({"lb": "true"}),
        ] {
            let before = set(
                json!({"marker": "false"}),
                json!({"nodeSelector": selector}),
            );
            let mut set = before.clone();
            assert_eq!(
                rules().apply(&mut set, &labelled),
                [Change::Pinned("lb".into())]
            );
            assert_eq!(rules().apply(&mut set, &labelled), []);
            assert_eq!(
                pod_spec(&mut set).node_selector.as_ref().unwrap()["lb"],
                "true"
            );
            set.labels_mut().insert("marker".into(), "false".into());
            rules().apply(&mut set, &labelled);
            assert_eq!(
                rules().apply(&mut set, &[]),
                [Change::Unpinned("lb".into())]
            );
            assert_eq!(set, before);
        }
        assert_eq!(
            rules().apply(
                &mut set(
                    json!({"marker": "true"}),
                    json!({"nodeSelector": {"lb": "true"}})
                ),
                &[]
            ),
            []
        );
    }

    /// This is what version 1 writes. Every later release must read it.
    #[test]
    fn a_pin_of_version_1_is_undone() {
        let mut pinned = set(json!({"m": "true"}), json!({"nodeSelector": {"k": "true"}}));
        let pin = r#"{"markerLabel":"m","nodeLabel":"k","replaced":"was","version":1}"#;
        pinned
            .annotations_mut()
            .insert(keys::PINNED.into(), pin.into());
        rules().apply(&mut pinned, &[]);
        assert_eq!(
            pinned,
            set(json!({"m": "false"}), json!({"nodeSelector": {"k": "was"}}))
        );
    }

    #[test]
    fn exclusion_keeps_the_meaning_of_the_affinity_on_every_real_node() {
        let zone = |name| json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [name]}]});
        let real = [
            json!({}),
            json!({"zone": "a"}),
            json!({"zone": "b"}),
            json!({"zone": "c"}),
        ]
        .map(node);
        let ours = [node(json!({keys::PROVIDER: "p", "zone": "a"}))];
        for terms in [
            None,
            Some(json!([zone("a"), zone("b")])),
            Some(json!([zone("a"), {}])),
        ] {
            let affinity = terms.map(|terms| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}));
            let mut before = set(
                json!({}),
                json!({"affinity": affinity, "tolerations": [{"operator": "Exists"}]}),
            );
            let mut after = before.clone();
            assert_eq!(rules().apply(&mut after, &ours), [Change::Excluded]);
            assert_eq!(rules().apply(&mut after, &ours), []);
            assert!(
                real.iter()
                    .all(|node| lands_on(&after, node) == lands_on(&before, node))
            );

            for set in [&mut before, &mut after] {
                set.spec.template.metadata =
                    serde_json::from_value(json!({"labels": {keys::ALLOW_DAEMONSET: "true"}}))
                        .unwrap();
                rules().apply(set, &ours);
            }
            assert_eq!(after, before);
        }
        assert_eq!(rules().apply(&mut set(json!({}), json!({})), &ours), []);
    }
}
