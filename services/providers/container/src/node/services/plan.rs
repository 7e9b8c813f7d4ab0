//! Works out where one Service listens, and where each of its ports leads.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr, SocketAddrV4},
};

use farnode_proto::provider::{ClusterService, ClusterServiceEndpoint, ClusterServicePort};

use super::table::cluster_ips;
use crate::{
    node::{links::is_routable, network_settings::NetworkSettings},
    relay::{Frontend, IpProtocol, Place, Side},
};

/// Kubernetes limits neither of these, and each takes descriptors or memory that all Services share.
const MAX_PORTS: usize = 1000;
const MAX_TARGETS: usize = 100_000;

#[derive(Debug, Default)]
pub struct ServicePlan {
    /// The address that the node has to take for it.
    pub cluster_ip: Option<Ipv4Addr>,
    /// A port that leads nowhere is left out, so that it refuses connections. Scripts that wait for
    /// a server depend on that.
    pub frontends: BTreeMap<Frontend, Vec<Place>>,
    /// What cannot be served, for the Service's owner.
    pub problems: BTreeSet<String>,
}

/// An endpoint that can be dialled, at one port.
struct EndpointTarget {
    place: Place,
    is_ready: bool,
}

/// By the name and the protocol of their port.
type TargetsByPort<'a> = HashMap<(&'a str, &'a str), Vec<EndpointTarget>>;

impl ServicePlan {
    pub fn of(service: &ClusterService, settings: &NetworkSettings) -> Self {
        let mut plan = Self::default();
        // A headless or ExternalName Service is only a matter of DNS.
        if service.cluster_ips.is_empty() {
            return plan;
        }
        plan.cluster_ip = plan.usable_cluster_ip(service, settings);
        if service.ports.len() > MAX_PORTS {
            plan.note(format!("only its first {MAX_PORTS} ports are served"));
        }

        let targets = plan.targets(service, settings);
        for port in service.ports.iter().take(MAX_PORTS) {
            let Some(protocol) = IpProtocol::of(&port.protocol) else {
                plan.note("only TCP and UDP are served");
                continue;
            };
            let Some(targets) = targets.get(&port_key(port)) else {
                continue;
            };
            let internal = choose(targets, service.internal_traffic_local);
            let external = choose(targets, service.external_traffic_local);
            let frontends = &mut plan.frontends;
            let mut add = |place: Place, targets: &[Place]| {
                let frontend = Frontend { place, protocol };
                if !targets.is_empty() && !settings.is_forwarded(frontend) {
                    frontends.insert(frontend, targets.to_vec());
                }
            };
            if let Some(ip) = plan.cluster_ip
                && let Some(number) = port_number(port.port)
            {
                add(Place::in_node((ip, number)), &internal);
            }
            if let Some(number) = port_number(port.node_port) {
                for place in settings.node_addresses().places(number) {
                    add(place, &external);
                }
            }
        }
        plan
    }

    fn note(&mut self, problem: impl Into<String>) {
        self.problems.insert(problem.into());
    }

    fn usable_cluster_ip(
        &mut self,
        service: &ClusterService,
        settings: &NetworkSettings,
    ) -> Option<Ipv4Addr> {
        let Some(IpAddr::V4(ip)) = cluster_ips(service).find(IpAddr::is_ipv4) else {
            self.note("only IPv4 is served");
            return None;
        };
        if settings.range.contains(ip) || !is_routable(ip) {
            self.note(format!(
                "pods cannot reach {ip}; the provider's --pod-cidr must not overlap the Services'"
            ));
            return None;
        }
        Some(ip)
    }

    fn targets<'a>(
        &mut self,
        service: &'a ClusterService,
        settings: &NetworkSettings,
    ) -> TargetsByPort<'a> {
        let mut by_port = TargetsByPort::new();
        let mut count = 0;
        for slice in &service.slices {
            count += slice.ports.len() * slice.endpoints.len();
            if count > MAX_TARGETS {
                self.note(format!(
                    "only {MAX_TARGETS} pairs of an endpoint and a port are served"
                ));
                break;
            }
            for endpoint in &slice.endpoints {
                let Some((side, ip)) = self.locate(endpoint, settings) else {
                    continue;
                };
                for port in &slice.ports {
                    let target = port_number(port.port).map(|number| EndpointTarget {
                        place: Place {
                            side,
                            address: SocketAddrV4::new(ip, number).into(),
                        },
                        is_ready: endpoint.ready,
                    });
                    by_port.entry(port_key(port)).or_default().extend(target);
                }
            }
        }
        by_port
    }

    /// From which side the endpoint is dialled. `None` if it is to get no connection.
    fn locate(
        &mut self,
        endpoint: &ClusterServiceEndpoint,
        settings: &NetworkSettings,
    ) -> Option<(Side, Ipv4Addr)> {
        let ip: Ipv4Addr = endpoint.address.parse().ok()?;
        // The API server refuses loopback and link-local endpoints. They would open the machine's.
        if !is_routable(ip) || !(endpoint.ready || endpoint.draining) {
            return None;
        }
        if !settings.range.contains(ip) {
            return settings.has_egress.then_some((Side::Machine, ip));
        }
        if !endpoint.node_name.is_empty() && endpoint.node_name != settings.node {
            self.note(format!(
                "endpoints on other nodes have addresses of the node {}, and are left out; give \
                 each node a --pod-cidr of its own",
                settings.node
            ));
            return None;
        }
        Some((Side::Node, ip))
    }
}

fn port_key(port: &ClusterServicePort) -> (&str, &str) {
    (&port.name, &port.protocol)
}

fn port_number(port: u32) -> Option<u16> {
    u16::try_from(port).ok().filter(|port| *port != 0)
}

