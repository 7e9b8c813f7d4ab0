//! An object as JSON, so that fields newer than our types survive.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

#[derive(Clone, Default, PartialEq, Eq)]
pub struct RawObject {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub labels: BTreeMap<String, String>,
    /// `spec.nodeName`, for kinds that have it.
    pub node_name: String,
    /// The whole object, less `managedFields`.
    pub json: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
    labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
}

impl RawObject {
    /// Reads an object. The type is passed in because the items of a list do not carry theirs.
    pub fn parse(json: &str, api_version: &str, kind: &str) -> serde_json::Result<Self> {
        let mut object: BTreeMap<&str, &RawValue> = serde_json::from_str(json)?;
        let part = |key| object.get(key).copied().map_or("{}", RawValue::get);
        let Spec { node_name } = serde_json::from_str(part("spec"))?;
        let mut entries: BTreeMap<&str, &RawValue> = serde_json::from_str(part("metadata"))?;
        entries.remove("managedFields");

        let (metadata, api_version, kind) = (to_raw_value(&entries)?, to_raw_value(api_version)?, to_raw_value(kind)?);
        let Metadata { namespace, name, uid, resource_version, labels } = serde_json::from_str(metadata.get())?;
        object.extend([("metadata", &*metadata), ("apiVersion", &*api_version), ("kind", &*kind)]);
        let mut json = serde_json::to_string(&object)?;
        json.shrink_to_fit();
        Ok(Self { namespace, name, uid, resource_version, labels, node_name, json })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_managed_fields_are_lost() {
        let mut pod = json!({
            "metadata": {"name": "a", "uid": "u", "labels": {"k": "v"}, "managedFields": [{}], "novel": 1},
            "spec": {"nodeName": "n", "novel": {"big": 9007199254740993u64}},
        });
        let object = RawObject::parse(&pod.to_string(), "v1", "Pod").unwrap();
        assert_eq!([&object.name, &object.uid, &object.node_name, &object.labels["k"]], ["a", "u", "n", "v"]);
        pod["metadata"].as_object_mut().unwrap().remove("managedFields");
        (pod["apiVersion"], pod["kind"]) = (json!("v1"), json!("Pod"));
        assert_eq!(serde_json::from_str::<Value>(&object.json).unwrap(), pod);
    }
}
