//! Moves replicas home.
//!
//! Each ReplicaSet with an overflowed replica has one placeholder. When the scheduler binds that,
//! the replica is evicted and the placeholder is deleted, so that the replacement takes its room.
//! Only one move is under way in the whole cluster, or two replacements could count on one room.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use farnode_clients::reflector::ObjectName;
use farnode_core::{
    duration::{self, later},
    keys,
};
use farnode_kube::{
    ApiError, answers,
    events::{self, Recorder},
};
use farnode_rules::{nodes::provider_of, placement, pods};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep};

use super::{
    avoidance::FailureStreak, follow::OverflowWatches, grant::OverflowGrant, metrics,
    placeholder::without_grant, placeholder_api::PlaceholderApi, pods::movable_in,
};
use crate::{
    eviction::{EvictionMode, Evictor, workload::Workload},
    nodes::ClusterNodes,
};

/// The time between looks at the placeholders, while there are any.
const PERIOD: Duration = Duration::from_millis(500);

/// How long a workload is left alone after a look that found it unfit to move.
const UNSETTLED_PAUSE: Duration = Duration::from_secs(1);
const UNMOVABLE_PAUSE: Duration = Duration::from_secs(10);

/// How long a replacement is waited for. Under a full quota it is made only when the evicted pod
/// has gone.
const REPLACEMENT_TIME: Duration = Duration::from_secs(45);

/// The scheduler may try a replacement before it has seen the placeholder go.
const UNSCHEDULABLE_TIME: Duration = Duration::from_secs(3);

pub struct Returner<'a> {
    pub watches: &'a OverflowWatches,
    pub client: &'a Client,
    pub nodes: &'a ClusterNodes,
    pub events: &'a Recorder,
    pub evictor: &'a Evictor,
    pub placeholders: PlaceholderApi<'a>,
    pub backoff: Duration,
}

/// What is remembered of one ReplicaSet.
#[derive(Default)]
struct ReturnHistory {
    not_before: Option<Timestamp>,
    failures: Option<FailureStreak>,
    /// Of a ReplicaSet's overflowed replicas, the next attempt takes the one at this place.
    turn: usize,
    last_seen: Timestamp,
}

/// A replica that may move home now, and what it would then ask of a node.
struct ReturningReplica {
    pod: Pod,
    spec: PodSpec,
    workload: Workload,
}

struct EvictedReplica {
    pod: Pod,
    workload: Workload,
    /// How many of the workload's replicas were at home before.
    at_home: usize,
}

/// Why a replica does not move now.
enum ReturnDelay {
    /// It is looked at again after this long.
    Pause(Duration),
    /// Its owner is told this, and it waits longer with each failure.
    Failed(Box<Pod>, String),
}

impl From<ApiError> for ReturnDelay {
    fn from(error: ApiError) -> Self {
        tracing::warn!(%error, "cannot move a replica home; retrying");
        Self::Pause(UNMOVABLE_PAUSE)
    }
}

