//! What becomes of a pod's fields in its copy, and of the copy's state at home.

use base64::prelude::*;
use rustix::process::Signal;

use super::BothSides;
use crate::fixtures::*;

pub async fn what_home_has_decided_is_not_imposed_again(sides: BothSides) {
    let label = sides.home.kubectl("label node remote only.home/rack=1");
    label.await.ok();
    let of_revision = json!({
        "topologyKey": "only.home/rack",
        "labelSelector": {"matchLabels": {"app": "web"}},
        "matchLabelKeys": ["pod-template-hash"],
    });
    let hard = json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"});
    let together = json!({"requiredDuringSchedulingIgnoredDuringExecution": [of_revision]});
    let spec = json!({
        "topologySpreadConstraints": [merged(of_revision, hard)],
        "affinity": {"podAffinity": together},
    });
    let pods = sides.deploy("web", 2, spec).await;

    let copy = sides.remote.copy("pods", uid_of(&pods[0]), is_ready).await;
    assert!(copy["status"]["hostIP"].is_string());
    for field in ["hostIP", "hostIPs"] {
        assert_eq!(pods[0]["status"][field], copy["status"][field]);
    }
}

pub async fn our_variables_yield_to_the_pods_own(sides: BothSides) {
    let home = &sides.home;
    let data = json!({"KUBERNETES_SERVICE_HOST": "proxy.test"});
    let map = json!({"metadata": {"name": "own"}, "data": data});
    home.create("configmaps", map).await;
    let sources = json!({"envFrom": [{"configMapRef": {"name": "own"}}]});
    sides.run(Pod::idle("a.b").container(sources)).await;

    let show = "exec a.b -- sh -c 'echo $KUBERNETES_SERVICE_HOST $KUBERNETES_PORT_443_TCP_ADDR'";
    assert_eq!(home.kubectl(show).await.ok(), "proxy.test 10.96.0.1\n");

    home.delete("pods", "a.b", None).await;
    sides
        .remote
        .wait_all("secrets", "", <[Value]>::is_empty)
        .await;
}

pub async fn what_the_remote_adds_shows_at_home(sides: BothSides) {
    let BothSides { home, remote } = &sides;
    let proxy = json!({
        "name": "proxy",
        "image": "busybox:1.37",
        "command": ["sleep", "600"],
        "readinessProbe": {"exec": {"command": ["ls", "/open"]}, "periodSeconds": 1},
    });
    let patch = json!([
        {"op": "remove", "path": "/spec/containers/0/workingDir"},
        {"op": "add", "path": "/spec/containers/0", "value": proxy},
    ]);
    let patch = BASE64_STANDARD.encode(patch.to_string());
    let response = json!({"allowed": true, "patchType": "JSONPatch", "patch": patch});
    let new_pods = json!({
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods"],
    });
    let webhook = json!({
        "name": "inject.far.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "objectSelector": {"matchLabels": {"app": "meshed"}},
        "rules": [new_pods],
        "clientConfig": serve_webhook(remote, "worker", response).await,
    });
    let path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
    let configuration = json!({"metadata": {"name": "inject"}, "webhooks": [webhook]});
    remote.create(path, configuration).await;

    let pod = Pod::idle("meshed")
        .app("meshed")
        .container(json!({"workingDir": "/tmp"}));
    let dry_run = format!("{}?dryRun=All", remote.path("pods"));
    until("the webhook to act", async || {
        let answer = remote
            .request("POST", &dry_run, "json", pod.manifest(""))
            .await;
        answer.is_ok_and(|pod| items(&pod["spec"]["containers"]).len() == 2)
    })
    .await;

    let history = home.history("pods", "").await;
    let pod = home.create("pods", pod.manifest("remote")).await;
    let waiting = history
        .wait(|pod| pod["status"]["reason"] == "RemoteNotReady")
        .await;
    assert_contains(text(&waiting["status"]["message"]), "the container proxy");
    let altered = home.event("meshed", "RemoteAlteredPod").await;
    assert_contains(
        &altered,
        "dropped containers[main].workingDir; added containers[proxy]",
    );

    let is_running = |container: &Value| container["state"]["running"].is_object();
    let both_run = |copy: &Value| {
        let statuses = items(&copy["status"]["containerStatuses"]);
        statuses.len() == 2 && statuses.iter().all(is_running)
    };
    let copy = remote.copy("pods", uid_of(&pod), both_run).await;
    assert!(!history.states().iter().any(is_ready));
    let open = format!("exec {} -c proxy -- touch /open", name_of(&copy));
    remote.kubectl(&open).await.ok();
    let ready = home.wait("pods", "meshed", is_ready).await;
    assert_eq!(ready["status"]["reason"], Value::Null);
}

