//! This machine: as a node, and its processes.
//!
//! What comes from /proc is absent on systems that have none, and is never an error.

mod capacity;
mod children;
mod process_tree;
mod shared_network;
mod system;

pub use capacity::{Capacity, disk_bytes};
pub use children::{find_program, locate_program, reap_child};
pub use process_tree::{ProcessInfo, ProcessTree, process, processes};
pub use shared_network::{hostname, hosts_file, own_ip};
pub(crate) use system::own_usage;
pub use system::{boot_id, size_field, usage};
