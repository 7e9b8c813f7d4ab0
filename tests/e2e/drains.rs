//! Drains. Each test fills its first node, and then offers a spare for the pods to move to.

use farnode_proto::{provider as proto, time};

use crate::harness::*;

pub async fn rig(name: &str, taint_flags: &str) -> (Rig, Mock) {
    let (rig, mock) = Rig::with_mock(name).await;
    rig.taint(taint_flags).await;
    (rig, mock)
}

pub async fn deployment(rig: &Rig, name: &str, replicas: u32, template: Value) -> Vec<Value> {
    rig.workload(
        "deployments",
        name,
        merged(rig.template(name, "true"), template),
        json!({"replicas": replicas}),
    )
    .await;
    rig.wait("deployments", name, |deployment| {
        deployment["status"]["availableReplicas"] == replicas
    })
    .await;
    rig.list("pods", &format!("labelSelector=app={name}")).await
}

async fn budget(rig: &Rig, app: &str) {
    let spec = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"app": app}}});
    rig.create(
        "poddisruptionbudgets",
        json!({"metadata": {"name": format!("{app}-budget")}, "spec": spec}),
    )
    .await;
    rig.wait("poddisruptionbudgets", &format!("{app}-budget"), |budget| {
        budget["status"]["currentHealthy"] == 1
    })
    .await;
}

async fn spare(rig: &Rig, mock: &Mock) {
    let name = format!("{}-spare", rig.name);
    mock.ledger.offer(node(&name));
    rig.wait("nodes", &name, |node| {
        is_ready(node) && items(&node["spec"]["taints"]).len() == 1
    })
    .await;
}

pub fn state(node: &Value) -> &str {
    text(&node["metadata"]["annotations"]["farnode.dev/drain-state"])
}

pub async fn wait_for_status(rig: &Rig, node: &str, words: &str) {
    rig.wait("nodes", node, |node| {
        text(&node["metadata"]["annotations"]["farnode.dev/drain-status"]).contains(words)
    })
    .await;
}

pub async fn pods_on(rig: &Rig, node: &str) -> Vec<Value> {
    rig.list("pods", &format!("fieldSelector=spec.nodeName={node}"))
        .await
}

fn name(pod: &Value) -> &str {
    text(&pod["metadata"]["name"])
}

fn uid(pod: &Value) -> &str {
    text(&pod["metadata"]["uid"])
}

#[tokio::test]
async fn a_drain_filters_pods_as_kubectl_does() {
    let (rig, _mock) = rig("filter", "").await;
    deployment(&rig, "web", 1, json!({})).await;
    deployment(
        &rig,
        "scratch",
        1,
        json!({"spec": {"volumes": [{"name": "v", "emptyDir": {}}]}}),
    )
    .await;
    rig.pod("bare", json!({})).await;
    rig.pod(
        "mirror",
        json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "x"}}}),
    )
    .await;
    let _exclusive = DAEMON_SETS.lock().await;
    rig.workload(
        "daemonsets",
        "daemon",
        rig.template("daemon", "true"),
        json!({}),
    )
    .await;
    rig.wait_all("pods", "fieldSelector=spec.nodeName=filter", |pods| {
        pods.len() == 5
    })
    .await;

    let dry = rig
        .nodes("drain filter --dry-run --force --delete-emptydir-data")
        .await
        .ok();
    assert_eq!(
        (
            dry.matches("would be evicted").count(),
            dry.matches("skipped").count()
        ),
        (3, 2),
        "{dry}"
    );
    rig.nodes("drain filter --dry-run")
        .await
        .fails_with("filter/bare: no controller");
    assert!(rig.get("nodes", "filter").await["spec"]["unschedulable"].is_null());
    rig.nodes("drain filter")
        .await
        .fails_with("filter/bare: no controller would replace it: pass --force")
        .fails_with("--delete-emptydir-data");
    // The drain has ended, and an eviction would have marked its pod at once.
    let pods = rig.list("pods", "").await;
    assert_eq!(pods.len(), 5);
    for pod in &pods {
        assert!(pod["metadata"]["deletionTimestamp"].is_null(), "{pod}");
    }

    let request = json!({"node": "filter", "force": true, "delete_emptydir_data": true});
    let progress = rig
        .grpcurl("taint", "farnode.taint.v1.TaintService/Drain", request, 100)
        .await
        .ok();
    assert!(
        progress.contains("DRAIN_PHASE_DRAINED") && progress.contains("\"gone\": 3"),
        "{progress}"
    );
    let left = pods_on(&rig, "filter").await;
    assert!(left.len() == 2 && name(&left[0]).starts_with("daemon") && name(&left[1]) == "mirror");

    let node = rig.get("nodes", "filter").await;
    assert!(state(&node) == "Drained" && node["spec"]["unschedulable"] == true);
    rig.nodes("uncordon filter").await.ok();
    rig.wait_all("pods", "labelSelector=app=web", |pods| {
        pods.iter().any(is_ready)
    })
    .await;
}

