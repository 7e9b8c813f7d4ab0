//! A change costs the same however much else there is. Each test counts at one size, and at ten
//! times that size.

use farnode_clients::cache;
use farnode_proto::{cache::Selector, provider::Capability};
use futures::StreamExt;

use crate::harness::*;

const SIZES: [usize; 2] = [3, 30];

/// Adds pods to the rig's node until it has so many, and waits until all are ready.
async fn grow_to(rig: &Rig, size: usize) {
    for number in rig.list("pods", "").await.len()..size {
        rig.pod(&format!("p{number}"), json!({})).await;
    }
    rig.wait_all("pods", "", |pods| pods.iter().all(is_ready))
        .await;
}

/// Returns its cluster IP.
async fn add_service(rig: &Rig, name: &str) -> String {
    let service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}});
    text(&rig.create("services", service).await["spec"]["clusterIP"]).to_owned()
}

#[tokio::test]
async fn a_new_service_costs_one_call_and_sends_no_running_pod_again() {
    let rig = Rig::new("links").await;
    let mut mock = rig.mock("links").await;
    mock.declare(&[Capability::ServiceLinks]);
    rig.services(&["links"], "", ONE_WORKER);
    rig.wait("nodes", "links", is_ready).await;
    let has_link = |mock: &Mock, name: &str| {
        let variable = format!("{}_SERVICE_HOST", name.to_uppercase());
        mock.script().links["links"].contains_key(&variable)
    };

    for size in SIZES {
        grow_to(&rig, size).await;
        let calls_before = mock.calls("links").len();
        let name = format!("s{size}");
        add_service(&rig, &name).await;
        until("the new link", async || has_link(&mock, &name)).await;
        rig.barrier().await;
        assert_eq!(mock.calls("links").len(), calls_before + 1);
        mock.wire.assert_each_sent_once(size);
    }
    assert!(
        mock.calls("")[..]
            .iter()
            .find(|call| *call != "ping")
            .unwrap()
            .starts_with("links")
    );

    // A change that the provider has missed reaches it when it is back.
    mock.stop();
    add_service(&rig, "missed").await;
    mock.serve().await;
    until("the missed link", async || has_link(&mock, "missed")).await;
    rig.barrier().await;
    mock.wire.assert_each_sent_once(SIZES[1]);
}

#[tokio::test]
async fn a_pod_that_began_with_links_in_its_environment_keeps_getting_them_there() {
    let (rig, mut mock) = Rig::with_mock("inline-links").await;
    let old = rig.pod("old", json!({})).await;
    rig.wait("pods", "old", is_ready).await;
    mock.declare(&[Capability::ServiceLinks]);
    mock.serve().await;
    let new = rig.pod("new", json!({})).await;
    assert!(mock.received(&new, |_| true).await.service_links);
    assert_eq!(mock.wire.applies(&old), 1);

    let ip = add_service(&rig, "db").await;
    let has_link = |pod: &farnode_proto::provider::Pod| {
        let mut env = pod.containers[0].env.iter();
        env.any(|it| it.name == "DB_SERVICE_HOST" && it.value == ip)
    };
    assert!(!mock.received(&old, has_link).await.service_links);
}

#[tokio::test]
async fn a_restarted_container_sees_a_service_that_is_newer_than_its_pod() {
    let rig = Rig::with_processes("late-link", "").await;
    let script =
        r#"echo "db=$DB_SERVICE_HOST api=${KUBERNETES_SERVICE_HOST:+set}"; exec sleep 600"#;
    let uid = rig.script("a", script, json!({}), json!({})).await;
    rig.wait_for_output(&uid, "db= api=set").await;
    let record = rig.state().join(format!("pods/{uid}/pod.pb"));
    let first_revision = std::fs::read(&record).unwrap();

    let ip = add_service(&rig, "db").await;
    let links = rig.state().join("service-links.v1/late-link");
    until("the link to arrive", async || {
        String::from_utf8_lossy(&std::fs::read(&links).unwrap()).contains("DB_SERVICE_HOST")
    })
    .await;
    for pid in rig.pod_processes("a") {
        signal(pid, rustix::process::Signal::KILL);
    }
    until("the second run's output", async || {
        rig.output(&uid, "main", 1) == format!("db={ip} api=set\n")
    })
    .await;
    assert!(std::fs::read(&record).unwrap() == first_revision);
}

#[tokio::test]
async fn a_node_that_joins_has_only_its_own_pods_listed() {
    let mut rig = Rig::new("joins").await;
    let proxy = Proxy::before(&mut rig).await;
    rig.start("cache", "informer-cache");
    let pods_on = async |node: &str| {
        let selector = Selector {
            node_names: vec![node.to_owned()],
            ..cache::select("Pod", "")
        };
        let mut updates = cache::follow(&rig.socket("cache"), selector);
        loop {
            if let cache::Update::Snapshot(pods) = updates.next().await.unwrap() {
                return pods.len();
            }
        }
    };
    let lists = || {
        let mut requests = proxy.requests(&["GET /api/v1/pods"]);
        requests.retain(|request| !request.contains("watch=true"));
        requests
    };
    assert_eq!(pods_on("joins").await, 0);

    for size in SIZES {
        for number in 0..size {
            rig.pod(&format!("p{size}-{number}"), json!({})).await;
        }
        let node = format!("joins-{size}");
        rig.pod(&node, json!({"spec": {"nodeName": node}})).await;

        let lists_before = lists().len();
        assert_eq!(pods_on(&node).await, 1);
        let new_lists = lists().split_off(lists_before);
        let only_its_own = format!("fieldSelector=spec.nodeName%3D{node}&");
        assert!(
            new_lists.len() == 1 && new_lists[0].contains(&only_its_own),
            "{new_lists:?}"
        );

        // The one watch of all pods now serves that node too.
        rig.delete("pods", &node, Some(0)).await;
        until("the deletion", async || pods_on(&node).await == 0).await;
    }
}

#[tokio::test]
async fn a_pod_that_starts_in_the_remote_lists_nothing() {
    let mut pair = Pair::new("no-list").await;
    let _mock = pair.mock().await;
    let proxy = Proxy::before(&mut pair.remote).await;
    pair.credentials.clone_from(&pair.remote.kubeconfig);
    pair.join("", "", "").await;
    grow_to(&pair.home, 1).await;
    let lists = || {
        let mut requests = proxy.requests(&["GET ", "/services"]);
        requests.retain(|request| !request.contains("watch=true"));
        requests
    };

    let at_first = lists();
    for size in SIZES {
        grow_to(&pair.home, size).await;
        assert_eq!(lists(), at_first);
    }
}
