//! Restarts, sidecars, probes and hooks.

use farnode_dev::control_plane::free_port;

use crate::fixtures::*;

fn exec(script: &str) -> Value {
    json!({"exec": {"command": ["sh", "-c", script]}})
}

fn each_second(action: Value) -> Value {
    merged(action, json!({"periodSeconds": 1, "timeoutSeconds": 30}))
}

fn with_scratch(pod: Pod) -> Pod {
    pod.data_volume(json!({"emptyDir": {}}))
}

/// The lines that the pod's containers have added to `/data/notes`.
fn notes(node: &Node, uid: &str) -> String {
    let file = node.state.join(format!("pods/{uid}/volumes/data/notes"));
    let notes = std::fs::read_to_string(file).unwrap_or_default();
    notes.trim_end().replace('\n', " ")
}

#[tokio::test]
async fn a_restarted_container_gets_a_fresh_root_and_keeps_its_volumes() {
    needs_root!();
    let node = Node::start("restarts", "--restart-backoff 1h").await;
    let script = "echo root:`ls /tmp` data:`ls /data`; test -e /data/ran && exit
        touch /tmp/ran /data/ran; exit 1";
    let retried = with_scratch(Pod::shell("retried", script)).restart("OnFailure");
    assert_eq!(node.run(retried).await, "root: data:ran");
    let previous = node.kubectl("logs retried --previous").await;
    assert_eq!(previous.ok(), "root: data:\n");

    node.launch(Pod::shell("looping", "exit 3").restart("Always"))
        .await;
    node.waiting("looping", "CrashLoopBackOff").await;

    let old = PUBLIC.push("restarts/app:old", &catalog::saying("old"));
    let new = PUBLIC.push("restarts/app:new", &catalog::saying("new"));
    let updated = Pod::of("updated", &old).script("cat /word; echo; exec sleep 600");
    node.launch_ready(updated.restart("Always")).await;
    let set_image = format!("set image pod/updated main={new}");
    node.kubectl(&set_image).await.ok();
    let digest = catalog::saying("new").manifest().digest;
    node.wait("pods", "updated", |pod| {
        is_ready(pod) && text(&main_status(pod)["imageID"]).ends_with(&digest)
    })
    .await;
    node.printed("updated", "new\n").await;
}

#[tokio::test]
async fn init_containers_and_sidecars_start_in_order_and_stop_in_reverse() {
    needs_root!();
    let node = Node::start("order", "").await;
    let sidecar = |name: &str| {
        let script = format!(
            "trap 'echo {name}-down >> /data/notes; exit' TERM
             echo {name}-up >> /data/notes; sleep 600 & wait"
        );
        let is_up = each_second(exec(&format!("grep -q {name}-up /data/notes")));
        let probe = merged(is_up, json!({"failureThreshold": 100}));
        let fields = json!({"restartPolicy": "Always", "startupProbe": probe});
        merged(Pod::companion(name, &script), fields)
    };
    let init = Pod::companion("init", "echo init >> /data/notes");
    let spec = json!({
        "initContainers": [sidecar("one"), init, sidecar("two")],
        "terminationGracePeriodSeconds": 3600,
    });
    let pod = with_scratch(Pod::shell("a", "echo main >> /data/notes")).spec(spec);
    let uid = node.launch(pod).await;
    node.ending("a").await;
    let expected = "one-up init two-up main two-down one-down";
    assert_eq!(notes(&node, &uid), expected);
}

