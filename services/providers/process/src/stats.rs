//! What the machine and its containers use, from /proc.

use std::collections::HashMap;

use farnode_proto::{
    provider::{ContainerStats, PodStatus, StatsResponse, Usage},
    time,
};
use rustix::{
    param::{clock_ticks_per_second, page_size},
    process::Pid,
};

use crate::{
    host::{self, Process},
    supervisor::leftovers,
};

fn usage(ticks: u64, memory_bytes: u64) -> Usage {
    // Never zero, for which metrics-server would discard the whole pod.
    let cpu_nanoseconds = (ticks * (1_000_000_000 / clock_ticks_per_second())).max(1);
    Usage {
        time: Some(time::now()),
        cpu_nanoseconds,
        memory_bytes: memory_bytes.max(1),
    }
}

fn machine() -> Option<Usage> {
    let times: Vec<u64> = host::field("/proc/stat", "cpu ")?
        .split_whitespace()
        .map_while(|ticks| ticks.parse().ok())
        .collect();
    // User, nice, system, irq and softirq: all but idling, waiting and time that was stolen.
    let busy = [0, 1, 2, 5, 6]
        .iter()
        .filter_map(|index| times.get(*index))
        .sum();
    let kibibytes = |label| {
        host::field("/proc/meminfo", label)?
            .strip_suffix(" kB")?
            .parse::<u64>()
            .ok()
    };
    Some(usage(
        busy,
        kibibytes("MemTotal:")?.saturating_sub(kibibytes("MemAvailable:")?) << 10,
    ))
}

pub fn read(pods: &[PodStatus]) -> StatsResponse {
    let processes: HashMap<Pid, Process> = host::processes()
        .map(|process| (process.pid, process))
        .collect();
    let mut children: HashMap<Option<Pid>, Vec<&Process>> = HashMap::new();
    processes
        .values()
        .for_each(|process| children.entry(process.parent).or_default().push(process));

    let measure = |recorded: Pid| {
        // The ID names the command, which leads a session, or else the bubblewrap around the init.
        let recorded = processes.get(&recorded)?;
        let root = if recorded.session == Some(recorded.pid) {
            processes.get(&recorded.parent?)?
        } else {
            recorded
        };
        let (mut ticks, mut pages, mut tree) = (0, 0, vec![root]);
        while let Some(process) = tree.pop() {
            // Of farnode's own processes, only the children that they have reaped count.
            let is_ours = process.session == root.session;
            ticks += process.reaped_ticks + if is_ours { 0 } else { process.own_ticks };
            pages += if is_ours { 0 } else { process.resident_pages };
            tree.extend(children.get(&Some(process.pid)).into_iter().flatten());
        }
        Some(usage(ticks, pages * page_size() as u64))
    };
    let containers = pods
        .iter()
        .flat_map(|pod| pod.containers.iter().map(move |container| (pod, container)))
        .filter_map(|(pod, container)| {
            let (usage, started_at) = (
                Some(measure(leftovers::pid_of(container)?)?),
                container.running()?.started_at,
            );
            Some(ContainerStats {
                uid: pod.uid.clone(),
                name: container.name.clone(),
                started_at,
                usage,
            })
        });
    StatsResponse {
        node: machine(),
        containers: containers.collect(),
    }
}
