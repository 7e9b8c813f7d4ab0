//! A container, with its mounts, probes and hooks.

use std::{collections::BTreeMap, time::Duration};

use farnode_kube::pods::is_sidecar;
use farnode_proto::{
    provider::{self as proto, Capability, action::Kind},
    time::{ProtoDuration, from_duration},
};
use k8s_openapi::{
    api::core::v1::{
        Container, HTTPGetAction, LifecycleHandler, Probe, TCPSocketAction, VolumeMount,
    },
    apimachinery::pkg::{api::resource::Quantity, util::intstr::IntOrString},
};

use super::{
    Findings, Gap, Resolver,
    env::{Environment, expand},
    grace_period,
};
use crate::status::Notice;

fn seconds(count: impl TryInto<u64>) -> Option<ProtoDuration> {
    Some(from_duration(Duration::from_secs(
        count.try_into().unwrap_or_default(),
    )))
}

impl Resolver<'_> {
    pub(super) fn container(
        &self,
        spec: &Container,
        volumes: &[proto::Volume],
        found: &mut Findings,
    ) -> proto::Container {
        let resolves = self.info.can(Capability::Environment);
        let resolved = if resolves {
            self.environment(spec, found)
        } else {
            Ok(Environment::new())
        }
        .and_then(|env| {
            let mounts = spec
                .volume_mounts
                .iter()
                .flatten()
                .filter(|mount| volumes.iter().any(|volume| volume.name == mount.name));
            Ok((
                mounts
                    .map(|given| mount(given, resolves.then_some(&env)))
                    .collect::<Result<_, _>>()?,
                env,
            ))
        });
        let resolved = found.take(resolved, |why| {
            Notice::new("CreateContainerConfigError", why)
        });
        let (unresolved, (mounts, env)) = (resolved.is_none(), resolved.unwrap_or_default());
        let words = |words: &Option<Vec<String>>| {
            let word = |word: &String| {
                if resolves {
                    expand(word, |name| env.get(name))
                } else {
                    word.clone()
                }
            };
            words
                .iter()
                .flatten()
                .filter(|_| !unresolved)
                .map(word)
                .collect()
        };
        let quantities = |list: Option<&BTreeMap<String, Quantity>>| {
            list.into_iter()
                .flatten()
                .map(|(name, amount)| (name.clone(), amount.0.clone()))
                .collect()
        };
        let (resources, hooks) = (spec.resources.as_ref(), spec.lifecycle.as_ref());
        let probe = |probe: &Option<Probe>| probe.as_ref().map(|probe| self.probe(probe, spec));
        proto::Container {
            name: spec.name.clone(),
            image: spec.image.clone().unwrap_or_default(),
            command: words(&spec.command),
            args: words(&spec.args),
            working_dir: spec.working_dir.clone().unwrap_or_default(),
            requests: quantities(resources.and_then(|resources| resources.requests.as_ref())),
            limits: quantities(resources.and_then(|resources| resources.limits.as_ref())),
            unresolved,
            sidecar: is_sidecar(spec),
            mounts,
            startup_probe: probe(&spec.startup_probe),
            readiness_probe: probe(&spec.readiness_probe),
            liveness_probe: probe(&spec.liveness_probe),
            post_start: hooks.and_then(|hooks| hook(hooks.post_start.as_ref()?, spec)),
            pre_stop: hooks.and_then(|hooks| hook(hooks.pre_stop.as_ref()?, spec)),
            termination_message_path: spec.termination_message_path.clone().unwrap_or_default(),
            termination_message_from_logs: spec.termination_message_policy.as_deref()
                == Some("FallbackToLogsOnError"),
            stdin: spec.stdin == Some(true),
            stdin_once: spec.stdin_once == Some(true),
            tty: spec.tty == Some(true),
            env: env
                .into_iter()
                .map(|(name, value)| proto::EnvVar { name, value })
                .collect(),
        }
    }

    fn probe(&self, probe: &Probe, container: &Container) -> proto::Probe {
        // A kubelet expands a probe's command too, but only from variables that have a literal value.
        let literal = |name: &str| {
            container
                .env
                .iter()
                .flatten()
                .rfind(|variable| variable.name == name)?
                .value
                .as_ref()
        };
        let exec = probe.exec.as_ref().map(|exec| {
            exec.command
                .iter()
                .flatten()
                .map(|word| expand(word, literal))
                .collect()
        });
        let grpc = probe.grpc.as_ref().map(|grpc| proto::GrpcAction {
            port: grpc.port.unsigned_abs(),
            service: grpc.service.clone().unwrap_or_default(),
        });
        let kind = (exec
            .map(|command| Kind::Exec(proto::ExecAction { command }))
            .or(grpc.map(Kind::Grpc)))
        .or(network(
            probe.http_get.as_ref(),
            probe.tcp_socket.as_ref(),
            container,
        ));
        let threshold = |given: Option<i32>, default| given.unwrap_or(default).unsigned_abs();
        proto::Probe {
            action: Some(proto::Action { kind }),
            initial_delay: seconds(probe.initial_delay_seconds.unwrap_or(0)),
            period: seconds(probe.period_seconds.unwrap_or(10)),
            timeout: seconds(probe.timeout_seconds.unwrap_or(1)),
            success_threshold: threshold(probe.success_threshold, 1),
            failure_threshold: threshold(probe.failure_threshold, 3),
            termination_grace_period: probe
                .termination_grace_period_seconds
                .map_or(Some(from_duration(grace_period(self.pod))), seconds),
        }
    }
}

