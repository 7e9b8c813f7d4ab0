//! Takes one pod from its images to its end.
//!
//! At each pass the follower gathers the facts, carries out the step that `core::plan` gives for
//! them, and reports. `observer` reads the pod's files, `submission` runs `sbatch`, and `display`
//! keeps the status that is shown.

mod display;
mod observer;
mod site;
mod submission;

use std::{future::pending, io};

use farnode_core::error::if_present;
use farnode_pod_runner::{provider::Monitor, state::PodDir};
use farnode_proto::provider::Pod;
use farnode_provider_kit::Reporter;
use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

pub use self::site::SlurmSite;
use self::{
    display::PodDisplay,
    observer::{Observer, PodObservation},
    submission::PodSubmission,
};
use crate::{
    core::{
        ending::PodEnding,
        listing::JobId,
        plan::{Claimant, JobFacts, JobStep},
    },
    images::of_pod::{ImageNews, PodImages, is_ready},
    records::{
        IMAGES_FILE, PodImageFiles, READ_INTERVAL, off_thread, read_json, refresh, take_claim,
        write_json,
    },
    slurm::rounds::RoundResult,
    subprocess::last_words,
};

/// Reports on a pod until nothing of it runs, or ever will.
pub async fn follow(site: &SlurmSite, monitor: &Monitor, reporter: &Reporter) {
    let dir = &monitor.dir;
    let mut has_warned = false;
    while !reporter.read(|status| status.stopped) {
        // After an error it starts again from the records, as after a restart of the provider.
        let Err(error) = Follower::run(site, monitor, reporter).await else {
            return;
        };
        if is_deleted(dir).await {
            site.rounds.request_sweep();
            reporter.report(|status| {
                status.reason = "StateLost".to_owned();
                status.message = "the pod's state directory was deleted".to_owned();
                status.stopped = true;
            });
            return;
        }
        if !has_warned {
            tracing::warn!(dir = %dir.0.display(), %error, "cannot use a pod's files; retrying");
            has_warned = true;
        }
        sleep(READ_INTERVAL).await;
    }
}

/// Whether the pod's directory is gone, and not just its file system.
async fn is_deleted(dir: &PodDir) -> bool {
    let dir = dir.clone();
    let check = move || {
        refresh(dir.0.parent().unwrap_or(&dir.0))?;
        Ok(!dir.exists())
    };
    off_thread(check).await.unwrap_or(false)
}

struct Follower<'a> {
    site: &'a SlurmSite,
    dir: &'a PodDir,
    /// The newest revision, less its volumes.
    pod: Pod,
    display: PodDisplay,
    observer: Observer,
    submission: PodSubmission<'a>,
    /// `None` if the runtime needs no images.
    images: Option<PodImages>,
    image_files: PodImageFiles,
    /// Held from the first submission on.
    rounds: Option<watch::Receiver<RoundResult>>,
    last_cancel: Option<Instant>,
}

impl<'a> Follower<'a> {
    async fn run(site: &'a SlurmSite, monitor: &'a Monitor, reporter: &Reporter) -> io::Result<()> {
        let dir = &monitor.dir;
        let images_file = dir.0.join(IMAGES_FILE);
        let images = site.images.clone();
        let mut follower = Self {
            site,
            dir,
            pod: Pod::default(),
            display: PodDisplay::load(dir, reporter.clone()).await?,
            observer: Observer::new(dir.clone(), site.settings.heartbeat),
            submission: PodSubmission::new(site),
            images: images.map(|cache| PodImages::new(cache, site.settings.clone())),
            image_files: off_thread(move || read_json(&images_file))
                .await?
                .unwrap_or_default(),
            rounds: None,
            last_cancel: None,
        };
        follower.read_revision().await?;
        loop {
            follower.pass().await?;
            follower.display.publish().await;
            if follower.display.has_stopped() {
                return Ok(());
            }
            follower.wait(monitor).await?;
        }
    }

    async fn read_revision(&mut self) -> io::Result<()> {
        let dir = self.dir.clone();
        (self.pod, _) = off_thread(move || dir.read_pod()).await?;
        self.pod.volumes = Vec::new();
        if let Some(images) = &mut self.images {
            images.want(&self.pod, &self.image_files);
        }
        Ok(())
    }

    async fn pass(&mut self) -> io::Result<()> {
        if self.display.record.was_submitted && self.rounds.is_none() {
            self.rounds = Some(self.site.rounds.subscribe());
        }
        // The files are read after the listing, so they hold all that a job wrote before it ended.
        let round = self
            .rounds
            .as_mut()
            .map(|rounds| rounds.borrow_and_update().clone());
        let round = round.unwrap_or_default();
        let seen = self.observer.observe().await?;
        let listing = round.listing_since(self.observer.listing_must_follow);
        let listed =
            listing.map(|listing| listing.get(&self.pod.uid).map_or(&[][..], Vec::as_slice));
        let facts = seen.facts(self.display.record.submission(), listed);

        let step = facts.next_step();
        if step != JobStep::Submit {
            self.submission.leave_queue();
        }
        if let Some(Claimant::Job(id)) = facts.claimant {
            self.display.show_started(id, facts.job(id), &seen);
        }
        self.carry_out(step, &facts, seen).await
    }

