//! Carries out the drains that Nodes ask for. Only the leader runs this.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_core::names::NodeName;
use farnode_kube::{
    ApiError, Bucket,
    events::{self, Recorder},
    queue::{Next, Queue},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    conditions::{self, ConditionRule},
    messages::{count, needs_flag, with_pods},
    order::DrainOrder,
    pass::{EvictionPass, PassOutcome, refusal_allowance},
    plan::{DrainPlanner, DrainQueueEntry, DrainVerdict, TERMINATING, are_stalled},
    record::{DrainRecord, LeftPod, RecordedPhase},
    refusals::RefusalHistory,
    requests, state,
};
use crate::{
    eviction::{EvictionMode, Evictor},
    nodes::ClusterNodes,
};

/// The time between passes. A *pass* lists a draining node's pods, and evicts those that it can.
const PASS_PERIOD: Duration = Duration::from_secs(1);

/// How often a queued drain with no timeout is looked at, if no Node changes.
const QUEUED_RECHECK: Duration = Duration::from_secs(30);

/// Changes to Nodes within this time share one look at the drains.
const NODE_DEBOUNCE: Duration = Duration::from_millis(50);

const WORKERS: usize = 32;

/// How many pods a running drain's record names. Every watcher of Nodes gets each version of it.
const NAMED_WHILE_RUNNING: usize = 20;
const NAMED_ON_FAILURE: usize = 500;

pub struct Drainer {
    nodes: Arc<ClusterNodes>,
    evictor: Arc<Evictor>,
    events: Recorder,
    max_concurrent: usize,
    /// Only the Nodes that this matches are drained.
    selector: Selector,
    condition_rules: Vec<ConditionRule>,
    work: Queue<NodeName>,
    /// This is held while a queued drain is looked at, so that two cannot take the same free place.
    start_lock: tokio::sync::Mutex<()>,
    /// When each running drain began its latest pass.
    last_passes: Mutex<HashMap<NodeName, Instant>>,
    refusals: Mutex<HashMap<NodeName, RefusalHistory>>,
    refusal_allowance: Bucket,
}

/// A drain that has not ended, as it was read from the live Node.
struct UnfinishedDrain {
    node: Node,
    record: DrainRecord,
    order: DrainOrder,
    /// What is wrong with a request that the order leaves out.
    problem: Option<String>,
}

impl UnfinishedDrain {
    fn read(node: Node) -> Option<Self> {
        let record = DrainRecord::read_unfinished(&node)?;
        let merged = requests::merge(&node, &record);
        Some(Self {
            node,
            record,
            order: merged.order?,
            problem: merged.problem,
        })
    }

    fn planner(&self) -> DrainPlanner<'_> {
        DrainPlanner {
            order: &self.order,
            ordered_at: self.record.ordered_at,
        }
    }
}

enum DrainEnding {
    Drained,
    /// These pods cannot be evicted without a flag that the order lacks.
    Refused(Vec<LeftPod>),
    TimedOut {
        message: String,
        left: Vec<LeftPod>,
    },
}

impl Drainer {
    pub fn new(
        nodes: Arc<ClusterNodes>,
        evictor: Arc<Evictor>,
        events: Recorder,
        max_concurrent: usize,
        selector: Selector,
        condition_rules: Vec<ConditionRule>,
    ) -> Self {
        Self {
            nodes,
            evictor,
            events,
            max_concurrent,
            selector,
            condition_rules,
            work: Queue::default(),
            start_lock: Default::default(),
            last_passes: Mutex::default(),
            refusals: Mutex::default(),
            refusal_allowance: refusal_allowance(),
        }
    }

    /// Runs until dropped.
    pub async fn run(self: &Arc<Self>) {
        let workers = self
            .work
            .run("drains", WORKERS, |name| self.clone().reconcile(name));
        tokio::join!(self.follow_nodes(), workers);
    }

    /// Looks at every drain after any change to a Node, since one drain's end lets another start.
    async fn follow_nodes(&self) {
        let mut changes = self.nodes.changes();
        // A drain's place in the queue cannot be judged from only some of the Nodes.
        let _ = changes.wait_for(|is_current| *is_current).await;
        loop {
            for node in self.nodes_with_drains() {
                self.work.add(node.name_any().as_str().into());
            }
            sleep(NODE_DEBOUNCE).await;
            let _ = changes.changed().await;
        }
    }

    fn has_drain_of_ours(&self, node: &Node) -> bool {
        (state::has_drain(node) || self.has_new_condition(node))
            && self.selector.matches(node.labels())
    }

    /// Whether a condition for which the Node is drained has come or gone.
    fn has_new_condition(&self, node: &Node) -> bool {
        conditions::is_out_of_step(&self.condition_rules, node)
    }

    fn nodes_with_drains(&self) -> impl Iterator<Item = Arc<Node>> {
        self.nodes
            .all()
            .into_iter()
            .filter(|node| self.has_drain_of_ours(node))
    }

