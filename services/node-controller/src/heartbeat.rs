//! Tells Kubernetes that each of our Nodes is alive: through its Lease, or else through its status.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
    time::Duration,
};

use farnode_kube::{
    ApiError, api_time, keys,
    names::{NodeName, ProviderName},
    watch::{self, Event, Target},
};
use farnode_server::{Backoff, metrics};
use jiff::Timestamp;
use k8s_openapi::{
    api::{
        coordination::v1::{Lease, LeaseSpec},
        core::v1::Node,
    },
    apimachinery::pkg::apis::meta::v1::{MicroTime, OwnerReference},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PartialObjectMeta, Patch, PatchParams, PostParams},
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    sync::{Notify, Semaphore, watch::Receiver},
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep_until, timeout},
};

const NAMESPACE: &str = "kube-node-lease";
const RETRY: Backoff = Backoff::from_millis(200, 2000);

/// The longest wait for one heartbeat, so that a dead connection costs less than a Lease's life.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// How many heartbeats are in flight at most, which bounds the connections when all nodes start at once.
const IN_FLIGHT: usize = 64;

/// As a kubelet does, the status is refreshed now and then even with Leases.
const STATUS_EVERY: u32 = 30;

/// After a refusal, Leases are tried again this many heartbeats later.
const LEASE_RETRY_EVERY: u32 = 6;

static LATENESS: LazyLock<metrics::Timings> = LazyLock::new(|| {
    metrics::timings(
        "lease_lateness_seconds",
        "How long after its turn a node's heartbeat was stored",
    )
});

#[derive(Clone, Debug, PartialEq)]
pub struct Subject {
    pub uid: String,
    pub provider: ProviderName,
}

pub type Beating = HashMap<NodeName, Subject>;

pub struct Heartbeats {
    client: Client,
    interval: Duration,
    use_leases: bool,
    /// When the cluster last refused a Lease, if it has accepted none since.
    refused: Mutex<Option<Instant>>,
    /// Signalled once a Lease has been written.
    leases_work: Notify,
    /// Wakes a node's task ahead of its turn.
    nudges: Mutex<HashMap<NodeName, Arc<Notify>>>,
    in_flight: Semaphore,
}

/// Where in the interval the n-th node beats. Multiples of the golden ratio fall evenly however many there are,
/// so no node has to move when another comes.
fn phase(index: u32, interval: Duration) -> Duration {
    interval.mul_f64((f64::from(index) * std::f64::consts::GOLDEN_RATIO).fract())
}

impl Heartbeats {
    pub fn new(client: Client, interval: Duration, use_leases: bool) -> Self {
        let (refused, nudges) = Default::default();
        Self {
            client,
            interval,
            use_leases,
            refused,
            leases_work: Notify::new(),
            nudges,
            in_flight: Semaphore::new(IN_FLIGHT),
        }
    }

    pub async fn run(self: Arc<Self>, beating: Receiver<Beating>) {
        if !self.use_leases {
            tracing::info!("--node-leases is false, so heartbeats go through node status");
        }
        tokio::join!(self.follow_subjects(beating), self.follow_leases());
    }

    /// Keeps one task for each subject.
    async fn follow_subjects(self: &Arc<Self>, mut beating: Receiver<Beating>) {
        let (epoch, mut started) = (Instant::now(), 0u32);
        let mut tasks = JoinSet::new();
        let mut running: HashMap<NodeName, (Subject, AbortHandle)> = HashMap::new();
        loop {
            {
                let (wanted, mut nudges) = (beating.borrow_and_update(), self.nudges.lock());
                for (name, (_, task)) in
                    running.extract_if(|name, (subject, _)| wanted.get(name) != Some(subject))
                {
                    task.abort();
                    nudges.remove(&name);
                }
                for (name, subject) in wanted.iter() {
                    running.entry(name.clone()).or_insert_with(|| {
                        started = started.wrapping_add(1);
                        let (phase, nudge) = (
                            phase(started, self.interval),
                            nudges.entry(name.clone()).or_default(),
                        );
                        let beat = self.clone().beat(
                            name.clone(),
                            subject.clone(),
                            epoch,
                            phase,
                            nudge.clone(),
                        );
                        (subject.clone(), tasks.spawn(beat))
                    });
                }
            }
            tokio::select! {
                changed = beating.changed() => if changed.is_err() { return },
                Some(Err(error)) = tasks.join_next() => if error.is_panic() { std::panic::resume_unwind(error.into_panic()) },
            }
        }
    }

    /// Has a deleted Lease written again at once.
    async fn follow_leases(&self) {
        self.leases_work.notified().await;
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases");
        let target = Target {
            path,
            labels: Some(keys::PROVIDER.to_owned()),
            fields: None,
        };
        watch::follow(&self.client, &target, |event: Event<PartialObjectMeta>| {
            if let Event::Deleted(lease) = event
                && let Some(nudge) = self
                    .nudges
                    .lock()
                    .get(lease.metadata.name.as_deref().unwrap_or_default())
            {
                nudge.notify_one();
            }
        })
        .await;
    }

