//! Carries out the verdicts of one pass, with as few requests as it can.
//!
//! - A workload's replicas are counted once, and at most one of them is evicted.
//! - An eviction is *doubtful* if a budget is foreseen to refuse it, or if it was refused before.
//!   Those are tried last, one by one, and only within an allowance of refusals.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use farnode_clients::cache;
use farnode_kube::Bucket;
use farnode_proto::cache::Selector;
use farnode_rules::{decode::decode, pods};
use futures::{StreamExt, future::join_all, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use tokio::{sync::OnceCell, time::timeout};

use super::{
    budgets::BudgetForecast,
    plan::{DrainVerdict, PlannedEviction},
    refusals::{EvictionAnswer, EvictionDoubt, RefusalHistory},
};
use crate::eviction::{EvictionMode, Evictor, replicas_unknown, workload::Workload};

const EVICTIONS_AT_ONCE: usize = 16;

/// How long a pass waits for a list from the cache, before it goes on without it.
const CACHE_TIMEOUT: Duration = Duration::from_secs(3);

/// The state of a pod that the pass did not come to.
const CHANGED: &str = "the drain has changed";

/// The allowance of refused evictions, which all drains share. No second has more than 8.
pub fn refusal_allowance() -> Bucket {
    Bucket::per_second(4, 4)
}

/// What became of a pod in a pass.
#[derive(Clone)]
pub enum PassOutcome {
    Evicted,
    /// Another replica of its workload was evicted. This says what the pod now waits for.
    Behind(String),
    /// This says why the pod was not evicted.
    Stays(String),
}

/// One eviction to ask for.
struct EvictionAttempt<'a> {
    pod: &'a Pod,
    eviction: PlannedEviction,
    /// The pod's place among the verdicts, followed by those of the replicas that wait behind it.
    places: Vec<usize>,
    /// The workload that must have all its replicas.
    workload: Option<Workload>,
}

pub struct EvictionPass<'a> {
    pub evictor: &'a Evictor,
    pub allowance: &'a Bucket,
    pub mode: EvictionMode,
    /// A pass can be long. Once this says no, the rest of it asks for nothing.
    pub is_wanted: &'a (dyn Fn() -> bool + Sync),
}

