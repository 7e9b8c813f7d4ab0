//! Finds which fields a pod sets.

use serde_json::Value;

use super::table::{FieldDecision, ShippedProvider, paths_with, row_of};

/// How Kubernetes names the volume of API credentials that it adds to every pod, and its mounts.
const INJECTED_VOLUME: &str = "kube-api-access-";

/// A pod's spec as JSON, or a part of it.
pub struct FieldUsage<'a> {
    spec: &'a Value,
    containers: Vec<&'a Value>,
}

impl<'a> FieldUsage<'a> {
    /// The pod as it was created, which is without ephemeral containers.
    pub fn of_pod(spec: &'a Value) -> Self {
        let containers = items(&spec["initContainers"]).chain(items(&spec["containers"]));
        Self {
            spec,
            containers: containers.collect(),
        }
    }

    /// The pod with its ephemeral containers.
    pub fn with_ephemeral(mut self) -> Self {
        let ephemeral = items(&self.spec["ephemeralContainers"]);
        self.containers.extend(ephemeral);
        self
    }

    /// The ephemeral container of that name, and nothing else of the pod.
    pub fn of_ephemeral(spec: &'a Value, name: &str) -> Self {
        let all = items(&spec["ephemeralContainers"]);
        Self {
            spec: &Value::Null,
            containers: all.filter(|container| container["name"] == name).collect(),
        }
    }

    /// Whether the field has a value that asks for something. Those that do not are the empty ones,
    /// and the neutral values of the field's row. Where a row has none, `false` is neutral.
    pub fn sets(&self, path: &str) -> bool {
        match path.strip_prefix("containers.") {
            Some(rest) => {
                let mut containers = self.containers.iter();
                containers.any(|container| is_set(container, rest, path))
            }
            None => is_set(self.spec, path, path),
        }
    }

    /// The fields that it sets, and that the provider refuses.
    pub fn refused_by(&self, provider: ShippedProvider) -> Vec<String> {
        let mut refused = paths_with(provider, FieldDecision::Refused);
        refused.retain(|path| self.sets(path));
        refused
    }

    /// Fails if it sets any field that the provider refuses. The error names them all.
    pub fn admit_to(&self, provider: ShippedProvider) -> Result<(), String> {
        let refused = self.refused_by(provider);
        if refused.is_empty() {
            return Ok(());
        }
        let name = provider.name();
        Err(format!(
            "the {name} provider does not support {}",
            refused.join(", ")
        ))
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// `rest` is the part of `path` that leads on from `value`.
fn is_set(value: &Value, rest: &str, path: &str) -> bool {
    match value {
        Value::Null => false,
        Value::Array(list) => list
            .iter()
            .any(|item| !is_injected(item) && is_set(item, rest, path)),
        Value::Object(fields) if rest.is_empty() => !fields.is_empty(),
        Value::Object(fields) => {
            let (name, rest) = rest.split_once('.').unwrap_or((rest, ""));
            let field = fields.get(name);
            field.is_some_and(|field| is_set(field, rest, path))
        }
        _ if !rest.is_empty() => false,
        Value::String(text) => !text.is_empty() && !is_neutral(text, path),
        Value::Bool(_) | Value::Number(_) => !is_neutral(&value.to_string(), path),
    }
}

/// The pod's author has not asked for this volume or mount.
fn is_injected(item: &Value) -> bool {
    let name = item["name"].as_str();
    name.is_some_and(|name| name.starts_with(INJECTED_VOLUME))
}

fn is_neutral(value: &str, path: &str) -> bool {
    match row_of(path).map(|row| row.neutral_values) {
        None | Some("") => value == "false",
        Some(listed) => listed.split(' ').any(|neutral| neutral == value),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// What the API server makes of `kubectl run a --image=none`.
    fn plain_spec() -> Value {
        json!({
            "containers": [{
                "name": "a", "image": "none", "imagePullPolicy": "Always", "resources": {},
                "terminationMessagePath": "/dev/termination-log",
                "terminationMessagePolicy": "File",
                "volumeMounts": [{"name": "kube-api-access-x", "mountPath": "/a", "readOnly": true}],
            }],
            "dnsPolicy": "ClusterFirst", "enableServiceLinks": true, "priority": 0,
            "restartPolicy": "Always", "securityContext": {}, "serviceAccountName": "default",
            "terminationGracePeriodSeconds": 30,
            "volumes": [{"name": "kube-api-access-x", "projected": {"defaultMode": 420}}],
        })
    }

    fn ignored(spec: &Value, provider: ShippedProvider) -> Vec<String> {
        let usage = FieldUsage::of_pod(spec);
        let mut paths = paths_with(provider, FieldDecision::Ignored);
        paths.retain(|path| usage.sets(path));
        paths
    }

    #[test]
    fn no_provider_has_anything_to_say_of_kubernetes_defaults() {
        use ShippedProvider::*;
        for provider in [
            Container,
            Process,
            BareProcess,
            Slurm,
            BareSlurm,
            Cluster,
            Sim,
        ] {
            assert_eq!(ignored(&plain_spec(), provider), [""; 0], "{provider:?}");
            let refused = FieldUsage::of_pod(&plain_spec()).refused_by(provider);
            assert_eq!(refused, [""; 0], "{provider:?}");
        }
    }

    #[test]
    fn a_value_counts_if_it_asks_for_something() {
        let mut spec = plain_spec();
        spec["securityContext"] = json!({"runAsUser": 0, "runAsNonRoot": false});
        spec["initContainers"] = json!([{
            "image": "corp/db-tool",
            "resources": {"limits": {"memory": "1Gi"}},
            "securityContext": {"privileged": false, "allowPrivilegeEscalation": false},
        }]);
        assert_eq!(
            ignored(&spec, ShippedProvider::Process),
            [
                "containers.image",
                "containers.resources.limits.memory",
                "containers.securityContext.allowPrivilegeEscalation",
                "securityContext.runAsUser",
            ]
        );
    }

    #[test]
    fn an_ephemeral_container_is_judged_by_itself() {
        let mut spec = plain_spec();
        spec["hostUsers"] = json!(false);
        spec["ephemeralContainers"] =
            json!([{"name": "a"}, {"name": "b", "securityContext": {"privileged": true}}]);
        let refused = |usage: FieldUsage| usage.refused_by(ShippedProvider::Container);
        assert_eq!(refused(FieldUsage::of_pod(&spec)), ["hostUsers"]);
        assert_eq!(refused(FieldUsage::of_ephemeral(&spec, "a")), [""; 0]);
        assert_eq!(
            refused(FieldUsage::of_ephemeral(&spec, "b")),
            ["containers.securityContext.privileged"]
        );
    }
}