    async fn reconcile(self: Arc<Self>, name: NodeName) -> Next {
        // A pass changes the Node, which would otherwise bring on the next pass at once.
        let last_pass = self.last_passes.lock().get(&name).copied();
        if let Some(wait) = last_pass.and_then(|last| PASS_PERIOD.checked_sub(last.elapsed())) {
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
            self.last_passes.lock().remove(&name);
            self.refusals.lock().remove(&name);
        }
        next
    }

    async fn advance(&self, name: &NodeName) -> Result<Next, ApiError> {
        if !self
            .nodes
            .get(name)
            .is_some_and(|cached| self.needs_work(&cached))
        {
            return Ok(Next::Rest);
        }
        // From here on the live Node decides, so that a stale cache cannot keep a cancelled drain
        // evicting.
        let acknowledge = |node: &mut Node| {
            conditions::apply(&self.condition_rules, node);
            state::acknowledge(node, Timestamp::now());
        };
        let live = self.nodes.edit(name, acknowledge).await?.object;
        let Some(drain) = UnfinishedDrain::read(live) else {
            return Ok(Next::Rest);
        };

        if drain.record.phase == RecordedPhase::Queued {
            return self.advance_queued(&drain).await;
        }
        self.last_passes.lock().insert(name.clone(), Instant::now());
        self.pass(&drain).await
    }

    /// A drain that has ended needs work only if it has been cancelled or asked for anew.
    fn needs_work(&self, node: &Node) -> bool {
        let is_settled = |record: DrainRecord| record.has_ended() && record.is_current(node);
        self.has_drain_of_ours(node)
            && (self.has_new_condition(node) || !DrainRecord::read(node).is_some_and(is_settled))
    }

    async fn advance_queued(&self, drain: &UnfinishedDrain) -> Result<Next, ApiError> {
        let _starting = self.start_lock.lock().await;
        if self.may_start(drain) {
            self.start(drain).await?;
            return Ok(Next::After(Duration::ZERO));
        }
        if let Some(cause) = drain.planner().overdue(Timestamp::now()) {
            return self.time_out_in_queue(drain, &cause).await;
        }

        let limit = count(self.max_concurrent, "drain");
        let message = format!("queued, since {limit} may run at once");
        self.update_record(drain, |record| record.message.clone_from(&message))
            .await?;
        // The end of another drain wakes this one, but the end of its own timeout does not.
        let has_timeout = drain.order.timeout.is_some();
        Ok(Next::After(if has_timeout {
            PASS_PERIOD
        } else {
            QUEUED_RECHECK
        }))
    }

    fn may_start(&self, drain: &UnfinishedDrain) -> bool {
        if drain.order.deadline.is_some() {
            return true;
        }
        let entry = |node: &Node, record: &DrainRecord| DrainQueueEntry {
            node: node.name_any(),
            phase: record.phase,
            ordered_at: record.ordered_at,
        };
        let all: Vec<_> = self
            .nodes_with_drains()
            .filter_map(|node| {
                let record = DrainRecord::read(&node).filter(|record| !record.is_stalled)?;
                Some(entry(&node, &record))
            })
            .collect();
        entry(&drain.node, &drain.record).drains_to_wait_for(&all, self.max_concurrent) == 0
    }

    async fn start(&self, drain: &UnfinishedDrain) -> Result<(), ApiError> {
        let name = drain.node.name_any();
        let start = |node: &mut Node| {
            if drain.record.is_current(node) {
                state::start(node, Timestamp::now());
            }
        };
        if self.nodes.edit(&name, start).await?.changed {
            let reason = &drain.order.reason;
            tracing::info!(node = name, reason, "draining");
            self.events
                .normal(events::about(&drain.node), "DrainStarted", reason);
        }
        Ok(())
    }

    async fn time_out_in_queue(
        &self,
        drain: &UnfinishedDrain,
        cause: &str,
    ) -> Result<Next, ApiError> {
        let pods = self.evictor.pods_on(&drain.node.name_any()).await?;
        let left = drain
            .planner()
            .judge_evictable(&pods, Timestamp::now())
            .into_iter()
            .map(|(pod, _)| LeftPod::new(pod, "the drain never left the queue"))
            .collect();
        let message = format!("{cause}, still queued");
        self.end(drain, DrainEnding::TimedOut { message, left })
            .await
    }

    async fn pass(&self, drain: &UnfinishedDrain) -> Result<Next, ApiError> {
        let pods = self.evictor.pods_on(&drain.node.name_any()).await?;
        let verdicts = drain.planner().judge_evictable(&pods, Timestamp::now());
        if verdicts.is_empty() {
            return self.end(drain, DrainEnding::Drained).await;
        }
        let refused = refused_pods(&verdicts);
        if !refused.is_empty() {
            return self.end(drain, DrainEnding::Refused(refused)).await;
        }

        if let Some(cause) = drain.planner().overdue(Timestamp::now()) {
            if let Some(spent) = requests::spent_by(&drain.node, &drain.record, Timestamp::now()) {
                self.update_record(drain, |record| record.spent.clone_from(&spent))
                    .await?;
                return Ok(Next::After(Duration::ZERO));
            }
            // These evictions only find out what blocks each pod.
            let left = self.evict_all(drain, &verdicts, EvictionMode::DryRun).await;
            let message = format!("{cause}, with {} left", count(left.len(), "pod"));
            return self
                .end(drain, DrainEnding::TimedOut { message, left })
                .await;
        }

        let left = self.evict_all(drain, &verdicts, EvictionMode::Real).await;
        let is_stalled = are_stalled(&verdicts, Timestamp::now());
        let note_progress = |record: &mut DrainRecord| {
            record.is_stalled = is_stalled;
            record.message = format!("{} left", count(left.len(), "pod"));
            if let Some(problem) = &drain.problem {
                record.message += &format!("; ignoring {problem}");
            }
            record.set_left(&left, NAMED_WHILE_RUNNING);
        };
        self.update_record(drain, note_progress).await?;
        Ok(Next::After(PASS_PERIOD))
    }

