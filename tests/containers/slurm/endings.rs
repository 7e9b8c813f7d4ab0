//! What a pod shows while its job waits, and when something other than its containers ends it.

use jiff::Timestamp;
use rustix::process::Signal;

use super::*;

/// It ends well when it is asked to, as a server does.
const OBLIGING: &str = "trap 'exit 0' TERM; note up; sleep 600 & wait";

/// Launches the pod, and returns its job's ID once its script has noted `up` and it is ready.
async fn running(rig: &SlurmRig, pod: Pod) -> String {
    let name = pod.name.clone();
    let pod = rig.launch_ready(pod).await;
    rig.has_noted(&name, "up").await;
    rig.job_in(uid_of(&pod), "RUNNING").await
}

#[tokio::test]
async fn describe_shows_the_job_why_it_waits_and_when_it_should_start() {
    needs_root!();
    let rig = SlurmRig::start("queued", "").await;
    let blocker = rig.occupy_gpu_machine("gpu").await;
    let on_gpu = |name| {
        let script = "note ran; echo $SLURM_JOB_ID $SLURM_JOB_NAME $SLURM_JOB_NODELIST";
        rig.noting(name, script).on(&rig.node("gpu"))
    };
    let uid = rig.launch(on_gpu("waits")).await;
    let id = rig.job_in(&uid, "PENDING").await;
    let show_start = format!("TZ=UTC SLURM_TIME_FORMAT=%H:%M slurm squeue -h -j {id} -o %S");
    let minute = eventually(async || match rig.login_shell(&show_start).await.ok() {
        start if start.contains(':') => Ok(start),
        start => Err(format!("the expected start is {start}")),
    })
    .await;
    let pod = rig.shows("waits", "Queued", minute.trim()).await;
    assert_eq!(phase(&pod), "Pending");
    rig.event_saying("waits", "JobSubmitted", &id).await;
    let described = rig.kubectl("describe pod waits").await.ok();
    for words in ["Queued", &format!("ob {id}"), "Resources", minute.trim()] {
        assert_contains(&described, words);
    }

    // A job that waits is cancelled with its pod, and a pod fails with its job.
    let deleted = rig.launch(on_gpu("deleted").grace(3600)).await;
    let cancelled = rig.launch(on_gpu("cancelled")).await;
    rig.shows("deleted", "Queued", "").await;
    rig.remove("deleted").await;
    rig.job_in(&deleted, "CANCELLED").await;
    rig.shows("cancelled", "Queued", "").await;
    let cancelled_job = rig.job_in(&cancelled, "PENDING").await;
    rig.slurm(&format!("scancel {cancelled_job}")).await;
    assert_disrupted(&rig.ends_as("cancelled", "Failed").await, "JobCancelled");

    rig.slurm(&format!("scancel {blocker}")).await;
    let name = &rig.job_fields(&id).await["JobName"];
    assert_eq!(rig.outcome("waits").await, format!("{id} {name} n2"));
    rig.event_saying("waits", "JobStarted", &id).await;
    let pod = rig.ends_as("waits", "Succeeded").await;
    let container_id = text(&main_status(&pod)["containerID"]);
    assert_contains(container_id, &format!("slurm://{id}/main-"));
    assert_eq!(pod["status"]["reason"], Value::Null);
    for (name, uid) in [("deleted", deleted), ("cancelled", cancelled)] {
        assert_eq!(rig.ended_jobs_of(&uid).await.len(), 1);
        assert!(rig.site.noted(name).is_empty());
    }
}

async fn somebody_runs_scancel(rig: &SlurmRig) {
    // Neither the exit code 0 nor the restart policy hides that the job was cancelled.
    let deaf = "trap '' TERM; note up; sleep 600";
    let cancel = async |pod: Pod| {
        let name = pod.name.clone();
        let id = running(rig, pod).await;
        rig.slurm(&format!("scancel {id}")).await;
        assert_disrupted(&rig.ends_as(&name, "Failed").await, "JobCancelled");
        assert_eq!(rig.site.noted(&name), ["up"]);
    };
    let pods = [
        rig.noting("obliging", OBLIGING),
        rig.noting("restarting", OBLIGING).restart("Always"),
        rig.noting("deaf", deaf).grace(3600),
    ];
    join_all(pods.map(cancel)).await;
}

