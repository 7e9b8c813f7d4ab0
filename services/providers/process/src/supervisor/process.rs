//! One run of a container, as a process group.

use std::{io, os::unix::process::ExitStatusExt, process::Stdio, time::Duration};

use farnode_proto::provider::{Container, ContainerStatus};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

use super::{Context, logs::Log};
use crate::{host, state::private_dir};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// How long output is still read after the exit. A process that has left the group can hold the pipes for ever.
const DRAIN: Duration = Duration::from_secs(1);

pub struct Process {
    child: Child,
    group: Group,
    log: Log,
}

#[derive(Clone, Copy)]
pub struct Group(Pid);

impl Group {
    pub fn signal(self, signal: Signal) {
        let _ = kill_process_group(self.0, signal);
    }
}

impl Process {
    pub fn start(context: &Context, spec: &Container, run: u32) -> io::Result<Self> {
        let home = context.dir.work(&spec.name);
        private_dir(&home)?;
        let log = Log::create(&context.dir.logs(&spec.name), run)?;
        let directory = home.join(&spec.working_dir);
        if !directory.is_dir() {
            return Err(io::Error::other(format!("the working directory {} does not exist", directory.display())));
        }
        let mut words = spec.command.iter().chain(&spec.args);
        let child = Command::new(words.next().ok_or(io::ErrorKind::InvalidInput)?)
            .args(words)
            .env_clear()
            .env("PATH", DEFAULT_PATH)
            .env("HOME", &home)
            .env("HOSTNAME", &context.pod.borrow().name)
            .envs(spec.env.iter().map(|variable| (&variable.name, &variable.value)))
            .current_dir(directory)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(|error| io::Error::other(format!("cannot run the container's command: {error}")))?;
        let pid = child.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?)).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self { child, group: Group(pid), log })
    }

    pub fn id(&self) -> String {
        identify(self.group.0)
    }

    pub fn group(&self) -> Group {
        self.group
    }

    /// Logs the output until the command exits, kills the rest of its group, and returns its exit code.
    pub async fn wait(mut self) -> i32 {
        let (stdout, stderr) = (self.child.stdout.take(), self.child.stderr.take());
        let mut output = std::pin::pin!(futures::future::maybe_done(async {
            tokio::join!(self.log.copy("stdout", stdout), self.log.copy("stderr", stderr));
        }));
        let exit = tokio::select! {
            exit = self.child.wait() => exit,
            () = &mut output => self.child.wait().await,
        };
        self.group.signal(Signal::KILL);
        let _ = tokio::time::timeout(DRAIN, output).await;
        exit.ok().and_then(|exit| exit.code().or(exit.signal().map(|signal| 128 + signal))).unwrap_or(255)
    }
}

/// A container ID that no other process ever has: the PID and, where the system tells them, its start time and boot.
fn identify(pid: Pid) -> String {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    match stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(19)) {
        Some(started) => format!("process://{pid}-{started}-{}", host::boot_id()),
        None => format!("process://{pid}"),
    }
}

/// Kills the group of a container whose supervisor is gone, if its PID provably is still the same process.
pub fn kill_leftover(container: &ContainerStatus) {
    let recorded = container.container_id.strip_prefix("process://").and_then(|id| id.split_once('-'));
    let pid = recorded.and_then(|(pid, _)| Pid::from_raw(pid.parse::<u32>().ok()?.try_into().ok()?));
    if let Some(pid) = pid.filter(|pid| container.running().is_some() && identify(*pid) == container.container_id) {
        Group(pid).signal(Signal::KILL);
    }
}
