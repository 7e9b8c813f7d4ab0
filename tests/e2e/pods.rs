//! A pod's life through sync, against a scripted provider.

use std::time::Duration;

use farnode_proto::provider::{Capability, Pod, Revision};
use tonic::Status;

use crate::harness::{PodRequest::*, *};

fn never() -> Value {
    json!({"spec": {"restartPolicy": "Never"}})
}

#[tokio::test]
async fn a_pod_starts_is_updated_and_goes_with_few_writes() {
    let mut rig = Rig::new("life").await;
    let proxy = Proxy::before(&mut rig).await;
    let mock = rig.mock("life").await;
    rig.services(&["life"], "", ONE_WORKER);
    rig.round_trip().await;
    let env = json!({
        "env": [{"name": "A", "value": "1"}],
        "args": ["x"],
        "resources": {"requests": {"cpu": "100m"}},
    });
    let uid = rig
        .script(
            "a",
            "true",
            env,
            json!({"metadata": {"finalizers": ["example.com/hold"]}}),
        )
        .await;
    let pod = rig.wait("pods", "a", is_ready).await;
    for kind in [
        "PodScheduled",
        "PodReadyToStartContainers",
        "Initialized",
        "ContainersReady",
    ] {
        assert_eq!(condition(&pod, kind)["status"], "True", "{kind}");
    }
    let container = &pod["status"]["containerStatuses"][0];
    assert!(
        container["ready"] == true
            && container["state"]["running"]["startedAt"].is_string()
            && pod["status"]["startTime"].is_string()
    );
    let sent = mock.received(&uid, |_| true).await;
    assert_eq!(
        (
            &sent.containers[0].args[0][..],
            &sent.containers[0].requests["cpu"][..]
        ),
        ("x", "100m")
    );
    assert!(
        sent.containers[0]
            .env
            .iter()
            .any(|variable| (&*variable.name, &*variable.value) == ("A", "1"))
    );
    assert_eq!(
        serde_json::from_str::<Value>(&sent.manifest_json).unwrap()["spec"],
        pod["spec"]
    );

    mock.report(&uid, |status| status.ips = vec!["198.18.0.7".into()]);
    rig.wait("pods", "a", |pod| pod["status"]["podIP"] == "198.18.0.7")
        .await;
    rig.kubectl("set image pod/a main=other").await.ok();
    mock.received(&uid, |pod| pod.containers[0].image == "other")
        .await;
    rig.wait("pods", "a", |pod| pod["status"]["observedGeneration"] == 2)
        .await;

    let writes = proxy.requests(&["/pods/a/"]).len();
    rig.restart("sync");
    rig.barrier().await;
    assert_eq!(
        proxy.requests(&["/pods/a/"]).len(),
        writes,
        "a restart wrote to a pod that had not changed"
    );

    // The pod is not removed while a finalizer keeps it, and its logs, in the cluster.
    rig.delete("pods", "a", None).await;
    rig.wait("pods", "a", |pod| {
        phase(pod) == "Succeeded" && pod["metadata"]["deletionGracePeriodSeconds"] == 0
    })
    .await;
    rig.barrier().await;
    assert_eq!(mock.wire.of(&uid), [Apply(1), Apply(2), Stop(30)]);
    rig.patch("pods", "a", json!({"metadata": {"finalizers": null}}))
        .await;
    mock.wait_for_call(&format!("remove {uid}")).await;
    rig.barrier().await;
    assert_eq!(mock.wire.of(&uid), [Apply(1), Apply(2), Stop(30), Remove]);
}

#[tokio::test]
async fn a_reused_name_never_meets_the_old_pod() {
    let (rig, mock) = Rig::with_mock("reuse").await;
    mock.script().slow_stops = true;
    mock.script().hold_removals = true;
    let old = rig.pod("a", json!({})).await;
    rig.wait("pods", "a", is_ready).await;
    let history = rig.history("pods", "").await;
    rig.delete("pods", "a", Some(0)).await;
    let new = rig.pod("a", json!({})).await;
    rig.wait("pods", "a", is_ready).await;
    mock.wait_for_call(&format!("stop {old} 2")).await;

    mock.exit(&old, 1, "Late", false);
    // This report follows the old pod's, so sync has had that before the removal can hide it.
    rig.pod_barrier("a", &mock, &new).await;
    mock.script().hold_removals = false;
    until("the old pod to go", async || {
        mock.ledger.pod(&old).is_none()
    })
    .await;

    let last = rig.pod_barrier("a", &mock, &new).await;
    history.wait(|pod| pod["status"] == last["status"]).await;
    assert!(is_ready(&last));
    assert_eq!(mock.wire.of(&new), [Apply(1)]);
    let states = history.states();
    assert!(
        states
            .iter()
            .filter(|pod| pod["metadata"]["uid"] == new)
            .all(|pod| phase(pod) != "Failed" && pod["deleted"].is_null())
    );
}

