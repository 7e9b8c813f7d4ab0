//! What a drain does about each pod, and which drains may run.

use std::time::Duration;

use farnode_core::{
    duration::{self, elapsed},
    keys,
};
use farnode_rules::{
    placement,
    pods::{self, is_ready},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Taint};

use super::{order::DrainOrder, record::RecordedPhase};

/// Grace periods end this long before the deadline, so that the pods have also left the cluster by
/// then.
const DEADLINE_MARGIN: Duration = Duration::from_secs(2);

/// A drain whose deadline is nearer than this, or past, still gets this long.
const SHORTEST_DRAIN: Duration = Duration::from_secs(10);

/// A pod that has come back despite the cordon is evicted again at this age.
const RETURNED_POD_AGE: Duration = Duration::from_secs(30);

/// A pod that is still there this long after its grace period is not about to go.
const STALLED_AFTER: Duration = Duration::from_secs(300);

/// Kubernetes' grace period for a pod that sets none.
const DEFAULT_GRACE_SECONDS: i64 = 30;

/// What a pod waits for once it has been evicted.
pub const TERMINATING: &str = "terminating";

/// What a drain does about one pod now.
#[derive(Clone, Debug, PartialEq)]
pub enum DrainVerdict {
    /// The pod stays on the node. This says what kind of pod it is.
    Skip(&'static str),
    /// The drain may not go on without a flag. This says which.
    Refuse(&'static str),
    /// The pod is looked at again later. This says what it waits for.
    Wait(String),
    Evict(PlannedEviction),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PlannedEviction {
    /// This is set if the grace period is to be shorter than the pod's own.
    pub grace_seconds: Option<u32>,
    /// The pod is evicted only if its workload has all its replicas.
    pub needs_all_replicas: bool,
    /// If a disruption budget blocks the eviction, the pod is deleted.
    pub delete_if_blocked: bool,
}

/// Decides for one drain.
#[derive(Clone, Copy)]
pub struct DrainPlanner<'a> {
    pub order: &'a DrainOrder,
    pub ordered_at: Timestamp,
}

impl DrainPlanner<'_> {
    /// Why the drain is over, if its time is up.
    pub fn overdue(&self, now: Timestamp) -> Option<String> {
        let taken = elapsed(self.ordered_at, now);
        if let Some(timeout) = self.order.timeout
            && taken >= timeout
        {
            return Some(format!("timed out after {}", duration::show(timeout)));
        }
        if self.order.deadline.is_some_and(|deadline| now >= deadline) && taken >= SHORTEST_DRAIN {
            return Some("the deadline has passed".to_owned());
        }
        None
    }

    /// A verdict on each of a node's pods, in the order in which to act. Unready pods come first,
    /// since they serve nobody.
    pub fn judge<'p>(&self, all: &'p [Pod], now: Timestamp) -> Vec<(&'p Pod, DrainVerdict)> {
        let going_first: Vec<_> = all
            .iter()
            .filter(|pod| pods::stays_on_drain(&pod.metadata).is_none() && !is_marked_last(pod))
            .collect();
        let mut verdicts: Vec<_> = all
            .iter()
            .map(|pod| (pod, self.verdict(pod, &going_first, now)))
            .collect();
        verdicts.sort_by_key(|(pod, _)| (is_marked_last(pod), is_ready(pod)));
        verdicts
    }

