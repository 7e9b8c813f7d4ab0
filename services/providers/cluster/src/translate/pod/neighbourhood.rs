//! A pod's rules about the pods around it: spread constraints, affinity and anti-affinity.
//!
//! Home's scheduler has enforced each rule whose topology key our node has. The remote has other
//! labels on its nodes and only some of home's pods, so there such a rule could fail for ever. It
//! becomes a preference among our pods. A term stays required if home has not decided it: if it is
//! about one machine, or about a label that our node lacks.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use farnode_proto::provider::Pod;
use farnode_rules::references::each;
use serde_json::{Value, json};

use crate::translate::{
    json::{items, remove_fields, text},
    selector::{NAMESPACE_NAME_LABEL, SelectorTranslator, name_rules, one_of},
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
const GREATEST_WEIGHT: u8 = 100;

/// `labels` are all those of the pod at home.
pub fn confine(
    spec: &mut Value,
    labels: &BTreeMap<String, String>,
    pod: &Pod,
    selectors: SelectorTranslator,
) {
    let rules = NeighbourRules {
        labels,
        home_namespace: &pod.namespace,
        node_labels: &pod.node_labels,
        selectors,
    };
    if let Some(Value::Array(constraints)) = spec.get_mut("topologySpreadConstraints") {
        rules.soften_spread(constraints);
    }
    for path in ["/affinity/podAffinity", "/affinity/podAntiAffinity"] {
        if let Some(affinity @ Value::Object(_)) = spec.pointer_mut(path) {
            rules.soften_affinity(affinity);
        }
    }
}

struct NeighbourRules<'a> {
    labels: &'a BTreeMap<String, String>,
    home_namespace: &'a str,
    /// The keys of our node's labels at home.
    node_labels: &'a [String],
    selectors: SelectorTranslator<'a>,
}

impl NeighbourRules<'_> {
    fn soften_spread(&self, constraints: &mut Vec<Value>) {
        // A pod may have only one soft constraint for each key. The one that was hard is kept.
        constraints.sort_by_key(|constraint| constraint["whenUnsatisfiable"] != "DoNotSchedule");
        let mut keys = HashSet::new();
        constraints.retain(|one| one.is_object() && keys.insert(one["topologyKey"].clone()));

        for constraint in constraints {
            constraint["whenUnsatisfiable"] = "ScheduleAnyway".into();
            // Only a hard constraint may have this.
            remove_fields(constraint, &["minDomains"]);
            self.confine_term(constraint);
        }
    }

    fn soften_affinity(&self, affinity: &mut Value) {
        let mut preferred: Vec<_> = each(affinity.get_mut(PREFERRED)).map(Value::take).collect();
        for term in preferred
            .iter_mut()
            .filter_map(|one| one.get_mut("podAffinityTerm"))
        {
            self.confine_term(term);
        }
        let mut required = Vec::new();
        for mut term in each(affinity.get_mut(REQUIRED)).map(Value::take) {
            let is_exact = self.confine_term(&mut term);
            if is_exact && !self.was_decided_at_home(text(&term["topologyKey"])) {
                required.push(term);
            } else {
                preferred.push(json!({"weight": GREATEST_WEIGHT, "podAffinityTerm": term}));
            }
        }
        affinity[REQUIRED] = required.into();
        affinity[PREFERRED] = preferred.into();
    }

    /// The choice of our node has not chosen the machine.
    fn was_decided_at_home(&self, topology_key: &str) -> bool {
        topology_key != HOSTNAME_LABEL && self.node_labels.iter().any(|key| key == topology_key)
    }

    /// Has a term or a constraint select only our pods. Returns whether those are exactly the
    /// copies of the pods that it selects at home.
    fn confine_term(&self, term: &mut Value) -> bool {
        // With no selector, it selects no pod in either cluster.
        if term["labelSelector"].is_null() {
            return true;
        }
        self.merge_label_keys(term);

        let listed: Vec<_> = items(&term["namespaces"])
            .map(text)
            .map(String::from)
            .collect();
        let mut is_exact = true;
        let pods = if !term["namespaceSelector"].is_null() {
            // A list beside the selector adds to it, which the rules of one selector cannot say.
            let rules = name_rules(&term["namespaceSelector"]).ok();
            is_exact = rules.is_some() && listed.is_empty();
            let rules = if is_exact { rules } else { None };
            term["namespaceSelector"] = json!({});
            remove_fields(term, &["namespaces"]);
            self.selectors
                .across(&term["labelSelector"], rules.unwrap_or_default())
        } else if listed.is_empty() {
            self.selectors
                .within(&term["labelSelector"], self.home_namespace)
        } else {
            let origin = self.selectors.origin;
            let remote = listed.iter().filter_map(|name| origin.namespace(name).ok());
            term["namespaces"] = json!(BTreeSet::from_iter(remote));
            let rules = vec![one_of(NAMESPACE_NAME_LABEL, listed)];
            self.selectors.across(&term["labelSelector"], rules)
        };
        term["labelSelector"] = json!(pods.selector);
        is_exact && pods.lost_keys.is_empty()
    }

    /// An API server merges these keys into the selector, and refuses a pod in which both have the
    /// same key. So they are left out, and merged here if home is too old to have done that.
    fn merge_label_keys(&self, term: &mut Value) {
        let mut rules = Vec::from_iter(items(&term["labelSelector"]["matchExpressions"]).cloned());
        let mut merged: HashSet<_> = rules.iter().map(|rule| rule["key"].clone()).collect();
        for (field, operator) in [("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")] {
            for key in items(&term[field]) {
                if let Some(value) = self.labels.get(text(key))
                    && merged.insert(key.clone())
                {
                    rules.push(json!({"key": key, "operator": operator, "values": [value]}));
                }
            }
        }
        term["labelSelector"]["matchExpressions"] = rules.into();
        remove_fields(term, &["matchLabelKeys", "mismatchLabelKeys"]);
    }
}
