//! One run of a container: its init, and the processes that are started through it.

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::fchown, net::UnixStream},
    },
    path::{Path, PathBuf},
    process::Stdio,
};

use farnode_core::text::one_line;
use farnode_provider_kit::async_trait;
use rustix::{
    fs::{Mode, OFlags},
    io::{FdFlags, fcntl_setfd},
    process::{Pid, Signal, kill_process},
    pty::{self, OpenptFlags},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines},
    net::unix::{OwnedReadHalf, OwnedWriteHalf},
    process::{Child, Command},
    sync::Mutex,
};

use super::{
    members::SandboxMembers,
    protocol::{ContainerSetup, KILL, Reply, Spawn, TERM, async_socket},
};
use crate::{
    descriptors,
    runtime::{ExitWatcher, Process, Sandbox, Signals},
    stdio::{StreamEnds, Wiring},
};

/// How much of the error output of the sandbox or the init is read.
const MAX_ERROR_BYTES: u64 = 4096;

/// The supervisor's end of a container's init.
pub struct Init {
    /// The init, or the sandbox's program around it.
    child: Mutex<Child>,
    /// That child's ID.
    pub pid: Pid,
    socket: UnixStream,
    /// What every process of the run is started with, but for its command and its terminal.
    template: Spawn,
    termination_log: PathBuf,
    /// Set for a sandbox that is among another's processes.
    members: Option<SandboxMembers>,
}

/// Has the init signal one process.
struct InitSignals(OwnedWriteHalf);

/// Reads what the init reports of that process.
struct InitReplies(Lines<BufReader<OwnedReadHalf>>);

impl Init {
    /// `command` runs the init where the container is to be.
    pub fn start(
        mut command: Command,
        template: Spawn,
        termination_log: PathBuf,
    ) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let child = command
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let pid = child
            .id()
            .and_then(|pid| Pid::from_raw(pid.try_into().ok()?))
            .ok_or(io::ErrorKind::NotFound)?;
        Ok(Self {
            child: child.into(),
            pid,
            socket,
            template,
            termination_log,
            members: None,
        })
    }

    /// Starts the container's own command, and returns it with its ID in the init's namespace.
    /// After an error, nothing of the container is left.
    pub async fn start_command(
        &self,
        command: Vec<String>,
        wiring: Wiring,
        setup: ContainerSetup,
    ) -> io::Result<(Process, Pid)> {
        let error = match self.spawn(command, wiring, setup).await {
            Ok(spawned) => return Ok(spawned),
            Err(error) => error,
        };
        // If the sandbox or the init has said why it failed, that is the better error.
        let last_output = self.shut_down().await;
        Err(last_output.map_or(error, io::Error::other))
    }

    async fn spawn(
        &self,
        command: Vec<String>,
        wiring: Wiring,
        setup: ContainerSetup,
    ) -> io::Result<(Process, Pid)> {
        let (streams, ends) = if wiring.terminal {
            terminal()?
        } else {
            StreamEnds::pipes(wiring.stdin)?
        };
        // The pod's user must own the streams, or it could not open /dev/stdout. An input that is
        // closed can be the machine's /dev/null, which has to keep its owner.
        if let Some(user) = self.template.user {
            let owned = if wiring.stdin { &ends[..] } else { &ends[1..] };
            for end in owned {
                fchown(end, Some(user.uid), None)?;
            }
        }

        let (ours, theirs) = UnixStream::pair()?;
        let (replies, mut orders) = async_socket(ours.into())?.into_split();
        let mut replies = InitReplies(BufReader::new(replies).lines());
        // If the init has gone, the reading of its reply below says so.
        if self.hand_over(theirs.into(), ends).is_ok() {
            let request = Spawn {
                command,
                terminal: wiring.terminal,
                setup,
                ..self.template.clone()
            };
            let line = format!("{}\n", serde_json::to_string(&request)?);
            let _ = orders.write_all(line.as_bytes()).await;
        }

        let pid = match replies.next().await {
            Some(Reply::Started(pid)) => Pid::from_raw(pid).unwrap_or(self.pid),
            Some(Reply::Failed(why)) => {
                return Err(io::Error::other(format!("cannot run the command: {why}")));
            }
            _ => return Err(io::Error::other("the container is not running")),
        };
        let process = Process {
            signals: Box::new(InitSignals(orders)),
            exit: Box::new(replies),
            streams,
        };
        Ok((process, pid))
    }

    /// Returns once the init runs, and so its sandbox is complete.
    pub async fn until_ready(&self) -> io::Result<()> {
        // Only the init can refuse an empty command.
        let _ = self.exec(Vec::new(), Wiring::default()).await;
        if self.child.lock().await.try_wait()?.is_none() {
            return Ok(());
        }
        let why = self.shut_down().await;
        Err(io::Error::other(
            why.unwrap_or("its sandbox ended".to_owned()),
        ))
    }

    /// For a sandbox that is among another's processes: sees to it that its own end with the run,
    /// even if the init is killed.
    pub async fn track_members(&mut self) -> io::Result<()> {
        self.until_ready().await?;
        self.members = Some(SandboxMembers::of(self.pid)?);
        Ok(())
    }

    fn hand_over(&self, socket: OwnedFd, [stdin, stdout, stderr]: [OwnedFd; 3]) -> io::Result<()> {
        let all = [&socket, &stdin, &stdout, &stderr].map(AsFd::as_fd);
        descriptors::send(&self.socket, &all)
    }

    /// Kills every process of the container, and waits until none is left. Returns the error output
    /// of the sandbox or the init, if there is any.
    async fn shut_down(&self) -> Option<String> {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let mut child = self.child.lock().await;
        // A pod without a sandbox can stop its init, which then does not hear the hang-up.
        if child.id().is_some() {
            let _ = kill_process(self.pid, Signal::CONT);
        }

        let mut output = String::new();
        if let Some(stderr) = child.stderr.take() {
            let _ = stderr
                .take(MAX_ERROR_BYTES)
                .read_to_string(&mut output)
                .await;
        }
        let _ = child.wait().await;
        if let Some(members) = &self.members {
            let _ = members.kill().await;
        }

        let line = one_line(&output);
        if line.is_empty() { None } else { Some(line) }
    }
}

