//! Which pods overflow, and to where.

use jiff::Timestamp;
use tonic::Status;

use super::*;

fn time(value: &Value) -> Timestamp {
    text(value).parse().unwrap()
}

#[tokio::test]
async fn home_is_filled_first_then_each_provider_in_order_and_remote_replicas_go_first() {
    let pool = OverflowPool::new("spill", 4).await;
    pool.b.ledger.offer(pool.node("-b", 3));
    pool.taint("").await;
    pool.deploy("web", 5).await;
    pool.wait_for_spread("web", [4, 0, 0]).await;

    let annotations = json!({
        "farnode.dev/overflow-to": "spill-b, spill-a",
        "farnode.dev/overflow-after": "2s",
    });
    pool.enable(annotations).await;
    pool.wait_for_spread("web", [4, 0, 1]).await;
    pool.scale("web", 9).await;
    for pod in pool.wait_for_spread("web", [4, 2, 3]).await {
        let Some(grant) = pod["metadata"]["annotations"]["farnode.dev/overflow-grant"].as_str()
        else {
            assert!(!is_granted(&pod) && pod["spec"]["nodeName"] == "spill");
            continue;
        };
        let grant: Value = serde_json::from_str(grant).unwrap();
        assert_eq!(grant["providers"], json!([pod["spec"]["nodeName"]]));
        let waited = time(&pod["metadata"]["creationTimestamp"]).duration_until(time(&grant["at"]));
        assert!(waited.as_secs() >= 2, "{waited}");
    }

    // Left to itself, a ReplicaSet would begin with the node that has the most replicas.
    pool.scale("web", 4).await;
    pool.wait_for_spread("web", [4, 0, 0]).await;
}

#[tokio::test]
async fn a_pod_that_can_preempt_at_home_does_not_leave() {
    let pool = OverflowPool::new("preempt", 1).await;
    let rig = &pool.rig;
    pool.taint("").await;
    pool.enable(json!({})).await;
    pool.pod("victim", json!({})).await;
    let victim = pool.wait_for_spread("victim", [1, 0, 0]).await.remove(0);
    let class = json!({"metadata": {"name": "preempt"}, "value": 100});
    rig.create("/apis/scheduling.k8s.io/v1/priorityclasses", class)
        .await;

    pool.home.script().slow_stops = true;
    let urgent = json!({"metadata": {"name": "urgent"}, "spec": {"priorityClassName": "preempt"}});
    let urgent = merged(pool.template("urgent"), urgent);
    // Admission learns of the class from a watch.
    let dry_run = format!("{}?dryRun=All", rig.path("pods"));
    until("the class to be known", async || {
        rig.request("POST", &dry_run, "json", urgent.clone())
            .await
            .is_ok()
    })
    .await;
    rig.create("pods", urgent).await;
    pool.home
        .wait_for_call(&format!("stop {}", uid_of(&victim)))
        .await;

    // A younger pod of a lower priority is served after it.
    pool.pod("later", json!({})).await;
    pool.wait_for_spread("later", [0, 1, 0]).await;
    pool.home.exit(uid_of(&victim), 0, "", true);
    assert!(!is_granted(
        &pool.wait_for_spread("urgent", [1, 0, 0]).await[0]
    ));
}

