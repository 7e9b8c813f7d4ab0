//! Lets one sandbox see the processes of another.

use std::{
    fs::{self, File},
    io,
};

use farnode_pod_runner::init::init_of;
use rustix::process::Pid;

/// The namespaces that bubblewrap needs to put a sandbox among another's processes.
pub struct JoinedNamespaces {
    pub processes: File,
    /// `None` if the sandbox is in our own user namespace, as it is for root.
    pub users: Option<UserNamespaces>,
}

/// bubblewrap sets an unprivileged sandbox up in one user namespace, and runs it in a second.
pub struct UserNamespaces {
    pub for_setup: File,
    pub for_running: File,
}

impl JoinedNamespaces {
    /// Those of the sandbox that this bubblewrap has made.
    pub fn of(bubblewrap: Pid) -> io::Result<Self> {
        let init = init_of(bubblewrap)?;
        let processes = File::open(format!("/proc/{init}/ns/pid"))?;

        let path = format!("/proc/{init}/ns/user");
        let mut users = None;
        if fs::read_link(&path)? != fs::read_link("/proc/self/ns/user")? {
            users = Some(UserNamespaces {
                for_setup: owner_of(&processes)?,
                for_running: File::open(path)?,
            });
        }
        Ok(Self { processes, users })
    }
}

/// The user namespace that owns a namespace. See ioctl_nsfs(2).
#[allow(unsafe_code)]
fn owner_of(namespace: &File) -> io::Result<File> {
    use std::os::fd::{AsRawFd, FromRawFd};

    const NS_GET_USERNS: u16 = 0xb701;
    // SAFETY: the request takes no argument, and its result is a new descriptor that nothing owns.
    unsafe {
        match libc::ioctl(namespace.as_raw_fd(), NS_GET_USERNS.into()) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(File::from_raw_fd(descriptor)),
        }
    }
}
