//! The test pods. Each says the same in its typed fields and in its manifest, since a provider may read either.

use std::time::Duration;

use farnode_proto::{
    provider::{
        self as proto, Action, ApplyPodRequest, Capability, Container, Pod, RestartPolicy,
        Revision, action::Kind,
    },
    time::{from_duration, to_duration},
};
use serde_json::{Value, json};

use crate::probe::Probe;

pub const MAIN: &str = "main";

/// The end of a script that should run until it is stopped. It ends by itself if the run is killed.
pub const WAIT: &str = "for i in $(seq 3000); do sleep 0.2; done";

pub fn new_uid() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    [
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..],
    ]
    .join("-")
}

pub fn describe(pod: &Pod) -> String {
    let command = pod
        .containers
        .first()
        .map(|main| main.command.join(" "))
        .unwrap_or_default();
    format!(
        "uid={:?} name={:?} {} command={command:?}",
        pod.uid,
        pod.name,
        pod.restart_policy().as_str_name()
    )
}

impl Probe {
    /// A run-once pod with a new UID.
    pub fn pod_of(&self, command: &[String]) -> Pod {
        let (uid, args) = (new_uid(), &self.target.args.pods);
        let name = format!("{}-{}", self.name, &uid[..5]);
        Pod {
            namespace: args.namespace.clone(),
            node_name: self.target.node.clone(),
            containers: vec![self.container(MAIN, command)],
            restart_policy: RestartPolicy::Never.into(),
            termination_grace_period: Some(from_duration(Duration::from_secs(2))),
            pod_ip_placeholder: format!("<ip-of-{uid}>"),
            pod_ips_placeholder: format!("<ips-of-{uid}>"),
            hostname: name.clone(),
            name,
            uid,
            ..Default::default()
        }
    }

    pub fn container(&self, name: &str, command: &[String]) -> Container {
        let image = self.target.args.pods.image.clone();
        Container {
            name: name.to_owned(),
            image,
            command: command.to_vec(),
            ..Default::default()
        }
    }

    /// One that runs until it is stopped.
    pub fn pod(&self) -> Pod {
        self.pod_of(&self.target.args.pods.run_command.0)
    }

    pub fn succeeding(&self) -> Pod {
        self.pod_of(&self.target.args.pods.succeed_command.0)
    }

    pub fn failing(&self) -> Pod {
        self.pod_of(&self.target.args.pods.fail_command.0)
    }

    pub fn shell(&self, script: &str) -> Vec<String> {
        self.target
            .args
            .pods
            .shell
            .0
            .iter()
            .cloned()
            .chain([script.to_owned()])
            .collect()
    }

    pub fn script(&self, script: &str) -> Pod {
        self.pod_of(&self.shell(script))
    }

    pub fn action(&self, script: &str) -> Option<Action> {
        Some(Action {
            kind: Some(Kind::Exec(proto::ExecAction {
                command: self.shell(script),
            })),
        })
    }

    pub fn request(&self, pod: &Pod, number: u64) -> ApplyPodRequest {
        let mut pod = Pod {
            manifest_json: manifest(pod).to_string(),
            ..pod.clone()
        };
        if !self.can(Capability::Environment) {
            pod.containers
                .iter_mut()
                .for_each(|container| container.env.clear());
        }
        let revision = Revision {
            number,
            digest: format!("digest-{number}"),
            ..Default::default()
        };
        ApplyPodRequest {
            pod: Some(pod),
            revision: Some(revision),
            fencing_token: 0,
        }
    }
}

pub fn with_policy(pod: Pod, policy: RestartPolicy) -> Pod {
    Pod {
        restart_policy: policy.into(),
        ..pod
    }
}

fn manifest(pod: &Pod) -> Value {
    let policy = match pod.restart_policy() {
        RestartPolicy::Never => "Never",
        RestartPolicy::OnFailure => "OnFailure",
        _ => "Always",
    };
    let volume = |volume: &proto::Volume| {
        let source = match volume.r#type.as_str() {
            "configMap" => json!({"name": volume.name}),
            "projected" => json!({"sources": [{"serviceAccountToken": {"path": "file"}}]}),
            _ => json!({}),
        };
        json!({"name": volume.name, &volume.r#type: source})
    };
    let Pod {
        uid,
        namespace,
        name,
        labels,
        annotations,
        ..
    } = pod;
    let metadata = json!({"uid": uid, "namespace": namespace, "name": name, "labels": labels, "annotations": annotations});
    let spec = json!({
        "nodeName": pod.node_name,
        "restartPolicy": policy,
        "terminationGracePeriodSeconds": to_duration(pod.termination_grace_period).as_secs(),
        "initContainers": Value::from_iter(pod.init_containers.iter().map(container)),
        "containers": Value::from_iter(pod.containers.iter().map(container)),
        "volumes": Value::from_iter(pod.volumes.iter().map(volume)),
    });
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

/// A manifest's text is expanded once more than the typed fields are.
fn escaped(text: &str) -> String {
    text.replace('$', "$$")
}

fn container(container: &Container) -> Value {
    let action = |action: &Option<Action>| match action.as_ref()?.kind.as_ref()? {
        Kind::Exec(exec) => Some(json!({"exec": {"command": exec.command}})),
        _ => None,
    };
    let probe = |probe: &Option<proto::Probe>| {
        let probe = probe.as_ref()?;
        Some(json!({
            "exec": action(&probe.action)?["exec"],
            "periodSeconds": to_duration(probe.period).as_secs(),
            "timeoutSeconds": to_duration(probe.timeout).as_secs(),
            "failureThreshold": probe.failure_threshold,
        }))
    };
    let (env, mounts) = (container.env.iter(), container.mounts.iter());
    let hooks = container.post_start.is_some() || container.pre_stop.is_some();
    let mut fields = json!({
        "name": container.name,
        "image": container.image,
        "command": Value::from_iter(container.command.iter().map(|word| escaped(word))),
    "args": Value::from_iter(container.args.iter().map(|word| escaped(word))),
        "workingDir": container.working_dir,
        "stdin": container.stdin,
        "restartPolicy": container.sidecar.then_some("Always"),
        "env": Value::from_iter(env.map(|variable| json!({"name": variable.name, "value": escaped(&variable.value)}))),
        "volumeMounts": Value::from_iter(mounts.map(|mount| json!({"name": mount.volume, "mountPath": mount.path}))),
        "startupProbe": probe(&container.startup_probe),
        "readinessProbe": probe(&container.readiness_probe),
        "livenessProbe": probe(&container.liveness_probe),
        "lifecycle": hooks.then(|| json!({"postStart": action(&container.post_start), "preStop": action(&container.pre_stop)})),
    });
    fields
        .as_object_mut()
        .into_iter()
        .for_each(|fields| fields.retain(|_, value| !value.is_null()));
    fields
}