#[tokio::test]
async fn the_exit_code_arrives_with_the_phase_and_fires_a_job_rule() {
    let (rig, mock) = Rig::with_mock("oom").await;
    let history = rig.history("pods", "").await;
    let rule = json!({"action": "FailJob", "onExitCodes": {"operator": "In", "values": [137]}});
    rig.job(
        "j",
        rig.template("j", "true"),
        json!({"podFailurePolicy": {"rules": [rule]}}),
    )
    .await;
    let running = history.wait(is_ready).await;
    mock.exit(text(&running["metadata"]["uid"]), 137, "OOMKilled", false);

    let failed = history.wait(|pod| phase(pod) == "Failed").await;
    let ended = &failed["status"]["containerStatuses"][0]["state"]["terminated"];
    assert!(
        ended["exitCode"] == 137
            && ended["reason"] == "OOMKilled"
            && ended["startedAt"].is_string()
            && ended["finishedAt"].is_string()
    );
    rig.wait("jobs", "j", |job| {
        condition(job, "Failed")["reason"] == "PodFailurePolicy"
    })
    .await;
    assert_eq!(mock.wire.total_applies(), 1);
}

#[tokio::test]
async fn the_provider_gets_the_real_grace_and_the_pod_goes_when_it_has_stopped() {
    let (rig, mock) = Rig::with_mock("grace").await;
    let uid = rig
        .pod(
            "a",
            json!({"spec": {"terminationGracePeriodSeconds": 3000}}),
        )
        .await;
    rig.wait("pods", "a", is_ready).await;
    let history = rig.history("pods", "metadata.name=a").await;
    mock.script().slow_stops = true;
    rig.delete("pods", "a", None).await;
    mock.wait_for_call(&format!("stop {uid} 3000")).await;
    rig.delete("pods", "a", Some(1000)).await;
    mock.wait_for_call(&format!("stop {uid} 1000")).await;
    assert_eq!(phase(&rig.pod_barrier("a", &mock, &uid).await), "Running");

    mock.exit(&uid, 143, "", true);
    let last = history.wait(|pod| pod["deleted"] == true).await;
    assert_eq!(
        (
            phase(&last),
            &last["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"]
        ),
        ("Failed", &json!(143))
    );
}

#[tokio::test]
async fn passing_errors_are_retried_without_limit_and_shown_meanwhile() {
    let (rig, mut mock) = Rig::with_mock("retry").await;
    mock.script().refusal = Some(Status::unavailable("the queue is down"));
    let uids = [
        rig.pod("always", json!({})).await,
        rig.pod("never", never()).await,
    ];
    // Each connection allows an attempt at once, so 25 attempts need not sit out the back-off.
    loop {
        let attempts = uids
            .iter()
            .map(|uid| mock.calls(&format!("refuse {uid}")).len());
        let fewest = attempts.min().unwrap();
        if fewest >= 25 {
            break;
        }
        mock.serve().await;
        until("another attempt", async || {
            uids.iter()
                .all(|uid| mock.calls(&format!("refuse {uid}")).len() > fewest)
        })
        .await;
    }
    for (refusal, reason) in [
        (Status::unavailable("the queue is down"), "ProviderFailed"),
        (Status::resource_exhausted("no GPUs"), "ProviderFull"),
    ] {
        mock.script().refusal = Some(refusal.clone());
        mock.serve().await;
        for name in ["always", "never"] {
            let pod = rig
                .wait("pods", name, |pod| {
                    pod["status"]["message"] == refusal.message()
                })
                .await;
            assert_eq!(
                (phase(&pod), text(&pod["status"]["reason"])),
                ("Pending", reason)
            );
        }
        let query = format!("fieldSelector=reason={reason}");
        rig.wait_all("events", &query, |events| {
            events
                .iter()
                .any(|event| event["message"] == refusal.message())
        })
        .await;
    }
    mock.script().refusal = None;
    let pods = rig
        .wait_all("pods", "", |pods| pods.iter().all(is_ready))
        .await;
    assert!(
        pods.iter()
            .all(|pod| pod["status"]["reason"].is_null() && pod["status"]["message"].is_null())
    );
}

