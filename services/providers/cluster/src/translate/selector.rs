//! Label selectors from home, made to select only our pods in the remote.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use serde::Deserialize;
use serde_json::Value;

use super::origin::{CopyOrigin, MARK_PREFIX, NAMESPACE_LABEL};

/// The label that every namespace has, with its own name.
pub const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";

#[derive(Clone, Copy)]
pub struct SelectorTranslator<'a> {
    pub origin: &'a CopyOrigin,
    /// The keys of the labels that copies lack.
    pub ignored_labels: &'a [String],
}

/// A selector of our pods.
pub struct ConfinedSelector {
    pub selector: LabelSelector,
    /// The keys whose rules were left out, since a copy's labels say nothing of them. If there are
    /// any, it selects more of our pods than its original does.
    pub lost_keys: Vec<String>,
}

impl SelectorTranslator<'_> {
    /// Selects the copies of the pods that `home` selects in one home namespace.
    pub fn within(&self, home: &Value, home_namespace: &str) -> ConfinedSelector {
        let mut confined = self.across(home, Vec::new());
        let labels = confined.selector.match_labels.get_or_insert_default();
        labels.insert(NAMESPACE_LABEL.to_owned(), home_namespace.to_owned());
        confined
    }

    /// Likewise, in the home namespaces whose names meet the rules. The rules' keys do not matter.
    pub fn across(
        &self,
        home: &Value,
        name_rules: Vec<LabelSelectorRequirement>,
    ) -> ConfinedSelector {
        let mut selector = parse(home);
        let mut lost_keys = Vec::new();
        let mut is_kept = |key: &String| {
            let is_lost = self.ignored_labels.contains(key) || key.starts_with(MARK_PREFIX);
            if is_lost {
                lost_keys.push(key.clone());
            }
            !is_lost
        };

        let labels = selector.match_labels.get_or_insert_default();
        labels.retain(|key, _| is_kept(key));
        labels.extend(self.origin.labels());

        let mut rules = selector.match_expressions.take().unwrap_or_default();
        rules.retain(|rule| is_kept(&rule.key));
        rules.extend(name_rules.into_iter().map(|rule| LabelSelectorRequirement {
            key: NAMESPACE_LABEL.to_owned(),
            ..rule
        }));
        selector.match_expressions = farnode_core::non_empty(rules);
        ConfinedSelector {
            selector,
            lost_keys,
        }
    }
}

/// The rules of a selector of namespaces, if all are about their names. The other labels of home's
/// namespaces are not known in the remote, so the error is the key of the first such label.
pub fn name_rules(namespace_selector: &Value) -> Result<Vec<LabelSelectorRequirement>, String> {
    let selector = parse(namespace_selector);
    let labels = selector.match_labels.into_iter().flatten();
    let mut rules: Vec<_> = labels.map(|(key, name)| one_of(&key, vec![name])).collect();
    rules.extend(selector.match_expressions.into_iter().flatten());
    match rules.iter().find(|rule| rule.key != NAMESPACE_NAME_LABEL) {
        Some(rule) => Err(rule.key.clone()),
        None => Ok(rules),
    }
}

/// The rule that a label has one of these values.
pub fn one_of(key: &str, values: Vec<String>) -> LabelSelectorRequirement {
    LabelSelectorRequirement {
        key: key.to_owned(),
        operator: "In".to_owned(),
        values: Some(values),
    }
}

/// A selector that is missing has no rules. The caller has checked the types of its manifest.
fn parse(selector: &Value) -> LabelSelector {
    LabelSelector::deserialize(selector).unwrap_or_default()
}
