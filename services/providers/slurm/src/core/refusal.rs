//! What a failure of `sbatch` means. Its exit code is always 1, so only its words can tell.

/// How a submission failed. Whichever it was, a job may exist all the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SubmitFailure {
    /// Too many jobs are queued for now.
    Limit,
    /// Slurm will never take this job.
    Rejected,
    /// Anything else, such as an outage.
    Unclear,
}

/// Names of limits on the number of jobs, and the error for a controller whose table is full.
const LIMITS: &[&str] = &[
    "submitjob",
    "temporarily unable to accept job",
    "resource temporarily unavailable",
];

/// From Slurm's table of errors, and the names of limits that one job alone is beyond.
const REJECTIONS: &[&str] = &[
    "invalid account",
    "invalid qos",
    "invalid partition",
    "invalid feature",
    "invalid generic resource",
    "reservation is invalid",
    "access denied to requested reservation",
    "access/permission denied",
    "not permitted to use this partition",
    "node configuration is not available",
    "more processors requested than permitted",
    "memory required by task is not available",
    "time limit is invalid",
    "time limit specification required",
    "qosmax",
    "qosmin",
    "assocmax",
    "peraccount",
];

/// Names of a group's limits, such as its budget of hours. One job is beyond them, but maybe not
/// for good.
const GROUP_LIMITS: &[&str] = &["qosgrp", "assocgrp"];

impl SubmitFailure {
    pub fn of(message: &str) -> Self {
        let message = message.to_ascii_lowercase();
        let has_any = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
        if has_any(LIMITS) {
            Self::Limit
        } else if has_any(REJECTIONS) {
            Self::Rejected
        } else if message.contains("job submit limit") && !has_any(GROUP_LIMITS) {
            // The general error for any limit, from a Slurm that has not named the one.
            Self::Limit
        } else {
            Self::Unclear
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{SubmitFailure::*, *};

    #[test]
    fn only_what_can_never_succeed_is_a_rejection() {
        let policy =
            "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)";
        for (message, expected) in [
            (format!("QOSMaxSubmitJobPerUserLimit {policy}"), Limit),
            (format!("AssocGrpSubmitJobsLimit {policy}"), Limit),
            (format!("QOSMaxGRESPerUser {policy}"), Rejected),
            (format!("AssocGrpCPUMinutesLimit {policy}"), Unclear),
            (policy.to_owned(), Limit),
            (format!("QOSMaxWallDurationPerJobLimit {policy}"), Rejected),
            (
                "Invalid account or account/partition combination specified".into(),
                Rejected,
            ),
            ("Socket timed out on send/recv operation".into(), Unclear),
            (
                "Required partition not available (inactive or drain)".into(),
                Unclear,
            ),
            ("our site's filter says no".into(), Unclear),
        ] {
            assert_eq!(SubmitFailure::of(&message), expected, "{message}");
        }
    }
}
