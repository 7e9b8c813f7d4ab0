//! One version's process provider takes over the pods whose supervisors another version started.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use farnode_dev::{control_plane, janitor::JanitorChore, programs};
use rustix::process::Signal;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    process::Command,
    time::timeout,
};

use crate::{current, harness::*, released};

/// A shell with one child. It exits with 7 on SIGUSR1, and with 42 on SIGTERM.
const WAITER: &str =
    "trap 'exit 7' USR1; trap 'exit 42' TERM; echo up; while :; do sleep 600 & wait; done";

/// The pods that run [`WAITER`], and go on running through the change of version.
const SURVIVORS: [&str; 3] = ["steady", "again", "once"];

#[tokio::test]
async fn an_upgrade_keeps_sandboxed_pods() {
    change_version("up-wrapped", "bubblewrap", &released(), &current()).await;
}

#[tokio::test]
async fn an_upgrade_keeps_unsandboxed_pods() {
    change_version("up-bare", "none", &released(), &current()).await;
}

#[tokio::test]
async fn a_rollback_keeps_sandboxed_pods() {
    change_version("back-wrapped", "bubblewrap", &current(), &released()).await;
}

#[tokio::test]
async fn a_rollback_keeps_unsandboxed_pods() {
    change_version("back-bare", "none", &current(), &released()).await;
}

async fn change_version(name: &str, sandbox: &str, from: &Path, to: &Path) {
    let rig = Rig::new(name).await;
    install(&rig, from).await;
    start_provider(&rig, sandbox).await;
    rig.services(&[name], &format!("--disable-taint {}", kubelet_flags()), "");
    start_pods(&rig).await;
    let processes = || SURVIVORS.map(|pod| rig.pod_processes(pod));
    let processes_before = processes();
    let finished = status_of(&rig, "done").await;

    rig.kill(name);
    install(&rig, to).await;
    signal(shell_of(&rig, "ends").await, Signal::USR1);
    until("the pod to end while no provider runs", async || {
        rig.pod_processes("ends").is_empty()
    })
    .await;
    rig.restart(name);
    let ended = rig.wait("pods", "ends", |pod| phase(pod) == "Failed").await;
    assert_eq!(container(&ended)["state"]["terminated"]["exitCode"], 7);
    assert!(runs_installed_version(&rig, rig.pid(name)));

    logs_and_exec_work(&rig).await;
    port_forward_works(&rig).await;
    stats_work(&rig).await;
    a_volume_follows_its_config_map(&rig).await;
    the_crash_loop_goes_on(&rig).await;
    assert_eq!(processes(), processes_before);
    for pod in SURVIVORS {
        assert_eq!(status_of(&rig, pod).await["restartCount"], 0, "{pod}");
    }

    the_old_supervisor_restarts_through_the_installed_init(&rig).await;
    a_new_image_restarts_the_container(&rig).await;
    a_deletion_is_graceful(&rig).await;
    killed_supervisors_are_resumed(&rig).await;
    assert_eq!(status_of(&rig, "done").await, finished);
    for pod in ["done", "ends", "once"] {
        let uid = uid_of(&rig.get("pods", pod).await).to_owned();
        let runs = [0, 1].map(|run| rig.output(&uid, "main", run));
        assert_eq!(runs, ["up\n", ""], "{pod}");
    }
}

/// Where the provider's binary is, whichever its version.
fn installed(rig: &Rig) -> PathBuf {
    rig.dir.join("farnode")
}

/// Replaces the binary as a package manager does, by a rename.
async fn install(rig: &Rig, binary: &Path) {
    let draft = rig.dir.join("farnode.new");
    // A file that this process wrote could still be open in a child that another test is starting,
    // and would then be too busy to run.
    run(Command::new("install").arg(binary).arg(&draft))
        .await
        .ok();
    fs::rename(draft, installed(rig)).unwrap();
}

fn runs_installed_version(rig: &Rig, pid: i32) -> bool {
    let running = fs::metadata(format!("/proc/{pid}/exe")).unwrap();
    running.ino() == fs::metadata(installed(rig)).unwrap().ino()
}

async fn start_provider(rig: &Rig, sandbox: &str) {
    rig.cluster.janitor.add(JanitorChore::Halt(rig.state()));
    let mut command = std::process::Command::new(installed(rig));
    command
        .args(["provider", "process", "--restart-backoff", "100ms"])
        .args(["--node", &rig.name, "--sandbox", sandbox])
        .args(["--listen", &rig.socket(&rig.name).to_string()])
        .arg("--state-dir")
        .arg(rig.state())
        .arg("--bubblewrap")
        .arg(program(programs::BUBBLEWRAP).await);
    rig.adopt(&rig.name, command);
}

