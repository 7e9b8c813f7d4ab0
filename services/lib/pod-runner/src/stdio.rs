//! The standard streams of a container's processes.

use std::{fs::File, io, os::fd::OwnedFd};

use tokio::net::unix::pipe;

/// Which standard streams a process gets.
#[derive(Clone, Copy, Default)]
pub struct Wiring {
    /// Its input stays open. Otherwise it reads /dev/null.
    pub stdin: bool,
    /// One terminal serves as its input, output and error stream.
    pub terminal: bool,
}

/// Our ends of a process's standard streams.
pub struct StreamEnds {
    pub(crate) stdin: Option<pipe::Sender>,
    pub(crate) stdout: pipe::Receiver,
    pub(crate) stderr: Option<pipe::Receiver>,
}

impl StreamEnds {
    /// Makes pipes. Returns our ends, and the process's input, output and error stream. Unless
    /// `with_stdin` is set, that input is /dev/null.
    pub fn pipes(with_stdin: bool) -> io::Result<(Self, [OwnedFd; 3])> {
        let (their_stdout, stdout) = pipe::pipe()?;
        let (their_stderr, stderr) = pipe::pipe()?;
        let mut ours = Self {
            stdin: None,
            stdout,
            stderr: Some(stderr),
        };
        let their_stdin = if with_stdin {
            let (stdin, theirs) = pipe::pipe()?;
            ours.stdin = Some(stdin);
            theirs.into_blocking_fd()?
        } else {
            File::open("/dev/null")?.into()
        };
        let theirs = [
            their_stdin,
            their_stdout.into_blocking_fd()?,
            their_stderr.into_blocking_fd()?,
        ];
        Ok((ours, theirs))
    }

    /// The streams of a process whose terminal has this master side.
    pub fn terminal(master: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&master, true)?;
        Ok(Self {
            stdin: Some(pipe::Sender::from_owned_fd_unchecked(master.try_clone()?)?),
            stdout: pipe::Receiver::from_owned_fd_unchecked(master)?,
            stderr: None,
        })
    }
}
