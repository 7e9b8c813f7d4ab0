//! The plan, run against a model of a cluster and a provider that can fail at every step.

use farnode_proto::provider::ContainerStatus;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;
use tonic::{Code, Status};

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Answered,
    /// The call had its effect, but the answer was lost.
    Unanswered,
    /// The call is still on its way, and may arrive later.
    Delayed,
    Declined(Code),
}

#[derive(Clone, Copy, Debug)]
enum Happening {
    Step(Outcome),
    CacheCatchesUp,
    WatchCatchesUp,
    LateApplyArrives,
    ContainerExits,
    StopCompletes,
    Edit,
    Delete,
    ForceDelete,
    SyncRestarts,
    /// A durable provider keeps the pod; any other loses it.
    ProviderRestarts,
    Seconds(u64),
}

struct Model {
    durable: bool,
    api: Option<Pod>,
    cached: Option<Pod>,
    /// sync's copy: the cache's, or a newer answer of the API server.
    known: Option<Pod>,
    digest: String,
    held: Option<proto::PodStatus>,
    observed: Option<proto::PodStatus>,
    stopping: bool,
    tombstone: bool,
    late: Option<Revision>,
    starts: u32,
    session: u64,
    snapshot_begun: Instant,
    memory: Memory,
    now: Instant,
    log: Vec<&'static str>,
}

impl Model {
    fn new(policy: &str, durable: bool) -> Self {
        let spec = json!({"restartPolicy": policy, "containers": [{"name": "c"}]});
        let pod = json!({"metadata": {"uid": "u", "resourceVersion": "1"}, "spec": spec, "status": {"phase": "Pending", "conditions": [{"type": "PodScheduled", "status": "True"}]}});
        let (pod, now): (Option<Pod>, _) = (serde_json::from_value(pod).unwrap(), Instant::now());
        Self {
            durable,
            api: pod.clone(),
            cached: pod.clone(),
            known: pod,
            digest: "d".into(),
            held: None,
            observed: None,
            stopping: false,
            tombstone: false,
            late: None,
            starts: 0,
            session: 1,
            snapshot_begun: now,
            memory: Memory::default(),
            now,
            log: Vec::new(),
        }
    }

    fn runs(&self) -> bool {
        self.held
            .as_ref()
            .is_some_and(|held| held.containers[0].running().is_some())
    }

    fn change_pod(&mut self, change: impl FnOnce(&mut Pod)) {
        if let Some(pod) = &mut self.api {
            change(pod);
            pod.metadata.resource_version.as_mut().unwrap().push('0');
        }
    }

    fn snapshot(&mut self) {
        (self.snapshot_begun, self.observed) = (self.now, self.held.clone());
    }

    fn provider_apply(&mut self, revision: Revision) -> Result<(), Status> {
        match &mut self.held {
            Some(held) if held.revision.as_ref().unwrap().number >= revision.number => {}
            Some(held) => held.revision = Some(revision),
            None if self.tombstone => return Err(Status::failed_precondition("stopped")),
            None => {
                let mut container = ContainerStatus::new("c");
                container.start();
                self.held = Some(proto::PodStatus {
                    revision: Some(revision),
                    containers: vec![container],
                    ..Default::default()
                });
                self.starts += 1;
            }
        }
        Ok(())
    }

    fn happen(&mut self, happening: Happening) {
        self.now += Duration::from_millis(1);
        match happening {
            Happening::Step(outcome) => drop(self.step(outcome)),
            Happening::CacheCatchesUp => {
                (self.cached, self.known) = (self.api.clone(), self.api.clone())
            }
            Happening::WatchCatchesUp => self.observed = self.held.clone(),
            Happening::LateApplyArrives => drop(
                self.late
                    .take()
                    .map(|revision| self.provider_apply(revision)),
            ),
            Happening::ContainerExits if self.runs() => {
                self.held.as_mut().unwrap().containers[0].terminate(0, "", String::new())
            }
            Happening::StopCompletes if self.stopping => {
                self.happen(Happening::ContainerExits);
                self.held.iter_mut().for_each(|held| held.stopped = true);
            }
            Happening::ContainerExits | Happening::StopCompletes => {}
            Happening::Edit => self.digest = if self.digest == "d" { "e" } else { "d" }.into(),
            Happening::Delete => self.change_pod(|pod| {
                pod.metadata.deletion_timestamp =
                    Some(farnode_kube::api_time(Timestamp::UNIX_EPOCH));
                pod.metadata.deletion_grace_period_seconds = Some(30);
            }),
            Happening::ForceDelete => self.api = None,
            Happening::SyncRestarts => {
                (self.memory, self.known, self.session) =
                    (Memory::default(), self.cached.clone(), self.session + 1);
                self.snapshot();
            }
            Happening::ProviderRestarts => {
                self.held = self.held.take().filter(|_| self.durable);
                (self.tombstone, self.stopping, self.late, self.session) =
                    (false, false, None, self.session + 1);
                self.snapshot();
            }
            Happening::Seconds(seconds) => self.now += Duration::from_secs(seconds),
        }
    }

