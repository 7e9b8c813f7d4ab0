//! The last resort, for a container without a sandbox whose init has been killed.

use farnode_proto::provider::ContainerStatus;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::host;

/// A container ID that no other process ever has: the PID and, where the system tells them, its start time and boot.
pub fn identify(pid: Pid) -> String {
    match host::process(pid) {
        Some(process) => format!("process://{pid}-{}-{}", process.started, host::boot_id()),
        None => format!("process://{pid}"),
    }
}

/// Kills a running container's group, if its PID provably is still the same process.
pub fn kill(container: &ContainerStatus) {
    let recorded = container.container_id.strip_prefix("process://").and_then(|id| id.split_once('-'));
    let pid = recorded.and_then(|(pid, _)| Pid::from_raw(pid.parse::<u32>().ok()?.try_into().ok()?));
    if let Some(pid) = pid.filter(|pid| container.running().is_some() && identify(*pid) == container.container_id) {
        let _ = kill_process_group(pid, Signal::KILL);
    }
}
