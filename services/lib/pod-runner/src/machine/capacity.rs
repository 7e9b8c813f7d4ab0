//! The node that stands for this machine.

use std::{env::consts, path::Path};

use farnode_core::{names::go_architecture, quantity::Amount};
use farnode_proto::provider::{Node, NodeAddress, SystemInfo};

use super::system;

/// The flags that size a node which is this machine.
#[derive(Debug, clap::Args)]
#[group(id = "capacity")]
pub struct Capacity {
    /// The CPUs to offer [default: the machine's]
    #[arg(long, value_name = "QUANTITY", value_parser = Amount::check)]
    cpu: Option<String>,

    /// The memory to offer [default: the machine's]
    #[arg(long, value_name = "QUANTITY", value_parser = Amount::check)]
    memory: Option<String>,

    /// How many pods the node takes
    #[arg(long, value_name = "N", default_value_t = 110)]
    pub pods: u32,
}

impl Capacity {
    /// The node of a provider of this `kind`, whose disk is that of its state directory.
    pub fn node(&self, kind: &str, name: &str, ips: Vec<String>, state: &Path) -> Node {
        let cpu = self.cpu.clone().unwrap_or_else(own_cpus);
        let memory = self.memory.clone().unwrap_or_else(own_memory);
        let capacity = [
            ("cpu".to_owned(), cpu),
            ("memory".to_owned(), memory),
            ("pods".to_owned(), self.pods.to_string()),
            (
                "ephemeral-storage".to_owned(),
                disk_bytes(state).to_string(),
            ),
        ];
        let addresses = ips.into_iter().map(|address| NodeAddress {
            r#type: "InternalIP".to_owned(),
            address,
        });
        Node {
            name: name.to_owned(),
            provider_id: format!("{kind}:///{name}"),
            capacity: capacity.into(),
            addresses: addresses.collect(),
            system_info: Some(system_info()),
            ..Default::default()
        }
    }
}

fn own_cpus() -> String {
    let count = std::thread::available_parallelism().map_or(1, usize::from);
    count.to_string()
}

fn own_memory() -> String {
    match system::memory_info("MemTotal:") {
        Some(bytes) => format!("{}Ki", bytes >> 10),
        None => "8Gi".to_owned(),
    }
}

/// The size of the file system that holds the path, or 0 if that is unknown.
pub fn disk_bytes(path: &Path) -> u64 {
    rustix::fs::statvfs(path).map_or(0, |disk| disk.f_blocks.saturating_mul(disk.f_frsize))
}

fn system_info() -> SystemInfo {
    let uname = rustix::system::uname();
    SystemInfo {
        operating_system: consts::OS.replace("macos", "darwin"),
        architecture: go_architecture(consts::ARCH).to_owned(),
        kernel_version: uname.release().to_string_lossy().into_owned(),
        os_image: system::os_name(),
        boot_id: system::boot_id(),
        ..Default::default()
    }
}
