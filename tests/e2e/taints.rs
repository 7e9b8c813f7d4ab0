//! Listing, tainting and cordoning, through the CLI and through grpcurl.

use farnode_proto::taint::{
    TaintRequest, WatchNodesRequest, taint_service_client::TaintServiceClient,
};

use crate::harness::*;

async fn real_node(rig: &Rig, name: &str, provider_id: &str) {
    rig.create(
        "nodes",
        json!({"metadata": {"name": name}, "spec": {"providerID": provider_id}}),
    )
    .await;
}

async fn own_taints(rig: &Rig, node: &str) -> Vec<Value> {
    let all = rig.get("nodes", node).await["spec"]["taints"].take();
    items(&all)
        .iter()
        .filter(|taint| !text(&taint["key"]).starts_with("node.kubernetes.io/"))
        .cloned()
        .collect()
}

#[tokio::test]
async fn nodes_are_listed_once_the_cache_has_them_and_watched_without_heartbeats() {
    let rig = Rig::new("listing").await;
    for (name, provider_id) in [
        ("listing-a", "aws:///zone/i-listing-2"),
        ("listing-c", "aws:///zone/i-listing-1"),
        ("listing-b", "x://i-listing-1"),
        ("listing-d", ""),
    ] {
        real_node(&rig, name, provider_id).await;
    }
    rig.start(
        "taint",
        &format!(
            "taint --cache {} --drain-selector none --pin-daemonsets=false",
            rig.socket("cache")
        ),
    );
    rig.wait_for_log("taint", "waiting for the cache").await;
    assert!(
        rig.grpcurl("taint", "grpc.health.v1.Health/Check", json!({}), 60)
            .await
            .ok()
            .contains("NOT_SERVING")
    );
    rig.nodes("list")
        .await
        .fails_with("no current list of nodes");
    rig.start("cache", "informer-cache");
    rig.serving("taint").await;

    let listed: Value = serde_json::from_str(&rig.nodes("list -o json").await.ok()).unwrap();
    let ours: Vec<_> = items(&listed)
        .iter()
        .filter(|node| text(&node["name"]).starts_with("listing-"))
        .collect();
    let pairs: Vec<_> = ours
        .iter()
        .map(|node| (text(&node["name"]), text(&node["instanceId"])))
        .collect();
    assert_eq!(
        pairs,
        [
            ("listing-d", ""),
            ("listing-b", "i-listing-1"),
            ("listing-c", "i-listing-1"),
            ("listing-a", "i-listing-2")
        ]
    );
    assert!(ours.iter().all(|node| node["unschedulable"] == false
        && node["ready"] == false
        && node["taints"].is_array()));
    assert!(
        rig.nodes("list")
            .await
            .ok()
            .lines()
            .any(|line| line.split_whitespace().take(3).eq([
                "listing-a",
                "i-listing-2",
                "NotReady"
            ]))
    );
    assert!(
        rig.grpcurl(
            "taint",
            "farnode.taint.v1.TaintService/ListNodes",
            json!({}),
            60
        )
        .await
        .ok()
        .contains("i-listing-2")
    );

    let beat = async |second: u32| {
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": format!("2030-01-01T00:00:{second:02}Z")});
        rig.patch(
            "nodes",
            "listing-a/status",
            json!({"status": {"conditions": [ready]}}),
        )
        .await;
    };
    let mut client = TaintServiceClient::new(
        farnode_clients::connect(&rig.socket("taint"), "")
            .await
            .unwrap(),
    );
    let mut watch = client
        .watch_nodes(WatchNodesRequest {})
        .await
        .unwrap()
        .into_inner();
    let mut next = async || loop {
        let message = tokio::time::timeout(PATIENCE, watch.message())
            .await
            .unwrap()
            .unwrap()
            .unwrap();
        if message.deleted.iter().any(|name| name == "listing-a") {
            return None;
        }
        if let Some(node) = message
            .nodes
            .into_iter()
            .find(|node| node.name == "listing-a")
        {
            return Some(node);
        }
    };
    assert!(!next().await.unwrap().ready);
    beat(0).await;
    while next()
        .await
        .is_some_and(|node| !node.ready || !node.taints.is_empty())
    {}
    for second in 1..5 {
        beat(second).await;
    }
    rig.kubectl("cordon listing-a").await.ok();
    assert!(
        next().await.unwrap().unschedulable,
        "a heartbeat was signalled"
    );
    rig.delete("nodes", "listing-a", None).await;
    while next().await.is_some() {}
}

