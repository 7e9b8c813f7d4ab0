//! An object as JSON, so that fields newer than our types survive.

use std::collections::BTreeMap;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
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

/// An object's fields and its metadata's, from one pass: `managedFields` is often half of the text.
#[derive(Default)]
struct Parts<'a> {
    object: BTreeMap<&'a str, &'a RawValue>,
    metadata: BTreeMap<&'a str, &'a RawValue>,
}

impl<'a> Visitor<'a> for Parts<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(key) = map.next_key()? {
            match key {
                "metadata" => self.metadata = map.next_value()?,
                _ => _ = self.object.insert(key, map.next_value()?),
            }
        }
        Ok(self)
    }
}

impl RawObject {
    /// Reads an object. The type is passed in because the items of a list do not carry theirs.
    pub fn parse(json: &str, api_version: &str, kind: &str) -> serde_json::Result<Self> {
        let Parts {
            mut object,
            metadata: mut entries,
        } = serde_json::Deserializer::from_str(json).deserialize_map(Parts::default())?;
        let Spec { node_name } =
            serde_json::from_str(object.get("spec").map_or("{}", |spec| spec.get()))?;
        entries.remove("managedFields");

        let (metadata, api_version, kind) = (
            to_raw_value(&entries)?,
            to_raw_value(api_version)?,
            to_raw_value(kind)?,
        );
        let Metadata {
            namespace,
            name,
            uid,
            resource_version,
            labels,
        } = serde_json::from_str(metadata.get())?;
        object.extend([
            ("metadata", &*metadata),
            ("apiVersion", &*api_version),
            ("kind", &*kind),
        ]);
        let mut json = serde_json::to_string(&object)?;
        json.shrink_to_fit();
        Ok(Self {
            namespace,
            name,
            uid,
            resource_version,
            labels,
            node_name,
            json,
        })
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
        assert_eq!(
            [
                &object.name,
                &object.uid,
                &object.node_name,
                &object.labels["k"]
            ],
            ["a", "u", "n", "v"]
        );
        pod["metadata"]
            .as_object_mut()
            .unwrap()
            .remove("managedFields");
        (pod["apiVersion"], pod["kind"]) = (json!("v1"), json!("Pod"));
        assert_eq!(serde_json::from_str::<Value>(&object.json).unwrap(), pod);
    }
}
