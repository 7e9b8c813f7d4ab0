//! ClusterIPs, node ports and host ports.

use std::{
    io::{ErrorKind, Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    time::Duration,
};

use farnode_dev::control_plane::free_port;
use rustix::process::Signal;

use crate::fixtures::{
    unprivileged::{FIRST_ID, ID_COUNT, IdMapper},
    *,
};

/// It answers with its name, at a port called `http`.
fn server(name: &str, port: u16) -> Pod {
    let script = format!("cd /tmp; hostname > index.html; touch ready; exec httpd -f -p {port}");
    let probe = json!({"httpGet": {"port": "http", "path": "/ready"}, "periodSeconds": 1, "timeoutSeconds": 30});
    let ports = json!([{"name": "http", "containerPort": port}]);
    Pod::shell(name, &script)
        .container(json!({"ports": ports, "readinessProbe": probe}))
        .app("web")
}

fn web_ports() -> Value {
    json!({"ports": [{"port": 80, "targetPort": "http"}]})
}

/// A script that prints who has answered six requests.
fn answerers(host: &str) -> String {
    format!(
        "for i in 1 2 3 4 5 6; do wget -qO- http://{host}/ || echo failed; done | sort -u | xargs"
    )
}

async fn granted(name: &str) -> Node {
    let node = Node::new(name).await;
    node.serve_granted(node.provider("")).await;
    node
}

async fn idle_pod(node: &Node, pod: Pod) -> PodNetwork {
    PodNetwork::of(uid_of(&node.launch_ready(pod).await))
}

#[tokio::test]
async fn an_ordinary_users_node_leads_a_cluster_ip_to_the_ready_pods() {
    needs_root!();
    let mut node = Node::new("cluster-ip").await;
    unprivileged::demote(&mut node);
    let _mapper = IdMapper::install(&node);
    node.serve_granted(node.provider(&format!("--id-range {FIRST_ID}:{ID_COUNT}")))
        .await;
    let client = idle_pod(&node, Pod::idle("client")).await;
    let ip = text(&node.service("web", web_ports()).await["clusterIP"]).to_owned();
    let is_refused = async || {
        let dialled = client.run(|| TcpStream::connect((&*ip, 80)));
        dialled.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    };
    until("a Service without endpoints to refuse", is_refused).await;

    // One name stands for another number in each pod.
    node.launch(server("one", 8001)).await;
    node.launch(server("two", 8002)).await;
    node.prints("client", &answerers("web"), "one two").await;
    node.prints("one", &answerers(&ip), "one two").await;

    node.patch(
        "services",
        "web",
        json!({"spec": {"sessionAffinity": "ClientIP"}}),
    )
    .await;
    node.prints("client", &format!("{} | wc -w", answerers("web")), "1")
        .await;
    let kept = node.exec("client", &answerers("web")).await.ok();
    let other = if kept.trim() == "one" { "two" } else { "one" };
    node.exec(kept.trim(), "rm /tmp/ready").await.ok();
    node.prints("client", &answerers("web"), other).await;

    node.remove(other).await;
    until("a Service whose pods have gone to refuse", is_refused).await;
    assert!(node.events("client", "MissingClusterDNS").await.is_empty());
}

fn udp_socket(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket
        .set_read_timeout(Some(Duration::from_millis(500)))
        .unwrap();
    socket
}

/// Sends a datagram of several packets, and says which of the servers has answered it.
fn udp_round_trip(client: &UdpSocket, servers: &[UdpSocket]) -> Option<usize> {
    let mut buffer = [0; 20_000];
    client.send(&[7; 9000]).ok()?;
    let answered = servers
        .iter()
        .position(|server| match server.recv_from(&mut buffer) {
            Ok((length, from)) => server.send_to(&buffer[..length], from).is_ok(),
            Err(_) => false,
        });
    assert_eq!(client.recv(&mut buffer).ok()?, 9000);
    answered
}

#[tokio::test]
async fn a_udp_client_keeps_its_pod_until_that_leaves_the_service() {
    needs_root!();
    let node = granted("udp").await;
    let mut servers = Vec::new();
    for name in ["0", "1"] {
        let network = idle_pod(&node, Pod::idle(name).app("echo")).await;
        servers.push(network.run(|| udp_socket("0.0.0.0:7007")));
    }
    let ports = json!([{"port": 7, "targetPort": 7007, "protocol": "UDP"}]);
    let spec = node
        .service("echo", json!({"type": "NodePort", "ports": ports}))
        .await;
    let client = idle_pod(&node, Pod::idle("client"))
        .await
        .run(|| udp_socket("0.0.0.0:0"));
    client.connect((text(&spec["clusterIP"]), 7)).unwrap();

    let answered = async |client: &UdpSocket| {
        eventually(async || udp_round_trip(client, &servers).ok_or("no answer".to_owned())).await
    };
    let first = answered(&client).await;
    for _ in 0..3 {
        assert_eq!(answered(&client).await, first);
    }
    node.patch(
        "pods",
        &first.to_string(),
        json!({"metadata": {"labels": null}}),
    )
    .await;
    until("the other pod to answer", async || {
        answered(&client).await != first
    })
    .await;

    let outside = udp_socket("127.0.0.1:0");
    outside
        .connect(format!(
            "{}:{}",
            node.published, spec["ports"][0]["nodePort"]
        ))
        .unwrap();
    assert_ne!(answered(&outside).await, first);
}

async fn serves(address: &str, expected: &str) {
    eventually(async || match http_get(address, "/").await? {
        page if page.trim() == expected => Ok(()),
        page => Err(page),
    })
    .await;
}

#[tokio::test]
async fn node_ports_and_host_ports_open_only_where_they_are_published_and_wait_for_a_taken_port() {
    needs_root!();
    let node = granted("ports").await;
    let spec = node
        .service("web", merged(web_ports(), json!({"type": "NodePort"})))
        .await;
    let node_port = spec["ports"][0]["nodePort"].as_u64().unwrap() as u16;
    let host_port = free_port().unwrap();
    let taken =
        [node_port, host_port].map(|port| TcpListener::bind((&*node.published, port)).unwrap());

    let ports = json!([{"name": "http", "containerPort": 80, "hostPort": host_port}]);
    let with_host_port = |name| server(name, 80).container(json!({"ports": ports}));
    node.launch_ready(with_host_port("one")).await;
    node.event_saying("one", "HostPortUnavailable", "in use")
        .await;
    node.event_saying(
        "web",
        "NotFullyServed",
        &format!("{}:{node_port}/TCP", node.published),
    )
    .await;
    drop(taken);

    node.launch_ready(Pod::idle("client")).await;
    for port in [node_port, host_port] {
        serves(&format!("{}:{port}", node.published), "one").await;
        node.prints("client", &answerers(&format!("10.213.0.1:{port}")), "one")
            .await;
        TcpStream::connect((own_loopback_address(), port)).unwrap_err();
    }

    node.remove("one").await;
    node.launch(with_host_port("two")).await;
    serves(&format!("{}:{host_port}", node.published), "two").await;
    node.delete("services", "web", None).await;
    until("the node port to close", async || {
        TcpStream::connect((&*node.published, node_port)).is_err()
    })
    .await;
}

#[tokio::test]
async fn services_outlive_the_provider_and_sync_but_not_their_grant() {
    needs_root!();
    let node = granted("lasting").await;
    let server = idle_pod(&node, Pod::idle("server").app("stream")).await;
    let listener = server.run(|| TcpListener::bind("0.0.0.0:80").unwrap());
    let spec = node
        .service("stream", json!({"ports": [{"port": 80}]}))
        .await;
    let client = idle_pod(&node, Pod::idle("client")).await;
    let dial = || client.run(|| TcpStream::connect((text(&spec["clusterIP"]), 80)));
    let dialled = async || eventually(async || dial().map_err(|error| error.to_string())).await;
    let mut near = dialled().await;
    let (mut far, _) = listener.accept().unwrap();
    let mut carries_on = || {
        near.write_all(b"x").unwrap();
        far.read_exact(&mut [0]).unwrap();
    };

    node.kill("sync");
    node.kill("lasting");
    dial().unwrap();
    node.restart("lasting");
    node.serving("lasting").await;
    dial().unwrap();
    node.restart("sync");
    node.service(
        "later",
        json!({"selector": {"app": "stream"}, "ports": [{"port": 80}]}),
    )
    .await;
    node.prints("client", "nc later 80 -e true && echo open", "open")
        .await;
    carries_on();

    // Only the provider can fill the next node-net.
    node.kill("sync");
    let killed = node.network_holders()[0];
    signal(killed, Signal::KILL);
    until("node-net to end", async || !machine::is_alive(killed)).await;
    dialled().await;

    node.sync(&["lasting"], "");
    until("the Service to go with the grant", async || dial().is_err()).await;
    node.launch(Pod::idle("after")).await;
    node.event_saying("after", "MissingClusterDNS", "--grant-services=lasting")
        .await;
}

#[tokio::test]
async fn an_endpoint_elsewhere_is_dialled_from_the_machine_unless_pods_have_no_way_out() {
    needs_root!();
    for (name, egress, expected) in [
        ("elsewhere", "auto", "served"),
        ("closed-in", "none", "failed"),
    ] {
        let node = private_machine::prepare(name, "").await;
        let flags = format!("--egress {egress} --pasta /no/such/pasta --publish-address 0.0.0.0");
        node.serve_granted(node.provider(&flags)).await;
        let spec = json!({"selector": null, "type": "NodePort", "ports": [{"port": 80}]});
        let far = node.service("far", spec).await;
        // The machine has no route to the first.
        node.endpoints("far", 8080, &["198.18.0.99".into(), "198.19.0.1".into()])
            .await;
        node.launch(server("near", 80)).await;
        let near = node
            .service("web", merged(web_ports(), json!({"type": "NodePort"})))
            .await;
        node.launch_ready(Pod::idle("client")).await;
        node.prints("client", &answerers("web"), "near").await;
        node.prints("client", &answerers(text(&far["clusterIP"])), expected)
            .await;

        // Published on every address, a node port is open beyond loopback.
        let url = format!("http://198.19.0.1:{}/", near["ports"][0]["nodePort"]);
        let mut fetch = tokio::process::Command::new("nsenter");
        fetch
            .arg(format!("--net=/proc/{}/ns/net", node.pid(name)))
            .arg(debian::busybox());
        assert_eq!(
            run(fetch.args(["wget", "-Y", "off", "-qO-", &url]))
                .await
                .ok(),
            "near\n"
        );
    }
}

#[tokio::test]
async fn a_service_that_leads_to_itself_or_cannot_be_served_harms_no_other() {
    needs_root!();
    let node = granted("odd").await;
    node.service("sctp", json!({"ports": [{"port": 80, "protocol": "SCTP"}]}))
        .await;
    node.event_saying("sctp", "NotFullyServed", "only TCP and UDP")
        .await;

    let spec = json!({"selector": null, "type": "NodePort", "ports": [{"port": 80}]});
    let node_port = node.service("loop", spec).await["ports"][0]["nodePort"]
        .as_u64()
        .unwrap() as u16;
    node.endpoints("loop", node_port, &["10.213.0.1".into()])
        .await;
    let dial = async || {
        TcpStream::connect((&*node.published, node_port)).map_err(|error| error.to_string())
    };
    let mut looping = eventually(dial).await;
    looping.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(
        looping.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );

    node.service("web", web_ports()).await;
    node.launch_ready(server("one", 80)).await;
    node.prints("one", &answerers("web"), "one").await;
}