/// The ready targets, or else those that are draining.
fn choose(targets: &[EndpointTarget], only_local: bool) -> Vec<Place> {
    let allowed = || {
        targets
            .iter()
            .filter(|target| !only_local || target.place.side == Side::Node)
    };
    let any_is_ready = allowed().any(|target| target.is_ready);
    let chosen = allowed().filter(|target| target.is_ready == any_is_ready);
    chosen.map(|target| target.place).collect()
}

#[cfg(test)]
mod tests {
    use farnode_proto::provider::ClusterServiceSlice;

    use super::*;

    fn port(name: &str, protocol: &str, port: u32) -> ClusterServicePort {
        ClusterServicePort {
            name: name.into(),
            protocol: protocol.into(),
            port,
            node_port: 0,
        }
    }

    /// Each endpoint is its address, followed by any of `unready`, `draining` and `foreign`.
    fn slice(number: u32, endpoints: &[&str]) -> ClusterServiceSlice {
        let endpoint = |text: &&str| ClusterServiceEndpoint {
            address: text.split(' ').next().unwrap().into(),
            node_name: if text.contains("foreign") {
                "other"
            } else {
                "n"
            }
            .into(),
            ready: !text.contains("unready") && !text.contains("draining"),
            draining: text.contains("draining"),
            ..Default::default()
        };
        ClusterServiceSlice {
            ports: vec![port("web", "TCP", number), port("web", "UDP", 1)],
            endpoints: endpoints.iter().map(endpoint).collect(),
        }
    }

    fn service(endpoints: &[&str]) -> ClusterService {
        ClusterService {
            cluster_ips: vec!["fd00::5".into(), "10.96.0.5".into()],
            ports: vec![port("web", "TCP", 80)],
            slices: vec![slice(8080, endpoints)],
            ..Default::default()
        }
    }

    fn lines(service: &ClusterService, settings: &NetworkSettings) -> Vec<String> {
        let plan = ServicePlan::of(service, settings);
        let mut lines = Vec::new();
        for (frontend, targets) in plan.frontends {
            for Place { side, address } in targets {
                lines.push(format!("{frontend} {side:?} {address}"));
            }
        }
        lines.extend(plan.problems);
        lines
    }

    fn planned(service: &ClusterService) -> Vec<String> {
        lines(service, &NetworkSettings::example())
    }

    #[test]
    fn a_named_port_leads_to_each_slices_own_number_from_the_side_that_has_the_address() {
        let mut service = service(&[
            "10.1.0.2",
            "10.1.0.3 unready",
            "127.0.0.1",
            "169.254.169.254",
        ]);
        service.slices.push(slice(9090, &["10.2.0.2 foreign"]));
        assert_eq!(
            planned(&service),
            [
                "10.96.0.5:80/TCP Node 10.1.0.2:8080",
                "10.96.0.5:80/TCP Machine 10.2.0.2:9090"
            ]
        );

        let mut closed = NetworkSettings::example();
        closed.has_egress = false;
        assert_eq!(
            lines(&service, &closed),
            ["10.96.0.5:80/TCP Node 10.1.0.2:8080"]
        );
    }

    #[test]
    fn a_draining_endpoint_serves_only_while_none_is_ready() {
        let draining = ["10.96.0.5:80/TCP Node 10.1.0.2:8080"];
        assert_eq!(planned(&service(&["10.1.0.2 draining"])), draining);
        assert_eq!(
            planned(&service(&["10.1.0.2", "10.1.0.3 draining"])),
            draining
        );
        assert!(planned(&service(&["10.1.0.2 unready"])).is_empty());
    }

    #[test]
    fn each_traffic_policy_holds_for_its_own_ports() {
        let mut service = service(&["10.2.0.2 foreign"]);
        service.ports[0].node_port = 30080;
        service.internal_traffic_local = true;
        assert_eq!(
            planned(&service),
            [
                "10.1.0.1:30080/TCP Machine 10.2.0.2:8080",
                "127.0.0.1:30080/TCP Machine 10.2.0.2:8080"
            ]
        );
        service.internal_traffic_local = false;
        service.external_traffic_local = true;
        assert_eq!(
            planned(&service),
            ["10.96.0.5:80/TCP Machine 10.2.0.2:8080"]
        );
    }

    #[test]
    fn a_forward_takes_the_place_of_a_port() {
        let mut settings = NetworkSettings::example();
        settings
            .forwards
            .push("10.96.0.5:80=localhost:1".parse().unwrap());
        assert!(lines(&service(&["10.1.0.2"]), &settings).is_empty());
    }

    #[test]
    fn what_cannot_be_served_is_named() {
        type Change = fn(&mut ClusterService);
        let cases: [(Change, &str); 6] = [
            (
                |it| it.ports[0].protocol = "SCTP".into(),
                "only TCP and UDP",
            ),
            (|it| it.cluster_ips.truncate(1), "only IPv4"),
            (
                |it| it.cluster_ips[1] = "10.1.0.9".into(),
                "must not overlap",
            ),
            (
                |it| it.slices[0] = slice(1, &["10.1.0.2 foreign"]),
                "a --pod-cidr of its own",
            ),
            (
                |it| it.ports = vec![port("other", "TCP", 1); 1001],
                "first 1000 ports",
            ),
            (
                |it| it.slices[0] = slice(1, &["10.1.0.2"; 50_001]),
                "100000 pairs",
            ),
        ];
        for (change, expected) in cases {
            let mut service = service(&["10.1.0.2"]);
            change(&mut service);
            let lines = planned(&service);
            assert!(lines.len() == 1 && lines[0].contains(expected), "{lines:?}");
        }
    }
}
