//! A Node passes from one of our providers to another.

use farnode_proto::provider::Capability;

use crate::harness::*;

async fn relabel(rig: &Rig, provider: &str) {
    let labels = json!({"farnode.dev/provider": provider});
    rig.patch("nodes", &rig.name, json!({"metadata": {"labels": labels}}))
        .await;
}

async fn the_old_provider_is_emptied(name: &str, is_sync_away: bool) {
    let rig = Rig::new(name).await;
    let heir = format!("{name}-heir");
    let old = rig.mock(name).await;
    old.declare(&[Capability::Secrets]);
    let new = rig.mock(&heir).await;
    rig.services(&[name, &heir], "", "");
    rig.wait("nodes", name, is_ready).await;
    rig.kubectl("create secret generic s --from-literal=K=v")
        .await
        .ok();
    let reads_it = json!({"envFrom": [{"secretRef": {"name": "s"}}]});
    let always = rig.script("always", "true", reads_it, json!({})).await;
    let once = rig
        .pod("once", json!({"spec": {"restartPolicy": "Never"}}))
        .await;
    rig.wait_all("pods", "", |pods| pods.iter().all(is_ready))
        .await;
    old.wait_for_call(&format!("copy Secret/{name}/s")).await;

    if is_sync_away {
        rig.kill("sync");
    }
    new.ledger.offer(node(name));
    relabel(&rig, &heir).await;
    if is_sync_away {
        // A new cache cannot show the Node as it was.
        rig.start("cache", "informer-cache");
        rig.restart("sync");
    }

    for uid in [&always, &once] {
        old.wait_for_call(&format!("remove {uid}")).await;
    }
    old.wait_for_call(&format!("delete Secret/{name}/s")).await;
    rig.wait("pods", "once", |pod| phase(pod) == "Failed").await;
    assert_eq!(new.wire.applies(&once), 0);

    // The old provider's clean-up has left the new one's watch alone.
    rig.patch("secrets", "s", json!({"stringData": {"K": "edited"}}))
        .await;
    let is_edited = |it: &farnode_proto::provider::EnvVar| it.value == "edited";
    new.received(&always, |pod| pod.containers[0].env.iter().any(is_edited))
        .await;
    assert_eq!(new.calls(&format!("stop {always}")), [""; 0]);
}

#[tokio::test]
async fn the_old_provider_loses_the_pods_and_their_secrets() {
    the_old_provider_is_emptied("relabel", false).await;
}

#[tokio::test]
async fn it_does_so_too_if_sync_was_away() {
    the_old_provider_is_emptied("relabel-unseen", true).await;
}

#[tokio::test]
async fn one_back_end_under_two_names_keeps_its_pods() {
    let rig = Rig::new("renamed").await;
    let mock = rig.mock("renamed").await;
    let other = rig.mock("renamed-other").await;
    let second_name = format!("--provider renamed-new={}", rig.socket("renamed"));
    rig.services(&["renamed", "renamed-other"], "", &second_name);
    for name in ["renamed", "renamed-other"] {
        rig.wait("nodes", name, is_ready).await;
    }
    let kept = rig
        .pod("kept", json!({"spec": {"restartPolicy": "Never"}}))
        .await;
    let timer = rig
        .pod("timer", json!({"spec": {"nodeName": "renamed-other"}}))
        .await;
    rig.wait_all("pods", "", |pods| pods.iter().all(is_ready))
        .await;

    // A real handover that begins later outlasts the timers of the first.
    relabel(&rig, "renamed-new").await;
    let labels = json!({"metadata": {"labels": {"farnode.dev/provider": "renamed-new"}}});
    rig.patch("nodes", "renamed-other", labels).await;
    other.wait_for_call(&format!("remove {timer}")).await;
    rig.pod_barrier("kept", &mock, &kept).await;
    assert_eq!(mock.wire.of(&kept), [PodRequest::Apply(1)]);
}

#[tokio::test]
async fn a_run_once_pod_whose_start_no_status_shows_is_not_started_again() {
    let mut rig = Rig::new("relabel-early").await;
    let proxy = Proxy::before(&mut rig).await;
    let old = rig.mock("relabel-early").await;
    let new = rig.mock("relabel-early-heir").await;
    rig.services(&["relabel-early", "relabel-early-heir"], "", "");
    rig.wait("nodes", "relabel-early", is_ready).await;
    proxy.set_rule(|request| match request.contains("/pods/once/status") {
        true => Verdict::Fail(500),
        false => Verdict::Pass,
    });
    let uid = rig
        .pod("once", json!({"spec": {"restartPolicy": "Never"}}))
        .await;
    until("sync to have seen it run", async || {
        !proxy.requests(&["/pods/once/status"]).is_empty()
    })
    .await;

    relabel(&rig, "relabel-early-heir").await;
    old.wait_for_call(&format!("remove {uid}")).await;
    proxy.set_rule(|_| Verdict::Pass);
    rig.wait("pods", "once", |pod| {
        pod["status"]["reason"] == "ProviderLostPod"
    })
    .await;
    assert_eq!(new.wire.applies(&uid), 0);
}
