//! Logs, exec, attach, terminals and statistics, with the real kubectl through the real API server.

use farnode_dev::control_plane;

use crate::fixtures::*;

#[tokio::test]
async fn exec_runs_as_the_container_does_and_carries_streams_and_exit_codes() {
    needs_root!();
    let node = Node::start("exec", "").await;
    let fields = json!({"env": [{"name": "GREETING", "value": "hello"}], "workingDir": "/tmp"});
    let pod = Pod::shell("a", "echo mine > note; echo up; exec sleep 600")
        .container(fields)
        .security(json!({"runAsUser": 1000}));
    node.launch_ready(pod).await;
    node.printed("a", "up").await;

    let script = "echo $GREETING `cat note` `id -u` `hostname`; echo oops >&2; exit 7";
    let output = node.exec("a", script).await.fails_with("oops\n");
    assert_eq!(output.stdout, "hello mine 1000 a\n");
    assert_eq!(output.code, 7);
    let confined = node.exec("a", "unshare -U true").await;
    confined.fails_with("not permitted");
    let typo = node.kubectl("exec a -- no-such-program").await;
    typo.fails_with("no-such-program");

    let mut noise = vec![0; 8 << 20];
    fastrand::fill(&mut noise);
    let cat = node.kubectl_command("exec a -i -- cat");
    assert!(pipe_through(cat, &noise).await == noise);

    let mark = node.mark("left");
    let mut leaving = node.kubectl_command(&format!("exec a -- env TEST_POD={mark} sleep 600"));
    let leaving = leaving.kill_on_drop(true).spawn().unwrap();
    until("it to run", async || node.pod_processes("left").len() == 1).await;
    drop(leaving);
    until("it to end", async || node.pod_processes("left").is_empty()).await;
}

#[tokio::test]
async fn attach_feeds_a_container_whose_log_is_followed_to_the_end() {
    needs_root!();
    let node = Node::start("attach", "").await;
    let script = "echo waiting >&2; while read line; do echo got $line; done";
    let input = json!({"stdin": true, "stdinOnce": true});
    node.launch_ready(Pod::shell("a", script).container(input))
        .await;
    node.printed("a", "waiting").await;

    let attach = pipe_through(node.kubectl_command("attach a -iq"), b"this\n");
    let (attached, followed) = tokio::join!(attach, node.kubectl("logs a -f"));
    assert_eq!(attached, b"got this\n");
    assert_eq!(followed.ok(), "waiting\ngot this\n");
}

#[tokio::test]
async fn terminals_are_the_containers_own_and_follow_resizes() {
    needs_root!();
    let node = Node::start("terminals", "").await;
    let on_terminal = json!({"stdin": true, "tty": true});
    let pod = Pod::of("a", "busybox").container(on_terminal);
    node.launch_ready(pod.security(json!({"runAsUser": 1000})))
        .await;

    let watch_size = "test -c `tty` && : > /dev/tty && \
        until [ \"`stty size`\" = '40 120' ]; do stty size; sleep 0.1; done && \
        echo resized-$((6 * 7))\r";
    // The attached shell is the container's command, so its exit comes last.
    for line in ["exec a -it -- sh", "attach a -it"] {
        let mut terminal = Terminal::run(node.kubectl_command(line));
        terminal.type_in(watch_size);
        terminal.expect("30 100").await;
        terminal.resize(40, 120);
        terminal.expect("resized-42").await;
        terminal.type_in("sh -c 'echo sleeping-$((6 * 7)); exec sleep 600'\r");
        terminal.expect("sleeping-42").await;
        terminal.type_in("\x03");
        terminal.expect("^C").await;
        terminal.type_in("exit 5\r");
        terminal.exit_code().await;
    }
    assert_eq!(node.ending("a").await["exitCode"], 5);
}

#[tokio::test]
async fn an_image_with_no_shell_or_libc_has_volumes_probes_hooks_exec_and_terminals() {
    needs_root!();
    let node = Node::start("lone", "").await;
    let config = json!({"metadata": {"name": "conf"}, "data": {"a": "mounted\n"}});
    node.create("configmaps", config).await;
    let action = |line| json!({"exec": {"command": words(line)}});
    let probe = json!({"periodSeconds": 1, "timeoutSeconds": 30});
    let fields = json!({
        "args": ["cat", "/data/a", "-"],
        "stdin": true,
        "stdinOnce": true,
        "lifecycle": {"postStart": action("/busybox touch /started")},
        "readinessProbe": merged(action("/busybox test -e /started"), probe),
    });
    let pod = Pod::of("a", "lone-binary:1")
        .container(fields)
        .data_volume(json!({"configMap": {"name": "conf"}}));
    node.launch_ready(pod).await;
    node.printed("a", "mounted\n").await;

    node.exec("a", "true").await.fails_with("sh");
    let name = node.kubectl("exec a -- /busybox hostname").await;
    assert_eq!(name.ok(), "a\n");
    let mut terminal = Terminal::run(node.kubectl_command("exec a -it -- /busybox tty"));
    terminal.expect("/dev/pts/").await;
    assert_eq!(terminal.exit_code().await, 0);
    pipe_through(node.kubectl_command("attach a -iq"), b"typed\n").await;
    assert_eq!(node.outcome("a").await, "mounted\ntyped");
}

#[tokio::test]
async fn statistics_show_what_each_container_uses() {
    needs_root!();
    let node = Node::start("stats", "").await;
    let script = "x=`head -c 20000000 /dev/zero | tr '\\0' a`; while sleep 0.1; do :; done";
    let pod = Pod::shell("a", script)
        .data_volume(json!({"emptyDir": {}}))
        .beside(Pod::companion("idle", "exec sleep 600"));
    node.launch_ready(pod).await;

    let endpoints = node.get("nodes", "stats").await["status"]["daemonEndpoints"].take();
    let server = format!("https://127.0.0.1:{}", endpoints["kubeletEndpoint"]["Port"]);
    let kubeconfig = node.kubeconfig_with("kubelet", |config| {
        config["clusters"][0]["cluster"]["server"] = json!(server);
    });
    let kubelet = control_plane::client(&kubeconfig).await.unwrap();
    eventually(async || {
        let request = http::Request::get("/stats/summary").body(Vec::new());
        let summary: Value = kubelet.request(request.unwrap()).await.unwrap();
        let used = |name: &str, pointer| {
            let containers = items(&summary["pods"][0]["containers"]);
            let container = containers.iter().find(|found| found["name"] == name)?;
            container.pointer(pointer)?.as_u64()
        };
        let memory = |name| used(name, "/memory/workingSetBytes").unwrap_or(0);
        let is_right = (20_000_000..200_000_000).contains(&memory("main"))
            && (1..10_000_000).contains(&memory("idle"))
            && used("main", "/cpu/usageCoreNanoSeconds") > Some(0);
        is_right.then_some(()).ok_or(summary.to_string())
    })
    .await;
}
