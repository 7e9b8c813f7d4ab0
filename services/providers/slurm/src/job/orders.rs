//! What a job watches for its supervisor: the provider's orders, and the end of its own time.

use std::{
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    time::{Duration, SystemTime},
};

use farnode_core::duration::elapsed;
use farnode_pod_runner::{state::PodDir, supervisor::RelayedOrder};
use jiff::Timestamp;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::mpsc,
    time::sleep,
};

use crate::{
    core::{
        listing::{JobId, parse_time},
        plan::Interruption,
        time_limit::LimitStop,
    },
    records::{READ_INTERVAL, refresh},
    settings::JobSettings,
    slurm::commands::slurm_command,
    subprocess::output_of,
};

/// A longer wait for `squeue` would use up the pod's grace period.
const SQUEUE_TIMEOUT: Duration = Duration::from_secs(3);

/// Has the supervisor read its files whenever there is a new revision or a stop. Never returns.
pub async fn watch_orders<T>(dir: &PodDir, orders: &mpsc::Sender<RelayedOrder>) -> T {
    // Only opening a file makes an NFS client ask its server.
    let version_of = |name: &str| -> Option<(u64, SystemTime)> {
        let metadata = File::open(dir.0.join(name)).ok()?.metadata().ok()?;
        Some((metadata.ino(), metadata.modified().ok()?))
    };
    let mut known = None;
    loop {
        let _ = refresh(&dir.0);
        let versions = Some(["pod.pb", "stop"].map(version_of));
        if versions != known {
            known = versions;
            let _ = orders.send(RelayedOrder::Reread).await;
        }
        sleep(READ_INTERVAL).await;
    }
}

/// The signals by which Slurm announces a job's end.
pub struct JobSignals {
    terminate: Signal,
    /// What the job has asked for ahead of its time limit.
    warning: Signal,
    /// People send these to jobs, as to ask for a checkpoint. They must not end the supervisor.
    _ignored: [Signal; 4],
}

impl JobSignals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            warning: signal(SignalKind::user_defined1())?,
            _ignored: [
                signal(SignalKind::user_defined2())?,
                signal(SignalKind::hangup())?,
                signal(SignalKind::interrupt())?,
                signal(SignalKind::quit())?,
            ],
        })
    }

    /// Resolves when the pod must begin to stop, with why, and with how much of its grace it has.
    pub async fn interruption(
        mut self,
        job: JobId,
        settings: &JobSettings,
        grace: Duration,
    ) -> (Interruption, Duration) {
        let near_end = async {
            loop {
                self.warning.recv().await;
                if let Some(stop) = until_near_end(job, settings, grace).await {
                    return stop;
                }
            }
        };
        tokio::select! {
            _ = self.terminate.recv() => (Interruption::Terminated, grace),
            stop = near_end => stop,
        }
    }
}

/// Waits until the pod must begin to stop, and returns why and its grace. `None` if the job has no
/// limit.
///
/// Slurm's warning can be a minute early, and an administrator can extend a job. So Slurm is asked
/// for the end, and again before it is acted on. If it does not answer, its last word holds.
async fn until_near_end(
    job: JobId,
    settings: &JobSettings,
    grace: Duration,
) -> Option<(Interruption, Duration)> {
    let mut cause = Interruption::TimeLimit;
    let mut stop = None;
    loop {
        if let Ok(times) = ask_for_times(job, settings).await {
            let mut times = times.split('|').map(parse_time);
            stop = Some(LimitStop::new(times.next()??, times.next()??, grace));
            // Where a partition has a `GraceTime`, preemption moves the job's end forward.
            if times.next().flatten().is_some() {
                cause = Interruption::Preempted;
            }
        }
        let Some(stop) = &stop else {
            return Some((cause, grace));
        };
        let now = Timestamp::now();
        if now >= stop.begins_at {
            return Some((cause, stop.grace_at(now)));
        }
        sleep(elapsed(now, stop.begins_at)).await;
    }
}

/// When the job started, will end and was preempted, with bars between them.
async fn ask_for_times(job: JobId, settings: &JobSettings) -> Result<String, String> {
    let mut squeue = slurm_command(&settings.squeue);
    squeue
        .args([
            "--noheader",
            "--all",
            "--Format=StartTime:|,EndTime:|,PreemptTime:",
        ])
        .arg(format!("--jobs={job}"))
        .envs(&settings.tool_variables);
    output_of(squeue, SQUEUE_TIMEOUT).await
}
