//! What a pod's job asks Slurm for, and which pods are refused.

use super::*;

fn requesting(requests: Value) -> Value {
    json!({"resources": {"requests": requests}})
}

fn with_gpus(count: u32) -> Value {
    json!({"resources": {"limits": {"nvidia.com/gpu": count}}})
}

/// Submits the pod, and asserts these fields of its job. Returns the arguments of its `sbatch`.
async fn assert_job(rig: &SlurmRig, pod: Pod, expected: &[(&str, &str)]) -> String {
    let name = pod.name.clone();
    let uid = rig.launch(pod).await;
    let id = rig.job_in(&uid, "PENDING").await;
    let fields = rig.job_fields(&id).await;
    for (field, value) in expected {
        let shown = fields.get(*field).map(String::as_str);
        assert_eq!(shown, Some(*value), "{field} of {name}: {fields:?}");
    }
    let mut calls = rig.site.calls("sbatch").into_iter();
    let own = calls.find(|call| call.arguments.contains(&uid));
    own.unwrap().arguments
}

async fn requests_are_summed_as_the_scheduler_sums_them(rig: &SlurmRig) {
    let container = |name, cpu: &str, memory: &str| {
        let requests = requesting(json!({"cpu": cpu, "memory": memory}));
        merged(Pod::companion(name, "true"), requests)
    };
    let sidecar = merged(
        container("sidecar", "1", "100Mi"),
        json!({"restartPolicy": "Always"}),
    );
    // The init container beside the sidecar needs the most CPUs, and the others the most memory.
    let summed = Pod::idle("summed")
        .data_volume(json!({"emptyDir": {}}))
        .container(requesting(json!({"cpu": "1", "memory": "300Mi"})))
        .beside(container("second", "500m", "200Mi"))
        .spec(json!({"initContainers": [sidecar, container("init", "2100m", "50Mi")]}));
    let expected = [
        ("CPUs/Task", "4"),
        ("MinMemoryNode", "600M"),
        ("NumTasks", "1"),
        ("Partition", "cpu"),
    ];
    assert_job(rig, summed, &expected).await;

    let small = requesting(json!({"cpu": "1m", "memory": "1048577"}));
    let expected = [("CPUs/Task", "1"), ("MinMemoryNode", "2M")];
    assert_job(rig, Pod::idle("rounded").container(small), &expected).await;

    let gpus = Pod::idle("gpus")
        .on(&rig.node("gpu"))
        .data_volume(json!({"emptyDir": {}}))
        .container(with_gpus(1))
        .beside(merged(Pod::companion("second", "true"), with_gpus(1)));
    let expected = [("TresPerNode", "gres:gpu:2"), ("Partition", "gpu")];
    assert_job(rig, gpus, &expected).await;
}

async fn what_a_pod_leaves_out_is_the_operators_or_the_sites(rig: &SlurmRig) {
    let expected = [
        ("MinMemoryCPU", "100M"),
        ("Account", "everybody"),
        ("TimeLimit", "01:00:00"),
    ];
    assert_job(rig, Pod::idle("plain"), &expected).await;
    let on_gpu = Pod::idle("plain-gpu").on(&rig.node("gpu"));
    let expected = [("Account", "graphics"), ("TimeLimit", "00:20:00")];
    assert_job(rig, on_gpu, &expected).await;
}

async fn annotations_become_options(rig: &SlurmRig) {
    let pod = Pod::idle("annotated")
        .annotation(&option("account"), "physics")
        .annotation(&option("qos"), "high")
        .annotation(&option("constraint"), "ib&fast")
        .annotation(&option("reservation"), "course")
        .annotation(&option("time-limit"), "10m1s");
    let expected = [
        ("Account", "physics"),
        ("Features", "ib&fast"),
        ("Reservation", "course"),
        ("TimeLimit", "00:11:00"),
    ];
    // Without an accounting database, Slurm forgets the QoS.
    assert_contains(&assert_job(rig, pod, &expected).await, "--qos=high");

    let slurms_form = Pod::idle("slurms-form").annotation(&option("time-limit"), "0:45:00");
    assert_job(rig, slurms_form, &[("TimeLimit", "00:45:00")]).await;
}

async fn a_deadline_lowers_the_time_limit_and_never_raises_it(rig: &SlurmRig) {
    let with_deadline = |name, seconds: u32| {
        Pod::idle(name)
            .grace(120)
            .spec(json!({"activeDeadlineSeconds": seconds}))
    };
    let annotated = with_deadline("shorter", 600).annotation(&option("time-limit"), "5m");
    for (pod, limit) in [
        (with_deadline("deadline", 600), "00:13:00"),
        (with_deadline("distant", 86400), "01:00:00"),
        (annotated, "00:05:00"),
    ] {
        assert_job(rig, pod, &[("TimeLimit", limit)]).await;
    }
}