async fn start_pods(rig: &Rig) {
    rig.wait("nodes", &rig.name, is_ready).await;
    let config = json!({"metadata": {"name": "conf"}, "data": {"key": "one"}});
    rig.create("configmaps", config).await;
    let mount = json!({"volumeMounts": [{"name": "conf", "mountPath": "/conf"}]});
    let volume = json!({"spec": {"volumes": [{"name": "conf", "configMap": {"name": "conf"}}]}});
    let never = json!({"spec": {"restartPolicy": "Never"}});
    for (name, script, container, patch) in [
        ("steady", WAITER, &mount, &volume),
        ("again", WAITER, &mount, &volume),
        ("once", WAITER, &json!({}), &never),
        ("ends", WAITER, &json!({}), &never),
        ("done", "echo up", &json!({}), &never),
        ("crashing", "exit 3", &json!({}), &json!({})),
    ] {
        rig.script(name, script, container.clone(), patch.clone())
            .await;
    }
    for pod in SURVIVORS.into_iter().chain(["ends"]) {
        rig.wait("pods", pod, is_ready).await;
        shell_of(rig, pod).await;
    }
    rig.wait("pods", "done", |pod| phase(pod) == "Succeeded")
        .await;
    rig.wait("pods", "crashing", |pod| restarts(pod) >= 2).await;
}

fn container(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

fn restarts(pod: &Value) -> u64 {
    container(pod)["restartCount"].as_u64().unwrap_or(0)
}

fn last_exit(pod: &Value) -> &Value {
    &container(pod)["lastState"]["terminated"]
}

async fn status_of(rig: &Rig, pod: &str) -> Value {
    container(&rig.get("pods", pod).await).clone()
}

/// A field of `/proc/PID/status`.
fn process_field(pid: i32, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.trim().to_owned())
}

fn parent_of(pid: i32) -> Option<i32> {
    process_field(pid, "PPid:")?.parse().ok()
}

/// The shell of a pod that runs [`WAITER`], once it has set its traps and started its child.
async fn shell_of(rig: &Rig, pod: &str) -> i32 {
    let is_sleep = |pid: &i32| process_field(*pid, "Name:").as_deref() == Some("sleep");
    eventually(async || {
        let child = rig.pod_processes(pod).into_iter().find(is_sleep);
        child.and_then(parent_of).ok_or(format!("{pod} to sleep"))
    })
    .await
}

async fn supervisor_of(rig: &Rig, pod: &str) -> i32 {
    let uid = uid_of(&rig.get("pods", pod).await).to_owned();
    let supervisors = processes_with("pod-supervisor");
    let mut own = processes_with(&rig.state().join("pods").join(uid).display().to_string());
    own.retain(|pid| supervisors.contains(pid));
    assert_eq!(own.len(), 1, "the supervisors of {pod}");
    own[0]
}

async fn logs_and_exec_work(rig: &Rig) {
    for pod in ["steady", "done"] {
        assert_eq!(rig.kubectl(&format!("logs {pod}")).await.ok(), "up\n");
    }
    let output = rig
        .kubectl("exec steady -- sh -c 'echo $TEST_POD; exit 5'")
        .await;
    assert_eq!(output.stdout.trim(), rig.mark("steady"));
    assert_eq!(output.code, 5);
}

async fn port_forward_works(rig: &Rig) {
    // The pod shares this machine's network, so the test's server stands in for one of its own.
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = server.local_addr().unwrap().port();
    let mut kubectl = rig
        .kubectl_command(&format!("port-forward --address 127.0.0.1 steady :{port}"))
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(kubectl.stdout.take().unwrap()).lines();
    let exchange = async {
        let announcement = lines.next_line().await.unwrap().unwrap();
        let address = announcement.split(' ').nth(2).unwrap();
        let mut client = TcpStream::connect(address).await.unwrap();
        client.write_u8(1).await.unwrap();
        let (mut served, _) = server.accept().await.unwrap();
        assert_eq!(served.read_u8().await.unwrap(), 1);
        served.write_u8(2).await.unwrap();
        assert_eq!(client.read_u8().await.unwrap(), 2);
    };
    timeout(PATIENCE, exchange).await.unwrap();
}

