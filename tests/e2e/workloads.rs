//! Kubernetes' own controllers, with real processes.

use crate::harness::*;

async fn nothing_is_left(rig: &Rig, app: &str) {
    rig.wait_all("pods", "", <[Value]>::is_empty).await;
    assert_eq!(rig.pod_processes(app), [0; 0]);
    until("the state directory to empty", async || {
        std::fs::read_dir(rig.state().join("pods")).unwrap().count() == 0
    })
    .await;
}

#[tokio::test]
async fn a_job_completes_and_goes() {
    let rig = Rig::with_processes("job", "").await;
    rig.job(
        "j",
        rig.template("j", "echo hi"),
        json!({"completions": 3, "parallelism": 2}),
    )
    .await;
    rig.kubectl("wait --for=condition=complete job/j --timeout=100s")
        .await
        .ok();
    let pods = rig.list("pods", "").await;
    assert_eq!(
        pods.iter()
            .map(|pod| rig.output(text(&pod["metadata"]["uid"]), "main", 0))
            .collect::<Vec<_>>(),
        ["hi\n"; 3]
    );
    rig.kubectl("delete job j").await.ok();
    nothing_is_left(&rig, "j").await;
}

#[tokio::test]
async fn a_deployment_rolls_and_goes() {
    let rig = Rig::with_processes("roll", "").await;
    let strategy = json!({"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}});
    rig.workload(
        "deployments",
        "web",
        rig.template("web", "echo v$V; exec sleep 600"),
        json!({"replicas": 3, "strategy": strategy}),
    )
    .await;
    rig.kubectl("rollout status deployment/web").await.ok();
    let history = rig.history("deployments", "").await;
    rig.kubectl("set env deployment/web V=2").await.ok();
    rig.kubectl("rollout status deployment/web").await.ok();
    for pod in rig.wait_all("pods", "", |pods| pods.len() == 3).await {
        rig.wait_for_output(text(&pod["metadata"]["uid"]), "v2")
            .await;
    }
    assert_eq!(rig.pod_processes("web").len(), 3);
    assert!(
        history
            .states()
            .iter()
            .all(|state| state["status"]["availableReplicas"].as_u64() >= Some(3))
    );
    rig.kubectl("delete deployment web").await.ok();
    nothing_is_left(&rig, "web").await;
}

#[tokio::test]
async fn a_stateful_set_reuses_a_name_only_once_its_process_is_gone() {
    let rig = Rig::with_processes("stateful", "").await;
    let script = "trap 'sleep 1; exit 0' TERM; echo up; sleep 600 & wait";
    rig.workload(
        "statefulsets",
        "db",
        rig.template("db", script),
        json!({"replicas": 2}),
    )
    .await;
    rig.kubectl("rollout status statefulset/db").await.ok();
    let old = rig.get("pods", "db-0").await;
    for pod in rig.list("pods", "").await {
        rig.wait_for_output(text(&pod["metadata"]["uid"]), "up")
            .await;
    }
    until("both to sleep", async || rig.pod_processes("db").len() == 4).await;
    let before = rig.pod_processes("db");
    rig.delete("pods", "db-0", None).await;
    rig.wait("pods", "db-0", |pod| {
        pod.is_object() && pod["metadata"]["uid"] != old["metadata"]["uid"]
    })
    .await;
    assert_eq!(
        rig.pod_processes("db")
            .iter()
            .filter(|pid| before.contains(pid))
            .count(),
        2
    );
    rig.wait("pods", "db-0", is_ready).await;
    rig.kubectl("delete statefulset db").await.ok();
    nothing_is_left(&rig, "db").await;
}