#[tokio::test]
async fn requests_annotations_and_defaults_become_the_jobs_options() {
    needs_root!();
    let rig = SlurmRig::new("options", "").await;
    // Jobs stay in the queue, so no container has to start.
    for line in [
        "update partition=cpu state=down",
        "update partition=gpu state=down",
        "create reservation reservationname=course users=nobody nodes=n1 \
         starttime=now+1day duration=120",
    ] {
        rig.slurm(&format!("scontrol {line}")).await;
    }
    let flags = "--cpu 100 --job-default account=everybody --job-default gpu:account=graphics \
        --job-default gpu:time-limit=20m --pods-may-set account=physics \
        --pods-may-set qos,constraint,reservation,time-limit";
    let mut provider = rig.provider(flags);
    // The account's own variables would change every job, and hide them all from a round.
    provider
        .env("SBATCH_TIMELIMIT", "7")
        .env("SBATCH_MEM_PER_NODE", "7")
        .env("SQUEUE_PARTITION", "urgent");
    rig.serve(provider, "").await;

    join_all([
        requests_are_summed_as_the_scheduler_sums_them(&rig).boxed_local(),
        what_a_pod_leaves_out_is_the_operators_or_the_sites(&rig).boxed_local(),
        annotations_become_options(&rig).boxed_local(),
        a_deadline_lowers_the_time_limit_and_never_raises_it(&rig).boxed_local(),
    ])
    .await;
    rig.shows("plain", "Queued", "PartitionDown").await;
}

#[tokio::test]
async fn a_default_that_pods_may_not_set_holds_against_annotations_and_deadlines() {
    needs_root!();
    let rig = SlurmRig::start("fixed", "--pods-may-set none --job-default time-limit=5m").await;
    rig.slurm("scontrol update partition=cpu state=down").await;
    let deadline = Pod::idle("deadline").spec(json!({"activeDeadlineSeconds": 1800}));
    assert_job(&rig, deadline, &[("TimeLimit", "00:05:00")]).await;
    rig.launch(Pod::idle("own").annotation(&option("time-limit"), "2m"))
        .await;
    assert_contains(message(&rig.ends_as("own", "Failed").await), "time-limit");
}

#[tokio::test]
async fn a_pod_that_could_never_run_or_sets_what_it_may_not_is_refused_without_a_job() {
    needs_root!();
    // The caps are far above any machine, so only the provider can tell.
    let flags = "--partition cpu --partition Both_Kinds --cpu 1000 --memory 1Ti --gpus 100 \
        --pods-may-set time-limit=2h --pods-may-set constraint --pods-may-set qos=low \
        --job-default account=everybody";
    let rig = SlurmRig::start("refusals", flags).await;
    let both = rig.node("both-kinds");
    rig.wait("nodes", &both, is_ready).await;

    let sized = |name, requests| Pod::idle(name).container(requesting(requests));
    let annotated = |name, key, value| Pod::idle(name).annotation(&option(key), value);
    // One machine has that many CPUs, and the other has the GPUs.
    let torn = sized("torn", json!({"cpu": 12})).container(with_gpus(1));
    let cases = [
        (sized("cpus", json!({"cpu": 17})), "17 CPUs"),
        (sized("memory", json!({"memory": "16001Mi"})), "16001"),
        (Pod::idle("gpus").container(with_gpus(3)).on(&both), "GPU"),
        (torn.on(&both), "Both_Kinds"),
        (annotated("long", "time-limit", "61m"), "time limit"),
        (annotated("longer", "time-limit", "3h"), "time-limit"),
        (annotated("malformed", "time-limit", "soon"), "time-limit"),
        (annotated("unknown", "flags", "--exclusive"), "flags"),
        (annotated("forbidden", "account", "physics"), "account"),
        (annotated("unlisted", "qos", "high"), "qos"),
    ];
    for (pod, _) in &cases {
        rig.launch(pod.clone()).await;
    }
    for (pod, words) in &cases {
        assert_contains(message(&rig.ends_as(&pod.name, "Failed").await), words);
    }
    assert_eq!(rig.site.calls("sbatch").len(), 0);

    let whole_machine = sized("whole", json!({"cpu": 16, "memory": "16000Mi"}))
        .script("echo fits")
        .annotation(&option("time-limit"), "1h")
        .annotation(&option("qos"), "low");
    assert_eq!(rig.run(whole_machine).await, "fits");

    // Only Slurm knows which features there are.
    let uid = rig
        .launch(annotated("rejected", "constraint", "a100"))
        .await;
    let pod = rig.ends_as("rejected", "Failed").await;
    assert_failed(&pod, "JobRejected");
    assert_contains(message(&pod), "Invalid feature specification");
    assert_eq!(rig.submissions_of(&uid), 1);
}
