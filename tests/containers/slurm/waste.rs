//! A pod that cannot run costs the account nothing, and waits until it can.

use std::fs;

use super::*;

async fn a_missing_host_path_holds_the_job_back(rig: &SlurmRig) {
    let path = rig.site.data().join("later");
    let volume = json!({"hostPath": {"path": path, "type": "Directory"}});
    let uid = rig
        .launch(Pod::shell("unmounted", "true").data_volume(volume))
        .await;
    rig.shows("unmounted", "FailedMount", "later").await;
    assert_eq!(rig.submissions_of(&uid), 0);
    fs::create_dir(path).unwrap();
    rig.ends_as("unmounted", "Succeeded").await;
}

async fn a_missing_config_map_holds_the_job_back(rig: &SlurmRig) {
    let source = json!({"envFrom": [{"configMapRef": {"name": "later"}}]});
    let uid = rig
        .launch(Pod::shell("unset", "true").container(source))
        .await;
    rig.shows("unset", "CreateContainerConfigError", "later")
        .await;
    assert_eq!(rig.submissions_of(&uid), 0);
    rig.kubectl("create configmap later").await.ok();
    rig.ends_as("unset", "Succeeded").await;
}

async fn a_rejected_pod_that_always_restarts_waits_and_is_not_replaced(rig: &SlurmRig) {
    let pod = Pod::idle("kept")
        .restart("Always")
        .annotation(&option("constraint"), "typo");
    let uid = rig.launch(pod).await;
    until("a second attempt", async || rig.submissions_of(&uid) >= 2).await;
    let pod = rig.shows("kept", "JobRejected", "Invalid feature").await;
    assert_eq!(phase(&pod), "Pending");

    let line = format!("annotate pod kept {}-", option("constraint"));
    rig.kubectl(&line).await.ok();
    rig.wait("pods", "kept", is_ready).await;
}

#[tokio::test]
async fn no_job_runs_for_a_pod_that_could_not_start() {
    needs_root!();
    let rig = SlurmRig::start("waste", "").await;
    tokio::join!(
        a_missing_host_path_holds_the_job_back(&rig),
        a_missing_config_map_holds_the_job_back(&rig),
        a_rejected_pod_that_always_restarts_waits_and_is_not_replaced(&rig),
    );
}

#[tokio::test]
async fn files_that_the_site_has_purged_are_made_again_for_a_pod_that_restarts() {
    needs_root!();
    let rig = SlurmRig::start("purged", "").await;
    let script = "note run; [ `wc -l < /data/purged` = 2 ] && exit
        until [ -e /data/go ]; do sleep 0.1; done; exit 1";
    rig.launch(rig.noting("purged", script).restart("OnFailure"))
        .await;
    rig.has_noted("purged", "run").await;

    for entry in fs::read_dir(rig.state.join("images")).unwrap() {
        fs::remove_file(entry.unwrap().path()).unwrap();
    }
    fs::remove_file(rig.state.join("job.sh")).unwrap();
    fs::write(rig.site.data().join("go"), "").unwrap();
    let pod = rig.ends_as("purged", "Succeeded").await;
    assert_eq!(main_status(&pod)["restartCount"], 1);
    assert_eq!(rig.run(Pod::shell("next", "echo ran")).await, "ran");
}
