//! What is measured. Each run has a control plane of its own.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    contender::{Contender, Kind},
    stage::{Stage, send},
};

pub const READY: &str = "2,000 pods until Ready (s)";
pub const DELETED: &str = "deleting them (s)";
pub const P50: &str = "one pod, bound to Ready, p50 (ms)";
pub const P99: &str = "one pod, bound to Ready, p99 (ms)";
pub const STATUS_WRITES: &str = "status writes for each pod";
pub const EVENTS: &str = "Events for each pod, in the burst";
pub const CPU: &str = "CPU for each pod (ms)";
pub const MEMORY: &str = "memory, 1 node and 2,000 pods (MiB)";
pub const FLEET: &str = "memory, 100 nodes (MiB)";
pub const UNRELATED: &str = "added by unrelated Secrets and pods (MiB)";
pub const PEAK: &str = "peak memory, 2,000 pods replaced three times (MiB)";
pub const LARGE: &str = "memory, 1,000 nodes and 10,000 pods (MiB)";
pub const NOT_READY: &str = "there: times that a node was NotReady";
pub const LATENESS: &str = "there: the latest Lease at rest (s)";
pub const IDLE_WRITES: &str = "there: writes at rest, heartbeats aside";
pub const GROWTH: [&str; 4] = [
    "CPU, ten times the nodes (×)",
    "memory, ten times the nodes (×)",
    "CPU, ten times the pods (×)",
    "memory, ten times the pods (×)",
];

pub const HANDOVER: &str = "new leaders after a clean stop (s)";
pub const TAKEOVER: &str = "new leaders after kill -9 (s)";

const PODS: usize = 2000;
const SINGLE_PODS: usize = 200;
const SETTLE: Duration = Duration::from_secs(3);
const REST: Duration = Duration::from_secs(25);
const HEARTBEAT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Scenario {
    Pods,
    Fleet,
    Unrelated,
    Churn,
    Scale,
    Failover,
}