    /// Beats now, and then at its `phase` of every interval since the `epoch`.
    async fn beat(
        self: Arc<Self>,
        name: NodeName,
        subject: Subject,
        epoch: Instant,
        phase: Duration,
        nudge: Arc<Notify>,
    ) {
        let (mut turn, mut failures, mut owed_since) = (epoch + phase, 0u32, Instant::now());
        // Spread likewise, or nodes that started together would all refresh within one interval.
        let mut status_due = Instant::now() + (self.interval + phase) * STATUS_EVERY;
        loop {
            let write = async {
                if !self.renew_lease(&name, &subject).await? || status_due <= Instant::now() {
                    self.touch_status(&name, &subject).await?;
                    status_due = Instant::now() + self.interval * STATUS_EVERY;
                }
                Ok(())
            };
            let permit = self.in_flight.acquire().await;
            let result = timeout(WRITE_TIMEOUT, write)
                .await
                .unwrap_or_else(|late| Err(ApiError::other(&late)));
            drop(permit);
            failures = if result.is_ok() {
                0
            } else {
                failures.saturating_add(1)
            };
            if failures == 0 {
                LATENESS.observe(&[], owed_since.elapsed());
            }
            if let (Err(error), 2) = (result, failures) {
                tracing::warn!(node = %name, %error, "cannot send a heartbeat; retrying");
            }
            let now = Instant::now();
            while turn <= now {
                turn += self.interval;
            }
            let due = if failures == 0 {
                turn
            } else {
                turn.min(now + RETRY.jittered(failures))
            };
            tokio::select! {
                () = sleep_until(due) => {}
                () = nudge.notified() => {}
            }
            if failures == 0 {
                owed_since = turn.min(Instant::now());
            }
        }
    }

    /// Returns whether the Lease carried this heartbeat.
    async fn renew_lease(&self, name: &NodeName, subject: &Subject) -> Result<bool, ApiError> {
        let resting = self
            .refused
            .lock()
            .is_some_and(|at| at.elapsed() < self.interval * LEASE_RETRY_EVERY);
        if !self.use_leases || resting {
            return Ok(false);
        }
        let (leases, lease) = (
            Api::<Lease>::namespaced(self.client.clone(), NAMESPACE),
            self.lease(name, subject),
        );
        let written = match leases
            .patch(name, &PatchParams::default(), &Patch::Merge(&lease))
            .await
            .map_err(ApiError::from)
        {
            Err(error) if error.is(404) => leases
                .create(&PostParams::default(), &lease)
                .await
                .map_err(ApiError::from),
            other => other,
        };
        match written {
            Ok(_) => {
                if self.refused.lock().take().is_some() {
                    tracing::info!("the cluster accepts Leases again");
                }
                self.leases_work.notify_one();
                Ok(true)
            }
            Err(error) if error.is(403) || error.is(404) || error.is(405) => {
                if self.refused.lock().replace(Instant::now()).is_none() {
                    tracing::warn!(%error, "the cluster does not serve or allow Leases, so heartbeats go through node status");
                }
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    fn lease(&self, name: &NodeName, subject: &Subject) -> Lease {
        let owner = OwnerReference {
            api_version: "v1".to_owned(),
            kind: "Node".to_owned(),
            name: name.to_string(),
            uid: subject.uid.clone(),
            ..Default::default()
        };
        let mut lease = Lease {
            metadata: ObjectMeta {
                name: Some(name.to_string()),
                owner_references: Some(vec![owner]),
                ..Default::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: Some(name.to_string()),
                lease_duration_seconds: Some((self.interval * 4).as_secs_f64().ceil() as i32),
                renew_time: Some(MicroTime(Timestamp::now())),
                ..Default::default()
            }),
        };
        lease
            .labels_mut()
            .insert(keys::PROVIDER.to_owned(), subject.provider.to_string());
        lease
    }

    /// Moves the Ready condition's heartbeat time, which is what Kubernetes looks at, and nothing else.
    async fn touch_status(&self, name: &NodeName, subject: &Subject) -> Result<(), ApiError> {
        let ready = json!({"type": "Ready", "lastHeartbeatTime": api_time(Timestamp::now())});
        let patch = Patch::Strategic(
            json!({"metadata": {"uid": subject.uid}, "status": {"conditions": [ready]}}),
        );
        Api::<Node>::all(self.client.clone())
            .patch_status(name, &PatchParams::default(), &patch)
            .await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_nodes_spreads_evenly_over_the_interval() {
        for nodes in [10, 50, 1000, 5000] {
            let mut per_second = [0u32; 10];
            (1..=nodes).for_each(|index| {
                per_second[phase(index, Duration::from_secs(10)).as_secs() as usize] += 1
            });
            assert!(
                per_second
                    .iter()
                    .all(|count| count.abs_diff(nodes / 10) <= 2),
                "{per_second:?}"
            );
        }
    }
}
