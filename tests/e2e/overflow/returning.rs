//! Replicas that move home.

use std::collections::HashMap;

use super::*;

#[tokio::test]
async fn replicas_come_home_one_at_a_time_within_their_budget_and_other_pods_stay() {
    let pool = OverflowPool::new("return", 0).await;
    let rig = &pool.rig;
    pool.taint("--overflow-backoff 1s").await;
    pool.enable(json!({})).await;
    pool.deploy("web", 3).await;
    pool.deploy("single", 1).await;
    rig.workload(
        "statefulsets",
        "db",
        pool.template("db"),
        json!({"replicas": 2}),
    )
    .await;
    rig.job("batch", pool.template("batch"), json!({"parallelism": 2}))
        .await;
    pool.wait_for_spread("web", [0, 3, 0]).await;
    let mut unmoved = Vec::new();
    for (app, count) in [("single", 1), ("db", 2), ("batch", 2)] {
        unmoved.extend(pool.wait_for_spread(app, [0, count, 0]).await);
    }
    let spec = json!({"minAvailable": 3, "selector": {"matchLabels": {"app": "web"}}});
    let budget = json!({"metadata": {"name": "web"}, "spec": spec});
    rig.create("poddisruptionbudgets", budget).await;
    let history = rig.history("pods", "").await;
    let placeholders = "/api/v1/namespaces/return-placeholders/pods";
    let placeholder_history = rig.history(placeholders, "").await;

    // With no room, the placeholder waits, and nothing is evicted.
    pool.enable(json!({"farnode.dev/overflow-return": "true"}))
        .await;
    placeholder_history
        .wait(|pod| condition(pod, "PodScheduled")["reason"] == "Unschedulable")
        .await;
    pool.resize_home(2).await;
    pool.wait_for_event("web", "NotReturned", "The disruption budget web")
        .await;
    pool.wait_for_spread("web", [0, 3, 0]).await;

    rig.patch(
        "poddisruptionbudgets",
        "web",
        json!({"spec": {"minAvailable": 0}}),
    )
    .await;
    pool.wait_for_spread("web", [2, 1, 0]).await;
    pool.resize_home(20).await;
    pool.wait_for_spread("web", [3, 0, 0]).await;
    rig.wait_all(placeholders, "", <[Value]>::is_empty).await;

    // Replay what the API server saw. The first eight states only bring the pods in.
    let mut serving = HashMap::new();
    for (index, pod) in history.states().iter().enumerate() {
        if name_of(pod).starts_with("web") {
            serving.insert(uid_of(pod).to_owned(), is_serving(pod));
        }
        assert!(index < 8 || serving.values().filter(|up| **up).count() >= 2);
    }
    assert_eq!(serving.len(), 6);
    for pod in unmoved {
        let now = rig.get("pods", name_of(&pod)).await;
        assert!(uid_of(&now) == uid_of(&pod) && is_serving(&now));
    }
    let states = placeholder_history.states();
    assert!(states.iter().all(|pod| name_of(pod) == name_of(&states[0])));
}

#[tokio::test]
async fn a_move_that_fails_is_not_repeated_at_once() {
    let pool = OverflowPool::new("bounce", 8).await;
    let rig = &pool.rig;
    pool.taint("--overflow-backoff 1h").await;
    pool.enable(json!({"farnode.dev/overflow-return": "true"}))
        .await;
    // A placeholder has no host port, so it finds room where the replica does not.
    let mut template = pool.template("web");
    template["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 8080}]);
    rig.workload("deployments", "web", template, json!({"replicas": 2}))
        .await;
    pool.wait_for_event("web", "NotReturned", "found no room at home after all")
        .await;
    let bounced = pool.wait_for_spread("web", [1, 1, 0]).await;

    // Another workload is moved meanwhile, which takes several rounds.
    pool.resize_home(1).await;
    pool.deploy("other", 2).await;
    pool.wait_for_spread("other", [0, 2, 0]).await;
    pool.resize_home(8).await;
    pool.wait_for_spread("other", [2, 0, 0]).await;
    assert_eq!(pool.wait_for_spread("web", [1, 1, 0]).await, bounced);
}

#[tokio::test]
async fn no_replica_moves_during_a_rollout_or_while_another_is_missing() {
    let pool = OverflowPool::new("short", 0).await;
    let rig = &pool.rig;
    pool.taint("").await;
    pool.enable(json!({"farnode.dev/overflow-return": "true"}))
        .await;
    for app in ["web", "rolling"] {
        pool.deploy(app, 3).await;
        pool.wait_for_spread(app, [0, 3, 0]).await;
    }
    // Its new pod fits no node, so the rollout never ends, and all three old ones serve.
    let stuck = json!({"spec": {"template": {"spec": {"nodeSelector": {"no": "node"}}}}});
    rig.patch("deployments", "rolling", stuck).await;
    rig.wait("deployments", "rolling", |it| it["status"]["replicas"] == 4)
        .await;
    pool.wait_for_event("rolling", "NotOverflowed", "its selectors")
        .await;

    // Home has room, but starts nothing.
    pool.home.script().refusal = Some(tonic::Status::unavailable("not yet"));
    pool.resize_home(20).await;
    pool.wait_for_spread("web", [0, 2, 0]).await;

    // Another workload's whole move comes after any further one of the first two.
    pool.resize_home(1).await;
    pool.deploy("later", 2).await;
    pool.wait_for_spread("later", [0, 2, 0]).await;
    pool.resize_home(20).await;
    pool.wait_for_spread("later", [0, 1, 0]).await;
    let evicted = rig.list("events", "fieldSelector=reason=Returning").await;
    let count = |app: &str| {
        let names = evicted
            .iter()
            .map(|event| text(&event["involvedObject"]["name"]));
        names.filter(|name| name.starts_with(app)).count()
    };
    assert_eq!([count("web"), count("rolling")], [1, 0]);
}
