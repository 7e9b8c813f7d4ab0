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
    error::{DevError, Explain},
    janitor::{Janitor, JanitorChore},
};

/// A child process. It is killed when this is dropped, or by the janitor if its owner dies.
pub struct LoggedProcess {
    /// What messages call it.
    pub name: String,
    /// The file that its standard output and standard error are appended to.
    pub log: PathBuf,
    command: Command,
    /// `None` once it has been killed, or found to have ended.
    child: Option<Child>,
    janitor: Arc<Janitor>,
}

impl LoggedProcess {
    /// Starts the command, with its output appended to `NAME.log` in `logs`. Fails if that file
    /// cannot be opened, or the program cannot be run.
    pub fn start(
        name: &str,
        mut command: Command,
        logs: &Path,
        janitor: &Arc<Janitor>,
    ) -> Result<Self, DevError> {
        let log = logs.join(format!("{name}.log"));
        let open = || {
            File::options()
                .create(true)
                .append(true)
                .open(&log)
                .explain(format_args!("cannot open {}", log.display()))
        };
        // The child gets a process group of its own, so that a Ctrl-C reaches only its owner.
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

    /// Kills the process if it runs, and starts it again. If that fails, nothing runs.
    pub fn restart(&mut self) -> Result<(), DevError> {
        self.kill();
        let child = self
            .command
            .spawn()
            .explain(format_args!("cannot start {}", self.name))?;
        self.janitor.add(JanitorChore::Kill(child.id()));
        self.child = Some(child);
        Ok(())
    }

    /// Its process ID, until it has been killed or found to have ended.
    pub fn pid(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    /// How the process ended, the first time that it is found to have. It does not wait.
    pub fn exited(&mut self) -> Option<ExitStatus> {
        let exit = self.child.as_mut()?.try_wait().ok()??;
        self.kill();
        Some(exit)
    }

    /// Fails if [`Self::exited`] finds that the process has ended, and quotes its log.
    pub fn check(&mut self) -> Result<(), DevError> {
        let Some(exit) = self.exited() else {
            return Ok(());
        };
        let line = self.last_log_line();
        Err(DevError(format!("{} ended ({exit}): {line}", self.name)))
    }

    /// The last line of its log, fit for a message, or `it logged nothing`.
    pub fn last_log_line(&self) -> String {
        let log = fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let line = log.trim_end().lines().next_back();
        one_line(line.unwrap_or("it logged nothing"))
    }

    /// Sends SIGKILL, and waits for the process to end. Everything that is run this way is built to
    /// survive that, and the API server can take a minute over a SIGTERM.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            self.janitor.add(JanitorChore::Spare(child.id()));
            let _ = child.wait();
        }
    }
}

impl Drop for LoggedProcess {
    fn drop(&mut self) {
        self.kill();
    }
}

// The names under which these were released.
#[doc(hidden)]
pub use LoggedProcess as Process;

impl LoggedProcess {
    #[doc(hidden)]
    pub fn last_words(&self) -> String {
        self.last_log_line()
    }
}
