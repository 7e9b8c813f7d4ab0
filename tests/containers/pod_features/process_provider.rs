//! The same features on the process provider, and what is particular to it.

use std::{fs, net::TcpListener, process::Command};

use farnode_dev::programs;

use super::*;

#[tokio::test]
async fn on_the_process_provider() {
    needs_root!();
    let mut command = Command::new(FARNODE);
    command
        .args(["dev", GATES, "--node=plain"])
        .env("FARNODE_SANDBOX", "bubblewrap");
    let dev = Dev::adopt(Rig::bare(&SHARED, "plain-features").await, command).await;
    let rig = rig_on(&dev, "plain").await;
    what_every_provider_does(&rig).await;
    one_event_names_what_is_ignored(&rig).await;
    an_event_warns_of_a_shared_port(&rig).await;
    a_held_container_that_turns_out_unusable_says_why(&rig).await;
    a_claim_is_told_that_there_is_no_storage(&rig).await;
    dev.interrupt().await;
}

async fn one_event_names_what_is_ignored(rig: &Rig) {
    let pod = Pod::of("migrate", "corp/db-tool")
        .script("exec sleep 600")
        .container(json!({"resources": {"limits": {"memory": "1Gi"}}}))
        .security(json!({"runAsUser": 1000}));
    rig.launch_ready(pod).await;
    rig.launch_ready(Pod::of("modest", "none").script("exec sleep 600"))
        .await;

    // A change that adds no such field adds no Event. The later Event shows that it has been seen.
    rig.kubectl("debug migrate -c look --image=other --profile=baseline -- true")
        .await
        .ok();
    rig.event_saying("migrate", "Started", "look").await;
    rig.event_saying("modest", "Started", "main").await;
    assert!(rig.events("modest", "FieldsIgnored").await.is_empty());
    let [event] = &rig.events("migrate", "FieldsIgnored").await[..] else {
        panic!("not one Event")
    };
    assert_eq!(
        event["message"],
        "provider plain ignores containers.image, containers.resources.limits.memory, \
         containers.securityContext.runAsUser"
    );
    assert_eq!(event["count"], 1);
}

async fn an_event_warns_of_a_shared_port(rig: &Rig) {
    let old_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = old_server.local_addr().unwrap().port();
    let probe = json!({"readinessProbe": {"tcpSocket": {"port": port}}});
    rig.launch(Pod::idle("rolled").container(probe)).await;
    rig.event_saying(
        "rolled",
        "SharedPort",
        &format!("Port {port} is already in use"),
    )
    .await;
}

async fn a_held_container_that_turns_out_unusable_says_why(rig: &Rig) {
    let from = json!({"envFrom": [{"configMapRef": {"name": "awaited"}}]});
    rig.launch(Pod::of("commandless", "none").container(from))
        .await;
    rig.waiting("commandless", "CreateContainerConfigError")
        .await;
    rig.kubectl("create configmap awaited").await.ok();
    let pod = rig.wait("pods", "commandless", |pod| {
        text(&main_status(pod)["state"]["waiting"]["message"]).contains("has no command")
    });
    assert!(pod.await["status"]["reason"].is_null());
}

async fn a_claim_is_told_that_there_is_no_storage(rig: &Rig) {
    rig.kubectl(&format!("apply -f {}", source("deploy/storage-class.yaml")))
        .await
        .ok();
    let spec = json!({
        "storageClassName": "farnode",
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
    });
    let claim = json!({"metadata": {"name": "disk"}, "spec": spec});
    rig.create("persistentvolumeclaims", claim).await;
    let pod = Pod::idle("stateful")
        .data_volume(json!({"persistentVolumeClaim": {"claimName": "disk"}}))
        .spec(json!({"tolerations": [{"operator": "Exists"}]}));
    rig.create("pods", pod.manifest("")).await;
    rig.event_saying("disk", "ProvisioningFailed", "does not support claims")
        .await;
}

/// bubblewrap works differently for an ordinary user: in user namespaces, where mounts are locked.
#[tokio::test]
async fn as_an_ordinary_user_on_a_machine_with_a_mount_in_etc() {
    needs_root!();
    let mut node = Node::new("rootless-sandbox").await;
    node.runc = program(programs::BUBBLEWRAP).await;
    // This copies the program in `runc` to where that user can run it.
    unprivileged::demote(&mut node);
    fs::write(node.dir.join("mounted"), "mounted").unwrap();
    node.confine(
        "--mount",
        &format!("mount --bind {}/mounted /etc/issue", node.dir.display()),
    );
    let provider = node.farnode(&format!(
        "provider process --node {} --listen {} --state-dir {} --sandbox bubblewrap --bubblewrap {}",
        node.name,
        node.socket(&node.name),
        node.dir.join("processes").display(),
        node.runc.display(),
    ));
    node.adopt(&node.name, provider);
    node.services(&[&node.name], &kubelet_flags(), "");
    node.wait("nodes", &node.name, is_ready).await;

    node.kubectl("create configmap app --from-literal=key=configured")
        .await
        .ok();
    let pod = Pod::shell(
        "configured",
        "cat /etc/app/key /etc/issue; touch /etc/new 2>/dev/null",
    )
    .data_volume(json!({"configMap": {"name": "app"}}))
    .container(json!({"volumeMounts": [{"name": "data", "mountPath": "/etc/app"}]}));
    assert_eq!(node.run(pod).await, "configuredmounted");
    assert_eq!(node.ending("configured").await["exitCode"], 1);

    debug::a_shell_joins_a_running_pod(&node).await;
    processes::containers_share_them_and_still_end_alone(&node).await;
    a_container_that_kills_its_init_leaves_nothing(&node).await;
}

async fn a_container_that_kills_its_init_leaves_nothing(rig: &Rig) {
    let script =
        "setsid sleep 603 & kill -HUP $PPID; sleep 0.5; echo spared; kill -KILL $PPID; wait";
    let pod = Pod::shell("rash", script)
        .data_volume(json!({"emptyDir": {}}))
        .beside(Pod::companion("other", "exec sleep 600"))
        .spec(json!({"shareProcessNamespace": true}));
    rig.launch(pod).await;
    rig.wait("pods", "rash", |pod| {
        main_status(pod)["state"]["terminated"].is_object()
            && status_of(pod, "other")["state"]["running"].is_object()
    })
    .await;
    assert_eq!(rig.logs("rash").await, "spared\n");
    let mut exec = rig.kubectl_command("exec rash -c other -- sh -c");
    let seen = run(exec.arg("cat /proc/[0-9]*/cmdline")).await.stdout;
    assert!(seen.contains("600") && !seen.contains("603"), "{seen}");
}
