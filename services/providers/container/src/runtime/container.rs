//! A running container: exec, its use of CPU and memory, and its end.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use farnode_pod_runner::{
    machine::{self, ProcessInfo, ProcessTree},
    runtime::{Process, Sandbox},
    stdio::Wiring,
};
use farnode_proto::provider::Usage;
use farnode_provider_kit::async_trait;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal};
use tokio_util::task::AbortOnDropHandle;

use super::{memory, reaper::Child, runc::Runc};

/// One run of a container, from its start until it is closed.
pub struct RunningContainer {
    runc: Arc<Runc>,
    processes: Arc<ContainerProcesses>,
    termination_log: PathBuf,
    _memory_watch: Option<AbortOnDropHandle<()>>,
}

/// The supervisor's children in a container. Every other process there descends from one of them.
struct ContainerProcesses {
    /// The container's PID 1. When it ends, the kernel kills all the others.
    init: Child,
    execs: Mutex<Vec<Child>>,
    was_out_of_memory: AtomicBool,
    /// The most CPU time that has been reported. The sum over live processes can fall below it,
    /// since an exec's time is no longer counted once it ends.
    reported_ticks: Mutex<u64>,
}

impl ContainerProcesses {
    fn all<'a>(&self, tree: &'a ProcessTree) -> Vec<&'a ProcessInfo> {
        let execs = self.execs.lock();
        let living = execs
            .iter()
            .chain([&self.init])
            .filter(|child| !child.has_exited());
        living.flat_map(|child| tree.family(child.pid)).collect()
    }

    fn pids(&self) -> Vec<Pid> {
        self.all(&ProcessTree::read())
            .iter()
            .map(|process| process.pid)
            .collect()
    }

    /// Kills the container once its processes use more memory than `limit`.
    async fn kill_above(self: Arc<Self>, limit: u64) {
        memory::until_above(limit, || self.pids()).await;
        if !self.init.has_exited() {
            self.was_out_of_memory.store(true, Ordering::Relaxed);
            self.init.signal(Signal::KILL);
        }
    }
}

impl RunningContainer {
    pub fn new(
        runc: Runc,
        init: Child,
        termination_log: PathBuf,
        memory_limit: Option<u64>,
    ) -> Self {
        let processes = Arc::new(ContainerProcesses {
            init,
            execs: Mutex::default(),
            was_out_of_memory: AtomicBool::new(false),
            reported_ticks: Mutex::new(0),
        });
        let watch = memory_limit.map(|limit| tokio::spawn(processes.clone().kill_above(limit)));
        Self {
            runc: Arc::new(runc),
            processes,
            termination_log,
            _memory_watch: watch.map(AbortOnDropHandle::new),
        }
    }
}

#[async_trait]
impl Sandbox for RunningContainer {
    async fn exec(&self, command: Vec<String>, wiring: Wiring) -> io::Result<Process> {
        let runc = self.runc.clone();
        let processes = self.processes.clone();
        // This runs in a task of its own. If the caller leaves while runc is at work, the new
        // process is then still adopted, and is killed when the task's result is dropped.
        let start = tokio::spawn(async move {
            let (child, streams) = runc.exec(&command, wiring).await?;
            let mut execs = processes.execs.lock();
            execs.retain(|earlier| !earlier.has_exited());
            execs.push(child.clone());
            Ok(child.into_process(streams, Signal::TERM))
        });
        start.await?
    }

    async fn close(&self) {
        self.processes.init.signal(Signal::KILL);
        self.processes.init.wait().await;
        self.runc.delete().await;
        self.runc.bundle.release();
    }

    fn termination_log(&self) -> &Path {
        &self.termination_log
    }

    fn termination_reason(&self) -> Option<&'static str> {
        let was_killed = self.processes.init.exit_code() == Some(128 + Signal::KILL.as_raw());
        if was_killed && self.processes.was_out_of_memory.load(Ordering::Relaxed) {
            Some("OOMKilled")
        } else {
            None
        }
    }

    fn usage(&self) -> Option<Usage> {
        let tree = ProcessTree::read();
        let processes = self.processes.all(&tree);
        let ticks: u64 = processes
            .iter()
            .map(|process| process.own_ticks + process.reaped_ticks)
            .sum();
        let memory = processes
            .iter()
            .map(|process| memory::proportional(process.pid))
            .sum();

        // metrics-server discards a counter that falls.
        let mut reported = self.processes.reported_ticks.lock();
        *reported = ticks.max(*reported);
        Some(machine::usage(*reported, memory))
    }
}
