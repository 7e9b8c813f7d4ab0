//! Lets one sandbox see the processes of another.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    time::Duration,
};

use farnode_pod_runner::machine;
use rustix::process::{Pid, Signal, kill_process};

/// How long killed processes get to end, before they are looked for again.
const KILL_POLL: Duration = Duration::from_millis(20);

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

/// The processes of a sandbox that is among another's. If its init is killed, they pass to that
/// other one, and only their mount namespace still says whose they are.
pub struct SandboxMembers {
    /// While this is open, no other namespace gets its number.
    mounts: File,
}

impl SandboxMembers {
    /// Those of the sandbox that this bubblewrap has made.
    pub fn of(bubblewrap: Pid) -> io::Result<Self> {
        let mounts = File::open(format!("/proc/{}/ns/mnt", init_of(bubblewrap)?))?;
        Ok(Self { mounts })
    }

    /// Kills them, and returns once none is left.
    pub async fn kill(&self) -> io::Result<()> {
        let own = self.mounts.metadata()?.ino();
        let is_member = |pid: &Pid| {
            fs::metadata(format!("/proc/{pid}/ns/mnt")).is_ok_and(|mounts| mounts.ino() == own)
        };
        loop {
            let all = machine::processes().map(|process| process.pid);
            let left: Vec<Pid> = all.filter(is_member).collect();
            if left.is_empty() {
                return Ok(());
            }
            for pid in left {
                let _ = kill_process(pid, Signal::KILL);
            }
            tokio::time::sleep(KILL_POLL).await;
        }
    }
}

fn init_of(bubblewrap: Pid) -> io::Result<Pid> {
    let init = machine::processes().find(|process| process.parent == Some(bubblewrap));
    Ok(init.ok_or(io::ErrorKind::NotFound)?.pid)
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
