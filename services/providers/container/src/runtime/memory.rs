//! Enforces memory limits by polling /proc, since there are no cgroups.
//!
//! What counts is what the kernel could not give back: anonymous, shared and swapped pages. A page
//! that several processes map counts once.

use std::{collections::BTreeMap, fs, time::Duration};

use farnode_core::quantity::Amount;
use farnode_pod_runner::machine::size_field;
use farnode_proto::provider::{Container, Pod};
use rustix::process::Pid;
use tokio::time::{Instant, sleep};

/// About the fastest that a program fills memory. The next poll comes before a container could pass
/// its limit at this rate, but within the two intervals below.
const FILL_BYTES_PER_SECOND: f64 = (2u64 << 30) as f64;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(200);
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);

/// The time between the two polls that must agree before a kill.
const CONFIRM_DELAY: Duration = Duration::from_millis(50);

/// A container's limit, in bytes. A limit of zero counts as none.
pub fn limit(spec: &Container) -> Option<u64> {
    limit_in(&spec.limits)
}

/// The same, from any list of limits.
pub fn limit_in(limits: &BTreeMap<String, String>) -> Option<u64> {
    let bytes = limits.get("memory")?.parse::<Amount>().ok()?.whole();
    if bytes == 0 { None } else { Some(bytes) }
}

/// The most that a pod's containers may use together, if each has a limit.
pub fn pod_limit(pod: &Pod) -> Option<u64> {
    // An init container runs beside the sidecars before it, and all the others run together.
    let mut side_by_side: u64 = 0;
    let mut largest_init = 0;
    for spec in &pod.init_containers {
        if spec.sidecar {
            side_by_side = side_by_side.saturating_add(limit(spec)?);
        } else {
            largest_init = side_by_side.saturating_add(limit(spec)?).max(largest_init);
        }
    }
    for spec in &pod.containers {
        side_by_side = side_by_side.saturating_add(limit(spec)?);
    }
    Some(side_by_side.max(largest_init))
}

/// Resolves once the processes that `list` names use more than the limit.
pub async fn until_above(limit: u64, list: impl Fn() -> Vec<Pid>) {
    loop {
        let began = Instant::now();
        let pids = list();
        let upper_bound: u64 = pids.iter().map(|pid| resident(*pid)).sum();
        let is_above = || used_by(&pids) > limit;
        let seems_above = upper_bound > limit && is_above();
        let cost = began.elapsed();
        if seems_above {
            // A child between vfork and exec shows all of its parent's memory a second time.
            sleep(CONFIRM_DELAY).await;
            if is_above() {
                return;
            }
        }

        let headroom = limit.saturating_sub(upper_bound);
        let time_to_fill = Duration::from_secs_f64(headroom as f64 / FILL_BYTES_PER_SECOND);
        let interval = time_to_fill.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        // A poll of a large container is slow. Spend at most a tenth of a CPU on it.
        sleep(interval.max(cost * 10)).await;
    }
}

/// A process's memory with all that it shares, which is quick to read.
fn resident(pid: Pid) -> u64 {
    sum_of(pid, "status", ["RssAnon:", "RssShmem:", "VmSwap:"])
}

/// The processes' memory with their part of what they share, for which the kernel walks their pages.
pub fn used_by(pids: &[Pid]) -> u64 {
    let labels = ["Pss_Anon:", "Pss_Shmem:", "SwapPss:"];
    pids.iter()
        .map(|pid| sum_of(*pid, "smaps_rollup", labels))
        .sum()
}

/// The sum of three sizes in one of a process's files in /proc. It is 0 if the process has gone.
fn sum_of(pid: Pid, file: &str, labels: [&str; 3]) -> u64 {
    let read = |dir: &std::path::Path| {
        let bytes = fs::read(dir.join(file)).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        labels
            .iter()
            .map(|label| size_field(&text, label))
            .sum::<Option<u64>>()
    };
    // A process whose first thread has ended shows its memory only through the others.
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    threads
        .map(|thread| thread.path())
        .find_map(|dir| read(&dir))
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limited(memory: &str, sidecar: bool) -> Container {
        Container {
            limits: [("memory".to_owned(), memory.to_owned())].into(),
            sidecar,
            ..Default::default()
        }
    }

    #[test]
    fn a_pods_limit_is_summed_as_kubernetes_sums_it() {
        let mut pod = Pod {
            init_containers: vec![limited("1Ki", true), limited("8Ki", false)],
            containers: vec![limited("2Ki", false), limited("3Ki", false)],
            ..Default::default()
        };
        assert_eq!(pod_limit(&pod), Some(9 << 10));
        pod.containers.push(limited("4Ki", false));
        assert_eq!(pod_limit(&pod), Some(10 << 10));
        pod.containers.push(Container::default());
        assert_eq!(pod_limit(&pod), None);
    }
}