#[async_trait]
impl Sandbox for Init {
    async fn exec(&self, command: Vec<String>, wiring: Wiring) -> io::Result<Process> {
        let (process, _pid) = self
            .spawn(command, wiring, ContainerSetup::default())
            .await?;
        Ok(process)
    }

    async fn close(&self) {
        self.shut_down().await;
    }

    fn termination_log(&self) -> &Path {
        &self.termination_log
    }
}

/// Our ends of a new terminal, and the process's.
fn terminal() -> io::Result<(StreamEnds, [OwnedFd; 3])> {
    let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    fcntl_setfd(&master, FdFlags::CLOEXEC)?;
    pty::grantpt(&master)?;
    pty::unlockpt(&master)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let end = rustix::fs::open(pty::ptsname(&master, Vec::new())?, flags, Mode::empty())?;
    let ours = StreamEnds::terminal(master)?;
    let theirs = [end.try_clone()?, end.try_clone()?, end];
    Ok((ours, theirs))
}

#[async_trait]
impl Signals for InitSignals {
    async fn terminate(&mut self) {
        let _ = self.0.write_u8(TERM).await;
    }

    async fn kill(&mut self) {
        let _ = self.0.write_u8(KILL).await;
    }
}

impl InitReplies {
    /// The next reply, or `None` if the init has gone.
    async fn next(&mut self) -> Option<Reply> {
        let line = self.0.next_line().await.ok()??;
        serde_json::from_str(&line).ok()
    }
}

#[async_trait]
impl ExitWatcher for InitReplies {
    async fn code(&mut self) -> i32 {
        match self.next().await {
            Some(Reply::Exited(code)) => code,
            // The init has gone without telling, so the process was killed.
            _ => 137,
        }
    }

    async fn group_gone(&mut self) {
        self.next().await;
    }
}
