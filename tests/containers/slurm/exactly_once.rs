//! A pod runs once, whatever becomes of `sbatch` and of the provider.

use super::*;

/// Waits until the pod has succeeded and no job of it is left, and asserts that it ran once.
/// Returns how many jobs it had.
async fn assert_ran_once(rig: &SlurmRig, name: &str) -> usize {
    let pod = rig.ends_as(name, "Succeeded").await;
    let jobs = rig.ended_jobs_of(uid_of(&pod)).await;
    assert_eq!(rig.site.noted(name), ["ran"], "{name} had {jobs:?}");
    jobs.len()
}

async fn sbatch_gives_up_on_a_frozen_controller_which_then_takes_the_job(rig: &SlurmRig) {
    // The freeze begins after any round that the provider makes first.
    let freeze = "kill -STOP $(cat \"$HOME/../run/slurmctld.pid\")";
    rig.site.inject("sbatch", &format!("{freeze}; exec \"$@\""));
    let uid = rig.launch(rig.noting("frozen", "note ran")).await;
    rig.shows("frozen", "Submitting", "timed out").await;
    // No later attempt reaches Slurm, so the pod's job is that of a call that failed.
    rig.site.inject("sbatch", "exit 1");
    rig.signal_controller("CONT").await;
    rig.job_in(&uid, "COMPLETED").await;
    assert_ran_once(rig, "frozen").await;
}

async fn sbatch_submits_and_then_fails(rig: &SlurmRig) {
    let script = "\"$@\" > /dev/null; echo 'sbatch: error: Socket timed out' >&2; exit 1";
    rig.site.inject("sbatch", script);
    rig.launch(rig.noting("failed", "note ran")).await;
    assert_eq!(assert_ran_once(rig, "failed").await, 1);
}

async fn sbatch_submits_and_then_hangs(rig: &SlurmRig) {
    rig.site
        .inject("sbatch", "\"$@\" > /dev/null; exec sleep 600");
    rig.launch(rig.noting("hung", "note ran")).await;
    assert_eq!(assert_ran_once(rig, "hung").await, 1);
}

/// Rounds do not show the jobs, so the provider submits again and only the claim can help.
async fn several_jobs_start_for_one_pod(rig: &SlurmRig) {
    let blocker = rig.occupy_gpu_machine("gpu").await;
    rig.site.inject("squeue", "true");
    rig.site.inject("sbatch", "\"$@\" > /dev/null; exit 1");
    let pod = rig.noting("several", "note ran; hold");
    let uid = rig.launch(pod.on(&rig.node("gpu"))).await;
    until("three jobs", async || rig.jobs_of(&uid).await.len() >= 3).await;
    rig.slurm(&format!("scancel {blocker}")).await;

    // Two have lost the claim, and have ended by themselves.
    until("two jobs to end", async || {
        let jobs = rig.jobs_of(&uid).await;
        jobs.iter().filter(|job| job.has_ended()).count() >= 2
    })
    .await;
    rig.site.mend("sbatch");
    rig.site.mend("squeue");
    rig.release("several");
    assert!(assert_ran_once(rig, "several").await >= 3);
}

async fn a_spare_job_that_waits_is_cancelled(rig: &SlurmRig) {
    // The first job is held, so it would stay in the queue for ever.
    let script = "real=$1; shift 2
        $real sbatch --hold \"$@\" > /dev/null
        $real sbatch \"$@\"";
    rig.site.inject("sbatch", script);
    let uid = rig.launch(rig.noting("spare", "note ran; hold")).await;
    rig.job_in(&uid, "CANCELLED").await;
    rig.release("spare");
    assert_eq!(assert_ran_once(rig, "spare").await, 2);
}

#[tokio::test]
async fn a_pod_runs_once_although_sbatch_fails_and_submits_all_the_same() {
    needs_root!();
    let rig = SlurmRig::new("unclear", "").await;
    let mut provider = rig.provider("--slurm-timeout 5s");
    provider.env("SLURM_CONF", rig.impatient_settings());
    rig.serve(provider, "").await;
    for case in [
        sbatch_gives_up_on_a_frozen_controller_which_then_takes_the_job(&rig).boxed_local(),
        sbatch_submits_and_then_fails(&rig).boxed_local(),
        sbatch_submits_and_then_hangs(&rig).boxed_local(),
        several_jobs_start_for_one_pod(&rig).boxed_local(),
        a_spare_job_that_waits_is_cancelled(&rig).boxed_local(),
    ] {
        case.await;
    }
}

#[tokio::test]
async fn a_pod_runs_once_although_the_provider_is_killed_at_any_instant() {
    const KILLS: usize = 12;
    needs_root!();
    let seed = std::env::var("FARNODE_FAULT_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let rig = SlurmRig::start("killed", "").await;
    // A slow sbatch leaves more instants at which only Slurm knows of a job.
    rig.site.inject(
        "sbatch",
        "sleep 0.1; \"$@\"; code=$?; sleep 0.1; exit $code",
    );

    let mut names = Vec::new();
    for kill in 0..KILLS {
        let submissions = rig.site.calls("sbatch").len();
        for pod in ["a", "b"] {
            let name = format!("{pod}{kill}");
            rig.launch(rig.noting(&name, "note ran")).await;
            names.push(name);
        }
        // Every other kill is aimed at a submission. The rest meet pulls, applies and rounds.
        if kill % 2 == 1 {
            until("a submission", async || {
                rig.site.calls("sbatch").len() > submissions
            })
            .await;
        }
        tokio::time::sleep(Duration::from_millis(random.u64(..400))).await;
        rig.kill_provider().await;
        rig.revive_provider().await;
    }
    for name in names {
        assert_ran_once(&rig, &name).await;
    }
}

#[tokio::test]
async fn jobs_go_on_without_the_provider_which_then_reports_what_happened() {
    needs_root!();
    let rig = SlurmRig::start("absent", "").await;
    let mut uids = Vec::new();
    for name in ["ends", "cancelled", "stays"] {
        let pod = rig.noting(name, "note ran; hold; echo last words; exit 3");
        uids.push(rig.launch(pod).await);
    }
    for name in ["ends", "cancelled", "stays"] {
        rig.wait("pods", name, is_ready).await;
    }

    rig.kill_provider().await;
    rig.release("ends");
    let id = rig.job_in(&uids[1], "RUNNING").await;
    rig.slurm(&format!("scancel {id}")).await;
    rig.ended_jobs_of(&uids[0]).await;
    rig.ended_jobs_of(&uids[1]).await;
    rig.revive_provider().await;

    assert_eq!(rig.ending("ends").await["exitCode"], 3);
    rig.printed("ends", "last words").await;
    assert_disrupted(&rig.ends_as("cancelled", "Failed").await, "JobCancelled");
    rig.prints("stays", "cat /data/stays", "ran").await;
    assert_eq!(rig.site.calls("sbatch").len(), 3);
}
