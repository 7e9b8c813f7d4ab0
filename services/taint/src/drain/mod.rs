//! Carries out the drains that Nodes ask for.

mod evict;
mod plan;
pub mod report;
pub mod state;

use std::{collections::HashMap, sync::Arc, time::Duration};

pub use evict::Evictor;
use farnode_kube::{
    ApiError,
    events::{self, Recorder},
    names::NodeName,
    queue::{Next, Queue},
};
use farnode_server::text::clip;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use self::{
    plan::{Drain, Verdict},
    state::{LeftPod, Order, Phase, Record},
};
use crate::nodes::Nodes;

/// The time between two looks at a draining node's pods.
const PASS: Duration = Duration::from_secs(1);
const WORKERS: usize = 32;
const EVICTIONS_AT_ONCE: usize = 16;

/// How many pods the Node's annotation names. Every watcher of Nodes gets it, and all annotations share 256 KiB.
const NAMED_WHILE_RUNNING: usize = 20;
const NAMED_ON_FAILURE: usize = 500;
const NAMED_BYTES: usize = 160 << 10;

pub struct Drainer {
    nodes: Arc<Nodes>,
    evictor: Evictor,
    events: Recorder,
    limit: usize,
    scope: Selector,
    queue: Queue<NodeName>,
    /// Held while a drain leaves the queue, so that two cannot take the same place.
    starting: tokio::sync::Mutex<()>,
    /// When each running drain last looked at its pods.
    passes: Mutex<HashMap<NodeName, Instant>>,
}

fn left_pod(pod: &Pod, state: &str) -> LeftPod {
    LeftPod {
        namespace: pod.namespace().unwrap_or_default(),
        name: pod.name_any(),
        state: clip(state, 300).to_owned(),
    }
}

impl Drainer {
    pub fn new(
        nodes: Arc<Nodes>,
        evictor: Evictor,
        events: Recorder,
        limit: usize,
        scope: Selector,
    ) -> Self {
        let (queue, starting, passes) = Default::default();
        Self {
            nodes,
            evictor,
            events,
            limit,
            scope,
            queue,
            starting,
            passes,
        }
    }

    pub fn covers(&self, node: &Node) -> bool {
        self.scope.matches(node.labels())
    }

    fn drains(&self) -> impl Iterator<Item = Arc<Node>> {
        self.nodes
            .all()
            .into_iter()
            .filter(|node| state::has_drain(node) && self.covers(node))
    }

    pub async fn run(self: &Arc<Self>) {
        let notice = async {
            let mut changes = self.nodes.changes();
            // The queue cannot be judged from some of the Nodes.
            let _ = changes.wait_for(|current| *current).await;
            loop {
                self.drains()
                    .for_each(|node| self.queue.add(node.name_any().as_str().into()));
                sleep(Duration::from_millis(50)).await;
                let _ = changes.changed().await;
            }
        };
        tokio::join!(
            notice,
            self.queue
                .run("drains", WORKERS, |name| self.clone().reconcile(name))
        );
    }

    async fn reconcile(self: Arc<Self>, name: NodeName) -> Next {
        if let Some(wait) = self
            .passes
            .lock()
            .get(&name)
            .and_then(|last| PASS.checked_sub(last.elapsed()))
        {
            return Next::After(wait);
        }
        let next = match self.advance(&name).await {
            Ok(next) => next,
            Err(error) if error.is(404) => Next::Rest,
            Err(error) => {
                tracing::warn!(node = %name, %error, "cannot go on with the drain; retrying");
                Next::Retry
            }
        };
        if next == Next::Rest {
            self.passes.lock().remove(&name);
        }
        next
    }

