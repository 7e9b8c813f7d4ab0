//! Logs, exec, attach, port-forward and statistics, with the real kubectl.

use farnode_dev::control_plane;
use jiff::Timestamp;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::timeout,
};

use super::*;

async fn logs_take_every_option(rig: &SlurmRig) {
    // The second run's last line comes in a later second than its others.
    let script = "
        if [ ! -e /data/logged ]; then note ran; echo first run; exit 1; fi
        echo one; echo two; sleep 1.1; echo three >&2; hold; echo four";
    rig.launch(rig.noting("logged", script).restart("OnFailure"))
        .await;
    rig.printed("logged", "three").await;
    rig.wait("pods", "logged", |pod| {
        main_status(pod)["restartCount"] == 1
    })
    .await;
    let logs = async |options: &str| rig.kubectl(&format!("logs logged {options}")).await.ok();

    let stamped = logs("--timestamps --tail=1").await;
    let (stamp, line) = stamped.split_once(' ').unwrap();
    assert_eq!(line, "three\n");
    let stamp: Timestamp = stamp.parse().unwrap();
    let since_time = format!("--since-time={stamp:.0}");
    for (options, expected) in [
        ("", "one\ntwo\nthree\n"),
        ("--tail=2", "two\nthree\n"),
        ("--limit-bytes=5", "one\nt"),
        ("--previous", "first run\n"),
        ("--since=1h", "one\ntwo\nthree\n"),
        (&since_time, "three\n"),
    ] {
        assert_eq!(logs(options).await, expected, "{options}");
    }
    until("the lines to age", async || {
        logs("--since=1s").await.is_empty()
    })
    .await;

    let mut following = spawn_piped(rig.kubectl_command("logs logged --follow --tail=1"));
    let mut lines = BufReader::new(following.stdout.take().unwrap()).lines();
    let mut next_line = async || timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap();
    assert_eq!(next_line().await.unwrap(), "three");
    rig.release("logged");
    assert_eq!(next_line().await.unwrap(), "four");
    assert_eq!(next_line().await, None);
}

async fn exec_carries_streams_exit_codes_and_a_terminal(rig: &SlurmRig) {
    let fields = json!({"env": [{"name": "GREETING", "value": "hello"}], "workingDir": "/tmp"});
    let pod = Pod::shell("entered", "echo mine > note; echo up; exec sleep 600");
    rig.launch_ready(pod.container(fields)).await;
    rig.printed("entered", "up").await;

    let script = "echo $GREETING `cat note` `hostname`; echo oops >&2; exit 7";
    let output = rig.exec("entered", script).await;
    assert_eq!(output.stdout, "hello mine entered\n");
    assert_eq!(output.stderr, "oops\ncommand terminated with exit code 7\n");
    assert_eq!(output.code, 7);
    let typo = rig.kubectl("exec entered -- no-such-program").await;
    typo.fails_with("no-such-program");

    let mut noise = vec![0; 2 << 20];
    fastrand::fill(&mut noise);
    let cat = rig.kubectl_command("exec entered -i -- cat");
    assert!(pipe_through(cat, &noise).await == noise);

    let mut terminal = Terminal::run(rig.kubectl_command("exec entered -it -- sh"));
    terminal.type_in(
        "until [ \"`stty size`\" = '40 120' ]; do stty size; sleep 0.1; done; \
         echo resized-$((6 * 7))\r",
    );
    terminal.expect("30 100").await;
    terminal.resize(40, 120);
    terminal.expect("resized-42").await;
    terminal.type_in("exit 5\r");
    assert_eq!(terminal.exit_code().await, 5);

    // A command ends when its caller leaves.
    let count = "ps | grep -c 'sleep 60[1]'";
    let leaving = spawn_piped(rig.kubectl_command("exec entered -- sleep 601"));
    rig.prints("entered", count, "1").await;
    drop(leaving);
    rig.prints("entered", count, "0").await;
}