#[tokio::test]
async fn a_pod_that_no_provider_can_run_is_told_why_and_takes_room_at_home() {
    let pool = OverflowPool::new("stays", 0).await;
    let rig = &pool.rig;
    pool.taint("").await;
    pool.enable(json!({"farnode.dev/overflow-to": "stays-a"}))
        .await;
    let claim = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "", "resources": {"requests": {"storage": "1Gi"}}});
    let claim = json!({"metadata": {"name": "data"}, "spec": claim});
    rig.create("persistentvolumeclaims", claim).await;

    let opted_out = json!({"metadata": {"annotations": {"farnode.dev/overflow": "disabled"}}});
    pool.pod("opted-out", opted_out).await;
    let large = json!({"name": "main", "image": "none", "resources": {"requests": {"cpu": "65"}}});
    let volume = json!({"name": "v", "persistentVolumeClaim": {"claimName": "data"}});
    let init = json!({"name": "init", "image": "none"});
    for (name, spec, words) in [
        (
            "selective",
            json!({"nodeSelector": {"farnode.dev/provider": "stays"}}),
            "its selectors",
        ),
        (
            "large",
            json!({"containers": [large]}),
            "large enough in cpu",
        ),
        (
            "stored",
            json!({"volumes": [volume]}),
            "its claim data is storage at home",
        ),
        (
            "init",
            json!({"initContainers": [init]}),
            "stays-a does not support init containers",
        ),
        (
            "host",
            json!({"hostPID": true}),
            "stays-a does not support hostPID",
        ),
    ] {
        pool.pod(name, json!({"spec": spec})).await;
        pool.wait_for_event(name, "NotOverflowed", words).await;
    }
    assert!(!rig.list("pods", "").await.iter().any(is_granted));
    let diagnosis = rig.tool("status pod stays/large").await.ok();
    assert!(diagnosis.contains("NotOverflowed"), "{diagnosis}");

    pool.resize_home(100).await;
    for name in ["opted-out", "selective", "large", "host"] {
        pool.wait_for_spread(name, [1, 0, 0]).await;
    }
}

#[tokio::test]
async fn a_granted_pod_that_finds_no_place_gets_the_next_provider_and_is_unmarked_at_home() {
    let pool = OverflowPool::new("homely", 2).await;
    let rig = &pool.rig;
    pool.taint("").await;
    pool.enable(json!({})).await;
    // Only the scheduler knows of host ports.
    let container = json!({"name": "main", "image": "none", "ports": [{"containerPort": 80, "hostPort": 8080}]});
    for node in ["homely", "homely-a", "homely-b"] {
        pool.pod(
            node,
            json!({"spec": {"nodeName": node, "containers": [container]}}),
        )
        .await;
        rig.wait("pods", node, is_ready).await;
    }
    pool.pod("client", json!({"spec": {"containers": [container]}}))
        .await;
    rig.wait("pods", "client", |pod| {
        pod["spec"]["tolerations"].to_string().contains("homely-b")
    })
    .await;

    rig.delete("pods", "homely", None).await;
    pool.wait_for_spread("client", [1, 0, 0]).await;
    rig.wait("pods", "client", |pod| {
        pod["metadata"]["annotations"].is_null()
            && pod["metadata"]["labels"] == json!({"app": "client"})
    })
    .await;
}

#[tokio::test]
async fn a_provider_that_refuses_pods_or_is_not_ready_is_passed_over() {
    let pool = OverflowPool::new("shun", 0).await;
    let rig = &pool.rig;
    pool.taint("--overflow-backoff 1h").await;
    pool.enable(json!({"farnode.dev/overflow-after": "1s"}))
        .await;
    pool.a.script().refusal = Some(Status::invalid_argument("not here"));
    let history = rig.history("pods", "spec.nodeName=shun-a").await;
    pool.deploy("web", 1).await;
    pool.wait_for_spread("web", [0, 0, 1]).await;
    pool.wait_for_event("web", "NotOverflowed", "its provider refuses it")
        .await;
    let refused = history.wait(|pod| pod["deleted"] == true).await;
    assert!(
        history
            .states()
            .iter()
            .all(|pod| uid_of(pod) == uid_of(&refused))
    );

    // A new leader tries the provider again. This pod fails there, and stays for the next to see.
    rig.restart("taint");
    rig.job("batch", pool.template("batch"), json!({})).await;
    pool.wait_for_spread("batch", [0, 0, 1]).await;
    let failed = rig.list("pods", "fieldSelector=spec.nodeName=shun-a").await;
    assert_eq!(failed.iter().map(phase).collect::<Vec<_>>(), ["Failed"]);

    let mut down = pool.node("-b", 64);
    down.conditions.push(proto::NodeCondition {
        r#type: "Ready".into(),
        status: proto::ConditionStatus::False.into(),
        ..Default::default()
    });
    pool.b.ledger.offer(down);
    rig.wait("nodes", "shun-b", |node| !is_ready(node)).await;
    pool.pod("first", json!({})).await;
    pool.wait_for_event("first", "NotOverflowed", "shun-b is NotReady")
        .await;

    pool.b.ledger.offer(pool.node("-b", 64));
    rig.wait("nodes", "shun-b", |node| {
        is_ready(node) && items(&node["spec"]["taints"]).len() == 1
    })
    .await;
    pool.pod("second", json!({})).await;
    pool.wait_for_event(
        "second",
        "NotOverflowed",
        "shun-b is NotReady, or was so lately",
    )
    .await;

    rig.restart("taint");
    pool.wait_for_spread("second", [0, 0, 1]).await;
}