    async fn advance(&self, name: &NodeName) -> Result<Next, ApiError> {
        let Some(cached) = self
            .nodes
            .get(name)
            .filter(|node| state::has_drain(node) && self.covers(node))
        else {
            return Ok(Next::Rest);
        };
        if Record::read(&cached)
            .is_some_and(|record| record.has_ended() && record.is_current(&cached))
        {
            return Ok(Next::Rest);
        }
        // From here on the live Node decides: a stale cache must not keep a cancelled drain evicting.
        let (node, _) = self
            .nodes
            .edit(name, |node| state::acknowledge(node, Timestamp::now()))
            .await?;
        let Some(record) = Record::read(&node).filter(|record| !record.has_ended()) else {
            return Ok(Next::Rest);
        };
        let Ok(order) = Order::read(&node, record.ordered_at) else {
            return Ok(Next::Rest);
        };
        let drain = Drain {
            order: &order,
            ordered_at: record.ordered_at,
        };
        if record.phase == Phase::Queued {
            return self.leave_queue(&node, record, drain).await;
        }
        self.passes.lock().insert(name.clone(), Instant::now());
        self.pass(&node, record, drain).await
    }

    async fn leave_queue(
        &self,
        node: &Node,
        record: Record,
        drain: Drain<'_>,
    ) -> Result<Next, ApiError> {
        let (name, _starting) = (node.name_any(), self.starting.lock().await);
        let others: Vec<_> = self
            .drains()
            .filter_map(|node| {
                Record::read(&node).map(|held| (node.name_any(), held.phase, held.ordered_at))
            })
            .collect();
        let ahead = if drain.order.deadline.is_some() {
            0
        } else {
            plan::ahead(&name, record.ordered_at, &others, self.limit)
        };
        if ahead == 0 {
            let start = |node: &mut Node| {
                if record.is_current(node) {
                    state::close(node, Timestamp::now());
                }
            };
            if self.nodes.edit(&name, start).await?.1 {
                tracing::info!(node = name, reason = drain.order.reason, "draining");
                self.events
                    .normal(events::about(node), "DrainStarted", &drain.order.reason);
            }
            return Ok(Next::After(Duration::ZERO));
        }
        let Some(cause) = drain.overdue(Timestamp::now()) else {
            let message = format!(
                "queued, since {} may run at once",
                count(self.limit, "drain")
            );
            self.note(node, &record, |record| record.message.clone_from(&message))
                .await?;
            // Any change to another drain wakes it too.
            return Ok(Next::After(if drain.order.timeout.is_some() {
                PASS
            } else {
                PASS * 30
            }));
        };
        let pods = self.evictor.pods_on(&name).await?;
        let evictable = drain
            .judge(&pods, Timestamp::now())
            .into_iter()
            .filter(|(_, verdict)| !matches!(verdict, Verdict::Skip(_)));
        let left = evictable
            .map(|(pod, _)| left_pod(pod, "the drain never left the queue"))
            .collect();
        self.conclude(
            node,
            &record,
            Phase::Failed,
            format!("{cause}, still queued"),
            left,
            true,
        )
        .await
    }

    /// One look at the node's pods, with every eviction that is possible now.
    async fn pass(&self, node: &Node, record: Record, drain: Drain<'_>) -> Result<Next, ApiError> {
        let (name, pods) = (
            node.name_any(),
            self.evictor.pods_on(&node.name_any()).await?,
        );
        let mut verdicts = drain.judge(&pods, Timestamp::now());
        verdicts.retain(|(_, verdict)| !matches!(verdict, Verdict::Skip(_)));
        if verdicts.is_empty() {
            return self
                .conclude(
                    node,
                    &record,
                    Phase::Drained,
                    "drained".to_owned(),
                    Vec::new(),
                    false,
                )
                .await;
        }
        let refused = verdicts.iter().filter_map(|(pod, verdict)| {
            if let Verdict::Refuse(why) = verdict {
                Some(left_pod(pod, why))
            } else {
                None
            }
        });
        if let refused @ [_, ..] = &refused.collect::<Vec<_>>()[..] {
            let message = needs_flag(refused);
            return self
                .conclude(
                    node,
                    &record,
                    Phase::Failed,
                    message,
                    refused.to_vec(),
                    false,
                )
                .await;
        }

        // Once time is up, evictions are only tried on paper, to say what blocks each pod.
        let overdue = drain.overdue(Timestamp::now());
        let attempts = verdicts.into_iter().map(|(pod, verdict)| {
            let (record, name, on_paper) = (&record, &name, overdue.is_some());
            async move {
                let cancelled = self
                    .nodes
                    .get(name)
                    .is_none_or(|node| !record.is_current(&node));
                match self.attempt(pod, verdict, on_paper || cancelled).await {
                    Err(blocker) => (false, left_pod(pod, &blocker)),
                    Ok(()) => (
                        true,
                        left_pod(
                            pod,
                            if on_paper {
                                "not evicted in time"
                            } else {
                                "terminating"
                            },
                        ),
                    ),
                }
            }
        });
        let mut left: Vec<_> = stream::iter(attempts.collect::<Vec<_>>())
            .buffered(EVICTIONS_AT_ONCE)
            .collect()
            .await;
        left.sort_by_key(|(moving, pod)| {
            (
                *moving || pod.state == "terminating",
                pod.namespace.clone(),
                pod.name.clone(),
            )
        });
        let left: Vec<_> = left.into_iter().map(|(_, pod)| pod).collect();
        if let Some(cause) = overdue {
            let message = format!("{cause}, with {} left", count(left.len(), "pod"));
            return self
                .conclude(node, &record, Phase::Failed, message, left, true)
                .await;
        }
        self.note(node, &record, |record| {
            record.message = format!("{} left", count(left.len(), "pod"));
            set_left(record, &left, NAMED_WHILE_RUNNING);
        })
        .await?;
        Ok(Next::After(PASS))
    }