async fn attach_feeds_a_container(rig: &SlurmRig) {
    let script = "echo waiting; while read line; do echo got $line; done";
    let input = json!({"stdin": true, "stdinOnce": true});
    rig.launch_ready(Pod::shell("attached", script).container(input))
        .await;
    rig.printed("attached", "waiting").await;
    let attach = rig.kubectl_command("attach attached -iq");
    assert_eq!(pipe_through(attach, b"this\n").await, b"got this\n");
    assert_eq!(rig.outcome("attached").await, "waiting\ngot this");
}

/// The port is in the compute nodes' network, to which the provider has no route.
async fn port_forward_reaches_the_compute_node(rig: &SlurmRig) {
    let script = "seq 100000 > /tmp/page; httpd -p 8080 -h /tmp; echo up; exec sleep 600";
    rig.launch_ready(Pod::shell("served", script)).await;
    rig.printed("served", "up").await;
    let line = "port-forward --address 127.0.0.1 served :8080";
    let mut forwarding = spawn_piped(rig.kubectl_command(line));
    let mut lines = BufReader::new(forwarding.stdout.take().unwrap()).lines();
    let announced = lines.next_line().await.unwrap().unwrap();
    let address = announced.split(' ').nth(2).unwrap();

    let page = String::from_iter((1..=100_000).map(|number| format!("{number}\n")));
    let fetch = async |_| {
        let mut stream = TcpStream::connect(address).await.unwrap();
        let request = b"GET /page HTTP/1.0\r\n\r\n";
        stream.write_all(request).await.unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).await.unwrap();
        assert!(response.ends_with(&page), "{} bytes came", response.len());
    };
    timeout(PATIENCE, join_all((0..3).map(fetch)))
        .await
        .unwrap();
}

async fn statistics_show_what_each_container_uses(rig: &SlurmRig) {
    let script = "x=`head -c 50000000 /dev/zero | tr '\\0' a`; while sleep 0.2; do :; done";
    let pod = Pod::shell("measured", script)
        .data_volume(json!({"emptyDir": {}}))
        .beside(Pod::companion("idle", "exec sleep 600"));
    let pod = rig.launch_ready(pod).await;

    let node = rig.get("nodes", &rig.name).await;
    let port = &node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"];
    let kubeconfig = rig.kubeconfig_with("kubelet", |config| {
        config["clusters"][0]["cluster"]["server"] = json!(format!("https://127.0.0.1:{port}"));
    });
    let kubelet = control_plane::client(&kubeconfig).await.unwrap();
    let path = format!("/nodes/{}/stats/summary", rig.name);
    eventually(async || {
        let request = http::Request::get(&path).body(Vec::new());
        let summary: Value = kubelet.request(request.unwrap()).await.unwrap();
        let used = |name: &str, pointer| {
            let mut pods = items(&summary["pods"]).iter();
            let own = pods.find(|found| found["podRef"]["name"] == "measured")?;
            let mut containers = items(&own["containers"]).iter();
            let container = containers.find(|found| found["name"] == name)?;
            container.pointer(pointer)?.as_u64()
        };
        let memory = |name| used(name, "/memory/workingSetBytes").unwrap_or(0);
        let is_right = (50_000_000..300_000_000).contains(&memory("main"))
            && (1..50_000_000).contains(&memory("idle"))
            && used("main", "/cpu/usageCoreNanoSeconds") > Some(0);
        is_right.then_some(()).ok_or(summary.to_string())
    })
    .await;

    // Sites limit job steps, so statistics make none.
    let id = rig.job_in(uid_of(&pod), "RUNNING").await;
    for call in rig.site.calls("srun") {
        assert!(!call.arguments.contains(&format!("--jobid={id} ")));
    }
}

#[tokio::test]
async fn kubectl_has_logs_exec_attach_port_forward_and_statistics() {
    needs_root!();
    let rig = SlurmRig::start("streams", "").await;
    join_all([
        logs_take_every_option(&rig).boxed_local(),
        exec_carries_streams_exit_codes_and_a_terminal(&rig).boxed_local(),
        attach_feeds_a_container(&rig).boxed_local(),
        port_forward_reaches_the_compute_node(&rig).boxed_local(),
        statistics_show_what_each_container_uses(&rig).boxed_local(),
    ])
    .await;
}
