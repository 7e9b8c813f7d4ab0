//! The pod network: addresses, neighbours, the machine, and the way out.

use std::{fs, process::Stdio};

use farnode_dev::programs;
use rustix::process::Signal;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpListener,
    time::timeout,
};

use crate::fixtures::{
    private_machine::{PRIVATE_NETWORK, with_busybox},
    *,
};

/// Serves a greeting on this machine's loopback, and returns the port.
async fn serve_on_loopback() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let router = axum::Router::new().fallback(async || "the machine");
    tokio::spawn(axum::serve(listener, router).into_future());
    port
}

/// A pod that prints what the address serves, or `closed`.
fn fetching(name: &str, address: &str) -> Pod {
    let script = format!("timeout 5 wget -qO- http://{address}/ 2>/dev/null || echo closed");
    Pod::shell(name, &script)
}

/// Fetches a page of the pod through `kubectl port-forward`.
async fn fetch_forwarded(node: &Node, pod: &str, port: u16) -> Result<String, String> {
    let line = format!("port-forward --address 127.0.0.1 {pod} :{port}");
    let mut kubectl = node.kubectl_command(&line);
    kubectl.stdout(Stdio::piped()).stderr(Stdio::null());
    let mut kubectl = kubectl.kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(kubectl.stdout.take().unwrap()).lines();
    let announced = lines.next_line().await.unwrap().unwrap();
    let address = announced.split(' ').nth(2).unwrap();
    timeout(PATIENCE, http_get(address, "/")).await.unwrap()
}

#[tokio::test]
async fn two_nginx_pods_both_listen_on_port_80_and_others_reach_them() {
    needs_root!();
    let node = Node::start("web", "--pod-cidr 10.99.0.0/24").await;
    let mut addresses = Vec::new();
    for name in ["one", "two"] {
        let pod = node.launch_ready(Pod::nginx(name)).await;
        let address = text(&pod["status"]["podIP"]).to_owned();
        assert!(address.starts_with("10.99.0.") && !addresses.contains(&address));
        assert_eq!(pod["status"]["hostIP"], "10.99.0.1");
        addresses.push(address);
    }
    for (name, address) in ["one", "two"].into_iter().zip(addresses) {
        let client = fetching(&format!("to-{name}"), &address);
        assert_eq!(node.run(client).await, format!("{name} at {address}"));
        let forwarded = fetch_forwarded(&node, name, 80).await.unwrap();
        assert_contains(&forwarded, &format!("{name} at "));
        node.printed(name, "\"Wget\"").await;
    }
    let workers = node.exec("one", "ps -o user,args").await.ok();
    assert_contains(&workers, "nginx    nginx: worker process");
}

#[tokio::test]
async fn a_pod_reaches_the_machines_loopback_only_where_it_is_forwarded() {
    needs_root!();
    let port = serve_on_loopback().await;
    let flags = format!("--forward 10.96.0.9:80=127.0.0.1:{port}");
    let node = Node::start("loopback", &flags).await;
    node.assert_outcomes(&[
        (fetching("forwarded", "10.96.0.9"), "the machine"),
        (fetching("direct", &format!("127.0.0.1:{port}")), "closed"),
        (fetching("bridge", &format!("10.213.0.1:{port}")), "closed"),
        (fetching("beside", &format!("10.96.0.9:{port}")), "closed"),
    ])
    .await;
}

#[tokio::test]
async fn port_forward_reaches_the_pods_loopback_and_address_but_not_the_machine() {
    needs_root!();
    let port = serve_on_loopback().await;
    let node = Node::start("forward", "").await;
    let script = "cd /tmp; echo inside > index.html
        httpd -p 127.0.0.1:81; httpd -p `hostname -i`:82; echo up; exec sleep 600";
    node.launch_ready(Pod::shell("a", script)).await;
    node.printed("a", "up").await;
    for port in [81, 82] {
        assert_eq!(fetch_forwarded(&node, "a", port).await.unwrap(), "inside\n");
    }
    fetch_forwarded(&node, "a", port).await.unwrap_err();
}

/// The provider's flags for pasta, unless this machine cannot run that.
async fn pasta_flags() -> Option<String> {
    if let Err(error) = fs::File::open("/dev/net/tun") {
        machine::skip(&format!("pasta needs /dev/net/tun: {error}"));
        return None;
    }
    let pasta = program(programs::PASTA).await;
    Some(format!("--egress pasta --pasta '{}'", pasta.display()))
}

fn pastas_of(node: &Node) -> Vec<i32> {
    processes_with(&format!("{}/pasta.pid", node.state.display()))
}

#[tokio::test]
async fn pasta_gives_pods_a_way_out_that_does_not_lead_to_loopback() {
    needs_root!();
    let Some(flags) = pasta_flags().await else {
        return;
    };
    let node = private_machine::start("pasta", &flags).await;
    node.assert_outcomes(&[
        (fetching("outside", "198.19.0.1:8080"), "served"),
        (fetching("loopback", "127.0.0.1:8081"), "closed"),
        (fetching("gateway", "198.18.0.1:8081"), "closed"),
        (fetching("bridge", "10.213.0.1:8081"), "closed"),
        // pasta's own gateway and resolver, which by default stand for the machine.
        (fetching("router", "169.254.1.1:8081"), "closed"),
        (fetching("resolver", "169.254.1.53:8081"), "closed"),
    ])
    .await;

    node.launch_ready(Pod::idle("stays")).await;
    let killed = pastas_of(&node)[0];
    signal(killed, Signal::KILL);
    until("pasta to end", async || !machine::is_alive(killed)).await;
    until("a new pasta to serve the old pod", async || {
        let fetch = "timeout 2 wget -qO- http://198.19.0.1:8080/";
        node.exec("stays", fetch).await.stdout == "served\n"
    })
    .await;
}

#[tokio::test]
async fn pasta_outlives_the_provider_until_it_is_halted() {
    needs_root!();
    let Some(flags) = pasta_flags().await else {
        return;
    };
    let mut node = Node::new("pasta-halt").await;
    let mut launcher = words("unshare --net sh -ec");
    launcher.push(format!("{} exec \"$@\"", with_busybox(PRIVATE_NETWORK)));
    launcher.push("sh".to_owned());
    node.launcher.splice(..0, launcher);
    node.start_provider(node.provider(&flags)).await;

    node.terminate("pasta-halt").await;
    assert_eq!(pastas_of(&node).len(), 1);
    node.on_state("provider container", "--halt").await.ok();
    assert!(pastas_of(&node).is_empty());
}

#[tokio::test]
async fn without_pasta_pods_run_and_one_warning_says_that_they_have_no_way_out() {
    needs_root!();
    let node = private_machine::start("no-pasta", "--egress auto --pasta /no/such/pasta").await;
    let outside = fetching("outside", "198.19.0.1:8080");
    assert_eq!(node.run(outside).await, "closed");
    let log = node.log("no-pasta");
    assert_eq!(log.matches("pods have no way out").count(), 1, "{log}");
}