    /// Performs one step as the reconciler does, and checks that it is safe. Returns whether there was one.
    fn step(&mut self, outcome: Outcome) -> bool {
        self.now += Duration::from_millis(1);
        if self.observed.is_some() {
            self.memory.note_held();
        }
        let node = NodeFacts::example();
        let wanted = Some(Ok(Wanted {
            digest: &self.digest,
            gap: None,
        }));
        let link = |wanted| Link {
            session: self.session,
            snapshot_begun: self.snapshot_begun,
            durable: self.durable,
            wanted,
        };
        let (pod, observed, now) = (self.known.as_ref(), self.observed.as_ref(), self.now);
        let step_with = |wanted| {
            next_step(&Facts {
                disruption_timeout: Duration::ZERO,
                pod,
                observed,
                link: Ok(link(wanted)),
                node: &node,
                memory: &self.memory,
                now,
                time: Timestamp::UNIX_EPOCH,
            })
        };
        let step = step_with(wanted);
        if pod.is_some_and(|pod| ignores_inputs(pod, &self.memory)) {
            assert_eq!(step, step_with(None));
        }

        let unanswered = Status::unavailable("no answer");
        let (lands, answer) = match outcome {
            Outcome::Answered => (true, Ok(())),
            Outcome::Unanswered => (true, Err(&unanswered)),
            Outcome::Delayed | Outcome::Declined(_) => (false, Err(&unanswered)),
        };
        let name = match step {
            Step::Rest | Step::Wait(_) => return false,
            Step::Forget => {
                self.memory = Memory::default();
                return false;
            }
            Step::Confirm => {
                self.confirm();
                "confirm"
            }
            Step::Evict => panic!("evicted a pod that nothing disrupts"),
            Step::Admit => panic!("judged a pod that the scheduler placed"),
            Step::Resnapshot => {
                self.snapshot();
                "resnapshot"
            }
            Step::Apply(revision) => {
                self.late = self
                    .late
                    .take()
                    .or((outcome == Outcome::Delayed).then(|| revision.clone()));
                let result = match outcome {
                    Outcome::Declined(code) if self.held.is_none() => Err(Status::new(code, "no")),
                    _ if lands => self
                        .provider_apply(revision.clone())
                        .and(answer.map_err(Clone::clone)),
                    _ => Err(unanswered.clone()),
                };
                let policy = restart_policy(self.known.as_ref().unwrap());
                self.memory.note_apply(
                    revision,
                    policy,
                    self.session,
                    result.as_ref().copied(),
                    now,
                );
                "apply"
            }
            Step::Stop(grace) => {
                let wanted = self
                    .api
                    .as_ref()
                    .is_some_and(|pod| stop_grace(pod).is_none());
                let healthy = self.observed.is_some() || (self.held.is_some() && self.starts == 1);
                assert!(!(wanted && healthy), "stopped a healthy pod");
                (self.tombstone, self.stopping) = (self.tombstone || lands, self.stopping || lands);
                self.memory.note_stop(
                    grace,
                    self.session,
                    answer.map(|()| self.held.is_none()),
                    now,
                );
                "stop"
            }
            Step::Bury => {
                self.tombstone |= lands;
                self.memory
                    .note_burial(self.session, answer.map(|()| self.held.is_none()), now);
                "bury"
            }
            Step::Remove => {
                assert!(self.api.is_none(), "removed a pod that the cluster has");
                (self.tombstone, self.held) =
                    (self.tombstone || lands, self.held.take().filter(|_| !lands));
                self.memory.note_remove(self.session, answer, now);
                "remove"
            }
            Step::Write(status) => self.write(*status, lands, answer.is_ok(), "write"),
            Step::Mark(status) => {
                self.memory.marked = true;
                self.write(*status, lands, answer.is_ok(), "mark")
            }
            Step::Delete => {
                assert!(!self.runs(), "deleted a pod that still runs");
                self.api = None;
                self.confirm();
                "delete"
            }
        };
        self.log.push(name);
        true
    }

