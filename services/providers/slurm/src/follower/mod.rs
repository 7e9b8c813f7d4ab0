//! Takes one pod from its images to its end.
//!
//! At each pass the follower gathers the facts, carries out the step that `core::plan` gives for
//! them, and reports. `observer` reads the pod's files, and `recorder` keeps the status that is
//! shown. `image_files` and `preflight` come before `submission`, which runs `sbatch`.

mod image_files;
mod observer;
mod preflight;
mod recorder;
mod site;
mod submission;

use std::{future::pending, io};

use farnode_core::error::if_present;
use farnode_pod_runner::{provider::Monitor, state::PodDir};
use farnode_proto::provider::{Pod, RestartPolicy};
use farnode_provider_kit::Reporter;
use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

pub use self::site::SlurmSite;
use self::{
    image_files::ImageKeeper,
    observer::{Observer, PodObservation},
    recorder::PodRecorder,
    submission::PodSubmission,
};
use crate::{
    core::{
        ending::PodEnding,
        listing::{JobId, ListedJob},
        plan::{Claimant, JobFacts, JobStep},
        refusal::SubmitFailure,
    },
    records::{READ_INTERVAL, off_thread, refresh, take_claim},
    slurm::{rounds::RoundResult, submitter::SubmitTurn},
    subprocess::output_tail,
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
            site.rounds.request_sweep().await;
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
        reporter.report(|status| {
            if status.disruption.is_none() {
                status.reason = "SupervisorFailed".to_owned();
                status.message = format!("cannot use the pod's files: {error}");
            }
        });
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
    recorder: PodRecorder,
    observer: Observer,
    submission: PodSubmission<'a>,
    images: ImageKeeper,
    /// Held from the first submission on.
    rounds: Option<watch::Receiver<RoundResult>>,
    last_cancel: Option<Instant>,
}

impl<'a> Follower<'a> {
    async fn run(site: &'a SlurmSite, monitor: &'a Monitor, reporter: &Reporter) -> io::Result<()> {
        let dir = &monitor.dir;
        let mut follower = Self {
            site,
            dir,
            pod: Pod::default(),
            recorder: PodRecorder::load(dir, reporter.clone()).await?,
            observer: Observer::new(dir.clone(), site.settings.heartbeat),
            submission: PodSubmission::new(site),
            images: ImageKeeper::load(site, dir).await?,
            rounds: None,
            last_cancel: None,
        };
        follower.read_revision().await?;
        loop {
            follower.pass().await?;
            follower.recorder.publish().await;
            if follower.recorder.has_stopped() {
                return Ok(());
            }
            follower.wait(monitor).await?;
        }
    }

    async fn read_revision(&mut self) -> io::Result<()> {
        let dir = self.dir.clone();
        (self.pod, _) = off_thread(move || dir.read_pod()).await?;
        self.pod.volumes = Vec::new();
        self.images.want(&self.pod);
        Ok(())
    }

    async fn pass(&mut self) -> io::Result<()> {
        if self.recorder.record.was_submitted && self.rounds.is_none() {
            self.rounds = Some(self.site.rounds.subscribe());
        }
        // The files are read after the listing, so they hold all that a job wrote before it ended.
        let round = self
            .rounds
            .as_mut()
            .map(|rounds| rounds.borrow_and_update().clone());
        let round = round.unwrap_or_default();
        let seen = self.observer.observe().await?;
        let listing = self.observer.fresh_listing(&round);
        let listed =
            listing.map(|listing| listing.get(&self.pod.uid).map_or(&[][..], Vec::as_slice));
        let facts = seen.facts(self.recorder.record.submission(), listed);

        let step = facts.next_step();
        let images_saved = self.images.maintain(&self.pod).await;
        if step == JobStep::Submit {
            return self.await_submission(images_saved, &facts).await;
        }
        self.submission.leave_queue();
        if let Some(Claimant::Job(id)) = facts.claimant {
            self.recorder
                .show_started(&self.pod, id, facts.job(id), &seen);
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
            JobStep::Submit | JobStep::AwaitRound => self.submission.show_wait(&mut self.recorder),
            JobStep::Adopt(id) => {
                self.recorder.show_submitted(id);
                self.recorder.show_queued(facts.job(id), None);
            }
            JobStep::AwaitStart(id) => self
                .recorder
                .show_queued(facts.job(id), self.site.rounds.outage()),
            JobStep::Revoke(PodEnding::Failed) if self.is_kept_waiting() => {
                let job = std::mem::take(&mut self.recorder.record.job);
                let why = explain_failure(self.site, self.dir, facts.job(job)).await;
                self.submission.note_failure(
                    SubmitFailure::Unclear,
                    format!("Slurm job {job} did not start: {why}"),
                );
            }
            JobStep::Revoke(ending) => self.revoke(ending, facts).await?,
            JobStep::EndRevoked => self.end_revoked().await,
            JobStep::Follow => {}
            JobStep::Cancel(id) => self.cancel(id).await,
            JobStep::AwaitSilence(ending) => {
                self.explain(&ending, facts).await;
                if ending == PodEnding::NodeFailure {
                    // The machine may only have lost touch with the controller. The reason goes on
                    // record first, or the stop would pass for the cluster's.
                    self.recorder.save().await?;
                    let dir = self.dir.clone();
                    off_thread(move || dir.write_stop(Timestamp::now())).await?;
                }
            }
            JobStep::End(ending) => {
                self.explain(&ending, facts).await;
                self.recorder.show_end(&ending, seen.status);
                if facts.listed.is_some_and(|jobs| jobs.len() > 1) || self.submission.has_failed() {
                    self.site.rounds.request_sweep().await;
                }
            }
        }
        Ok(())
    }