#[tokio::test]
async fn a_budget_holds_across_a_restart_and_is_named_at_the_timeout() {
    let (rig, mock) = rig("budget", "").await;
    for app in ["a", "b", "c", "d"] {
        deployment(&rig, app, 1, json!({})).await;
    }
    let guarded = deployment(&rig, "guarded", 1, json!({})).await.remove(0);
    budget(&rig, "guarded").await;
    rig.kubectl("cordon budget").await.ok();
    rig.kubectl("taint node budget theirs=1:NoSchedule")
        .await
        .ok();

    mock.script().slow_stops = true;
    let (drained, ()) = tokio::join!(rig.nodes("drain budget --timeout 20s"), async {
        wait_for_status(&rig, "budget", "guarded-budget").await;
        rig.kill("taint");
        until("four stops", async || mock.calls("stop").len() == 4).await;
        mock.calls("stop")
            .iter()
            .for_each(|call| mock.exit(call.split(' ').nth(1).unwrap(), 0, "", true));
        rig.restart("taint");
    });
    let failed = drained.fails_with("timed out after 20s, with 1 pod left");
    assert!(
        failed.stderr.contains(&format!(
            "budget/{}: The disruption budget guarded-budget",
            name(&guarded)
        )),
        "{failed:?}"
    );
    assert_eq!(pods_on(&rig, "budget").await, [guarded]);
    assert!(
        rig.event("budget", "DrainFailed")
            .await
            .contains("guarded-budget")
    );

    assert_eq!(
        rig.nodes("drain budget --cancel").await.ok(),
        "node/budget drain cancelled\n"
    );
    let node = rig.get("nodes", "budget").await;
    assert!(
        node["spec"]["unschedulable"] == true
            && !node["metadata"]["annotations"]
                .to_string()
                .contains("farnode.dev/drain")
    );
    let taints = node["spec"]["taints"].to_string();
    assert!(
        taints.contains("theirs") && !taints.contains("farnode.dev/drain"),
        "{taints}"
    );
}

#[tokio::test]
async fn a_drain_outlives_its_client_and_ends_only_when_every_pod_is_gone() {
    let (rig, mock) = rig("linger", "").await;
    let slow = rig.pod("slow", json!({})).await;
    let last = rig
        .pod(
            "last",
            json!({"metadata": {"annotations": {"farnode.dev/evict-last": "true"}}}),
        )
        .await;
    rig.wait_all("pods", "", |pods| pods.iter().all(is_ready))
        .await;
    mock.script().slow_stops = true;
    let stop = format!("stop {slow}");
    tokio::select! {
        ended = rig.nodes("drain linger --force") => panic!("{ended:?}"),
        () = mock.wait_for_call(&stop) => {}
    }
    let late = rig.pod("late", json!({})).await;
    mock.exit(&slow, 0, "", true);
    wait_for_status(&rig, "linger", "late").await;
    rig.wait("pods", "slow", Value::is_null).await;
    assert!(rig.get("pods", "last").await["metadata"]["deletionTimestamp"].is_null());

    mock.script().slow_stops = false;
    if mock.ledger.pod(&late).is_some() {
        mock.exit(&late, 0, "", true);
    }
    let joined = rig.nodes("drain linger --force").await.ok();
    assert!(joined.ends_with("node/linger drained\n"), "{joined}");
    assert!(
        pods_on(&rig, "linger").await.is_empty()
            && mock.calls("stop").last().unwrap().contains(&last)
    );
}

