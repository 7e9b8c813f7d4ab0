//! Holds the translation against the cluster provider's column of the table of fields.

use farnode_pod::fields::{FieldDecision, ShippedProvider, all_paths, decision};
use serde::Deserialize;
use tonic::Code;

use super::*;

/// Besides [`HOME_ONLY_FIELDS`], the honoured fields that a copy has in another form. Each has a
/// test of its own.
const TRANSLATED: [&str; 10] = [
    "affinity",
    "automountServiceAccountToken",
    "ephemeralContainers",
    "nodeSelector",
    "serviceAccountName",
    "tolerations",
    "topologySpreadConstraints",
    "volumes.ephemeral",
    "volumes.persistentVolumeClaim",
    "volumes.projected.sources.serviceAccountToken",
];

/// A spec in which only this field is set, to a value of its type. It is found by trial, since a
/// path does not say where it passes through a list.
fn spec_with(path: &str) -> Value {
    let object = json!({"name": "api"});
    let mut candidates = vec![
        json!("api"),
        json!(1),
        json!(true),
        json!(["api"]),
        json!([1]),
    ];
    candidates.extend([json!([object]), object]);
    let fields: Vec<_> = path.split('.').collect();
    for (depth, field) in fields.iter().enumerate().rev() {
        let holders = candidates.into_iter().map(|value| {
            // `translated` sends only the volume of that name.
            let mut holder = match fields[..depth] {
                ["volumes"] | ["containers", "volumeMounts"] => json!({"name": "api"}),
                _ => json!({}),
            };
            holder[field] = value;
            holder
        });
        candidates = holders
            .flat_map(|holder| [holder.clone(), json!([holder])])
            .collect();
    }
    let is_valid = |spec: &Value| k8s::PodSpec::deserialize(spec).is_ok();
    candidates.into_iter().find(is_valid).expect(path)
}

/// Whether the copy has all that the original has. The name of an object may have gained a suffix.
fn includes(copy: &Value, original: &Value) -> bool {
    match original {
        Value::Object(fields) => fields
            .iter()
            .all(|(name, value)| includes(&copy[name], value)),
        Value::Array(list) => list
            .iter()
            .all(|one| items(copy).any(|copy| includes(copy, one))),
        Value::String(name) => text(copy).starts_with(name),
        _ => copy == original,
    }
}

#[test]
fn each_field_is_treated_as_the_table_says() {
    for path in all_paths() {
        let spec = spec_with(path);
        let result = translated(&[], json!({}), spec.clone());
        let is_refused = result
            .as_ref()
            .is_err_and(|error| error.code() == Code::InvalidArgument);
        let is_copied = result.is_ok_and(|copy| includes(&copy.manifest["spec"], &spec));
        let mut others = HOME_ONLY_FIELDS.iter().chain(&TRANSLATED);
        let has_other_form =
            others.any(|field| format!("{path}.").starts_with(&format!("{field}.")));

        let treated = match (is_refused, is_copied || has_other_form) {
            (true, _) => FieldDecision::Refused,
            (false, true) => FieldDecision::Honoured,
            (false, false) => FieldDecision::Ignored,
        };
        assert_eq!(
            Some(treated),
            decision(ShippedProvider::Cluster, path),
            "{spec}"
        );
    }
}

#[test]
fn the_manual_names_each_field_that_stays_at_home() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../../docs/cluster-provider.md"
    );
    let page = std::fs::read_to_string(path).unwrap();
    for field in HOME_ONLY_FIELDS {
        assert!(page.contains(&format!("`{field}`")), "{field}");
    }
}
