//! Chooses what to do next for one pod.
//!
//! A pod may get several jobs, since a failure of `sbatch` proves nothing. Only the one that takes
//! the pod's *claim* runs it. So that none can start after the pod has been reported as ended, the
//! provider takes the claim before it ends a pod that has not started.

use super::{
    ending::PodEnding,
    listing::{JobEnd, JobId, JobState, ListedJob},
};

/// After this many heartbeats without a sign of life, a job is taken to have gone, if Slurm says so
/// too. Slurm's word alone does not prove it, and a last record may be slow to show.
const SILENT_BEATS: u32 = 3;

/// After this many, a job that is still being cleaned up after is no longer waited for.
const ABANDONED_BEATS: u32 = 60;

/// How far the provider has come with `sbatch`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Submission {
    NotTried,
    /// It was run, and there may be a job.
    Unclear,
    Accepted(JobId),
}

/// Who has a pod's claim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Claimant {
    Job(JobId),
    Provider,
}

/// Why a job has stopped its pod, unasked by the provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Interruption {
    None = 0,
    TimeLimit = 1,
    /// It got SIGTERM. Only Slurm knows why.
    Terminated = 2,
    /// It has been preempted, with some time to end by itself.
    Preempted = 3,
}

/// Whether the cluster wants the pod stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopOrder {
    None,
    Given,
    /// The pod should have been killed a while ago.
    Overdue,
}

/// What is known of a pod and its jobs.
#[derive(Clone, Debug)]
pub struct JobFacts<'a> {
    pub submission: Submission,
    pub claimant: Option<Claimant>,
    /// The pod's jobs, from a round that began after its last submission, and after its claim was
    /// first seen. `None` until there has been one.
    pub listed: Option<&'a [ListedJob]>,
    pub stop: StopOrder,
    /// The job has written its last record.
    pub is_done: bool,
    pub interruption: Interruption,
    /// A container has ended by SIGKILL.
    pub has_killed_container: bool,
    /// How many heartbeats the job has missed.
    pub missed_beats: u32,
}

/// What to do for a pod.
#[derive(Clone, Debug, PartialEq)]
pub enum JobStep {
    /// Run `sbatch`, once the images are there and it is the pod's turn.
    Submit,
    /// Wait for a round, which tells whether the last attempt made a job.
    AwaitRound,
    /// That attempt made this job.
    Adopt(JobId),
    /// Wait for the job to claim the pod.
    AwaitStart(JobId),
    /// Take the claim, and end the pod if that succeeds.
    Revoke(PodEnding),
    /// The provider has the claim.
    EndRevoked,
    /// Report what the supervisor records.
    Follow,
    /// The same, and cancel the job, since it does not stop.
    Cancel(JobId),
    /// Slurm is done with the job, but it may still run. Say why, and have it killed.
    AwaitSilence(PodEnding),
    End(PodEnding),
}

impl JobFacts<'_> {
    /// A job's line in the last round.
    pub fn job(&self, id: JobId) -> Option<&ListedJob> {
        self.listed?.iter().find(|job| job.id == id)
    }

    pub fn next_step(&self) -> JobStep {
        match self.claimant {
            Some(Claimant::Provider) => JobStep::EndRevoked,
            Some(Claimant::Job(id)) if self.is_done => self.after_last_record(id),
            Some(Claimant::Job(id)) => self.while_running(id),
            None if self.stop != StopOrder::None => JobStep::Revoke(PodEnding::Ordinary),
            None => self.before_start(),
        }
    }

    fn before_start(&self) -> JobStep {
        match (self.submission, self.listed) {
            (Submission::NotTried, _) => JobStep::Submit,
            (Submission::Unclear, None) => JobStep::AwaitRound,
            // Slurm also keeps a record of some jobs that it has refused, so ended ones do not
            // count.
            (Submission::Unclear, Some(jobs)) => {
                let is_alive = |job: &&ListedJob| !matches!(job.state, JobState::Ended(_));
                jobs.iter()
                    .find(is_alive)
                    .map_or(JobStep::Submit, |job| JobStep::Adopt(job.id))
            }
            (Submission::Accepted(id), None) => JobStep::AwaitStart(id),
            (Submission::Accepted(id), Some(_)) => match self.job(id).map(|job| &job.state) {
                None => JobStep::Revoke(PodEnding::Lost),
                // `OOMKilled` is a container's reason, and none has started.
                Some(JobState::Ended(JobEnd::OutOfMemory)) => JobStep::Revoke(PodEnding::Failed),
                Some(JobState::Ended(end)) => JobStep::Revoke((*end).into()),
                Some(_) => JobStep::AwaitStart(id),
            },
        }
    }

    fn while_running(&self, id: JobId) -> JobStep {
        let is_silent = self.missed_beats >= SILENT_BEATS;
        let state = self.job(id).map(|job| &job.state);
        match state {
            _ if self.listed.is_none() => JobStep::Follow,
            Some(JobState::Ended(end)) if is_silent => {
                JobStep::End(self.unless_asked((*end).into()))
            }
            Some(JobState::Ended(JobEnd::Exited)) => JobStep::Follow,
            Some(JobState::Ended(end)) => JobStep::AwaitSilence(self.unless_asked((*end).into())),
            // A job that an administrator has requeued will find the claim taken.
            None | Some(JobState::Pending) if is_silent => {
                JobStep::End(self.unless_asked(PodEnding::Lost))
            }
            Some(JobState::Completing) if self.missed_beats >= ABANDONED_BEATS => {
                JobStep::End(self.unless_asked(PodEnding::Terminated))
            }
            None | Some(JobState::Completing) => JobStep::Follow,
            Some(_) if self.stop == StopOrder::Overdue => JobStep::Cancel(id),
            Some(_) => JobStep::Follow,
        }
    }

    fn after_last_record(&self, id: JobId) -> JobStep {
        match self.interruption {
            Interruption::TimeLimit => JobStep::End(PodEnding::TimeLimit),
            Interruption::Preempted => JobStep::End(PodEnding::Preempted),
            _ if self.stop != StopOrder::None => JobStep::End(PodEnding::Ordinary),
            Interruption::Terminated => self.end_as_slurm_says(id, PodEnding::Terminated),
            // Only Slurm knows whether the container was killed for its memory.
            Interruption::None if self.has_killed_container => {
                self.end_as_slurm_says(id, PodEnding::Ordinary)
            }
            Interruption::None => JobStep::End(PodEnding::Ordinary),
        }
    }

    /// Waits for Slurm to say why the job has ended. If it gives no reason, `otherwise` holds.
    fn end_as_slurm_says(&self, id: JobId, otherwise: PodEnding) -> JobStep {
        match self.job(id).map(|job| &job.state) {
            // It waits again if somebody has requeued it.
            Some(JobState::Ended(JobEnd::Exited) | JobState::Pending) => JobStep::End(otherwise),
            Some(JobState::Ended(end)) => JobStep::End((*end).into()),
            None if self.listed.is_some() => JobStep::End(otherwise),
            _ if self.missed_beats >= ABANDONED_BEATS => JobStep::End(otherwise),
            _ => JobStep::Follow,
        }
    }

    /// The end of a pod that was to stop anyway needs no reason, and may be our own `scancel`.
    fn unless_asked(&self, ending: PodEnding) -> PodEnding {
        match self.stop {
            StopOrder::None => ending,
            _ => PodEnding::Ordinary,
        }
    }
}

#[cfg(test)]
mod tests;
