//! A pod's kernel parameters. Only those that a kubelet takes as safe can be set.

use std::{fs, io};

use farnode_pod::manifest::Sysctl;

use crate::error::ActionContext;

const PING_GROUPS: &str = "net.ipv4.ping_group_range";

const SAFE: &[&str] = &[
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    PING_GROUPS,
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];

/// As under containerd, any user may listen on any port, and ping.
const DEFAULTS: [(&str, &str); 2] = [
    ("net.ipv4.ip_unprivileged_port_start", "0"),
    (PING_GROUPS, "0 2147483647"),
];

/// Whether a pod may set this parameter. A name may have slashes in place of its dots.
pub fn is_safe(name: &str) -> bool {
    SAFE.contains(&name.replace('/', ".").as_str())
}

/// Sets the defaults and then the pod's own, in the calling thread's namespaces.
pub fn apply(sysctls: &[Sysctl], highest_id: u32) -> io::Result<()> {
    let own = sysctls
        .iter()
        .map(|sysctl| (sysctl.name.as_str(), sysctl.value.as_str()));
    for (name, value) in DEFAULTS.into_iter().chain(own) {
        let name = name.replace('/', ".");
        let value = if name == PING_GROUPS {
            within_node(value, highest_id)
        } else {
            value.to_owned()
        };
        let file = format!("/proc/sys/{}", name.replace('.', "/"));
        fs::write(file, &value).cannot(format_args!("set the sysctl {name} to {value:?}"))?;
    }
    Ok(())
}

/// A range of groups that ends no higher than the node's ids, since the kernel refuses any other.
fn within_node(range: &str, highest_id: u32) -> String {
    let ids: Vec<_> = range.split_whitespace().map(str::parse::<u32>).collect();
    match ids[..] {
        [Ok(low), Ok(high)] => format!("{low} {}", high.min(highest_id)),
        _ => range.to_owned(),
    }
}
