//! Seven faults that can be read in the source of interLink's Slurm plug-in, each as a case.

use super::*;

#[tokio::test]
async fn fault_1_a_pod_that_is_applied_again_is_not_submitted_again() {
    needs_root!();
    let rig = SlurmRig::start("reapplied", "").await;
    let blocker = rig.occupy_gpu_machine("gpu").await;
    let item = json!({"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}});
    let pod = Pod::idle("a")
        .on(&rig.node("gpu"))
        .data_volume(json!({"downwardAPI": {"items": [item]}}));
    let uid = rig.launch(pod).await;
    rig.shows("a", "Queued", "").await;

    // A new sync applies every pod, and a new label is a new revision.
    rig.kill_provider().await;
    rig.restart("sync");
    rig.revive_provider().await;
    rig.kubectl("label pod a step=queued").await.ok();
    rig.rounds(2).await;
    rig.slurm(&format!("scancel {blocker}")).await;
    rig.prints("a", "cat /data/labels", "step=\"queued\"").await;
    rig.kubectl("label pod a --overwrite step=running")
        .await
        .ok();
    rig.prints("a", "cat /data/labels", "step=\"running\"")
        .await;
    assert_eq!(rig.submissions_of(&uid), 1);
}

#[tokio::test]
async fn fault_2_a_warning_of_sbatch_is_no_failure() {
    needs_root!();
    let rig = SlurmRig::start("warned", "").await;
    // Sites' submit plug-ins print such lines, and Slurm puts `error` before them.
    let script = "echo 'sbatch: error: your allocation is 90% used' >&2; exec \"$@\"";
    rig.site.inject("sbatch", script);
    let uid = rig.launch(rig.noting("a", "note ran")).await;
    rig.ends_as("a", "Succeeded").await;
    assert_eq!(rig.site.noted("a"), ["ran"]);
    assert_eq!(rig.submissions_of(&uid), 1);
}

#[tokio::test]
async fn fault_3_a_round_is_one_squeue_for_all_pods() {
    const ROUNDS: usize = 8;
    needs_root!();
    let rig = SlurmRig::start("rounds", "").await;
    rig.occupy_gpu_machine("gpu").await;
    let run_or_wait = async |number: usize| {
        rig.launch(Pod::idle(&format!("waits-{number}")).on(&rig.node("gpu")))
            .await;
        rig.launch_ready(Pod::idle(&format!("runs-{number}"))).await;
        rig.shows(&format!("waits-{number}"), "Queued", "").await;
    };
    join_all((0..3).map(run_or_wait)).await;

    let before = rig.site.calls("squeue").len();
    rig.rounds(ROUNDS).await;
    let calls = rig.site.calls("squeue").split_off(before);
    // One round is allowed for a call that was slow to start.
    let took = calls[ROUNDS].at - calls[0].at;
    assert!(took >= POLL_INTERVAL * (ROUNDS as u32 - 1), "{calls:#?}");
    for call in &calls {
        assert_eq!(call.arguments, calls[0].arguments);
    }
    assert_eq!(rig.site.calls("sinfo").len(), 1);
    assert_eq!(rig.site.calls("srun").len(), 0);
}

#[tokio::test]
async fn fault_4_neither_configuring_nor_node_fail_is_an_end_with_code_0() {
    needs_root!();
    let rig = SlurmRig::start("states", "").await;
    let blocker = rig.occupy_gpu_machine("gpu").await;
    let history = rig.history("pods", "").await;
    rig.launch(Pod::idle("a").on(&rig.node("gpu"))).await;
    rig.shows("a", "Queued", "").await;

    // A job is CONFIGURING while its machine boots. The other word is none that Slurm has yet.
    for state in ["CONFIGURING", "FUTURE_STATE"] {
        let script = format!("jobs=$(\"$@\") && echo \"$jobs\" | sed 's/PENDING/{state}/'");
        rig.site.inject("squeue", &script);
        rig.rounds(3).await;
    }
    rig.event_saying("a", "JobStateUnknown", "FUTURE_STATE")
        .await;
    rig.site.mend("squeue");
    rig.slurm(&format!("scancel {blocker}")).await;
    history.wait(is_ready).await;
    for pod in history.states() {
        assert!(main_ending(&pod).is_null(), "{}", pod["status"]);
    }

    rig.slurm("scontrol update nodename=n2 state=down reason=test")
        .await;
    let pod = rig.ends_as("a", "Failed").await;
    assert_disrupted(&pod, "NodeFailure");
    assert!(main_ending(&pod)["exitCode"].as_i64() > Some(0));
}

#[tokio::test]
async fn fault_5_exit_codes_are_the_containers_own() {
    needs_root!();
    let rig = SlurmRig::start("codes", "").await;
    let exits_with = async |code: u8| {
        let name = format!("exit-{code}");
        let script = format!("printf why > /dev/termination-log; exit {code}");
        rig.launch(Pod::shell(&name, &script)).await;
        let phase = if code == 0 { "Succeeded" } else { "Failed" };
        let pod = rig.ends_as(&name, phase).await;
        assert_eq!(main_ending(&pod)["exitCode"], code);
        assert_eq!(main_ending(&pod)["message"], "why");
        assert!(!is_disrupted(&pod));
    };
    // Apptainer itself fails with 255.
    join_all([0, 1, 3, 255].map(exits_with)).await;
}

#[tokio::test]
async fn fault_6_a_deletion_gives_a_pod_its_hook_and_its_grace() {
    needs_root!();
    let rig = SlurmRig::start("deleted", "").await;
    let history = rig.history("pods", "").await;
    let delete = async |pod: Pod| {
        let name = pod.name.clone();
        let uid = rig.launch(pod).await;
        rig.has_noted(&name, "up").await;
        rig.remove(&name).await;
        let is_last = |pod: &Value| name_of(pod) == name && pod["deleted"] == true;
        let last = history.wait(is_last).await;
        assert!(!is_disrupted(&last));
        rig.ended_jobs_of(&uid).await;
        last
    };

    let deaf = rig.noting("deaf", "trap '' TERM; note up; sleep 600");
    let pods = [rig.slow_to_stop("slow").grace(3600), deaf.grace(2)];
    let ended = join_all(pods.map(delete)).await;
    rig.assert_stopped_gently(&ended[0]);
    assert_eq!(main_ending(&ended[1])["exitCode"], 137);
    assert_eq!(rig.left_on_compute_node("cpu").await, "");
}

#[tokio::test]
async fn fault_7_a_job_is_never_requeued() {
    needs_root!();
    // Slurm would move a job of this partition to the other machine.
    let rig = SlurmRig::start("requeue", "--partition Both_Kinds").await;
    let pod = rig.noting("a", "note ran; hold");
    let uid = rig.launch(pod.on(&rig.node("both-kinds"))).await;
    rig.has_noted("a", "ran").await;
    let id = rig.job_in(&uid, "RUNNING").await;
    let requeue = format!("slurm scontrol requeue {id}");
    rig.login_shell(&requeue).await.fails_with("disabled");

    let machine = &rig.job_fields(&id).await["BatchHost"];
    let line = format!("scontrol update nodename={machine} state=down reason=test");
    rig.slurm(&line).await;
    assert_disrupted(&rig.ends_as("a", "Failed").await, "NodeFailure");
    let jobs = rig.ended_jobs_of(&uid).await;
    assert_eq!(
        Vec::from_iter(jobs.iter().map(|job| &job.state)),
        ["NODE_FAIL"]
    );
    assert_eq!(rig.site.noted("a"), ["ran"]);
}
