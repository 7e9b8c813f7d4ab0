//! This machine, described as a node.

use std::env::consts;

use farnode_kube::quantity::Amount;
use farnode_proto::provider::{Node, SystemInfo};

#[derive(Debug, clap::Args)]
#[group(id = "node-shape")]
pub struct Args {
    /// The CPUs to offer [default: the machine's]
    #[arg(long, value_name = "QUANTITY", value_parser = Amount::check)]
    cpu: Option<String>,

    /// The memory to offer [default: the machine's]
    #[arg(long, value_name = "QUANTITY", value_parser = Amount::check)]
    memory: Option<String>,

    /// How many pods the node takes
    #[arg(long, value_name = "N", default_value_t = 110)]
    pods: u32,
}

pub fn describe(name: &str, args: &Args) -> Node {
    let cpu =
        args.cpu.clone().unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from).to_string());
    let memory = args.memory.clone().or_else(total_memory).unwrap_or_else(|| "8Gi".to_owned());
    let capacity = [("cpu", cpu), ("memory", memory), ("pods", args.pods.to_string())];
    let architecture = match consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    Node {
        name: name.to_owned(),
        provider_id: format!("process:///{name}"),
        capacity: capacity.map(|(resource, quantity)| (resource.to_owned(), quantity)).into(),
        system_info: Some(SystemInfo {
            operating_system: consts::OS.replace("macos", "darwin"),
            architecture: architecture.to_owned(),
            kernel_version: rustix::system::uname().release().to_string_lossy().into_owned(),
            os_image: field("/etc/os-release", "PRETTY_NAME=").unwrap_or_default(),
            boot_id: boot_id(),
            ..Default::default()
        }),
        ..Default::default()
    }
}

/// Empty where the system has none.
pub fn boot_id() -> String {
    field("/proc/sys/kernel/random/boot_id", "").unwrap_or_default()
}

fn total_memory() -> Option<String> {
    Some(format!("{}Ki", field("/proc/meminfo", "MemTotal:")?.strip_suffix(" kB")?))
}

/// The rest of a file's first line that begins with the label.
fn field(path: &str, label: &str) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    Some(text.lines().find_map(|line| line.strip_prefix(label))?.trim().trim_matches('"').to_owned())
}
