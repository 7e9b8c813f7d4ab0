//! One run of a container: its init, and the processes that are started through it.

use std::{
    fs::File,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::fchown, net::UnixStream},
    },
    path::PathBuf,
    process::Stdio,
};

use farnode_proto::provider::{Container, Pod};
use farnode_server::text::one_line;
use rustix::{
    fs::{Mode, OFlags},
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg},
    process::Pid,
    pty::{self, OpenptFlags},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines},
    net::unix::{OwnedReadHalf, OwnedWriteHalf, pipe},
    process::{Child, Command},
    sync::Mutex,
};

use super::{
    Context, bubblewrap,
    mounts::{Mounts, absolute, through_links},
    volumes,
};
use crate::init::{self, Reply, Spawn};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Sandbox {
    /// The init, or the bubblewrap around it.
    child: Mutex<Child>,
    pub pid: Pid,
    socket: UnixStream,
    /// All but the command.
    template: Spawn,
    pub termination_log: PathBuf,
}

/// Which standard streams a process gets.
#[derive(Clone, Copy, Default)]
pub struct Wiring {
    pub stdin: bool,
    /// One terminal for all three.
    pub terminal: bool,
}

/// Our ends of a process's standard streams.
pub struct Streams {
    pub stdin: Option<pipe::Sender>,
    pub stdout: pipe::Receiver,
    pub stderr: Option<pipe::Receiver>,
}

/// Dropping it kills the process's group, unless the process has exited.
pub struct Process {
    /// In the sandbox's PID namespace.
    pub pid: i32,
    pub signals: Signals,
    pub fate: Fate,
}

pub struct Signals(OwnedWriteHalf);

pub struct Fate(Lines<BufReader<OwnedReadHalf>>);

impl Sandbox {
    pub fn start(context: &Context, pod: &Pod, spec: &Container) -> io::Result<Self> {
        let (settings, user) = (&context.settings, context.settings.isolation.user);
        volumes::write_all(&context.dir.volumes(), &pod.volumes, user)?;
        let mut mounts = Mounts::prepare(&context.dir, pod, spec, settings)?;
        let wanted = Some(&spec.working_dir)
            .filter(|dir| !dir.is_empty())
            .map(|dir| absolute(dir));
        let hostname = if pod.hostname.is_empty() {
            &pod.uid
        } else {
            &pod.hostname
        };
        let (mut command, home, root, directory) = match &settings.isolation.bubblewrap {
            Some(program) => {
                mounts.make_mount_points(user)?;
                let directory =
                    wanted.map_or_else(|| bubblewrap::HOME.into(), |dir| through_links(&dir));
                mounts.make_working_dir(&directory, user)?;
                (
                    bubblewrap::command(program, settings, hostname, &mounts, &directory)?,
                    bubblewrap::HOME.into(),
                    PathBuf::new(),
                    directory,
                )
            }
            None => {
                mounts.make_links(user)?;
                wanted
                    .iter()
                    .try_for_each(|dir| mounts.make_working_dir(dir, user))?;
                // A volume's directory if it is one, else the machine's, else the container's home.
                let in_root = wanted
                    .as_ref()
                    .and_then(|dir| Some(mounts.root.join(dir.strip_prefix("/").ok()?)));
                let directory = [in_root, wanted]
                    .into_iter()
                    .flatten()
                    .find(|dir| dir.is_dir())
                    .unwrap_or_else(|| mounts.home.clone());
                (
                    Command::new(&settings.program),
                    mounts.home.clone(),
                    mounts.root.clone(),
                    directory,
                )
            }
        };
        let (socket, theirs) = UnixStream::pair()?;
        command
            .arg(init::SUBCOMMAND)
            .env_clear()
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        let child = command.spawn()?;
        let pid = child
            .id()
            .and_then(|pid| Pid::from_raw(pid.try_into().ok()?))
            .ok_or(io::ErrorKind::NotFound)?;

        let defaults = [
            ("PATH", DEFAULT_PATH.into()),
            ("HOME", home.to_string_lossy()),
            ("HOSTNAME", hostname.into()),
            ("FARNODE_ROOT", root.to_string_lossy()),
        ];
        let own = spec.env.iter().map(|variable| {
            (
                variable.name.clone(),
                pod.complete(&variable.value, &settings.ips),
            )
        });
        let env = defaults
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value.into_owned()))
            .chain(own)
            .collect();
        let template = Spawn {
            env,
            directory,
            user,
            ..Default::default()
        };
        Ok(Self {
            child: child.into(),
            pid,
            socket,
            template,
            termination_log: mounts.termination_log,
        })
    }

    pub async fn spawn(
        &self,
        command: Vec<String>,
        wiring: Wiring,
    ) -> io::Result<(Process, Streams)> {
        let (streams, ends) = wire(wiring)?;
        // Or it could not open /dev/stdout.
        if let Some(user) = self.template.user {
            ends.iter()
                .skip(usize::from(!wiring.stdin))
                .try_for_each(|end| fchown(end, Some(user.uid), None))?;
        }
        let (ours, theirs) = UnixStream::pair()?;
        let (replies, mut orders) = init::stream(ours.into())?.into_split();
        let mut fate = Fate(BufReader::new(replies).lines());
        if self.hand_over(theirs.into(), ends).is_ok() {
            let request = Spawn {
                command,
                terminal: wiring.terminal,
                ..self.template.clone()
            };
            let _ = orders
                .write_all(format!("{}\n", serde_json::to_string(&request)?).as_bytes())
                .await;
        }
        match fate.next().await {
            Some(Reply::Started(pid)) => Ok((
                Process {
                    pid,
                    signals: Signals(orders),
                    fate,
                },
                streams,
            )),
            Some(Reply::Failed(why)) => {
                Err(io::Error::other(format!("cannot run the command: {why}")))
            }
            _ => Err(io::Error::other("the container is not running")),
        }
    }

    fn hand_over(
        &self,
        socket: OwnedFd,
        [stdin, stdout, stderr]: [OwnedFd; 3],
    ) -> io::Result<usize> {
        let descriptors = [
            socket.as_fd(),
            stdin.as_fd(),
            stdout.as_fd(),
            stderr.as_fd(),
        ];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(sendmsg(
            &self.socket,
            &[IoSlice::new(b"s")],
            &mut control,
            SendFlags::DONTWAIT,
        )?)
    }

    /// Kills every process of the container, and waits until none is left. Returns what bubblewrap or the init
    /// had to complain of.
    pub async fn close(&self) -> String {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let (mut child, mut complaint) = (self.child.lock().await, String::new());
        // A pod without a sandbox can stop its init, which then does not hear the hang-up.
        let _ = child
            .id()
            .map(|_| rustix::process::kill_process(self.pid, rustix::process::Signal::CONT));
        if let Some(stderr) = child.stderr.take() {
            let _ = stderr.take(4096).read_to_string(&mut complaint).await;
        }
        let _ = child.wait().await;
        one_line(&complaint)
    }
}

