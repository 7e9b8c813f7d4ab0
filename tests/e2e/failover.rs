//! Leaders and standbys.

use rustix::process::Signal;

use crate::harness::*;

const SERVICES: [&str; 3] = ["node-controller", "sync", "taint"];

fn replica(rig: &Rig, service: &str, suffix: &str, flags: &str) {
    let name = &rig.name;
    let cache = rig.socket("cache");
    let provider = rig.provider_flags(&[&rig.name]);
    let own = match service {
        "node-controller" => format!("{provider} {}", kubelet_flags()),
        "sync" => format!("{provider} --cache {cache}"),
        _ => format!(
            "--cache {cache} --drain-selector farnode.dev/provider={name} --pin-daemonsets=false"
        ),
    };
    rig.start(
        &format!("{service}-{suffix}"),
        &format!("{service} {own} --leader-elect --leader-elect-namespace {name} {flags}"),
    );
}

async fn lead(rig: &Rig, suffix: &str, flags: &str) {
    SERVICES
        .iter()
        .for_each(|service| replica(rig, service, suffix, flags));
    taken_over(rig, suffix).await;
}

async fn stand_by(rig: &Rig, suffix: &str, flags: &str) {
    for service in SERVICES {
        replica(rig, service, suffix, flags);
        rig.serving(&format!("{service}-{suffix}")).await;
        assert!(!rig.log(&format!("{service}-{suffix}")).contains("leading"));
    }
}

async fn taken_over(rig: &Rig, suffix: &str) {
    for service in SERVICES {
        rig.wait_for_log(&format!("{service}-{suffix}"), "INFO leading")
            .await;
    }
}

fn leases(rig: &Rig) -> String {
    format!(
        "/apis/coordination.k8s.io/v1/namespaces/{}/leases",
        rig.name
    )
}

async fn token(rig: &Rig) -> u64 {
    let lease = rig
        .wait(&leases(rig), "farnode-sync", Value::is_object)
        .await;
    serde_json::from_str::<Value>(text(
        &lease["metadata"]["annotations"]["farnode.dev/leader"],
    ))
    .unwrap()["fencingToken"]
        .as_u64()
        .unwrap()
}

/// With a Lease of an hour, only the hand-over can explain a new leader.
#[tokio::test]
async fn a_clean_stop_hands_over_at_once_and_logs_follow() {
    let rig = Rig::new("handover").await;
    let hour = "--leader-elect-lease-duration 1h";
    rig.process_provider("");
    rig.start("cache", "informer-cache");
    lead(&rig, "a", hour).await;
    stand_by(&rig, "b", hour).await;
    rig.script("p", "echo hi; exec sleep 600", json!({}), json!({}))
        .await;
    rig.wait("pods", "p", is_ready).await;
    let port = |node: &Value| node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"].clone();
    let node = rig.get("nodes", "handover").await;
    let first = token(&rig).await;
    let standby = format!("nodes --server {}", rig.socket("taint-b"));
    assert_eq!(
        farnode(&format!("{standby} taint handover a:NoSchedule"))
            .await
            .ok(),
        "node/handover tainted\n"
    );
    assert!(
        farnode(&format!("{standby} drain handover --dry-run --force"))
            .await
            .ok()
            .contains("handover/p")
    );

    // A deleted Lease is its leader's still.
    rig.delete(&leases(&rig), "farnode-sync", None).await;
    assert_eq!(token(&rig).await, first);
    for service in SERVICES {
        rig.terminate(&format!("{service}-a")).await;
    }
    taken_over(&rig, "b").await;
    let second = token(&rig).await;
    rig.wait("nodes", "handover", |now| port(now) != port(&node))
        .await;
    assert_eq!(rig.kubectl("logs p").await.ok(), "hi\n");
    assert_eq!(rig.kubectl("exec p -- echo there").await.ok(), "there\n");

    rig.wait(&leases(&rig), "farnode-sync", |lease| {
        lease["metadata"]["annotations"]
            .to_string()
            .contains("handover")
    })
    .await;
    rig.terminate("sync-b").await;
    rig.script("q", "true", json!({}), json!({})).await;
    assert!(
        rig.tool("status pod handover/q")
            .await
            .ok()
            .contains("Held by:  sync\nWhy:      sync has no live leader")
    );
    let status = rig.tool("status").await.ok();
    assert!(
        status
            .lines()
            .any(|line| line.contains("NO LIVE LEADER") && line.contains("handover/farnode-sync")),
        "{status}"
    );

    // Tokens go on rising when there is no record of the last.
    rig.delete(&leases(&rig), "farnode-sync", None).await;
    rig.restart("sync-b");
    assert!(first < second && second < token(&rig).await);
    rig.round_trip().await;
}

