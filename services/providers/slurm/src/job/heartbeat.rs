//! Writes a job's reports.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    time::Duration,
};

use farnode_pod_runner::{files, provider::relay, spare, state::PodDir};
use farnode_proto::provider::StatsRequest;
use parking_lot::Mutex;
use prost::Message;
use tokio::time::sleep;

use crate::{
    core::plan::Interruption,
    records::{JobReport, READ_INTERVAL, REPORT_FILE, off_thread},
};

/// A job's report, and its file.
pub struct Heartbeat {
    dir: PodDir,
    socket: PathBuf,
    period: Duration,
    report: Mutex<JobReport>,
}

impl Heartbeat {
    /// Writes the first report, which says where the supervisor's socket is.
    pub fn start(dir: &PodDir, socket: PathBuf, period: Duration) -> io::Result<Self> {
        let report = JobReport {
            beat_millis: period.as_millis() as u64,
            socket: socket.to_string_lossy().into_owned(),
            ..Default::default()
        };
        let heartbeat = Self {
            dir: dir.clone(),
            socket,
            period,
            report: report.into(),
        };
        spare::set_aside(&dir.0.join(REPORT_FILE))?;
        heartbeat.write()?;
        Ok(heartbeat)
    }

    /// Reports the containers' stats at each period. Never returns.
    pub async fn run<T>(&self) -> T {
        // The first comes early, so that a new pod has stats.
        sleep(self.period.min(READ_INTERVAL)).await;
        loop {
            let stats = relay::stats(&self.socket, StatsRequest::default()).await;
            let probes = relay::probe_counts(&self.socket).await;
            if let Some(stats) = stats {
                let mut report = self.report.lock();
                report.containers = stats.containers;
                report.probes = probes;
            }
            // Neither failure is a reason to end the pod.
            let _ = self.write();
            let dir = self.dir.clone();
            let _ = off_thread(move || flush_logs(&dir)).await;
            sleep(self.period).await;
        }
    }

    pub fn interrupted(&self, interruption: Interruption) {
        self.report.lock().set_interruption(interruption);
        let _ = self.write();
    }

    /// Writes the last report, however long that takes: without it, the pod would fail.
    pub async fn finish(&self) {
        self.report.lock().is_done = true;
        while self.write().is_err() && self.dir.exists() {
            sleep(READ_INTERVAL).await;
        }
    }

    fn write(&self) -> io::Result<()> {
        let mut report = self.report.lock();
        report.beat += 1;
        let path = self.dir.0.join(REPORT_FILE);
        files::replace(&path, &report.encode_to_vec()).or_else(|_| {
            // The spare is small.
            report.containers.clear();
            report.probes.clear();
            spare::exchange(&path, &report.encode_to_vec())
        })
    }
}

/// A network file system shows other machines only what has been flushed.
fn flush_logs(dir: &PodDir) -> io::Result<()> {
    for container in fs::read_dir(dir.0.join("logs"))? {
        for log in fs::read_dir(container?.path())? {
            File::open(log?.path())?.sync_data()?;
        }
    }
    Ok(())
}