#[tokio::test]
async fn probes_go_to_the_pods_own_address_and_never_to_the_machine() {
    needs_root!();
    let port = free_port().unwrap();
    let flags = format!("--restart-backoff 1h --forward 10.96.0.9:9000=127.0.0.1:{port}");
    let node = Node::start("probes", &flags).await;
    // Any service of farnode answers gRPC health checks.
    node.start("grpc", &format!("provider sim --listen 127.0.0.1:{port}"));
    let probed = |name, script, action| {
        Pod::shell(name, script).container(json!({"readinessProbe": each_second(action)}))
    };
    let web = "echo ok > /tmp/ok; exec httpd -f -h /tmp -p `hostname -i`:80";
    let relay = "exec nc -ll -p 9000 -e nc 10.96.0.9 9000";
    let idle = "touch /here; exec sleep 600";
    let passing = [
        probed("http", web, json!({"httpGet": {"port": 80, "path": "/ok"}})),
        probed("tcp", web, json!({"tcpSocket": {"port": 80}})),
        probed("grpc", relay, json!({"grpc": {"port": 9000}})),
        probed("exec", idle, exec("test -e /here")),
    ];
    let absent = json!({"httpGet": {"port": 80, "path": "/absent"}});
    let machine = json!({"tcpSocket": {"host": "127.0.0.1", "port": port}});
    let failing = [
        (probed("absent", web, absent), "statuscode: 404"),
        (probed("machine", idle, machine), "refused"),
        (probed("sick", idle, exec("echo unwell; exit 1")), "unwell"),
    ];
    for pod in passing {
        node.launch_ready(pod).await;
    }
    for (pod, words) in failing {
        let name = pod.name.clone();
        node.launch(pod).await;
        node.event_saying(&name, "Unhealthy", words).await;
        assert!(!is_ready(&node.get("pods", &name).await));
    }
}

#[tokio::test]
async fn a_failing_liveness_probe_restarts_and_a_hanging_probe_is_ended() {
    needs_root!();
    let node = Node::start("liveness", "--restart-backoff 1h").await;
    let probe = merged(each_second(exec("false")), json!({"failureThreshold": 1}));
    let dead = Pod::idle("dead").container(json!({"livenessProbe": probe}));
    node.launch(dead.restart("OnFailure")).await;
    let hang_once = exec("test -e /tried || { touch /tried; sleep 654; }");
    let probe = merged(hang_once, json!({"periodSeconds": 1, "timeoutSeconds": 3}));
    let hanging = Pod::idle("hanging").container(json!({"readinessProbe": probe}));
    node.launch_ready(hanging).await;

    node.event_saying("hanging", "Unhealthy", "timed out").await;
    let processes = node.exec("hanging", "ps").await.ok();
    let is_left = |line: &str| line.ends_with("sleep 654");
    assert!(!processes.lines().any(is_left), "{processes}");
    node.waiting("dead", "CrashLoopBackOff").await;
}

#[tokio::test]
async fn hooks_run_in_the_container_and_it_may_leave_a_message() {
    needs_root!();
    let node = Node::start("hooks", "").await;
    let script = "trap 'echo term >> /data/notes; exit' TERM; echo up; sleep 600 & wait";
    let hooks = json!({"lifecycle": {
        "postStart": exec("echo post-$HOSTNAME-`id -u` >> /data/notes"),
        "preStop": exec("echo pre >> /data/notes"),
    }});
    let pod = with_scratch(Pod::shell("a", script))
        .container(hooks)
        .spec(json!({"terminationGracePeriodSeconds": 3600}))
        .security(json!({"runAsUser": 1000}));
    let uid = uid_of(&node.launch_ready(pod).await).to_owned();
    node.printed("a", "up").await;
    // The finalizer keeps the pod's volume there to be read.
    let hold = json!({"metadata": {"finalizers": ["example.com/hold"]}});
    node.patch("pods", "a", hold).await;
    node.delete("pods", "a", None).await;
    node.ending("a").await;
    assert_eq!(notes(&node, &uid), "post-a-1000 pre term");

    let failing = json!({"lifecycle": {"postStart": exec("echo no; exit 9")}});
    node.launch(Pod::idle("bad-hook").container(failing)).await;
    node.event_saying("bad-hook", "FailedPostStartHook", "exit code 9: no")
        .await;
    let farewell = Pod::shell("says", "printf farewell > /dev/termination-log");
    let farewell = farewell.security(json!({"runAsUser": 1000}));
    assert_eq!(node.run(farewell).await, "farewell");
}
