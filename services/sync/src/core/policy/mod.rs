//! A *policy* is a NetworkPolicy or a disruption budget: an object that selects pods, and restricts
//! what may be done to them. It holds at a provider only if that has a copy of it.

pub mod budget;
pub mod users;
pub mod verdict;

use std::collections::BTreeMap;

use farnode_core::{digest, names::is_dns_subdomain};
use farnode_proto::{
    cache::Object,
    object::{Key, Kind},
};
use farnode_rules::decode::decode;
use k8s_openapi::{
    api::policy::v1::PodDisruptionBudget,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement},
};
use serde::Deserialize;
use serde_json::{Value, json};

use self::budget::{BudgetMargin, lets_unhealthy_pods_go};
use super::original::Original;

/// The name in `--enable-controllers` that has policies of this kind copied.
pub fn controller_name(kind: Kind) -> &'static str {
    if kind == Kind::NetworkPolicy {
        "NetworkPolicyControllers"
    } else {
        "PDBControllers"
    }
}

/// The key of the policy with this name. A budget's name need not be a DNS name, as a key's must.
pub fn key_of(kind: Kind, namespace: &str, name: &str) -> Key {
    if is_dns_subdomain(name) {
        Key::new(kind, namespace, name)
    } else {
        Key::new(kind, namespace, &digest(name))
    }
}

#[derive(Debug, PartialEq)]
pub struct PodPolicy {
    pub key: Key,
    pub name: String,
    /// `None` selects no pod.
    pub selector: Option<LabelSelector>,
    uid: String,
    /// The spec that a provider is sent, but for a budget's `minAvailable`.
    spec: Value,
    /// `None` for a NetworkPolicy.
    margin: Option<BudgetMargin>,
}

impl PodPolicy {
    /// `None` if the object is unreadable.
    pub fn parse(kind: Kind, object: &Object) -> Option<Self> {
        let (selector, spec, margin) = if kind == Kind::NetworkPolicy {
            // As JSON, so that the provider sees the fields that are newer than our types.
            let spec = decode::<Value>(&object.json).ok()?.get_mut("spec")?.take();
            let selector = Option::<LabelSelector>::deserialize(&spec["podSelector"]).ok()?;
            (Some(selector.unwrap_or_default()), spec, None)
        } else {
            let budget: PodDisruptionBudget = decode(&object.json).ok()?;
            let margin = BudgetMargin::of(&budget);
            let allows_unhealthy = lets_unhealthy_pods_go(&budget);
            let mut spec = budget.spec?;
            if allows_unhealthy {
                spec.unhealthy_pod_eviction_policy = Some("AlwaysAllow".to_owned());
            }
            spec.max_unavailable = None;
            spec.min_available = None;
            (spec.selector.clone(), json!(spec), Some(margin))
        };
        Some(Self {
            key: key_of(kind, &object.namespace, &object.name),
            name: object.name.clone(),
            selector,
            uid: object.uid.clone(),
            spec,
            margin,
        })
    }

    /// Whether it selects a pod of its namespace that has these labels.
    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        let Some(selector) = &self.selector else {
            return false;
        };
        let mut wanted_labels = selector.match_labels.iter().flatten();
        let mut rules = selector.match_expressions.iter().flatten();
        wanted_labels.all(|(key, value)| labels.get(key) == Some(value))
            && rules.all(|rule| meets(rule, labels.get(&rule.key)))
    }

    /// What a provider is sent. `healthy_there` counts the healthy pods of a budget that it has.
    pub fn original(&self, healthy_there: usize) -> Original {
        let mut spec = self.spec.clone();
        if let Some(margin) = self.margin {
            spec["minAvailable"] = margin.min_available(healthy_there).into();
        }
        Original::new(&self.uid, json!({"spec": spec}))
    }
}

fn meets(rule: &LabelSelectorRequirement, value: Option<&String>) -> bool {
    let is_listed = rule.values.iter().flatten().any(|one| Some(one) == value);
    match rule.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        // An operator that is newer than this code must leave no pod without its policy.
        _ => true,
    }
}

#[cfg(test)]
mod tests;