/// Our ends, and the process's.
fn wire(wiring: Wiring) -> io::Result<(Streams, [OwnedFd; 3])> {
    if wiring.terminal {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
        rustix::io::fcntl_setfd(&master, rustix::io::FdFlags::CLOEXEC)?;
        rustix::io::ioctl_fionbio(&master, true)?;
        pty::grantpt(&master).and_then(|()| pty::unlockpt(&master))?;
        let end = rustix::fs::open(
            pty::ptsname(&master, Vec::new())?,
            OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let stdin = Some(pipe::Sender::from_owned_fd_unchecked(master.try_clone()?)?);
        return Ok((
            Streams {
                stdin,
                stdout: pipe::Receiver::from_owned_fd_unchecked(master)?,
                stderr: None,
            },
            [end.try_clone()?, end.try_clone()?, end],
        ));
    }
    let ((out_end, stdout), (err_end, stderr)) = (pipe::pipe()?, pipe::pipe()?);
    let (stdin, in_end) = match wiring.stdin.then(pipe::pipe).transpose()? {
        Some((ours, end)) => (Some(ours), end.into_blocking_fd()?),
        None => (None, File::open("/dev/null")?.into()),
    };
    Ok((
        Streams {
            stdin,
            stdout,
            stderr: Some(stderr),
        },
        [
            in_end,
            out_end.into_blocking_fd()?,
            err_end.into_blocking_fd()?,
        ],
    ))
}

impl Signals {
    pub async fn term(&mut self) {
        let _ = self.0.write_u8(init::TERM).await;
    }

    pub async fn kill(&mut self) {
        let _ = self.0.write_u8(init::KILL).await;
    }
}

impl Fate {
    async fn next(&mut self) -> Option<Reply> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }

    /// The exit code. If the init has gone without telling it, the process was killed. Safe to cancel.
    pub async fn exit(&mut self) -> i32 {
        if let Some(Reply::Exited(code)) = self.next().await {
            code
        } else {
            137
        }
    }

    /// After [`Fate::exit`]: resolves once the rest of its group has exited too.
    pub async fn group_gone(&mut self) {
        self.next().await;
    }
}
