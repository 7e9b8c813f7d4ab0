//! The ConfigMaps, Secrets and claims that a pod names. It works on JSON, so that a provider can rename them and
//! lose no field.

use farnode_proto::object::Kind;
use serde_json::Value;

pub struct Reference<'a> {
    pub kind: Kind,
    pub name: &'a mut String,
    /// The pod starts without it.
    pub optional: bool,
}

/// The entries of a list, or none if it is something else.
pub fn each(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

/// A pod spec's init containers and containers.
pub fn containers(spec: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = spec.as_object_mut().into_iter().flatten();
    fields
        .filter(|(key, _)| ["initContainers", "containers"].contains(&key.as_str()))
        .flat_map(|(_, list)| each(Some(list)))
}

/// Turns each generic ephemeral volume into a use of the claim that Kubernetes makes for it, and returns their names.
pub fn name_ephemeral_claims(pod: &str, spec: &mut Value) -> Vec<String> {
    let ephemeral =
        each(spec.get_mut("volumes")).filter(|volume| volume.get("ephemeral").is_some());
    let named = ephemeral.map(|volume| {
        let claim = format!("{pod}-{}", volume["name"].as_str().unwrap_or_default());
        *volume = serde_json::json!({"name": volume["name"], "persistentVolumeClaim": {"claimName": claim}});
        claim
    });
    named.collect()
}

pub fn visit(spec: &mut Value, mut on: impl FnMut(Reference)) {
    let mut at = |holder: Option<&mut Value>, field: &str, kind, always_optional: bool| {
        let Some(holder) = holder else { return };
        let optional = always_optional || holder["optional"] == true;
        if let Some(Value::String(name)) = holder.get_mut(field).filter(|name| *name != "") {
            on(Reference {
                kind,
                name,
                optional,
            });
        }
    };
    for container in containers(spec) {
        for variable in each(container.get_mut("env")) {
            at(
                variable.pointer_mut("/valueFrom/configMapKeyRef"),
                "name",
                Kind::ConfigMap,
                false,
            );
            at(
                variable.pointer_mut("/valueFrom/secretKeyRef"),
                "name",
                Kind::Secret,
                false,
            );
        }
        for from in each(container.get_mut("envFrom")) {
            at(from.get_mut("configMapRef"), "name", Kind::ConfigMap, false);
            at(from.get_mut("secretRef"), "name", Kind::Secret, false);
        }
    }
    each(spec.get_mut("imagePullSecrets"))
        .for_each(|named| at(Some(named), "name", Kind::Secret, true));
    for volume in each(spec.get_mut("volumes")) {
        at(volume.get_mut("configMap"), "name", Kind::ConfigMap, false);
        // secret and azureFile have the first; csi the second; iscsi, rbd and the like the third.
        for source in volume
            .as_object_mut()
            .into_iter()
            .flat_map(|fields| fields.values_mut())
        {
            at(Some(source), "secretName", Kind::Secret, false);
            at(
                source.get_mut("nodePublishSecretRef"),
                "name",
                Kind::Secret,
                false,
            );
            at(source.get_mut("secretRef"), "name", Kind::Secret, false);
            at(
                Some(source),
                "claimName",
                Kind::PersistentVolumeClaim,
                false,
            );
        }
        for source in each(volume.pointer_mut("/projected/sources")) {
            at(source.get_mut("configMap"), "name", Kind::ConfigMap, false);
            at(source.get_mut("secret"), "name", Kind::Secret, false);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_place_that_names_an_object_is_visited() {
        let named = |name| json!({"name": name});
        let mut spec = json!({
            "initContainers": [{"env": [{"valueFrom": {"configMapKeyRef": named("a")}}, {"valueFrom": {"secretKeyRef": named("B")}}]}],
            "containers": [{"envFrom": [{"configMapRef": {"name": "c", "optional": true}}, {"secretRef": named("D")}]}],
            "imagePullSecrets": [named("E"), named("")],
            "volumes": [
                {"configMap": named("f")}, {"secret": {"secretName": "G"}}, {"csi": {"nodePublishSecretRef": named("H")}},
                {"rbd": {"secretRef": named("I")}}, {"projected": {"sources": [{"configMap": named("j")}, {"secret": named("K")}]}},
                {"persistentVolumeClaim": {"claimName": "1"}}, {"name": "v", "ephemeral": {}},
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
