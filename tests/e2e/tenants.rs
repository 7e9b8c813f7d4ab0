//! What one tenant puts into its objects harms no other.

use farnode_proto::provider::Capability;

use crate::harness::*;

const LAST_SECOND: &str = "9999-12-31T23:59:59Z";

async fn rig_with_files(name: &str) -> (Rig, Mock) {
    let rig = Rig::new(name).await;
    let mock = rig.mock(name).await;
    mock.declare(&[Capability::VolumeFiles, Capability::Tokens]);
    rig.services(&[name], "", "");
    rig.wait("nodes", name, is_ready).await;
    (rig, mock)
}

fn requesting(cpu: &str) -> Value {
    json!({"resources": {"requests": {"cpu": cpu}}})
}

async fn wait_for_reason(rig: &Rig, pod: &str, reason: &str) -> Value {
    rig.wait("pods", pod, |pod| pod["status"]["reason"] == reason)
        .await
}

/// Gives an object a time in `managedFields` that the API server can hold, and our types cannot.
async fn postdate(rig: &Rig, kinds: &str, name: &str) {
    let path = format!("{}/{name}?fieldManager=another", rig.path(kinds));
    let pointer = "/metadata/managedFields/0/time";
    // The API server ignores a write that changes nothing but this time.
    let patch = json!([
        {"op": "replace", "path": pointer, "value": LAST_SECOND},
        {"op": "add", "path": "/metadata/annotations", "value": {"postdated": "true"}},
    ]);
    let patched = rig.request("PATCH", &path, "json-patch+json", patch).await;
    assert!(patched.unwrap().to_string().contains(LAST_SECOND));
}

#[tokio::test]
async fn a_pod_that_stands_for_a_terabyte_is_refused_and_its_neighbour_runs() {
    let (rig, mock) = Rig::with_mock("doubling").await;
    let mut env = vec![json!({"name": "V0", "value": "x"})];
    for number in 1..=40 {
        let value = format!("$(V{})", number - 1).repeat(2);
        env.push(json!({"name": format!("V{number}"), "value": value}));
    }
    let once = json!({"spec": {"restartPolicy": "Never"}});
    rig.script("huge", "true", json!({"env": env}), once).await;

    let pod = wait_for_reason(&rig, "huge", "PodTooLarge").await;
    assert_eq!(phase(&pod), "Failed");
    let message = rig.event("huge", "PodTooLarge").await;
    assert!(message.contains("the container main"), "{message}");

    let neighbour = rig.pod("neighbour", json!({})).await;
    rig.wait("pods", "neighbour", is_ready).await;
    assert_eq!(mock.calls("start"), [format!("start {neighbour}")]);
}

#[tokio::test]
async fn a_running_pod_that_outgrows_its_budget_still_gets_images_and_tokens() {
    let (rig, mock) = rig_with_files("outgrown").await;
    let map = json!({"metadata": {"name": "m"}, "data": {"k": "small"}});
    rig.create("configmaps", map).await;
    let volume = |number| json!({"name": format!("v{number}"), "configMap": {"name": "m"}});
    let volumes: Value = (0..80).map(volume).collect();
    let mount = |number| json!({"name": format!("v{number}"), "mountPath": format!("/{number}")});
    let mounts = json!({"volumeMounts": Value::from_iter((0..80).map(mount))});
    let spec = json!({"spec": {"volumes": volumes}});
    let uid = rig.script("a", "true", mounts, spec).await;
    rig.wait("pods", "a", is_ready).await;

    let grown = json!({"data": {"k": "x".repeat(1_000_000)}});
    rig.patch("configmaps", "m", grown).await;
    assert!(
        rig.event("a", "PodTooLarge")
            .await
            .contains("the volume v16")
    );
    assert!(is_ready(&rig.get("pods", "a").await));
    rig.kubectl("set image pod/a main=newer").await.ok();
    let sent = mock
        .received(&uid, |pod| pod.containers[0].image == "newer")
        .await;
    let (credentials, bulk) = sent.volumes.split_last().unwrap();
    assert!(bulk.iter().all(|volume| volume.unresolved));
    let token = credentials.files.iter().find(|file| file.path == "token");
    assert!(!token.unwrap().content.is_empty());

    rig.patch("configmaps", "m", json!({"data": {"k": "fits"}}))
        .await;
    mock.received(&uid, |pod| {
        pod.volumes[0]
            .files
            .iter()
            .any(|file| file.content == b"fits")
    })
    .await;
}

#[tokio::test]
async fn a_time_that_our_types_cannot_hold_stops_no_admission_drain_or_tool() {
    let (rig, mock) = rig_with_files("year-9999").await;
    rig.taint("").await;
    let map = json!({"metadata": {"name": "m"}, "data": {"k": "v"}});
    rig.create("configmaps", map).await;
    postdate(&rig, "configmaps", "m").await;
    let volumes = json!([{"name": "v", "configMap": {"name": "m"}}]);
    let uid = rig.pod("late", json!({"spec": {"volumes": volumes}})).await;
    mock.received(&uid, |pod| pod.volumes[0].files[0].content == b"v")
        .await;
    rig.pod("plain", json!({})).await;
    rig.wait("pods", "plain", is_ready).await;
    rig.wait("pods", "late", is_ready).await;

    let condition = json!({"type": "a.b/c", "status": "True", "lastProbeTime": LAST_SECOND});
    let status = json!({"status": {"conditions": [condition]}});
    rig.patch("pods", "late/status", status).await;
    postdate(&rig, "pods", "late").await;

    // A rejection rests on a list of the node's pods.
    rig.script("greedy", "true", requesting("1e19"), json!({}))
        .await;
    wait_for_reason(&rig, "greedy", "OutOfcpu").await;
    assert!(
        rig.tool("status pod year-9999/late")
            .await
            .ok()
            .contains("Running")
    );

    rig.nodes("drain year-9999 --force").await.ok();
    for name in ["late", "plain"] {
        rig.wait("pods", name, Value::is_null).await;
    }
    rig.delete("configmaps", "m", None).await;
}

#[tokio::test]
async fn the_log_of_a_container_that_never_pauses_has_an_end() {
    let rig = Rig::new("yes").await;
    rig.process_provider("");
    rig.services(&["yes"], &kubelet_flags(), "");
    let uid = rig.script("a", "exec yes", json!({}), json!({})).await;
    rig.wait("pods", "a", is_ready).await;
    let logs = rig.state().join("pods").join(uid).join("logs/main");
    until("the log has been rotated", async || {
        logs.join("0.log.1").exists()
    })
    .await;

    let tail = rig.kubectl("logs a --tail=5").await.ok();
    assert_eq!(tail.lines().collect::<Vec<_>>(), ["y"; 5]);
}
