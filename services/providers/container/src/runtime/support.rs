//! Which fields of a pod this provider refuses, and which it ignores.

use farnode_core::text::one_line;
use farnode_pod::manifest::{PodSpec, SecurityContext};
use farnode_proto::provider::Pod;

use super::{
    capabilities,
    host_path::{self, ListedPath},
    host_ports::{self, MAX_HOST_PORTS},
    sysctls,
};
use crate::node::network_settings::NodeAddresses;

/// Fails if the pod has fields that cannot be honoured. The error names them all.
pub fn check(pod: &Pod) -> Result<(), String> {
    let mut spec = PodSpec::of(pod)?;
    let mut refused = refused_of_pod(&spec);
    // These lists can be long, and would be copied for each container, whose check ignores them.
    spec.security_context.sysctls.clear();
    spec.security_context.supplemental_groups.clear();
    for container in spec.all_containers() {
        for field in refused_of_security(&spec.security_of(&container.name)) {
            refused.push(format!("{field} (container {})", container.name));
        }
    }
    refuse(&refused)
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
    let mut refused = those_set(&[
        ("hostNetwork", spec.host_network),
        ("hostPID", spec.host_pid),
        ("hostIPC", spec.host_ipc),
        ("hostUsers: false", spec.host_users == Some(false)),
        ("shareProcessNamespace", spec.share_process_namespace),
        ("runtimeClassName", !spec.runtime_class_name.is_empty()),
        ("resourceClaims", !spec.resource_claims.is_empty()),
    ]);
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

fn refused_of_security(security: &SecurityContext) -> Vec<String> {
    let has_local_seccomp = security
        .seccomp_profile
        .as_ref()
        .is_some_and(|profile| profile.r#type == "Localhost");
    let has_app_armor = security
        .app_armor_profile
        .as_ref()
        .is_some_and(|profile| !profile.is_unconfined());
    let has_se_linux = security
        .se_linux_options
        .as_ref()
        .is_some_and(|options| !options.is_empty());
    let mut refused = those_set(&[
        ("privileged", security.privileged),
        ("procMount Unmasked", security.proc_mount == "Unmasked"),
        ("seccompProfile Localhost", has_local_seccomp),
        ("appArmorProfile", has_app_armor),
        ("seLinuxOptions", has_se_linux),
    ]);
    let unavailable = security
        .capabilities
        .add
        .iter()
        .filter(|name| !capabilities::can_grant(name));
    refused.extend(unavailable.map(|name| format!("the capability {name}")));
    refused
}

/// The limits and settings that the pod runs without. They are not refused, since it works without
/// them. `offered` are the node's extended resources.
pub fn ignored(pod: &Pod, spec: &PodSpec, offered: &[String]) -> Vec<String> {
    let mut ignored = those_set(&[("pod-level resources", !spec.resources.is_empty())]);
    for container in pod.all_containers() {
        for resource in container.limits.keys() {
            if resource != "memory" && !offered.contains(resource) {
                ignored.push(format!("limits.{resource} (container {})", container.name));
            }
        }
    }
    for container in spec.all_containers() {
        let mut modes = container
            .volume_mounts
            .iter()
            .map(|mount| &*mount.mount_propagation);
        if modes.any(|mode| !matches!(mode, "" | "None")) {
            ignored.push(format!("mountPropagation (container {})", container.name));
        }
    }
    ignored
}

/// The names of the fields that are set.
fn those_set(fields: &[(&str, bool)]) -> Vec<String> {
    fields
        .iter()
        .filter(|(_, is_set)| *is_set)
        .map(|(name, _)| (*name).to_owned())
        .collect()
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
        check(&pod)?;
        admit(&pod, NetworkSettings::example().node_addresses(), &[])
    }

    #[test]
    fn one_refusal_names_every_field() {
        let security =
            json!({"privileged": true, "capabilities": {"add": ["NET_ADMIN", "SYS_TIME", "TYPO"]}});
        let spec = json!({
            "hostPID": true,
            "securityContext": {"sysctls": [{"name": "kernel.panic", "value": "1"}]},
            "initContainers": [{"name": "a", "securityContext": security}],
        });
        assert_eq!(
            check_spec(spec).unwrap_err(),
            "the container provider does not support hostPID, the unsafe sysctl kernel.panic, \
             privileged (container a), the capability SYS_TIME (container a), \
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
