//! Writes that carry only what changed, and land only on the version that they were computed from.

use std::collections::BTreeMap;

use kube::api::{ObjectMeta, Patch};
use serde::Serialize;
use serde_json::{Map, Value, json, value::RawValue};

/// The JSON merge patch from `before` to `after`, or `None` if nothing differs.
///
/// The patch carries the UID and resourceVersion in `read_as`, so the API server refuses it if the
/// object has changed since. That is what makes it safe that a merge patch replaces lists whole.
pub fn between<T: Serialize>(read_as: &ObjectMeta, before: &T, after: &T) -> Option<Patch<Value>> {
    let mut patch = difference(&json!(before), &json!(after))?;
    patch["metadata"]["uid"] = json!(read_as.uid);
    patch["metadata"]["resourceVersion"] = json!(read_as.resource_version);
    Some(Patch::Merge(patch))
}

type Fields<'a> = BTreeMap<&'a str, &'a RawValue>;

/// An object's `json` with one top-level `part`, such as `status`, changed as from `before` to
/// `after`. It is `None` if nothing differs.
///
/// A field of the part that changes is replaced whole. Everything else stays as it is in `json`,
/// with any fields that `T` does not know. It fails if the object or the part is not a JSON object
/// or null.
pub fn replace_part<T: Serialize>(
    json: &str,
    part: &str,
    before: &T,
    after: &T,
) -> serde_json::Result<Option<Vec<u8>>> {
    let before_json = serde_json::to_string(before)?;
    let after_json = serde_json::to_string(after)?;
    if before_json == after_json {
        return Ok(None);
    }

    let mut object = fields(json)?;
    let before = fields(&before_json)?;
    let after = fields(&after_json)?;
    let mut stored = fields(object.get(part).map_or("null", |stored| stored.get()))?;
    for key in before.keys() {
        if !after.contains_key(key) {
            stored.remove(key);
        }
    }
    for (&key, &new) in &after {
        if before.get(key).is_none_or(|old| old.get() != new.get()) {
            stored.insert(key, new);
        }
    }

    let changed = serde_json::value::to_raw_value(&stored)?;
    object.insert(part, &changed);
    serde_json::to_vec(&object).map(Some)
}

/// The fields of a JSON object, still as JSON. Null has none.
fn fields(json: &str) -> serde_json::Result<Fields<'_>> {
    serde_json::from_str(json).map(Option::unwrap_or_default)
}

/// The merge patch between two values, or `None` if they are equal.
fn difference(before: &Value, after: &Value) -> Option<Value> {
    let (Value::Object(before), Value::Object(after)) = (before, after) else {
        return if before == after {
            None
        } else {
            Some(after.clone())
        };
    };

    let mut patch = Map::new();
    for key in before.keys() {
        if !after.contains_key(key) {
            patch.insert(key.clone(), Value::Null);
        }
    }
    for (key, new) in after {
        let old = before.get(key).unwrap_or(&Value::Null);
        if let Some(change) = difference(old, new) {
            patch.insert(key.clone(), change);
        }
    }
    if patch.is_empty() {
        return None;
    }
    Some(Value::Object(patch))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_holds_the_changes_and_the_guard() {
        let read_as = ObjectMeta {
            uid: Some("u".into()),
            resource_version: Some("7".into()),
            ..Default::default()
        };
        let before = json!({"spec": {"same": 1, "gone": 2, "list": [1, 2]}});
        let after = json!({"spec": {"same": 1, "new": {"a": 3}, "list": [1]}});
        let expected = json!({
            "metadata": {"uid": "u", "resourceVersion": "7"},
            "spec": {"gone": null, "new": {"a": 3}, "list": [1]},
        });
        assert_eq!(
            between(&read_as, &before, &after),
            Some(Patch::Merge(expected))
        );
        assert_eq!(between(&read_as, &before, &before), None);
    }

    #[test]
    fn replacing_a_part_keeps_what_is_unknown() {
        let held =
            r#"{"spec":{"x":1},"status":{"gone":1,"novel":2,"phase":"a","same":[{"novel":3}]}}"#;
        let before = json!({"gone": 1, "phase": "a", "same": [{}]});
        let after = json!({"phase": "b", "same": [{}]});
        let replaced = replace_part(held, "status", &before, &after)
            .unwrap()
            .unwrap();
        assert_eq!(
            replaced,
            br#"{"spec":{"x":1},"status":{"novel":2,"phase":"b","same":[{"novel":3}]}}"#
        );
        assert_eq!(
            replace_part("{}", "status", &None, &Some(json!({"a": 1})))
                .unwrap()
                .unwrap(),
            br#"{"status":{"a":1}}"#
        );
        assert_eq!(replace_part(held, "status", &after, &after).unwrap(), None);
    }
}