#[tokio::test]
async fn a_killed_leader_is_replaced_and_a_frozen_one_wakes_to_do_nothing() {
    let mut rig = Rig::new("frozen").await;
    rig.start("frozen", "provider sim --node-prefix frozen");
    rig.start("cache", "informer-cache");
    let direct = rig.kubeconfig.clone();
    let proxy = Proxy::before(&mut rig).await;
    lead(&rig, "a", "").await;
    rig.kubeconfig = direct;
    stand_by(&rig, "b", "").await;
    rig.create(
        "services",
        json!({"metadata": {"name": "web"}, "spec": {"selector": {"app": "web"}, "ports": [{"port": 80}]}}),
    )
    .await;
    rig.workload(
        "deployments",
        "web",
        rig.template("web", ""),
        json!({"replicas": 50}),
    )
    .await;
    let serving = |slice: &Value| {
        items(&slice["endpoints"])
            .iter()
            .filter(|endpoint| endpoint["conditions"]["ready"] == true)
            .count()
    };
    rig.wait_all("endpointslices", "", |slices| {
        slices.len() == 1 && serving(&slices[0]) == 50
    })
    .await;
    let slices = rig.history("endpointslices", "").await;
    let nodes = rig.history("nodes", "metadata.name=frozen-0").await;

    let old_token = token(&rig).await;
    let frozen = SERVICES.map(|service| rig.pid(&format!("{service}-a")));
    frozen.iter().for_each(|pid| signal(*pid, Signal::STOP));
    taken_over(&rig, "b").await;
    // Work for the sleepers: a pod to start and to stop, and a Node whose port is no longer theirs.
    rig.pod("late", json!({"spec": {"nodeName": "frozen-0"}}))
        .await;
    rig.wait("pods", "late", is_ready).await;
    rig.delete("pods", "late", None).await;
    rig.wait("pods", "late", Value::is_null).await;
    let writes = || {
        ["POST", "PUT", "PATCH", "DELETE"]
            .map(|verb| proxy.requests(&[verb]))
            .concat()
    };
    let before = writes();
    frozen.iter().for_each(|pid| signal(*pid, Signal::CONT));
    for service in SERVICES.map(|service| format!("{service}-a")) {
        until("a restart", async || {
            rig.log(&service).matches("listening").count() == 2
        })
        .await;
        rig.serving(&service).await;
    }
    assert_eq!(writes(), before);
    let stale = json!({"uid": "any", "fencing_token": old_token.to_string()});
    rig.grpcurl(
        "frozen",
        "farnode.provider.v1.PodProvider/RemovePod",
        stale,
        60,
    )
    .await
    .fails_with("Aborted");

    SERVICES
        .iter()
        .for_each(|service| rig.kill(&format!("{service}-b")));
    for service in SERVICES {
        until("a second term", async || {
            rig.log(&format!("{service}-a"))
                .matches("INFO leading")
                .count()
                == 2
        })
        .await;
    }
    rig.pod("last", json!({"spec": {"nodeName": "frozen-0"}}))
        .await;
    rig.wait("pods", "last", is_ready).await;
    assert!(
        slices.states().iter().all(|slice| serving(slice) == 50)
            && nodes.states().iter().all(is_ready)
    );
    rig.delete("deployments", "web", None).await;
}

#[tokio::test]
async fn a_stop_that_comes_with_the_end_of_the_term_is_not_lost_in_the_restart() {
    let rig = Rig::new("deposed").await;
    // Which of the two the process sees first is chance.
    let replicas = (0..6).map(async |number| {
        let name = format!("taint-{number}");
        replica(
            &rig,
            "taint",
            &number.to_string(),
            &format!("--leader-elect-name {name} --leader-elect-lease-duration 6s"),
        );
        rig.wait_for_log(&name, "INFO leading").await;
        signal(rig.pid(&name), Signal::STOP);
        tokio::time::sleep(std::time::Duration::from_secs(4)).await;
        [Signal::TERM, Signal::CONT]
            .into_iter()
            .for_each(|sent| signal(rig.pid(&name), sent));
        until("an exit", async || {
            rig.process(&name, |process| process.exited().is_some())
        })
        .await;
    });
    futures::future::join_all(replicas).await;
}
