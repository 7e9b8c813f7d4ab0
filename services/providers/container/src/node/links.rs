//! The node's bridge, and each pod's link to it.
//!
//! The kernel keeps the record of which addresses are taken: a pod's link is named after its
//! address, no two links can have one name, and a link goes with its pod's network.

use std::{fs::File, io, net::Ipv4Addr, os::fd::AsRawFd, str::FromStr};

use futures::TryStreamExt;
use ipnet::Ipv4Net;
use rtnetlink::{
    Handle, LinkBridge, LinkUnspec, LinkVeth, RouteMessageBuilder,
    packet_route::route::{RouteMessage, RouteScope, RouteType},
};
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use crate::error::ActionContext;

const BRIDGE: &str = "pods";

/// Linux gives every network's loopback this index, and its own addresses this routing table.
const LOOPBACK_INDEX: u32 = 1;
const LOCAL_TABLE: u32 = 255;

/// The most links that a Linux bridge takes.
const MAX_LINKS: u32 = 1023;

/// The addresses of a node's pods. The first is the bridge's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodRange(Ipv4Net);

impl FromStr for PodRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range: Ipv4Net = text
            .trim()
            .parse()
            .map_err(|_| "expected an IPv4 range such as 10.213.0.0/16")?;
        if !(8..=30).contains(&range.prefix_len()) {
            return Err("the range must be between a /8 and a /30");
        }
        if !is_routable(range.network()) {
            return Err("Kubernetes refuses such addresses for pods; \
                 choose a private range such as 10.213.0.0/16");
        }
        Ok(Self(range.trunc()))
    }
}

/// Whether a pod's packets to the address would go to the node.
pub fn is_routable(ip: Ipv4Addr) -> bool {
    matches!(ip.octets()[0], 1..224) && !ip.is_loopback() && !ip.is_link_local()
}

impl PodRange {
    /// The bridge's address, which is also the node's.
    pub fn gateway(&self) -> Ipv4Addr {
        self.nth(1)
    }

    pub fn contains(&self, ip: Ipv4Addr) -> bool {
        self.0.contains(&ip)
    }

    /// How many pods can run at once.
    pub fn capacity(&self) -> u32 {
        self.size().min(MAX_LINKS)
    }

    /// Every address for a pod, beginning at one that the seed picks. Pods begin at different ones,
    /// so that an address is seldom used again soon.
    fn candidates(&self, seed: u32) -> impl Iterator<Item = Ipv4Addr> {
        let size = self.size();
        let start = seed % size;
        // The offsets 0 and 1 are the network's address and the bridge's.
        (0..size).map(move |step| self.nth(2 + (start + step) % size))
    }

    /// How many addresses are for pods: all but the network's address, the bridge's and the
    /// broadcast address.
    fn size(&self) -> u32 {
        self.0.hostmask().to_bits() - 2
    }

    fn nth(&self, offset: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.0.network().to_bits() + offset)
    }
}

/// One address always has one hardware address, so that no neighbour's cache goes stale.
fn hardware_address(ip: Ipv4Addr) -> Vec<u8> {
    [&[0x02, 0xfa][..], &ip.octets()].concat()
}

/// A connection to the kernel that configures one network namespace.
pub struct Netlink {
    handle: Handle,
    _connection: AbortOnDropHandle<()>,
}

