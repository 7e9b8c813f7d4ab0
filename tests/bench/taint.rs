//! The taint service under load: overflow of a burst, and drains of a crowded node.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::{process::Command, time::sleep};

use crate::{
    contender::{Contender, Kind},
    scenarios::{SETTLE, Samples},
    stage::{FARNODE, Stage, send},
};

pub const GRANT_WRITES: &str = "overflow of 1,000 waiting pods, writes for each";
pub const GRANTED: &str = "overflow of 1,000 waiting pods, until all are granted (s)";
pub const GRANT_DELAY: &str =
    "one pod, from the end of its wait until bound, the slowest of 20 (ms)";
pub const REFUSALS: &str = "refused evictions a second, while a budget blocks 500 pods";
pub const BUDGET_OPENED: &str = "from the opening of that budget to the first eviction (s)";
pub const LEFT: &str = "of 500 replicas, left at a deadline of 30 s that a running drain is given";

const WAITING: usize = 1000;
const SINGLE_PODS: usize = 20;
const WAIT: Duration = Duration::from_secs(1);
const REPLICAS: usize = 500;

const PODS: &str = "/api/v1/namespaces/default/pods";

/// It tolerates nothing.
fn pod(number: usize) -> Value {
    let container = json!({"name": "main", "image": "none"});
    let metadata = json!({"name": format!("sim-{number}"), "labels": {"ours": "true"}});
    json!({"metadata": metadata, "spec": {"containers": [container]}})
}

async fn writes(stage: &Stage, what: &str) -> f64 {
    stage.writes().await.remove(what).unwrap_or_default()
}

pub async fn overflow() -> Samples {
    let mut stage = Stage::new().await;
    let mut contender = Contender::start(Kind::Farnode, 1, &mut stage).await;
    contender.replace_taint("--overflow --overflow-provider sim", &stage);
    let all = stage.pods();
    let granted = stage.view("/api/v1/pods", Some("farnode.dev/overflowed"));
    stage
        .each(0..WAITING, |number| ("POST", PODS.to_owned(), pod(number)))
        .await;
    // The scheduler writes each pod's status once, to call it unschedulable.
    while writes(&stage, "pods/status").await < WAITING as f64 {
        sleep(WAIT).await;
    }
    sleep(SETTLE).await;

    let before = writes(&stage, "pods/").await;
    let began = Instant::now();
    let metadata = json!({
        "labels": {"farnode.dev/overflow": "enabled"},
        "annotations": {"farnode.dev/overflow-after": "1s"},
    });
    let namespace = json!({"metadata": metadata});
    send(
        &stage.client,
        "PATCH",
        "/api/v1/namespaces/default",
        namespace,
    )
    .await;
    granted.until(|tally| tally.objects.len() == WAITING).await;
    let took = began.elapsed();
    all.until(|tally| tally.ready == WAITING).await;
    sleep(SETTLE).await;
    let patches = writes(&stage, "pods/").await - before;
    let own_events = "/api/v1/events?fieldSelector=source=farnode-taint";
    let events = send(&stage.client, "GET", own_events, Value::Null).await;
    let events = events.matches("involvedObject\":{\"kind").count() as f64;

    // Ready stands in for bound, and the wait is taken to begin with the pod. Both only add time.
    let mut slowest = Duration::ZERO;
    for number in WAITING..WAITING + SINGLE_PODS {
        let began = Instant::now();
        send(&stage.client, "POST", PODS, pod(number)).await;
        all.until(|tally| tally.ready > number).await;
        slowest = slowest.max(began.elapsed() - WAIT);
    }
    vec![
        (GRANT_WRITES, (patches + events) / WAITING as f64),
        (GRANTED, took.as_secs_f64()),
        (GRANT_DELAY, slowest.as_secs_f64() * 1000.0),
    ]
}

pub async fn drains() -> Samples {
    let mut stage = Stage::new().await;
    let mut contender = Contender::start(Kind::Farnode, 1, &mut stage).await;
    contender.replace_taint("--pin-daemonsets=false", &stage);
    let view = stage.pods();
    let client = &stage.client;
    let selector = json!({"matchLabels": {"ours": "true"}});
    let mut template = pod(0);
    template["spec"]["tolerations"] =
        json!([{"key": "virtual-kubelet.io/provider", "operator": "Exists"}]);
    let spec = json!({"replicas": REPLICAS, "selector": selector, "template": template});
    let deployment = json!({"metadata": {"name": "web"}, "spec": spec});
    send(
        client,
        "POST",
        "/apis/apps/v1/namespaces/default/deployments",
        deployment,
    )
    .await;
    view.until(|tally| tally.ready == REPLICAS).await;

    let budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
    let spec = json!({"minAvailable": REPLICAS, "selector": selector});
    send(
        client,
        "POST",
        budgets,
        json!({"metadata": {"name": "web"}, "spec": spec}),
    )
    .await;
    sleep(SETTLE).await;
    let annotate = async |annotations: Value| {
        let node = json!({"metadata": {"annotations": annotations}});
        send(client, "PATCH", "/api/v1/nodes/sim-0", node).await;
    };
    let began = Instant::now();
    annotate(json!({"farnode.dev/drain": "bench", "farnode.dev/drain-options": "ignore-replicas"}))
        .await;
    sleep(Duration::from_secs(10)).await;
    let refusals = writes(&stage, "pods/eviction").await / began.elapsed().as_secs_f64();

    let began = Instant::now();
    let one_fewer = json!({"spec": {"minAvailable": REPLICAS - 1}});
    send(client, "PATCH", &format!("{budgets}/web"), one_fewer).await;
    view.until(|tally| tally.ready < REPLICAS).await;
    let opened = began.elapsed();

    // A plain drain now waits for the replacement, which has nowhere to go.
    annotate(json!({"farnode.dev/drain-options": null})).await;
    sleep(SETTLE).await;
    send(client, "DELETE", &format!("{budgets}/web"), Value::Null).await;
    sleep(Duration::from_secs(5)).await;
    assert_eq!(view.0.lock().unwrap().ready, REPLICAS - 1);
    let mut drain = Command::new(FARNODE);
    drain.args("nodes --server unix:taint drain sim-0 --deadline 30s".split(' '));
    drain.current_dir(&stage.dir).output().await.unwrap();
    let left = view.0.lock().unwrap().ready;
    vec![
        (REFUSALS, refusals),
        (BUDGET_OPENED, opened.as_secs_f64()),
        (LEFT, left as f64),
    ]
}
