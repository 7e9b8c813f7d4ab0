//! What happens to pods when the processes around them end.

use std::path::Path;

use rustix::process::Signal;

use crate::fixtures::*;

/// Starts a web server, and returns its address.
async fn launch_server(node: &Node, name: &str) -> String {
    let script = "cd /tmp; hostname > index.html; exec httpd -f";
    let probe = json!({"tcpSocket": {"port": 80}, "periodSeconds": 1});
    let pod = Pod::shell(name, script).container(json!({"readinessProbe": probe}));
    let pod = node.launch_ready(pod).await;
    text(&pod["status"]["podIP"]).to_owned()
}

/// Waits until the client is answered by the server of that name.
async fn reaches(node: &Node, client: &str, address: &str, server: &str) {
    let fetch = format!("timeout 5 wget -qO- http://{address}/");
    eventually(async || match node.exec(client, &fetch).await {
        output if output.stdout.trim_end() == server => Ok(()),
        output => Err(format!("{client} to reach {server}: {output:?}")),
    })
    .await;
}

async fn kill_network_holder(node: &Node) {
    let [holder] = node.network_holders()[..] else {
        panic!("the network's holders are {:?}", node.network_holders());
    };
    signal(holder, Signal::KILL);
    until("the holder to end", async || !machine::is_alive(holder)).await;
}

#[tokio::test]
async fn pods_and_their_exit_codes_outlive_the_provider() {
    needs_root!();
    let node = Node::start("outlive", "").await;
    let address = launch_server(&node, "stays").await;
    let marked = json!({"env": [{"name": "TEST_POD", "value": node.mark("ends")}]});
    let script = "trap 'exit 7' USR1; echo up; env -i sleep 600 & wait";
    node.launch(Pod::shell("ends", script).container(marked))
        .await;
    node.printed("ends", "up").await;
    until("only the shell to be marked", async || {
        node.pod_processes("ends").len() == 1
    })
    .await;

    node.kill("outlive");
    signal(node.pod_processes("ends")[0], Signal::USR1);
    until("it to end", async || node.pod_processes("ends").is_empty()).await;
    node.restart("outlive");
    assert_eq!(node.ending("ends").await["exitCode"], 7);
    reaches(&node, "stays", &address, "stays").await;
}

#[tokio::test]
async fn pods_go_on_restarting_and_pulling_after_the_providers_program_is_replaced() {
    needs_root!();
    let mut node = Node::new("upgrade").await;
    let copy = node.dir.join("farnode");
    machine::install(Path::new(FARNODE), &copy);
    node.launcher = vec![copy.display().to_string()];
    node.serve(node.provider("")).await;
    let address = launch_server(&node, "old").await;
    node.launch_ready(Pod::idle("changing").restart("Always"))
        .await;

    node.terminate("upgrade").await;
    machine::install(Path::new(FARNODE), &copy);
    node.restart("upgrade");
    launch_server(&node, "new").await;
    reaches(&node, "new", &address, "old").await;

    let image = PUBLIC.push("upgrade/app:1", &catalog::saying("pulled"));
    let set_image = format!("set image pod/changing main={image}");
    node.kubectl(&set_image).await.ok();
    node.wait("pods", "changing", |pod| {
        is_ready(pod) && main_status(pod)["restartCount"] == 1
    })
    .await;
    assert_eq!(node.exec("changing", "cat /word").await.ok(), "pulled");
}

#[tokio::test]
async fn the_network_outlives_its_holder_even_when_the_provider_dies_too() {
    needs_root!();
    let flags = format!("--forward 10.96.0.9:80={}", PUBLIC.address);
    let node = Node::start("holder", &flags).await;
    let old = launch_server(&node, "old").await;

    kill_network_holder(&node).await;
    let middle = launch_server(&node, "middle").await;
    reaches(&node, "middle", &old, "old").await;

    // Only the forward needs a holder, so this waits until the provider has started the next one.
    reaches(&node, "middle", "10.96.0.9/v2", "{}").await;

    node.kill("holder");
    kill_network_holder(&node).await;
    node.restart("holder");
    let new = launch_server(&node, "new").await;
    assert!(new != old && new != middle);
    reaches(&node, "new", &old, "old").await;
    reaches(&node, "old", &new, "new").await;
    // The registry answers this path with an empty object.
    reaches(&node, "old", "10.96.0.9/v2", "{}").await;
}

#[tokio::test]
async fn a_killed_supervisor_leaves_no_stray_and_repeats_no_run_once_pod() {
    needs_root!();
    let node = Node::start("stray", "").await;
    let mut doomed = Vec::new();
    for pod in [Pod::idle("once"), Pod::idle("again").restart("Always")] {
        let pod = node.launch_ready(pod).await;
        let supervisor = node.supervisor(uid_of(&pod));
        doomed.extend(machine::descendants_of(supervisor));
        signal(supervisor, Signal::KILL);
    }
    assert!(doomed.len() >= 2);

    assert_eq!(
        node.ending("once").await["reason"],
        "ContainerStatusUnknown"
    );
    node.wait("pods", "again", |pod| {
        is_ready(pod) && main_status(pod)["restartCount"] == 1
    })
    .await;
    node.exec("again", "true").await.ok();
    // A killed supervisor's socket closes before the kernel has ended its PID namespace.
    until("the old supervisors' processes to end", async || {
        !doomed.iter().copied().any(machine::is_alive)
    })
    .await;
    let once = node.get("pods", "once").await;
    assert_eq!(main_status(&once)["restartCount"], 0);
}

#[tokio::test]
async fn halt_ends_every_process_once_the_provider_has_stopped() {
    needs_root!();
    let node = Node::start("halt", "").await;
    let pod = node.launch_ready(Pod::idle("a")).await;
    let supervisor = node.supervisor(uid_of(&pod));
    let mut started = machine::descendants_of(supervisor);
    started.push(supervisor);
    started.push(node.network_holders()[0]);

    let halt = async || node.on_state("provider container", "--halt").await;
    halt().await.fails_with("another provider is using it");
    assert!(started.iter().copied().all(machine::is_alive));
    node.terminate("halt").await;
    halt().await.ok();
    assert!(!started.into_iter().any(machine::is_alive));
}
