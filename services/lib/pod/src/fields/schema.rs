//! Holds the table against the newest schema of a pod that we have: that of k8s-openapi.

use std::{cell::RefCell, collections::BTreeSet, iter};

use k8s_openapi::api::core::v1::PodSpec;
use serde::{
    Deserialize, Deserializer,
    de::{
        IntoDeserializer, Visitor,
        value::{Error, MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};

use super::table::{FieldDecision, FieldRow, TABLE, expand, row_of};

/// Every path of the table, as it is written.
fn written_paths() -> Vec<String> {
    let rows = TABLE.lines().filter_map(FieldRow::parse);
    rows.flat_map(|row| expand(row.pattern)).collect()
}

/// Plays a document in which every field is set, and notes the path of each that has no fields.
struct SchemaWalk<'a> {
    path: String,
    written: &'a [String],
    leaves: &'a RefCell<BTreeSet<String>>,
}

impl SchemaWalk<'_> {
    fn note_leaf(&self, suffix: &str) {
        let leaf = format!("{}{suffix}", self.path);
        self.leaves.borrow_mut().insert(leaf);
    }
}

impl<'de> IntoDeserializer<'de, Error> for SchemaWalk<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for SchemaWalk<'_> {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let entries = fields.iter().map(|field| {
            let path = match (self.path.as_str(), *field) {
                ("", "initContainers" | "ephemeralContainers") => "containers".to_owned(),
                ("", field) => field.to_owned(),
                (parent, field) => format!("{parent}.{field}"),
            };
            (*field, SchemaWalk { path, ..self })
        });
        visitor.visit_map(MapDeserializer::new(entries))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.written.contains(&format!("{}.*", self.path)) {
            self.note_leaf(".*");
            return visitor.visit_none();
        }
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(SeqDeserializer::new(iter::once(self)))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.note_leaf("");
        visitor.visit_map(MapDeserializer::new(iter::empty::<(&str, &str)>()))
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.note_leaf("");
        visitor.visit_str("")
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.note_leaf("");
        visitor.visit_bool(true)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.note_leaf("");
        visitor.visit_i32(1)
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct tuple
        tuple_struct enum identifier ignored_any
    }
}

/// The schema's fields, down to those that have none or that the table decides as a whole.
fn leaves(written: &[String]) -> BTreeSet<String> {
    let leaves = RefCell::default();
    let walk = SchemaWalk {
        path: String::new(),
        written,
        leaves: &leaves,
    };
    PodSpec::deserialize(walk).unwrap();
    leaves.into_inner()
}

fn undecided(written: &[String]) -> Vec<String> {
    let mut leaves = leaves(written);
    leaves.retain(|leaf| !written.contains(leaf));
    Vec::from_iter(leaves)
}

#[test]
fn every_field_of_the_schema_has_a_decision() {
    let missing = undecided(&written_paths());
    assert!(missing.is_empty(), "add to table.txt: {missing:#?}");
}

#[test]
fn a_field_that_the_table_lacks_is_found() {
    let lacking = ["containers.startupProbe.grpc.service", "hostPID"];
    let mut written = written_paths();
    written.retain(|path| !lacking.contains(&path.as_str()));
    assert_eq!(undecided(&written), lacking);
}

#[test]
fn every_row_is_about_a_field_and_no_field_has_two() {
    let written = written_paths();
    let leaves = leaves(&written);
    let mut seen = BTreeSet::new();
    for path in &written {
        let holds_a_leaf = leaves
            .iter()
            .any(|leaf| leaf == path || leaf.starts_with(&format!("{path}.")));
        let is_resource = path.contains("resources.limits.");
        let is_kind = ["initContainers", "ephemeralContainers"].contains(&path.as_str());
        assert!(holds_a_leaf || is_resource || is_kind, "no field {path}");
        assert!(seen.insert(path.trim_end_matches(".*")), "{path} twice");
    }
    for line in TABLE.lines() {
        let is_prose = line.is_empty() || line.starts_with(['#', '=']);
        assert!(is_prose || FieldRow::parse(line).is_some(), "{line}");
    }
}

/// A provider's declaration of a path covers all below it.
#[test]
fn nothing_below_a_field_that_is_ignored_or_refused_is_decided_otherwise() {
    for path in written_paths() {
        let own = row_of(path.trim_end_matches(".*")).unwrap();
        for (end, _) in path.match_indices('.') {
            let Some(outer) = row_of(&path[..end]) else {
                continue;
            };
            for (outer, own) in outer.decisions.iter().zip(own.decisions) {
                assert!(*outer == FieldDecision::Honoured || *outer == own, "{path}");
            }
        }
    }
}
