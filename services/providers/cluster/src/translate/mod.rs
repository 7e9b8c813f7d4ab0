//! Turns what is at home into what is made in the remote. Pure.

pub mod object;
pub mod pod;

use serde_json::Value;

/// Removes fields of an object.
fn remove(object: &mut Value, fields: &[&str]) {
    object
        .as_object_mut()
        .into_iter()
        .for_each(|all| all.retain(|key, _| !fields.contains(&key.as_str())));
}

/// The object in the text. The parser's own message would quote it.
fn parse(json: &str) -> Result<Value, farnode_provider_kit::Status> {
    let shaped = |object: &Value| {
        object.is_object()
            && ["metadata", "spec"]
                .iter()
                .all(|part| object[part].is_object() || object[part].is_null())
    };
    serde_json::from_str(json)
        .ok()
        .filter(shaped)
        .ok_or_else(|| {
            farnode_provider_kit::Status::invalid_argument(
                "manifest_json is not a Kubernetes object",
            )
        })
}

/// Labels or annotations.
pub fn entries(map: &Value) -> std::collections::BTreeMap<String, String> {
    map.as_object()
        .into_iter()
        .flatten()
        .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())))
        .collect()
}
