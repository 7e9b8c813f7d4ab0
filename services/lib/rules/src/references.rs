//! Finds the ConfigMaps, Secrets and claims that a pod names.
//!
//! This works on the pod's JSON, so that a provider can rename them and lose no field.

use std::collections::HashSet;

use farnode_proto::object::Kind;
use serde_json::{Value, json};

/// One place in a pod's spec that names another object.
pub struct Reference<'a> {
    /// The kind of that object.
    pub kind: Kind,
    /// Its name, which is never empty. Writing to it changes the spec.
    pub name: &'a mut String,
    /// Whether the pod can start without the object.
    pub optional: bool,
}

/// The entries of a JSON list. There are none if the value is missing or is not a list.
pub fn each(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

/// The items of a list, or none if it is something else.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

const CONTAINER_LISTS: [&str; 3] = ["initContainers", "containers", "ephemeralContainers"];

/// A pod spec's containers of every kind.
pub fn containers(spec: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = spec.as_object_mut().into_iter().flatten();
    fields
        .filter(|(key, _)| CONTAINER_LISTS.contains(&key.as_str()))
        .flat_map(|(_, list)| each(Some(list)))
}

/// The volumes that some container mounts, or reads a variable from. A kubelet waits for no other.
pub fn used_volumes(spec: &Value) -> HashSet<String> {
    let mut names = Vec::new();
    for container in CONTAINER_LISTS.iter().flat_map(|list| items(&spec[list])) {
        let mounts = items(&container["volumeMounts"]).chain(items(&container["volumeDevices"]));
        names.extend(mounts.map(|mount| &mount["name"]));
        let variables = items(&container["env"]);
        names.extend(variables.map(|one| &one["valueFrom"]["fileKeyRef"]["volumeName"]));
    }
    let names = names.into_iter().filter_map(Value::as_str);
    names.map(str::to_owned).collect()
}

/// Turns each generic ephemeral volume into a use of the claim that Kubernetes makes for it, and
/// returns the claims' names. `pod` is the pod's name.
pub fn name_ephemeral_claims(pod: &str, spec: &mut Value) -> Vec<String> {
    let mut claims = Vec::new();
    for volume in each(spec.get_mut("volumes")) {
        if volume.get("ephemeral").is_some() {
            let claim = format!("{pod}-{}", volume["name"].as_str().unwrap_or_default());
            *volume = json!({
                "name": volume["name"],
                "persistentVolumeClaim": {"claimName": claim},
            });
            claims.push(claim);
        }
    }
    claims
}

/// Calls `on` for each reference in a pod's spec. An object that is named twice is visited twice.
pub fn visit(spec: &mut Value, mut on: impl FnMut(Reference)) {
    for container in containers(spec) {
        visit_environment(container, &mut on);
    }
    for secret in each(spec.get_mut("imagePullSecrets")) {
        if let Some(mut reference) = reference_in(secret, "name", Kind::Secret) {
            // A kubelet tries the pull without a pull secret that is missing.
            reference.optional = true;
            on(reference);
        }
    }
    for volume in each(spec.get_mut("volumes")) {
        visit_volume(volume, &mut on);
    }
}

fn visit_environment(container: &mut Value, on: &mut impl FnMut(Reference)) {
    for variable in each(container.get_mut("env")) {
        if let Some(source) = variable.get_mut("valueFrom") {
            visit_named(source.get_mut("configMapKeyRef"), Kind::ConfigMap, on);
            visit_named(source.get_mut("secretKeyRef"), Kind::Secret, on);
        }
    }
    for source in each(container.get_mut("envFrom")) {
        visit_named(source.get_mut("configMapRef"), Kind::ConfigMap, on);
        visit_named(source.get_mut("secretRef"), Kind::Secret, on);
    }
}

fn visit_volume(volume: &mut Value, on: &mut impl FnMut(Reference)) {
    visit_named(volume.get_mut("configMap"), Kind::ConfigMap, on);

    // The types of volume share a few field names, so every type is searched for all of them.
    let fields = volume.as_object_mut().into_iter().flatten();
    for (_, source) in fields {
        // The types secret and azureFile have this field.
        if let Some(reference) = reference_in(source, "secretName", Kind::Secret) {
            on(reference);
        }
        // The type csi has the first of these; iscsi, rbd and the like have the second.
        visit_named(source.get_mut("nodePublishSecretRef"), Kind::Secret, on);
        visit_named(source.get_mut("secretRef"), Kind::Secret, on);
        if let Some(reference) = reference_in(source, "claimName", Kind::PersistentVolumeClaim) {
            on(reference);
        }
    }

    for source in each(volume.pointer_mut("/projected/sources")) {
        visit_named(source.get_mut("configMap"), Kind::ConfigMap, on);
        visit_named(source.get_mut("secret"), Kind::Secret, on);
    }
}

/// Visits a reference of the usual form, `{"name": ..., "optional": ...}`, if it is there.
fn visit_named(holder: Option<&mut Value>, kind: Kind, on: &mut impl FnMut(Reference)) {
    if let Some(reference) = holder.and_then(|holder| reference_in(holder, "name", kind)) {
        on(reference);
    }
}

fn reference_in<'a>(holder: &'a mut Value, field: &str, kind: Kind) -> Option<Reference<'a>> {
    let optional = holder["optional"] == true;
    match holder.get_mut(field)? {
        Value::String(name) if !name.is_empty() => Some(Reference {
            kind,
            name,
            optional,
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_place_that_names_an_object_is_visited() {
        let named = |name| json!({"name": name});
        let mut spec = json!({
            "initContainers": [{"env": [
                {"valueFrom": {"configMapKeyRef": named("a")}},
                {"valueFrom": {"secretKeyRef": named("B")}},
            ]}],
            "containers": [{"envFrom": [
                {"configMapRef": {"name": "c", "optional": true}},
                {"secretRef": named("D")},
            ]}],
            "imagePullSecrets": [named("E"), named("")],
            "volumes": [
                {"configMap": named("f")},
                {"secret": {"secretName": "G"}},
                {"csi": {"nodePublishSecretRef": named("H")}},
                {"rbd": {"secretRef": named("I")}},
                {"projected": {"sources": [{"configMap": named("j")}, {"secret": named("K")}]}},
                {"persistentVolumeClaim": {"claimName": "1"}},
                {"name": "v", "ephemeral": {}},
            ],
        });
        assert_eq!(name_ephemeral_claims("2", &mut spec), ["2-v"]);
        let mut seen = Vec::new();
        visit(&mut spec, |found| {
            assert_eq!(
                found.kind == Kind::Secret,
                found.name.starts_with(char::is_uppercase)
            );
            seen.push(format!(
                "{}{}",
                found.name,
                if found.optional { "?" } else { "" }
            ));
        });
        seen.sort_by_key(|name| name.to_lowercase());
        assert_eq!(seen.join(" "), "1 2-v a B c? D E? f G H I j K");
    }
}