impl EvictionPass<'_> {
    /// Returns an outcome for each verdict.
    pub async fn run(
        &self,
        verdicts: &[(&Pod, DrainVerdict)],
        history: &mut RefusalHistory,
    ) -> Vec<PassOutcome> {
        history.keep_only(verdicts.iter().map(|(pod, _)| *pod));

        let mut outcomes: Vec<_> = verdicts.iter().map(|(_, it)| before_eviction(it)).collect();
        let attempts = self.attempts(verdicts, history, &mut outcomes).await;
        let namespaces = attempts
            .iter()
            .filter_map(|it| it.pod.namespace())
            .collect();
        let budgets = self.cached("PodDisruptionBudget", &namespaces).await;
        let mut forecast = BudgetForecast::new(budgets);

        let mut likely = Vec::new();
        let mut doubtful = Vec::new();
        for attempt in &attempts {
            match history.doubt(
                attempt.pod,
                attempt.eviction.delete_if_blocked,
                &mut forecast,
            ) {
                Some(doubt) => doubtful.push((attempt, doubt)),
                None => likely.push(async move { (attempt, self.attempt(attempt).await) }),
            }
        }

        let likely = stream::iter(likely).buffered(EVICTIONS_AT_ONCE);
        for (attempt, answer) in likely.collect::<Vec<_>>().await {
            history.note(attempt.pod, attempt.eviction.delete_if_blocked, &answer);
            attempt.record(&answer, &mut outcomes);
        }
        self.try_doubtful(doubtful, history, &mut outcomes).await;
        outcomes
    }

    /// Even a foreseen refusal is tried now and then, since the cache may be behind.
    async fn try_doubtful(
        &self,
        mut doubtful: Vec<(&EvictionAttempt<'_>, EvictionDoubt)>,
        history: &mut RefusalHistory,
        outcomes: &mut [PassOutcome],
    ) {
        doubtful.sort_by_key(|(_, doubt)| (doubt.is_foreseen, doubt.last_refused));
        let mut may_be_refused = false;
        let mut is_forecast_confirmed = false;
        for (attempt, doubt) in doubtful {
            // Only a refusal uses up what was taken from the allowance.
            may_be_refused =
                may_be_refused || (!is_forecast_confirmed && self.allowance.try_take());
            if !may_be_refused {
                attempt.record(&EvictionAnswer::NotAsked(doubt.why), outcomes);
                continue;
            }
            let answer = self.attempt(attempt).await;
            if !matches!(answer, EvictionAnswer::Evicted) {
                may_be_refused = false;
                is_forecast_confirmed = doubt.is_foreseen;
            }
            history.note(attempt.pod, attempt.eviction.delete_if_blocked, &answer);
            if doubt.is_foreseen {
                history.explain(attempt.pod);
            }
            attempt.record(&answer, outcomes);
        }
    }

    /// The evictions to ask for, in the verdicts' order. The replicas of a workload that is known
    /// to be short get their outcome here.
    async fn attempts<'p>(
        &self,
        verdicts: &[(&'p Pod, DrainVerdict)],
        history: &RefusalHistory,
        outcomes: &mut [PassOutcome],
    ) -> Vec<EvictionAttempt<'p>> {
        let mut attempts = Vec::new();
        let mut replicas: HashMap<&str, Vec<EvictionAttempt>> = HashMap::new();
        for (place, (pod, verdict)) in verdicts.iter().enumerate() {
            let DrainVerdict::Evict(eviction) = *verdict else {
                continue;
            };
            let attempt = EvictionAttempt {
                pod,
                eviction,
                places: vec![place],
                workload: None,
            };
            match pods::controller(&pod.metadata) {
                Some(owner) if eviction.needs_all_replicas => {
                    replicas.entry(&owner.uid).or_default().push(attempt);
                }
                _ => attempts.push(attempt),
            }
        }

        let namespaces = replicas
            .values()
            .filter_map(|it| it[0].pod.namespace())
            .collect();
        let unscheduled = OnceCell::new();
        for mut fellows in replicas.into_values() {
            // A replica that is refused by itself must not keep the others from their turn.
            fellows.sort_by_key(|fellow| history.last_refused(fellow.pod));
            match self
                .workload_to_spare(fellows[0].pod, &unscheduled, &namespaces)
                .await
            {
                Ok(None) => attempts.append(&mut fellows),
                Ok(workload) => {
                    let places = fellows.iter().map(|fellow| fellow.places[0]).collect();
                    attempts.push(EvictionAttempt {
                        places,
                        workload,
                        ..fellows.swap_remove(0)
                    });
                }
                Err(why) => {
                    for fellow in fellows {
                        outcomes[fellow.places[0]] = PassOutcome::Stays(why.clone());
                    }
                }
            }
        }
        attempts.sort_by_key(|attempt| attempt.places[0]);
        attempts
    }

    /// The pod's workload, if that has other replicas. The error says why none may go now.
    async fn workload_to_spare(
        &self,
        pod: &Pod,
        unscheduled: &OnceCell<Vec<Pod>>,
        namespaces: &BTreeSet<String>,
    ) -> Result<Option<Workload>, String> {
        if !(self.is_wanted)() {
            return Err(CHANGED.to_owned());
        }
        let workload = self.evictor.workloads.workload_of(&pod.metadata).await;
        let workload = workload.map_err(replicas_unknown)?;
        let Some(workload) = workload.filter(|workload| workload.spec.replicas > 1) else {
            return Ok(None);
        };
        let Some(available) = workload.too_few_available() else {
            return Ok(Some(workload));
        };

        let unscheduled = unscheduled.get_or_init(|| self.cached("UnscheduledPod", namespaces));
        let is_stuck_fellow = |other: &Pod| {
            pods::controller(&other.metadata) == pods::controller(&pod.metadata)
                && pods::unschedulable(other).is_some()
        };
        let advice = if unscheduled.await.iter().any(is_stuck_fellow) {
            ", and the replacement has nowhere to go: make room, or pass --ignore-replicas"
        } else {
            "; --ignore-replicas does not wait for that"
        };
        Err(workload.shortage(available) + advice)
    }

    /// The cache's objects of a kind in these namespaces. Those that cannot be read are left out.
    async fn cached<K: DeserializeOwned>(
        &self,
        kind: &str,
        namespaces: &BTreeSet<String>,
    ) -> Vec<K> {
        let lists = namespaces.iter().map(|namespace| {
            let selector = Selector {
                namespace: namespace.clone(),
                ..cache::select(kind, "")
            };
            cache::list(&self.evictor.workloads.cache, selector)
        });
        let lists = timeout(CACHE_TIMEOUT, join_all(lists)).await;
        let objects = lists.unwrap_or_default().into_iter().flatten().flatten();
        objects
            .filter_map(|object| decode(&object.json).ok())
            .collect()
    }

    async fn attempt(&self, attempt: &EvictionAttempt<'_>) -> EvictionAnswer {
        let _replica_lock = match &attempt.workload {
            Some(workload) if (self.is_wanted)() => {
                match self.evictor.spare_replica(workload).await {
                    Ok(lock) => Some(lock),
                    Err(why) => return EvictionAnswer::NotAsked(why),
                }
            }
            _ => None,
        };
        if !(self.is_wanted)() {
            return EvictionAnswer::NotAsked(CHANGED.to_owned());
        }

        let grace = attempt.eviction.grace_seconds;
        let result = if attempt.eviction.delete_if_blocked {
            self.evictor
                .evict_or_delete(attempt.pod, grace, self.mode)
                .await
        } else {
            self.evictor.evict(attempt.pod, grace, self.mode).await
        };
        match result {
            Ok(()) => EvictionAnswer::Evicted,
            // Any other failure is the API server's own, and passes.
            Err(error) if matches!(error.code, Some(400..=500)) => {
                EvictionAnswer::Refused(error.message)
            }
            Err(error) => EvictionAnswer::NotAsked(error.message),
        }
    }
}

impl EvictionAttempt<'_> {
    fn record(&self, answer: &EvictionAnswer, outcomes: &mut [PassOutcome]) {
        let (own, of_others) = match (answer, &self.workload) {
            (EvictionAnswer::Evicted, Some(workload)) => {
                let shortage = workload.shortage(workload.spec.replicas - 1);
                (PassOutcome::Evicted, PassOutcome::Behind(shortage))
            }
            (EvictionAnswer::Evicted, None) => (PassOutcome::Evicted, PassOutcome::Evicted),
            (EvictionAnswer::Refused(why) | EvictionAnswer::NotAsked(why), _) => (
                PassOutcome::Stays(why.clone()),
                PassOutcome::Stays(why.clone()),
            ),
        };
        for place in &self.places {
            outcomes[*place] = of_others.clone();
        }
        outcomes[self.places[0]] = own;
    }
}

fn before_eviction(verdict: &DrainVerdict) -> PassOutcome {
    PassOutcome::Stays(match verdict {
        DrainVerdict::Evict(_) => CHANGED.to_owned(),
        DrainVerdict::Wait(why) => why.clone(),
        DrainVerdict::Skip(why) | DrainVerdict::Refuse(why) => (*why).to_owned(),
    })
}
