//! What a drain does about each pod, and which drains may run. Pure.

use std::time::Duration;

use farnode_kube::{keys, placement, pods};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Taint};

use super::state::{Order, Phase};

/// Grace periods end this long before the deadline, so that the pods are also gone from the cluster by then.
const MARGIN: Duration = Duration::from_secs(2);

/// A drain whose deadline is nearer than this, or past, still gets this long.
const LAST_CHANCE: Duration = Duration::from_secs(10);

/// A pod that has come back despite the cordon is evicted again at this age.
const RETURN_PACE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// Not the drain's business.
    Skip(&'static str),
    /// The drain may not go on without a flag.
    Refuse(&'static str),
    Wait(String),
    Evict(Eviction),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Eviction {
    /// In seconds, if it is to be shorter than the pod's own.
    pub grace: Option<u32>,
    /// Only if its workload has all its other replicas.
    pub mind_replicas: bool,
    /// If a budget blocks the eviction, delete the pod.
    pub or_delete: bool,
}

#[derive(Clone, Copy)]
pub struct Drain<'a> {
    pub order: &'a Order,
    pub ordered_at: Timestamp,
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn until(from: Timestamp, to: Timestamp) -> Duration {
    from.duration_until(to).try_into().unwrap_or_default()
}

impl Drain<'_> {
    /// Why the drain is over, if its time is up.
    pub fn overdue(&self, now: Timestamp) -> Option<String> {
        let taken = until(self.ordered_at, now);
        match (self.order.timeout, self.order.deadline) {
            (Some(timeout), _) if taken >= timeout => Some(format!(
                "timed out after {}",
                farnode_server::flags::show(timeout)
            )),
            (_, Some(deadline)) if now >= deadline && taken >= LAST_CHANCE => {
                Some("the deadline has passed".to_owned())
            }
            _ => None,
        }
    }

    /// A verdict on each pod, in the order in which to act: unready ones first, as they serve nobody.
    pub fn judge<'p>(&self, all: &'p [Pod], now: Timestamp) -> Vec<(&'p Pod, Verdict)> {
        let is_last = |pod: &Pod| pods::is_marked(&pod.metadata, keys::EVICT_LAST);
        let earlier: Vec<_> = all
            .iter()
            .filter(|pod| pods::stays_on_drain(&pod.metadata).is_none() && !is_last(pod))
            .collect();
        let must_wait = |pod: &Pod| {
            // Its fellow replicas wait for an unready pod's replacement, so it cannot wait for them.
            let owner = pods::controller(&pod.metadata);
            let holds_up_others = !is_ready(pod)
                && owner.is_some()
                && earlier
                    .iter()
                    .any(|other| pods::controller(&other.metadata) == owner);
            is_last(pod) && !earlier.is_empty() && !holds_up_others
        };
        let mut verdicts: Vec<_> = all
            .iter()
            .map(|pod| (pod, self.verdict(pod, must_wait(pod), now)))
            .collect();
        verdicts.sort_by_key(|(pod, _)| (is_last(pod), is_ready(pod)));
        verdicts
    }

    fn verdict(&self, pod: &Pod, goes_last: bool, now: Timestamp) -> Verdict {
        if let Some(kind) = pods::stays_on_drain(&pod.metadata) {
            return Verdict::Skip(kind);
        }
        let (order, spec) = (self.order, pod.spec.as_ref());
        let fitting = order.deadline.map(|deadline| {
            until(now, deadline)
                .saturating_sub(MARGIN)
                .as_secs()
                .clamp(1, u32::MAX.into()) as u32
        });
        let shortened =
            |own: Option<i64>| fitting.filter(|fitting| i64::from(*fitting) < own.unwrap_or(30));
        if let Some(due) = &pod.metadata.deletion_timestamp {
            let own = pod.metadata.deletion_grace_period_seconds;
            // The API server cuts a new grace period to a second if more than that has passed since the deletion,
            // so then the pod keeps its own until the end.
            let elapsed = own
                .unwrap_or_default()
                .saturating_sub(due.0.as_second() - now.as_second());
            let too_late = order.deadline.is_some_and(|deadline| due.0 > deadline);
            let grace = shortened(own)
                .filter(|grace| too_late && (i64::from(*grace) > elapsed + 1 || *grace == 1));
            return match (grace, &pod.metadata.finalizers) {
                (Some(_), _) => Verdict::Evict(Eviction {
                    grace,
                    ..Default::default()
                }),
                (None, Some(finalizers)) => Verdict::Wait(format!(
                    "terminating, with the finalizers {}",
                    finalizers.join(", ")
                )),
                (None, None) => Verdict::Wait("terminating".to_owned()),
            };
        }
        if pods::is_terminal(pod.status.as_ref()) {
            return Verdict::Evict(Eviction::default());
        }

        let regardless = order.deadline.is_some();
        let has_empty_dir = spec
            .iter()
            .flat_map(|spec| spec.volumes.iter().flatten())
            .any(|volume| volume.empty_dir.is_some());
        let needs_force = pods::controller(&pod.metadata).is_none() && !order.force;
        match (needs_force, has_empty_dir && !order.delete_emptydir_data) {
            _ if regardless => {}
            (true, true) => {
                return Verdict::Refuse(
                    "no controller would replace it, and it has emptyDir data: pass --force and --delete-emptydir-data",
                );
            }
            (true, false) => {
                return Verdict::Refuse("no controller would replace it: pass --force");
            }
            (false, true) => {
                return Verdict::Refuse(
                    "its emptyDir data would be lost: pass --delete-emptydir-data",
                );
            }
            (false, false) => {}
        }

        // Its controller would put it back here as fast as it is evicted.
        let age = pod
            .metadata
            .creation_timestamp
            .as_ref()
            .filter(|created| created.0 > self.ordered_at)
            .map(|created| until(created.0, now));
        let cordon = ["node.kubernetes.io/unschedulable", keys::DRAIN].map(|key| Taint {
            key: key.to_owned(),
            effect: "NoSchedule".to_owned(),
            ..Default::default()
        });
        let ignores_cordon =
            spec.is_some_and(|spec| cordon.iter().all(|taint| placement::tolerates(spec, taint)));
        if ignores_cordon
            && pods::controller(&pod.metadata).is_some()
            && !regardless
            && age.is_some_and(|age| age < RETURN_PACE)
        {
            return Verdict::Wait(
                "it tolerates the cordon, and came here during the drain".to_owned(),
            );
        }

        // The last moment at which the pod still gets its grace period, but never in the drain's first half.
        let own_grace = spec.and_then(|spec| spec.termination_grace_period_seconds);
        let needed =
            Duration::from_secs(own_grace.unwrap_or(30).unsigned_abs()).saturating_add(MARGIN * 2);
        let last_call = order.deadline.is_some_and(|deadline| {
            until(now, deadline) <= needed.min(until(self.ordered_at, deadline) / 2)
        });
        if goes_last && !last_call {
            return Verdict::Wait("goes last, once the other pods have gone".to_owned());
        }
        Verdict::Evict(Eviction {
            grace: shortened(own_grace),
            mind_replicas: is_ready(pod) && !regardless && !order.ignore_replicas,
            or_delete: order.delete_blocked && last_call,
        })
    }
}

