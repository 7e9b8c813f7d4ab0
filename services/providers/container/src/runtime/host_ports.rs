//! A pod's host ports. Its supervisor serves them, so they last exactly as long as the pod.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use farnode_pod::manifest::{PodSpec, Port};
use farnode_pod_runner::runtime::Events;
use tokio::task::JoinSet;

use super::context::RuncPodContext;
use crate::{
    node::network_settings::NodeAddresses,
    relay::{Balancer, Frontend, IpProtocol, Networks, Place, PortListener},
};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Each takes descriptors, and Kubernetes has no limit.
pub const MAX_HOST_PORTS: usize = 1000;

pub fn of(spec: &PodSpec) -> impl Iterator<Item = &Port> {
    let ports = spec.all_containers().flat_map(|container| &container.ports);
    ports.filter(|port| port.host_port != 0)
}

/// Where a host port listens. The error names what cannot be had.
pub fn frontends(port: &Port, node: NodeAddresses) -> Result<Vec<Frontend>, String> {
    let protocol = IpProtocol::of(&port.protocol)
        .ok_or_else(|| format!("a hostPort over {}", port.protocol))?;
    let is_published = |ip: IpAddr| {
        let covers = |own: &IpAddr| *own == ip || own.is_unspecified();
        ip.is_loopback() || node.published.iter().any(covers)
    };
    let places = match port.host_ip.parse::<IpAddr>() {
        _ if port.host_ip.is_empty() => node.places(port.host_port),
        Ok(ip) if ip.is_unspecified() => node.places(port.host_port),
        Ok(ip) if ip == node.gateway => vec![Place::in_node((ip, port.host_port))],
        Ok(ip) if is_published(ip) => vec![Place::on_machine((ip, port.host_port))],
        _ => {
            return Err(format!(
                "the hostIP {}, which is not a --publish-address",
                port.host_ip
            ));
        }
    };
    Ok(places
        .into_iter()
        .map(|place| Frontend { place, protocol })
        .collect())
}

/// Serves the ports until the result is dropped. As under a kubelet, one that cannot be had does
/// not keep the pod from starting: it gets an Event, and is opened once it is free.
pub async fn serve(
    context: &RuncPodContext,
    pod_ip: Ipv4Addr,
    events: &dyn Events,
) -> std::io::Result<JoinSet<()>> {
    let mut tasks = JoinSet::new();
    if of(&context.spec).next().is_none() {
        return Ok(tasks);
    }
    let networks = Networks::start(&context.node.network).await?;
    for port in of(&context.spec) {
        let balancer = Arc::new(Balancer::default());
        balancer.set(vec![Place::in_node((pod_ip, port.container_port))], None);
        let frontends = frontends(port, context.settings.node_addresses());
        for frontend in frontends.map_err(std::io::Error::other)? {
            let opened = PortListener::open(&networks, frontend, balancer.clone()).await;
            if let Err(error) = &opened {
                events.record(true, "HostPortUnavailable", &error.to_string());
            }
            tasks.spawn(keep_open(
                opened.ok(),
                networks.clone(),
                frontend,
                balancer.clone(),
            ));
        }
    }
    Ok(tasks)
}

async fn keep_open(
    mut listener: Option<PortListener>,
    networks: Networks,
    frontend: Frontend,
    balancer: Arc<Balancer>,
) {
    while listener.is_none() {
        tokio::time::sleep(RETRY_INTERVAL).await;
        listener = PortListener::open(&networks, frontend, balancer.clone())
            .await
            .ok();
    }
    std::future::pending().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_cannot_open_an_address_that_the_operator_has_not_published() {
        for (published, host_ip, expected) in [
            ("127.0.0.1", "", "127.0.0.1:80/TCP 10.1.0.1:80/TCP"),
            ("127.0.0.1", "0.0.0.0", "127.0.0.1:80/TCP 10.1.0.1:80/TCP"),
            ("127.0.0.1", "127.0.0.9", "127.0.0.9:80/TCP"),
            ("127.0.0.1", "10.1.0.1", "10.1.0.1:80/TCP"),
            (
                "127.0.0.1",
                "192.0.2.1",
                "the hostIP 192.0.2.1, which is not a --publish-address",
            ),
            ("0.0.0.0", "192.0.2.1", "192.0.2.1:80/TCP"),
        ] {
            let node = NodeAddresses {
                gateway: [10, 1, 0, 1].into(),
                published: &[published.parse().unwrap()],
            };
            let port = Port {
                host_port: 80,
                host_ip: host_ip.into(),
                ..Default::default()
            };
            let found = frontends(&port, node)
                .map(|all| Vec::from_iter(all.iter().map(Frontend::to_string)).join(" "));
            assert_eq!(found.unwrap_or_else(|why| why), expected);
        }
    }
}
