//! Restarts whatever dies, with a back-off if it keeps dying.

use std::time::Duration;

use farnode_core::Backoff;
use tokio::time::{Instant, sleep};

use crate::{process::LoggedProcess, progress::StartupProgress};

const BACKOFF: Backoff = Backoff::from_millis(100, 10_000);

/// Never returns. Dropping the future kills the processes.
pub async fn keep_running(processes: Vec<LoggedProcess>, progress: &StartupProgress) {
    let mut kept: Vec<_> = processes.into_iter().map(KeptProcess::new).collect();
    loop {
        sleep(Duration::from_millis(100)).await;
        for process in &mut kept {
            process.notice_exit(progress);
            process.restart_if_due(progress);
        }
    }
}

struct KeptProcess {
    process: LoggedProcess,
    /// How often it has ended without a good long run in between.
    exits: u32,
    /// When its latest restart was due, or will be.
    restart_at: Instant,
}

impl KeptProcess {
    fn new(process: LoggedProcess) -> Self {
        Self {
            process,
            exits: 0,
            restart_at: Instant::now(),
        }
    }

    fn notice_exit(&mut self, progress: &StartupProgress) {
        let Some(exit) = self.process.exited() else {
            return;
        };
        let name = &self.process.name;
        let log = self.process.log.display();
        progress.note(&format!("{name} ended ({exit}); restarting it. See {log}"));

        if self.restart_at.elapsed() >= BACKOFF.longest {
            self.exits = 0;
        }
        self.exits = self.exits.saturating_add(1);
        self.restart_at = Instant::now() + BACKOFF.after(self.exits);
    }

    fn restart_if_due(&mut self, progress: &StartupProgress) {
        let is_running = self.process.pid().is_some();
        if is_running || Instant::now() < self.restart_at {
            return;
        }
        if let Err(error) = self.process.restart() {
            progress.note(&error.to_string());
            self.restart_at = Instant::now() + BACKOFF.longest;
        }
    }
}