#[tokio::test]
async fn taints_and_cordons_are_idempotent_and_faults_say_what_to_do() {
    let rig = Rig::new("tainting").await;
    for (name, id) in [
        ("tainting", "i-tainting"),
        ("tainting-a", "i-tainting-twin"),
        ("tainting-b", "i-tainting-twin"),
    ] {
        real_node(&rig, name, &format!("aws:///zone/{id}")).await;
    }
    rig.start("cache", "informer-cache");
    rig.taint("").await;

    assert_eq!(
        rig.nodes("taint i-tainting k:NoSchedule").await.ok(),
        "node/tainting tainted\n"
    );
    assert_eq!(
        rig.nodes("taint tainting k:noschedule").await.ok(),
        "node/tainting already tainted\n"
    );
    assert_eq!(
        own_taints(&rig, "tainting").await,
        [json!({"key": "k", "value": "Exists", "effect": "NoSchedule"})]
    );
    rig.nodes("taint tainting k=new:NoSchedule").await.ok();
    rig.nodes("taint tainting k=v:NoExecute").await.ok();
    let taints = own_taints(&rig, "tainting").await;
    assert!(
        taints.len() == 2 && taints[0]["value"] == "new" && taints[1]["timeAdded"].is_string(),
        "{taints:?}"
    );
    rig.nodes("untaint tainting k:NoSchedule").await.ok();
    assert_eq!(own_taints(&rig, "tainting").await, taints[1..]);
    assert_eq!(
        rig.nodes("untaint tainting k-").await.ok(),
        "node/tainting untainted\n"
    );
    assert_eq!(
        rig.nodes("untaint tainting k").await.ok(),
        "node/tainting already untainted\n"
    );
    for (line, cordoned) in [
        ("cordon i-tainting", true),
        ("cordon tainting", true),
        ("uncordon tainting", false),
        ("uncordon tainting", false),
    ] {
        rig.nodes(line).await.ok();
        assert_eq!(
            rig.get("nodes", "tainting").await["spec"]["unschedulable"] == true,
            cordoned
        );
    }

    let call = async |method: &str, request| {
        rig.grpcurl(
            "taint",
            &format!("farnode.taint.v1.TaintService/{method}"),
            request,
            60,
        )
        .await
    };
    let taint = |node, key, effect| json!({"node": node, "key": key, "effect": effect});
    for (method, request) in [
        ("Taint", taint("tainting", "g", "NoSchedule")),
        ("Untaint", taint("tainting", "g", "")),
        ("Cordon", json!({"node": "tainting"})),
        ("Uncordon", json!({"node": "tainting"})),
    ] {
        assert!(
            call(method, request)
                .await
                .ok()
                .contains("\"changed\": true"),
            "{method}"
        );
    }
    for (request, code, words) in [
        (
            taint("", "k", "NoSchedule"),
            "InvalidArgument",
            "give a node's name",
        ),
        (
            taint("tainting", "a b", "NoSchedule"),
            "InvalidArgument",
            "at most 63 letters",
        ),
        (
            taint("tainting", "k", "Sometimes"),
            "InvalidArgument",
            "use NoSchedule",
        ),
        (
            taint("../nobody", "k", "NoSchedule"),
            "NotFound",
            "list the nodes",
        ),
        (
            taint("i-tainting-twin", "k", "NoSchedule"),
            "FailedPrecondition",
            "tainting-a, tainting-b",
        ),
    ] {
        call("Taint", request)
            .await
            .fails_with(code)
            .fails_with(words);
    }
    assert_eq!(
        rig.nodes("taint tainting k=v")
            .await
            .fails_with("KEY[=VALUE]:EFFECT")
            .stderr
            .lines()
            .count(),
        1
    );
}

#[tokio::test]
async fn fifty_callers_on_two_replicas_lose_nothing() {
    let rig = Rig::new("fifty").await;
    real_node(&rig, "fifty", "").await;
    rig.start("cache", "informer-cache");
    rig.taint("").await;
    rig.start(
        "second",
        &format!(
            "taint --cache {} --drain-selector none --pin-daemonsets=false",
            rig.socket("cache")
        ),
    );
    rig.serving("second").await;
    futures::future::join_all((0..50).map(async |index| {
        let channel = farnode_clients::connect(&rig.socket(["taint", "second"][index % 2]), "")
            .await
            .unwrap();
        let request = TaintRequest {
            node: "fifty".into(),
            key: format!("k{index}"),
            effect: "NoSchedule".into(),
            value: String::new(),
        };
        TaintServiceClient::new(channel)
            .taint(request)
            .await
            .unwrap();
    }))
    .await;
    assert_eq!(own_taints(&rig, "fifty").await.len(), 50);
}
