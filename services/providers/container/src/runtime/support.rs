//! The values that this provider refuses, in fields that the table of fields has it honour.

use farnode_core::text::one_line;
use farnode_pod::{
    fields::{FieldUsage, ShippedProvider},
    manifest::{ContainerSpec, PodSpec, spec_json},
};
use farnode_pod_runner::host_path::{self, ListedPath};
use farnode_proto::provider::Pod;

use super::{
    capabilities,
    host_ports::{self, MAX_HOST_PORTS},
    sysctls,
};
use crate::node::network_settings::NodeAddresses;

/// Fails if the pod has values that cannot be honoured. The error names them all.
pub fn check(pod: &Pod) -> Result<(), String> {
    let spec = PodSpec::of(pod)?;
    let mut refused = refused_of_pod(&spec);
    refused.extend(spec.all_containers().flat_map(refused_capabilities));
    refuse(&refused)
}

/// Fails if the ephemeral container of that name has fields or values that cannot be honoured.
pub fn check_ephemeral(pod: &Pod, name: &str) -> Result<(), String> {
    FieldUsage::of_ephemeral(&spec_json(pod), name).admit_to(ShippedProvider::Container)?;
    let spec = PodSpec::of(pod)?;
    let container = spec.container(name).into_iter();
    refuse(&Vec::from_iter(container.flat_map(refused_capabilities)))
}

fn refuse(refused: &[String]) -> Result<(), String> {
    if refused.is_empty() {
        return Ok(());
    }
    Err(one_line(&format!(
        "the container provider does not support {}",
        refused.join(", ")
    )))
}

fn refused_of_pod(spec: &PodSpec) -> Vec<String> {
    let mut refused = Vec::new();
    for sysctl in &spec.security_context.sysctls {
        if !sysctls::is_safe(&sysctl.name) {
            refused.push(format!("the unsafe sysctl {}", sysctl.name));
        }
    }
    for volume in &spec.volumes {
        if let Some(dir) = &volume.empty_dir
            && !matches!(dir.medium.as_str(), "" | "Memory")
        {
            refused.push(format!(
                "the emptyDir medium {} (volume {})",
                dir.medium, volume.name
            ));
        }
    }
    refused
}

/// Fails if the pod asks for ports or paths of the machine that it may not have.
pub fn admit(pod: &Pod, node: NodeAddresses, host_paths: &[ListedPath]) -> Result<(), String> {
    let spec = &PodSpec::of(pod)?;
    let mut refused = Vec::new();
    if host_ports::of(spec).count() > MAX_HOST_PORTS {
        refused.push(format!("more than {MAX_HOST_PORTS} host ports"));
    }
    refused.extend(host_ports::of(spec).find_map(|port| host_ports::frontends(port, node).err()));
    for volume in &spec.volumes {
        if let Some(own) = &volume.host_path
            && host_path::find(host_paths, &own.path).is_none()
        {
            refused.push(format!(
                "the hostPath {} (volume {}), which its --host-path does not list",
                own.path, volume.name
            ));
        }
    }
    refuse(&refused)
}

fn refused_capabilities(container: &ContainerSpec) -> impl Iterator<Item = String> {
    let added = container.security_context.capabilities.add.iter();
    added
        .filter(|name| !capabilities::can_grant(name))
        .map(|name| format!("the capability {name} (container {})", container.name))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::node::network_settings::NetworkSettings;

    fn check_spec(spec: Value) -> Result<(), String> {
        let pod = Pod {
            manifest_json: json!({"spec": spec}).to_string(),
            ..Default::default()
        };
        FieldUsage::of_pod(&spec).admit_to(ShippedProvider::Container)?;
        check(&pod)?;
        admit(&pod, NetworkSettings::example().node_addresses(), &[])
    }

    #[test]
    fn one_refusal_names_every_value() {
        let security = json!({"capabilities": {"add": ["NET_ADMIN", "SYS_TIME", "TYPO"]}});
        let spec = json!({
            "securityContext": {"sysctls": [{"name": "kernel.panic", "value": "1"}]},
            "initContainers": [{"name": "a", "securityContext": security}],
        });
        assert_eq!(
            check_spec(spec).unwrap_err(),
            "the container provider does not support the unsafe sysctl kernel.panic, \
             the capability SYS_TIME (container a), \
             the capability TYPO (container a)"
        );

        let spec = json!({
            "containers": [{"name": "a", "ports": [{"hostPort": 80, "protocol": "SCTP"}]}],
            "volumes": [{"name": "v", "hostPath": {"path": "/etc"}}],
        });
        assert_eq!(
            check_spec(spec).unwrap_err(),
            "the container provider does not support a hostPort over SCTP, the hostPath /etc \
             (volume v), which its --host-path does not list"
        );
    }

    #[test]
    fn what_hardened_charts_set_is_taken() {
        let security = json!({
            "privileged": false, "seLinuxOptions": {}, "procMount": "Default",
            "seccompProfile": {"type": "RuntimeDefault"},
            "capabilities": {"drop": ["all"], "add": ["cap_net_bind_service"]},
        });
        let spec = json!({
            "securityContext": {"sysctls": [{"name": "net/ipv4/tcp_syncookies", "value": "1"}]},
            "containers": [
                {"name": "a", "securityContext": security, "ports": [{"hostPort": 80}]},
            ],
            "volumes": [{"name": "v", "projected": {"sources": null}}],
        });
        assert_eq!(check_spec(spec), Ok(()));
    }
}
