//! One pod's attempts to get a job.

use std::{future::pending, io, sync::Arc};

use farnode_core::{Backoff, text::one_line};
use farnode_pod_runner::state::PodDir;
use farnode_proto::provider::Pod;
use futures::{FutureExt, future::BoxFuture};
use tokio::time::{Instant, sleep_until};

use super::{recorder::PodRecorder, site::SlurmSite};
use crate::{
    core::refusal::SubmitFailure,
    records::{SETTINGS_FILE, off_thread, prepare_claim, write_json},
    slurm::submitter::{SubmitLane, SubmitTurn},
};

/// A pod's place in the submitter's queue, and what has come of its turns.
pub struct PodSubmission<'a> {
    site: &'a SlurmSite,
    /// Kept between turns, since the lane remembers its limit only while a pod holds it.
    lane: Option<Arc<SubmitLane>>,
    waiting: Option<BoxFuture<'a, SubmitTurn>>,
    last_failure: Option<(SubmitFailure, String)>,
    failures: u32,
    not_before: Instant,
}

impl<'a> PodSubmission<'a> {
    pub fn new(site: &'a SlurmSite) -> Self {
        Self {
            site,
            lane: None,
            waiting: None,
            last_failure: None,
            failures: 0,
            not_before: Instant::now(),
        }
    }

    pub fn is_in_queue(&self) -> bool {
        self.waiting.is_some()
    }

    /// Why the last attempt was refused for good, if it was.
    pub fn rejection(&self) -> Option<String> {
        match &self.last_failure {
            Some((SubmitFailure::Rejected, why)) => Some(why.clone()),
            _ => None,
        }
    }

    /// Takes a place. A pod that can have no job finds that out at its turn.
    pub fn join_queue(&mut self, pod: &Pod) {
        let submitter = &self.site.submitter;
        let request = self.site.request_of(pod);
        let lane = submitter.lane(request.map(|request| request.lane()).unwrap_or_default());
        self.lane = Some(lane.clone());
        let not_before = self.not_before;
        let turn = async move {
            sleep_until(not_before).await;
            submitter.turn(&lane).await
        };
        self.waiting = Some(turn.boxed());
    }

    pub fn leave_queue(&mut self) {
        self.waiting = None;
    }

    /// Resolves at the pod's turn, and never while it has no place. Cancelling keeps the place.
    pub async fn turn(&mut self) -> SubmitTurn {
        let Some(waiting) = &mut self.waiting else {
            return pending().await;
        };
        let turn = waiting.await;
        self.waiting = None;
        turn
    }

    /// Whether an attempt has failed, and so may have left a second job.
    pub fn has_failed(&self) -> bool {
        self.last_failure.is_some()
    }

    /// Says why the pod has no job yet.
    pub fn show_wait(&self, recorder: &mut PodRecorder) {
        match self.rejection() {
            Some(why) => recorder.show_reason("JobRejected", why),
            None => recorder.show_reason("Submitting", self.why_waiting()),
        }
    }

    fn why_waiting(&self) -> String {
        if let Some(why) = self.site.rounds.outage() {
            return format!("Slurm does not answer: {why}");
        }
        if let Some(limit) = self.lane.as_ref().and_then(|lane| lane.limit()) {
            return format!("The site takes no more jobs for now: {limit}");
        }
        match &self.last_failure {
            Some((SubmitFailure::Unclear, why)) => {
                format!("The last submission failed: {why}")
            }
            _ => "The pod waits for its turn to be submitted".to_owned(),
        }
    }

    /// Uses a turn.
    pub async fn submit(
        &mut self,
        _turn: SubmitTurn,
        pod: &Pod,
        dir: &PodDir,
        recorder: &mut PodRecorder,
    ) {
        let request = match self.site.request_of(pod) {
            Ok(request) => request,
            Err(why) => return self.note_failure(SubmitFailure::Rejected, why),
        };
        if let Err(error) = record_attempt(self.site, dir, recorder).await {
            let why = format!("cannot write to the state directory: {error}");
            return self.note_failure(SubmitFailure::Unclear, why);
        }
        match self.site.commands.submit(&pod.uid, dir, &request).await {
            Ok(job) => {
                tracing::debug!(uid = pod.uid, job, "submitted a job");
                if let Some(lane) = self.lane.take() {
                    lane.set_limit(None);
                }
                recorder.show_submitted(job);
            }
            Err(why) => self.note_failure(SubmitFailure::of(&why), why),
        }
    }

    /// Holds the pod back, or at a limit its whole lane.
    pub fn note_failure(&mut self, failure: SubmitFailure, why: String) {
        match failure {
            SubmitFailure::Limit => {
                if let Some(lane) = &self.lane {
                    lane.set_limit(Some(why.clone()));
                }
            }
            SubmitFailure::Unclear | SubmitFailure::Rejected => {
                tracing::warn!(%why, "a submission failed");
                let first = self.site.rounds.interval;
                let backoff = Backoff {
                    first,
                    longest: first * 30,
                };
                self.failures += 1;
                self.not_before = Instant::now() + backoff.after(self.failures);
            }
        }
        self.last_failure = Some((failure, one_line(&why)));
    }
}

/// Writes what must be there before any job can exist.
async fn record_attempt(
    site: &SlurmSite,
    dir: &PodDir,
    recorder: &mut PodRecorder,
) -> io::Result<()> {
    let dir = dir.clone();
    let settings = site.settings.clone();
    let commands = site.commands.clone();
    off_thread(move || {
        commands.write_script()?;
        prepare_claim(&dir)?;
        write_json(&dir.0.join(SETTINGS_FILE), &*settings)
    })
    .await?;

    let was_submitted = std::mem::replace(&mut recorder.record.was_submitted, true);
    let saved = recorder.save().await;
    if saved.is_err() {
        recorder.record.was_submitted = was_submitted;
    }
    saved
}
