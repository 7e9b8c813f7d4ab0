//! Resizing in place, and the resources of a pod as a whole.

use super::*;

/// Holds 64 MiB, in `dd`'s buffer, and says so once that is full.
const HOLD_MEMORY: &str =
    "dd if=/dev/zero bs=64M count=1 2>/dev/null | (head -c1 >/dev/null; echo full; sleep 600)";

fn sized(cpu: &str, memory: &str) -> Value {
    json!({"resources": {"requests": {"cpu": cpu, "memory": "8Mi"}, "limits": {"memory": memory}}})
}

/// Returns the pod's new generation.
async fn resize(rig: &Rig, pod: &str, size: Value) -> Value {
    let patch = json!({"spec": {"containers": [merged(json!({"name": "main"}), size)]}});
    let line =
        format!("patch pod {pod} --subresource=resize -o jsonpath={{.metadata.generation}} -p");
    let output = run(rig.kubectl_command(&line).arg(patch.to_string())).await;
    serde_json::from_str(&output.ok()).unwrap()
}

/// Waits until the status shows the spec's resources, for this generation and with no condition.
async fn resized(rig: &Rig, name: &str, generation: &Value) -> Value {
    rig.wait("pods", name, |pod| {
        let wanted = &pod["spec"]["containers"][0]["resources"];
        pod["status"]["observedGeneration"] == *generation
            && main_status(pod)["resources"] == *wanted
            && main_status(pod)["allocatedResources"] == wanted["requests"]
            && condition(pod, "PodResizePending").is_null()
            && condition(pod, "PodResizeInProgress").is_null()
    })
    .await
}

async fn held_as(rig: &Rig, name: &str, kind: &str, reason: &str) -> Value {
    let is_held = |pod: &Value| condition(pod, kind)["reason"] == reason;
    rig.wait("pods", name, is_held).await
}

pub async fn a_running_container_is_resized_in_place(rig: &Rig) {
    let pod = Pod::idle("resized").container(sized("10m", "32Mi"));
    let before = rig.launch_ready(pod.restart("Always")).await;
    let generation = resize(rig, "resized", sized("20m", "48Mi")).await;
    let after = resized(rig, "resized", &generation).await;
    assert_eq!(
        main_status(&after)["containerID"],
        main_status(&before)["containerID"]
    );
    rig.event("resized", "ResizeCompleted").await;

    let too_large = resize(rig, "resized", sized("1000", "48Mi")).await;
    let pod = held_as(rig, "resized", "PodResizePending", "Infeasible").await;
    assert_eq!(
        condition(&pod, "PodResizePending")["observedGeneration"],
        too_large
    );
    assert_eq!(pod["status"]["observedGeneration"], generation);
    assert_eq!(main_status(&pod)["resources"]["requests"]["cpu"], "20m");

    let generation = resize(rig, "resized", sized("30m", "48Mi")).await;
    resized(rig, "resized", &generation).await;
}

pub async fn a_container_restarts_if_its_policy_says_so(rig: &Rig) {
    let limit = json!({"resourceFieldRef": {"resource": "limits.memory", "divisor": "1Mi"}});
    let pod = Pod::shell("restarted", "echo limit $LIMIT; exec sleep 600")
        .container(sized("10m", "32Mi"))
        .container(json!({
            "env": [{"name": "LIMIT", "valueFrom": limit}],
            "resizePolicy": [{"resourceName": "memory", "restartPolicy": "RestartContainer"}],
        }));
    rig.launch_ready(pod.restart("Always")).await;
    let generation = resize(rig, "restarted", sized("20m", "32Mi")).await;
    let pod = resized(rig, "restarted", &generation).await;
    assert_eq!(main_status(&pod)["restartCount"], 0);

    let generation = resize(rig, "restarted", sized("20m", "40Mi")).await;
    rig.printed("restarted", "limit 40").await;
    resized(rig, "restarted", &generation).await;
    rig.wait("pods", "restarted", |pod| {
        main_status(pod)["restartCount"] == 1
    })
    .await;
    let why = rig.event("restarted", "Killing").await;
    assert_contains(&why, "resize requires restart");
}

