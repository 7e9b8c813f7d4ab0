//! `farnode conformance` against the providers that ship with it.

use crate::harness::*;

/// Runs it, and restarts the provider whenever it asks.
async fn check(rig: &Rig, flags: &str) -> String {
    let request = rig.dir.join("restart");
    let socket = rig.socket(&rig.name);
    let restart = format!(
        "touch {0}; while [ -e {0} ]; do sleep 0.05; done",
        request.display()
    );
    let line = format!(
        "conformance {socket} --restart-command '{restart}' --timeout 100s --start-timeout 100s {flags}"
    );
    let restarter = async {
        loop {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            if request.exists() {
                rig.restart(&rig.name);
                std::fs::remove_file(&request).unwrap();
            }
        }
    };
    rig.serving(&rig.name).await;
    let mut command = tokio::process::Command::new(FARNODE);
    let output = tokio::select! {
        output = command.args(words(&line)).kill_on_drop(true).output() => output.unwrap(),
        () = restarter => unreachable!(),
    };
    let report = String::from_utf8_lossy(&output.stdout).into_owned();
    let faults: Vec<_> = report
        .lines()
        .filter(|line| !line.starts_with("ok") && !line.starts_with("skip"))
        .collect();
    assert!(
        output.status.success() && report.contains(" 0 warned"),
        "{}{}",
        String::from_utf8_lossy(&output.stderr),
        faults.join(" | ")
    );
    report
}

fn skipped(report: &str) -> Vec<&str> {
    report
        .lines()
        .filter_map(|line| line.strip_prefix("skip ")?.split(':').next())
        .collect()
}

#[tokio::test]
async fn the_sim_provider_passes() {
    let rig = Rig::new("conf-sim").await;
    rig.start("conf-sim", "provider sim");
    let junit = rig.dir.join("junit.xml");
    let report = check(&rig, &format!("--junit {}", junit.display())).await;
    assert!(
        report.lines().filter(|line| line.starts_with("ok")).count() >= 40,
        "{report}"
    );
    let xml = std::fs::read_to_string(junit).unwrap();
    let names = farnode("conformance --list").await.ok();
    assert_eq!(xml.matches("<testcase ").count(), names.lines().count());
    assert_eq!(xml.matches("<skipped ").count(), skipped(&report).len());

    let socket = rig.socket("conf-sim");
    let idle = farnode(&format!(
        "conformance {socket} --only ' Restart-Keeps-Nodes' --restart-command true --timeout 1s"
    ))
    .await;
    assert!(
        idle.fails_with("1 of the checks")
            .stdout
            .contains("restarted nothing")
    );
    farnode(&format!("conformance {socket} --only nonsense"))
        .await
        .fails_with("no check is named \"nonsense\"");
    farnode(&format!(
        "conformance {} --timeout 1s",
        rig.socket("absent")
    ))
    .await
    .fails_with("cannot connect");
}

#[tokio::test]
async fn the_process_provider_passes_and_is_left_empty() {
    let rig = Rig::new("conf-proc").await;
    rig.process_provider("");
    let report = check(&rig, "").await;
    let lacking = |name: &&str| {
        [
            "undeclared",
            "objects",
            "fencing-objects",
            "dns",
            "image-pull",
            "own-environment",
        ]
        .iter()
        .any(|word| name.starts_with(word))
    };
    assert!(skipped(&report).iter().all(lacking), "{report}");
    assert_eq!(
        std::fs::read_dir(rig.state().join("pods")).unwrap().count(),
        0
    );
}

#[tokio::test]
async fn the_cluster_provider_passes_and_leaves_nothing_in_the_remote() {
    let pair = Pair::new("conf-far").await;
    pair.remote.process_provider("");
    pair.remote.services(
        &["conf-far"],
        &format!("--disable-taint {}", kubelet_flags_in(&REMOTE)),
        "",
    );
    pair.remote.wait("nodes", "conf-far", is_ready).await;
    pair.provider("");
    let report = check(&pair.home, "--namespace conf-far").await;
    assert!(skipped(&report).len() < 18, "{report}");
    pair.wait_until_clean().await;
}

#[tokio::test]
async fn an_interrupted_run_removes_its_pods() {
    let rig = Rig::new("conf-stop").await;
    let mock = rig.mock("conf-stop").await;
    // Its pods never end by themselves, so the check for an exit code waits.
    let line = format!(
        "conformance {} --timeout 1h --start-timeout 1h",
        rig.socket("conf-stop")
    );
    let mut command = std::process::Command::new(FARNODE);
    command.args(words(&line));
    rig.adopt("run", command);
    until("several pods", async || {
        mock.ledger.pods_on("conf-stop").len() > 2
    })
    .await;
    signal(rig.pid("run"), rustix::process::Signal::TERM);
    let exit = eventually(async || {
        rig.process("run", |run| run.exited())
            .ok_or("it runs".to_owned())
    })
    .await;
    assert!(
        exit.code() == Some(1) && rig.log("run").contains("interrupted"),
        "{}",
        rig.log("run")
    );
    assert_eq!(mock.ledger.pods_on("conf-stop"), []);
}