    /// Acts on every verdict, and returns each pod's state. Blocked pods come first, so that they
    /// are the ones that the record names.
    async fn evict_all(
        &self,
        drain: &UnfinishedDrain,
        verdicts: &[(&Pod, DrainVerdict)],
        mode: EvictionMode,
    ) -> Vec<LeftPod> {
        let name = NodeName::from(drain.node.name_any().as_str());
        let is_current = || {
            let cached = self.nodes.get(&name);
            cached.is_some_and(|node| drain.record.is_current(&node))
        };
        let pass = EvictionPass {
            evictor: &self.evictor,
            allowance: &self.refusal_allowance,
            mode,
            is_wanted: &is_current,
        };
        let mut history = self.refusals.lock().remove(&name).unwrap_or_default();
        let outcomes = pass.run(verdicts, &mut history).await;
        self.refusals.lock().insert(name.clone(), history);

        let state_if_evicted = match mode {
            EvictionMode::Real => TERMINATING,
            EvictionMode::DryRun => "not evicted in time",
        };
        let mut blocked = Vec::new();
        let mut unblocked = Vec::new();
        for ((pod, _), outcome) in verdicts.iter().zip(outcomes) {
            match outcome {
                PassOutcome::Evicted => unblocked.push(LeftPod::new(pod, state_if_evicted)),
                PassOutcome::Behind(_) if mode == EvictionMode::DryRun => {
                    unblocked.push(LeftPod::new(pod, state_if_evicted));
                }
                PassOutcome::Stays(why) if why == TERMINATING => {
                    unblocked.push(LeftPod::new(pod, &why));
                }
                PassOutcome::Stays(why) | PassOutcome::Behind(why) => {
                    blocked.push(LeftPod::new(pod, &why));
                }
            }
        }
        for pods in [&mut blocked, &mut unblocked] {
            pods.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        }
        blocked.append(&mut unblocked);
        blocked
    }

    async fn end(&self, drain: &UnfinishedDrain, ending: DrainEnding) -> Result<Next, ApiError> {
        let is_drained = matches!(ending, DrainEnding::Drained);
        let timed_out = matches!(ending, DrainEnding::TimedOut { .. });
        let (message, left) = match ending {
            DrainEnding::Drained => ("drained".to_owned(), Vec::new()),
            DrainEnding::Refused(refused) => (needs_flag(&refused), refused),
            DrainEnding::TimedOut { message, left } => (message, left),
        };

        let note_ending = |record: &mut DrainRecord| {
            record.phase = if is_drained {
                RecordedPhase::Drained
            } else {
                RecordedPhase::Failed
            };
            record.message.clone_from(&message);
            record.timed_out = timed_out;
            record.set_left(&left, NAMED_ON_FAILURE);
        };
        if !self.update_record(drain, note_ending).await? {
            // The drain has been cancelled or replaced, so its Node needs another look.
            return Ok(Next::After(Duration::ZERO));
        }

        let summary = with_pods(&message, &left);
        tracing::info!(
            node = drain.node.name_any(),
            result = summary,
            "the drain has ended"
        );
        let about = events::about(&drain.node);
        if is_drained {
            self.events.normal(about, "Drained", &summary);
        } else {
            self.events.warning(about, "DrainFailed", &summary);
        }
        Ok(Next::Rest)
    }

    /// Changes the record on the live Node, unless the drain has been cancelled or replaced.
    /// Returns whether anything was written.
    async fn update_record(
        &self,
        drain: &UnfinishedDrain,
        change: impl Fn(&mut DrainRecord),
    ) -> Result<bool, ApiError> {
        let mut changed = drain.record.clone();
        change(&mut changed);
        if changed == drain.record {
            return Ok(false);
        }

        let edit = |node: &mut Node| {
            if drain.record.is_current(node)
                && let Some(mut live_record) = DrainRecord::read(node)
            {
                change(&mut live_record);
                live_record.write(node);
            }
        };
        Ok(self.nodes.edit(&drain.node.name_any(), edit).await?.changed)
    }
}

fn refused_pods(verdicts: &[(&Pod, DrainVerdict)]) -> Vec<LeftPod> {
    verdicts
        .iter()
        .filter_map(|(pod, verdict)| match verdict {
            DrainVerdict::Refuse(why) => Some(LeftPod::new(pod, why)),
            _ => None,
        })
        .collect()
}
