//! A container's init: the parent of its command, and of its hooks, probes and execs.
//!
//! It lives inside the sandbox, so that all of these see the same. When its supervisor hangs up or dies, it kills
//! every process that descends from it.
//!
//! For each process the supervisor sends it four descriptors: a socket, and the standard streams. On that socket it
//! then sends a [`Spawn`], reads [`Reply`]s, and may send [`TERM`]. Closing it kills the process's group.

use std::{
    cell::RefCell,
    collections::HashMap,
    io::{self, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::PathBuf,
    process::Command,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use rustix::{
    io::{FdFlags, fcntl_setfd},
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg},
    process::{
        Pid, Signal, WaitOptions, kill_process, kill_process_group, test_kill_process_group,
    },
};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest},
    net::UnixStream,
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use crate::{host, isolation::User};

/// The hidden subcommand of the farnode binary that runs [`run`].
pub const SUBCOMMAND: &str = "container-init";

pub(crate) const TERM: u8 = b't';
pub(crate) const KILL: u8 = b'k';

/// One line of JSON. A supervisor can be older than the init that it starts, so fields may only be added.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Spawn {
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    pub directory: PathBuf,
    pub user: Option<User>,
    /// Its standard input is a terminal, which is to be its controlling one.
    pub terminal: bool,
}

/// One line of JSON each, in this order.
#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Failed(String),
    Started(i32),
    Exited(i32),
    GroupGone,
}

type Exits = RefCell<HashMap<Pid, oneshot::Sender<i32>>>;

pub(crate) fn stream(socket: OwnedFd) -> io::Result<UnixStream> {
    let socket = std::os::unix::net::UnixStream::from(socket);
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

/// Must run on one thread: reaping and spawning may not overlap.
pub async fn run() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let supervisor = stream(io::stdin().as_fd().try_clone_to_owned()?)?;
    let (mut child_ended, exits) = (signal(SignalKind::child())?, Exits::default());
    let mut processes = FuturesUnordered::new();
    loop {
        tokio::select! {
            received = supervisor.async_io(Interest::READABLE, || receive(&supervisor)) => match received {
                Ok(Some(descriptors)) => processes.extend(descriptors.try_into().map(|descriptors| attend(descriptors, &exits))),
                Ok(None) | Err(_) => break,
            },
            Some(_) = processes.next() => {}
            _ = child_ended.recv() => reap(&exits),
        }
    }

    // Orphans become our children, so killing children until none is left gets those that left their group too.
    let mut doomed: Vec<Pid> = exits.borrow().keys().copied().collect();
    loop {
        doomed.extend(
            host::processes()
                .filter(|process| process.parent == Some(rustix::process::getpid()))
                .map(|process| process.pid),
        );
        if doomed.is_empty() {
            return Ok(());
        }
        for pid in doomed.drain(..) {
            let _ = (
                kill_process_group(pid, Signal::KILL),
                kill_process(pid, Signal::KILL),
            );
        }
        let _ = tokio::time::timeout(Duration::from_millis(100), child_ended.recv()).await;
        reap(&exits);
    }
}

/// `None` once the supervisor has hung up.
fn receive(socket: &UnixStream) -> io::Result<Option<Vec<OwnedFd>>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    if recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        RecvFlags::empty(),
    )?
    .bytes
        == 0
    {
        return Ok(None);
    }
    let rights = control.drain().filter_map(|message| {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            Some(rights)
        } else {
            None
        }
    });
    rights
        .flatten()
        .map(|descriptor| Ok(fcntl_setfd(&descriptor, FdFlags::CLOEXEC).map(|()| descriptor)?))
        .collect::<io::Result<_>>()
        .map(Some)
}

fn reap(exits: &Exits) {
    while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
        let code = status
            .exit_status()
            .or(status.terminating_signal().map(|signal| 128 + signal));
        let _ = exits
            .borrow_mut()
            .remove(&pid)
            .map(|waiter| waiter.send(code.unwrap_or(255)));
    }
}

/// Starts one process, and reports on it until the supervisor closes its socket.
async fn attend([socket, streams @ ..]: [OwnedFd; 4], exits: &Exits) -> io::Result<()> {
    let (orders, mut replies) = stream(socket)?.into_split();
    let (mut orders, mut line) = (BufReader::new(orders), String::new());
    let mut reply = async |reply: Reply| {
        replies
            .write_all(format!("{}\n", serde_json::json!(reply)).as_bytes())
            .await
    };
    orders.read_line(&mut line).await?;
    let pid = match spawn(serde_json::from_str(&line)?, streams) {
        Ok(pid) => pid,
        Err(error) => return reply(Reply::Failed(error.to_string())).await,
    };
    let (exited, exit) = oneshot::channel();
    exits.borrow_mut().insert(pid, exited);

    let report = async {
        reply(Reply::Started(pid.as_raw_pid())).await?;
        reply(Reply::Exited(exit.await.unwrap_or(255))).await?;
        while test_kill_process_group(pid).is_ok() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        reply(Reply::GroupGone).await
    };
    let obey = async {
        while let Ok(order) = orders.read_u8().await {
            let _ = kill_process_group(
                pid,
                if order == TERM {
                    Signal::TERM
                } else {
                    Signal::KILL
                },
            );
        }
    };
    tokio::select! {
        _ = report => {}
        () = obey => {}
    }
    // What a finished command left in the background stays, as it would in a container.
    if exits.borrow().contains_key(&pid) {
        kill_process_group(pid, Signal::KILL)?;
    }
    Ok(())
}

#[allow(unsafe_code)]
fn spawn(request: Spawn, [stdin, stdout, stderr]: [OwnedFd; 3]) -> io::Result<Pid> {
    // Before the user changes, since the path to it may be closed to that user.
    std::env::set_current_dir(&request.directory).map_err(|error| {
        io::Error::other(format!(
            "its working directory {}: {error}",
            request.directory.display()
        ))
    })?;
    let (program, args) = request
        .command
        .split_first()
        .ok_or_else(|| io::Error::other("the command is empty"))?;
    let mut command = Command::new(program);
    command
        .args(args)
        .env_clear()
        .envs(request.env)
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr);
    if let Some(User { uid, gid }) = request.user {
        command.uid(uid).gid(gid);
    }
    let own_session = move || {
        rustix::process::setsid()?;
        if request.terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        Ok(())
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    let child = unsafe { command.pre_exec(own_session) }.spawn()?;
    Ok(Pid::from_child(&child))
}
