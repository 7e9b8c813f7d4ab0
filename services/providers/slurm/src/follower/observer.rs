//! Reads what a pod's job has written, and notices when it falls silent.

use std::{io, time::Duration};

use farnode_core::duration::elapsed;
use farnode_pod_runner::state::PodDir;
use farnode_proto::provider::PodStatus;
use jiff::Timestamp;
use tokio::time::Instant;

use crate::{
    core::{
        ending::KILLED,
        listing::{JobListing, ListedJob},
        plan::{Claimant, JobFacts, StopOrder, Submission},
    },
    records::{JobReport, off_thread, read_claim, read_report, refresh},
    slurm::rounds::RoundResult,
};

/// How long after the time of its kill a supervisor may take to end its pod.
const STOP_ALLOWANCE: Duration = Duration::from_secs(15);

/// A pod's files at one time.
pub struct PodObservation {
    claimant: Option<Claimant>,
    pub report: JobReport,
    /// What the supervisor has recorded.
    pub status: Option<PodStatus>,
    kill_at: Option<Timestamp>,
    missed_beats: u32,
}

impl PodObservation {
    fn read(dir: &PodDir) -> io::Result<Self> {
        refresh(&dir.0)?;
        let mut seen = Self {
            claimant: read_claim(dir)?,
            report: JobReport::default(),
            status: None,
            kill_at: dir.read_stop()?,
            missed_beats: 0,
        };
        if let Some(Claimant::Job(_)) = seen.claimant {
            // In this order, a report that says that the job is done comes with its last status.
            seen.report = read_report(dir)?;
            seen.status = dir.read_status()?;
        }
        Ok(seen)
    }

    pub fn facts<'a>(
        &self,
        submission: Submission,
        listed: Option<&'a [ListedJob]>,
    ) -> JobFacts<'a> {
        let containers = self.status.iter().flat_map(|status| &status.containers);
        let mut ends = containers.filter_map(|container| container.terminated());
        let stop = match self.kill_at {
            None => StopOrder::None,
            Some(kill_at) if elapsed(kill_at, Timestamp::now()) > STOP_ALLOWANCE => {
                StopOrder::Overdue
            }
            Some(_) => StopOrder::Given,
        };
        JobFacts {
            submission,
            claimant: self.claimant,
            listed,
            stop,
            is_done: self.report.is_done,
            interruption: self.report.interruption(),
            has_killed_container: ends.any(|end| end.exit_code == KILLED),
            missed_beats: self.missed_beats,
        }
    }
}

/// Observes one pod, again and again.
pub struct Observer {
    dir: PodDir,
    /// The time between heartbeats, until the job says its own.
    heartbeat: Duration,
    /// A listing that was asked for before this time may lack the pod's job.
    listing_must_follow: Instant,
    /// The job's last heartbeat, and when we first saw it. Our own clock is the only one used.
    last_beat: Option<(u64, Instant)>,
}

impl Observer {
    pub fn new(dir: PodDir, heartbeat: Duration) -> Self {
        Self {
            dir,
            heartbeat,
            listing_must_follow: Instant::now(),
            last_beat: None,
        }
    }

    /// Notes that the pod may have got a job, which earlier listings lack.
    pub fn expect_new_job(&mut self) {
        self.listing_must_follow = Instant::now();
    }

    /// The last listing, unless it may lack the pod's job.
    pub fn fresh_listing<'a>(&self, round: &'a RoundResult) -> Option<&'a JobListing> {
        round.listing_since(self.listing_must_follow)
    }

    pub async fn observe(&mut self) -> io::Result<PodObservation> {
        let dir = self.dir.clone();
        let began = Instant::now();
        let mut seen = off_thread(move || PodObservation::read(&dir)).await?;
        if !matches!(seen.claimant, Some(Claimant::Job(_))) {
            return Ok(seen);
        }

        match self.last_beat {
            Some((beat, since)) if beat == seen.report.beat => {
                let period = match seen.report.beat_millis {
                    0 => self.heartbeat,
                    millis => Duration::from_millis(millis),
                };
                seen.missed_beats = (began - since).div_duration_f64(period) as u32;
            }
            earlier => {
                if earlier.is_none() {
                    self.expect_new_job();
                }
                self.last_beat = Some((seen.report.beat, Instant::now()));
            }
        }
        Ok(seen)
    }
}