#[tokio::test]
async fn a_workload_without_a_budget_loses_one_replica_at_a_time() {
    let (rig, mock) = rig("replicas", "").await;
    let pods = deployment(&rig, "web", 3, json!({})).await;
    rig.workload(
        "statefulsets",
        "db",
        rig.template("db", "true"),
        json!({"replicas": 2}),
    )
    .await;
    rig.wait("statefulsets", "db", |set| {
        set["status"]["availableReplicas"] == 2
    })
    .await;
    // Its pods match the selector of web, and must not be counted as that one's.
    mock.ledger.offer(node("replicas-canary"));
    let canary = json!({"metadata": {"labels": {"app": "web", "track": "canary"}}, "spec": {"nodeName": "replicas-canary"}});
    deployment(&rig, "canary", 2, canary).await;
    rig.kubectl("cordon replicas-canary").await.ok();
    // With this one unready, the others may not go; were it to wait too, nothing ever would.
    mock.report(uid(&pods[1]), |status| {
        status.containers[0].state = Some(proto::container_status::State::Running(
            proto::ContainerRunning {
                unready: true,
                ..Default::default()
            },
        ));
    });
    rig.wait("pods", name(&pods[1]), |pod| !is_ready(pod)).await;
    let history = rig.history("pods", "spec.nodeName!=replicas-canary").await;

    let (drained, ()) = tokio::join!(rig.nodes("drain replicas"), async {
        rig.wait("pods", name(&pods[1]), Value::is_null).await;
        wait_for_status(
            &rig,
            "replicas",
            "its Deployment web has 2 of 3 replicas available",
        )
        .await;
        wait_for_status(&rig, "replicas", "its StatefulSet db has 1 of 2").await;
        spare(&rig, &mock).await;
    });
    assert!(drained.ok().contains("has 2 of 3 replicas available"));

    // Replay what the API server saw.
    let mut serving = std::collections::HashMap::new();
    let mut fewest = [usize::MAX; 2];
    for (index, pod) in history.states().iter().enumerate() {
        let up = is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null();
        serving.insert(uid(pod).to_owned(), (name(pod).starts_with("db"), up));
        // The first four states only bring the five replicas in.
        if index < 4 {
            continue;
        }
        for is_db in [false, true] {
            let up = serving.values().filter(|pod| **pod == (is_db, true));
            let least = &mut fewest[usize::from(is_db)];
            *least = up.count().min(*least);
        }
    }
    assert_eq!(fewest, [2, 1]);
}

#[tokio::test]
async fn drains_queue_unless_they_have_a_deadline() {
    let (rig, mock) = rig("queue", "--max-concurrent-drains 1").await;
    mock.script().slow_stops = true;
    let mut uids = Vec::new();
    for zone in ["queue-a", "queue-b", "queue-c"] {
        mock.ledger.offer(node(zone));
        uids.push(rig.pod(zone, json!({"spec": {"nodeName": zone}})).await);
        rig.wait("pods", zone, is_ready).await;
    }
    for (zone, expected) in [
        ("queue-a", "Draining"),
        ("queue-b", "Queued"),
        ("queue-c", "Queued"),
    ] {
        rig.kubectl(&format!(
            "annotate node {zone} farnode.dev/drain=upgrade farnode.dev/drain-options=force"
        ))
        .await
        .ok();
        rig.wait("nodes", zone, |node| state(node) == expected)
            .await;
    }
    assert_eq!(
        rig.nodes("list")
            .await
            .ok()
            .lines()
            .filter(|line| line.starts_with("queue-") && line.contains("Queued"))
            .count(),
        2
    );
    rig.nodes("drain queue --timeout 1s")
        .await
        .fails_with("still queued");
    rig.nodes("drain queue --deadline 1m").await.ok();

    mock.exit(&uids[0], 0, "", true);
    rig.wait("nodes", "queue-b", |node| state(node) == "Draining")
        .await;
    let waiting = rig.get("nodes", "queue-c").await;
    assert!(state(&waiting) == "Queued" && waiting["spec"]["unschedulable"].is_null());

    let follow = rig.grpcurl(
        "taint",
        "farnode.taint.v1.TaintService/Drain",
        json!({"node": "queue-b", "follow_only": true}),
        100,
    );
    let (followed, _) = tokio::join!(
        follow,
        rig.kubectl("annotate node queue-b farnode.dev/drain-")
    );
    followed.fails_with("Aborted");
    rig.wait("nodes", "queue-b", |node| {
        node["spec"]["unschedulable"].is_null() && state(node).is_empty()
    })
    .await;
    mock.wait_for_call(&format!("stop {}", uids[2])).await;
    assert!(
        rig.grpcurl(
            "taint",
            "farnode.taint.v1.TaintService/CancelDrain",
            json!({"node": "queue-c"}),
            60
        )
        .await
        .ok()
        .contains("\"changed\": true")
    );
}

