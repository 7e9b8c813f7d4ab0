//! Drains that several sources ask for.

use std::time::Duration;

use farnode_proto::{provider as proto, time};
use jiff::Timestamp;

use crate::{drains::*, harness::*};

fn annotation<'a>(node: &'a Value, key: &str) -> &'a str {
    text(&node["metadata"]["annotations"][key])
}

fn is_untouched(node: &Value) -> bool {
    !node["metadata"]["annotations"]
        .to_string()
        .contains("drain")
        && node["spec"]["unschedulable"].is_null()
}

fn ask_within_an_hour(rig: &Rig, mock: &Mock) {
    let deadline = Timestamp::now() + Duration::from_secs(3600);
    let drain = Some(proto::Drain {
        reason: "maintenance".into(),
        deadline: Some(time::from_timestamp(deadline)),
    });
    mock.ledger.offer(proto::Node {
        drain,
        ..node(&rig.name)
    });
}

#[tokio::test]
async fn the_sooner_deadline_wins_and_each_source_cancels_only_its_own() {
    let (rig, mock) = rig("sooner", "").await;
    mock.script().slow_stops = true;
    let long = json!({"spec": {"terminationGracePeriodSeconds": 3000}});
    let uid = rig.pod("slow", long).await;
    rig.wait("pods", "slow", is_ready).await;
    ask_within_an_hour(&rig, &mock);
    mock.wait_for_call(&format!("stop {uid}")).await;
    assert_eq!(
        rig.nodes("drain sooner --cancel").await.ok(),
        "node/sooner has no such request; its drain is still asked for by: provider\n"
    );

    let (operators, ()) = tokio::join!(rig.nodes("drain sooner --deadline 10m"), async {
        rig.wait("pods", "slow", |pod| {
            pod["metadata"]["deletionGracePeriodSeconds"].as_u64() < Some(600)
        })
        .await;
        let asked = rig.get("nodes", "sooner").await;

        mock.ledger.offer(node("sooner"));
        let cleared = rig
            .wait("nodes", "sooner", |node| {
                !annotation(node, "farnode.dev/drain-status").contains("maintenance")
            })
            .await;
        assert_eq!(state(&cleared), "Draining");
        for key in ["farnode.dev/drain", "farnode.dev/drain-deadline"] {
            assert_eq!(annotation(&cleared, key), annotation(&asked, key));
        }

        ask_within_an_hour(&rig, &mock);
        wait_for_status(&rig, "sooner", "maintenance").await;
        let cancelled = rig.nodes("drain sooner --cancel").await.ok();
        assert!(cancelled.contains("request cancelled"), "{cancelled}");
    });
    operators.fails_with("the request was cancelled");

    // The annotations are free again, so they show the provider's request.
    let node_now = rig
        .wait("nodes", "sooner", |node| {
            annotation(node, "farnode.dev/drain") == "maintenance"
        })
        .await;
    assert_eq!(node_now["spec"]["unschedulable"], true);
    rig.nodes("drain sooner --cancel --source provider")
        .await
        .fails_with("only a node's provider");
    mock.ledger.offer(node("sooner"));
    rig.wait("nodes", "sooner", is_untouched).await;
}

#[tokio::test]
async fn a_callers_timeout_ends_its_own_wait_and_not_anothers_drain() {
    let (rig, mock) = rig("patient", "").await;
    mock.script().slow_stops = true;
    let uid = rig.pod("slow", json!({})).await;
    rig.wait("pods", "slow", is_ready).await;

    let (patient, ()) = tokio::join!(rig.nodes("drain patient --force --source hook"), async {
        mock.wait_for_call(&format!("stop {uid}")).await;
        rig.nodes("drain patient --timeout 1s")
            .await
            .fails_with("the drain goes on, since it is asked for by: hook, operator");
        mock.exit(&uid, 0, "", true);
    });
    patient.ok();
    rig.kubectl("uncordon patient").await.ok();
    rig.wait("nodes", "patient", is_untouched).await;
}

#[tokio::test]
async fn a_node_is_drained_while_it_has_a_condition() {
    let (rig, mock) = rig(
        "event",
        "--drain-on-condition 'VMEventScheduled=Preempt|Reboot'",
    )
    .await;
    mock.ledger.offer(node("event-frozen"));
    rig.wait("nodes", "event-frozen", is_ready).await;
    rig.pod("bare", json!({})).await;
    rig.wait("pods", "bare", is_ready).await;
    let set = async |node: &str, status: &str, message: &str| {
        let condition = json!({"type": "VMEventScheduled", "status": status, "message": message});
        let patch = json!({"status": {"conditions": [condition]}});
        rig.patch("nodes", &format!("{node}/status"), patch).await;
    };

    set("event-frozen", "True", "Freeze Scheduled").await;
    set("event", "True", "Reboot Scheduled").await;
    rig.wait("nodes", "event", |node| state(node) == "Drained")
        .await;
    assert!(pods_on(&rig, "event").await.is_empty());
    assert!(is_untouched(&rig.get("nodes", "event-frozen").await));
    assert!(
        rig.event("event", "DrainStarted")
            .await
            .contains("VMEventScheduled")
    );

    set("event", "False", "").await;
    rig.wait("nodes", "event", is_untouched).await;
}

#[tokio::test]
async fn a_deadline_that_passes_fails_only_its_own_request() {
    let (rig, mock) = rig("outlived", "").await;
    mock.script().slow_stops = true;
    let uid = rig.pod("slow", json!({})).await;
    rig.wait("pods", "slow", is_ready).await;

    let (patient, ()) = tokio::join!(rig.nodes("drain outlived --force"), async {
        mock.wait_for_call(&format!("stop {uid}")).await;
        rig.nodes("drain outlived --source spot --deadline 3s")
            .await
            .fails_with("the deadline has passed, with 1 pod left; the drain goes on");
        mock.exit(&uid, 0, "", true);
    });
    patient.ok();
}