    /// The verdicts on the pods that are to leave, without those that stay on the node.
    pub fn judge_evictable<'p>(
        &self,
        all: &'p [Pod],
        now: Timestamp,
    ) -> Vec<(&'p Pod, DrainVerdict)> {
        let mut verdicts = self.judge(all, now);
        verdicts.retain(|(_, verdict)| !matches!(verdict, DrainVerdict::Skip(_)));
        verdicts
    }

    fn verdict(&self, pod: &Pod, going_first: &[&Pod], now: Timestamp) -> DrainVerdict {
        if let Some(kind) = pods::stays_on_drain(&pod.metadata) {
            return DrainVerdict::Skip(kind);
        }
        if let Some(ends_at) = &pod.metadata.deletion_timestamp {
            return self.verdict_on_terminating(pod, ends_at.0, now);
        }
        if pods::is_terminal(pod.status.as_ref()) {
            return DrainVerdict::Evict(PlannedEviction::default());
        }

        // With a deadline the machine goes in any case, so nothing is gained by sparing a pod.
        let has_deadline = self.order.deadline.is_some();
        if !has_deadline {
            if let Some(why) = self.missing_flags(pod) {
                return DrainVerdict::Refuse(why);
            }
            if self.has_just_returned(pod, now) {
                let why = "it tolerates the cordon, and came here during the drain";
                return DrainVerdict::Wait(why.to_owned());
            }
        }

        let own_grace = pod
            .spec
            .as_ref()
            .and_then(|spec| spec.termination_grace_period_seconds);
        let is_last_call = self.is_last_call(own_grace, now);
        if waits_for_others(pod, going_first) && !is_last_call {
            return DrainVerdict::Wait("goes last, once the other pods have gone".to_owned());
        }
        DrainVerdict::Evict(PlannedEviction {
            grace_seconds: self.shortened_grace(own_grace, now),
            needs_all_replicas: is_ready(pod) && !has_deadline && !self.order.ignore_replicas,
            delete_if_blocked: self.order.delete_blocked && is_last_call,
        })
    }

    /// A terminating pod is evicted again only to make it end before the deadline.
    fn verdict_on_terminating(
        &self,
        pod: &Pod,
        ends_at: Timestamp,
        now: Timestamp,
    ) -> DrainVerdict {
        let own_grace = pod.metadata.deletion_grace_period_seconds;
        if self
            .order
            .deadline
            .is_some_and(|deadline| ends_at > deadline)
            && let Some(grace) = self.shortened_grace(own_grace, now)
        {
            // The API server counts a new grace period from the first deletion, and cuts one that
            // has run out already to a second. In that case the pod keeps its own until the end.
            let remaining = ends_at.as_second() - now.as_second();
            let used_up = own_grace.unwrap_or_default().saturating_sub(remaining);
            if i64::from(grace) > used_up.saturating_add(1) || grace == 1 {
                return DrainVerdict::Evict(PlannedEviction {
                    grace_seconds: Some(grace),
                    ..Default::default()
                });
            }
        }
        DrainVerdict::Wait(match &pod.metadata.finalizers {
            Some(names) => format!("{TERMINATING}, with the finalizers {}", names.join(", ")),
            None => TERMINATING.to_owned(),
        })
    }

    /// The grace period that ends in time for the deadline, if that is shorter than the pod's own.
    fn shortened_grace(&self, own_grace: Option<i64>, now: Timestamp) -> Option<u32> {
        let available = elapsed(now, self.order.deadline?).saturating_sub(DEADLINE_MARGIN);
        let seconds = u32::try_from(available.as_secs())
            .unwrap_or(u32::MAX)
            .max(1);
        if i64::from(seconds) < own_grace.unwrap_or(DEFAULT_GRACE_SECONDS) {
            Some(seconds)
        } else {
            None
        }
    }

    /// Whether this is the last moment at which a pod still gets its whole grace period before the
    /// deadline. That is never so in the first half of the drain.
    fn is_last_call(&self, own_grace: Option<i64>, now: Timestamp) -> bool {
        let Some(deadline) = self.order.deadline else {
            return false;
        };
        let grace = Duration::from_secs(own_grace.unwrap_or(DEFAULT_GRACE_SECONDS).unsigned_abs());
        let needed = grace.saturating_add(DEADLINE_MARGIN * 2);
        let half_of_drain = elapsed(self.ordered_at, deadline) / 2;
        elapsed(now, deadline) <= needed.min(half_of_drain)
    }

    /// What evicting the pod would lose, and the flags that allow it, if the order lacks any.
    fn missing_flags(&self, pod: &Pod) -> Option<&'static str> {
        let has_empty_dir = pod
            .spec
            .iter()
            .flat_map(|spec| spec.volumes.iter().flatten())
            .any(|volume| volume.empty_dir.is_some());
        let loses_pod = pods::controller(&pod.metadata).is_none() && !self.order.force;
        let loses_data = has_empty_dir && !self.order.delete_emptydir_data;
        if loses_pod && loses_data {
            Some(
                "no controller would replace it, and it has emptyDir data: \
                 pass --force and --delete-emptydir-data",
            )
        } else if loses_pod {
            Some("no controller would replace it: pass --force")
        } else if loses_data {
            Some("its emptyDir data would be lost: pass --delete-emptydir-data")
        } else {
            None
        }
    }

    /// Whether the pod's controller has lately put it on the node despite the cordon. It would do
    /// so again as fast as the pod is evicted.
    fn has_just_returned(&self, pod: &Pod, now: Timestamp) -> bool {
        let is_new = pod
            .metadata
            .creation_timestamp
            .as_ref()
            .is_some_and(|created| {
                created.0 > self.ordered_at && elapsed(created.0, now) < RETURNED_POD_AGE
            });
        is_new && pods::controller(&pod.metadata).is_some() && tolerates_cordon(pod)
    }
}