    fn confirm(&mut self) {
        (self.memory.gone, self.memory.confirmed_at) = (self.api.is_none(), Some(self.now));
        self.known = self.known.take().and(self.api.clone());
    }

    fn write(
        &mut self,
        status: PodStatus,
        lands: bool,
        answered: bool,
        name: &'static str,
    ) -> &'static str {
        if self.api != self.known {
            self.memory.marked &= name != "mark";
            self.confirm();
        } else if lands {
            assert!(
                !status::is_terminal(self.api.as_ref().unwrap().status.as_ref()),
                "changed a terminal status"
            );
            assert!(
                !(status::is_terminal(Some(&status)) && self.runs()),
                "ended a pod that still runs"
            );
            self.change_pod(|pod| pod.status = Some(status));
            if answered {
                self.known = self.api.clone();
            }
        }
        name
    }

    /// Lets everything in flight arrive, with no more faults, and returns the steps that it took.
    fn settle(&mut self) -> String {
        self.log.clear();
        for _ in 0..8 {
            for happening in [
                Happening::LateApplyArrives,
                Happening::StopCompletes,
                Happening::CacheCatchesUp,
                Happening::WatchCatchesUp,
            ] {
                self.happen(happening);
            }
            assert!(
                (0..10).any(|_| !self.step(Outcome::Answered)),
                "the plan never rests: {:?}",
                self.log
            );
            self.happen(Happening::Seconds(40));
        }
        self.log.join(" ")
    }

    fn status(&self) -> serde_json::Value {
        json!(self.api.as_ref().unwrap().status)
    }
}

#[test]
fn a_quick_pod_costs_one_call_and_one_write_each_way() {
    let mut model = Model::new("Always", true);
    assert!(model.step(Outcome::Answered));
    assert!(!model.step(Outcome::Answered));
    assert_eq!(model.settle(), "write");
    model.happen(Happening::SyncRestarts);
    assert_eq!(model.settle(), "");
    model.happen(Happening::Delete);
    assert_eq!(model.settle(), "stop write delete remove");
}

#[test]
fn a_lost_pod_runs_again_only_if_it_may() {
    for (policy, starts, phase, restarts) in [
        ("Never", 1, "Failed", 0),
        ("OnFailure", 2, "Running", 1),
        ("Always", 2, "Running", 1),
    ] {
        let mut model = Model::new(policy, false);
        model.settle();
        model.happen(Happening::ProviderRestarts);
        model.settle();
        let status = model.status();
        assert_eq!(
            (model.starts, &status["phase"]),
            (starts, &json!(phase)),
            "{policy}"
        );
        assert_eq!(status["containerStatuses"][0]["restartCount"], restarts);
    }
}

#[test]
fn a_refusal_fails_only_pods_that_would_not_be_replaced_without_end() {
    for (policy, phase) in [
        ("Always", "Pending"),
        ("OnFailure", "Failed"),
        ("Never", "Failed"),
    ] {
        let mut model = Model::new(policy, true);
        while !model.log.contains(&"apply") {
            model.step(Outcome::Declined(Code::InvalidArgument));
        }
        assert!(!model.settle().contains("apply"));
        assert_eq!(
            [&model.status()["phase"], &model.status()["reason"]],
            [phase, "ProviderRefused"]
        );
    }
}

#[test]
fn a_declined_run_once_pod_survives_a_restart_of_sync() {
    let mut model = Model::new("Never", false);
    for outcome in [
        Outcome::Answered,
        Outcome::Answered,
        Outcome::Declined(Code::ResourceExhausted),
        Outcome::Answered,
    ] {
        model.step(outcome);
    }
    assert_eq!(model.log, ["confirm", "mark", "apply", "write"]);
    model.happen(Happening::SyncRestarts);
    model.settle();
    assert_eq!(
        (model.starts, &model.status()["phase"]),
        (1, &json!("Running"))
    );
}

#[test]
fn a_run_once_pod_that_starts_just_after_a_new_syncs_snapshot_runs_on() {
    for answer in [Outcome::Answered, Outcome::Unanswered] {
        let mut model = Model::new("Never", false);
        for outcome in [Outcome::Answered, Outcome::Answered, Outcome::Delayed] {
            model.step(outcome);
        }
        model.happen(Happening::SyncRestarts);
        model.happen(Happening::LateApplyArrives);
        while model.step(answer) {}
        assert_eq!(model.log, ["confirm", "mark", "apply", "confirm", "bury"]);
        assert_eq!(model.settle(), "write");
        assert_eq!(
            [&model.status()["phase"], &model.status()["reason"]],
            [&json!("Running"), &json!(null)]
        );
        model.happen(Happening::Delete);
        assert_eq!(model.settle(), "stop write delete remove");
    }
}