    async fn carry_out(
        &mut self,
        step: JobStep,
        facts: &JobFacts<'_>,
        seen: PodObservation,
    ) -> io::Result<()> {
        match step {
            JobStep::Submit if !self.has_images() => self.display.show_reason("", String::new()),
            JobStep::Submit => match self.submission.join_queue(&self.pod) {
                Ok(()) => self
                    .display
                    .show_reason("Submitting", self.submission.obstacle()),
                Err(why) => self.revoke(PodEnding::Rejected(why)).await?,
            },
            JobStep::AwaitRound => self
                .display
                .show_reason("Submitting", self.submission.obstacle()),
            JobStep::Adopt(id) => {
                self.display.show_submitted(id);
                self.display.show_queued(facts.job(id), None);
            }
            JobStep::AwaitStart(id) => self
                .display
                .show_queued(facts.job(id), self.site.rounds.outage()),
            JobStep::Revoke(ending) => self.revoke(ending).await?,
            JobStep::EndRevoked => self.end_revoked(),
            JobStep::Follow => {}
            JobStep::Cancel(id) => self.cancel(id).await,
            JobStep::AwaitSilence(ending) => {
                self.display.explain(&ending, "");
                if ending == PodEnding::NodeFailure {
                    // The machine may only have lost touch with the controller.
                    let dir = self.dir.clone();
                    off_thread(move || dir.write_stop(Timestamp::now())).await?;
                }
            }
            JobStep::End(ending) => {
                let output = job_output(self.site, self.dir, &ending).await?;
                self.display.explain(&ending, &output);
                self.display.show_end(&ending, seen.status);
                if facts.listed.is_some_and(|jobs| jobs.len() > 1) || self.submission.has_failed() {
                    self.site.rounds.request_sweep();
                }
            }
        }
        Ok(())
    }

    fn has_images(&self) -> bool {
        let mut containers = self.pod.all_containers();
        self.images.is_none()
            || containers.all(|spec| is_ready(&self.image_files, &spec.name, &spec.image))
    }

    /// Ends the pod, unless a job claims it first.
    async fn revoke(&mut self, ending: PodEnding) -> io::Result<()> {
        let output = job_output(self.site, self.dir, &ending).await?;
        self.display.explain(&ending, &output);
        // The claim does not say why it was taken, so the reason goes on record first. A full disk
        // must not keep a pod from being deleted.
        let _ = self.display.save().await;

        let dir = self.dir.clone();
        // With no submission there is no job to race with.
        let has_claim = !self.display.record.was_submitted
            || off_thread(move || take_claim(&dir, Claimant::Provider)).await?;
        if has_claim {
            self.end_revoked();
        } else {
            self.display.explain(&PodEnding::Ordinary, "");
        }
        Ok(())
    }

    fn end_revoked(&mut self) {
        self.display.show_end(&PodEnding::Ordinary, None);
        if self.display.record.was_submitted {
            self.site.rounds.request_sweep();
        }
    }

    /// Runs `scancel`, at most once a round.
    async fn cancel(&mut self, job: JobId) {
        let is_due = self
            .last_cancel
            .is_none_or(|last| last.elapsed() >= self.site.rounds.interval);
        if !is_due || self.site.rounds.outage().is_some() {
            return;
        }
        if let Err(why) = self.site.commands.cancel(&[job]).await {
            tracing::warn!(job, %why, "cannot cancel a job that does not stop");
        }
        self.last_cancel = Some(Instant::now());
    }

    /// Waits for a reason to make another pass, and takes in what has happened.
    async fn wait(&mut self, monitor: &Monitor) -> io::Result<()> {
        let next_round = async {
            match &mut self.rounds {
                Some(rounds) => rounds.changed().await,
                None => pending().await,
            }
        };
        let image_news = async {
            match &mut self.images {
                Some(images) => images.next().await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            () = monitor.new_orders() => self.read_revision().await?,
            Some(news) = image_news => self.take_in(news).await?,
            turn = self.submission.turn() => {
                self.submission.submit(turn, &self.pod, self.dir, &mut self.display).await;
                self.observer.listing_must_follow = Instant::now();
            }
            Ok(()) = next_round => {}
            () = sleep(READ_INTERVAL) => {}
        }
        Ok(())
    }

    async fn take_in(&mut self, news: ImageNews) -> io::Result<()> {
        match news {
            ImageNews::Event(reason, message) => self.display.add_event(false, reason, message),
            ImageNews::Waiting(container, wait) => {
                self.display.show_image_wait(&container, Some(wait))
            }
            ImageNews::Outcome(container, outcome) => {
                if outcome.file.is_ok() {
                    self.display.show_image_wait(&container, None);
                }
                self.image_files.insert(container, *outcome);
                let path = self.dir.0.join(IMAGES_FILE);
                let files = self.image_files.clone();
                off_thread(move || write_json(&path, &files)).await?;
            }
        }
        Ok(())
    }
}

/// What explains a job that has failed.
async fn job_output(site: &SlurmSite, dir: &PodDir, ending: &PodEnding) -> io::Result<String> {
    if *ending != PodEnding::Failed {
        return Ok(String::new());
    }
    let log = dir.supervisor_log();
    Ok(match if_present(tokio::fs::read(log).await)? {
        Some(output) if output.is_empty() => "it was killed, perhaps for its memory".to_owned(),
        Some(output) => last_words(&output),
        None => format!(
            "it could not open the state directory {}, which compute nodes must mount at the \
                 same path",
            site.state.display()
        ),
    })
}
