//! How node-controller hands out the nodes' own ports, and keeps them.

use std::{collections::BTreeMap, net::TcpListener};

use farnode_dev::control_plane::{client, free_port};

use super::ports::{free_range, kubelet_port};
use crate::fixtures::*;

const PROVIDER: &str = "own-ports";

/// The port of each node, by its name.
type PublishedPorts = BTreeMap<String, u16>;

#[tokio::test]
async fn ports_outlast_a_failover_and_a_node_without_one_is_still_served() {
    let rig = Rig::new(PROVIDER).await;
    let first = free_range(4);
    let taken = TcpListener::bind(("127.0.0.1", first)).unwrap();
    offer_nodes(&rig, 4);
    let shared = start_replica(&rig, "old", first);

    // Three ports are left for four nodes.
    let mut ports = served_ports(&rig, 4, |_| true).await;
    let unlucky = ports.iter().find(|(_, port)| **port == shared);
    let unlucky = unlucky.unwrap().0.clone();
    assert_contains(
        &event_of(&rig, &unlucky).await,
        "widen --kubelet-node-ports",
    );
    drop(taken);
    ports.insert(unlucky, first);
    served_ports(&rig, 4, |now| *now == ports).await;
    a_port_is_open_only_to_those_allowed_on_its_node(&rig, &ports).await;

    let last = format!("{PROVIDER}-3");
    let uid = uid_of(&rig.get("nodes", &last).await).to_owned();
    rig.delete("nodes", &last, None).await;
    let is_new = |node: &Value| !node.is_null() && uid_of(node) != uid;
    let again = rig.wait("nodes", &last, is_new).await;
    assert_eq!(kubelet_port(&again), ports[&last]);

    // The new leader finds a new node too, which must not get an older one's port.
    let shared = start_replica(&rig, "new", first);
    rig.serving("new").await;
    rig.kill("old");
    offer_nodes(&rig, 5);
    let newest = format!("{PROVIDER}-4");
    ports.insert(newest.clone(), shared);
    served_ports(&rig, 5, |now| *now == ports).await;

    // A node whose port another program has taken moves to one that a node leaves.
    rig.terminate("new").await;
    let freed = ports.remove(&last).unwrap();
    ports.remove(&newest);
    let stolen = ports[&format!("{PROVIDER}-0")];
    let _thief = TcpListener::bind(("127.0.0.1", stolen)).unwrap();
    offer_nodes(&rig, 3);
    start_replica(&rig, "last", first);
    ports.insert(format!("{PROVIDER}-0"), freed);
    served_ports(&rig, 3, |now| *now == ports).await;
}

async fn a_port_is_open_only_to_those_allowed_on_its_node(rig: &Rig, ports: &PublishedPorts) {
    let role = format!("--verb get --resource nodes/metrics --resource-name {PROVIDER}-0");
    let binding = format!("--clusterrole {PROVIDER} --serviceaccount {PROVIDER}:scraper");
    for line in [
        "create serviceaccount scraper".to_owned(),
        format!("create clusterrole {PROVIDER} {role}"),
        format!("create clusterrolebinding {PROVIDER} {binding}"),
    ] {
        rig.kubectl(&line).await.ok();
    }
    let issued = rig.kubectl("create token scraper").await.ok();
    let token = issued.trim();

    for (node, token, expected) in [(0, "forged", 401), (1, token, 403), (0, token, 200)] {
        let port = ports[&format!("{PROVIDER}-{node}")];
        let kubeconfig = rig.kubeconfig_with("scraper", |config| {
            config["clusters"][0]["cluster"]["server"] = json!(format!("https://127.0.0.1:{port}"));
            config["users"][0]["user"] = json!({"token": token});
        });
        let request = http::Request::get("/metrics").body(Vec::new().into());
        let client = client(&kubeconfig).await.unwrap();
        let response = client.send(request.unwrap()).await.unwrap();
        assert_eq!(response.status(), expected, "node {node}");
    }
}

fn offer_nodes(rig: &Rig, count: usize) {
    let line = format!("provider sim --nodes {count} --node-prefix {PROVIDER}");
    rig.start(PROVIDER, &line);
}

/// Returns the replica's shared port.
fn start_replica(rig: &Rig, name: &str, first: u16) -> u16 {
    let shared = free_port().unwrap();
    let kubelet = kubelet_flags().replace("127.0.0.1:0", &format!("127.0.0.1:{shared}"));
    let line = format!(
        "node-controller {} {kubelet} --kubelet-node-ports {first}-{} --node-retention 0s \
         --leader-elect --leader-elect-namespace {PROVIDER}",
        rig.provider_flags(&[PROVIDER]),
        first + 3,
    );
    rig.start(name, &line);
    shared
}

async fn event_of(rig: &Rig, node: &str) -> String {
    let line = format!(
        "get events --namespace default -o jsonpath={{..message}} \
         --field-selector involvedObject.name={node},reason=NodeSyncFailed"
    );
    eventually(async || {
        let message = rig.kubectl(&line).await.stdout;
        if message.is_empty() {
            return Err(format!("no Event about {node}"));
        }
        Ok(message)
    })
    .await
}

/// Waits until there are so many nodes, their ports are as wanted, and each is served on its port.
async fn served_ports(
    rig: &Rig,
    count: usize,
    wanted: impl Fn(&PublishedPorts) -> bool,
) -> PublishedPorts {
    let selector = format!("labelSelector=farnode.dev/provider={PROVIDER}");
    eventually(async || {
        let nodes = rig.list("nodes", &selector).await;
        let ports: PublishedPorts = nodes
            .iter()
            .map(|node| (name_of(node).to_owned(), kubelet_port(node)))
            .collect();
        if ports.len() != count || !wanted(&ports) {
            return Err(format!("the ports are {ports:?}"));
        }
        for (node, port) in &ports {
            check_served(rig, node, *port).await?;
        }
        Ok(ports)
    })
    .await
}

/// A node's own port refuses this path for any other node.
async fn check_served(rig: &Rig, node: &str, port: u16) -> Result<(), String> {
    let kubeconfig = rig.kubeconfig_with("direct", |config| {
        config["clusters"][0]["cluster"]["server"] = json!(format!("https://127.0.0.1:{port}"));
    });
    let request = http::Request::get(format!("/nodes/{node}/healthz")).body(Vec::new());
    let client = client(&kubeconfig).await.unwrap();
    match client.request_text(request.unwrap()).await {
        Ok(_) => Ok(()),
        Err(error) => Err(format!("{node} on port {port}: {error}")),
    }
}