#[tokio::test]
async fn refused_pods_do_not_pile_up() {
    let (rig, mock) = Rig::with_mock_and("refuse", ONE_WORKER).await;
    mock.script().refusal = Some(Status::invalid_argument("no such image"));
    let history = rig.history("pods", "").await;
    rig.workload(
        "deployments",
        "web",
        rig.template("web", "true"),
        json!({"replicas": 3}),
    )
    .await;
    rig.wait_all("pods", "", |pods| {
        pods.len() == 3
            && pods
                .iter()
                .all(|pod| pod["status"]["message"] == "no such image")
    })
    .await;
    rig.pod("once", never()).await;
    let once = rig.wait("pods", "once", |pod| phase(pod) == "Failed").await;
    assert_eq!(
        [&once["status"]["reason"], &once["status"]["message"]],
        ["ProviderRefused", "no such image"]
    );
    assert_eq!(rig.event("once", "ProviderRefused").await, "no such image");

    // A pod that finds its provider full is retried on the slowest back-off. By its third attempt,
    // any timer for a retry of the refused pods would have fired.
    mock.script().refusal = Some(Status::resource_exhausted("no room"));
    let clock = rig.pod("clock", json!({})).await;
    until("three attempts", async || mock.wire.applies(&clock) >= 3).await;
    mock.script().refusal = None;
    rig.barrier().await;
    history.wait(|pod| is_probe(name_of(pod))).await;
    assert!(
        history
            .states()
            .iter()
            .filter(|pod| pod["metadata"]["labels"]["app"] == "web")
            .all(|pod| phase(pod) == "Pending")
    );
    let web = rig.list("pods", "labelSelector=app=web").await;
    assert_eq!(web.len(), 3);
    for refused in web.iter().chain([&once]) {
        assert_eq!(mock.wire.applies(uid_of(refused)), 1);
    }
    assert_eq!(mock.wire.all().len(), 5, "other pods were sent");
    rig.delete("deployments", "web", None).await;
    rig.wait_all("pods", "labelSelector=app=web", <[Value]>::is_empty)
        .await;
}

