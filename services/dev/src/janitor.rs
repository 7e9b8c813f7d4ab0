//! Cleans up after a process however it ends, SIGKILL included.
//!
//! The janitor is a child that reads chores from a pipe, and does them when the pipe closes.

use std::{
    collections::HashSet,
    io::{self, BufRead, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use crate::{Error, Explain};

/// The hidden subcommand of the farnode binary that runs [`run`].
pub const SUBCOMMAND: &str = "janitor";

#[derive(Serialize, Deserialize)]
pub enum Chore {
    Kill(u32),
    /// The process has ended, and its PID may be reused.
    Spare(u32),
    /// End the pods of a process provider's state directory.
    Halt(PathBuf),
    Delete(PathBuf),
}

pub struct Janitor(Mutex<Child>);

impl Janitor {
    pub fn start(farnode: &Path) -> Result<Self, Error> {
        let mut command = Command::new(farnode);
        // In a group of its own, so that it outlives a Ctrl-C.
        command
            .arg(SUBCOMMAND)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        Ok(Self(Mutex::new(
            command.spawn().explain("cannot start the janitor")?,
        )))
    }

    pub fn add(&self, chore: Chore) {
        if let (Some(pipe), Ok(line)) = (
            &mut self.0.lock().unwrap_or_else(PoisonError::into_inner).stdin,
            serde_json::to_string(&chore),
        ) {
            let _ = pipe.write_all(format!("{line}\n").as_bytes());
        }
    }
}

impl Drop for Janitor {
    /// Closes the pipe, and waits for the chores to be done.
    fn drop(&mut self) {
        let _ = self
            .0
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .wait();
    }
}

/// The janitor's own work.
pub fn run() -> io::Result<()> {
    let farnode = std::env::current_exe()?;
    let (mut doomed, mut states, mut dirs) = (HashSet::new(), HashSet::new(), Vec::new());
    for chore in io::stdin()
        .lock()
        .lines()
        .map_while(Result::ok)
        .filter_map(|line| serde_json::from_str(&line).ok())
    {
        match chore {
            Chore::Kill(pid) => drop(doomed.insert(pid)),
            Chore::Spare(pid) => drop(doomed.remove(&pid)),
            Chore::Halt(dir) => drop(states.insert(dir)),
            Chore::Delete(dir) => dirs.push(dir),
        }
    }
    for pid in doomed
        .into_iter()
        .filter_map(|pid| Pid::from_raw(pid.try_into().ok()?))
    {
        let _ = kill_process(pid, Signal::KILL);
    }
    // A killed process lets go of its locks and files a moment later.
    let persistently = |done: &dyn Fn() -> bool| {
        (0..20).any(|_| {
            done() || {
                std::thread::sleep(Duration::from_millis(100));
                false
            }
        })
    };
    for dir in states.iter().filter(|dir| dir.join("version").exists()) {
        let halt = || {
            Command::new(&farnode)
                .args(["provider", "process", "--halt", "--state-dir"])
                .arg(dir)
                .env_clear()
                .output()
        };
        if !persistently(&|| halt().is_ok_and(|output| output.status.success())) {
            eprintln!("farnode: could not end the pods in {}", dir.display());
        }
    }
    for dir in dirs {
        if !persistently(&|| std::fs::remove_dir_all(&dir).is_ok() || !dir.exists()) {
            eprintln!("farnode: could not delete {}", dir.display());
        }
    }
    Ok(())
}
