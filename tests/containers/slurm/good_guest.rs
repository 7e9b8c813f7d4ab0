//! What the provider asks of the controller, and what it does when that says no, or nothing.

use super::*;

const UNREACHABLE: &str = "slurm.farnode.dev/unreachable";

/// What `sbatch` says at a limit that only an accounting database can set.
const AT_THE_LIMIT: &str = "
    echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2
    echo 'sbatch: error: Batch job submission failed: Job violates accounting/QOS policy' \\
        \"(job submit limit, user's size and/or time limits)\" >&2
    exit 1";

fn is_tainted(node: &Value) -> bool {
    let mut taints = items(&node["spec"]["taints"]).iter();
    taints.any(|taint| taint["key"] == UNREACHABLE && taint["effect"] == "NoSchedule")
}

/// Outlasts several rounds, by way of a pod that has no job: its pull fails five times, with 3 s of
/// the provider's back-off between them.
async fn outlast_rounds(rig: &SlurmRig, name: &str) {
    let mock = MockRegistry::start(catalog::busybox(), Fault::Missing).await;
    rig.launch(Pod::of(name, &mock.image())).await;
    let began = tokio::time::Instant::now();
    until("the pull to back off", async || {
        mock.requests("/manifests/").len() >= 5 && began.elapsed() > POLL_INTERVAL * 4
    })
    .await;
}

#[tokio::test]
async fn there_is_no_squeue_without_jobs_and_submissions_keep_to_their_rate() {
    const PODS: usize = 5;
    const INTERVAL: Duration = Duration::from_millis(700);
    needs_root!();
    let rig = SlurmRig::start("polite", "--submit-interval 700ms").await;
    outlast_rounds(&rig, "before").await;
    assert_eq!(rig.site.calls("squeue").len(), 0);

    let run_pod = async |number| {
        let pod = Pod::shell(&format!("pod-{number}"), "echo ran");
        assert_eq!(rig.run(pod).await, "ran");
    };
    join_all((0..PODS).map(run_pod)).await;
    let calls = rig.site.calls("sbatch");
    assert_eq!(calls.len(), PODS);
    // Half an interval is allowed for a first call that was slow to start.
    let least = INTERVAL * (PODS as u32 - 1) - INTERVAL / 2;
    assert!(calls[PODS - 1].at - calls[0].at >= least, "{calls:#?}");

    // The ended pods stay. The provider may first need some rounds to see their jobs go.
    outlast_rounds(&rig, "between").await;
    let rounds = rig.site.calls("squeue").len();
    outlast_rounds(&rig, "after").await;
    assert_eq!(rig.site.calls("squeue").len(), rounds);
}

#[tokio::test]
async fn at_a_limit_of_the_qos_one_pod_tries_each_round_and_the_others_wait_behind_it() {
    const ROUNDS: usize = 6;
    needs_root!();
    let rig = SlurmRig::start("qos-limit", "").await;
    rig.launch_ready(rig.noting("first", "hold")).await;
    let script = format!("case \"$*\" in *partition=gpu*) exec \"$@\";; esac; {AT_THE_LIMIT}");
    rig.site.inject("sbatch", &script);
    let names = ["a", "b", "c", "d"];
    for name in names {
        rig.launch(rig.noting(name, "note ran")).await;
    }
    for name in names {
        let pod = rig.shows(name, "Submitting", "limit").await;
        assert_eq!(phase(&pod), "Pending");
    }

    let count = |command| rig.site.calls(command).len();
    let submissions = count("sbatch");
    let rounds = count("squeue");
    rig.rounds(ROUNDS).await;
    let attempts = count("sbatch") - submissions;
    assert!(
        (1..=count("squeue") - rounds + 1).contains(&attempts),
        "{attempts}"
    );

    let elsewhere = Pod::shell("elsewhere", "echo ran").on(&rig.node("gpu"));
    assert_eq!(rig.run(elsewhere).await, "ran");
    rig.site.mend("sbatch");
    for name in names {
        rig.ends_as(name, "Succeeded").await;
        assert_eq!(rig.site.noted(name), ["ran"]);
    }

    // Waiting does not help against a limit on the size of what the account runs.
    let limit = "QOSMaxGRESPerUser";
    let script = AT_THE_LIMIT.replace("QOSMaxSubmitJobPerUserLimit", limit);
    rig.site.inject("sbatch", &script);
    rig.launch(Pod::idle("large")).await;
    let pod = rig.ends_as("large", "Failed").await;
    assert_failed(&pod, "JobRejected");
    assert_contains(message(&pod), limit);
}