    /// Acts on a verdict. `Err` says why the pod is not on its way.
    async fn attempt(&self, pod: &Pod, verdict: Verdict, dry_run: bool) -> Result<(), String> {
        match verdict {
            Verdict::Evict(eviction) => self.evictor.evict(pod, eviction, dry_run).await,
            Verdict::Skip(kind) => Err(format!("skipped: {kind}")),
            Verdict::Refuse(why) => Err(why.to_owned()),
            Verdict::Wait(why) => Err(why),
        }
    }

    async fn conclude(
        &self,
        node: &Node,
        record: &Record,
        phase: Phase,
        message: String,
        left: Vec<LeftPod>,
        timed_out: bool,
    ) -> Result<Next, ApiError> {
        let written = self.note(node, record, |record| {
            (record.phase, record.message, record.timed_out) = (phase, message.clone(), timed_out);
            set_left(record, &left, NAMED_ON_FAILURE);
        });
        if !written.await? {
            return Ok(Next::After(Duration::ZERO));
        }
        let summary = report::with_pods(&message, &left);
        tracing::info!(
            node = node.name_any(),
            result = summary,
            "the drain has ended"
        );
        match phase {
            Phase::Failed => self
                .events
                .warning(events::about(node), "DrainFailed", &summary),
            _ => self.events.normal(events::about(node), "Drained", &summary),
        }
        Ok(Next::Rest)
    }

    /// Changes the record, unless the drain has been cancelled or replaced. Returns whether that was a change.
    async fn note(
        &self,
        node: &Node,
        record: &Record,
        change: impl Fn(&mut Record),
    ) -> Result<bool, ApiError> {
        let mut changed = record.clone();
        change(&mut changed);
        if changed == *record {
            return Ok(false);
        }
        let edit = |node: &mut Node| {
            if let Some(mut held) = Record::read(node).filter(|_| record.is_current(node)) {
                change(&mut held);
                held.write(node);
            }
        };
        Ok(self.nodes.edit(&node.name_any(), edit).await?.1)
    }
}

fn set_left(record: &mut Record, left: &[LeftPod], most_named: usize) {
    let number = u32::try_from(left.len()).unwrap_or(u32::MAX);
    (record.gone, record.left) = (
        record
            .gone
            .saturating_add(record.left.saturating_sub(number)),
        number,
    );
    let mut bytes = 0;
    let fits = |pod: &&LeftPod| {
        bytes += serde_json::json!(pod).to_string().len();
        bytes <= NAMED_BYTES
    };
    record.pods = left
        .iter()
        .take(most_named)
        .take_while(fits)
        .cloned()
        .collect();
}

fn needs_flag(refused: &[LeftPod]) -> String {
    format!(
        "{} cannot be evicted without a flag",
        count(refused.len(), "pod")
    )
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
