//! A pod fills the disk that the process provider keeps its state on.

use std::{fs, path::PathBuf, process::Command};

use farnode_dev::programs;

use crate::harness::*;

/// Starts the provider with a small file system of its own, and returns a path to its state there.
async fn provider_on_a_small_disk(rig: &Rig) -> PathBuf {
    let disk = rig.dir.join("disk");
    fs::create_dir(&disk).unwrap();
    let name = &rig.name;
    let flags = format!(
        "--node {name} --state-dir {} --sandbox none",
        disk.display()
    );
    let provider = rig.command(name, &format!("provider process {flags}"));

    // With a PID namespace, the pods end when the test does.
    let mut confined = Command::new(program(programs::BUBBLEWRAP).await);
    confined
        .args(words(
            "--dev-bind / / --unshare-pid --proc /proc --die-with-parent",
        ))
        .args(["--size", "4194304", "--tmpfs"])
        .arg(&disk)
        .arg(provider.get_program())
        .args(provider.get_args());
    rig.adopt(name, confined);
    rig.serving(name).await;
    let views = processes_with(&flags).into_iter();
    let mut views = views.map(|pid| PathBuf::from(format!("/proc/{pid}/root{}", disk.display())));
    views.find(|view| view.join("version").exists()).unwrap()
}

#[tokio::test]
async fn pods_stop_and_go_while_the_disk_is_full_and_then_new_ones_start() {
    let rig = Rig::new("full-disk").await;
    let disk = provider_on_a_small_disk(&rig).await;
    rig.services(&["full-disk"], "", "");
    rig.wait("nodes", "full-disk", is_ready).await;

    let long_grace = json!({"spec": {"terminationGracePeriodSeconds": 600}});
    let polite = "trap 'exit 7' TERM; sleep 600 & wait";
    rig.script("polite", polite, json!({}), long_grace.clone())
        .await;
    let stubborn = rig
        .script("stubborn", "trap '' TERM; sleep 600", json!({}), long_grace)
        .await;
    let once = json!({"spec": {"restartPolicy": "Never"}});
    let cue = rig.dir.join("cue");
    let finishing = format!("until [ -e {} ]; do sleep 0.1; done", cue.display());
    rig.script("restarting", &finishing, json!({}), json!({}))
        .await;
    let probe = json!({"exec": {"command": ["test", "!", "-e", cue]}, "periodSeconds": 1, "timeoutSeconds": 60});
    rig.script(
        "unhealthy",
        "exec sleep 600",
        json!({"livenessProbe": probe}),
        json!({}),
    )
    .await;
    rig.script("finishing", &finishing, json!({}), once).await;
    rig.wait_all("pods", "", |pods| pods.iter().all(is_ready))
        .await;
    let history = rig.history("pods", "metadata.name=polite").await;

    // It takes every block that is freed, too.
    let filling = "while :; do head -c 8M /dev/zero >> $FARNODE_ROOT/data/f 2>&-; sleep 0.1; done";
    let mounts = json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    let volumes = json!({"spec": {"volumes": [{"name": "data", "emptyDir": {}}]}});
    rig.script("filler", filling, mounts, volumes).await;
    until("the disk to fill", async || {
        rustix::fs::statvfs(&disk).unwrap().f_bfree == 0
    })
    .await;

    // The grace is first long, and then cut short.
    rig.delete("pods", "stubborn", None).await;
    rig.event("stubborn", "Killing").await;
    fs::write(&cue, "").unwrap();
    rig.wait("pods", "finishing", |pod| phase(pod) == "Succeeded")
        .await;
    for name in ["restarting", "unhealthy"] {
        rig.wait("pods", name, |pod| {
            let waiting = &pod["status"]["containerStatuses"][0]["state"]["waiting"];
            !is_ready(pod) && text(&waiting["message"]).contains("No space left on device")
        })
        .await;
    }
    rig.delete("pods", "stubborn", Some(0)).await;
    until("the forced pod's data to go", async || {
        !disk.join("pods").join(&stubborn).exists()
    })
    .await;
    assert_eq!(rig.pod_processes("stubborn"), [0; 0]);

    rig.delete("pods", "polite", None).await;
    let ended = history.wait(|pod| phase(pod) == "Failed").await;
    let state = &ended["status"]["containerStatuses"][0]["state"];
    assert_eq!(state["terminated"]["exitCode"], 7);

    fs::remove_file(&cue).unwrap();
    rig.delete("pods", "filler", None).await;
    rig.wait("pods", "filler", Value::is_null).await;
    rig.round_trip().await;
    rig.wait("pods", "unhealthy", is_ready).await;
}
