//! Pinning DaemonSets to labelled nodes, and keeping them off virtual ones.

use crate::harness::*;

const NODE_LABEL: &str = "servicelb.flomesh.io/enablelb";
const MARKER: &str = "servicelb.flomesh.io/nodeselector";

fn selector(set: &Value) -> &Value {
    &set["spec"]["template"]["spec"]["nodeSelector"]
}

fn blanket(rig: &Rig, app: &str) -> Value {
    merged(
        rig.template(app, "true"),
        json!({"spec": {"tolerations": [{"operator": "Exists"}]}}),
    )
}

async fn marked(rig: &Rig, name: &str) {
    rig.workload("daemonsets", name, blanket(rig, name), json!({}))
        .await;
    rig.patch(
        "daemonsets",
        name,
        json!({"metadata": {"labels": {MARKER: "false"}}}),
    )
    .await;
}

#[tokio::test]
async fn marked_daemon_sets_follow_the_node_label() {
    let _exclusive = DAEMON_SETS.lock().await;
    let mut rig = Rig::new("pin").await;
    let proxy = Proxy::before(&mut rig).await;
    let mut conflicts = 3;
    proxy.set_rule(
        move |line| match line.split_once("/daemonsets/").map(|(_, name)| name) {
            Some(name) if name.starts_with("broken") => Verdict::Fail(500),
            Some(_) if conflicts > 0 => {
                conflicts -= 1;
                Verdict::Fail(409)
            }
            _ => Verdict::Pass,
        },
    );
    let node = |labels: Value| json!({"metadata": {"name": "pin", "labels": merged(json!({"farnode.dev/provider": "pin"}), labels)}});
    rig.create("nodes", node(json!({}))).await;
    for name in ["broken", "lb"] {
        marked(&rig, name).await;
    }
    rig.workload(
        "daemonsets",
        "unmarked",
        blanket(&rig, "unmarked"),
        json!({}),
    )
    .await;
    rig.start("cache", "informer-cache");
    rig.start(
        "taint",
        &format!(
            "taint --cache {} --drain-selector none",
            rig.socket("cache")
        ),
    );

    let own = json!({"farnode.dev/provider": "pin"});
    let pinned = json!({"farnode.dev/provider": "pin", NODE_LABEL: "true"});
    let is = |wanted: &Value, marker: &'static str| {
        let wanted = wanted.clone();
        move |set: &Value| *selector(set) == wanted && set["metadata"]["labels"][MARKER] == marker
    };
    rig.kubectl(&format!("label node pin {NODE_LABEL}=true"))
        .await
        .ok();
    rig.wait("daemonsets", "lb", is(&pinned, "true")).await;
    assert!(rig.event("lb", "Pinned").await.contains(NODE_LABEL));
    rig.event("broken", "PlacementFailed").await;
    marked(&rig, "later").await;
    rig.wait("daemonsets", "later", is(&pinned, "true")).await;
    assert!(
        rig.list("events", "fieldSelector=reason=NoEligibleNode")
            .await
            .is_empty()
    );
    rig.kubectl(&format!("label node pin {NODE_LABEL}-"))
        .await
        .ok();
    rig.wait("daemonsets", "lb", is(&own, "false")).await;
    rig.event("lb", "Unpinned").await;

    // Any value pins, but only "true" leaves a node to run on.
    rig.kubectl(&format!("label node pin {NODE_LABEL}=false"))
        .await
        .ok();
    assert!(
        rig.event("lb", "NoEligibleNode")
            .await
            .contains("no such node")
    );
    rig.delete("nodes", "pin", None).await;
    rig.wait("daemonsets", "lb", is(&own, "false")).await;

    rig.create("nodes", node(json!({NODE_LABEL: "true"}))).await;
    rig.wait("daemonsets", "lb", is(&pinned, "true")).await;
    rig.kill("taint");
    rig.delete("nodes", "pin", None).await;
    rig.restart("taint");
    rig.wait("daemonsets", "lb", is(&own, "false")).await;
    assert_eq!(
        rig.get("daemonsets", "unmarked").await["metadata"]["generation"],
        1
    );
}

#[tokio::test]
async fn daemon_set_pods_stay_off_providers_unless_allowed() {
    let _exclusive = DAEMON_SETS.lock().await;
    let (rig, mut mock) = Rig::with_mock_and("daemons", ONE_WORKER).await;
    let history = rig.history("pods", "").await;
    rig.workload("daemonsets", "agent", blanket(&rig, "agent"), json!({}))
        .await;
    let held = history
        .wait(|pod| pod["status"]["reason"] == "DaemonSetNotAllowed")
        .await;
    let advice = rig
        .event(text(&held["metadata"]["name"]), "DaemonSetNotAllowed")
        .await;
    assert!(
        [
            "maxUnavailable",
            "node affinity",
            "farnode.dev/allow-daemonset=true."
        ]
        .iter()
        .all(|words| advice.contains(words)),
        "{advice}"
    );
    rig.barrier().await;
    let pods = rig.list("pods", "").await;
    assert!(
        pods.len() == 1
            && pods[0]["metadata"]["uid"] == held["metadata"]["uid"]
            && phase(&pods[0]) == "Pending"
    );

    // Rolling and deleting it needs no provider.
    mock.stop();
    rig.kubectl("rollout restart daemonset/agent").await.ok();
    history
        .wait(|pod| {
            pod["status"]["reason"] == "DaemonSetNotAllowed"
                && pod["metadata"]["uid"] != held["metadata"]["uid"]
        })
        .await;
    rig.delete("daemonsets", "agent", None).await;
    rig.wait_all("pods", "", <[Value]>::is_empty).await;
    mock.serve().await;

    let allowed = merged(
        blanket(&rig, "allowed"),
        json!({"metadata": {"annotations": {"farnode.dev/allow-daemonset": "true"}}}),
    );
    rig.workload("daemonsets", "allowed", allowed, json!({}))
        .await;
    rig.workload("daemonsets", "agent", blanket(&rig, "agent"), json!({}))
        .await;
    let polite = merged(
        rig.template("polite", "true"),
        json!({"spec": {"tolerations": null}}),
    );
    rig.workload("daemonsets", "polite", polite, json!({}))
        .await;
    rig.wait("daemonsets", "allowed", |set| {
        set["status"]["numberReady"] == 1
    })
    .await;
    rig.wait_all("pods", "labelSelector=app=agent", |pods| !pods.is_empty())
        .await;
    rig.barrier().await;
    // Only the allowed pod may reach the provider.
    mock.wire.assert_each_sent_once(1);

    rig.taint("--exclude-daemonsets").await;
    rig.event("agent", "ExcludedFromVirtualNodes").await;
    rig.wait_all("pods", "labelSelector=app=agent", <[Value]>::is_empty)
        .await;
    rig.kubectl("rollout status daemonset/agent").await.ok();
    for untouched in ["allowed", "polite"] {
        assert_eq!(
            rig.get("daemonsets", untouched).await["metadata"]["generation"],
            1
        );
    }
}