fn mount(given: &VolumeMount, env: Option<&Environment>) -> Result<proto::Mount, Gap> {
    let mut sub_path = given
        .sub_path
        .clone()
        .or(given.sub_path_expr.clone())
        .unwrap_or_default();
    if let Some(env) = env.filter(|_| given.sub_path_expr.is_some()) {
        let unset = std::cell::RefCell::new(None);
        sub_path = expand(&sub_path, |name| {
            env.get(name)
                .filter(|value| !value.is_empty())
                .or_else(|| unset.replace(Some(name.to_owned())).and(None))
        });
        if let Some(name) = unset.take() {
            return Err(Gap::Missing(format!(
                "missing value for {name} in the subPathExpr of the mount {}",
                given.name
            )));
        }
    }
    // Not quoted, as it may come from a Secret.
    if sub_path.starts_with('/') || sub_path.split('/').any(|part| part == "..") {
        return Err(Gap::Missing(format!(
            "the subPath of the mount {} must be relative, with no '..' in it",
            given.name
        )));
    }
    Ok(proto::Mount {
        volume: given.name.clone(),
        path: given.mount_path.clone(),
        sub_path,
        read_only: given.read_only == Some(true),
    })
}

fn hook(hook: &LifecycleHandler, container: &Container) -> Option<proto::Action> {
    let exec = hook.exec.as_ref().map(|exec| {
        Kind::Exec(proto::ExecAction {
            command: exec.command.clone().unwrap_or_default(),
        })
    });
    let sleep = hook
        .sleep
        .as_ref()
        .and_then(|sleep| seconds(sleep.seconds))
        .map(Kind::Sleep);
    Some(proto::Action {
        kind: Some(exec.or(sleep).or(network(
            hook.http_get.as_ref(),
            hook.tcp_socket.as_ref(),
            container,
        ))?),
    })
}

fn network(
    http: Option<&HTTPGetAction>,
    tcp: Option<&TCPSocketAction>,
    container: &Container,
) -> Option<Kind> {
    let port = |port: &IntOrString| match port {
        IntOrString::Int(number) => number.unsigned_abs(),
        IntOrString::String(name) => {
            let named = container
                .ports
                .iter()
                .flatten()
                .find(|port| port.name.as_ref() == Some(name));
            named.map_or(0, |port| port.container_port.unsigned_abs())
        }
    };
    let http = http.map(|http| proto::HttpAction {
        host: http.host.clone().unwrap_or_default(),
        port: port(&http.port),
        path: http.path.clone().unwrap_or_default(),
        https: http.scheme.as_deref() == Some("HTTPS"),
        headers: http
            .http_headers
            .iter()
            .flatten()
            .map(|header| format!("{}: {}", header.name, header.value))
            .collect(),
    });
    http.map(Kind::Http).or(tcp.map(|tcp| {
        Kind::Tcp(proto::TcpAction {
            host: tcp.host.clone().unwrap_or_default(),
            port: port(&tcp.port),
        })
    }))
}
