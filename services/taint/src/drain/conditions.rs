//! `--drain-on-condition`: keeps a request on each Node for as long as it has a certain condition.

use std::str::FromStr;

use farnode_core::{names::is_label_key, text::one_line};
use farnode_rules::drains::CONDITION;
use k8s_openapi::api::core::v1::{Node, NodeCondition};
use regex_lite::Regex;

use super::{order::DrainOrder, requests};

/// `TYPE[=REGEX]`.
#[derive(Clone, Debug)]
pub struct ConditionRule {
    kind: String,
    /// This is searched for in the condition's reason and in its message.
    pattern: Option<Regex>,
}

impl FromStr for ConditionRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, pattern) = text.split_once('=').unwrap_or((text, ""));
        let kind = kind.trim();
        if !is_label_key(kind) {
            return Err(format!(
                "{:?} is not the type of a condition, such as KernelDeadlock",
                one_line(kind)
            ));
        }
        if kind.eq_ignore_ascii_case("Ready") {
            return Err("every healthy node has the condition Ready, and would be drained".into());
        }
        let pattern = match pattern.trim() {
            "" => None,
            status if status.eq_ignore_ascii_case("true") => None,
            "False" | "false" | "Unknown" => {
                return Err(
                    "only a condition that is True drains a node; what follows '=' is \
                            searched for in its reason and its message"
                        .into(),
                );
            }
            pattern => Some(Regex::new(pattern).map_err(|error| error.to_string())?),
        };
        Ok(Self {
            kind: kind.to_owned(),
            pattern,
        })
    }
}

impl ConditionRule {
    fn matches(&self, condition: &NodeCondition) -> bool {
        let mut texts = condition.reason.iter().chain(&condition.message);
        condition.status == "True"
            && condition.type_.eq_ignore_ascii_case(&self.kind)
            && (self.pattern.as_ref())
                .is_none_or(|pattern| texts.any(|text| pattern.is_match(text)))
    }
}

/// The type of a condition for which the Node is to be drained.
fn cause<'a>(rules: &[ConditionRule], node: &'a Node) -> Option<&'a str> {
    let conditions = node.status.as_ref()?.conditions.as_ref()?;
    let found = conditions
        .iter()
        .find(|condition| rules.iter().any(|rule| rule.matches(condition)))?;
    Some(&found.type_)
}

/// Whether the Node lacks the request that it should have, or has one that it should not. A service
/// without rules has no opinion, since another that serves the same Node may have some.
pub fn is_out_of_step(rules: &[ConditionRule], node: &Node) -> bool {
    !rules.is_empty() && cause(rules, node).is_some() != requests::has_request(node, CONDITION)
}

/// Adds or removes the request.
pub fn apply(rules: &[ConditionRule], node: &mut Node) {
    if !is_out_of_step(rules, node) {
        return;
    }
    let Some(kind) = cause(rules, node) else {
        return requests::remove(node, CONDITION);
    };
    // Nobody is there to answer a drain that asks for these two flags.
    let order = DrainOrder {
        reason: format!("the node has the condition {kind}"),
        force: true,
        delete_emptydir_data: true,
        ..Default::default()
    };
    requests::write(node, CONDITION, &order);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rule_needs_a_true_condition_whose_reason_or_message_matches() {
        let rules = [
            "VMEventScheduled=Preempt|Re(boot|deploy)",
            " kerneldeadlock = True",
        ];
        let rules = rules.map(|rule| rule.parse().unwrap());
        for (kind, status, reason, message, is_drained) in [
            ("VMEventScheduled", "True", "", "Preempt Scheduled", true),
            ("VMEventScheduled", "True", "Reboot", "", true),
            ("VMEventScheduled", "True", "", "Freeze Scheduled", false),
            ("VMEventScheduled", "False", "", "Preempt", false),
            ("KernelDeadlock", "True", "", "", true),
            ("KernelDeadlock", "Unknown", "", "", false),
            ("Other", "True", "Preempt", "", false),
        ] {
            let condition =
                json!({"type": kind, "status": status, "reason": reason, "message": message});
            let node = json!({"status": {"conditions": [condition]}});
            let mut node: Node = serde_json::from_value(node).unwrap();
            apply(&rules, &mut node);
            assert_eq!(
                requests::has_request(&node, CONDITION),
                is_drained,
                "{condition}"
            );

            node.status = None;
            apply(&[], &mut node);
            assert_eq!(requests::has_request(&node, CONDITION), is_drained);
            apply(&rules, &mut node);
            assert!(!requests::has_request(&node, CONDITION));
        }
    }

    #[test]
    fn a_bad_rule_says_what_is_wrong() {
        for (rule, words) in [
            ("ready", "every healthy node"),
            ("a b", "not the type"),
            ("", "not the type"),
            ("A=False", "only a condition that is True"),
            ("A=(", "group"),
        ] {
            let error = rule.parse::<ConditionRule>().unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
