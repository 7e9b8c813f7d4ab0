//! Finds the ports that a pod means to serve, and on which something else already listens.
//!
//! Pods share the machine's network, so that other server would answer the pod's probes.

use std::{collections::BTreeSet, fs};

use farnode_pod::manifest::PodSpec;
use farnode_proto::provider::{Pod, Probe, action::Kind};

/// The state of a listening socket, in /proc/net/tcp.
const LISTEN: &str = "0A";

/// The TCP ports that the pod declares or probes, and that are in use. No server is contacted.
pub fn taken(pod: &Pod, manifest: &PodSpec) -> Vec<u32> {
    let declared = manifest
        .all_containers()
        .flat_map(|container| &container.ports)
        .filter(|port| matches!(port.protocol.as_str(), "" | "TCP"))
        .map(|port| u32::from(port.container_port));
    let probed = pod
        .all_containers()
        .flat_map(|spec| {
            [
                &spec.startup_probe,
                &spec.readiness_probe,
                &spec.liveness_probe,
            ]
        })
        .filter_map(|probe| probed_port(probe.as_ref()?));
    let wanted: BTreeSet<u32> = declared.chain(probed).collect();
    if wanted.is_empty() {
        return Vec::new();
    }

    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let lines = tables.iter().flatten().flat_map(|table| table.lines());
    let listening: BTreeSet<u32> = lines.filter_map(listening_port).collect();
    wanted.intersection(&listening).copied().collect()
}

/// `None` unless the probe dials the pod itself.
fn probed_port(probe: &Probe) -> Option<u32> {
    match probe.action.as_ref()?.kind.as_ref()? {
        Kind::Http(http) if http.host.is_empty() => Some(http.port),
        Kind::Tcp(tcp) if tcp.host.is_empty() => Some(tcp.port),
        Kind::Grpc(grpc) => Some(grpc.port),
        _ => None,
    }
}

/// A line is `NUMBER: LOCAL:PORT REMOTE:PORT STATE ...`, in hexadecimal.
fn listening_port(line: &str) -> Option<u32> {
    let columns: Vec<&str> = line.split_whitespace().take(4).collect();
    let [_, local, _, LISTEN] = columns[..] else {
        return None;
    };
    u32::from_str_radix(local.rsplit_once(':')?.1, 16).ok()
}