async fn somebody_sends_the_job_sigterm(rig: &SlurmRig) {
    let id = running(rig, rig.noting("signalled", OBLIGING)).await;
    rig.slurm(&format!("scancel --batch --signal=TERM {id}"))
        .await;
    assert_disrupted(&rig.ends_as("signalled", "Failed").await, "JobCancelled");
}

async fn a_deleted_pods_job_is_cancelled_if_it_does_not_end(rig: &SlurmRig) {
    let pod = rig.launch_ready(Pod::idle("stuck")).await;
    signal(rig.supervisor(uid_of(&pod)), Signal::STOP);
    rig.remove("stuck").await;
    rig.job_in(uid_of(&pod), "CANCELLED").await;
}

async fn a_job_of_a_higher_tier_takes_the_machine(rig: &SlurmRig) {
    running(rig, rig.noting("preempted", OBLIGING).on(&rig.node("gpu"))).await;
    rig.occupy_gpu_machine("urgent").await;
    assert_disrupted(&rig.ends_as("preempted", "Failed").await, "Preempted");
}

async fn a_suspended_jobs_containers_are_unready(rig: &SlurmRig) {
    let id = running(rig, rig.noting("suspended", "note up; hold")).await;
    rig.slurm(&format!("scontrol suspend {id}")).await;
    rig.event("suspended", "JobSuspended").await;
    rig.wait("pods", "suspended", |pod| !is_ready(pod)).await;
    // By then it has missed more than three heartbeats.
    rig.rounds(10).await;
    assert_eq!(phase(&rig.get("pods", "suspended").await), "Running");

    rig.slurm(&format!("scontrol resume {id}")).await;
    rig.wait("pods", "suspended", is_ready).await;
    rig.release("suspended");
    rig.ends_as("suspended", "Succeeded").await;
}

#[tokio::test]
async fn scancel_and_preemption_are_disruptions_and_suspension_ends_nothing() {
    needs_root!();
    let rig = SlurmRig::start("disrupted", "").await;
    join_all([
        somebody_runs_scancel(&rig).boxed_local(),
        somebody_sends_the_job_sigterm(&rig).boxed_local(),
        a_job_of_a_higher_tier_takes_the_machine(&rig).boxed_local(),
        a_suspended_jobs_containers_are_unready(&rig).boxed_local(),
    ])
    .await;
}

#[tokio::test]
async fn a_job_that_leaves_no_result_is_explained_by_what_slurm_says() {
    needs_root!();
    let rig = SlurmRig::start("resultless", "").await;
    let names = ["greedy", "lost", "crashed"];
    let pods = join_all(names.map(|name| rig.launch_ready(Pod::idle(name)))).await;
    let [greedy, lost] = [uid_of(&pods[0]), uid_of(&pods[1])];
    // Slurm says OUT_OF_MEMORY only with cgroups, and forgets a job only after minutes.
    let rewrite = format!("s/{greedy}|FAILED/{greedy}|OUT_OF_MEMORY/; /{lost}/d");
    let script = format!("jobs=$(\"$@\") && echo \"$jobs\" | sed '{rewrite}'");
    rig.site.inject("squeue", &script);

    // A job that is not listed, but still writes its heartbeat, is not lost.
    rig.rounds(10).await;
    assert!(is_ready(&rig.get("pods", "lost").await));

    for pod in &pods {
        signal(rig.supervisor(uid_of(pod)), Signal::KILL);
    }
    let pod = rig.ends_as("greedy", "Failed").await;
    assert_eq!(main_ending(&pod)["reason"], "OOMKilled");
    assert_eq!(main_ending(&pod)["exitCode"], 137);
    assert!(!is_disrupted(&pod));
    assert_disrupted(&rig.ends_as("lost", "Failed").await, "JobLost");
    let pod = rig.ends_as("crashed", "Failed").await;
    assert_failed(&pod, "JobFailed");
    assert_ne!(main_ending(&pod)["exitCode"], 0);
    assert_eq!(rig.site.calls("sbatch").len(), 3);
}

