//! Reads and edits objects as JSON, so that fields newer than our types survive.

use std::collections::BTreeMap;

use farnode_provider_kit::Status;
pub use farnode_rules::references::items;
use serde_json::Value;

/// Parses an object whose `metadata` and `spec` are safe to index. The error leaves out the
/// parser's own message, which could quote a Secret.
pub fn parse_manifest(json: &str) -> Result<Value, Status> {
    let is_map_or_absent = |part: &Value| part.is_object() || part.is_null();
    let is_well_formed = |object: &Value| {
        object.is_object()
            && is_map_or_absent(&object["metadata"])
            && is_map_or_absent(&object["spec"])
    };
    match serde_json::from_str(json) {
        Ok(object) if is_well_formed(&object) => Ok(object),
        _ => Err(Status::invalid_argument(
            "manifest_json is not a Kubernetes object",
        )),
    }
}

pub fn remove_fields(object: &mut Value, fields: &[&str]) {
    if let Some(object) = object.as_object_mut() {
        object.retain(|key, _| !fields.contains(&key.as_str()));
    }
}

/// The entries of a map such as labels or annotations, or none if it is something else.
pub fn string_map(map: &Value) -> BTreeMap<String, String> {
    map.as_object()
        .into_iter()
        .flatten()
        .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())))
        .collect()
}

/// The text of a string, or an empty one if it is something else.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
