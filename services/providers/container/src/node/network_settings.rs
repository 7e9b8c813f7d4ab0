//! What the provider's flags say about the node's network, as node-net reads it from its file.

use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4},
    str::FromStr,
};

use farnode_server::Address;
use serde::{Deserialize, Serialize};

use super::links::{PodRange, is_routable};
use crate::relay::{Frontend, IpProtocol, Place};

pub const DNS_PORT: u16 = 53;

/// The values of the flags. A node-net with other values is replaced.
#[derive(Debug, Serialize, Deserialize)]
pub struct NetworkSettings {
    /// The node's name.
    pub node: String,
    pub range: PodRange,
    pub forwards: Vec<Forward>,
    /// The machine's addresses at which node ports and host ports are open.
    pub published: Vec<IpAddr>,
    pub cluster_domain: String,
    /// The name servers to ask in place of the machine's.
    pub upstream_dns: Vec<SocketAddr>,
    /// Whether pods may reach anything off the node.
    pub has_egress: bool,
}

/// The addresses that stand for the node.
#[derive(Clone, Copy)]
pub struct NodeAddresses<'a> {
    /// The one that pods know it by.
    pub gateway: Ipv4Addr,
    /// The machine's.
    pub published: &'a [IpAddr],
}

impl NodeAddresses<'_> {
    /// Everywhere that a port of the node is open.
    pub fn places(self, port: u16) -> Vec<Place> {
        let outside = self
            .published
            .iter()
            .map(|ip| Place::on_machine((*ip, port)));
        outside
            .chain([Place::in_node((self.gateway, port))])
            .collect()
    }
}

/// An address in the node's network that leads to one in the machine's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Forward {
    /// Where pods connect.
    pub inside: SocketAddrV4,
    /// The host that node-net dials, from the machine's network.
    pub host: String,
    pub port: u16,
}

impl FromStr for Forward {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SYNTAX: &str = "expected IP:PORT=HOST:PORT, as in 10.96.0.1:443=127.0.0.1:6443";
        let (inside, outside) = text.split_once('=').ok_or(SYNTAX)?;
        let inside: SocketAddrV4 = inside.trim().parse().map_err(|_| SYNTAX)?;
        let Ok(Address::Tcp { host, port }) = outside.parse() else {
            return Err(SYNTAX);
        };
        if !is_routable(*inside.ip()) || inside.port() == 0 {
            return Err("pods could not reach the first address; choose a private one, and a port");
        }
        Ok(Self { inside, host, port })
    }
}

impl NetworkSettings {
    pub fn node_addresses(&self) -> NodeAddresses<'_> {
        NodeAddresses {
            gateway: self.range.gateway(),
            published: &self.published,
        }
    }

    pub fn forwarded_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.forwards.iter().map(|forward| *forward.inside.ip())
    }

    /// Whether a forward listens there.
    pub fn is_forwarded(&self, frontend: Frontend) -> bool {
        let mut places = self
            .forwards
            .iter()
            .map(|forward| Place::in_node(forward.inside));
        frontend.protocol == IpProtocol::Tcp && places.any(|place| place == frontend.place)
    }

    #[cfg(test)]
    pub fn example() -> Self {
        Self {
            node: "n".into(),
            range: "10.1.0.0/24".parse().unwrap(),
            forwards: Vec::new(),
            published: vec![Ipv4Addr::LOCALHOST.into()],
            cluster_domain: "cluster.local".into(),
            upstream_dns: Vec::new(),
            has_egress: true,
        }
    }

    /// Fails if the range is too small for this many pods, or if a forward's address is taken.
    pub fn check(&self, pods: u32) -> Result<(), String> {
        let capacity = self.range.capacity();
        if pods > capacity {
            return Err(format!(
                "the node's network holds {capacity} pods, and --pods is {pods}; see --pod-cidr"
            ));
        }

        let mut taken = HashSet::new();
        for Forward { inside, .. } in &self.forwards {
            if self.range.contains(*inside.ip()) && *inside.ip() != self.range.gateway() {
                return Err(format!(
                    "--forward {inside} is an address of --pod-cidr, which a pod may get"
                ));
            }
            if *inside == SocketAddrV4::new(self.range.gateway(), DNS_PORT) {
                return Err(format!("--forward {inside} is where the node serves DNS"));
            }
            if !taken.insert(inside) {
                return Err(format!("--forward names {inside} twice"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(forwards: &[&str], pods: u32) -> Result<(), String> {
        let forwards = forwards
            .iter()
            .map(|text| text.parse())
            .collect::<Result<_, _>>()?;
        NetworkSettings {
            forwards,
            ..NetworkSettings::example()
        }
        .check(pods)
    }

    #[test]
    fn flags_that_cannot_hold_say_why() {
        assert_eq!(
            check(
                &["10.96.0.1:443 = localhost:6443", "10.1.0.1:80=[::1]:80"],
                253
            ),
            Ok(())
        );
        for (forwards, pods, expected) in [
            (&[][..], 254, "holds 253 pods"),
            (&["10.96.0.1=localhost:1"], 1, "expected IP:PORT"),
            (&["127.0.0.1:80=localhost:1"], 1, "could not reach"),
            (&["10.1.0.7:80=localhost:1"], 1, "which a pod may get"),
            (&["10.1.0.1:53=localhost:1"], 1, "serves DNS"),
            (&["10.9.0.1:80=a:1", "10.9.0.1:80=b:1"], 1, "twice"),
        ] {
            assert!(
                check(forwards, pods).unwrap_err().contains(expected),
                "{expected}"
            );
        }
    }
}