/// How many drains must end before the named one, which is queued, may start. First come, first served.
pub fn ahead(
    name: &str,
    ordered_at: Timestamp,
    others: &[(String, Phase, Timestamp)],
    limit: usize,
) -> usize {
    let before = others.iter().filter(|(other, phase, at)| match phase {
        _ if other == name => false,
        Phase::Draining => true,
        Phase::Queued => (*at, other.as_str()) < (ordered_at, name),
        Phase::Drained | Phase::Failed => false,
    });
    (before.count() + 1).saturating_sub(limit)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// A ready replica of a ReplicaSet, unless its name says otherwise.
    fn pod(name: &str) -> Pod {
        let owner = |kind| json!([{"apiVersion": "apps/v1", "kind": kind, "name": "o", "uid": name.contains("sibling").to_string(), "controller": true}]);
        let mut pod = json!({
            "metadata": {"name": name, "ownerReferences": owner("ReplicaSet")},
            "spec": {"containers": []},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        for word in name.split('-') {
            match word {
                "bare" => pod["metadata"]["ownerReferences"] = json!([]),
                "daemon" => pod["metadata"]["ownerReferences"] = owner("DaemonSet"),
                "mirror" => {
                    pod["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "x"})
                }
                "last" => pod["metadata"]["annotations"] = json!({keys::EVICT_LAST: "True"}),
                "scratch" => pod["spec"]["volumes"] = json!([{"name": "v", "emptyDir": {}}]),
                "returned" => {
                    (
                        pod["metadata"]["creationTimestamp"],
                        pod["spec"]["tolerations"],
                    ) = (json!(at(5)), json!([{"operator": "Exists"}]))
                }
                "unready" => pod["status"] = json!({}),
                "done" => pod["status"] = json!({"phase": "Succeeded"}),
                "terminating" => {
                    (
                        pod["metadata"]["deletionTimestamp"],
                        pod["metadata"]["deletionGracePeriodSeconds"],
                    ) = (json!(at(600)), json!(600))
                }
                _ => {}
            }
        }
        serde_json::from_value(pod).unwrap()
    }

    fn judge(order: &Order, names: &[&str], now: i64) -> Vec<String> {
        let pods: Vec<_> = names.iter().map(|name| pod(name)).collect();
        let describe = |(pod, verdict): (&Pod, Verdict)| {
            let verdict = match verdict {
                Verdict::Evict(Eviction {
                    grace,
                    mind_replicas,
                    or_delete,
                }) => {
                    let grace = grace
                        .map(|grace| format!(" in {grace}"))
                        .unwrap_or_default();
                    format!(
                        "evict{grace}{}{}",
                        if mind_replicas { " if whole" } else { "" },
                        if or_delete { " or delete" } else { "" }
                    )
                }
                other => format!("{other:?}")
                    .split('(')
                    .next()
                    .unwrap()
                    .to_lowercase(),
            };
            format!("{}: {verdict}", pod.metadata.name.as_ref().unwrap())
        };
        Drain {
            order,
            ordered_at: at(0),
        }
        .judge(&pods, at(now))
        .into_iter()
        .map(describe)
        .collect()
    }

    #[test]
    fn pods_are_filtered_as_kubectl_filters_them() {
        let names = [
            "web",
            "daemon",
            "bare-mirror",
            "bare",
            "scratch",
            "bare-scratch-done",
            "bare-terminating",
        ];
        let expected = [
            "bare-scratch-done: evict",
            "web: evict if whole",
            "daemon: skip",
            "bare-mirror: skip",
            "bare: refuse",
            "scratch: refuse",
            "bare-terminating: wait",
        ];
        assert_eq!(judge(&Order::default(), &names, 0), expected);
        let flags = Order {
            force: true,
            delete_emptydir_data: true,
            ignore_replicas: true,
            ..Default::default()
        };
        assert_eq!(judge(&flags, &["bare-scratch"], 0), ["bare-scratch: evict"]);
    }

    #[test]
    fn unready_pods_go_first_and_marked_ones_last_without_deadlock() {
        let order = Order::default();
        assert_eq!(
            judge(&order, &["last", "web", "unready"], 0),
            ["unready: evict", "web: evict if whole", "last: wait"]
        );
        assert_eq!(
            judge(&order, &["last", "terminating"], 0),
            ["terminating: wait", "last: wait"]
        );
        assert_eq!(
            judge(&order, &["last", "daemon"], 0),
            ["daemon: skip", "last: evict if whole"]
        );
        assert_eq!(
            judge(&order, &["sibling", "last-unready"], 0)[1],
            "last-unready: wait"
        );
        assert_eq!(
            judge(&order, &["sibling", "sibling-last-unready"], 0)[1],
            "sibling-last-unready: evict"
        );
    }

    #[test]
    fn a_deadline_takes_everything_and_fits_the_grace() {
        let order = Order {
            deadline: Some(at(120)),
            delete_blocked: true,
            ..Default::default()
        };
        let names = ["bare-scratch", "terminating", "last"];
        assert_eq!(
            judge(&order, &names, 0),
            [
                "bare-scratch: evict",
                "terminating: evict in 118",
                "last: wait"
            ]
        );
        assert_eq!(
            judge(&order, &names, 100),
            [
                "bare-scratch: evict in 18 or delete",
                "terminating: wait",
                "last: evict in 18 or delete"
            ]
        );
        assert_eq!(
            judge(&order, &["terminating"], 117),
            ["terminating: evict in 1"]
        );
        assert_eq!(
            judge(
                &Order {
                    delete_blocked: false,
                    ..order
                },
                &["web"],
                500
            ),
            ["web: evict in 1"]
        );
    }

    #[test]
    fn a_pod_that_comes_back_is_not_evicted_in_a_tight_loop() {
        assert_eq!(
            [10, 35].map(|now| judge(&Order::default(), &["returned"], now)),
            [["returned: wait"], ["returned: evict if whole"]]
        );
    }

    #[test]
    fn the_queue_is_first_come_first_served() {
        let drains = [
            ("a", Phase::Draining, 9),
            ("b", Phase::Queued, 2),
            ("c", Phase::Queued, 1),
            ("d", Phase::Failed, 0),
        ];
        let drains = drains.map(|(name, phase, second)| (name.to_owned(), phase, at(second)));
        assert_eq!(
            [
                ahead("c", at(1), &drains, 1),
                ahead("c", at(1), &drains, 2),
                ahead("b", at(2), &drains, 2)
            ],
            [1, 0, 1]
        );
    }
}
