//! This machine: as a node, and its processes.

use std::{env::consts, net::IpAddr, path::Path};

use farnode_kube::quantity::Amount;
use farnode_proto::provider::{Node, NodeAddress, SystemInfo};
use rustix::process::Pid;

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

    /// The address of the node and of its pods, which share this machine's network [default: the machine's own]
    #[arg(long, value_name = "IP", value_parser = routable)]
    pod_ip: Option<IpAddr>,
}

fn routable(text: &str) -> Result<IpAddr, &'static str> {
    let ip: IpAddr = text.trim().parse().map_err(|_| "expected an IP address")?;
    Some(ip)
        .filter(|ip| !ip.is_loopback() && !ip.is_unspecified())
        .ok_or("Kubernetes refuses such an address as a Service's endpoint")
}

pub fn describe(name: &str, args: &Args, state: &Path) -> Node {
    let cpu = args.cpu.clone().unwrap_or_else(|| {
        std::thread::available_parallelism()
            .map_or(1, usize::from)
            .to_string()
    });
    let memory = args
        .memory
        .clone()
        .or_else(total_memory)
        .unwrap_or_else(|| "8Gi".to_owned());
    let disk =
        rustix::fs::statvfs(state).map_or(0, |disk| disk.f_blocks.saturating_mul(disk.f_frsize));
    let capacity = [
        ("cpu", cpu),
        ("memory", memory),
        ("pods", args.pods.to_string()),
        ("ephemeral-storage", disk.to_string()),
    ];
    let architecture = match consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    Node {
        name: name.to_owned(),
        provider_id: format!("process:///{name}"),
        capacity: capacity
            .map(|(resource, quantity)| (resource.to_owned(), quantity))
            .into(),
        addresses: args
            .ips()
            .into_iter()
            .map(|address| NodeAddress {
                r#type: "InternalIP".to_owned(),
                address,
            })
            .collect(),
        system_info: Some(SystemInfo {
            operating_system: consts::OS.replace("macos", "darwin"),
            architecture: architecture.to_owned(),
            kernel_version: rustix::system::uname()
                .release()
                .to_string_lossy()
                .into_owned(),
            os_image: field("/etc/os-release", "PRETTY_NAME=").unwrap_or_default(),
            boot_id: boot_id(),
            ..Default::default()
        }),
        ..Default::default()
    }
}

impl Args {
    /// The addresses of the node and of its pods. Never loopback, which would spoil a Service's endpoints.
    pub fn ips(&self) -> Vec<String> {
        let interfaces = if_addrs::get_if_addrs()
            .unwrap_or_default()
            .into_iter()
            .filter(|own| !own.is_loopback() && !own.is_link_local());
        let own = interfaces
            .min_by_key(|own| (!own.is_oper_up(), own.ip().is_ipv6(), own.index))
            .map(|own| own.ip());
        Vec::from_iter(self.pod_ip.or(own).map(|ip| ip.to_string()))
    }
}

/// A process, as /proc shows it.
pub struct Process {
    pub pid: Pid,
    pub parent: Option<Pid>,
    /// In clock ticks since the boot.
    pub started: u64,
    pub session: Option<Pid>,
    /// CPU time in clock ticks: its own, and that of the children that it has waited for.
    pub own_ticks: u64,
    pub reaped_ticks: u64,
    pub resident_pages: u64,
}

pub fn process(pid: Pid) -> Option<Process> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // The fields after the name, which can hold anything.
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    let id = |index| Pid::from_raw(number(index)?.try_into().ok()?);
    let (own_ticks, reaped_ticks) = (number(11)? + number(12)?, number(13)? + number(14)?);
    Some(Process {
        pid,
        parent: id(1),
        session: id(3),
        own_ticks,
        reaped_ticks,
        started: number(19)?,
        resident_pages: number(21)?,
    })
}

/// Every process that can be seen. None where there is no /proc.
pub fn processes() -> impl Iterator<Item = Process> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| process(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?))
}

/// Empty where the system has none.
pub fn boot_id() -> String {
    field("/proc/sys/kernel/random/boot_id", "").unwrap_or_default()
}

fn total_memory() -> Option<String> {
    Some(format!(
        "{}Ki",
        field("/proc/meminfo", "MemTotal:")?.strip_suffix(" kB")?
    ))
}

/// The rest of a file's first line that begins with the label.
pub fn field(path: &str, label: &str) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    Some(
        text.lines()
            .find_map(|line| line.strip_prefix(label))?
            .trim()
            .trim_matches('"')
            .to_owned(),
    )
}
