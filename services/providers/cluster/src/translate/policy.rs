//! The remote copies of NetworkPolicies and disruption budgets.
//!
//! A copy selects only our pods, and never allows what its original forbids. What cannot be said
//! in the remote is left out of what it allows, and the copy carries a warning that says so.

use std::collections::BTreeSet;

use farnode_core::{non_empty, text::one_line};
use farnode_provider_kit::Status;
use k8s_openapi::api::{networking::v1::NetworkPolicySpec, policy::v1::PodDisruptionBudgetSpec};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    json::{items, remove_fields},
    selector::{NAMESPACE_NAME_LABEL, SelectorTranslator, name_rules},
};

/// Each list of rules in a NetworkPolicy, and the field that holds a rule's peers.
const DIRECTIONS: [(&str, &str); 2] = [("ingress", "from"), ("egress", "to")];

const ONLY_OUR_PEERS: &str = "its peers' selectors match only pods behind this provider, and not \
    those at home or the remote's own, such as its DNS";

/// The spec of a policy's copy.
pub struct PolicyCopySpec {
    pub spec: Value,
    /// How it is stricter than its original. This is empty if it is not.
    pub warning: String,
}

/// Translates one policy.
pub struct PolicyTranslation<'a> {
    selectors: SelectorTranslator<'a>,
    home_namespace: &'a str,
    warnings: BTreeSet<String>,
}

impl<'a> PolicyTranslation<'a> {
    pub fn new(selectors: SelectorTranslator<'a>, home_namespace: &'a str) -> Self {
        Self {
            selectors,
            home_namespace,
            warnings: BTreeSet::new(),
        }
    }

    pub fn network_policy(mut self, home: &Value) -> Result<PolicyCopySpec, Status> {
        check_types::<NetworkPolicySpec>(home)?;
        let pods = self
            .selectors
            .within(&home["podSelector"], self.home_namespace);
        let mut spec = json!({"podSelector": pods.selector, "policyTypes": home["policyTypes"]});

        let known = ["podSelector", "policyTypes", "ingress", "egress"];
        if let Some(key) = pods.lost_keys.first() {
            self.warnings.insert(format!(
                "copies lack the label {key}, so it selects pods whatever that label is, and \
                 allows them no traffic"
            ));
        } else if self.is_understood(home, &known, "it allows no traffic") {
            for (direction, peers_field) in DIRECTIONS {
                let rules: Vec<_> = items(&home[direction])
                    .filter_map(|rule| self.rule(rule, peers_field))
                    .collect();
                if !rules.is_empty() {
                    spec[direction] = rules.into();
                }
            }
        }
        Ok(self.finish(spec))
    }

    /// sync has worked out a whole `minAvailable`. The remote could do nothing with a percentage or
    /// with `maxUnavailable`, since our pods have no controller with a scale there.
    pub fn budget(mut self, home: &Value) -> Result<PolicyCopySpec, Status> {
        check_types::<PodDisruptionBudgetSpec>(home)?;
        if !home["minAvailable"].is_u64() || home["selector"].is_null() {
            let message = "a budget needs a selector and a whole minAvailable";
            return Err(Status::invalid_argument(message));
        }
        let pods = self
            .selectors
            .within(&home["selector"], self.home_namespace);
        let mut spec = home.clone();
        spec["selector"] = json!(pods.selector);
        if let Some(key) = pods.lost_keys.first() {
            spec["minAvailable"] = i32::MAX.into();
            remove_fields(&mut spec, &["unhealthyPodEvictionPolicy"]);
            self.warnings.insert(format!(
                "copies lack the label {key}, so it selects pods whatever that label is, and \
                 allows no eviction in the remote"
            ));
        }
        Ok(self.finish(spec))
    }

    /// `None` for a rule that is left out.
    fn rule(&mut self, home: &Value, peers_field: &str) -> Option<Value> {
        let left_out = "a rule is left out";
        if !self.is_understood(home, &["ports", peers_field], left_out) {
            return None;
        }
        for port in items(&home["ports"]) {
            if !self.is_understood(port, &["port", "endPort", "protocol"], left_out) {
                return None;
            }
        }

        // A rule with no peers allows everybody, so one that loses all of its own must go too.
        let mut rule = home.clone();
        if items(&home[peers_field]).next().is_some() {
            let peers = items(&home[peers_field]).filter_map(|peer| self.peer(peer));
            rule[peers_field] = non_empty(Vec::from_iter(peers))?.into();
        }
        Some(rule)
    }