    /// Has the pod wait for its turn at `sbatch`, or else shows what it lacks.
    async fn await_submission(
        &mut self,
        images_saved: io::Result<()>,
        facts: &JobFacts<'_>,
    ) -> io::Result<()> {
        if !self.images.has_all(&self.pod) {
            self.submission.leave_queue();
            self.recorder.clear_reason();
            return Ok(());
        }
        if let Err(error) = images_saved {
            self.submission.leave_queue();
            let message = format!("cannot write to the state directory: {error}");
            self.recorder.show_reason("Submitting", message);
            return Ok(());
        }
        if let Some(why) = self.submission.rejection()
            && !self.is_kept_waiting()
        {
            return self.revoke(PodEnding::Rejected(why), facts).await;
        }
        if !self.submission.is_in_queue() {
            let problem =
                preflight::find_problem(&self.pod, &self.images.files, &self.site.settings);
            if let Some(problem) = problem.await? {
                self.recorder
                    .show_reason(problem.reason(), problem.to_string());
                return Ok(());
            }
            self.submission.join_queue(&self.pod);
        }
        self.submission.show_wait(&mut self.recorder);
        Ok(())
    }

    /// Whether the pod waits when it can get no job that starts. If it failed, its controller would
    /// replace it without end.
    fn is_kept_waiting(&self) -> bool {
        matches!(
            self.pod.restart_policy(),
            RestartPolicy::Always | RestartPolicy::Unspecified
        )
    }

    async fn explain(&mut self, ending: &PodEnding, facts: &JobFacts<'_>) {
        let mut failure = String::new();
        if *ending == PodEnding::Failed {
            let listed = facts.job(self.recorder.record.job);
            failure = explain_failure(self.site, self.dir, listed).await;
        }
        self.recorder.explain(ending, &failure);
    }

    /// Ends the pod, unless a job claims it first.
    async fn revoke(&mut self, ending: PodEnding, facts: &JobFacts<'_>) -> io::Result<()> {
        self.explain(&ending, facts).await;
        // The claim does not say why it was taken, so the reason goes on record first. A full disk
        // must not keep a pod from being deleted.
        let _ = self.recorder.save().await;

        let dir = self.dir.clone();
        // With no submission there is no job to race with.
        let has_claim = !self.recorder.record.was_submitted
            || off_thread(move || take_claim(&dir, Claimant::Provider)).await?;
        if has_claim {
            self.end_revoked().await;
        } else {
            self.recorder.clear_reason();
        }
        Ok(())
    }

    /// Ends a pod whose claim the provider has. Its reason is on record already.
    async fn end_revoked(&mut self) {
        self.recorder.show_end(&PodEnding::Ordinary, None);
        if self.recorder.record.was_submitted {
            self.site.rounds.request_sweep().await;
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
        tokio::select! {
            biased;
            () = monitor.new_orders() => self.read_revision().await?,
            Some(update) = self.images.next_update() => {
                self.images.apply(update, &mut self.recorder);
            }
            turn = self.submission.turn() => {
                self.submit(turn).await;
            }
            Ok(()) = next_round => {}
            () = sleep(READ_INTERVAL) => {}
        }
        Ok(())
    }

    async fn submit(&mut self, turn: SubmitTurn) {
        self.submission
            .submit(turn, &self.pod, self.dir, &mut self.recorder)
            .await;
        self.observer.expect_new_job();
    }
}

/// What explains a job that has failed: its last output, and Slurm's reason.
async fn explain_failure(site: &SlurmSite, dir: &PodDir, listed: Option<&ListedJob>) -> String {
    let output = match if_present(tokio::fs::read(dir.supervisor_log()).await) {
        Ok(Some(output)) if output.is_empty() => {
            "it wrote no error, so it was probably killed, as for its memory".to_owned()
        }
        Ok(Some(output)) => output_tail(&output),
        Ok(None) => format!(
            "it wrote nothing to the state directory {}; check that compute nodes mount that at \
             the same path, and that there is room",
            site.state.display()
        ),
        Err(error) => format!("its log cannot be read: {error}"),
    };
    match listed.filter(|job| !job.reason.is_empty()) {
        Some(job) => format!("{output} (Slurm's reason: {})", job.reason),
        None => output,
    }
}
