//! A *source* is a ConfigMap or a Secret that a pod names.

use std::{collections::BTreeMap, sync::Arc};

use farnode_proto::object::Kind;
use farnode_rules::decode::decode;
use k8s_openapi::{ByteString, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::Deserialize;
use serde_json::{Value, json};

/// What is known of a source.
#[derive(Clone, Default, PartialEq)]
pub enum SourceState {
    #[default]
    Loading,
    /// It could not be loaded, so even an optional one may not be taken for missing.
    Failed(String),
    /// It was loaded, but its watch is failing with this error. Only a new pod is told so.
    Stale(String),
    Missing,
    Present(Arc<SourceContent>),
}

/// A source's entries. It has no `Debug`, so that it cannot be logged.
#[derive(Default, Eq, PartialEq)]
pub struct SourceContent {
    pub data: BTreeMap<String, Vec<u8>>,
    /// A ConfigMap's `binaryData`, which volumes see and the environment does not.
    pub binary: BTreeMap<String, Vec<u8>>,
    pub uid: String,
    /// A Secret's type.
    pub r#type: Option<String>,
    /// A digest of all the above. The UID in it keeps its reader from guessing a short secret.
    pub digest: String,
    /// Its entries cannot change. It can still be deleted, and another be made with its name.
    pub is_immutable: bool,
}

/// A source as the API server serves it. `T` is a value of its `data`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ServedSource<T> {
    metadata: ObjectMeta,
    r#type: Option<String>,
    immutable: Option<bool>,
    data: Option<BTreeMap<String, T>>,
    binary_data: Option<BTreeMap<String, Option<ByteString>>>,
}

impl SourceContent {
    /// `None` if the object is unreadable.
    pub fn parse(kind: Kind, json: &str) -> Option<Self> {
        let mut content = if kind == Kind::Secret {
            Self::of_secret(decode(json).ok()?)?
        } else {
            Self::of_config_map(decode(json).ok()?)?
        };
        content.digest = farnode_core::digest(format!("{}{}", content.uid, content.manifest(kind)));
        Some(content)
    }

    fn of_secret(secret: ServedSource<Option<ByteString>>) -> Option<Self> {
        Some(Self {
            data: decoded(secret.data),
            uid: secret.metadata.uid?,
            r#type: secret.r#type,
            is_immutable: secret.immutable == Some(true),
            ..Self::default()
        })
    }

    fn of_config_map(map: ServedSource<String>) -> Option<Self> {
        let texts = map.data.into_iter().flatten();
        Some(Self {
            data: texts.map(|(key, text)| (key, text.into_bytes())).collect(),
            binary: decoded(map.binary_data),
            uid: map.metadata.uid?,
            is_immutable: map.immutable == Some(true),
            ..Self::default()
        })
    }

    /// The bytes of all its keys and values.
    pub fn size(&self) -> usize {
        let entries = self.data.iter().chain(&self.binary);
        entries.map(|(key, value)| key.len() + value.len()).sum()
    }

    /// The object without its metadata.
    pub fn manifest(&self, kind: Kind) -> Value {
        if kind == Kind::Secret {
            return json!({"type": self.r#type, "data": encoded(&self.data)});
        }
        let texts: BTreeMap<_, _> = self
            .data
            .iter()
            .map(|(key, value)| (key, String::from_utf8_lossy(value)))
            .collect();
        json!({"data": texts, "binaryData": encoded(&self.binary)})
    }
}

fn decoded(entries: Option<BTreeMap<String, Option<ByteString>>>) -> BTreeMap<String, Vec<u8>> {
    entries
        .into_iter()
        .flatten()
        .map(|(key, value)| (key, value.unwrap_or_default().0))
        .collect()
}

fn encoded(entries: &BTreeMap<String, Vec<u8>>) -> BTreeMap<&String, ByteString> {
    entries
        .iter()
        .map(|(key, value)| (key, ByteString(value.clone())))
        .collect()
}
