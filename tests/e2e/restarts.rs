//! Services die at any instant, and pods neither notice nor repeat.

use std::{collections::BTreeSet, time::Duration};

use crate::harness::*;

#[tokio::test]
async fn sync_killed_in_the_middle_of_a_create_starts_nothing_twice() {
    let (rig, mock) = Rig::with_mock("twice").await;
    mock.script().hanging.insert("p19".into());
    for index in 0..20 {
        rig.pod(
            &format!("p{index}"),
            json!({"spec": {"restartPolicy": if index % 2 == 0 { "Always" } else { "Never" }}}),
        )
        .await;
    }
    until("every pod to reach the mock", async || {
        mock.calls("start").len() == 20
    })
    .await;
    rig.restart("sync");
    rig.wait("pods", "p0", is_ready).await;
    rig.round_trip().await;
    mock.script().hanging.clear();
    rig.wait_all("pods", "", |pods| {
        pods.len() == 20 && pods.iter().all(is_ready)
    })
    .await;
    rig.restart("sync");
    rig.round_trip().await;
    // The two probes are among them.
    assert_eq!(
        (
            mock.calls("start").len(),
            mock.calls("update").len(),
            mock.calls("stop").len()
        ),
        (22, 0, 2)
    );
}

#[tokio::test]
async fn restarts_with_slow_lists_disturb_no_pod() {
    let mut rig = Rig::new("slow").await;
    let (proxy, mock) = (Proxy::before(&mut rig).await, rig.mock("slow").await);
    mock.ledger.offer(node("slow-b"));
    rig.services(&["slow"], "", "");
    futures::future::join_all((0..20).map(async |space| {
        let namespace = format!("slow-{space}");
        rig.namespace(&namespace).await;
        for index in 0..10 {
            let (metadata, node) = (
                json!({"namespace": namespace, "labels": {"test": "slow"}}),
                ["slow", "slow-b"][index % 2],
            );
            rig.pod(
                &format!("p{index}"),
                json!({"metadata": metadata, "spec": {"nodeName": node}}),
            )
            .await;
        }
    }))
    .await;
    let all = "labelSelector=test=slow";
    let before = rig
        .wait_all("/api/v1/pods", all, |pods| {
            pods.len() == 200 && pods.iter().all(is_ready)
        })
        .await;

    let is_list =
        |line: &str| line.starts_with("GET /api/v1/pods?") && !line.contains("watch=true");
    proxy.set_rule(move |line| {
        if is_list(line) {
            Verdict::Delay(Duration::from_secs(3))
        } else {
            Verdict::Pass
        }
    });
    for round in 1..=10 {
        if round % 3 == 1 {
            rig.restart("cache");
        }
        // It has the provider's 200 pods at once, and for a while none of the cluster's.
        let listings = rig
            .log("sync")
            .matches("listed the provider's pods")
            .count();
        rig.restart("sync");
        until("sync to list", async || {
            rig.log("sync")
                .matches("listed the provider's pods")
                .count()
                > listings
        })
        .await;
        rig.serving("sync").await;
    }
    rig.round_trip().await;
    assert_eq!(rig.list("/api/v1/pods", all).await, before);
    assert_eq!(
        (
            mock.calls("start").len(),
            mock.calls("update").len(),
            mock.calls("stop").len()
        ),
        (201, 0, 1)
    );
}

#[tokio::test]
async fn killing_each_service_in_turn_leaves_every_pod_running_once() {
    let rig = Rig::with_processes("kill", "").await;
    let mut pods = 0;
    for service in ["", "sync", "cache", "node-controller", "kill"] {
        // Pods keep coming while it dies.
        for policy in ["Always", "Never", "OnFailure"] {
            pods += 1;
            let script = "echo started; exec sleep 600";
            rig.script(
                &format!("p{pods}"),
                script,
                json!({}),
                json!({"spec": {"restartPolicy": policy}}),
            )
            .await;
            if !service.is_empty() && policy == "Never" {
                rig.kill(service);
            }
        }
        if !service.is_empty() {
            rig.restart(service);
        }
        rig.wait_all("pods", "", |all| {
            all.len() == pods && all.iter().all(is_ready)
        })
        .await;
    }
    rig.round_trip().await;

    let mut pids = BTreeSet::new();
    for pod in rig.list("pods", "").await {
        assert_eq!(
            rig.output(text(&pod["metadata"]["uid"]), "main", 0),
            "started\n"
        );
        assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
        pids.extend(rig.pod_processes(text(&pod["metadata"]["name"])));
    }
    assert_eq!(pids.len(), 15);
}
