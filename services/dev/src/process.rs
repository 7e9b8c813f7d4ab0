//! A child process with a log file, which never outlives its owner.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
};

use farnode_server::text::one_line;

use crate::{
    Error, Explain,
    janitor::{Chore, Janitor},
};

pub struct Process {
    pub name: String,
    pub log: PathBuf,
    command: Command,
    child: Option<Child>,
    janitor: Arc<Janitor>,
}

impl Process {
    /// Starts the command, with its output appended to `NAME.log` in `logs`.
    pub fn start(
        name: &str,
        mut command: Command,
        logs: &Path,
        janitor: &Arc<Janitor>,
    ) -> Result<Self, Error> {
        let log = logs.join(format!("{name}.log"));
        let open = || {
            File::options()
                .create(true)
                .append(true)
                .open(&log)
                .explain(format_args!("cannot open {}", log.display()))
        };
        // In a group of its own, so that a Ctrl-C reaches only the owner.
        command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(open()?)
            .stderr(open()?);
        let mut process = Self {
            name: name.to_owned(),
            log,
            command,
            child: None,
            janitor: janitor.clone(),
        };
        process.restart()?;
        Ok(process)
    }

    /// Kills the process if it runs, and starts it again.
    pub fn restart(&mut self) -> Result<(), Error> {
        self.kill();
        let child = self
            .command
            .spawn()
            .explain(format_args!("cannot start {}", self.name))?;
        self.janitor.add(Chore::Kill(child.id()));
        self.child = Some(child);
        Ok(())
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    /// How the process ended, the first time that it is found to have.
    pub fn exited(&mut self) -> Option<ExitStatus> {
        let exit = self.child.as_mut()?.try_wait().ok()??;
        self.kill();
        Some(exit)
    }

    /// An error if the process has ended.
    pub fn check(&mut self) -> Result<(), Error> {
        self.exited().map_or(Ok(()), |exit| {
            Err(Error(format!(
                "{} ended ({exit}): {}",
                self.name,
                self.last_words()
            )))
        })
    }

    pub fn last_words(&self) -> String {
        let log = fs::read(&self.log).unwrap_or_default();
        one_line(
            String::from_utf8_lossy(&log)
                .trim_end()
                .lines()
                .next_back()
                .unwrap_or("it logged nothing"),
        )
    }

    /// SIGKILL. Everything that is run this way is built to survive it, and the API server can take a minute
    /// over a SIGTERM.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            self.janitor.add(Chore::Spare(child.id()));
            let _ = child.wait();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
