//! Asks Slurm about all of our jobs at once, for as long as any pod needs to know.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use farnode_pod_runner::state::PodDir;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::commands::SlurmCommands;
use crate::{
    core::{
        listing::{JobId, JobListing, JobState},
        plan::Claimant,
    },
    records::{off_thread, read_claim, refresh},
};

/// What the rounds have found.
#[derive(Clone, Default)]
pub struct RoundResult {
    /// The last listing that succeeded, and when it was asked for.
    listing: Option<(Instant, Arc<JobListing>)>,
    /// Why the last round failed, if it did.
    pub outage: Option<String>,
}

impl RoundResult {
    /// The last listing, if it was asked for after this time.
    pub fn listing_since(&self, time: Instant) -> Option<&JobListing> {
        let (began, listing) = self.listing.as_ref()?;
        if *began > time { Some(listing) } else { None }
    }
}

/// The one caller of `squeue`.
pub struct Rounds {
    commands: Arc<SlurmCommands>,
    pub interval: Duration,
    /// The directory of the pods' directories.
    pods: PathBuf,
    /// The file that keeps `owes_sweep` through a restart.
    sweep_file: PathBuf,
    /// Rounds are made for as long as this has a receiver.
    result: watch::Sender<RoundResult>,
    /// A job that has no pod to run may be waiting in the queue.
    owes_sweep: AtomicBool,
    wake: Notify,
}

impl Rounds {
    pub fn new(commands: Arc<SlurmCommands>, interval: Duration, state: &Path) -> Self {
        let sweep_file = state.join("sweep");
        Self {
            commands,
            interval,
            pods: state.join("pods"),
            result: watch::Sender::default(),
            owes_sweep: sweep_file.exists().into(),
            sweep_file,
            wake: Notify::new(),
        }
    }

    /// The results of rounds, which are made until this is dropped.
    pub fn subscribe(&self) -> watch::Receiver<RoundResult> {
        let receiver = self.result.subscribe();
        self.wake.notify_one();
        receiver
    }

    /// Why the last round failed, if it did.
    pub fn outage(&self) -> Option<String> {
        self.result.borrow().outage.clone()
    }

    /// Has rounds go on until one has cancelled the jobs that have no pod to run.
    pub async fn request_sweep(&self) {
        self.owes_sweep.store(true, Ordering::SeqCst);
        let _ = tokio::fs::write(&self.sweep_file, "").await;
        self.wake.notify_one();
    }

    /// Makes rounds for ever. `after_round` gets the outage, if there is one.
    pub async fn run(&self, after_round: impl Fn(Option<&str>)) {
        loop {
            while self.result.receiver_count() == 0 && !self.owes_sweep.load(Ordering::SeqCst) {
                // Nothing would find out that the outage has ended.
                if self.outage().is_some() {
                    self.result.send_replace(RoundResult::default());
                    after_round(None);
                }
                self.wake.notified().await;
            }
            self.round().await;
            after_round(self.outage().as_deref());
            sleep(self.interval).await;
        }
    }

    async fn round(&self) {
        let owed_sweep = self.owes_sweep.swap(false, Ordering::SeqCst);
        let began = Instant::now();
        let listing = match self.commands.jobs().await {
            Ok(listing) => Arc::new(listing),
            Err(why) => {
                if self.outage().is_none() {
                    tracing::warn!(%why, "cannot list Slurm's jobs; pods stay as they are");
                }
                self.result.send_modify(|result| result.outage = Some(why));
                self.owes_sweep.fetch_or(owed_sweep, Ordering::SeqCst);
                return;
            }
        };
        let earlier = self.result.send_replace(RoundResult {
            listing: Some((began, listing.clone())),
            outage: None,
        });
        if earlier.outage.is_some() {
            tracing::info!("Slurm answers again");
        }

        if let Err(error) = self.sweep(listing).await {
            tracing::warn!(%error, "cannot cancel the jobs that have no pod to run");
            self.owes_sweep.store(true, Ordering::SeqCst);
        } else if owed_sweep && !self.owes_sweep.load(Ordering::SeqCst) {
            let _ = tokio::fs::remove_file(&self.sweep_file).await;
        }
    }

    /// Cancels the waiting jobs whose pod is gone, or is claimed by another. One that starts exits
    /// by itself.
    async fn sweep(&self, listing: Arc<JobListing>) -> io::Result<()> {
        let pods = self.pods.clone();
        let unwanted = off_thread(move || {
            // If the file system is away, all pods would seem to be gone.
            refresh(&pods)?;
            let mut unwanted: Vec<JobId> = Vec::new();
            for (uid, jobs) in listing.iter() {
                let dir = PodDir(pods.join(uid));
                for job in jobs.iter().filter(|job| job.state == JobState::Pending) {
                    let claimant = read_claim(&dir).unwrap_or_default();
                    let has_lost = claimant.is_some_and(|other| other != Claimant::Job(job.id));
                    if has_lost || !dir.exists() {
                        unwanted.push(job.id);
                    }
                }
            }
            Ok(unwanted)
        })
        .await?;
        if !unwanted.is_empty() {
            self.commands
                .cancel(&unwanted)
                .await
                .map_err(io::Error::other)?;
        }
        Ok(())
    }
}
