//! What a drain of many replicas asks of the API server.

use std::time::Instant;

use crate::{drains::*, harness::*};

const REPLICAS: u32 = 100;

/// A node full of one Deployment, and a taint service behind a proxy.
async fn crowded(name: &str) -> (Rig, Mock, Proxy) {
    let (mut rig, mock) = Rig::with_mock(name).await;
    deployment(&rig, "web", REPLICAS, json!({})).await;
    let proxy = Proxy::before(&mut rig).await;
    rig.taint("").await;
    (rig, mock, proxy)
}

/// Waits for more passes, each of which lists the node's pods.
async fn passes(rig: &Rig, proxy: &Proxy, more: usize) -> usize {
    let list = format!("spec.nodeName%3D{}", rig.name);
    let count = || proxy.requests(&["GET /api/v1/pods", &list]).len();
    let wanted = count() + more;
    until("more passes", async || count() >= wanted).await;
    count()
}

#[tokio::test]
async fn replicas_are_counted_once_a_pass_and_a_later_deadline_takes_them_all() {
    let (rig, _mock, proxy) = crowded("packed").await;
    let (patient, ()) = tokio::join!(rig.nodes("drain packed"), async {
        let hint = "the replacement has nowhere to go: make room, or pass --ignore-replicas";
        wait_for_status(&rig, "packed", hint).await;
        passes(&rig, &proxy, 2).await;
        let lists = proxy
            .requests(&["GET /api/v1/namespaces/packed/pods"])
            .len();
        assert!(lists < passes(&rig, &proxy, 0).await, "{lists} lists");
        assert_eq!(proxy.requests(&["/eviction"]).len(), 1);

        rig.nodes("drain packed --deadline 100s").await.ok();
    });
    assert!(patient.ok().contains("--ignore-replicas"));
    assert!(pods_on(&rig, "packed").await.is_empty());
    assert_eq!(proxy.requests(&["/eviction"]).len(), REPLICAS as usize);
}

#[tokio::test]
async fn refused_evictions_are_rare_and_an_opened_budget_is_used_at_once() {
    let (rig, _mock, proxy) = crowded("refused").await;
    let spec = json!({"minAvailable": REPLICAS, "selector": {"matchLabels": {"app": "web"}}});
    let budget = json!({"metadata": {"name": "web"}, "spec": spec});
    rig.create("poddisruptionbudgets", budget).await;
    rig.wait("poddisruptionbudgets", "web", |budget| {
        budget["status"]["currentHealthy"] == REPLICAS
    })
    .await;
    // The cache loads a kind when it is first asked for it.
    rig.nodes("drain refused --dry-run").await.ok();
    let evictions = || proxy.requests(&["/eviction"]).len();
    let assert_rare = async || {
        let (began, before) = (Instant::now(), evictions());
        passes(&rig, &proxy, 3).await;
        let allowed = 4 + 4 * (began.elapsed().as_secs() + 1);
        assert!((evictions() - before) as u64 <= allowed);
    };

    let (drained, ()) = tokio::join!(rig.nodes("drain refused --ignore-replicas"), async {
        assert_rare().await;
        wait_for_status(&rig, "refused", "The disruption budget web needs").await;

        let ten_fewer = json!({"spec": {"minAvailable": REPLICAS - 10}});
        rig.patch("poddisruptionbudgets", "web", ten_fewer).await;
        rig.wait("poddisruptionbudgets", "web", |budget| {
            budget["status"]["observedGeneration"] == 2
        })
        .await;
        passes(&rig, &proxy, 3).await;
        let mut left = pods_on(&rig, "refused").await;
        left.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        assert_eq!(left.len(), REPLICAS as usize - 10);

        // No budget explains these refusals, as it would not those of an admission webhook.
        proxy.set_rule(|line| match line.contains("/eviction") {
            true => Verdict::Fail(429),
            false => Verdict::Pass,
        });
        rig.delete("poddisruptionbudgets", "web", None).await;
        // Each pod is asked for in the pass after the budget has gone, and not one by one.
        wait_for_status(&rig, "refused", "the proxy says no").await;
        rig.wait("nodes", "refused", |node| {
            !node.to_string().contains("disruption budget")
        })
        .await;
        passes(&rig, &proxy, 1).await;
        assert!(evictions() >= REPLICAS as usize);
        assert_rare().await;
        proxy.set_rule(|_| Verdict::Pass);
    });
    drained.ok();
}