/// Whether all of these pods should have ended long ago, as on a node whose kubelet is dead.
pub fn are_stalled(verdicts: &[(&Pod, DrainVerdict)], now: Timestamp) -> bool {
    verdicts.iter().all(|(pod, _)| {
        let ends_at = pod.metadata.deletion_timestamp.as_ref();
        ends_at.is_some_and(|ends_at| elapsed(ends_at.0, now) >= STALLED_AFTER)
    })
}

fn is_marked_last(pod: &Pod) -> bool {
    pods::is_marked(&pod.metadata, keys::EVICT_LAST)
}

/// Whether the pod is marked to go last, and has to wait for those that go first.
fn waits_for_others(pod: &Pod, going_first: &[&Pod]) -> bool {
    if !is_marked_last(pod) || going_first.is_empty() {
        return false;
    }
    // An unready pod's fellow replicas wait for its replacement, so it cannot wait for them.
    let owner = pods::controller(&pod.metadata);
    let has_fellow_replica = owner.is_some()
        && going_first
            .iter()
            .any(|other| pods::controller(&other.metadata) == owner);
    is_ready(pod) || !has_fellow_replica
}

fn tolerates_cordon(pod: &Pod) -> bool {
    let Some(spec) = &pod.spec else {
        return false;
    };
    let taint_keys = ["node.kubernetes.io/unschedulable", keys::DRAIN];
    taint_keys.into_iter().all(|key| {
        let taint = Taint {
            key: key.to_owned(),
            effect: "NoSchedule".to_owned(),
            ..Default::default()
        };
        placement::tolerates(spec, &taint)
    })
}

/// What decides a drain's place in the queue.
pub struct DrainQueueEntry {
    pub node: String,
    pub phase: RecordedPhase,
    pub ordered_at: Timestamp,
}

impl DrainQueueEntry {
    /// How many drains must end before this one, which is queued, may start. Drains start in the
    /// order in which they were asked for. `all` may include this one.
    pub fn drains_to_wait_for(&self, all: &[Self], max_concurrent: usize) -> usize {
        let is_ahead = |other: &&Self| match other.phase {
            RecordedPhase::Draining => true,
            RecordedPhase::Queued => {
                (other.ordered_at, &other.node) < (self.ordered_at, &self.node)
            }
            RecordedPhase::Drained | RecordedPhase::Failed => false,
        };
        let others = all.iter().filter(|other| other.node != self.node);
        (others.filter(is_ahead).count() + 1).saturating_sub(max_concurrent)
    }
}

#[cfg(test)]
mod tests;
