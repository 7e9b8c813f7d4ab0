//! What the cluster provider offers, and how clusters share one another.

use crate::harness::*;

#[tokio::test]
async fn the_node_has_what_the_remote_has_left() {
    let (pair, mock) = Pair::with_mock("far-room", "", "").await;
    let home = &pair.home;
    let remote = &pair.remote;
    let has = async |node: &str, resource: &str, amount: &str| {
        home.wait("nodes", node, |node| {
            node["status"]["allocatable"][resource] == amount
        })
        .await
    };
    for (name, zone) in [("far-room", "a"), ("far-room-gpu", "b")] {
        let mut offer = node(name);
        offer
            .labels
            .insert("topology.kubernetes.io/zone".into(), zone.into());
        offer
            .capacity
            .extend((zone == "b").then(|| ("example.com/gpu".into(), "2".into())));
        mock.ledger.offer(offer);
    }
    has("far-room", "example.com/gpu", "2").await;

    // Ours are counted at home, so they must not be here too.
    let requests = |cpu: &str| json!({"resources": {"requests": {"cpu": cpu}}});
    pair.copy(
        "pods",
        &home.script("ours", "", requests("10"), json!({})).await,
        is_ready,
    )
    .await;
    remote
        .wait("serviceaccounts", "default", Value::is_object)
        .await;
    remote
        .script("theirs", "", requests("1500m"), json!({}))
        .await;
    has("far-room", "cpu", "126500m").await;
    remote
        .patch(
            "nodes",
            "far-room-gpu",
            json!({"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}}),
        )
        .await;
    has("far-room", "cpu", "62500m").await;

    pair.provider("--split-by topology.kubernetes.io/zone --remote-toleration gpu");
    has("far-room-a", "cpu", "62500m").await;
    assert_eq!(
        has("far-room-b", "cpu", "64").await["metadata"]["labels"]["topology.kubernetes.io/zone"],
        "b"
    );
    let copy = pair
        .copy(
            "pods",
            &home
                .pod("zoned", json!({"spec": {"nodeName": "far-room-b"}}))
                .await,
            is_ready,
        )
        .await;
    assert_eq!(
        [
            &copy["spec"]["nodeName"],
            &copy["spec"]["nodeSelector"]["topology.kubernetes.io/zone"]
        ],
        ["far-room-gpu", "b"]
    );

    // With a quota, a pod that fits no node waits for the autoscaler.
    pair.provider("--capacity 'cpu=500, memory=1Ti'");
    has("far-room", "cpu", "500").await;
    home.script("huge", "", requests("100"), json!({})).await;
    home.wait("pods", "huge", |pod| {
        text(&pod["status"]["message"]).contains("Insufficient cpu")
    })
    .await;
    let mut grown = node("far-room-new");
    grown.capacity.insert("cpu".into(), "100".into());
    mock.ledger.offer(grown);
    home.wait("pods", "huge", is_ready).await;
}

#[tokio::test]
async fn two_homes_share_a_remote_and_two_clusters_bounce_no_pod() {
    let (pair, mock) = Pair::with_mock("far-both", "", "").await;
    let home = &pair.home;
    let remote = &pair.remote;
    let from_settings = json!({"envFrom": [{"configMapRef": {"name": "settings"}}]});
    home.create(
        "configmaps",
        json!({"metadata": {"name": "settings"}, "data": {"FROM": "first"}}),
    )
    .await;
    let first = home
        .script("same", "", from_settings.clone(), json!({}))
        .await;
    pair.copy("pods", &first, is_ready).await;

    // The remote is also a home, with providers of the same --node into itself and back into the first home.
    let second = Rig::bare(&REMOTE, "far-both-second").await;
    let pool = "--remote-node-selector farnode.dev/provider=far-both";
    second.start(
        "self",
        &format!(
            "provider cluster --node far-both --split-by kubernetes.io/os --client-kubeconfig {} {pool}",
            pair.credentials.display()
        ),
    );
    second.start(
        "back",
        &format!(
            "provider cluster --node far-both-back --client-kubeconfig {} {pool}",
            home.kubeconfig.display()
        ),
    );
    second.services(&["self", "back"], "--disable-taint", "");
    remote.wait("nodes", "far-both-linux", is_ready).await;
    remote
        .wait("serviceaccounts", "default", Value::is_object)
        .await;
    remote
        .create(
            "configmaps",
            json!({"metadata": {"name": "settings"}, "data": {"FROM": "second"}}),
        )
        .await;
    let other = remote
        .script(
            "same",
            "",
            from_settings,
            json!({"spec": {"nodeName": "far-both-linux"}}),
        )
        .await;
    for (uid, from) in [(&first, "first"), (&other, "second")] {
        let copy = pair.copy("pods", uid, is_ready).await;
        mock.received(uid_of(&copy), |pod| {
            pod.containers[0]
                .env
                .iter()
                .any(|variable| variable.value == from)
        })
        .await;
    }
    remote.delete("pods", "same", None).await;
    pair.copy("pods", &other, Value::is_null).await;
    let copy = pair.copy("pods", &first, is_ready).await;
    assert!(is_ready(
        &home.pod_barrier("same", &mock, uid_of(&copy)).await
    ));

    // The first home's only node in that pool is the remote itself, so it offers nothing, and takes no copy.
    assert_eq!(
        remote.wait("nodes", "far-both-back", is_ready).await["status"]["allocatable"]["pods"],
        "0"
    );
    second.start(
        "back",
        &format!(
            "provider cluster --node far-both-back --capacity cpu=9 --client-kubeconfig {}",
            home.kubeconfig.display()
        ),
    );
    remote
        .wait("nodes", "far-both-back", |node| {
            node["status"]["allocatable"]["cpu"] == "9"
        })
        .await;
    remote
        .pod(
            "bounced",
            json!({"metadata": {"labels": {"farnode.dev/origin-cluster": "x"}}, "spec": {"nodeName": "far-both-back"}}),
        )
        .await;
    remote
        .wait("pods", "bounced", |pod| {
            text(&pod["status"]["message"]).contains("has come from another cluster")
        })
        .await;

    let greeting = home
        .grpcurl(
            "far-both",
            "farnode.provider.v1.NodeProvider/GetInfo",
            json!({"cluster_id": "other"}),
            60,
        )
        .await;
    greeting.fails_with("this provider serves the cluster");
}

#[tokio::test]
async fn the_provider_takes_no_credentials_but_its_own() {
    let mut command = tokio::process::Command::new(FARNODE);
    run(command
        .args(words("provider cluster --node far"))
        .env("KUBECONFIG", "/home"))
    .await
    .fails_with("--client-kubeconfig");
    farnode("provider cluster --node far --client-kubeconfig /no/such/file")
        .await
        .fails_with("/no/such/file");
}
