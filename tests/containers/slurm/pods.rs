//! What the supervisor does for a pod, inside one job.

use super::*;

fn shell_action(script: &str) -> Value {
    json!({"exec": {"command": ["sh", "-c", script]}})
}

fn each_second(probe: Value) -> Value {
    merged(probe, json!({"periodSeconds": 1, "timeoutSeconds": 30}))
}

async fn init_containers_and_sidecars_run_in_order(rig: &SlurmRig) {
    let script = "trap 'exit 0' TERM; echo sidecar >> /data/order; sleep 600 & wait";
    let sidecar = merged(
        Pod::companion("sidecar", script),
        json!({
            "restartPolicy": "Always",
            "startupProbe": each_second(shell_action("grep sidecar /data/order")),
        }),
    );
    let first = Pod::companion("first", "echo first >> /data/order");
    let last = Pod::companion("last", "echo last >> /data/order");
    let pod = Pod::shell("ordered", "cat /data/order")
        .data_volume(json!({"emptyDir": {}}))
        .grace(60)
        .spec(json!({"initContainers": [first, sidecar, last]}));
    assert_eq!(rig.run(pod).await, "first\nsidecar\nlast");
    let pod = rig.ends_as("ordered", "Succeeded").await;
    let sidecar = status_of(&pod, "sidecar");
    assert_eq!(sidecar["state"]["terminated"]["exitCode"], 0);
}

async fn a_container_restarts_inside_its_job(rig: &SlurmRig) {
    let script = "note $SLURM_JOB_ID; [ `wc -l < /data/restarted` = 3 ]";
    let pod = rig.noting("restarted", script).restart("OnFailure");
    let uid = rig.launch(pod).await;
    let pod = rig.ends_as("restarted", "Succeeded").await;
    assert_eq!(main_status(&pod)["restartCount"], 2);
    let id = rig.job_in(&uid, "COMPLETED").await;
    assert_eq!(rig.site.noted("restarted"), [id.as_str(); 3]);
    assert_eq!(rig.submissions_of(&uid), 1);
}

async fn probes_and_hooks_run_on_the_compute_node(rig: &SlurmRig) {
    let script = "exec httpd -f -p 8080 -h /tmp";
    let fields = json!({
        "lifecycle": {"postStart": shell_action("echo hook >> /data/probed")},
        "startupProbe": merged(
            each_second(json!({"tcpSocket": {"port": 8080}})),
            json!({"failureThreshold": 100}),
        ),
        "readinessProbe": each_second(json!({"httpGet": {"port": 8080, "path": "/ready"}})),
        "livenessProbe": each_second(shell_action("test ! -e /data/ill")),
    });
    let pod = rig.noting("probed", script).restart("Always");
    rig.launch(pod.container(fields)).await;
    rig.event_saying("probed", "Unhealthy", "404").await;
    assert!(!is_ready(&rig.get("pods", "probed").await));
    assert_eq!(rig.site.noted("probed"), ["hook"]);

    rig.exec("probed", "touch /tmp/ready").await.ok();
    rig.wait("pods", "probed", is_ready).await;
    rig.exec("probed", "touch /data/ill").await.ok();
    let has_restarted = |pod: &Value| main_status(pod)["restartCount"].as_u64() > Some(0);
    rig.wait("pods", "probed", has_restarted).await;
    rig.remove("probed").await;
}

async fn config_maps_and_tokens_stay_current(rig: &SlurmRig) {
    let config = json!({"metadata": {"name": "conf"}, "data": {"word": "old"}});
    rig.create("configmaps", config).await;
    let script = "
        echo `cat /data/word`
        first=`cat /data/token`
        until [ `cat /data/word` = new ]; do sleep 0.2; done
        while [ `cat /data/token` = $first ]; do sleep 0.2; done
        cat /data/token";
    let token = json!({"serviceAccountToken": {"path": "token", "expirationSeconds": 600}});
    let sources = json!([{"configMap": {"name": "conf"}}, token]);
    let pod = Pod::shell("live", script).data_volume(json!({"projected": {"sources": sources}}));
    rig.launch(pod).await;
    rig.printed("live", "old\n").await;
    rig.patch("configmaps", "conf", json!({"data": {"word": "new"}}))
        .await;

    let printed = rig.outcome("live").await;
    let review = json!({"spec": {"token": printed.strip_prefix("old\n").unwrap()}});
    let reviews = "/apis/authentication.k8s.io/v1/tokenreviews";
    let review = rig.create(reviews, review).await;
    assert_eq!(review["status"]["authenticated"], true, "{review}");
}

