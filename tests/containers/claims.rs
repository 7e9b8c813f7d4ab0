//! PersistentVolumeClaims, whose storage is in the provider's state directory.

use std::path::PathBuf;

use crate::fixtures::{
    unprivileged::{FIRST_ID, ID_COUNT, IdMapper},
    *,
};

/// Makes a StorageClass with the node's name, and returns the spec of a claim of it.
async fn claim_spec(node: &Node) -> Value {
    let class = json!({
        "metadata": {"name": node.name},
        "provisioner": "farnode.dev/provider",
        "volumeBindingMode": "WaitForFirstConsumer",
    });
    node.create("/apis/storage.k8s.io/v1/storageclasses", class)
        .await;
    json!({
        "storageClassName": node.name,
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
    })
}

/// Returns where its storage will be.
async fn create_claim(node: &Node, name: &str, spec: &Value) -> PathBuf {
    let claim = json!({"metadata": {"name": name}, "spec": spec});
    storage_of(node, &node.create("persistentvolumeclaims", claim).await)
}

fn storage_of(node: &Node, claim: &Value) -> PathBuf {
    node.state.join("claims.v1").join(uid_of(claim))
}

/// A pod with the volume at /data. The scheduler places it, which is what binds a claim.
fn scheduled(node: &Node, name: &str, script: &str, volume: Value) -> Pod {
    let placement = json!({"nodeName": "", "nodeSelector": {"farnode.dev/provider": node.name}});
    Pod::shell(name, script).data_volume(volume).spec(placement)
}

fn claim(name: &str) -> Value {
    json!({"persistentVolumeClaim": {"claimName": name}})
}

#[tokio::test]
async fn data_outlives_pods_the_provider_and_a_reboot_and_goes_with_its_claim() {
    needs_root!();
    let mut node = Node::new("claims").await;
    unprivileged::demote(&mut node);
    let _mapper = IdMapper::install(&node);
    let range = format!("--id-range {FIRST_ID}:{ID_COUNT}");
    node.serve(node.provider(&range)).await;
    let spec = claim_spec(&node).await;
    let storage = create_claim(&node, "kept", &spec).await;

    // The provider's own user cannot read or delete what this one writes.
    let appending = |name: &str| {
        let script = format!(
            "umask 77; mkdir -p /data/own; echo {name} >> /data/own/log; xargs < /data/own/log"
        );
        scheduled(&node, name, &script, claim("kept")).security(json!({"runAsUser": 1000}))
    };
    assert_eq!(node.run(appending("a")).await, "a");
    node.remove("a").await;
    node.restart("claims");
    assert_eq!(node.run(appending("b")).await, "a b");
    node.remove("b").await;
    node.kill("claims");
    node.on_state("provider container", "--halt").await.ok();
    node.restart("claims");
    assert_eq!(node.run(appending("c")).await, "a b c");
    node.remove("c").await;

    node.delete("persistentvolumeclaims", "kept", None).await;
    node.wait("persistentvolumeclaims", "kept", Value::is_null)
        .await;
    assert!(!storage.exists());
    assert_eq!(machine::bytes_below(&node.state.join("tmp")), 0);
    create_claim(&node, "kept", &spec).await;
    assert_eq!(node.run(appending("d")).await, "d");

    node.terminate("claims").await;
    node.on_state("provider container", &format!("{range} --wipe"))
        .await
        .ok();
    assert!(!node.state.exists());
}