pub async fn a_resize_arrives_or_says_why_not(sides: BothSides) {
    let BothSides { home, remote } = &sides;
    let range = json!({"type": "Container", "max": {"memory": "100Mi"}});
    let range = json!({"metadata": {"name": "cap"}, "spec": {"limits": [range]}});
    remote.create("limitranges", range).await;
    let asking = |memory| json!({"name": "main", "resources": {"requests": {"memory": memory}}});
    let resize = async |name: &str, memory| {
        let patch = json!({"spec": {"containers": [asking(memory)]}});
        home.patch("pods", &format!("{name}/resize"), patch).await;
    };
    let has = |pod: &Value, memory: &str| {
        main_status(pod)["resources"]["requests"]["memory"] == memory
            && pod["status"]["observedGeneration"] == pod["metadata"]["generation"]
            && condition(pod, "PodResizePending").is_null()
            && condition(pod, "PodResizeInProgress").is_null()
    };

    // The LimitRange gives the copy a limit that the pod lacks, and that stays.
    let (pod, _) = sides
        .run(Pod::idle("steady").container(asking("10Mi")))
        .await;
    resize("steady", "20Mi").await;
    home.wait("pods", "steady", |pod| has(pod, "20Mi")).await;
    let copy = remote
        .copy("pods", uid_of(&pod), |copy| has(copy, "20Mi"))
        .await;
    assert_eq!(main_status(&copy)["resources"]["limits"]["memory"], "100Mi");

    resize("steady", "200Mi").await;
    let is_infeasible = |pod: &Value| condition(pod, "PodResizePending")["reason"] == "Infeasible";
    let refused = home.wait("pods", "steady", is_infeasible).await;
    assert_contains(
        text(&condition(&refused, "PodResizePending")["message"]),
        "100Mi",
    );
    assert_eq!(
        main_status(&refused)["resources"]["requests"]["memory"],
        "20Mi"
    );
    resize("steady", "30Mi").await;
    home.wait("pods", "steady", |pod| has(pod, "30Mi")).await;

    let (_, copy) = sides
        .run(Pod::idle("scaled").container(json!({
            "resources": {"requests": {"memory": "10Mi"}, "limits": {"cpu": "1", "memory": "50Mi"}},
        })))
        .await;
    let theirs = json!({"spec": {"containers": [asking("15Mi")]}});
    remote
        .patch("pods", &format!("{}/resize", name_of(&copy)), theirs)
        .await;
    let warning = home.event("scaled", "RemoteAlteredPod").await;
    assert_contains(&warning, "memory request 15Mi for main");

    let crashing = Pod::shell("crashing", "exit 1")
        .restart("Always")
        .container(asking("10Mi"));
    let crashing = home.create("pods", crashing.manifest("remote")).await;
    let backs_off =
        |pod: &Value| main_status(pod)["state"]["waiting"]["reason"] == "CrashLoopBackOff";
    home.wait("pods", "crashing", backs_off).await;
    resize("crashing", "20Mi").await;
    let is_resized =
        |copy: &Value| copy["spec"]["containers"][0]["resources"]["requests"]["memory"] == "20Mi";
    remote.copy("pods", uid_of(&crashing), is_resized).await;
}