async fn stats_work(rig: &Rig) {
    let node = rig.get("nodes", &rig.name).await;
    let port = &node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"];
    let kubeconfig = rig.kubeconfig_with("kubelet", |config| {
        config["clusters"][0]["cluster"]["server"] = json!(format!("https://127.0.0.1:{port}"));
    });
    let kubelet = control_plane::client(&kubeconfig).await.unwrap();
    eventually(async || {
        let request = http::Request::get("/stats/summary").body(Vec::new());
        let summary: Value = kubelet.request(request.unwrap()).await.unwrap();
        let uses_memory = |pod: &Value| {
            let bytes = &pod["containers"][0]["memory"]["workingSetBytes"];
            pod["podRef"]["name"] == "steady" && bytes.as_u64() > Some(0)
        };
        if items(&summary["pods"]).iter().any(uses_memory) {
            return Ok(());
        }
        Err(format!("no memory of the pod in {summary}"))
    })
    .await;
}

async fn config_in(rig: &Rig, pod: &str) -> String {
    let line = format!("exec {pod} -- sh -c 'cat $FARNODE_ROOT/conf/key'");
    rig.kubectl(&line).await.ok()
}

async fn a_volume_follows_its_config_map(rig: &Rig) {
    assert_eq!(config_in(rig, "steady").await, "one");
    rig.patch("configmaps", "conf", json!({"data": {"key": "two"}}))
        .await;
    for pod in ["steady", "again"] {
        until("the volume to change", async || {
            config_in(rig, pod).await == "two"
        })
        .await;
    }
}

async fn the_crash_loop_goes_on(rig: &Rig) {
    let before = restarts(&rig.get("pods", "crashing").await);
    assert!(before >= 2);
    let pod = rig
        .wait("pods", "crashing", |pod| restarts(pod) >= before + 2)
        .await;
    assert_eq!(last_exit(&pod)["exitCode"], 3);
}

async fn the_old_supervisor_restarts_through_the_installed_init(rig: &Rig) {
    let old_shell = shell_of(rig, "steady").await;
    assert!(!runs_installed_version(rig, parent_of(old_shell).unwrap()));
    signal(old_shell, Signal::USR1);
    let pod = rig
        .wait("pods", "steady", |pod| is_ready(pod) && restarts(pod) == 1)
        .await;
    assert_eq!(last_exit(&pod)["exitCode"], 7);

    let init = parent_of(shell_of(rig, "steady").await).unwrap();
    assert!(runs_installed_version(rig, init));
    assert!(!runs_installed_version(
        rig,
        supervisor_of(rig, "steady").await
    ));
    assert_eq!(config_in(rig, "steady").await, "two");
    assert_eq!(rig.kubectl("logs steady --previous").await.ok(), "up\n");
}

async fn a_new_image_restarts_the_container(rig: &Rig) {
    rig.kubectl("set image pod/steady main=other").await.ok();
    let pod = rig
        .wait("pods", "steady", |pod| is_ready(pod) && restarts(pod) == 2)
        .await;
    assert_eq!(container(&pod)["image"], "other");
    assert_eq!(last_exit(&pod)["exitCode"], 42);
}

async fn a_deletion_is_graceful(rig: &Rig) {
    shell_of(rig, "steady").await;
    let supervisor = supervisor_of(rig, "steady").await;
    assert!(!runs_installed_version(rig, supervisor));
    let history = rig.history("pods", "metadata.name=steady").await;
    rig.delete("pods", "steady", Some(600)).await;
    let last = history.wait(|pod| pod["deleted"] == true).await;
    assert_eq!(container(&last)["state"]["terminated"]["exitCode"], 42);
    let dir = rig.state().join("pods").join(uid_of(&last));
    until("nothing of the pod to be left", async || {
        !dir.exists() && !processes_with("pod-supervisor").contains(&supervisor)
    })
    .await;
    assert_eq!(rig.pod_processes("steady"), [0; 0]);
}

async fn killed_supervisors_are_resumed(rig: &Rig) {
    for pod in ["once", "again"] {
        let supervisor = supervisor_of(rig, pod).await;
        assert!(!runs_installed_version(rig, supervisor));
        signal(supervisor, Signal::KILL);
    }
    let once = rig.wait("pods", "once", |pod| phase(pod) == "Failed").await;
    assert_eq!(
        container(&once)["state"]["terminated"]["reason"],
        "ContainerStatusUnknown"
    );
    rig.wait("pods", "again", |pod| is_ready(pod) && restarts(pod) == 1)
        .await;
    assert!(runs_installed_version(
        rig,
        supervisor_of(rig, "again").await
    ));
    assert_eq!(config_in(rig, "again").await, "two");
    until("one shell and its child to be all that runs", async || {
        rig.pod_processes("once").is_empty() && rig.pod_processes("again").len() == 2
    })
    .await;
}
