//! A provider that cannot work says why.

use std::{
    fs,
    os::unix::fs::{chown, symlink},
    process::Command,
};

use super::{site::ACCOUNT, *};

/// Asserts that the provider ends with one line that has each of the words.
async fn assert_refuses_to_start(mut provider: Command, words: &[&str]) {
    provider.env("FARNODE_LOG_LEVEL", "warn");
    let output = run(&mut provider.into()).await;
    assert_eq!(output.code, 1, "{output:?}");
    assert_eq!(output.stderr.lines().count(), 1, "{output:?}");
    for word in words {
        assert_contains(&output.stderr, word);
    }
}

/// A `PATH` that has all of the site's programs but one.
fn path_without(rig: &SlurmRig, missing: &str) -> String {
    let dir = rig.site.dir.join(format!("without-{missing}"));
    fs::create_dir_all(&dir).unwrap();
    let wrappers = fs::read_dir(rig.site.dir.join("bin")).unwrap();
    let programs = wrappers.map(|entry| entry.unwrap().path());
    for program in programs.chain([rig.site.dir.join("opt/apptainer/bin/apptainer")]) {
        if !program.ends_with(missing) {
            symlink(&program, dir.join(program.file_name().unwrap())).unwrap();
        }
    }
    format!("{}:/usr/bin:/bin", dir.display())
}

#[tokio::test]
async fn a_missing_program_an_unknown_partition_or_a_state_directory_in_memory_is_one_error() {
    needs_root!();
    let mut rig = SlurmRig::new("errors", "").await;
    for missing in ["sbatch", "scancel", "sinfo", "squeue", "srun", "apptainer"] {
        let mut provider = rig.provider("");
        provider.env("PATH", path_without(&rig, missing));
        assert_refuses_to_start(provider, &[missing]).await;
    }

    // The error lists the partitions that there are.
    let provider = rig.provider("--partition cpu --partition gpus");
    assert_refuses_to_start(provider, &["gpus", "Both_Kinds"]).await;

    let flags = format!("--host-path {}", rig.site.dir.display());
    assert_refuses_to_start(rig.provider(&flags), &["--host-path"]).await;

    rig.state = rig.site.dir.join("memory/state");
    let words = [rig.state.to_str().unwrap(), "compute nodes"];
    assert_refuses_to_start(rig.provider(""), &words).await;
}

#[tokio::test]
async fn a_partition_that_has_a_live_pod_cannot_be_left_out() {
    needs_root!();
    let rig = SlurmRig::start("narrowed", "").await;
    rig.launch_ready(rig.noting("a", "hold").on(&rig.node("gpu")))
        .await;
    rig.kill_provider().await;
    let words = [&rig.node("gpu"), "--partition"];
    assert_refuses_to_start(rig.provider("--partition cpu"), &words).await;

    rig.revive_provider().await;
    rig.release("a");
    rig.ends_as("a", "Succeeded").await;
}

#[tokio::test]
async fn the_first_pod_says_that_compute_nodes_cannot_see_farnode() {
    needs_root!();
    let rig = SlurmRig::new("unreached", "").await;
    // This is on the login node's own disk.
    let farnode = rig.dir.join("farnode");
    fs::hard_link(rig.site.dir.join("bin/farnode"), &farnode).unwrap();
    let path = format!("{}:{}", rig.dir.display(), rig.site.path());
    let mut provider = rig.provider("");
    provider.env("PATH", path);
    rig.serve(provider, "").await;

    rig.launch(Pod::idle("a")).await;
    let pod = rig.ends_as("a", "Failed").await;
    assert_failed(&pod, "JobFailed");
    assert_contains(message(&pod), farnode.to_str().unwrap());
}

#[tokio::test]
async fn the_first_pod_says_that_compute_nodes_cannot_see_the_state_directory() {
    needs_root!();
    let mut rig = SlurmRig::new("unshared", "").await;
    // This is on the login node's own disk.
    rig.state = rig.dir.join("local");
    fs::create_dir(&rig.state).unwrap();
    chown(&rig.state, Some(ACCOUNT), Some(ACCOUNT)).unwrap();
    rig.serve(rig.provider(""), "").await;

    let uid = rig.launch(Pod::idle("a")).await;
    let pod = rig.ends_as("a", "Failed").await;
    assert_failed(&pod, "JobFailed");
    assert_contains(message(&pod), rig.state.to_str().unwrap());
    assert_contains(message(&pod), "compute node");
    assert_eq!(rig.submissions_of(&uid), 1);

    // If this one failed, a Deployment would replace it without end.
    let uid = rig.launch(Pod::idle("b").restart("Always")).await;
    until("a second job", async || rig.submissions_of(&uid) >= 2).await;
    let pod = rig.shows("b", "Submitting", "compute node").await;
    assert_eq!(phase(&pod), "Pending");
}
