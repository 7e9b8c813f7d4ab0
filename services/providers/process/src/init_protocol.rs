//! What a supervisor and a container's init say to each other.
//!
//! For each process, the supervisor sends the init four descriptors: a socket, and the standard
//! streams. On that socket it then sends a [`Spawn`], reads [`Reply`]s, and may send [`TERM`] or
//! [`KILL`]. Closing the socket kills the process's group, unless the process has exited.

use std::{io, os::fd::OwnedFd, path::PathBuf};

use farnode_pod_runner::volumes::User;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

/// The byte that has the process's group sent its stop signal.
pub const TERM: u8 = b't';

/// The byte that has it sent SIGKILL.
pub const KILL: u8 = b'k';

/// The request to start a process, as one line of JSON. A supervisor can be older than the init
/// that it starts, so fields may only be added.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Spawn {
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    pub directory: PathBuf,
    pub user: Option<User>,
    /// Its standard input is a terminal, which is to be its controlling one.
    pub terminal: bool,
    /// The name of the signal that asks it to end. Empty means SIGTERM.
    pub stop_signal: String,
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