#[tokio::test]
async fn a_claim_is_mounted_as_its_pod_says() {
    needs_root!();
    let node = Node::start("claim-mounts", "").await;
    let spec = claim_spec(&node).await;
    create_claim(&node, "shared", &spec).await;
    let using = |name, script| scheduled(&node, name, script, claim("shared"));
    let at_sub_path =
        |path| json!({"volumeMounts": [{"name": "data", "mountPath": "/data", "subPath": path}]});
    let in_group = |policy: Value| json!({"securityContext": {"runAsUser": 1000, "fsGroup": 3000, "fsGroupChangePolicy": policy}});
    let modes = "stat -c %g:%a /data/a /data/a/b/file | xargs";
    let regroup = format!("{modes}; chmod 600 /data/a/b/file");
    let read_only = json!({"persistentVolumeClaim": {"claimName": "shared", "readOnly": true}});

    for (pod, expected) in [
        (
            using(
                "write",
                "umask 77; echo x > /data/file; chown 1000 /data/file; ln -s /etc /data/link",
            )
            .container(at_sub_path("a/b")),
            "",
        ),
        (
            scheduled(
                &node,
                "read",
                "cat /data/a/b/file; touch /data/new 2>&1",
                read_only,
            ),
            "x\ntouch: /data/new: Read-only file system",
        ),
        (
            using("regroup", &regroup).spec(in_group(Value::Null)),
            "3000:2777 3000:660",
        ),
        (
            using("again", modes).spec(in_group(Value::Null)),
            "3000:2777 3000:600",
        ),
        (
            using("forced", modes).spec(in_group("Always".into())),
            "3000:2777 3000:660",
        ),
    ] {
        let outcome = node.run(pod).await;
        assert!(
            outcome.ends_with(expected) && outcome.is_empty() == expected.is_empty(),
            "{outcome}"
        );
    }

    node.launch(using("link", "true").container(at_sub_path("a/b/link")))
        .await;
    assert_contains(
        &node.waiting("link", "FailedMount").await,
        "a symbolic link is in the way",
    );

    let ephemeral = json!({"ephemeral": {"volumeClaimTemplate": {"spec": spec}}});
    assert_eq!(
        node.run(scheduled(
            &node,
            "own",
            "touch /data/a; ls /data",
            ephemeral
        ))
        .await,
        "a"
    );
    let storage = storage_of(&node, &node.get("persistentvolumeclaims", "own-data").await);
    assert!(storage.join("data/a").exists());
    node.remove("own").await;
    until("the pod's own claim to go", async || !storage.exists()).await;
}

#[tokio::test]
async fn storage_that_is_lost_or_cannot_be_had_is_never_replaced_by_an_empty_directory() {
    needs_root!();
    let node = Node::start("claim-loss", "").await;
    let spec = claim_spec(&node).await;
    let storage = create_claim(&node, "lost", &spec).await;
    node.run(scheduled(&node, "first", "true", claim("lost")))
        .await;
    std::fs::remove_dir(storage.join("data")).unwrap();
    let is_lost =
        |claim: &Value| claim["metadata"]["annotations"]["farnode.dev/claim-state"] == "Lost";
    node.wait("persistentvolumeclaims", "lost", is_lost).await;
    node.restart("claim-loss");
    node.launch(scheduled(&node, "second", "true", claim("lost")))
        .await;
    node.event_saying("second", "FailedMirror", "its storage is gone")
        .await;
    assert!(!storage.join("data").exists());
    node.kubectl("annotate pvc lost farnode.dev/claim-state-")
        .await
        .ok();
    assert_eq!(node.ending("second").await["exitCode"], 0);

    let class = json!({"metadata": {"name": "at-once"}, "provisioner": "farnode.dev/provider"});
    node.create("/apis/storage.k8s.io/v1/storageclasses", class)
        .await;
    create_claim(
        &node,
        "early",
        &merged(spec.clone(), json!({"storageClassName": "at-once"})),
    )
    .await;
    node.event_saying("early", "ProvisioningFailed", "WaitForFirstConsumer")
        .await;

    create_claim(&node, "raw", &merged(spec, json!({"volumeMode": "Block"}))).await;
    let devices = json!({"volumeMounts": null, "volumeDevices": [{"name": "data", "devicePath": "/dev/raw"}]});
    node.launch(scheduled(&node, "block", "true", claim("raw")).container(devices))
        .await;
    node.event_saying("block", "FailedMirror", "volumeMode Block")
        .await;
}