impl Netlink {
    /// Connects to the calling thread's namespace. Any thread may then use the connection.
    pub fn open() -> io::Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        Ok(Self {
            handle,
            _connection: AbortOnDropHandle::new(tokio::spawn(connection)),
        })
    }

    /// Sets up a node's network, or whatever is missing of it. The node also answers at the
    /// `own` addresses.
    pub async fn set_up_node(
        &self,
        range: PodRange,
        own: impl Iterator<Item = Ipv4Addr>,
    ) -> io::Result<()> {
        let loopback = self.bring_up("lo").await?;
        for ip in own {
            self.add_address(loopback, ip, 32).await?;
        }

        let bridge = LinkBridge::new(BRIDGE).address(hardware_address(range.gateway()));
        was_new(self.handle.link().add(bridge.build()).execute().await).cannot("make a bridge")?;
        let bridge = self.bring_up(BRIDGE).await?;
        self.add_address(bridge, range.gateway(), range.0.prefix_len())
            .await
    }

    /// Makes the node the receiver of all that is sent to the address, so that it can listen there.
    pub async fn take_address(&self, ip: Ipv4Addr) -> io::Result<()> {
        let added = self.handle.route().add(local_route(ip)).execute().await;
        was_new(added).cannot(format_args!("take the address {ip}"))?;
        Ok(())
    }

    pub async fn release_address(&self, ip: Ipv4Addr) -> io::Result<()> {
        let deleted = self.handle.route().del(local_route(ip)).execute().await;
        deleted.cannot(format_args!("release the address {ip}"))
    }

    /// Links a pod's network to the bridge, and returns the pod's address. Call it on a connection
    /// to the node's network.
    pub async fn link_pod(
        &self,
        pod_network: &File,
        range: PodRange,
        seed: u32,
    ) -> io::Result<Ipv4Addr> {
        let bridge = self.index(BRIDGE).await?;
        for ip in range.candidates(seed) {
            let name = format!("pod{:08x}", ip.to_bits());
            let pair = LinkVeth::new("eth0", &name)
                .address(hardware_address(ip))
                .setns_by_fd(pod_network.as_raw_fd());
            let added = self.handle.link().add(pair.build()).execute().await;
            let was_free = was_new(added).cannot("make a veth pair")?;
            if was_free {
                self.join_bridge(&name, bridge).await?;
                return Ok(ip);
            }
        }
        Err(io::Error::other(format!(
            "every address of --pod-cidr {} is taken",
            range.0
        )))
    }

    /// Gives a pod its address and its default route. Call it on a connection to the pod's network,
    /// after [`Netlink::link_pod`].
    pub async fn set_up_pod(&self, range: PodRange, ip: Ipv4Addr) -> io::Result<()> {
        self.bring_up("lo").await?;
        let link = self.bring_up("eth0").await?;
        self.add_address(link, ip, range.0.prefix_len()).await?;
        let route = RouteMessageBuilder::<Ipv4Addr>::new().gateway(range.gateway());
        self.handle
            .route()
            .add(route.build())
            .execute()
            .await
            .cannot("add the default route")
    }

    async fn join_bridge(&self, name: &str, bridge: u32) -> io::Result<()> {
        let link = self.index(name).await?;
        let port = LinkUnspec::new_with_index(link).controller(bridge).up();
        let request = self.handle.link().set(port.build());
        request.execute().await.cannot("join the node's bridge")
    }

    async fn index(&self, name: &str) -> io::Result<u32> {
        let mut links = std::pin::pin!(self.handle.link().get().match_name(name).execute());
        let link = links
            .try_next()
            .await
            .cannot(format_args!("find the link {name}"))?;
        Ok(link.ok_or(io::ErrorKind::NotFound)?.header.index)
    }

    /// Brings a link up, and returns its index.
    async fn bring_up(&self, name: &str) -> io::Result<u32> {
        let index = self.index(name).await?;
        let request = self
            .handle
            .link()
            .set(LinkUnspec::new_with_index(index).up().build());
        request
            .execute()
            .await
            .cannot(format_args!("bring up the link {name}"))?;
        Ok(index)
    }

    async fn add_address(&self, link: u32, ip: Ipv4Addr, prefix_length: u8) -> io::Result<()> {
        let request = self.handle.address().add(link, ip.into(), prefix_length);
        was_new(request.execute().await).cannot(format_args!("add the address {ip}"))?;
        Ok(())
    }
}

/// A route costs the same however many there are, which an address on a link does not.
fn local_route(ip: Ipv4Addr) -> RouteMessage {
    RouteMessageBuilder::<Ipv4Addr>::new()
        .destination_prefix(ip, 32)
        .output_interface(LOOPBACK_INDEX)
        .table_id(LOCAL_TABLE)
        .kind(RouteType::Local)
        .scope(RouteScope::Host)
        .build()
}

/// Whether a request added something. If that existed already, it is false and no error.
fn was_new(added: Result<(), rtnetlink::Error>) -> Result<bool, rtnetlink::Error> {
    match added {
        Ok(()) => Ok(true),
        Err(rtnetlink::Error::NetlinkError(error))
            if error.to_io().kind() == io::ErrorKind::AlreadyExists =>
        {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pod_tries_each_free_address_once() {
        let range: PodRange = " 10.1.2.3/29 ".parse().unwrap();
        assert_eq!(range.gateway().to_string(), "10.1.2.1");
        for seed in [0, 3, u32::MAX] {
            let mut hosts: Vec<_> = range.candidates(seed).map(|ip| ip.octets()[3]).collect();
            hosts.sort();
            assert_eq!(hosts, [2, 3, 4, 5, 6]);
        }
    }

    #[test]
    fn a_range_that_cannot_hold_pods_is_refused() {
        for bad in [
            "10.0.0.0",
            "10.0.0.0/31",
            "0.0.0.0/0",
            "127.0.0.0/16",
            "169.254.0.0/16",
            "fd00::/64",
        ] {
            assert!(bad.parse::<PodRange>().is_err(), "{bad}");
        }
    }
}
