//! Our jobs, as `squeue` lists them.

use std::collections::HashMap;

use farnode_core::text::one_line;
use jiff::Timestamp;

/// The columns that [`parse`] reads: ID, name, state, start and reason.
pub const SQUEUE_FORMAT: &str = "%i|%j|%T|%S|%r";

/// The number that Slurm gives a job. It gives it again in time, so a job is known by its name too.
pub type JobId = u64;

/// A job's state, as far as it matters here.
#[derive(Clone, Debug, PartialEq)]
pub enum JobState {
    Pending,
    Running,
    Suspended,
    /// It is being killed or cleaned up after. That hides how it has ended.
    Completing,
    Ended(JobEnd),
    /// A word that we do not know.
    Unknown(String),
}

/// How Slurm says that a job has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobEnd {
    /// Its script has exited, or could not be started.
    Exited,
    Cancelled,
    TimedOut,
    Preempted,
    NodeFailed,
    OutOfMemory,
}

/// One line of `squeue`.
#[derive(Clone, Debug, PartialEq)]
pub struct ListedJob {
    pub id: JobId,
    pub state: JobState,
    /// When it started, or is expected to.
    pub start: Option<Timestamp>,
    /// Why it waits or has ended. Empty if Slurm does not say.
    pub reason: String,
}

/// The jobs of each pod, by the pod's UID.
pub type JobListing = HashMap<String, Vec<ListedJob>>;

impl JobState {
    fn parse(word: &str) -> Self {
        match word {
            "PENDING" | "CONFIGURING" | "REQUEUED" | "REQUEUE_HOLD" | "RESV_DEL_HOLD" => {
                Self::Pending
            }
            "RUNNING" | "SIGNALING" | "RESIZING" => Self::Running,
            "SUSPENDED" | "STOPPED" => Self::Suspended,
            "COMPLETING" | "STAGE_OUT" => Self::Completing,
            "COMPLETED" | "FAILED" => Self::Ended(JobEnd::Exited),
            "CANCELLED" => Self::Ended(JobEnd::Cancelled),
            "TIMEOUT" | "DEADLINE" => Self::Ended(JobEnd::TimedOut),
            "PREEMPTED" => Self::Ended(JobEnd::Preempted),
            "NODE_FAIL" | "BOOT_FAIL" => Self::Ended(JobEnd::NodeFailed),
            "OUT_OF_MEMORY" => Self::Ended(JobEnd::OutOfMemory),
            other => Self::Unknown(one_line(other)),
        }
    }
}

/// The jobs whose names are the prefix and a pod's UID. The account's other jobs are left out.
pub fn parse(output: &str, prefix: &str) -> JobListing {
    let mut listing = JobListing::new();
    for line in output.lines() {
        let columns: Vec<&str> = line.splitn(5, '|').map(str::trim).collect();
        let [id, name, state, start, reason] = columns[..] else {
            continue;
        };
        let (Ok(id), Some(uid)) = (id.parse(), name.strip_prefix(prefix)) else {
            continue;
        };
        listing.entry(uid.to_owned()).or_default().push(ListedJob {
            id,
            state: JobState::parse(state),
            start: parse_time(start),
            reason: if reason == "None" {
                String::new()
            } else {
                one_line(reason)
            },
        });
    }
    listing
}

/// Reads a time that Slurm has written in seconds since 1970. `None` for a word such as `N/A`.
pub fn parse_time(text: &str) -> Option<Timestamp> {
    Timestamp::from_second(text.trim().parse::<u32>().ok()?.into()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_jobs_are_read_and_each_state_by_its_whole_word() {
        let listing = parse(
            "7|ours-a|CONFIGURING|100|None\n\
             8|ours-a|NODE_FAIL|N/A|ReqNodeNotAvail, a|b\n\
             9|theirs|RUNNING|100|None\n\
             10_[1-5]|ours-b|PENDING|N/A|None\n\
             11|ours-c|FAILING|N/A|None\n",
            "ours-",
        );
        assert_eq!(listing.len(), 2);
        let [first, second] = &listing["a"][..] else {
            panic!()
        };
        assert_eq!(first.state, JobState::Pending);
        assert_eq!(first.start.unwrap().as_second(), 100);
        assert_eq!(second.state, JobState::Ended(JobEnd::NodeFailed));
        assert_eq!(
            [&first.reason, &second.reason],
            ["", "ReqNodeNotAvail, a|b"]
        );
        assert_eq!(listing["c"][0].state, JobState::Unknown("FAILING".into()));
    }
}