type Samples = Vec<(&'static str, f64)>;

impl Scenario {
    pub fn suits(self, kind: Kind) -> bool {
        matches!((self, kind), (Self::Pods, _) | (Self::Fleet, Kind::VkUnlimited) | (_, Kind::Farnode))
    }

    pub async fn run(self, kind: Kind) -> Samples {
        match self {
            Self::Pods => pods(kind).await,
            Self::Fleet => fleet(kind).await,
            Self::Unrelated => unrelated().await,
            Self::Churn => churn().await,
            Self::Scale => scale().await,
            Self::Failover => failover().await,
        }
    }
}

async fn pods(kind: Kind) -> Samples {
    let mut stage = Stage::new().await;
    let (mut contender, view) = (Contender::start(kind, 1, &mut stage).await, stage.pods());
    // The first ten warm it up.
    let singles = PODS..PODS + SINGLE_PODS + 10;
    let mut latencies = Vec::new();
    for (done, number) in singles.clone().enumerate() {
        stage.create_pods(number..number + 1, "sim", 1).await;
        view.until(|tally| tally.ready > done).await;
        let (bound, ready) = view.0.lock().unwrap().objects[&format!("sim-{number}")];
        latencies.extend((done >= 10).then(|| (ready.unwrap() - bound).as_secs_f64() * 1000.0));
        sleep(Duration::from_millis(20)).await;
    }
    latencies.sort_by(f64::total_cmp);
    stage.delete_pods(singles).await;
    view.until(|tally| tally.objects.is_empty()).await;
    sleep(SETTLE).await;

    let (before, cpu, began) = (stage.writes().await, contender.cpu(), Instant::now());
    stage.create_pods(0..PODS, "sim", 1).await;
    view.until(|tally| tally.ready == PODS).await;
    let ready = began.elapsed();
    sleep(SETTLE).await;
    let (after, memory, began) = (stage.writes().await, contender.memory(), Instant::now());
    stage.delete_pods(0..PODS).await;
    view.until(|tally| tally.objects.is_empty()).await;
    let each = |what: &str| (after.get(what).unwrap_or(&0.0) - before.get(what).unwrap_or(&0.0)) / PODS as f64;
    vec![
        (READY, ready.as_secs_f64()),
        (DELETED, began.elapsed().as_secs_f64()),
        (P50, latencies[SINGLE_PODS / 2]),
        (P99, latencies[SINGLE_PODS * 99 / 100 - 1]),
        (STATUS_WRITES, each("pods/status")),
        (EVENTS, each("events/")),
        (CPU, (contender.cpu() - cpu) * 1000.0 / PODS as f64),
        (MEMORY, memory),
    ]
}

async fn fleet(kind: Kind) -> Samples {
    let mut stage = Stage::new().await;
    let mut contender = Contender::start(kind, 100, &mut stage).await;
    sleep(HEARTBEAT).await;
    vec![(FLEET, contender.memory())]
}

/// The larger of what they add as they arrive, and what they add to services that start after them.
async fn unrelated() -> Samples {
    let mut stage = Stage::new().await;
    let (view, mut running) = (stage.pods(), Contender::start(Kind::Farnode, 1, &mut stage).await);
    stage.create_pods(0..100, "sim", 1).await;
    view.until(|tally| tally.ready == 100).await;
    let before = running.memory();

    let data = json!({"data": "x".repeat(100 << 10)});
    let secret = |number| json!({"metadata": {"name": format!("s-{number}")}, "stringData": data});
    stage.each(0..2000, |number| ("POST", "/api/v1/namespaces/default/secrets".to_owned(), secret(number))).await;
    for number in 0..10 {
        stage.bare_node(&format!("other-{number}")).await;
    }
    stage.create_pods(0..10_000, "other", 10).await;
    sleep(SETTLE).await;
    let watched = running.memory();
    drop(running);
    let mut restarted = Contender::start(Kind::Farnode, 1, &mut stage).await;
    stage.create_pods(100..101, "sim", 1).await;
    view.until(|tally| tally.ready == 101).await;
    vec![(UNRELATED, watched.max(restarted.memory()) - before)]
}

async fn churn() -> Samples {
    let mut stage = Stage::new().await;
    let (view, mut contender) = (stage.pods(), Contender::start(Kind::Farnode, 1, &mut stage).await);
    let work = async {
        for generation in 0..4 {
            let pods = generation * PODS..(generation + 1) * PODS;
            stage.create_pods(pods.clone(), "sim", 1).await;
            view.until(|tally| tally.ready == PODS).await;
            // A new node of ours has the cache list every pod again, and send sync a new snapshot.
            let node = |number| json!({"metadata": {"name": format!("more-{number}"), "labels": {"farnode.dev/provider": "sim"}}});
            stage.each(generation..generation + 1, |number| ("POST", "/api/v1/nodes".to_owned(), node(number))).await;
            sleep(SETTLE).await;
            if generation < 3 {
                stage.delete_pods(pods).await;
                view.until(|tally| tally.objects.is_empty()).await;
            }
        }
    };
    let mut peak = 0.0f64;
    let sample = async {
        loop {
            peak = peak.max(contender.memory());
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        () = work => {}
        () = sample => {}
    }
    vec![(PEAK, peak)]
}

/// CPU from the start through a rest, memory after it, and the measures of the rest itself.
async fn at_size(nodes: usize, pods: usize) -> (f64, f64, Samples) {
    let mut stage = Stage::new().await;
    let (node_view, pod_view) = (stage.view("/api/v1/nodes", None), stage.pods());
    let mut contender = Contender::start(Kind::Farnode, nodes, &mut stage).await;
    stage.create_pods(0..pods, "sim", nodes).await;
    pod_view.until(|tally| tally.ready == pods).await;
    sleep(SETTLE).await;

    let before = stage.writes().await;
    let leases = stage.view("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases", None);
    sleep(REST).await;
    let gap = {
        let tally = leases.0.lock().unwrap();
        assert_eq!(tally.renewed.len(), nodes);
        tally.renewed.values().map(Instant::elapsed).max().unwrap().max(tally.longest_gap)
    };
    // A Node's status is refreshed every five minutes, as a kubelet's is, which is a heartbeat too.
    let writes =
        stage.writes().await.into_iter().filter(|(what, _)| !["leases/", "nodes/status"].contains(&what.as_str()));
    let idle = writes.map(|(what, count)| count - before.get(&what).unwrap_or(&0.0)).sum();
    let relapses = node_view.0.lock().unwrap().relapses as f64;
    let samples =
        vec![(NOT_READY, relapses), (LATENESS, gap.saturating_sub(HEARTBEAT).as_secs_f64()), (IDLE_WRITES, idle)];
    (contender.cpu(), contender.memory(), samples)
}

async fn scale() -> Samples {
    let (small, wide, large) = (at_size(100, 1000).await, at_size(1000, 1000).await, at_size(1000, 10_000).await);
    eprintln!("  CPU (s) and memory (MiB): {:.1?}", [&small, &wide, &large].map(|size| (size.0, size.1)));
    let growth = GROWTH.into_iter().zip([wide.0 / small.0, wide.1 / small.1, large.0 / wide.0, large.1 / wide.1]);
    [(LARGE, large.1)].into_iter().chain(large.2).chain(growth).collect()
}

/// Until the last of the three services has its new leader.
async fn failover() -> Samples {
    let mut stage = Stage::new().await;
    let (mut contender, mut samples) = (Contender::start(Kind::Farnode, 1, &mut stage).await, Vec::new());
    let holders = async || {
        let leases =
            send(&stage.client, "GET", "/apis/coordination.k8s.io/v1/namespaces/default/leases", Value::Null).await;
        let leases = serde_json::from_str::<Value>(&leases).unwrap()["items"].take();
        Vec::from_iter(
            leases
                .as_array()
                .unwrap()
                .iter()
                .filter_map(|lease| lease["spec"]["holderIdentity"].as_str().map(str::to_owned)),
        )
    };
    for (measure, signal) in [(HANDOVER, Signal::TERM), (TAKEOVER, Signal::KILL)] {
        sleep(SETTLE).await;
        let leaders = contender.add_standbys(&stage);
        sleep(SETTLE).await;
        let (old, began) = (holders().await, Instant::now());
        assert_eq!(old.len(), 3);
        for leader in &leaders {
            rustix::process::kill_process(
                rustix::process::Pid::from_raw(leader.pid().unwrap() as i32).unwrap(),
                signal,
            )
            .unwrap();
        }
        while holders().await.iter().filter(|holder| !old.contains(holder)).count() < 3 {
            sleep(Duration::from_millis(10)).await;
        }
        samples.push((measure, began.elapsed().as_secs_f64()));
    }
    samples
}
