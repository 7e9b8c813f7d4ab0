//! Tells whether somebody has changed one of our objects.
//!
//! To *seal* an object is to store a fingerprint of its content in its record. The object is
//! *intact* while the two agree. Pods are not sealed.

use farnode_core::digest;
use farnode_rules::raw::RawObject;
use serde_json::{Value, json};

use super::{origin::RECORD_ANNOTATION, record::OriginRecord};

/// Label of an EndpointSlice: the Service that it belongs to.
pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

/// The top-level fields that we keep in step, of all kinds. Their order is a stored format.
const CONTENT_FIELDS: &[&str] = &[
    "data",
    "binaryData",
    "type",
    "endpoints",
    "ports",
    "imagePullSecrets",
    "automountServiceAccountToken",
];

/// The fields of a Service's spec that we keep in step. Their order is a stored format.
const SERVICE_FIELDS: &[&str] = &[
    "type",
    "selector",
    "ports",
    "externalName",
    "externalIPs",
    "sessionAffinity",
    "publishNotReadyAddresses",
];

/// An object, with the record that it carries.
pub struct SealedObject {
    pub record: OriginRecord,
    pub object: Value,
}

impl SealedObject {
    pub fn new(object: Value) -> Self {
        let annotation = object["metadata"]["annotations"][RECORD_ANNOTATION].as_str();
        let record = OriginRecord::parse(annotation);
        Self { record, object }
    }

    pub fn of(raw: &RawObject) -> Self {
        Self::new(serde_json::from_str(&raw.json).unwrap_or_default())
    }

    /// Whether the object is as we wrote it.
    pub fn is_intact(&self) -> bool {
        self.record.fingerprint == fingerprint(&self.object)
    }
}

/// Adds the record to the object, with the object's fingerprint.
pub fn seal(mut object: Value, mut record: OriginRecord) -> Value {
    record.fingerprint = fingerprint(&object);
    object["metadata"]["annotations"][RECORD_ANNOTATION] = record.to_json().into();
    object
}

/// A digest of the fields that we keep in step. It is the same before and after the API server has
/// stored them.
fn fingerprint(object: &Value) -> String {
    let mut parts: Vec<&Value> = CONTENT_FIELDS.iter().map(|field| &object[field]).collect();

    // A claim's spec is not kept in step, though it can have a field of the same name.
    let is_claim = !object["spec"]["accessModes"].is_null();
    if !is_claim {
        parts.extend(SERVICE_FIELDS.iter().map(|field| &object["spec"][field]));
    }
    parts.push(&object["metadata"]["labels"][SERVICE_NAME_LABEL]);

    // All of a NetworkPolicy's or a budget's spec is kept in step.
    let spec = &object["spec"];
    if !spec["policyTypes"].is_null() || !spec["minAvailable"].is_null() {
        parts.push(spec);
    }

    // The API server drops empty maps and lists.
    for part in &mut parts {
        if **part == json!({}) || **part == json!([]) {
            *part = &Value::Null;
        }
    }
    digest(json!(parts).to_string())
}
