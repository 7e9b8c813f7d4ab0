//! Taints: their syntax, and changes to a Node's list of them.

use farnode_core::{
    names::{LABEL_SYNTAX, is_label_key, is_label_value},
    non_empty,
    text::one_line,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Taint};

use crate::meta::api_time;

/// Why text is not a valid taint. A variant holds the part that is at fault.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TaintError {
    /// There is no `:` before an effect.
    #[error("write a taint as KEY[=VALUE]:EFFECT")]
    Syntax,
    /// The key could not be a label's key.
    #[error(
        "the taint key {0:?} is not valid: use {LABEL_SYNTAX}, after an optional DNS prefix and '/'"
    )]
    Key(String),
    /// The value could not be a label's value.
    #[error("the taint value {0:?} is not valid: use {LABEL_SYNTAX}")]
    Value(String),
    /// The effect is none of Kubernetes' three.
    #[error("the taint effect {0:?} is not valid: use NoSchedule, PreferNoSchedule or NoExecute")]
    Effect(String),
}

/// Parses a taint's key, ignoring surrounding space.
pub fn key(text: &str) -> Result<&str, TaintError> {
    let key = text.trim();
    if !is_label_key(key) {
        return Err(TaintError::Key(one_line(text)));
    }
    Ok(key)
}

/// Parses an effect in any letter case, and returns it as Kubernetes spells it.
pub fn effect(text: &str) -> Result<&'static str, TaintError> {
    let known = ["NoSchedule", "PreferNoSchedule", "NoExecute"];
    let found = known
        .into_iter()
        .find(|effect| effect.eq_ignore_ascii_case(text.trim()));
    found.ok_or_else(|| TaintError::Effect(one_line(text)))
}

/// Builds a taint from its parts, or names the first that is not valid. The value may be empty.
pub fn new(key_text: &str, value: &str, effect_text: &str) -> Result<Taint, TaintError> {
    let key = key(key_text)?;
    let effect = effect(effect_text)?;
    let value = value.trim();
    if !is_label_value(value) {
        return Err(TaintError::Value(one_line(value)));
    }
    Ok(Taint {
        key: key.to_owned(),
        value: non_empty(value.to_owned()),
        effect: effect.to_owned(),
        time_added: None,
    })
}

/// Parses `KEY[=VALUE]:EFFECT`.
pub fn parse(text: &str) -> Result<Taint, TaintError> {
    let (pair, effect) = text.rsplit_once(':').ok_or(TaintError::Syntax)?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    new(key, value, effect)
}

/// `KEY:EFFECT`, which a Node has at most one taint for.
pub fn identity(taint: &Taint) -> String {
    format!("{}:{}", taint.key, taint.effect)
}

/// Changes a Node's list of taints, leaving it out if it is empty, as the API server does.
pub fn edit(node: &mut Node, change: impl FnOnce(&mut Vec<Taint>)) {
    let taints = &mut node.spec.get_or_insert_default().taints;
    change(taints.get_or_insert_default());
    taints.take_if(|taints| taints.is_empty());
}

/// Adds the taint, or replaces the one with its key and effect if the value differs. A NoExecute
/// taint gets `now` as the time at which it was added.
pub fn set(taints: &mut Vec<Taint>, taint: &Taint, now: Timestamp) {
    let time_added = match taint.effect.as_str() {
        "NoExecute" => Some(api_time(now)),
        _ => None,
    };
    let stamped = Taint {
        time_added,
        ..taint.clone()
    };
    let existing = taints
        .iter_mut()
        .find(|held| held.key == taint.key && held.effect == taint.effect);
    match existing {
        Some(held) if held.value == taint.value => {}
        Some(held) => *held = stamped,
        None => taints.push(stamped),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taints_parse_as_typed_and_faults_are_named() {
        assert_eq!(
            parse(" a.io/b = c : noexecute"),
            new("a.io/b", "c", "NoExecute")
        );
        assert_eq!(parse("a:NoSchedule").unwrap().value, None);
        assert_eq!(parse("a=b"), Err(TaintError::Syntax));
        assert_eq!(parse("a b:NoSchedule"), Err(TaintError::Key("a b".into())));
        assert_eq!(
            parse("a=b/c:NoSchedule"),
            Err(TaintError::Value("b/c".into()))
        );
        assert_eq!(parse("a:Never"), Err(TaintError::Effect("Never".into())));
    }

    #[test]
    fn setting_is_idempotent_and_a_new_value_replaces_the_old() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut taints = vec![parse("a=1:NoSchedule").unwrap()];
        set(&mut taints, &parse("a=1:NoExecute").unwrap(), at(1));
        set(&mut taints, &parse("a=1:NoExecute").unwrap(), at(2));
        set(&mut taints, &parse("a=2:NoSchedule").unwrap(), at(3));
        let seen: Vec<_> = taints
            .iter()
            .map(|t| (t.value.as_deref(), t.time_added.clone()))
            .collect();
        assert_eq!(
            seen,
            [(Some("2"), None), (Some("1"), Some(api_time(at(1))))]
        );
    }
}
