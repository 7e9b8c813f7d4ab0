//! Reads any object that an API server serves into our types.
//!
//! The API server stores some values that those types cannot hold, and whoever may edit an object
//! can put them there:
//!
//! - a time after 9999-12-30, or one whose year does not have four digits;
//! - any JSON at all in `managedFields`, such as a thousand levels of nesting.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{
    Deserializer,
    de::{
        DeserializeOwned, Error as _, IntoDeserializer, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};
use serde_json::{Error, json, value::RawValue};

/// What stands for a time that is too late to hold, and for one that is too early.
const FAR_FUTURE: &str = "9999-01-01T00:00:00Z";
const FAR_PAST: &str = "1970-01-01T00:00:00Z";

/// No type of Kubernetes is nested this deeply. Each level reads its text again.
const MAX_DEPTH: usize = 32;

/// Reads an object. One that `K` can hold is read exactly. In any other, a time that is out of
/// range becomes one far in the future or the past, and each `fieldsV1` becomes empty.
///
/// It fails if the text is not JSON, or a field has the wrong type.
pub fn decode<K: DeserializeOwned>(json: &str) -> serde_json::Result<K> {
    if let Ok(object) = serde_json::from_str(json) {
        return Ok(object);
    }
    K::deserialize(TolerantJson {
        raw: serde_json::from_str(json)?,
        depth: 0,
    })
}

/// A value that is read as the type asks for it, so that only what is a time to that type is
/// replaced, and never an annotation that looks like one.
struct TolerantJson<'a> {
    raw: &'a RawValue,
    depth: usize,
}

impl<'a> Deserializer<'a> for TolerantJson<'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        let depth = self.depth + 1;
        if depth > MAX_DEPTH {
            return Err(Error::custom("the object is nested too deeply"));
        }
        let text = self.raw.get();
        if text.starts_with('{') {
            let fields: BTreeMap<String, &RawValue> = serde_json::from_str(text)?;
            let fields = fields
                .into_iter()
                .map(|(key, raw)| (key, Self { raw, depth }));
            visitor.visit_map(MapDeserializer::new(fields))
        } else if text.starts_with('[') {
            let items: Vec<&RawValue> = serde_json::from_str(text)?;
            let items = items.into_iter().map(|raw| Self { raw, depth });
            visitor.visit_seq(SeqDeserializer::new(items))
        } else {
            self.raw.deserialize_any(visitor)
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match name {
            "Time" | "MicroTime" => {
                let text: String = serde_json::from_str(self.raw.get())?;
                visitor.visit_newtype_struct(json!(time_in_range(&text)))
            }
            "FieldsV1" => visitor.visit_newtype_struct(json!({})),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.raw.get() {
            "null" => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct map struct enum identifier
    }
}

impl<'a> IntoDeserializer<'a, Error> for TolerantJson<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn time_in_range(text: &str) -> &str {
    if text.parse::<Timestamp>().is_ok() {
        text
    } else if text.starts_with('-') {
        FAR_PAST
    } else {
        FAR_FUTURE
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
    use serde_json::Value;

    use super::*;

    const LAST_SECOND: &str = "9999-12-31T23:59:59Z";

    fn pod_with(time: &str) -> Value {
        let container = json!({
            "name": "c",
            "resources": {"limits": {"cpu": "1"}},
            "livenessProbe": {"tcpSocket": {"port": 80}},
            "tty": true,
        });
        json!({
            "metadata": {
                "creationTimestamp": "2026-01-01T00:00:00Z",
                "deletionTimestamp": null,
                "annotations": {"time": LAST_SECOND},
                "managedFields": [{"time": time, "fieldsV1": {}}],
            },
            "spec": {"containers": [container], "novel": [{}]},
            "status": {"conditions": [{"type": "T", "status": "True", "lastProbeTime": time}]},
        })
    }

    #[test]
    fn a_time_out_of_range_is_replaced_and_nothing_else_changes() {
        for (stored, read) in [
            (LAST_SECOND, FAR_FUTURE),
            ("10000-01-01T01:00:00Z", FAR_FUTURE),
            ("292277026596-12-04T15:30:07Z", FAR_FUTURE),
            ("-0001-12-31T23:00:00Z", FAR_PAST),
        ] {
            let json = pod_with(stored).to_string();
            assert!(serde_json::from_str::<Pod>(&json).is_err(), "{stored}");
            let expected: Pod = serde_json::from_value(pod_with(read)).unwrap();
            assert_eq!(decode::<Pod>(&json).unwrap(), expected, "{stored}");
        }
        let lease = r#"{"spec": {"renewTime": "9999-12-31T23:59:59.000000Z"}}"#;
        assert!(decode::<Lease>(lease).is_ok());
    }

    #[test]
    fn managed_fields_may_hold_any_json() {
        let deep = format!("{}1{}", r#"{"f:a":"#.repeat(5000), "}".repeat(5000));
        for fields in [&deep, r#"{"f:a": 1e999}"#, r#"{"f:\ud800": {}}"#] {
            let metadata =
                format!(r#"{{"name": "a", "managedFields": [{{"fieldsV1": {fields}}}]}}"#);
            let json = format!(r#"{{"metadata": {metadata}}}"#);
            assert!(serde_json::from_str::<Pod>(&json).is_err());
            assert_eq!(decode::<Pod>(&json).unwrap().metadata.name.unwrap(), "a");
        }
        assert!(decode::<Value>(&deep).is_err());
    }

    #[test]
    fn a_field_of_the_wrong_type_is_still_an_error() {
        assert!(decode::<Pod>(r#"{"spec": {"containers": 1}}"#).is_err());
    }
}
