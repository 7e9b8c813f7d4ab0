//! Writes a test pod as a Kubernetes manifest. A provider may read either the typed fields or the
//! manifest, so both must say the same. Only what the checks use is written, and not what
//! only a provider with CAPABILITY_ENVIRONMENT is asked for.

use farnode_core::non_empty;
use farnode_proto::{
    provider::{Action, Container, EnvVar, Mount, Pod, Probe, RestartPolicy, Volume, action::Kind},
    time::to_duration,
};
use serde_json::{Value, json};

pub fn of_pod(pod: &Pod) -> Value {
    let metadata = json!({
        "uid": pod.uid,
        "namespace": pod.namespace,
        "name": pod.name,
        "labels": pod.labels,
        "annotations": pod.annotations,
    });
    let restart_policy = match pod.restart_policy() {
        RestartPolicy::Never => "Never",
        RestartPolicy::OnFailure => "OnFailure",
        _ => "Always",
    };
    let mut spec = json!({
        "nodeName": pod.node_name,
        "restartPolicy": restart_policy,
        "terminationGracePeriodSeconds": to_duration(pod.termination_grace_period).as_secs(),
        "initContainers": Value::from_iter(pod.init_containers.iter().map(container)),
        "containers": Value::from_iter(pod.containers.iter().map(container)),
        "volumes": Value::from_iter(pod.volumes.iter().map(volume)),
    });
    if !pod.ephemeral_containers.is_empty() {
        spec["ephemeralContainers"] = pod.ephemeral_containers.iter().map(container).collect();
    }
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

fn volume(volume: &Volume) -> Value {
    let source = match volume.r#type.as_str() {
        "configMap" => json!({"name": volume.name}),
        "projected" => json!({"sources": [{"serviceAccountToken": {"path": "file"}}]}),
        _ => json!({}),
    };
    json!({"name": volume.name, &volume.r#type: source})
}

fn container(container: &Container) -> Value {
    let mut fields = json!({
        "name": container.name,
        "image": container.image,
        "command": Value::from_iter(container.command.iter().map(|word| escaped(word))),
        "args": Value::from_iter(container.args.iter().map(|word| escaped(word))),
        "workingDir": container.working_dir,
        "stdin": container.stdin,
        "restartPolicy": container.sidecar.then_some("Always"),
        "env": Value::from_iter(container.env.iter().map(variable)),
        "volumeMounts": Value::from_iter(container.mounts.iter().map(mount)),
        "startupProbe": container.startup_probe.as_ref().and_then(probe),
        "readinessProbe": container.readiness_probe.as_ref().and_then(probe),
        "livenessProbe": container.liveness_probe.as_ref().and_then(probe),
        "lifecycle": lifecycle(container),
        "resources": non_empty(container.requests.clone()).map(|list| json!({"requests": list})),
    });
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    fields
}

fn variable(variable: &EnvVar) -> Value {
    json!({"name": variable.name, "value": escaped(&variable.value)})
}

fn mount(mount: &Mount) -> Value {
    json!({"name": mount.volume, "mountPath": mount.path})
}

fn probe(probe: &Probe) -> Option<Value> {
    Some(json!({
        "exec": exec(&probe.action)?,
        "periodSeconds": to_duration(probe.period).as_secs(),
        "timeoutSeconds": to_duration(probe.timeout).as_secs(),
        "failureThreshold": probe.failure_threshold,
    }))
}

fn lifecycle(container: &Container) -> Option<Value> {
    if container.post_start.is_none() && container.pre_stop.is_none() {
        return None;
    }
    let hook = |action| exec(action).map(|exec| json!({"exec": exec}));
    Some(json!({"postStart": hook(&container.post_start), "preStop": hook(&container.pre_stop)}))
}

fn exec(action: &Option<Action>) -> Option<Value> {
    match action.as_ref()?.kind.as_ref()? {
        Kind::Exec(exec) => Some(json!({"command": exec.command})),
        _ => None,
    }
}

/// Kubernetes expands `$(NAME)` in a manifest, whereas the typed fields are expanded already.
fn escaped(text: &str) -> String {
    text.replace('$', "$$")
}
