//! The address and names of a pod that shares this machine's network.

use std::{fs, net::IpAddr};

use farnode_core::text::one_line;
use farnode_pod::{manifest::PodSpec, resolver};
use farnode_proto::provider::Pod;

/// The machine's address. Never loopback, which would spoil a Service's endpoints.
pub fn own_ip() -> Option<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let usable = interfaces.filter(|own| !own.is_loopback() && !own.is_link_local());
    // An interface that is up is preferred, then IPv4, then the lowest index.
    let best = usable.min_by_key(|own| (!own.is_oper_up(), own.ip().is_ipv6(), own.index))?;
    Some(best.ip())
}

/// The machine's hosts file, with the pod's own name and aliases.
pub fn hosts_file(pod: &Pod, ips: &[String]) -> String {
    let ip = ips.first().map_or("127.0.0.1", String::as_str);
    let machines = fs::read_to_string("/etc/hosts").unwrap_or_default();
    let names = match &pod.host_names {
        Some(names) => names.hosts_file.join(" "),
        None => pod.hostname.clone(),
    };
    let mut lines = vec![
        machines.trim_end().to_owned(),
        one_line(&format!("{ip} {names}")),
    ];
    lines.extend(pod.host_aliases.iter().map(|alias| one_line(alias)));
    lines.join("\n") + "\n"
}

/// What `hostname` prints in the pod.
pub fn hostname(pod: &Pod, manifest: &PodSpec) -> String {
    if manifest.host_network {
        return rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
    }
    match &pod.host_names {
        Some(names) if resolver::check_length(names).is_ok() => names.kernel.clone(),
        _ if pod.hostname.is_empty() => pod.uid.clone(),
        _ => pod.hostname.clone(),
    }
}