pub async fn more_memory_ends_a_crash_loop(rig: &Rig) {
    let pod = Pod::shell("starved", HOLD_MEMORY).container(sized("10m", "32Mi"));
    rig.launch(pod.restart("Always")).await;
    rig.waiting("starved", "CrashLoopBackOff").await;
    let generation = resize(rig, "starved", sized("10m", "256Mi")).await;
    resized(rig, "starved", &generation).await;
    rig.wait("pods", "starved", is_ready).await;
    rig.printed("starved", "full").await;
    rig.remove("starved").await;
}

pub async fn a_limit_is_not_lowered_to_below_what_is_in_use(rig: &Rig) {
    let script = format!("{HOLD_MEMORY} & exec sleep 600");
    let pod = Pod::shell("shrunk", &script).container(sized("10m", "256Mi"));
    rig.launch_ready(pod).await;
    rig.printed("shrunk", "full").await;
    let generation = resize(rig, "shrunk", sized("10m", "32Mi")).await;
    let pod = held_as(rig, "shrunk", "PodResizeInProgress", "Error").await;
    assert_eq!(main_status(&pod)["resources"]["limits"]["memory"], "256Mi");

    rig.exec("shrunk", "killall dd").await.ok();
    resized(rig, "shrunk", &generation).await;
    rig.exec("shrunk", HOLD_MEMORY).await;
    assert_eq!(rig.ending("shrunk").await["reason"], "OOMKilled");
}

pub async fn a_pods_own_limit_holds_for_its_containers_together(rig: &Rig) {
    let pod = Pod::shell("together", HOLD_MEMORY)
        .data_volume(json!({"emptyDir": {}}))
        .beside(Pod::companion("small", &HOLD_MEMORY.replace("64M", "48M")))
        .spec(json!({"resources": {"limits": {"memory": "100Mi"}}}));
    rig.launch(pod).await;
    let was_killed = |pod: &Value| main_status(pod)["state"]["terminated"]["reason"] == "OOMKilled";
    let pod = rig.wait("pods", "together", was_killed).await;
    assert!(status_of(&pod, "small")["state"]["running"].is_object());
    rig.remove("together").await;
}

/// The node has four CPUs.
pub async fn one_that_does_not_fit_waits_for_room(rig: &Rig) {
    rig.launch_ready(Pod::idle("blocker").container(sized("2", "32Mi")))
        .await;
    rig.launch_ready(Pod::idle("grower").container(sized("1", "32Mi")))
        .await;
    let generation = resize(rig, "grower", sized("3", "64Mi")).await;
    held_as(rig, "grower", "PodResizePending", "Deferred").await;
    assert_contains(&rig.event("grower", "ResizeDeferred").await, "cpu");

    // Other changes still reach the pod, and bring no part of the resize with them.
    rig.kubectl("debug grower -c probe --image=busybox:1.37 --profile=general -- true")
        .await
        .ok();
    let has_run = |pod: &Value| status_of(pod, "probe")["state"]["terminated"].is_object();
    let pod = rig.wait("pods", "grower", has_run).await;
    assert_eq!(main_status(&pod)["resources"]["limits"]["memory"], "32Mi");
    assert!(pod["metadata"]["generation"] != generation);

    rig.remove("blocker").await;
    resized(rig, "grower", &pod["metadata"]["generation"]).await;
}

pub async fn one_before_the_start_is_judged_too(rig: &Rig) {
    let pod = Pod::idle("early")
        .data_volume(json!({"configMap": {"name": "gate"}}))
        .container(sized("10m", "32Mi"));
    rig.launch(pod).await;
    rig.wait("pods", "early", |pod| {
        pod["status"]["reason"] == "FailedMount"
    })
    .await;
    resize(rig, "early", sized("1000", "32Mi")).await;
    held_as(rig, "early", "PodResizePending", "Infeasible").await;
    rig.kubectl("create configmap gate").await.ok();
    let pod = rig.wait("pods", "early", is_ready).await;
    assert_eq!(main_status(&pod)["resources"]["requests"]["cpu"], "10m");
}
