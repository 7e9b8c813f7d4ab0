use super::{JobStep::*, *};

fn job(id: JobId, state: JobState) -> ListedJob {
    ListedJob {
        id,
        state,
        start: None,
        reason: String::new(),
    }
}

fn submitted(listed: Option<&[ListedJob]>) -> JobFacts<'_> {
    JobFacts {
        submission: Submission::Accepted(1),
        claimant: None,
        listed,
        stop: StopOrder::None,
        is_done: false,
        interruption: Interruption::None,
        has_killed_container: false,
        missed_beats: 0,
    }
}

fn started(listed: Option<&[ListedJob]>) -> JobFacts<'_> {
    JobFacts {
        claimant: Some(Claimant::Job(1)),
        ..submitted(listed)
    }
}

#[test]
fn an_unclear_submission_is_looked_up_before_it_is_repeated() {
    let refused = job(1, JobState::Ended(JobEnd::Exited));
    let step = |listed| {
        JobFacts {
            submission: Submission::Unclear,
            ..submitted(listed)
        }
        .next_step()
    };
    let with_pending = [refused.clone(), job(2, JobState::Pending)];
    assert_eq!(step(None), AwaitRound);
    assert_eq!(step(Some(&with_pending)), Adopt(2));
    assert_eq!(step(Some(&with_pending[..1])), Submit);
}

#[test]
fn a_signalled_job_waits_for_slurm_to_say_why() {
    for (state, expected) in [
        (JobState::Running, Follow),
        (JobState::Completing, Follow),
        (
            JobState::Ended(JobEnd::Preempted),
            End(PodEnding::Preempted),
        ),
        (JobState::Ended(JobEnd::Exited), End(PodEnding::Terminated)),
    ] {
        let listed = [job(1, state)];
        let mut facts = started(Some(&listed));
        facts.is_done = true;
        assert_eq!(facts.next_step(), End(PodEnding::Ordinary));
        facts.interruption = Interruption::Terminated;
        assert_eq!(facts.next_step(), expected);
    }
}

#[test]
fn a_failed_machine_is_a_disruption_at_once_and_an_end_only_once_it_is_silent() {
    let listed = [job(1, JobState::Ended(JobEnd::NodeFailed))];
    let mut facts = started(Some(&listed));
    assert_eq!(facts.next_step(), AwaitSilence(PodEnding::NodeFailure));
    facts.missed_beats = SILENT_BEATS;
    assert_eq!(facts.next_step(), End(PodEnding::NodeFailure));
}

#[test]
fn whatever_the_facts_no_pod_is_repeated_or_ended_while_it_may_run() {
    let states = [
        JobState::Pending,
        JobState::Running,
        JobState::Suspended,
        JobState::Completing,
        JobState::Unknown("NEW".into()),
        JobState::Ended(JobEnd::Exited),
        JobState::Ended(JobEnd::Cancelled),
        JobState::Ended(JobEnd::NodeFailed),
    ];
    let mut random = fastrand::Rng::with_seed(20);
    for _ in 0..50_000 {
        let mut jobs = Vec::new();
        for id in 1..=2 {
            if random.bool() {
                jobs.push(job(id, random.choice(&states).unwrap().clone()));
            }
        }
        let facts = JobFacts {
            submission: random
                .choice([
                    Submission::NotTried,
                    Submission::Unclear,
                    Submission::Accepted(1),
                ])
                .unwrap(),
            claimant: random
                .choice([
                    None,
                    Some(Claimant::Provider),
                    Some(Claimant::Job(1)),
                    Some(Claimant::Job(2)),
                ])
                .unwrap(),
            listed: random.choice([None, Some(&jobs[..])]).unwrap(),
            stop: random
                .choice([StopOrder::None, StopOrder::Given, StopOrder::Overdue])
                .unwrap(),
            is_done: random.bool(),
            interruption: random
                .choice([
                    Interruption::None,
                    Interruption::TimeLimit,
                    Interruption::Preempted,
                    Interruption::Terminated,
                ])
                .unwrap(),
            has_killed_container: random.bool(),
            missed_beats: random.choice([0, 2, 3, 1000]).unwrap(),
        };
        let own_state = match facts.claimant {
            Some(Claimant::Job(id)) => facts.job(id).map(|job| &job.state),
            _ => None,
        };
        let slurm_runs_it = matches!(
            own_state,
            Some(JobState::Running | JobState::Suspended | JobState::Unknown(_))
        );
        let is_sound = match facts.next_step() {
            Submit => {
                facts.claimant.is_none()
                    && facts.stop == StopOrder::None
                    && facts.submission != Submission::Accepted(1)
            }
            Revoke(_) => facts.stop != StopOrder::None || facts.listed.is_some(),
            Cancel(id) => {
                facts.stop == StopOrder::Overdue && facts.claimant == Some(Claimant::Job(id))
            }
            AwaitSilence(_) => matches!(own_state, Some(JobState::Ended(_))),
            End(_) => {
                facts.is_done
                    || (facts.listed.is_some() && facts.missed_beats >= 3 && !slurm_runs_it)
            }
            EndRevoked => facts.claimant == Some(Claimant::Provider),
            AwaitRound | Adopt(_) | AwaitStart(_) | Follow => true,
        };
        assert!(is_sound, "{:?} after {facts:?}", facts.next_step());
    }
}
