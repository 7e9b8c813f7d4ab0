//! Starts, signals and reaps the supervisor's children.
//!
//! runc exits once it has started a process, which then passes to the supervisor, as PID 1. So all
//! waiting is done here, for any child. The supervisor has one thread that starts and reaps them,
//! and so a process's ID is never used after it was reaped.

use std::{collections::HashMap, fs::File, io, process::Command};

use farnode_pod_runner::{
    machine,
    runtime::{ExitWatcher, Process, Signals},
    stdio::StreamEnds,
};
use farnode_provider_kit::async_trait;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

/// The exit code of a process whose real one is not known.
const UNKNOWN_EXIT_CODE: i32 = 255;

/// Reaps every child of the supervisor, and passes each exit code to its [`Child`].
#[derive(Default)]
pub struct Reaper {
    watched: Mutex<HashMap<Pid, watch::Sender<Option<i32>>>>,
    /// The exit codes of processes that ended before runc had told their IDs.
    unclaimed: Mutex<HashMap<Pid, i32>>,
}

/// A child, running or ended.
#[derive(Clone)]
pub struct Child {
    pub pid: Pid,
    exit_code: watch::Receiver<Option<i32>>,
}

/// Dropping it kills the child and its group, unless the child has exited.
pub struct ChildGuard {
    pub child: Child,
    stop_signal: Signal,
}

impl Reaper {
    /// Reaps children for ever. It fails only if it cannot listen for SIGCHLD.
    pub async fn run(&self) -> io::Result<()> {
        let mut child_ended = signal(SignalKind::child())?;
        loop {
            while let Some((pid, code)) = machine::reap_child() {
                if let Some(watcher) = self.watched.lock().remove(&pid) {
                    watcher.send_replace(Some(code));
                } else {
                    self.unclaimed.lock().insert(pid, code);
                }
            }
            child_ended.recv().await;
        }
    }

    /// Starts a command, and closes our copies of its standard streams.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        Ok(self.adopt(Pid::from_child(&command.spawn()?)))
    }

    /// Watches a process that is our child, or was.
    pub fn adopt(&self, pid: Pid) -> Child {
        let earlier_exit = self.unclaimed.lock().remove(&pid);
        let (watcher, exit_code) = watch::channel(None);
        if test_kill_process(pid).is_ok() {
            self.watched.lock().insert(pid, watcher);
        } else {
            watcher.send_replace(Some(earlier_exit.unwrap_or(UNKNOWN_EXIT_CODE)));
        }
        Child { pid, exit_code }
    }
}

impl Child {
    pub fn exit_code(&self) -> Option<i32> {
        *self.exit_code.borrow()
    }

    pub fn has_exited(&self) -> bool {
        self.exit_code().is_some()
    }

    /// Does nothing once the child has exited, since its ID may be another process's by then.
    pub fn signal(&self, signal: Signal) {
        if !self.has_exited() {
            let _ = kill_process(self.pid, signal);
        }
    }

    /// The PID namespace that the child is in. It fails once the child has ended.
    pub fn pid_namespace(&self) -> io::Result<File> {
        if self.has_exited() {
            return Err(io::ErrorKind::NotFound.into());
        }
        File::open(format!("/proc/{}/ns/pid", self.pid))
    }

    /// Ties the child's life to the result.
    pub fn guard(self) -> ChildGuard {
        ChildGuard {
            child: self,
            stop_signal: Signal::TERM,
        }
    }

    /// The child as the pod runner handles it.
    pub fn into_process(self, streams: StreamEnds, stop_signal: Signal) -> Process {
        Process {
            signals: Box::new(ChildGuard {
                child: self.clone(),
                stop_signal,
            }),
            exit: Box::new(self),
            streams,
        }
    }

    /// Waits for the child's exit code.
    pub async fn wait(&self) -> i32 {
        let mut exit_code = self.exit_code.clone();
        let code = exit_code.wait_for(Option::is_some).await;
        code.ok()
            .and_then(|code| *code)
            .unwrap_or(UNKNOWN_EXIT_CODE)
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        if !self.child.has_exited() {
            let _ = kill_process_group(self.child.pid, Signal::KILL);
            self.child.signal(Signal::KILL);
        }
    }
}

#[async_trait]
impl Signals for ChildGuard {
    async fn terminate(&mut self) {
        self.child.signal(self.stop_signal);
    }

    async fn kill(&mut self) {
        self.child.signal(Signal::KILL);
    }
}

#[async_trait]
impl ExitWatcher for Child {
    async fn code(&mut self) -> i32 {
        self.wait().await
    }
}
