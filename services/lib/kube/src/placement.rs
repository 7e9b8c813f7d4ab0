//! Whether a pod may be on a node, by its selectors and tolerations, as the scheduler and a kubelet judge it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint, Toleration,
};

/// Whether a node satisfies the pod's node selector and its required node affinity.
pub fn selects(spec: &PodSpec, name: &str, labels: &BTreeMap<String, String>) -> bool {
    let required = || {
        spec.affinity
            .as_ref()?
            .node_affinity
            .as_ref()?
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    };
    let holds = |term: &NodeSelectorTerm| {
        !is_empty(term)
            && term
                .match_expressions
                .iter()
                .flatten()
                .all(|rule| meets(rule, labels.get(&rule.key).map(String::as_str)))
            && term
                .match_fields
                .iter()
                .flatten()
                .all(|rule| meets(rule, (rule.key == "metadata.name").then_some(name)))
    };
    spec.node_selector
        .iter()
        .flatten()
        .all(|(key, value)| labels.get(key) == Some(value))
        && required().is_none_or(|required| required.node_selector_terms.iter().any(holds))
}

/// An empty term matches no node.
pub fn is_empty(term: &NodeSelectorTerm) -> bool {
    term.match_expressions
        .iter()
        .chain(&term.match_fields)
        .all(Vec::is_empty)
}

fn meets(rule: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let listed = rule
        .values
        .iter()
        .flatten()
        .any(|listed| Some(listed.as_str()) == value);
    let numbers = || {
        Some((
            value?.parse::<i64>().ok()?,
            rule.values.as_ref()?.first()?.parse::<i64>().ok()?,
        ))
    };
    match rule.operator.as_str() {
        "In" => listed,
        "NotIn" => !listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

pub fn tolerates(spec: &PodSpec, taint: &Taint) -> bool {
    let covers = |field: &Option<String>, of_taint: &str| {
        field
            .as_deref()
            .is_none_or(|field| field.is_empty() || field == of_taint)
    };
    spec.tolerations.iter().flatten().any(
        |Toleration {
             key,
             operator,
             value,
             effect,
             ..
         }| {
            let same_value =
                value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
            covers(key, &taint.key)
                && covers(effect, &taint.effect)
                && (operator.as_deref() == Some("Exists") || same_value)
        },
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(mut fields: Value) -> PodSpec {
        fields["containers"] = json!([]);
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn terms_are_alternatives_and_their_rules_all_apply() {
        let labels = [("zone".into(), "a".into()), ("cores".into(), "8".into())].into();
        let rule =
            |key, operator, value| json!({"key": key, "operator": operator, "values": [value]});
        for (terms, expected) in [
            (
                json!([{"matchExpressions": [rule("zone", "In", "a"), rule("cores", "Gt", "4")]}]),
                true,
            ),
            (
                json!([{"matchExpressions": [rule("zone", "In", "a"), rule("cores", "Lt", "4")]}]),
                false,
            ),
            (
                json!([{"matchExpressions": [rule("zone", "In", "b")]}, {"matchExpressions": [rule("gpu", "NotIn", "x")]}]),
                true,
            ),
            (
                json!([{"matchFields": [rule("metadata.name", "In", "n")]}]),
                true,
            ),
            (json!([{}]), false),
        ] {
            let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
            assert_eq!(
                selects(&spec(json!({"affinity": affinity})), "n", &labels),
                expected,
                "{terms}"
            );
        }
        assert!(!selects(
            &spec(json!({"nodeSelector": {"zone": "b"}})),
            "n",
            &labels
        ));
    }

    #[test]
    fn a_toleration_must_fit_key_value_and_effect() {
        let taint = crate::taints::parse("k=v:NoSchedule").unwrap();
        for (toleration, expected) in [
            (json!({"operator": "Exists"}), true),
            (json!({"key": "k", "value": "v"}), true),
            (json!({"key": "k"}), false),
            (
                json!({"key": "k", "operator": "Exists", "effect": "NoExecute"}),
                false,
            ),
        ] {
            assert_eq!(
                tolerates(&spec(json!({"tolerations": [toleration]})), &taint),
                expected,
                "{toleration}"
            );
        }
    }
}