    /// `None` for a peer that is left out.
    fn peer(&mut self, home: &Value) -> Option<Value> {
        let known = ["ipBlock", "podSelector", "namespaceSelector"];
        if !self.is_understood(home, &known, "a peer is left out") {
            return None;
        }
        if !home["ipBlock"].is_null() {
            return Some(json!({"ipBlock": home["ipBlock"]}));
        }

        let mut peer = json!({});
        let pods = if home["namespaceSelector"].is_null() {
            self.selectors
                .within(&home["podSelector"], self.home_namespace)
        } else {
            let rules = match name_rules(&home["namespaceSelector"]) {
                Ok(rules) => rules,
                Err(key) => return self.leave_out_peer(&format!("namespaces' label {key}")),
            };
            let listed = rules.iter().find(|rule| rule.operator == "In");
            let home_names = listed.and_then(|rule| rule.values.as_deref());
            peer["namespaceSelector"] = self.remote_namespaces(home_names)?;
            self.selectors.across(&home["podSelector"], rules)
        };
        if let Some(key) = pods.lost_keys.first() {
            return self.leave_out_peer(&format!("pods' label {key}"));
        }
        self.warnings.insert(ONLY_OUR_PEERS.to_owned());
        peer["podSelector"] = json!(pods.selector);
        Some(peer)
    }

    /// Selects the remote namespaces of these home ones, or all if there is no list. `None` if none
    /// of them can have a pod of ours.
    fn remote_namespaces(&mut self, home_names: Option<&[String]>) -> Option<Value> {
        let Some(home_names) = home_names else {
            return Some(json!({}));
        };
        let origin = self.selectors.origin;
        let names = home_names
            .iter()
            .filter_map(|name| origin.namespace(name).ok());
        let names = BTreeSet::from_iter(names);
        if names.is_empty() {
            self.warnings.insert(ONLY_OUR_PEERS.to_owned());
            return None;
        }
        let rule = json!({"key": NAMESPACE_NAME_LABEL, "operator": "In", "values": names});
        Some(json!({"matchExpressions": [rule]}))
    }

    fn leave_out_peer(&mut self, label: &str) -> Option<Value> {
        self.warnings.insert(format!(
            "a peer is left out, since the remote does not have the {label}"
        ));
        None
    }

    /// A field that is newer than this code may narrow what its part of the policy allows.
    fn is_understood(&mut self, part: &Value, known_fields: &[&str], otherwise: &str) -> bool {
        let mut fields = part.as_object().into_iter().flatten();
        let Some((unknown, _)) = fields.find(|(field, _)| !known_fields.contains(&field.as_str()))
        else {
            return true;
        };
        self.warnings.insert(format!(
            "{otherwise}, since the provider does not know the field {unknown}"
        ));
        false
    }

    fn finish(self, spec: Value) -> PolicyCopySpec {
        let warning = one_line(&Vec::from_iter(self.warnings).join("; "));
        PolicyCopySpec { spec, warning }
    }
}

