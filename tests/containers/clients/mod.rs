//! The kubelet API's clients other than kubectl, against a container node and against a cluster
//! provider with such a node behind it.

mod node_ports;
mod ports;
mod prometheus;
mod python;
mod stalls;

use std::net::TcpListener;

use self::ports::{free_range, kubelet_port};
use crate::fixtures::*;

/// Each has one pod, which is called as the node is.
const NODES: [&str; 2] = ["local", "remote"];

/// Port 80 echoes. Port 81 reads nothing until somebody writes to `/tmp/gate`, and then counts
/// 4 MiB. Port 82 never reads. Port 83 sends without end, and port 84 keeps what it gets. The
/// command itself answers each line of its input.
const SERVERS: &str = r#"
    mkfifo /tmp/gate
    nc -ll -p 80 -e cat &
    nc -ll -p 81 -e sh -c 'cat /tmp/gate > /dev/null; head -c 4194304 | wc -c' &
    nc -ll -p 82 -e sleep 600 &
    nc -ll -p 83 -e cat /dev/zero &
    nc -ll -p 84 -e sh -c 'cat > /tmp/kept' &
    while read -r line; do echo "heard $line"; done"#;

#[tokio::test]
async fn every_client_reaches_the_pods_of_both_providers() {
    needs_root!();
    python::install();
    program(farnode_dev::programs::PROMETHEUS).await;
    let first = free_range(3);
    let taken = TcpListener::bind(("127.0.0.1", first)).unwrap();
    let range = format!("{first}-{}", first + 2);
    let variables = [
        ("FARNODE_KUBELET_NODE_PORTS", range.as_str()),
        ("FARNODE_STREAM_STALL_TIMEOUT", "3s"),
    ];
    let outside = Rig::bare(&SHARED, "every-client").await;
    let dir = format!("--dir={}", outside.dir.join("dev").display());
    let dev = Dev::start_with(outside, &["--remote", &dir], &variables).await;
    let rig = dev.rig_in_cluster("clients").await;
    rig.namespace("clients").await;
    start_servers(&rig).await;

    let ports = own_ports(&rig).await;
    assert_eq!(ports.iter().min(), Some(&(first + 1)));
    assert_eq!(ports.iter().max(), Some(&(first + 2)));
    let prometheus = prometheus::start(&dev, &rig).await;
    for (node, port) in NODES.into_iter().zip(ports) {
        python::check(&rig, node).await;
        stalls::one_connection_of_kubectl_holds_up_no_other(&rig, node).await;
        a_nodes_port_serves_it_alone(&rig, node).await;
        let dial = format!("exec local -- nc -w 60 10.213.0.1 {port} -e true");
        rig.kubectl(&dial).await.ok();
    }
    prometheus::finds_every_target_up(&prometheus, &NODES).await;
    rig.kill("prometheus");

    // A node-controller that chose anew would now begin with this port.
    drop(taken);
    dev.interrupt().await;
    let dev = dev.start_again().await;
    let rig = dev.rig_in_cluster("clients-again").await;
    for node in NODES {
        let page = format!("get --raw /api/v1/nodes/{node}/proxy/metrics");
        let name = format!("kubelet_node_name{{node=\"{node}\"}} 1");
        until(&name, async || {
            rig.kubectl(&page).await.stdout.contains(&name)
        })
        .await;
    }
    assert_eq!(own_ports(&rig).await, ports);
    dev.interrupt().await;
}

async fn start_servers(rig: &Rig) {
    let probe = |script: &str| {
        json!({
            "exec": {"command": ["sh", "-c", script]},
            "periodSeconds": 2,
            "timeoutSeconds": 60,
            "failureThreshold": 100_000,
        })
    };
    for node in NODES {
        let pod = Pod::shell(node, SERVERS).container(json!({
            "stdin": true,
            "readinessProbe": probe("test $(netstat -ltn | grep -c ':8[0-4] ') = 5"),
            "livenessProbe": probe("false"),
        }));
        rig.create("pods", pod.manifest(node)).await;
    }
    for node in NODES {
        rig.wait("pods", node, is_ready).await;
    }
}

async fn own_ports(rig: &Rig) -> [u16; 2] {
    let [local, remote] = NODES;
    [
        kubelet_port(&rig.get("nodes", local).await),
        kubelet_port(&rig.get("nodes", remote).await),
    ]
}

/// The API server's proxy leads to the port that the Node publishes.
async fn a_nodes_port_serves_it_alone(rig: &Rig, node: &str) {
    let get = async |path: &str| {
        let line = format!("get --raw /api/v1/nodes/{node}/proxy{path}");
        rig.kubectl(&line).await
    };
    let running: Value = serde_json::from_str(&get("/runningpods/").await.ok()).unwrap();
    let [pod] = items(&running["items"]) else {
        panic!("not one pod: {running}");
    };
    assert_eq!(uid_of(pod), uid_of(&rig.get("pods", node).await));
    assert_contains(text(&pod["spec"]["containers"][0]["image"]), "busybox");

    for path in ["/pods", "/stats/summary", "/metrics/resource", "/healthz"] {
        get(path).await.ok();
    }
    for owner in NODES {
        let logs = format!("/containerLogs/clients/{owner}/main");
        for path in [logs, format!("/nodes/{owner}/metrics")] {
            let answer = get(&path).await;
            if owner == node {
                answer.ok();
            } else {
                answer.fails_with("NotFound");
            }
        }
    }
}