#[tokio::test]
async fn a_deadline_takes_every_pod_in_time_and_breaks_a_budget_only_if_told() {
    let (rig, mock) = rig("spot", "").await;
    let long = json!({"spec": {"terminationGracePeriodSeconds": 3000}});
    deployment(&rig, "web", 3, long.clone()).await;
    let guarded = deployment(&rig, "guarded", 1, long.clone()).await.remove(0);
    budget(&rig, "guarded").await;
    rig.pod("bare", long).await;
    rig.wait("pods", "bare", is_ready).await;

    rig.nodes("drain spot --delete-blocked")
        .await
        .fails_with("needs a deadline");
    rig.nodes("drain spot --deadline 12s")
        .await
        .fails_with("the deadline has passed, with 1 pod left")
        .fails_with("guarded-budget");
    let graces: Vec<u32> = mock
        .calls("stop")
        .iter()
        .map(|call| call.rsplit(' ').next().unwrap().parse().unwrap())
        .collect();
    assert!(
        graces.len() == 4 && graces.iter().all(|grace| *grace <= 10),
        "{graces:?}"
    );
    assert_eq!(pods_on(&rig, "spot").await, [guarded]);

    rig.nodes("drain spot --deadline 24s --delete-blocked")
        .await
        .ok();
    assert!(pods_on(&rig, "spot").await.is_empty());
}

#[tokio::test]
async fn a_provider_asks_for_drains_and_a_withdrawn_node_is_drained_before_it_goes() {
    let (rig, mock) = rig("asked", "").await;
    let pod = deployment(&rig, "web", 1, json!({})).await.remove(0);
    spare(&rig, &mock).await;
    let deadline = jiff::Timestamp::now() + std::time::Duration::from_secs(3600);
    let drain = Some(proto::Drain {
        reason: "spot notice".into(),
        deadline: Some(time::from_timestamp(deadline)),
    });
    mock.ledger.offer(proto::Node {
        drain,
        ..node("asked")
    });
    let drained = rig
        .wait("nodes", "asked", |node| state(node) == "Drained")
        .await;
    assert_eq!(
        drained["metadata"]["annotations"]["farnode.dev/drain"],
        "spot notice"
    );
    assert!(rig.get("pods", name(&pod)).await.is_null());
    let moved = rig
        .wait_all("pods", "fieldSelector=spec.nodeName=asked-spare", |pods| {
            pods.iter().any(is_ready)
        })
        .await
        .remove(0);
    mock.ledger.offer(node("asked"));
    rig.wait("nodes", "asked", |node| {
        state(node).is_empty() && node["spec"]["unschedulable"].is_null()
    })
    .await;

    mock.script().slow_stops = true;
    mock.ledger.withdraw("asked-spare");
    mock.wait_for_call(&format!("stop {} 30", uid(&moved)))
        .await;
    rig.restart("node-controller");
    rig.wait_all("pods", "fieldSelector=spec.nodeName=asked", |pods| {
        pods.iter().any(is_ready)
    })
    .await;
    assert!(is_ready(&rig.get("nodes", "asked-spare").await));
    mock.exit(uid(&moved), 0, "", true);
    rig.wait("nodes", "asked-spare", Value::is_null).await;

    // This one's pod never stops.
    mock.ledger.withdraw("asked");
    rig.wait("nodes", "asked", |node| state(node) == "Draining")
        .await;
    rig.controller(&["asked"], "--withdraw-timeout 1s");
    rig.wait("nodes", "asked", Value::is_null).await;
}

#[tokio::test]
async fn a_terminal_gets_a_progress_bar() {
    let (rig, mock) = rig("bar", "").await;
    let pod = rig.pod("a", json!({})).await;
    rig.wait("pods", "a", is_ready).await;
    mock.script().slow_stops = true;
    let mut command = tokio::process::Command::new(FARNODE);
    command.args(words(&format!(
        "nodes --server {} drain bar --force",
        rig.socket("taint")
    )));
    let mut terminal = Terminal::run(command);
    terminal.expect("] 0/1 bar/a: terminating").await;
    mock.exit(&pod, 0, "", true);
    terminal.expect("node/bar drained").await;
    assert_eq!(terminal.exit_code().await, 0);
}
