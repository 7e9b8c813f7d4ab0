//! Finds a container's processes from its recorded ID, with no help from its supervisor.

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

/// The process that a running container's ID names, if that PID provably is still the same process.
pub fn pid_of(container: &ContainerStatus) -> Option<Pid> {
    let (pid, _) = container
        .container_id
        .strip_prefix("process://")?
        .split_once('-')?;
    let pid = Pid::from_raw(pid.parse::<u32>().ok()?.try_into().ok()?)?;
    (container.running().is_some() && identify(pid) == container.container_id).then_some(pid)
}

/// The last resort, for a container without a sandbox whose init has been killed.
pub fn kill(container: &ContainerStatus) {
    let _ = pid_of(container).map(|pid| kill_process_group(pid, Signal::KILL));
}
