//! An object as JSON, so that fields newer than our types survive.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::{RawValue, to_raw_value};

/// An object's JSON, with the few fields by which it is indexed and selected. A field that the
/// object lacks is empty. It is not `Debug`, since it may be a Secret.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct RawObject {
    /// `metadata.namespace`
    pub namespace: String,
    /// `metadata.name`
    pub name: String,
    /// `metadata.uid`
    pub uid: String,
    /// `metadata.resourceVersion`
    pub resource_version: String,
    /// `metadata.labels`
    pub labels: BTreeMap<String, String>,
    /// `spec.nodeName`, for kinds that have it.
    pub node_name: String,
    /// The whole object, less `managedFields`.
    pub json: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct IndexedMetadata {
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
    labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct IndexedSpec {
    node_name: String,
}

/// An object's top-level fields and the fields of its metadata, still as JSON. Both are split in
/// one pass, because `managedFields` is often half of the text and a second pass would read it
/// again.
#[derive(Default)]
struct RawFields<'a> {
    object: BTreeMap<&'a str, &'a RawValue>,
    metadata: BTreeMap<&'a str, &'a RawValue>,
}

impl<'a> Visitor<'a> for RawFields<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(key) = map.next_key()? {
            if key == "metadata" {
                self.metadata = map.next_value()?;
            } else {
                self.object.insert(key, map.next_value()?);
            }
        }
        Ok(self)
    }
}

impl RawObject {
    /// Reads an object. The type is passed in because the items of a list do not carry theirs.
    ///
    /// It fails if the text is not a JSON object, or if an indexed field has the wrong type.
    pub fn parse(json: &str, api_version: &str, kind: &str) -> serde_json::Result<Self> {
        let mut deserializer = serde_json::Deserializer::from_str(json);
        let mut fields = deserializer.deserialize_map(RawFields::default())?;
        let spec_json = fields.object.get("spec").map_or("{}", |spec| spec.get());
        let spec: IndexedSpec = serde_json::from_str(spec_json)?;

        fields.metadata.remove("managedFields");
        let metadata_json = to_raw_value(&fields.metadata)?;
        let metadata: IndexedMetadata = serde_json::from_str(metadata_json.get())?;

        let api_version = to_raw_value(api_version)?;
        let kind = to_raw_value(kind)?;
        fields.object.insert("metadata", &metadata_json);
        fields.object.insert("apiVersion", &api_version);
        fields.object.insert("kind", &kind);
        let mut json = serde_json::to_string(&fields.object)?;
        json.shrink_to_fit();

        Ok(Self {
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            labels: metadata.labels,
            node_name: spec.node_name,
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
            "metadata": {
                "name": "a", "uid": "u", "labels": {"k": "v"}, "managedFields": [{}], "novel": 1,
            },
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
        pod["apiVersion"] = json!("v1");
        pod["kind"] = json!("Pod");
        assert_eq!(serde_json::from_str::<Value>(&object.json).unwrap(), pod);
    }
}