/// Slurm's shortest limit is a minute.
async fn the_time_limit_comes(rig: &SlurmRig) {
    let pod = rig
        .slow_to_stop("limited")
        .annotation(&option("time-limit"), "1m")
        .restart("Always")
        .grace(20);
    let uid = rig.launch(pod).await;
    let pod = rig.ends_as("limited", "Failed").await;
    assert_failed(&pod, "DeadlineExceeded");
    rig.assert_stopped_gently(&pod);
    rig.event("limited", "JobTimeLimit").await;

    // Slurm may warn a job a minute early, but the pod is stopped only after 35 s, and takes 6 s.
    let id = &rig.ended_jobs_of(&uid).await[0].id;
    let show_start = format!("SLURM_TIME_FORMAT=%s slurm squeue -h -t all -j {id} -o %S");
    let started = rig.login_shell(&show_start).await.ok();
    let started: i64 = started.trim().parse().unwrap();
    let finished: Timestamp = text(&main_ending(&pod)["finishedAt"]).parse().unwrap();
    assert!(finished.as_second() - started >= 40, "{}", pod["status"]);
}

async fn a_partition_gives_preempted_jobs_time(rig: &SlurmRig) {
    rig.slurm("scontrol update partition=gpu gracetime=30")
        .await;
    let pod = rig.slow_to_stop("preempted").on(&rig.node("gpu")).grace(20);
    running(rig, pod).await;
    rig.occupy_gpu_machine("urgent").await;
    let pod = rig.ends_as("preempted", "Failed").await;
    assert_disrupted(&pod, "Preempted");
    rig.assert_stopped_gently(&pod);
}

async fn the_pods_own_deadline_comes(rig: &SlurmRig) {
    let pod = Pod::idle("deadline").spec(json!({"activeDeadlineSeconds": 10}));
    let uid = rig.launch(pod).await;
    assert_failed(&rig.ends_as("deadline", "Failed").await, "DeadlineExceeded");
    rig.ended_jobs_of(&uid).await;
}

/// Each of these waits for a long timer, so they share a test.
#[tokio::test]
async fn the_time_limit_and_a_preemption_with_notice_give_a_pod_its_hook_and_its_grace() {
    needs_root!();
    // Without this, Slurm tells a batch script nothing until the partition's grace is over.
    let rig = SlurmRig::new("limit", "SlurmctldParameters=preempt_send_user_signal").await;
    rig.serve(rig.provider(""), "").await;
    join_all([
        the_time_limit_comes(&rig).boxed_local(),
        a_partition_gives_preempted_jobs_time(&rig).boxed_local(),
        the_pods_own_deadline_comes(&rig).boxed_local(),
        a_deleted_pods_job_is_cancelled_if_it_does_not_end(&rig).boxed_local(),
    ])
    .await;
}

#[tokio::test]
async fn a_deleted_pods_job_is_cancelled_although_the_provider_restarts_first() {
    needs_root!();
    let rig = SlurmRig::start("forgotten", "").await;
    rig.occupy_gpu_machine("gpu").await;
    let uid = rig.launch(Pod::idle("a").on(&rig.node("gpu"))).await;
    rig.shows("a", "Queued", "Resources").await;
    rig.site.inject("scancel", "exit 1");
    rig.remove("a").await;
    let dir = rig.state.join("pods").join(&uid);
    until("the pod's files to go", async || !dir.exists()).await;

    rig.kill_provider().await;
    rig.job_in(&uid, "PENDING").await;
    rig.site.mend("scancel");
    rig.revive_provider().await;
    rig.job_in(&uid, "CANCELLED").await;
}
