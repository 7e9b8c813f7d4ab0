//! Peers that misbehave: providers, a subscriber of the cache, and a throttling API server.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use farnode_proto::{
    cache::{WatchRequest, informer_cache_client::InformerCacheClient},
    provider::*,
};
use rustix::process::Signal;

use crate::harness::{
    twisted::{Twist, Twisted, on},
    *,
};

/// A good provider under the rig's name, and `NAME-bad`, whose messages are twisted.
async fn beside_a_bad_one(name: &str, twist: Twist, sync_flags: &str) -> (Rig, Mock, Mock, String) {
    let rig = Rig::new(name).await;
    let bad = format!("{name}-bad");
    let good = rig.mock(name).await;
    let mut inner = Mock::new(rig.socket("inner"));
    inner.ledger.offer(node(&bad));
    inner.serve().await;
    Twisted::serve(&rig.socket(&bad), &rig.socket("inner"), twist).await;
    rig.services(&[name, &bad], "", sync_flags);
    for node in [name, &bad] {
        rig.wait("nodes", node, is_ready).await;
    }
    (rig, good, inner, bad)
}

fn invented(uid: String, node: &str, message: String) -> PodStatus {
    let namespace = "nowhere".into();
    let name = "nothing".into();
    let node_name = node.into();
    PodStatus {
        uid,
        namespace,
        name,
        node_name,
        message,
        ..Default::default()
    }
}

#[tokio::test]
async fn a_frozen_provider_holds_up_only_its_own_pods() {
    let rig = Rig::new("hang").await;
    let _good = rig.mock("hang").await;
    rig.start("hung", "provider sim --node-prefix hung");
    rig.services(
        &["hang", "hung"],
        "",
        "--pod-sync-workers 2 --provider-timeout 1h",
    );
    rig.pod("before", json!({"spec": {"nodeName": "hung-0"}}))
        .await;
    rig.wait("pods", "before", is_ready).await;
    signal(rig.pid("hung"), Signal::STOP);
    for number in 0..5 {
        rig.pod(
            &format!("stuck-{number}"),
            json!({"spec": {"nodeName": "hung-0"}}),
        )
        .await;
    }
    rig.round_trip().await;
    signal(rig.pid("hung"), Signal::CONT);
    rig.wait_all("pods", "", |pods| {
        pods.len() == 6 && pods.iter().all(is_ready)
    })
    .await;
}

