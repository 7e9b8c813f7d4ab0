//! The ranges that the clusters' pods and Services take their addresses from.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

pub const HOME_SERVICES: Ipv4Net = range(96);
pub const REMOTE_SERVICES: Ipv4Net = range(215);
pub const HOME_PODS: Ipv4Net = range(213);
pub const REMOTE_PODS: Ipv4Net = range(214);

const fn range(second_octet: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(10, second_octet, 0, 0), 16)
}

/// The address that lies so far into a range. The first is the node's, or the API server's.
pub fn nth(range: Ipv4Net, offset: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(range.network().to_bits().saturating_add(offset))
}
