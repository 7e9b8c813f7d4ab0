//! Writes that carry only what changed, and land only on the version that they were computed from.

use std::collections::BTreeMap;

use kube::api::{ObjectMeta, Patch};
use serde::Serialize;
use serde_json::{Map, Value, json, value::RawValue};

/// The JSON merge patch from `before` to `after`, guarded by the UID and resourceVersion in `read_as`; `None` if
/// nothing differs. The guard is what makes it safe that a merge patch replaces lists whole.
pub fn between<T: Serialize>(read_as: &ObjectMeta, before: &T, after: &T) -> Option<Patch<Value>> {
    let mut patch = difference(&json!(before), &json!(after))?;
    patch["metadata"]["uid"] = json!(read_as.uid);
    patch["metadata"]["resourceVersion"] = json!(read_as.resource_version);
    Some(Patch::Merge(patch))
}

type Fields<'a> = BTreeMap<&'a str, &'a RawValue>;

/// The object's JSON with one part changed as from `before` to `after`; `None` if nothing differs. A field of the
/// part that changes is replaced whole. All else keeps what `T` does not know.
pub fn replace_part<T: Serialize>(
    json: &str,
    part: &str,
    before: &T,
    after: &T,
) -> serde_json::Result<Option<Vec<u8>>> {
    let (before, after) = (
        serde_json::to_string(before)?,
        serde_json::to_string(after)?,
    );
    if before == after {
        return Ok(None);
    }
    let (mut object, before, after) = (fields(json)?, fields(&before)?, fields(&after)?);
    let mut held = fields(object.get(part).map_or("null", |held| held.get()))?;
    held.retain(|key, _| after.contains_key(key) || !before.contains_key(key));
    held.extend(
        after
            .iter()
            .filter(|(key, new)| before.get(*key).is_none_or(|old| old.get() != new.get())),
    );
    let changed = serde_json::value::to_raw_value(&held)?;
    object.insert(part, &changed);
    serde_json::to_vec(&object).map(Some)
}

fn fields(json: &str) -> serde_json::Result<Fields<'_>> {
    serde_json::from_str(json).map(Option::unwrap_or_default)
}

fn difference(before: &Value, after: &Value) -> Option<Value> {
    let (Value::Object(before), Value::Object(after)) = (before, after) else {
        return (before != after).then(|| after.clone());
    };
    let removed = before
        .keys()
        .filter(|key| !after.contains_key(*key))
        .map(|key| (key.clone(), Value::Null));
    let changed = after.iter().filter_map(|(key, value)| {
        Some((
            key.clone(),
            difference(before.get(key).unwrap_or(&Value::Null), value)?,
        ))
    });
    let patch: Map<String, Value> = removed.chain(changed).collect();
    (!patch.is_empty()).then_some(Value::Object(patch))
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
        let (before, after) = (
            json!({"gone": 1, "phase": "a", "same": [{}]}),
            json!({"phase": "b", "same": [{}]}),
        );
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
