//! `kubectl debug`.

use super::*;

/// Prints how many processes have the word in their command line. The pattern matches no `grep`.
const COUNT_SLEEPERS: &str = "cat /proc/[0-9]*/cmdline | tr '\\0' ' ' | grep -c 'sleep 6[0]0'";

/// Runs a script in a new ephemeral container, and returns what it has printed.
async fn debug(rig: &Rig, pod: &str, name: &str, flags: &str, script: &str) -> String {
    let line = format!("debug {pod} -c {name} --image=busybox:1.37 {flags} -- sh -c");
    run(rig.kubectl_command(&line).arg(script)).await.ok();
    let has_ended = |pod: &Value| status_of(pod, name)["state"]["terminated"].is_object();
    rig.wait("pods", pod, has_ended).await;
    rig.kubectl(&format!("logs {pod} -c {name}")).await.ok()
}

pub async fn a_shell_joins_a_running_pod(rig: &Rig) {
    rig.launch_ready(Pod::idle("debugged").restart("Always"))
        .await;
    let apart = debug(
        rig,
        "debugged",
        "apart",
        "--profile=general",
        COUNT_SLEEPERS,
    )
    .await;
    assert_eq!(apart, "0\n");
    let flags = "--profile=general --target=main";
    assert_eq!(
        debug(rig, "debugged", "inside", flags, COUNT_SLEEPERS).await,
        "1\n"
    );

    let line = format!("debug debugged -it -c shell --image=busybox:1.37 {flags} -- sh");
    let mut terminal = Terminal::run(rig.kubectl_command(&line));
    terminal.expect("If you don't see a command prompt").await;
    terminal.type_in("setsid sleep 601 & echo $((6 * 7)) on $(hostname)\r");
    terminal.expect("42 on debugged").await;
    assert_eq!(
        rig.kubectl("exec debugged -c shell -- echo in").await.ok(),
        "in\n"
    );
    let count_left = COUNT_SLEEPERS.replace("]0", "]1");
    rig.prints("debugged", &count_left, "1").await;
    terminal.type_in("exit 3\r");
    terminal.exit_code().await;

    let has_ended = |pod: &Value| status_of(pod, "shell")["state"]["terminated"]["exitCode"] == 3;
    let pod = rig.wait("pods", "debugged", has_ended).await;
    assert!(is_ready(&pod));
    for name in ["main", "apart", "inside", "shell"] {
        assert_eq!(status_of(&pod, name)["restartCount"], 0);
    }
    // What the shell left in the background has ended with it.
    let left = rig.exec("debugged", &count_left).await;
    assert_eq!(left.stdout, "0\n");
}

pub async fn a_copy_shares_its_processes(rig: &Rig) {
    // A copy is placed by the scheduler.
    let placed = json!({
        "nodeSelector": {"kubernetes.io/hostname": rig.name},
        "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}],
    });
    rig.launch_ready(Pod::idle("original").spec(placed)).await;
    let line =
        "debug original --copy-to=copy -c look --image=busybox:1.37 --profile=general -- sh -c";
    let script = format!("until {COUNT_SLEEPERS} > /dev/null; do sleep 0.1; done; echo seen");
    run(rig.kubectl_command(line).arg(script)).await.ok();
    let has_ended = |pod: &Value| status_of(pod, "look")["state"]["terminated"].is_object();
    rig.wait("pods", "copy", has_ended).await;
    assert_eq!(rig.kubectl("logs copy -c look").await.ok(), "seen\n");
}

pub async fn a_refused_container_ends_alone(rig: &Rig) {
    rig.launch_ready(Pod::idle("guarded")).await;
    let line = "debug guarded -c root --image=busybox:1.37 --profile=sysadmin -- true";
    rig.kubectl(line).await.ok();
    let ending = |pod: &Value| status_of(pod, "root")["state"]["terminated"].clone();
    let pod = rig
        .wait("pods", "guarded", |pod| ending(pod).is_object())
        .await;
    assert_contains(text(&ending(&pod)["message"]), "privileged");
    assert_eq!(
        debug(rig, "guarded", "next", "--profile=general", "echo ran").await,
        "ran\n"
    );
}
