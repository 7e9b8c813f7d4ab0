//! What a supervisor and a container's init say to each other.
//!
//! For each process, the supervisor sends the init four descriptors: a socket, and the standard
//! streams. On that socket it then sends a [`Spawn`], reads [`Reply`]s, and may send [`TERM`] or
//! [`KILL`]. Closing the socket kills the process's group, unless the process has exited.

use std::{io, os::fd::OwnedFd, path::PathBuf};

use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use crate::ownership::User;

/// The byte that has the process's group sent its stop signal.
pub const TERM: u8 = b't';

/// The byte that has it sent SIGKILL.
pub const KILL: u8 = b'k';

/// The request to start a process, as one line of JSON. A supervisor can be older than the init
/// that it starts, so fields may only be added.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Spawn {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Its variables.
    pub env: Vec<(String, String)>,
    /// They are added to the init's own.
    pub inherits_env: bool,
    /// Where it starts.
    pub directory: PathBuf,
    /// Whom it runs as, if not the init's user.
    pub user: Option<User>,
    /// What is to be done first.
    pub setup: ContainerSetup,
    /// Its standard input is a terminal, which is to be its controlling one.
    pub terminal: bool,
    /// The name of the signal that asks it to end. Empty means SIGTERM.
    pub stop_signal: String,
}

/// What an init does before it starts a container's command, for a sandbox that does not.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerSetup {
    /// Mounts to check. A sandbox that mounts by path follows any link that a pod has just planted.
    pub mounts: Vec<ExpectedMount>,
    /// Symbolic links to make, each with its target.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// A directory to make, if it is missing.
    pub directory: Option<PathBuf>,
}

/// The file that must be at a path of the container.
#[derive(Clone, Serialize, Deserialize)]
pub struct ExpectedMount {
    /// The path in the container.
    pub path: PathBuf,
    /// The file's device.
    pub device: u64,
    /// Its inode.
    pub inode: u64,
}

/// What the init reports, as one line of JSON each: either `Failed`, or the others in their order.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The process could not be started, for this reason.
    Failed(String),
    /// It has this PID, in the init's namespace.
    Started(i32),
    /// It has ended with this exit code, or 128 plus its signal.
    Exited(i32),
    /// No process of its group is left.
    GroupGone,
}

/// Makes one end of a socket pair ready for async use.
pub fn async_socket(socket: OwnedFd) -> io::Result<UnixStream> {
    let socket = std::os::unix::net::UnixStream::from(socket);
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}
