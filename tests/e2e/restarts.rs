//! Services die at any instant, and pods neither notice nor repeat.

use std::{collections::BTreeSet, time::Duration};

use crate::harness::{PodRequest::Apply, *};

#[tokio::test]
async fn sync_killed_in_the_middle_of_a_create_starts_nothing_twice() {
    let (rig, mock) = Rig::with_mock_and("twice", "--provider-timeout 10m").await;
    mock.script().hanging.insert("p19".into());
    let mut uids = Vec::new();
    for index in 0..20 {
        let policy = ["Always", "Never"][index % 2];
        let patch = json!({"spec": {"restartPolicy": policy}});
        uids.push(rig.pod(&format!("p{index}"), patch).await);
    }
    let unanswered = uids.pop().unwrap();
    until("every pod to reach the mock", async || {
        mock.calls("start").len() == 20
    })
    .await;
    rig.restart("sync");
    until("the unanswered call to be repeated", async || {
        mock.wire.applies(&unanswered) > 1
    })
    .await;
    mock.script().hanging.clear();
    rig.wait_all("pods", "", |pods| {
        pods.len() == 20 && pods.iter().all(is_ready)
    })
    .await;
    rig.sync(&["twice"], ONE_WORKER);
    rig.barrier().await;

    // The repeat has the same revision, which lets the provider ignore it.
    assert_eq!(mock.wire.of(&unanswered), [Apply(1), Apply(1)]);
    for uid in &uids {
        assert_eq!(mock.wire.of(uid), [Apply(1)]);
    }
}

#[tokio::test]
async fn restarts_with_slow_lists_disturb_no_pod() {
    let mut rig = Rig::new("slow").await;
    let proxy = Proxy::before(&mut rig).await;
    let mock = rig.mock("slow").await;
    mock.ledger.offer(node("slow-b"));
    rig.services(&["slow"], "", "");
    futures::future::join_all((0..20).map(async |space| {
        let namespace = format!("slow-{space}");
        rig.namespace(&namespace).await;
        for index in 0..10 {
            let metadata = json!({"namespace": namespace, "labels": {"test": "slow"}});
            let node = ["slow", "slow-b"][index % 2];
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
    // The last sync with many workers gets its turn at the pods too, before one takes over that
    // can give a barrier.
    rig.round_trip().await;
    rig.sync(&["slow"], ONE_WORKER);
    rig.barrier().await;
    assert_eq!(rig.list("/api/v1/pods", all).await, before);
    mock.wire.assert_each_sent_once(200);
}

#[tokio::test]
async fn killing_each_service_in_turn_leaves_every_pod_running_once() {
    let rig = Rig::new("kill").await;
    rig.process_provider("");
    rig.services(&["kill"], "--disable-taint", "");
    rig.wait("nodes", "kill", is_ready).await;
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
    rig.sync(&["kill"], ONE_WORKER);
    rig.barrier().await;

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
