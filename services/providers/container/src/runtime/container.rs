//! A running container: exec, its use of CPU and memory, and its end.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering},
};

use farnode_core::text::byte_size;
use farnode_pod_runner::{
    machine::{self, ProcessTree},
    runtime::{Process, Sandbox},
    stdio::Wiring,
};
use farnode_proto::provider::{Container, Usage};
use farnode_provider_kit::async_trait;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio_util::task::AbortOnDropHandle;

use super::{context::RuncPodContext, memory, processes::ContainerProcesses, runc::Runc};

/// One run of a container, from its start until it is closed.
pub struct RunningContainer {
    context: Arc<RuncPodContext>,
    name: String,
    runc: Arc<Runc>,
    processes: Arc<ContainerProcesses>,
    termination_log: PathBuf,
    /// Its limit, and the task that enforces that.
    memory_watch: Mutex<Option<(u64, AbortOnDropHandle<()>)>>,
    /// The most CPU time that has been reported. The sum over live processes can fall below it,
    /// since an exec's time is no longer counted once it ends.
    reported_ticks: Mutex<u64>,
}

impl RunningContainer {
    pub fn new(
        context: Arc<RuncPodContext>,
        spec: &Container,
        runc: Runc,
        processes: ContainerProcesses,
        termination_log: PathBuf,
    ) -> Self {
        let processes = Arc::new(processes);
        context.processes.add(&spec.name, processes.clone());
        let running = Self {
            context,
            name: spec.name.clone(),
            runc: Arc::new(runc),
            processes,
            termination_log,
            memory_watch: Mutex::default(),
            reported_ticks: Mutex::new(0),
        };
        running.set_memory_limit(memory::limit(spec));
        running
    }

    /// From now on, the container is killed once its processes use more memory than this.
    fn set_memory_limit(&self, limit: Option<u64>) {
        *self.memory_watch.lock() = limit.map(|limit| {
            let context = self.context.clone();
            let run = self.processes.clone();
            let watch = tokio::spawn(async move {
                memory::until_above(limit, || context.processes.pids_of(&run)).await;
                run.kill_for_memory();
            });
            (limit, AbortOnDropHandle::new(watch))
        });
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
        self.context.processes.end(&self.name).await;
        self.runc.delete().await;
        self.runc.bundle.release();
    }

    /// As under a kubelet, a limit is not lowered to below what is in use, since that would kill
    /// the container.
    fn resize(&self, spec: &Container) -> Result<(), String> {
        let limit = memory::limit(spec);
        if limit == self.memory_watch.lock().as_ref().map(|(limit, _)| *limit) {
            return Ok(());
        }
        let used = memory::used_by(&self.context.processes.pids_of(&self.processes));
        if let Some(limit) = limit
            && limit < used
        {
            let limit = byte_size(limit);
            return Err(format!("it uses more memory than its new limit of {limit}"));
        }
        self.set_memory_limit(limit);
        Ok(())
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
        let processes = self.context.processes.members(&self.processes, &tree);
        let ticks: u64 = processes
            .iter()
            .map(|process| process.own_ticks + process.reaped_ticks)
            .sum();
        let pids: Vec<_> = processes.iter().map(|process| process.pid).collect();

        // metrics-server discards a counter that falls.
        let mut reported = self.reported_ticks.lock();
        *reported = ticks.max(*reported);
        Some(machine::usage(*reported, memory::used_by(&pids)))
    }
}