#[tokio::test]
async fn other_writers_survive_a_stream_of_statuses() {
    let (rig, mock) = Rig::with_mock("gates").await;
    let uid = rig
        .pod(
            "a",
            json!({"spec": {"readinessGates": [{"conditionType": "example.com/gate"}]}}),
        )
        .await;
    let gated = rig.wait("pods", "a", |pod| phase(pod) == "Running").await;
    assert_eq!(
        condition(&gated, "Ready")["reason"],
        "ReadinessGatesNotReady"
    );

    let reporter = mock.ledger.pod(&uid).unwrap();
    let stream = tokio::spawn(async move {
        loop {
            reporter.report(|status| status.containers[0].restart_count += 1);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    });
    for index in 0..10 {
        rig.patch(
            "pods",
            "a",
            json!({"metadata": {"labels": {format!("edit-{index}"): "1"}}}),
        )
        .await;
    }
    rig.patch(
        "pods",
        "a/status",
        json!({"status": {"conditions": [{"type": "example.com/gate", "status": "True"}]}}),
    )
    .await;
    let restarts = |pod: &Value| {
        pod["status"]["containerStatuses"][0]["restartCount"]
            .as_u64()
            .unwrap()
    };
    let opened = rig.wait("pods", "a", is_ready).await;
    let later = rig
        .wait("pods", "a", |pod| restarts(pod) > restarts(&opened) + 10)
        .await;
    stream.abort();
    assert!(is_ready(&later) && condition(&later, "example.com/gate")["status"] == "True");
    assert_eq!(later["metadata"]["labels"].as_object().unwrap().len(), 11);
}

#[tokio::test]
async fn stuck_pods_hold_only_their_own_workers() {
    let rig = Rig::new("stuck").await;
    let mock = rig.mock("stuck").await;
    let flags = format!("--provider-timeout 10m {}", rig.metrics_flag("sync"));
    rig.services(&["stuck"], "", &flags);
    let names: Vec<_> = (0..51).map(|index| format!("p{index}")).collect();
    mock.script().hanging = names.iter().cloned().collect();
    for name in &names[..49] {
        rig.pod(name, json!({})).await;
    }
    rig.round_trip().await;
    for name in &names[49..] {
        rig.pod(name, json!({})).await;
    }
    until("fifty calls at once", async || mock.wire.all().len() >= 50).await;
    // A fifty-first worker would have emptied the queue.
    until("the last pod to wait for a worker", async || {
        rig.metric("sync", r#"farnode_queue_depth{queue="pods"}"#)
            .await
            > Some(0)
    })
    .await;
    mock.wire.assert_each_sent_once(50);
    mock.script().hanging.clear();
    rig.wait_all("pods", "", |pods| {
        pods.len() == 51 && pods.iter().all(is_ready)
    })
    .await;
}

#[tokio::test]
async fn orphans_go_at_every_connection_and_only_from_our_own_nodes() {
    let (rig, mut mock) = Rig::with_mock_and("orphans", ONE_WORKER).await;
    rig.create("nodes", json!({"metadata": {"name": "orphans-real"}}))
        .await;
    let victim = rig
        .pod("victim", json!({"spec": {"nodeName": "orphans-real"}}))
        .await;
    rig.round_trip().await;
    let plant = |mock: &Mock, uid: &str, name: &str, node: &str| {
        let pod = Pod {
            uid: uid.into(),
            namespace: "orphans".into(),
            name: name.into(),
            node_name: node.into(),
            ..Default::default()
        };
        mock.ledger.adopt(&pod, Revision::default(), |_| {});
    };
    plant(&mock, "elsewhere", "x", "a-node-of-another-cluster");
    plant(&mock, &victim, "victim", "orphans");
    for uid in ["first", "second"] {
        mock.stop();
        plant(&mock, uid, "x", "orphans");
        mock.serve().await;
        mock.wait_for_call(&format!("remove {uid}")).await;
    }
    rig.barrier().await;
    assert_eq!(mock.wire.of("elsewhere"), []);
    assert_eq!(mock.wire.of(&victim), []);
    assert!(rig.get("pods", "victim").await["status"]["containerStatuses"].is_null());
}

#[tokio::test]
async fn a_lost_pod_fails_if_it_may_run_only_once_and_else_runs_again() {
    let (rig, mock) = Rig::with_mock("lost").await;
    let once = rig.pod("once", never()).await;
    let again = rig.pod("again", json!({})).await;
    rig.wait_all("pods", "", |pods| pods.iter().all(is_ready))
        .await;
    rig.kill("sync");
    [&once, &again]
        .into_iter()
        .for_each(|uid| mock.ledger.forget(uid));
    // sync counts on from the status that the cache has, and a new cache has the newest.
    rig.restart("cache");
    rig.restart("sync");

    assert_eq!(
        rig.wait("pods", "once", |pod| phase(pod) == "Failed").await["status"]["reason"],
        "ProviderLostPod"
    );
    assert!(
        rig.event("once", "ProviderLostPod")
            .await
            .contains("must not run twice")
    );
    let restarts = |count: u32| {
        move |pod: &Value| {
            is_ready(pod) && pod["status"]["containerStatuses"][0]["restartCount"] == count
        }
    };
    let pod = rig.wait("pods", "again", restarts(1)).await;
    assert_eq!(
        pod["status"]["containerStatuses"][0]["lastState"]["terminated"]["reason"],
        "ContainerStatusUnknown"
    );
    // Also while sync looks on.
    mock.ledger.forget(&again);
    rig.wait("pods", "again", restarts(2)).await;
    assert_eq!(mock.wire.applies(&once), 1);
    assert_eq!(mock.wire.applies(&again), 3);
}

#[tokio::test]
async fn a_forgetful_provider_never_gets_a_run_once_pod_twice() {
    let rig = Rig::new("forgetful").await;
    let mut mock = rig.mock("forgetful").await;
    mock.script().info.capabilities =
        vec![Capability::Pods.into(), Capability::OwnEnvironment.into()];
    mock.script().hanging.insert("a".into());
    rig.services(&["forgetful"], "", "--provider-timeout 10m");
    let uid = rig.pod("a", never()).await;
    mock.wait_for_call("start").await;
    assert_eq!(
        condition(&rig.get("pods", "a").await, "farnode.dev/Dispatched")["status"],
        "True"
    );

    // Both die before the answer, so nothing but the mark says that the pod ran.
    rig.kill("sync");
    mock.serve().await;
    rig.restart("sync");
    assert_eq!(
        rig.wait("pods", "a", |pod| phase(pod) == "Failed").await["status"]["reason"],
        "ProviderLostPod"
    );
    assert_eq!(mock.wire.applies(&uid), 1);
}

#[tokio::test]
async fn a_run_once_pod_that_is_still_starting_when_sync_restarts_runs_on() {
    let rig = Rig::new("starting").await;
    let mock = rig.mock("starting").await;
    mock.script().info.capabilities =
        vec![Capability::Pods.into(), Capability::OwnEnvironment.into()];
    mock.script().hanging.insert("a".into());
    rig.services(&["starting"], "", "--provider-timeout 10m");
    let uid = rig.pod("a", never()).await;
    mock.wait_for_call("start").await;

    // The new snapshot lacks the pod, so sync is about to fail it as lost.
    rig.kill("sync");
    rig.restart("sync");
    until("the tombstone", async || {
        rig.log("sync").contains("leaving a tombstone")
    })
    .await;
    mock.script().hanging.clear();
    let pod = rig.wait("pods", "a", |pod| phase(pod) != "Pending").await;
    assert!(is_ready(&pod), "{pod}");
    assert!(is_ready(&rig.pod_barrier("a", &mock, &uid).await));
    assert_eq!(mock.wire.of(&uid), [Apply(1), Tombstone]);
}