async fn a_new_image_replaces_a_container_inside_its_job(rig: &SlurmRig) {
    let pod = Pod::idle("updated").restart("Always");
    let uid = uid_of(&rig.launch_ready(pod).await).to_owned();
    let image = PUBLIC.push("slurm/updated:2", &catalog::saying("second version"));
    let line = format!("set image pod/updated main={image}");
    rig.kubectl(&line).await.ok();
    rig.prints("updated", "cat /word", "second version").await;
    assert_eq!(rig.submissions_of(&uid), 1);
}

async fn kubectl_debug_adds_a_container_to_the_job(rig: &SlurmRig) {
    let uid = uid_of(&rig.launch_ready(Pod::idle("debugged")).await).to_owned();
    // This image is new to the provider, which has to fetch it for a job that runs.
    let image = PUBLIC.push("slurm/debugger:1", &catalog::saying("looked"));
    let line = format!("debug debugged -c look --profile=general --image={image}");
    rig.kubectl(&line).await.ok();
    let has_ended = |pod: &Value| status_of(pod, "look")["state"]["terminated"].is_object();
    assert!(is_ready(&rig.wait("pods", "debugged", has_ended).await));
    assert_eq!(rig.kubectl("logs debugged -c look").await.ok(), "looked");
    assert_eq!(rig.submissions_of(&uid), 1);
}

async fn containers_share_their_memory_volumes_and_dev_shm(rig: &SlurmRig) {
    let writer = Pod::companion("writer", "echo one > /dev/shm/a; echo two > /data/b");
    let script = "cat /dev/shm/a /data/b; stat -f -c %T /dev/shm /data";
    let pod = Pod::shell("memory", script)
        .data_volume(json!({"emptyDir": {"medium": "Memory"}}))
        .spec(json!({"initContainers": [writer]}));
    assert_eq!(rig.run(pod).await, "one\ntwo\ntmpfs\ntmpfs");
}

async fn a_stray_signal_to_the_job_ends_nothing(rig: &SlurmRig) {
    rig.launch_ready(rig.noting("signalled", "note $SLURM_JOB_ID; note ready; hold"))
        .await;
    rig.has_noted("signalled", "ready").await;
    let job = &rig.site.noted("signalled")[0];
    rig.slurm(&format!("scancel --full --signal=USR2 {job}"))
        .await;
    rig.release("signalled");
    rig.ends_as("signalled", "Succeeded").await;
}

#[tokio::test]
async fn one_job_has_init_containers_sidecars_restarts_probes_hooks_and_live_volumes() {
    needs_root!();
    let rig = SlurmRig::new("pods", "").await;
    // A token of ten minutes is replaced after six seconds.
    rig.serve(rig.provider(""), "--token-renewal 1").await;
    join_all([
        init_containers_and_sidecars_run_in_order(&rig).boxed_local(),
        a_container_restarts_inside_its_job(&rig).boxed_local(),
        containers_share_their_memory_volumes_and_dev_shm(&rig).boxed_local(),
        a_stray_signal_to_the_job_ends_nothing(&rig).boxed_local(),
        probes_and_hooks_run_on_the_compute_node(&rig).boxed_local(),
        config_maps_and_tokens_stay_current(&rig).boxed_local(),
        a_new_image_replaces_a_container_inside_its_job(&rig).boxed_local(),
        kubectl_debug_adds_a_container_to_the_job(&rig).boxed_local(),
    ])
    .await;
}