pub async fn a_debugger_gets_no_more_than_a_pod(sides: BothSides) {
    let home = &sides.home;
    let (pod, _) = sides.run(Pod::idle("guarded")).await;
    let debug = "debug guarded -c root --image=busybox:1.37 --profile=sysadmin -- true";
    home.kubectl(debug).await.ok();
    home.wait("pods", "guarded", |pod| {
        pod["status"]["ephemeralContainerStatuses"][0]["state"]["terminated"].is_object()
    })
    .await;

    let logs = home.kubectl("logs guarded -c root").await;
    logs.fails_with("access to the remote's machines");
    let copy = sides.remote.copy("pods", uid_of(&pod), is_ready).await;
    assert_eq!(copy["spec"]["ephemeralContainers"], Value::Null);

    // A container that the remote has added does not pass for ours.
    let debug = |pod: &str, word: &str| {
        format!("debug {pod} -c same --image=busybox:1.37 --profile=baseline -- echo {word}")
    };
    sides
        .remote
        .kubectl(&debug(name_of(&copy), "theirs"))
        .await
        .ok();
    let has_run = |pod: &Value| {
        pod["status"]["ephemeralContainerStatuses"][0]["state"]["terminated"].is_object()
    };
    sides.remote.copy("pods", uid_of(&pod), has_run).await;
    home.kubectl(&debug("guarded", "ours")).await.ok();
    home.wait("pods", "guarded", |pod| {
        let statuses = pod["status"]["ephemeralContainerStatuses"].to_string();
        statuses.contains("has added a container of this name")
    })
    .await;
}

pub async fn the_nodes_counter_outlasts_its_pods(sides: BothSides) {
    let home = &sides.home;
    let busy = "while true; do head -c 300000 /dev/zero | md5sum > /dev/null; sleep 0.1; done";
    sides.run(Pod::shell("busy", busy)).await;

    // The node's CPU time, and whether the pod is among those that it was read from.
    let reading = async || {
        let path = "/api/v1/nodes/remote/proxy/nodes/remote/stats/summary";
        let summary = home.request("GET", path, "json", Value::Null).await;
        let summary = summary.map_err(|error| error.to_string())?;
        let mut pods = items(&summary["pods"]).iter();
        let busy = pods.find(|pod| pod["podRef"]["name"] == "busy");
        let cpu = |holder: &Value| holder["cpu"]["usageCoreNanoSeconds"].as_u64().unwrap();
        Ok::<_, String>((cpu(&summary["node"]), busy.map(cpu)))
    };
    let before = eventually(async || match reading().await? {
        (node, Some(of_pod)) if of_pod > node / 2 => Ok(node),
        other => Err(format!("the pod has used too little: {other:?}")),
    })
    .await;

    home.delete("pods", "busy", None).await;
    home.wait("pods", "busy", Value::is_null).await;
    let (after, of_pod) = eventually(reading).await;
    assert_eq!(of_pod, None);
    assert!(after >= before, "{after} < {before}");
}

/// The test plays the remote's kubelet, so the remote's own sync is paused meanwhile.
pub async fn an_eviction_counts_though_it_shows_last(dev: &Dev, sides: BothSides) {
    let BothSides { home, remote } = &sides;
    let (_, copy) = sides.run(Pod::idle("job")).await;
    let ours = dev.processes();
    let mut syncs = processes_with("remote-sync").into_iter();
    let sync = syncs.find(|pid| ours.contains(pid)).unwrap();
    signal(sync, Signal::STOP);

    let path = format!("{}/status", name_of(&copy));
    let killed =
        json!({"ready": false, "state": {"running": null, "terminated": {"exitCode": 137}}});
    let statuses = json!({"containerStatuses": [merged(main_status(&copy).clone(), killed)]});
    remote
        .patch("pods", &path, json!({"status": statuses}))
        .await;
    let unready = home.wait("pods", "job", |pod| !is_ready(pod)).await;
    assert_eq!(phase(&unready), "Running");

    let cause =
        json!({"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"});
    let evicted = json!({"phase": "Failed", "reason": "Evicted", "conditions": [cause]});
    remote
        .patch("pods", &path, json!({"status": evicted}))
        .await;
    let failed = home.wait("pods", "job", |pod| phase(pod) == "Failed").await;
    assert_eq!(
        condition(&failed, "DisruptionTarget")["reason"],
        "RemoteEvicted"
    );
    assert_eq!(main_status(&failed)["state"]["terminated"]["exitCode"], 137);
    signal(sync, Signal::CONT);
}
