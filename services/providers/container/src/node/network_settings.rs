//! What the provider's flags say about the node's network, as node-net reads it from its file.

use std::{collections::HashSet, net::SocketAddrV4, str::FromStr};

use farnode_server::Address;
use serde::{Deserialize, Serialize};

use super::links::{PodRange, is_routable};

/// The values of `--pod-cidr` and `--forward`.
#[derive(Debug, Serialize, Deserialize)]
pub struct NetworkSettings {
    pub range: PodRange,
    pub forwards: Vec<Forward>,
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
            range: "10.1.0.0/24".parse().unwrap(),
            forwards,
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
            (&["10.9.0.1:80=a:1", "10.9.0.1:80=b:1"], 1, "twice"),
        ] {
            assert!(
                check(forwards, pods).unwrap_err().contains(expected),
                "{expected}"
            );
        }
    }
}
