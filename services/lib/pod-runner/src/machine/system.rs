//! Facts about the whole machine, from /proc and /etc.

use std::fs;

use farnode_proto::{provider::Usage, time};

/// The columns of /proc/stat that count as busy: user, nice, system, irq and softirq. That is all
/// but idling, waiting and time that was stolen.
const BUSY_COLUMNS: [usize; 5] = [0, 1, 2, 5, 6];

/// A measurement that is dated now, from CPU time in clock ticks.
pub fn usage(ticks: u64, memory_bytes: u64) -> Usage {
    let cpu_nanoseconds = ticks * (1_000_000_000 / rustix::param::clock_ticks_per_second());
    // Neither figure may be zero, or metrics-server would discard the whole pod.
    Usage {
        time: Some(time::now()),
        cpu_nanoseconds: cpu_nanoseconds.max(1),
        memory_bytes: memory_bytes.max(1),
    }
}

/// What the whole machine uses.
pub fn own_usage() -> Option<Usage> {
    let line = field("/proc/stat", "cpu ")?;
    let columns: Vec<u64> = line
        .split_whitespace()
        .map_while(|ticks| ticks.parse().ok())
        .collect();
    let busy = BUSY_COLUMNS.iter().filter_map(|index| columns.get(*index));

    let total = memory_info("MemTotal:")?;
    let available = memory_info("MemAvailable:")?;
    Some(usage(busy.sum(), total.saturating_sub(available)))
}

/// The ID that the kernel drew at this boot. Empty where the system has none.
pub fn boot_id() -> String {
    field("/proc/sys/kernel/random/boot_id", "").unwrap_or_default()
}

/// The name and version of the distribution, or empty.
pub fn os_name() -> String {
    field("/etc/os-release", "PRETTY_NAME=").unwrap_or_default()
}

/// A size from /proc/meminfo, in bytes.
pub fn memory_info(label: &str) -> Option<u64> {
    size_field(&fs::read_to_string("/proc/meminfo").ok()?, label)
}

/// The bytes that a line such as `MemTotal: 8 kB` gives, in the text of a file of /proc.
pub fn size_field(text: &str, label: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(label))?;
    let kibibytes: u64 = value.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes << 10)
}

/// The rest of a file's first line that begins with the label.
fn field(path: &str, label: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(label))?;
    Some(value.trim().trim_matches('"').to_owned())
}