impl Returner<'_> {
    /// Runs until dropped.
    pub async fn run(&self) {
        // By the ReplicaSet's UID.
        let mut histories = HashMap::new();
        // The last leader may have left some.
        let mut may_have_placeholders = true;
        loop {
            sleep(PERIOD).await;
            if !self.watches.are_current() {
                continue;
            }
            let wanted = self.wanted(&mut histories);
            if wanted.is_empty() && !may_have_placeholders {
                continue;
            }
            match self.round(&wanted, &mut histories).await {
                Ok(()) => may_have_placeholders = !wanted.is_empty(),
                Err(error) => {
                    tracing::warn!(%error, "cannot list or delete placeholders; retrying");
                    sleep(UNMOVABLE_PAUSE).await;
                }
            }
        }
    }

    /// One overflowed replica of each ReplicaSet that is to have a placeholder, by the set's UID.
    fn wanted(
        &self,
        histories: &mut HashMap<String, ReturnHistory>,
    ) -> BTreeMap<String, ObjectName> {
        let index = self.watches.index.lock();
        let mut replicas: BTreeMap<&String, Vec<ObjectName>> = BTreeMap::new();
        for pod in index.granted.values() {
            let policy = index.namespaces.get(&pod.namespace).map(|it| &it.policy);
            if let Some(Ok(policy)) = policy
                && policy.returns
                && let Some(replica_set) = &pod.movable_in
            {
                let name = (pod.namespace.clone(), pod.name.clone());
                replicas.entry(replica_set).or_default().push(name);
            }
        }

        let now = Timestamp::now();
        let mut wanted = BTreeMap::new();
        for (replica_set, mut names) in replicas {
            let history = histories.entry(replica_set.clone()).or_default();
            history.last_seen = now;
            if history.not_before.is_none_or(|at| at <= now) {
                names.sort();
                let turn = history.turn % names.len();
                wanted.insert(replica_set.clone(), names.swap_remove(turn));
            }
        }
        // After a failed move a ReplicaSet has no overflowed replica for a while.
        let memory = duration::LONGEST.min(self.backoff * 128);
        histories.retain(|_, history| now < later(history.last_seen, memory));
        wanted
    }

    async fn round(
        &self,
        wanted: &BTreeMap<String, ObjectName>,
        histories: &mut HashMap<String, ReturnHistory>,
    ) -> Result<(), ApiError> {
        let mut placeholders = HashMap::new();
        for pod in self.placeholders.list().await? {
            let replica_set = pod.labels()[keys::PLACEHOLDER].clone();
            // One that has ended has given up its room.
            let has_ended =
                pods::is_terminal(pod.status.as_ref()) || pod.metadata.deletion_timestamp.is_some();
            if wanted.contains_key(&replica_set) && !has_ended {
                placeholders.insert(replica_set, pod);
            } else {
                self.placeholders.delete(&pod).await?;
            }
        }

        // A move can take the room of any other placeholder, so the list is good for only one.
        let mut has_moved = false;
        for (replica_set, name) in wanted {
            let history = histories.entry(replica_set.clone()).or_default();
            let outcome = match placeholders.get(replica_set) {
                None => self.look_for_room(replica_set, name).await,
                Some(found) if pods::node_name(found).is_some() && !has_moved => {
                    let evicted = self.evict(replica_set, name).await;
                    // Also if the replica stays, since another workload may want the room.
                    self.placeholders.delete(found).await?;
                    has_moved = evicted.is_ok();
                    match evicted {
                        Ok(replica) => self.await_replacement(replica, history).await,
                        Err(delay) => Err(delay),
                    }
                }
                Some(_) => Ok(()),
            };
            if let Err(delay) = outcome {
                self.note_delay(history, delay);
            }
        }
        Ok(())
    }

    fn note_delay(&self, history: &mut ReturnHistory, delay: ReturnDelay) {
        let now = Timestamp::now();
        history.turn += 1;
        match delay {
            ReturnDelay::Pause(pause) => history.not_before = Some(later(now, pause)),
            ReturnDelay::Failed(pod, why) => {
                let streak = FailureStreak::after(history.failures.take(), now, self.backoff);
                history.not_before = Some(streak.until);
                history.failures = Some(streak);
                tracing::warn!(namespace = pod.namespace(), pod = pod.name_any(), "{why}");
                self.events
                    .warning(events::about(&*pod), "NotReturned", &why);
            }
        }
    }

    /// Reads the replica afresh, and checks that it is one that may move.
    async fn read(
        &self,
        replica_set: &str,
        (namespace, name): &ObjectName,
    ) -> Result<ReturningReplica, ReturnDelay> {
        let unsettled = ReturnDelay::Pause(UNSETTLED_PAUSE);
        let api = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let Some(pod) = answers::get_opt(&api, name).await? else {
            return Err(unsettled);
        };
        let Some(spec) = self.spec_at_home(&pod) else {
            return Err(ReturnDelay::Pause(UNMOVABLE_PAUSE));
        };
        let workload = self.evictor.workloads.workload_of(&pod.metadata).await?;
        let Some(workload) = workload.filter(|workload| workload.spec.replicas > 1) else {
            return Err(ReturnDelay::Pause(UNMOVABLE_PAUSE));
        };
        if !workload.is_settled() || movable_in(&pod).as_deref() != Some(replica_set) {
            return Err(unsettled);
        }
        Ok(ReturningReplica {
            pod,
            spec,
            workload,
        })
    }

    /// The spec of the pod's replacement. `None` unless the pod is remote, and its selectors allow
    /// some node that is not.
    fn spec_at_home(&self, pod: &Pod) -> Option<PodSpec> {
        let grant = OverflowGrant::read(pod)?;
        let is_remote = |node| provider_of(node).is_some_and(|name| grant.includes(name));
        let own_node = self.nodes.get(pods::node_name(pod)?)?;
        let spec = without_grant(pod.spec.as_ref()?, &grant);
        let nodes = self.nodes.all();
        let has_home = nodes.iter().any(|node| {
            !is_remote(node) && placement::selects(&spec, &node.name_any(), node.labels())
        });
        (is_remote(&own_node) && has_home).then_some(spec)
    }

    async fn look_for_room(&self, replica_set: &str, name: &ObjectName) -> Result<(), ReturnDelay> {
        let replica = self.read(replica_set, name).await?;
        let created = self
            .placeholders
            .create(&replica.spec, &name.0, replica_set)
            .await;
        match created {
            Err(error) if error.is(403) || error.is(422) || error.is(404) => {
                let why = format!(
                    "cannot look for room at home, which needs a placeholder pod (the chart's \
                     value overflow.placeholders allows those): {error}"
                );
                Err(ReturnDelay::Failed(replica.pod.into(), why))
            }
            other => Ok(other?),
        }
    }

    async fn await_replacement(
        &self,
        replica: EvictedReplica,
        history: &mut ReturnHistory,
    ) -> Result<(), ReturnDelay> {
        const NO_ROOM: &str = "found no room at home after all";
        let workloads = &self.evictor.workloads;
        let workload = &replica.workload;
        let began = Instant::now();
        let why = loop {
            sleep(PERIOD).await;
            let scheduled = workloads.scheduled_replicas(workload).await?;
            if count_at_home(&scheduled) > replica.at_home {
                history.failures = None;
                return Ok(());
            }
            // With a short wait, a replacement that found no room has overflowed by now.
            if scheduled.len() >= workload.spec.replicas {
                break NO_ROOM;
            }
            if began.elapsed() > UNSCHEDULABLE_TIME
                && workloads.unschedulable_replica(workload).await?.is_some()
            {
                break NO_ROOM;
            }
            if began.elapsed() > REPLACEMENT_TIME {
                break "is slow to appear";
            }
        };
        let why = format!("its replacement {why}, so the next move waits");
        Err(ReturnDelay::Failed(replica.pod.into(), why))
    }

    async fn evict(
        &self,
        replica_set: &str,
        name: &ObjectName,
    ) -> Result<EvictedReplica, ReturnDelay> {
        let ReturningReplica { pod, workload, .. } = self.read(replica_set, name).await?;
        let scheduled = self.evictor.workloads.scheduled_replicas(&workload).await?;
        let Ok(_replica_lock) = self.evictor.spare_replica(&workload).await else {
            return Err(ReturnDelay::Pause(UNSETTLED_PAUSE));
        };
        if let Err(error) = self.evictor.evict(&pod, None, EvictionMode::Real).await {
            let why = format!("there is room at home, but the pod cannot be evicted: {error}");
            return Err(ReturnDelay::Failed(pod.into(), why));
        }

        metrics::RETURNS.inc();
        let (namespace, name) = name;
        tracing::info!(namespace, pod = name, "evicted a replica, to move it home");
        let message = "evicted, since there is room at home for its replacement";
        self.events
            .normal(events::about(&pod), "Returning", message);
        Ok(EvictedReplica {
            at_home: count_at_home(&scheduled),
            pod,
            workload,
        })
    }
}

fn count_at_home(replicas: &[Pod]) -> usize {
    let at_home = replicas
        .iter()
        .filter(|pod| OverflowGrant::read(pod).is_none());
    at_home.count()
}
