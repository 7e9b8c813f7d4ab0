//! Child processes: finding a program to run, and reaping those that have ended.

use std::{
    env,
    path::{Path, PathBuf},
};

use rustix::process::{Pid, WaitOptions};

/// Like [`locate_program`], with any links in the path resolved.
pub fn find_program(program: &Path) -> Result<PathBuf, String> {
    let found = locate_program(program)?;
    found
        .canonicalize()
        .map_err(|error| format!("{}: {error}", found.display()))
}

/// A program's full path, which keeps its name for a wrapper that goes by that. A bare name is
/// sought on `PATH`. The error says that it is not installed.
pub fn locate_program(program: &Path) -> Result<PathBuf, String> {
    let found = if program.components().count() > 1 {
        Some(program.to_owned())
    } else {
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path)
            .map(|dir| dir.join(program))
            .find(|file| file.is_file())
    };
    found
        .filter(|file| file.exists())
        .and_then(|file| std::path::absolute(file).ok())
        .ok_or_else(|| format!("{} is not installed", program.display()))
}

/// Reaps a child that has ended, if there is one, and returns it with its exit code or 128 plus its
/// signal.
pub fn reap_child() -> Option<(Pid, i32)> {
    let (pid, status) = rustix::process::wait(WaitOptions::NOHANG).ok()??;
    let signalled = status.terminating_signal().map(|signal| 128 + signal);
    Some((pid, status.exit_status().or(signalled).unwrap_or(255)))
}
