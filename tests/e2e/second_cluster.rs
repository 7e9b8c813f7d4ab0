//! A provider that runs one cluster's pods refuses any other, which would take them for orphans.

use farnode_clients::provider::ProviderSession;
use tonic::{Code, Status};

use crate::harness::*;

async fn greet_as(rig: &Rig, cluster_id: &str) -> Result<(), Status> {
    let socket = rig.socket(&rig.name);
    ProviderSession::open(&socket, "", cluster_id).await?;
    Ok(())
}

async fn assert_refused(rig: &Rig, words: &str) {
    let refusal = greet_as(rig, "second").await.unwrap_err();
    assert_eq!(refusal.code(), Code::FailedPrecondition, "{refusal}");
    assert!(refusal.message().contains(words), "{refusal}");
}

#[tokio::test]
async fn the_process_provider_serves_one_cluster_until_that_has_no_pods_and_has_left() {
    let rig = Rig::with_processes("loyal", "").await;
    rig.wait_for_log("sync", "listed the provider's pods").await;
    assert_refused(&rig, "is connected to").await;

    rig.script("a", "exec sleep 600", json!({}), json!({}))
        .await;
    rig.wait("pods", "a", is_ready).await;
    rig.kill("sync");
    rig.kill("node-controller");
    rig.restart("loyal");
    rig.serving("loyal").await;
    assert_refused(&rig, "cluster.v1").await;
    greet_as(&rig, "").await.unwrap();

    rig.restart("sync");
    rig.delete("pods", "a", Some(0)).await;
    until("the pod to be removed", async || {
        rig.state().join("pods").read_dir().unwrap().count() == 0
    })
    .await;
    rig.kill("sync");
    until("the second cluster to be taken", async || {
        greet_as(&rig, "second").await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn sim_refuses_a_second_cluster_too() {
    let rig = Rig::new("loyal-sim").await;
    rig.start("loyal-sim", "provider sim --node-prefix loyal-sim");
    rig.services(&["loyal-sim"], "", "");
    rig.pod("a", json!({"spec": {"nodeName": "loyal-sim-0"}}))
        .await;
    rig.wait("pods", "a", is_ready).await;
    assert_refused(&rig, "has pods of").await;
}