#[test]
fn a_late_update_that_starts_a_lost_pod_again_is_stopped() {
    let mut model = Model::new("Never", false);
    model.settle();
    model.happen(Happening::Edit);
    model.step(Outcome::Delayed);
    (model.held, model.observed) = (None, None);
    model.snapshot();
    model.happen(Happening::LateApplyArrives);
    while model.step(Outcome::Answered) {}
    assert!(model.starts == 2 && model.stopping, "{:?}", model.log);
}

#[test]
fn a_disruption_counts_only_if_it_came_before_the_deletion() {
    for (before, phase) in [(true, "Failed"), (false, "Succeeded")] {
        let mut model = Model::new("Always", false);
        let disruption = proto::Disruption {
            reason: "RemoteDeleted".into(),
            message: String::new(),
        };
        model.settle();
        model.held.as_mut().unwrap().disruption = before.then(|| disruption.clone());
        model.settle();
        model.happen(Happening::Delete);
        model.happen(Happening::CacheCatchesUp);
        model.step(Outcome::Answered);
        model.held.as_mut().unwrap().disruption = Some(disruption);
        model.happen(Happening::StopCompletes);
        model.happen(Happening::WatchCatchesUp);
        model.step(Outcome::Answered);
        assert_eq!(model.status()["phase"], phase);
        assert_eq!(
            status::disrupted_since(model.api.as_ref().unwrap()).is_some(),
            before
        );
    }
}

#[test]
fn a_pod_that_only_the_cache_lacks_is_left_running() {
    let mut model = Model::new("Always", true);
    model.settle();
    model.log.clear();
    model.known = None;
    while model.step(Outcome::Answered) {}
    assert_eq!(model.log, ["confirm"]);
}

#[test]
fn a_failing_stop_and_a_pending_update_do_not_spin() {
    let mut model = Model::new("Always", true);
    model.settle();
    [
        Happening::Edit,
        Happening::Delete,
        Happening::CacheCatchesUp,
    ]
    .into_iter()
    .for_each(|happening| model.happen(happening));
    model.log.clear();
    for _ in 0..1000 {
        model.step(Outcome::Delayed);
    }
    assert!(
        model.log.iter().filter(|step| **step != "write").count() < 20,
        "{:?}",
        model.log
    );
}

fn happening() -> impl Strategy<Value = Happening> {
    use Happening::*;
    let failures = [
        Outcome::Unanswered,
        Outcome::Delayed,
        Outcome::Declined(Code::ResourceExhausted),
    ];
    prop_oneof![
        12 => Just(Step(Outcome::Answered)),
        4 => proptest::sample::select(failures.map(Step).to_vec()),
        8 => proptest::sample::select(vec![CacheCatchesUp, WatchCatchesUp, Seconds(1), Seconds(11)]),
        6 => proptest::sample::select(vec![LateApplyArrives, ContainerExits, StopCompletes, Edit, SyncRestarts, ProviderRestarts]),
        1 => proptest::sample::select(vec![Delete, Delete, ForceDelete]),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_faults_repeat_lose_or_wrongly_kill_a_pod(
        policy in proptest::sample::select(vec!["Always", "OnFailure", "Never"]),
        durable in any::<bool>(),
        happenings in proptest::collection::vec(happening(), 0..50),
    ) {
        let mut model = Model::new(policy, durable);
        happenings.into_iter().for_each(|happening| model.happen(happening));
        model.settle();
        prop_assert_eq!(model.settle(), "");
        prop_assert!(policy != "Never" || model.starts <= 1, "ran twice");
        match &model.api {
            None => prop_assert!(model.held.is_none(), "left an orphan"),
            Some(pod) if status::is_terminal(pod.status.as_ref()) => {
                prop_assert!(!model.runs() && pod.metadata.deletion_timestamp.is_none());
            }
            Some(pod) => {
                prop_assert!(pod.metadata.deletion_timestamp.is_none(), "never finished deleting");
                prop_assert_eq!(&model.status()["phase"], "Running");
                prop_assert_eq!(&model.held.unwrap().revision.unwrap().digest, &model.digest);
            }
        }
    }
}