#[tokio::test]
async fn a_provider_that_says_that_it_is_full_gets_no_more_pods() {
    let pool = OverflowPool::new("brim", 0).await;
    pool.taint("").await;
    pool.enable(json!({"farnode.dev/overflow-after": "1s"}))
        .await;
    pool.a.script().refusal = Some(Status::resource_exhausted("quota"));
    pool.pod("first", json!({})).await;
    pool.rig
        .wait("pods", "first", |pod| {
            pod["status"].to_string().contains("ProviderFull")
        })
        .await;
    pool.pod("second", json!({})).await;
    pool.wait_for_spread("second", [0, 0, 1]).await;
}

#[tokio::test]
async fn a_bad_annotation_gets_an_event_and_grants_nothing() {
    let pool = OverflowPool::new("typo", 0).await;
    let rig = &pool.rig;
    pool.taint("").await;
    pool.pod("p", json!({})).await;
    for (annotations, words) in [
        (
            json!({"farnode.dev/overflow-to": "typo-c"}),
            "\"typo-c\" is not among the operator's overflow providers: typo-a, typo-b",
        ),
        (
            json!({"farnode.dev/overflow-limit": "pod=5"}),
            "\"pod\" is not a resource",
        ),
    ] {
        pool.enable(annotations).await;
        pool.wait_for_event("typo", "InvalidOverflow", words).await;
        pool.wait_for_event("p", "NotOverflowed", words).await;
        let status = rig.tool("status").await.ok();
        let is_flagged = |line: &str| line.starts_with("typo ") && line.contains("GRANTS NOTHING");
        assert!(status.lines().any(is_flagged), "{status}");
    }
    assert!(!is_granted(&rig.get("pods", "p").await));

    pool.enable(json!({"farnode.dev/overflow-limit": "pods=5"}))
        .await;
    pool.wait_for_spread("p", [0, 1, 0]).await;
    farnode("taint --cache 127.0.0.1:1 --overflow")
        .await
        .fails_with("--overflow-provider");
}

#[tokio::test]
async fn a_provider_that_has_handed_a_pod_back_is_tried_again_after_a_while() {
    let pool = OverflowPool::new("handed", 0).await;
    pool.taint("--overflow-backoff 8s").await;
    let annotations =
        json!({"farnode.dev/overflow-to": "handed-a", "farnode.dev/overflow-after": "1s"});
    pool.enable(annotations).await;
    pool.deploy("web", 1).await;
    let first = pool.wait_for_spread("web", [0, 1, 0]).await.remove(0);

    let handed_back_at = Timestamp::now();
    pool.a.report(uid_of(&first), |status| {
        status.disruption = Some(proto::Disruption {
            reason: "RemoteUnschedulable".into(),
            message: "no room".into(),
        });
    });
    pool.a.exit(uid_of(&first), 1, "", true);
    pool.rig
        .wait("pods", name_of(&first), |pod| !is_ready(pod))
        .await;
    let second = pool.wait_for_spread("web", [0, 1, 0]).await.remove(0);
    let grant = text(&second["metadata"]["annotations"]["farnode.dev/overflow-grant"]);
    let granted_at = time(&serde_json::from_str::<Value>(grant).unwrap()["at"]);
    assert!(handed_back_at.duration_until(granted_at).as_secs() >= 8);
}
