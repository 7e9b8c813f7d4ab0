//! Why a pod has ended, and how its status says so.

use farnode_proto::provider::{Disruption, PodStatus, container_status::State};

use super::listing::{JobEnd, JobId};

/// The exit code of a process that was killed.
pub const KILLED: i32 = 137;

/// Why a pod has ended.
#[derive(Clone, Debug, PartialEq)]
pub enum PodEnding {
    /// Its containers have ended by themselves, or as the cluster asked. Their exit codes say all.
    Ordinary,
    OutOfMemory,
    TimeLimit,
    Preempted,
    NodeFailure,
    Cancelled,
    /// Something has ended its job, and Slurm does not say what.
    Terminated,
    /// Slurm no longer lists its job, which has left no result.
    Lost,
    /// Its job has exited and left no result.
    Failed,
    /// Its job cannot be submitted, for this reason.
    Rejected(String),
}

impl From<JobEnd> for PodEnding {
    fn from(end: JobEnd) -> Self {
        match end {
            JobEnd::Exited => Self::Failed,
            JobEnd::Cancelled => Self::Cancelled,
            JobEnd::TimedOut => Self::TimeLimit,
            JobEnd::Preempted => Self::Preempted,
            JobEnd::NodeFailed => Self::NodeFailure,
            JobEnd::OutOfMemory => Self::OutOfMemory,
        }
    }
}

impl PodEnding {
    /// Gives the status this ending's reason. `job_output` explains a job that has failed.
    pub fn explain(&self, job: JobId, job_output: &str, status: &mut PodStatus) {
        let of_job = |what: &str| format!("Slurm job {job} {what}");
        let (reason, message) = match self {
            Self::Ordinary | Self::OutOfMemory => ("", String::new()),
            Self::TimeLimit => ("DeadlineExceeded", of_job("reached its time limit")),
            Self::Preempted => ("Preempted", of_job("was preempted")),
            Self::NodeFailure => ("NodeFailure", of_job("was on a machine that failed")),
            Self::Cancelled => ("JobCancelled", of_job("was cancelled, and not by farnode")),
            Self::Terminated => (
                "JobCancelled",
                of_job("was ended, and Slurm does not say why"),
            ),
            Self::Lost => (
                "JobLost",
                of_job("is no longer listed by its name, and left no result"),
            ),
            Self::Failed => (
                "JobFailed",
                of_job(&format!("ended without a result: {job_output}")),
            ),
            Self::Rejected(why) => ("JobRejected", why.clone()),
        };
        status.reason = reason.to_owned();
        status.message = message;
        status.disruption = None;
        if matches!(
            self,
            Self::Preempted | Self::NodeFailure | Self::Cancelled | Self::Terminated | Self::Lost
        ) {
            status.disruption = Some(Disruption {
                reason: status.reason.clone(),
                message: status.message.clone(),
            });
        }
    }

    /// Makes the status that of a pod of which nothing runs.
    pub fn stop(&self, status: &mut PodStatus) {
        status.stopped = true;
        for container in &mut status.containers {
            if container.running().is_some() {
                let message = "its job ended before it could record an exit code".to_owned();
                container.terminate(KILLED, "ContainerStatusUnknown", message);
            }
            if let Some(State::Terminated(ended)) = &mut container.state
                && ended.exit_code == KILLED
                && *self == Self::OutOfMemory
            {
                ended.reason = "OOMKilled".to_owned();
            }
        }
    }
}
