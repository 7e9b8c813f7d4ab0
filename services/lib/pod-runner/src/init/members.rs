//! Finds the processes of a sandbox without help from its init.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};

use crate::machine;

/// How long killed processes get to end, before they are looked for again.
const KILL_POLL: Duration = Duration::from_millis(20);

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

/// The init inside the sandbox that this bubblewrap has made.
pub fn init_of(bubblewrap: Pid) -> io::Result<Pid> {
    let init = machine::processes().find(|process| process.parent == Some(bubblewrap));
    Ok(init.ok_or(io::ErrorKind::NotFound)?.pid)
}
