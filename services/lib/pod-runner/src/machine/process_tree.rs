//! The machine's processes, from /proc.

use std::{collections::HashMap, fs};

use farnode_proto::provider::Usage;
use rustix::process::Pid;

use super::system::usage;

// Fields of /proc/PID/stat, counted from 0 after the process's name. See proc_pid_stat(5).
const PARENT: usize = 1;
const SESSION: usize = 3;
const USER_TICKS: usize = 11;
const SYSTEM_TICKS: usize = 12;
const REAPED_USER_TICKS: usize = 13;
const REAPED_SYSTEM_TICKS: usize = 14;
const START_TIME: usize = 19;
const RESIDENT_PAGES: usize = 21;

/// A process, as /proc shows it.
pub struct ProcessInfo {
    /// Its ID.
    pub pid: Pid,
    /// Its parent, or `None` if that cannot be seen.
    pub parent: Option<Pid>,
    /// When it started, in clock ticks since the boot.
    pub started: u64,
    /// The leader of its session.
    pub session: Option<Pid>,
    /// Its own CPU time, in clock ticks.
    pub own_ticks: u64,
    /// The CPU time of the children that it has waited for, in clock ticks.
    pub reaped_ticks: u64,
    /// Its resident size, what it shares with others included.
    pub resident_bytes: u64,
}

/// The process with this ID, if it can be seen.
pub fn process(pid: Pid) -> Option<ProcessInfo> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // The name is in parentheses, and can itself hold parentheses and spaces.
    let (_, after_name) = stat.rsplit_once(") ")?;
    let fields: Vec<_> = after_name.split(' ').collect();

    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    let id = |index| Pid::from_raw(number(index)?.try_into().ok()?);
    Some(ProcessInfo {
        pid,
        parent: id(PARENT),
        session: id(SESSION),
        own_ticks: number(USER_TICKS)? + number(SYSTEM_TICKS)?,
        reaped_ticks: number(REAPED_USER_TICKS)? + number(REAPED_SYSTEM_TICKS)?,
        started: number(START_TIME)?,
        resident_bytes: number(RESIDENT_PAGES)? * rustix::param::page_size() as u64,
    })
}

/// Every process that can be seen. There are none where there is no /proc.
pub fn processes() -> impl Iterator<Item = ProcessInfo> {
    let entries = fs::read_dir("/proc").into_iter().flatten();
    entries.filter_map(|entry| {
        let number = entry.ok()?.file_name().to_str()?.parse().ok()?;
        process(Pid::from_raw(number)?)
    })
}

/// Every process that could be seen at one time, with its children.
pub struct ProcessTree {
    processes: HashMap<Pid, ProcessInfo>,
    children: HashMap<Pid, Vec<Pid>>,
}

impl ProcessTree {
    /// Reads /proc.
    pub fn read() -> Self {
        let mut tree = Self {
            processes: HashMap::new(),
            children: HashMap::new(),
        };
        for process in processes() {
            if let Some(parent) = process.parent {
                tree.children.entry(parent).or_default().push(process.pid);
            }
            tree.processes.insert(process.pid, process);
        }
        tree
    }

    /// The process with this ID.
    pub fn get(&self, pid: Pid) -> Option<&ProcessInfo> {
        self.processes.get(&pid)
    }

    /// Every process, in no order.
    pub fn all(&self) -> impl Iterator<Item = &ProcessInfo> {
        self.processes.values()
    }

    /// What a container uses whose init is `root`, or is in the sandbox that `root` has made.
    pub fn usage_of_container(&self, root: &ProcessInfo) -> Usage {
        let mut ticks = 0;
        let mut memory = 0;
        for process in self.family(root.pid) {
            // The init and the sandbox share the root's session. What they use themselves is not
            // the container's, but the time of the children that they have reaped is.
            ticks += process.reaped_ticks;
            if process.session != root.session {
                ticks += process.own_ticks;
                memory += process.resident_bytes;
            }
        }
        usage(ticks, memory)
    }

    /// A process and all that descend from it. Empty if it has gone.
    pub fn family(&self, root: Pid) -> Vec<&ProcessInfo> {
        let mut family = Vec::new();
        let mut unvisited = vec![root];
        while let Some(pid) = unvisited.pop() {
            family.extend(self.get(pid));
            // /proc is not read in one instant, so a reused ID could lead back to the root.
            let children = self.children.get(&pid).into_iter().flatten();
            unvisited.extend(children.filter(|child| **child != root));
        }
        family
    }
}
