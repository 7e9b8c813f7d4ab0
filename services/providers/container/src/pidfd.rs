//! Waits for the end of a process that is not our child.
//!
//! A closed socket or a free lock does not show that: a process gives those up before it ends, and
//! the first process of a PID namespace ends the others only afterwards.

use std::{io, os::fd::OwnedFd, time::Duration};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};
use tokio::{net::UnixStream, time::sleep};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A handle on one process. It never comes to mean another that is given the same ID.
pub struct Pidfd(OwnedFd);

impl Pidfd {
    /// `None` if the process has gone already.
    pub fn open(pid: Pid) -> io::Result<Option<Self>> {
        match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(fd) => Ok(Some(Self(fd))),
            Err(Errno::SRCH) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Sends SIGKILL, and returns once the process has ended.
    pub async fn kill(&self) -> io::Result<()> {
        match pidfd_send_signal(&self.0, Signal::KILL) {
            Ok(()) | Err(Errno::SRCH) => self.ended().await,
            Err(error) => Err(error.into()),
        }
    }

    /// Returns once every thread of the process has ended.
    pub async fn ended(&self) -> io::Result<()> {
        let no_wait = Timespec::default();
        while poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&no_wait))? == 0 {
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

/// The process that made the listener to which `socket` is connected.
pub fn listener_pid(socket: &UnixStream) -> io::Result<Pid> {
    let pid = socket.peer_cred()?.pid().and_then(Pid::from_raw);
    pid.ok_or_else(|| io::Error::other("the node's processes run in another PID namespace"))
}

#[cfg(test)]
mod tests {
    use std::{
        io::Read,
        process::{Command, Stdio},
    };

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_process_that_has_closed_its_files_has_not_ended() {
        let mut child = Command::new("sh")
            .args(["-c", "exec >&-; read line"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let pid = Pid::from_child(&child);
        let process = Pidfd::open(pid).unwrap().unwrap();
        let mut output = child.stdout.take().unwrap();
        output.read_to_end(&mut Vec::new()).unwrap();
        assert!(process.ended().now_or_never().is_none());

        process.kill().await.unwrap();
        assert!(child.try_wait().unwrap().is_some());
        assert!(Pidfd::open(pid).unwrap().is_none());
    }
}