/// A malformed selector must not be read as an empty one, which would select every pod.
fn check_types<Spec: DeserializeOwned>(spec: &Value) -> Result<(), Status> {
    match Spec::deserialize(spec) {
        Ok(_) => Ok(()),
        Err(_) => Err(Status::invalid_argument("manifest_json has no valid spec")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::translate::origin::{CopyOrigin, NAMESPACE_LABEL, example};

    fn translated(
        translate: impl Fn(PolicyTranslation, &Value) -> Result<PolicyCopySpec, Status>,
        home: Value,
    ) -> Result<PolicyCopySpec, Status> {
        let origin = CopyOrigin {
            namespace_template: "x-{namespace}".into(),
            ..example("c")
        };
        let selectors = SelectorTranslator {
            origin: &origin,
            ignored_labels: &["gang".to_owned()],
        };
        translate(PolicyTranslation::new(selectors, "ns"), &home)
    }

    fn network_policy(home: Value) -> PolicyCopySpec {
        translated(|policy, home| policy.network_policy(home), home).unwrap()
    }

    fn ours_in_namespace() -> Value {
        let mut labels = example("c").labels();
        labels.insert(NAMESPACE_LABEL.into(), "ns".into());
        json!({"matchLabels": labels})
    }

    #[test]
    fn what_names_no_pod_is_copied_as_it_is_and_selects_only_ours() {
        let rules = json!([{}, {"ports": [{"port": 53}]}, {"to": [{"ipBlock": {"cidr": "::/0"}}]}]);
        let copy = network_policy(json!({"policyTypes": ["Ingress", "Egress"], "egress": rules}));
        let expected = json!({
            "podSelector": ours_in_namespace(),
            "policyTypes": ["Ingress", "Egress"],
            "egress": rules,
        });
        assert_eq!(copy.spec, expected);
        assert_eq!(copy.warning, "");
    }

    #[test]
    fn peers_are_our_pods_by_their_namespace_at_home() {
        let by_name = json!({"matchLabels": {NAMESPACE_NAME_LABEL: "shop"}});
        let peers = json!([
            {"podSelector": {}},
            {"namespaceSelector": {}},
            {"namespaceSelector": by_name},
        ]);
        let copy = network_policy(json!({"ingress": [{"from": peers}]}));

        let ours = example("c").labels();
        let rule = |key, name| json!([{"key": key, "operator": "In", "values": [name]}]);
        let expected = json!([
            {"podSelector": ours_in_namespace()},
            {"namespaceSelector": {}, "podSelector": {"matchLabels": ours}},
            {
                "namespaceSelector": {"matchExpressions": rule(NAMESPACE_NAME_LABEL, "x-shop")},
                "podSelector": {
                    "matchLabels": ours,
                    "matchExpressions": rule(NAMESPACE_LABEL, "shop"),
                },
            },
        ]);
        assert_eq!(copy.spec["ingress"][0]["from"], expected);
        assert_eq!(copy.warning, ONLY_OUR_PEERS);
    }

    #[test]
    fn what_cannot_be_translated_allows_nothing_and_is_named() {
        let with = |key: &str| json!({"matchLabels": {key: "a"}});
        let not_gang = json!({"matchExpressions": [{"key": "gang", "operator": "DoesNotExist"}]});
        let from = |peer: Value| json!({"ingress": [{"from": [peer]}]});
        for (home, named) in [
            (from(json!({"namespaceSelector": with("team")})), "team"),
            (from(json!({"podSelector": with("gang")})), "gang"),
            (from(json!({"podSelector": not_gang})), "gang"),
            (
                from(json!({"podSelector": with(NAMESPACE_LABEL)})),
                NAMESPACE_LABEL,
            ),
            (from(json!({"novel": {}})), "novel"),
            (json!({"ingress": [{"ports": [{"novel": 1}]}]}), "novel"),
            (json!({"ingress": [{"novel": 1}]}), "novel"),
            (json!({"ingress": [{}], "novel": 1}), "novel"),
            (
                json!({"ingress": [{}], "podSelector": with("gang")}),
                "gang",
            ),
        ] {
            let copy = network_policy(home.clone());
            assert_eq!(copy.spec["ingress"], Value::Null, "{home}");
            assert_eq!(copy.spec["podSelector"], ours_in_namespace(), "{home}");
            assert!(copy.warning.contains(named), "{home}: {}", copy.warning);
        }
    }

    #[test]
    fn a_budget_keeps_its_number_unless_its_pods_cannot_be_told_apart() {
        let budget = |home| translated(|policy, home| policy.budget(home), home);
        let exact = budget(json!({"selector": {}, "minAvailable": 2})).unwrap();
        let expected = json!({"selector": ours_in_namespace(), "minAvailable": 2});
        assert_eq!(exact.spec, expected);

        let of_gang = json!({"selector": {"matchLabels": {"gang": "a"}}, "minAvailable": 2});
        let closed = budget(of_gang).unwrap();
        assert_eq!(closed.spec["minAvailable"], i32::MAX);
        assert!(closed.warning.contains("gang"));

        assert!(budget(json!({"selector": {}, "minAvailable": "50%"})).is_err());
        assert!(budget(json!({"selector": {"matchLabels": 1}, "minAvailable": 1})).is_err());
    }
}
