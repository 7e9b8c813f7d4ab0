//! Carries connections and datagrams between the node's network and the machine's, in user space.
//!
//! A socket belongs for good to the network namespace that it was made in. So [`Networks`] keeps a
//! thread in each to make them, and any thread can then listen and dial on both sides.
//!
//! ```text
//! client ─▶ Listener ─▶ Balancer picks a target ─▶ tcp or udp ─▶ a pod, or a server elsewhere
//! ```

mod balancer;
mod budget;
mod listener;
mod networks;
mod pump;
pub mod tcp;
mod udp;

pub use self::{
    balancer::Balancer,
    listener::{Frontend, IpProtocol, PortListener},
    networks::{MAX_DATAGRAM_BYTES, Networks, Place, Side},
};