#[tokio::test]
async fn a_flood_of_reports_starves_no_other_provider() {
    let count = Arc::new(AtomicU64::new(0));
    let sent = count.clone();
    let flood = on(move |page: &mut WatchPodsResponse| {
        let uids: Vec<_> = (0..200)
            .map(|_| sent.fetch_add(1, Ordering::Relaxed).to_string())
            .collect();
        page.pods.extend(
            uids.iter()
                .map(|uid| invented(uid.clone(), "flood-bad", String::new())),
        );
        // Those that stay each cost a request to the API server, a stop and a removal.
        page.removed.extend(uids.into_iter().skip(1));
    });
    let (rig, _good, inner, bad) = beside_a_bad_one("flood", flood, "").await;
    let uid = rig.pod("noisy", json!({"spec": {"nodeName": bad}})).await;
    rig.wait("pods", "noisy", is_ready).await;
    let noise = async {
        for number in 0u64.. {
            inner.report(&uid, |pod| {
                pod.add_event(true, &format!("Noise{number}"), "!".repeat(1000))
            });
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    let others = async {
        until("a flood", async || count.load(Ordering::Relaxed) > 50_000).await;
        rig.round_trip().await;
    };
    tokio::select! {
        () = noise => {}
        () = others => {}
    }
    assert!(
        rig.list("events", "fieldSelector=involvedObject.name=noisy")
            .await
            .len()
            <= 64
    );
}

#[tokio::test]
async fn one_providers_backlog_of_events_delays_no_others() {
    let mut rig = Rig::new("chatter").await;
    let proxy = Proxy::before(&mut rig).await;
    let _good = rig.mock("chatter").await;
    let chatty = rig.mock("chatty").await;
    let slow = "/namespaces/chatty/events";
    proxy.set_rule(move |request| {
        if request.contains(slow) {
            Verdict::Delay(PATIENCE)
        } else {
            Verdict::Pass
        }
    });
    rig.services(&["chatter", "chatty"], "", "");
    rig.namespace("chatty").await;
    let uid = rig
        .pod(
            "noisy",
            json!({"metadata": {"namespace": "chatty"}, "spec": {"nodeName": "chatty"}}),
        )
        .await;
    rig.wait("/api/v1/namespaces/chatty/pods", "noisy", is_ready)
        .await;
    chatty.report(&uid, |pod| {
        (0..16).for_each(|number| pod.add_event(true, &format!("Noise{number}"), String::new()))
    });
    until("an Event that hangs", async || {
        !proxy.requests(&[slow]).is_empty()
    })
    .await;
    rig.pod("quiet", json!({})).await;
    rig.event("quiet", "Started").await;
}

#[tokio::test]
async fn oversized_reports_end_only_that_providers_watch() {
    let mode = Arc::new(AtomicU64::new(0));
    let chosen = mode.clone();
    let bloat = on(
        move |page: &mut WatchPodsResponse| match chosen.load(Ordering::Relaxed) {
            0 => {}
            1 => page
                .pods
                .push(invented("huge".into(), "bloat-bad", "x".repeat(17 << 20))),
            _ => page.pods.push(PodStatus {
                ips: vec![String::new(); 500_001],
                ..Default::default()
            }),
        },
    );
    let (rig, _good, inner, bad) = beside_a_bad_one("bloat", bloat, ONE_WORKER).await;
    let uid = rig.pod("own", json!({"spec": {"nodeName": bad}})).await;
    rig.wait("pods", "own", is_ready).await;
    for (size, words) in [(1, "16777216 bytes"), (2, "more than 500000 entries")] {
        mode.store(size, Ordering::Relaxed);
        inner.report(&uid, |pod| pod.message = words.to_owned());
        rig.wait_for_log("sync", words).await;
        rig.round_trip().await;
    }

    mode.store(0, Ordering::Relaxed);
    rig.barrier_on(&bad).await;
    assert!(is_ready(&rig.get("pods", "own").await));
    inner.wire.assert_each_sent_once(1);
}

#[tokio::test]
async fn too_many_nodes_make_only_that_providers_nodes_unready() {
    let extra = Arc::new(AtomicU64::new(0));
    let count = extra.clone();
    let bloat = on(move |page: &mut WatchNodesResponse| {
        let named = |number| Node {
            name: format!("crowd-{number}"),
            ..Default::default()
        };
        page.nodes
            .extend((0..count.load(Ordering::Relaxed)).map(named));
    });
    let (rig, good, inner, bad) = beside_a_bad_one("crowd", bloat, "").await;
    extra.store(10_000, Ordering::Relaxed);
    inner.ledger.offer(Node {
        labels: [("changed".into(), "yes".into())].into(),
        ..node(&bad)
    });
    rig.wait("nodes", &bad, |node| {
        text(&condition(node, "Ready")["message"]).contains("more than 10000 items")
    })
    .await;
    rig.round_trip().await;
    good.ledger.offer(Node {
        labels: [("later".into(), "yes".into())].into(),
        ..node("crowd")
    });
    let has_later_label = |node: &Value| node["metadata"]["labels"]["later"] == "yes";
    assert!(is_ready(&rig.wait("nodes", "crowd", has_later_label).await));
    assert_eq!(
        rig.list(
            "nodes",
            &format!("labelSelector=farnode.dev/provider={bad}")
        )
        .await
        .len(),
        1
    );
}

#[tokio::test]
async fn nonsense_and_reports_on_anothers_pods_change_nothing() {
    let victim = Arc::new(std::sync::Mutex::new(String::new()));
    let target = victim.clone();
    let lie = on(move |page: &mut WatchPodsResponse| {
        let time = Some(prost_types::Timestamp {
            seconds: i64::MAX,
            nanos: -1,
        });
        for pod in page.pods.iter_mut().filter(|pod| !is_probe(&pod.name)) {
            pod.ips = ["not an address", "192.0.2.1", "192.0.2.2"]
                .map(String::from)
                .into();
            pod.containers.push(ContainerStatus::new("../\n"));
            pod.containers[0].restart_count = u32::MAX;
            pod.containers[0].state = Some(container_status::State::Running(ContainerRunning {
                started_at: time,
                ..Default::default()
            }));
            pod.events.push(PodEvent {
                sequence: u64::MAX,
                reason: "\u{1b}[2J\n".repeat(999),
                ..Default::default()
            });
        }
        let uid = target.lock().unwrap().clone();
        let ended = |node: &str| PodStatus {
            stopped: true,
            reason: "Lie".into(),
            namespace: "liar".into(),
            name: "victim".into(),
            ..invented(uid.clone(), node, String::new())
        };
        page.pods
            .extend([ended("liar"), ended("liar-bad"), PodStatus::default()]);
        page.pods.push(PodStatus {
            namespace: "../..".into(),
            ..invented("../x".into(), "liar-bad", String::new())
        });
    });
    let (rig, good, _inner, bad) = beside_a_bad_one("liar", lie, ONE_WORKER).await;
    *victim.lock().unwrap() = rig.pod("victim", json!({})).await;
    let before = rig.wait("pods", "victim", is_ready).await;
    rig.pod("own", json!({"spec": {"nodeName": bad}})).await;
    let own = rig.wait("pods", "own", is_ready).await;
    assert!(
        own["status"]["podIPs"] == json!([{"ip": "192.0.2.1"}])
            && items(&own["status"]["containerStatuses"]).len() == 1
    );
    rig.barrier_on(&bad).await;
    rig.barrier().await;
    assert_eq!(rig.get("pods", "victim").await, before);
    good.wire.assert_each_sent_once(1);
    assert!(!rig.log("sync").contains('\u{1b}'));
}

#[tokio::test]
async fn a_subscriber_that_never_reads_delays_nobody_and_costs_little() {
    let (rig, _mock) = Rig::with_mock("deaf").await;
    rig.pod("fat", json!({})).await;
    let selector = Some(farnode_proto::cache::Selector {
        node_names: vec!["deaf".into()],
        ..farnode_clients::cache::select("Pod", "")
    });
    let client = InformerCacheClient::new(
        farnode_clients::connect(&rig.socket("cache"), "")
            .await
            .unwrap(),
    );
    let request = WatchRequest { selector };
    let mut deaf = eventually(async || {
        client
            .clone()
            .watch(request.clone())
            .await
            .map_err(|status| status.to_string())
    })
    .await
    .into_inner();
    // 40 MB, which is far more than the connection's buffers hold.
    for number in 0..200 {
        rig.patch(
            "pods",
            "fat",
            json!({"metadata": {"annotations": {"n": format!("{number}:{}", "x".repeat(200_000))}}}),
        )
        .await;
    }
    rig.round_trip().await;
    let mut kept = 0;
    while !deaf
        .message()
        .await
        .unwrap()
        .inspect(|message| kept += prost::Message::encoded_len(message))
        .is_some_and(newest)
    {}
    assert!(kept < 10 << 20, "the cache kept {kept} bytes for it");
}

fn newest(message: farnode_proto::cache::WatchResponse) -> bool {
    let Some(farnode_proto::cache::watch_response::Event::Changes(batch)) = message.event else {
        return false;
    };
    batch
        .changes
        .iter()
        .flat_map(|change| &change.object)
        .any(|object| object.json.contains("\"199:x"))
}

/// `FARNODE_THROTTLED_PODS=2000 cargo test --test e2e throttled` is the long run. Only that has the machine to itself,
/// so only there are the Leases held to a time.
#[tokio::test]
async fn throttled_writes_wait_as_told_while_a_stuck_pod_blocks_nothing() {
    let long = std::env::var("FARNODE_THROTTLED_PODS")
        .ok()
        .map(|text| text.trim().parse::<usize>().unwrap());
    let count = long.unwrap_or(100);
    let mut rig = Rig::new("throttle").await;
    let proxy = Proxy::before(&mut rig).await;
    let mock = rig.mock("throttle").await;
    let mut roomy = node("throttle");
    roomy
        .capacity
        .insert("pods".into(), (count + 1).to_string());
    mock.ledger.offer(roomy);
    mock.script().hanging.insert("stuck".into());
    let too_soon = Arc::new(AtomicU64::new(0));
    let mut refused = std::collections::HashMap::<String, Instant>::new();
    let mut writes = 0;
    let renewals = Arc::new(std::sync::Mutex::new(Vec::new()));
    let counter = too_soon.clone();
    let renewed = renewals.clone();
    proxy.set_rule(move |request| {
        if request.starts_with("PATCH") && request.contains("/leases/") {
            renewed.lock().unwrap().push(Instant::now());
        }
        if request.starts_with("GET") || !request.contains("/pods/") {
            return Verdict::Pass;
        }
        writes += 1;
        let last_refusal = refused.remove(request);
        if last_refusal.is_some_and(|at| at.elapsed() < Duration::from_secs(1)) {
            counter.fetch_add(1, Ordering::Relaxed);
        }
        if writes % 5 != 0 {
            return Verdict::Pass;
        }
        refused.insert(request.to_owned(), Instant::now());
        Verdict::Fail(429)
    });
    rig.services(
        &["throttle"],
        "--heartbeat-interval 1s",
        "--provider-timeout 1h",
    );
    rig.wait("nodes", "throttle", is_ready).await;
    let node = rig.history("nodes", "metadata.name=throttle").await;
    rig.pod("stuck", json!({})).await;
    for number in 0..count {
        rig.pod(
            &format!("p-{number}"),
            json!({"metadata": {"labels": {"app": "many"}}}),
        )
        .await;
    }
    rig.wait_all("pods", "labelSelector=app=many", |pods| {
        pods.iter().all(is_ready)
    })
    .await;
    for number in 0..count {
        rig.delete("pods", &format!("p-{number}"), None).await;
    }
    rig.wait_all("pods", "", |pods| pods.len() == 1).await;
    assert!(
        too_soon.load(Ordering::Relaxed) == 0
            && proxy.requests(&["PUT", "/pods/"]).len() > 2 * count
    );
    assert!(node.states().iter().all(is_ready));
    let longest = renewals
        .lock()
        .unwrap()
        .windows(2)
        .map(|pair| pair[1] - pair[0])
        .max()
        .expect("no renewals");
    eprintln!("the longest time between two renewals, due each second, was {longest:.2?}");
    assert!(long.is_none() || longest < Duration::from_secs(3));
}

#[tokio::test]
async fn a_crowd_that_does_not_fit_shares_its_looks_at_the_api_server() {
    let mut rig = Rig::new("overfull").await;
    let proxy = Proxy::before(&mut rig).await;
    let _mock = rig.mock("overfull").await;
    rig.controller(&["overfull"], "");
    rig.wait("nodes", "overfull", is_ready).await;
    for number in 0..20 {
        rig.script(
            &format!("p-{number}"),
            "true",
            json!({"resources": {"requests": {"cpu": "60"}}}),
            json!({}),
        )
        .await;
    }
    let lists = "status.phase";
    proxy.set_rule(move |request| match request.contains(lists) {
        true => Verdict::Delay(Duration::from_secs(1)),
        false => Verdict::Pass,
    });
    rig.start("cache", "informer-cache");
    rig.sync(&["overfull"], "");
    let refused = |pods: &[Value]| {
        pods.iter()
            .filter(|pod| pod["status"]["reason"] == "OutOfcpu")
            .count()
    };
    rig.wait_all("pods", "", |pods| {
        refused(pods) == 19 && pods.iter().any(is_ready)
    })
    .await;
    assert!((1..10).contains(&proxy.requests(&[lists]).len()));
}
