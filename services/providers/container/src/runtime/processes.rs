//! Which processes are which container's.
//!
//! Mostly they are those that descend from its command or its execs. Where containers share a PID
//! namespace, an orphan passes to another container's process, and only its root file system still
//! says whose it is.

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::MetadataExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use farnode_pod_runner::machine::{ProcessInfo, ProcessTree};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use super::{memory, reaper::Child};

/// How long killed processes get to end, before they are looked for again.
const KILL_POLL: Duration = Duration::from_millis(20);

/// One run of a container.
pub struct ContainerProcesses {
    /// The process of its command.
    pub init: Child,
    pub execs: Mutex<Vec<Child>>,
    /// The device number of its root file system, which no other run has.
    pub root_device: u64,
    /// It is in another's PID namespace, so its command's end does not end the rest.
    pub has_joined: bool,
    pub was_out_of_memory: AtomicBool,
}

impl ContainerProcesses {
    /// Kills the container, as the kernel would for its cgroup.
    pub fn kill_for_memory(&self) {
        if !self.init.has_exited() {
            self.was_out_of_memory.store(true, Ordering::Relaxed);
            self.init.signal(Signal::KILL);
        }
    }

    fn descendants<'a>(&self, tree: &'a ProcessTree) -> Vec<&'a ProcessInfo> {
        let execs = self.execs.lock();
        let living = execs
            .iter()
            .chain([&self.init])
            .filter(|child| !child.has_exited());
        living.flat_map(|child| tree.family(child.pid)).collect()
    }
}

/// The runs of a pod's containers, by their containers' names.
#[derive(Default)]
pub struct PodProcesses(Mutex<HashMap<String, Arc<ContainerProcesses>>>);

impl PodProcesses {
    pub fn add(&self, name: &str, run: Arc<ContainerProcesses>) {
        self.0.lock().insert(name.to_owned(), run);
    }

    pub fn get(&self, name: &str) -> Option<Arc<ContainerProcesses>> {
        self.0.lock().get(name).cloned()
    }

    /// Kills every process of the container's run, and returns once none is left.
    pub async fn end(&self, name: &str) {
        let Some(run) = self.get(name) else {
            return;
        };
        run.init.signal(Signal::KILL);
        run.init.wait().await;
        if run.has_joined {
            self.kill_members(&run).await;
        }
        self.0.lock().remove(name);
    }

    async fn kill_members(&self, run: &ContainerProcesses) {
        loop {
            let left = self.pids_of(run);
            if left.is_empty() {
                return;
            }
            for pid in left {
                let _ = kill_process(pid, Signal::KILL);
            }
            tokio::time::sleep(KILL_POLL).await;
        }
    }

    /// The processes of one run.
    pub fn members<'a>(
        &self,
        run: &ContainerProcesses,
        tree: &'a ProcessTree,
    ) -> Vec<&'a ProcessInfo> {
        let runs = self.0.lock();
        let mut members = run.descendants(tree);
        if !runs.values().any(|other| other.has_joined) {
            return members;
        }

        // A descendant with a root of its own making stays. The others are found by their root.
        let is_of_a_run = |device| runs.values().any(|other| other.root_device == device);
        members.retain(|process| root_device(process.pid).is_some_and(|root| !is_of_a_run(root)));
        let all = tree.all();
        members.extend(all.filter(|process| root_device(process.pid) == Some(run.root_device)));
        members
    }

    pub fn pids_of(&self, run: &ContainerProcesses) -> Vec<Pid> {
        let tree = ProcessTree::read();
        let members = self.members(run, &tree);
        members.iter().map(|process| process.pid).collect()
    }

    /// Holds the containers together to a limit, by killing the one that uses most. Never returns.
    pub async fn keep_below<T>(&self, limit: u64) -> T {
        let runs = || Vec::from_iter(self.0.lock().values().cloned());
        loop {
            let all = || runs().iter().flat_map(|run| self.pids_of(run)).collect();
            memory::until_above(limit, all).await;
            let used = |run: &Arc<ContainerProcesses>| memory::used_by(&self.pids_of(run));
            if let Some(largest) = runs().into_iter().max_by_key(used) {
                largest.kill_for_memory();
                largest.init.wait().await;
            }
        }
    }
}

/// `None` for a process that has ended, even if it has not been reaped.
fn root_device(pid: Pid) -> Option<u64> {
    Some(fs::metadata(format!("/proc/{pid}/root")).ok()?.dev())
}
