//! A container's probes and hooks.

use std::{collections::BTreeMap, time::Duration};

use farnode_proto::{
    provider::{self as proto, action::Kind},
    time::{ProtoDuration, from_duration},
};
use k8s_openapi::{
    api::core::v1::{Container, HTTPGetAction, LifecycleHandler, Pod, Probe, TCPSocketAction},
    apimachinery::pkg::util::intstr::IntOrString,
};

use super::{
    budget::{InputBudget, OverBudget},
    expansion::expand,
};
use crate::core::spec::grace_period;

pub fn probe(
    pod: &Pod,
    container: &Container,
    probe: &Probe,
    budget: &mut InputBudget,
) -> Result<proto::Probe, OverBudget> {
    let grace = match probe.termination_grace_period_seconds {
        Some(own) => seconds(own),
        None => from_duration(grace_period(pod)),
    };
    Ok(proto::Probe {
        action: Some(proto::Action {
            kind: probe_action(container, probe, budget)?,
        }),
        initial_delay: Some(seconds(probe.initial_delay_seconds.unwrap_or(0))),
        period: Some(seconds(probe.period_seconds.unwrap_or(10))),
        timeout: Some(seconds(probe.timeout_seconds.unwrap_or(1))),
        success_threshold: probe.success_threshold.unwrap_or(1).unsigned_abs(),
        failure_threshold: probe.failure_threshold.unwrap_or(3).unsigned_abs(),
        termination_grace_period: Some(grace),
    })
}

/// `None` for a kind of hook that is newer than our types.
pub fn hook(container: &Container, hook: &LifecycleHandler) -> Option<proto::Action> {
    let kind = if let Some(exec) = &hook.exec {
        let command = exec.command.clone().unwrap_or_default();
        Kind::Exec(proto::ExecAction { command })
    } else if let Some(sleep) = &hook.sleep {
        Kind::Sleep(seconds(sleep.seconds))
    } else if let Some(http) = &hook.http_get {
        http_action(container, http)
    } else {
        tcp_action(container, hook.tcp_socket.as_ref()?)
    };
    Some(proto::Action { kind: Some(kind) })
}

/// `None` for a kind of probe that is newer than our types.
fn probe_action(
    container: &Container,
    probe: &Probe,
    budget: &mut InputBudget,
) -> Result<Option<Kind>, OverBudget> {
    let kind = if let Some(exec) = &probe.exec {
        // A kubelet expands a probe's command too, but only from variables with a literal value.
        let literals = literal_values(container);
        let words = exec.command.iter().flatten();
        let command = words
            .map(|word| expand(word, budget, |name| *literals.get(name)?))
            .collect::<Result<_, _>>()?;
        Kind::Exec(proto::ExecAction { command })
    } else if let Some(grpc) = &probe.grpc {
        Kind::Grpc(proto::GrpcAction {
            port: grpc.port.unsigned_abs(),
            service: grpc.service.clone().unwrap_or_default(),
        })
    } else if let Some(http) = &probe.http_get {
        http_action(container, http)
    } else if let Some(tcp) = &probe.tcp_socket {
        tcp_action(container, tcp)
    } else {
        return Ok(None);
    };
    Ok(Some(kind))
}

/// For each name, the literal value of the last variable of that name, if it has one.
fn literal_values(container: &Container) -> BTreeMap<&str, Option<&String>> {
    let mut literals = BTreeMap::new();
    for variable in container.env.iter().flatten() {
        literals.insert(variable.name.as_str(), variable.value.as_ref());
    }
    literals
}

fn http_action(container: &Container, http: &HTTPGetAction) -> Kind {
    let headers = http.http_headers.iter().flatten();
    Kind::Http(proto::HttpAction {
        host: http.host.clone().unwrap_or_default(),
        port: port_number(container, &http.port),
        path: http.path.clone().unwrap_or_default(),
        https: http.scheme.as_deref() == Some("HTTPS"),
        headers: headers
            .map(|header| format!("{}: {}", header.name, header.value))
            .collect(),
    })
}

fn tcp_action(container: &Container, tcp: &TCPSocketAction) -> Kind {
    Kind::Tcp(proto::TcpAction {
        host: tcp.host.clone().unwrap_or_default(),
        port: port_number(container, &tcp.port),
    })
}

/// Zero for a name that none of the container's ports has.
fn port_number(container: &Container, port: &IntOrString) -> u32 {
    match port {
        IntOrString::Int(number) => number.unsigned_abs(),
        IntOrString::String(name) => {
            let mut ports = container.ports.iter().flatten();
            let named = ports.find(|port| port.name.as_ref() == Some(name));
            named.map_or(0, |port| port.container_port.unsigned_abs())
        }
    }
}

/// A negative count is zero.
fn seconds(count: impl TryInto<u64>) -> ProtoDuration {
    from_duration(Duration::from_secs(count.try_into().unwrap_or_default()))
}