#[tokio::test]
async fn a_pod_waits_while_the_controller_has_as_many_jobs_as_it_takes() {
    needs_root!();
    // This admits two jobs, each of which counts until Slurm forgets it.
    let rig = SlurmRig::new("job-count", "MaxJobCount=3\nMinJobAge=2").await;
    rig.serve(rig.provider("--slurm-timeout 3s"), "").await;
    let names = ["a", "b"];
    join_all(names.map(|name| rig.launch_ready(rig.noting(name, "hold")))).await;

    rig.launch(rig.noting("waits", "note ran")).await;
    let pod = rig
        .shows("waits", "Submitting", "unable to accept job")
        .await;
    assert_eq!(phase(&pod), "Pending");
    rig.release("a");
    rig.ends_as("waits", "Succeeded").await;
    assert_eq!(rig.site.noted("waits"), ["ran"]);
    assert_eq!(phase(&rig.get("pods", "a").await), "Succeeded");
}

#[tokio::test]
async fn an_outage_of_the_controller_ends_no_pod_even_if_the_provider_restarts_in_it() {
    needs_root!();
    let rig = SlurmRig::new("outage", "").await;
    let mut provider = rig.provider("");
    provider.env("SLURM_CONF", rig.impatient_settings());
    rig.serve(provider, "").await;
    let blocker = rig.occupy_gpu_machine("gpu").await;
    rig.launch(rig.noting("queued", "note ran").on(&rig.node("gpu")))
        .await;
    let script = "trap 'exit 0' TERM; note ran; echo up; hold";
    let names = ["stays", "deleted"];
    join_all(names.map(|name| rig.launch_ready(rig.noting(name, script)))).await;
    rig.shows("queued", "Queued", "").await;
    let nodes = format!("metadata.name={}", rig.name);
    let node_history = rig.history("nodes", &nodes).await;
    let pod_history = rig.history("pods", "metadata.name=stays").await;

    rig.signal_controller("STOP").await;
    rig.wait("nodes", &rig.name, is_tainted).await;
    rig.wait("nodes", &rig.node("gpu"), is_tainted).await;
    rig.launch(rig.noting("new", "note ran")).await;
    rig.shows("new", "Submitting", "").await;
    rig.remove("deleted").await;
    node_history.wait(is_tainted).await;
    for node in node_history.states() {
        let taints = node["spec"]["taints"].to_string();
        assert!(is_ready(&node) && !taints.contains("NoExecute"), "{node}");
    }

    rig.kill_provider().await;
    rig.revive_provider().await;
    rig.rounds(2).await;
    let is_waiting = |node: &Value| is_ready(node) && is_tainted(node);
    rig.wait("nodes", &rig.node("gpu"), is_waiting).await;
    rig.printed("stays", "up").await;
    assert_eq!(phase(&rig.get("pods", "queued").await), "Pending");

    rig.signal_controller("CONT").await;
    rig.wait("nodes", &rig.name, |node| !is_tainted(node)).await;
    rig.slurm(&format!("scancel {blocker}")).await;
    rig.release("stays");
    for name in ["stays", "queued", "new"] {
        rig.ends_as(name, "Succeeded").await;
        assert_eq!(rig.site.noted(name), ["ran"], "{name}");
    }
    pod_history.wait(|pod| phase(pod) == "Succeeded").await;
    for pod in pod_history.states() {
        assert!(!is_disrupted(&pod), "{}", pod["status"]);
    }
}
