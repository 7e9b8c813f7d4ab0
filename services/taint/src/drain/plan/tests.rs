use kube::ResourceExt;
use serde_json::json;

use super::*;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// A ready replica of a ReplicaSet, unless a word of its name says otherwise. Pods whose names hold
/// "sibling" have a ReplicaSet of their own.
fn pod(name: &str) -> Pod {
    let owner_uid = if name.contains("sibling") {
        "siblings"
    } else {
        "others"
    };
    let owner = |kind| {
        json!([{
            "apiVersion": "apps/v1",
            "kind": kind,
            "name": "o",
            "uid": owner_uid,
            "controller": true,
        }])
    };
    let mut metadata = json!({"name": name, "ownerReferences": owner("ReplicaSet")});
    let mut spec = json!({"containers": []});
    let mut status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    for word in name.split('-') {
        match word {
            "bare" => metadata["ownerReferences"] = json!([]),
            "daemon" => metadata["ownerReferences"] = owner("DaemonSet"),
            "mirror" => metadata["annotations"] = json!({"kubernetes.io/config.mirror": "x"}),
            "last" => metadata["annotations"] = json!({keys::EVICT_LAST: "True"}),
            "scratch" => spec["volumes"] = json!([{"name": "v", "emptyDir": {}}]),
            "returned" => {
                metadata["creationTimestamp"] = json!(at(5));
                spec["tolerations"] = json!([{"operator": "Exists"}]);
            }
            "unready" => status = json!({}),
            "done" => status = json!({"phase": "Succeeded"}),
            "terminating" => {
                metadata["deletionTimestamp"] = json!(at(600));
                metadata["deletionGracePeriodSeconds"] = json!(600);
            }
            _ => {}
        }
    }
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}

fn describe(verdict: &DrainVerdict) -> String {
    let eviction = match verdict {
        DrainVerdict::Skip(_) => return "skip".to_owned(),
        DrainVerdict::Refuse(_) => return "refuse".to_owned(),
        DrainVerdict::Wait(_) => return "wait".to_owned(),
        DrainVerdict::Evict(eviction) => eviction,
    };
    let mut words = "evict".to_owned();
    if let Some(grace) = eviction.grace_seconds {
        words += &format!(" in {grace}");
    }
    if eviction.needs_all_replicas {
        words += " if whole";
    }
    if eviction.delete_if_blocked {
        words += " or delete";
    }
    words
}

/// The verdicts at second `now` of a drain that was ordered at second 0.
fn judge(order: &DrainOrder, names: &[&str], now: i64) -> Vec<String> {
    let pods: Vec<_> = names.iter().map(|name| pod(name)).collect();
    let planner = DrainPlanner {
        order,
        ordered_at: at(0),
    };
    planner
        .judge(&pods, at(now))
        .iter()
        .map(|(pod, verdict)| format!("{}: {}", pod.name_any(), describe(verdict)))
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
    assert_eq!(judge(&DrainOrder::default(), &names, 0), expected);

    let with_flags = DrainOrder {
        force: true,
        delete_emptydir_data: true,
        ignore_replicas: true,
        ..Default::default()
    };
    assert_eq!(
        judge(&with_flags, &["bare-scratch"], 0),
        ["bare-scratch: evict"]
    );
}

#[test]
fn unready_pods_go_first_and_marked_ones_last_without_deadlock() {
    let judge = |names: &[&str]| judge(&DrainOrder::default(), names, 0);
    assert_eq!(
        judge(&["last", "web", "unready"]),
        ["unready: evict", "web: evict if whole", "last: wait"]
    );
    assert_eq!(
        judge(&["last", "terminating"]),
        ["terminating: wait", "last: wait"]
    );
    assert_eq!(
        judge(&["last", "daemon"]),
        ["daemon: skip", "last: evict if whole"]
    );
    assert_eq!(judge(&["sibling", "last-unready"])[1], "last-unready: wait");
    assert_eq!(
        judge(&["sibling", "sibling-last-unready"])[1],
        "sibling-last-unready: evict"
    );
}

#[test]
fn a_deadline_takes_everything_and_fits_the_grace() {
    let mut order = DrainOrder {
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

    order.delete_blocked = false;
    assert_eq!(judge(&order, &["web"], 500), ["web: evict in 1"]);
}

#[test]
fn a_pod_that_comes_back_is_not_evicted_in_a_tight_loop() {
    let order = DrainOrder::default();
    assert_eq!(judge(&order, &["returned"], 10), ["returned: wait"]);
    assert_eq!(
        judge(&order, &["returned"], 35),
        ["returned: evict if whole"]
    );
}

#[test]
fn the_queue_is_first_come_first_served() {
    let entry = |node: &str, phase, second| DrainQueueEntry {
        node: node.to_owned(),
        phase,
        ordered_at: at(second),
    };
    let all = [
        entry("a", RecordedPhase::Draining, 9),
        entry("b", RecordedPhase::Queued, 2),
        entry("c", RecordedPhase::Queued, 1),
        entry("d", RecordedPhase::Failed, 0),
    ];
    let [_, later, earlier, _] = &all;
    assert_eq!(earlier.drains_to_wait_for(&all, 1), 1);
    assert_eq!(earlier.drains_to_wait_for(&all, 2), 0);
    assert_eq!(later.drains_to_wait_for(&all, 2), 1);
}

#[test]
fn a_drain_is_stalled_once_all_its_pods_should_have_ended_long_ago() {
    let terminating = pod("terminating");
    let web = pod("web");
    let left = [&terminating, &web].map(|pod| (pod, DrainVerdict::Wait(String::new())));
    assert!(!are_stalled(&left[..1], at(899)) && are_stalled(&left[..1], at(900)));
    assert!(!are_stalled(&left, at(900)));
}
