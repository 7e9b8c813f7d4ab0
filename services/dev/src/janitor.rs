//! Cleans up after a process however it ends, SIGKILL included.
//!
//! The janitor is a child that reads chores from a pipe, and does them when the pipe closes.

use std::{
    collections::HashSet,
    env, fs,
    io::{self, BufRead, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use crate::{
    error::{DevError, Explain},
    local_provider::LocalProvider,
};

/// The hidden subcommand of the farnode binary that runs [`run`].
pub const SUBCOMMAND: &str = "janitor";

/// Something to do when the janitor's owner has ended. The janitor first kills, then halts, and
/// then deletes, in whatever order it was told.
#[derive(Serialize, Deserialize)]
pub enum JanitorChore {
    /// Send SIGKILL to the process with this ID.
    Kill(u32),
    /// Cancel a `Kill`, because that process has ended and its ID may be reused.
    Spare(u32),
    /// End the pods of a process or container provider's state directory.
    Halt(PathBuf),
    /// Delete a directory, with whatever halted state it holds.
    Delete(PathBuf),
}

/// A running janitor. Dropping it makes the janitor do its chores, and waits for that.
pub struct Janitor(Mutex<Child>);

impl Janitor {
    /// Starts the janitor as a subcommand of the program `farnode`. Fails if that cannot be run.
    pub fn start(farnode: &Path) -> Result<Self, DevError> {
        let mut command = Command::new(farnode);
        // It gets a process group of its own, so that it outlives a Ctrl-C.
        command
            .arg(SUBCOMMAND)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        let child = command.spawn().explain("cannot start the janitor")?;
        Ok(Self(Mutex::new(child)))
    }

    /// Hands the janitor a chore. It is lost if the janitor has died, or its path is not UTF-8.
    pub fn add(&self, chore: JanitorChore) {
        let Ok(line) = serde_json::to_string(&chore) else {
            return;
        };
        let mut child = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pipe) = &mut child.stdin {
            let _ = pipe.write_all(format!("{line}\n").as_bytes());
        }
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        let child = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        // `wait` first closes the pipe, which is the janitor's signal to begin.
        let _ = child.wait();
    }
}

/// The janitor's own work: reads chores until its standard input closes, and then does them.
///
/// A chore that fails is reported on standard error, and the others are still done. The only error
/// is that this program's own path cannot be found.
pub fn run() -> io::Result<()> {
    let farnode = env::current_exe()?;
    let chores = ChoreList::read(io::stdin().lock());

    for &pid in &chores.pids {
        kill(pid);
    }
    for state in &chores.state_dirs {
        let Some(provider) = LocalProvider::of_state_dir(state) else {
            continue;
        };
        if !retry(|| run_provider(&farnode, provider, "--halt", state)) {
            eprintln!("farnode: could not end the pods in {}", state.display());
        }
        // Containers leave files of subordinate ids, which only their provider can delete.
        let needs_wipe = provider == LocalProvider::Container && chores.deletes(state);
        if needs_wipe && !retry(|| run_provider(&farnode, provider, "--wipe", state)) {
            eprintln!("farnode: could not wipe {}", state.display());
        }
    }
    for dir in &chores.dirs_to_delete {
        if !retry(|| fs::remove_dir_all(dir).is_ok() || !dir.exists()) {
            eprintln!("farnode: could not delete {}", dir.display());
        }
    }
    Ok(())
}

/// The chores that were still due when the pipe closed.
#[derive(Default)]
struct ChoreList {
    pids: HashSet<u32>,
    state_dirs: HashSet<PathBuf>,
    dirs_to_delete: Vec<PathBuf>,
}

impl ChoreList {
    fn read(pipe: impl BufRead) -> Self {
        let mut list = Self::default();
        for line in pipe.lines().map_while(Result::ok) {
            // The owner may have been killed in the middle of a line.
            let Ok(chore) = serde_json::from_str(&line) else {
                continue;
            };
            match chore {
                JanitorChore::Kill(pid) => {
                    list.pids.insert(pid);
                }
                JanitorChore::Spare(pid) => {
                    list.pids.remove(&pid);
                }
                JanitorChore::Halt(dir) => {
                    list.state_dirs.insert(dir);
                }
                JanitorChore::Delete(dir) => list.dirs_to_delete.push(dir),
            }
        }
        list
    }

    fn deletes(&self, path: &Path) -> bool {
        self.dirs_to_delete.iter().any(|dir| path.starts_with(dir))
    }
}

fn kill(pid: u32) {
    if let Some(pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) {
        let _ = kill_process(pid, Signal::KILL);
    }
}

/// Runs a provider for one action on its state directory, and says whether that succeeded.
fn run_provider(farnode: &Path, provider: LocalProvider, action: &str, state: &Path) -> bool {
    let mut command = Command::new(farnode);
    command
        .args(["provider", provider.name(), action, "--state-dir"])
        .arg(state)
        .env_clear();
    // The container provider needs these to map the ids that its pods had.
    for name in ["PATH", "FARNODE_ID_RANGE"] {
        if let Some(value) = env::var_os(name) {
            command.env(name, value);
        }
    }
    command.output().is_ok_and(|output| output.status.success())
}

/// Tries for two seconds, since a killed process lets go of its locks and files a moment later.
fn retry(done: impl Fn() -> bool) -> bool {
    for _ in 0..20 {
        if done() {
            return true;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    false
}

// The name under which it was released.
#[doc(hidden)]
pub use JanitorChore as Chore;
