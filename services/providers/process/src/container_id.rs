//! A container's ID, from which its processes can be found with no help from its supervisor.

use farnode_pod_runner::machine;
use farnode_proto::provider::ContainerStatus;
use rustix::process::{Pid, Signal, kill_process_group};

/// The ID of the container that this process leads. Where the system tells them, it includes the
/// process's start time and the boot, so that no other process ever has the same.
pub fn of(pid: Pid) -> String {
    match machine::process(pid) {
        Some(process) => format!("process://{pid}-{}-{}", process.started, machine::boot_id()),
        None => format!("process://{pid}"),
    }
}

/// The process that a running container's ID names, if that PID provably is still the same process.
pub fn pid_of(container: &ContainerStatus) -> Option<Pid> {
    container.running()?;
    living_process(&container.container_id)
}

/// The process that an ID names, if that PID provably is still the same process.
pub fn living_process(container_id: &str) -> Option<Pid> {
    let id = container_id.strip_prefix("process://")?;
    let (number, _) = id.split_once('-')?;
    let number: u32 = number.parse().ok()?;
    let pid = Pid::from_raw(number.try_into().ok()?)?;

    let is_still_there = of(pid) == container_id;
    if is_still_there { Some(pid) } else { None }
}

/// Kills the container's process group. It is the last resort, for a container without a sandbox
/// whose init has been killed.
pub fn kill_leftovers(container: &ContainerStatus) {
    if let Some(pid) = pid_of(container) {
        let _ = kill_process_group(pid, Signal::KILL);
    }
}
