//! The main scenarios of sync and taint, and the uninstall.

use super::release::RunningRelease;
use crate::fixtures::*;

pub async fn claims_and_objects_reach_the_remote(release: &RunningRelease, far: &Pair) {
    let rig = &release.rig;
    let claim = json!({"storageClassName": "farnode", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    for name in ["kept", "dropped"] {
        rig.create(
            "persistentvolumeclaims",
            json!({"metadata": {"name": name}, "spec": claim}),
        )
        .await;
        let volumes = json!([{"name": "a", "persistentVolumeClaim": {"claimName": name}}, {"name": "b", "secret": {"secretName": "s"}}]);
        let spec = json!({"nodeSelector": {"farnode.dev/provider": "far"}, "volumes": volumes});
        let pod = rig
            .create(
                "pods",
                merged(
                    rig.template(name, ""),
                    json!({"metadata": {"name": name}, "spec": spec}),
                ),
            )
            .await;
        far.copy("pods", uid_of(&pod), Value::is_object).await;
    }
    until("the remote to hold the pod", async || {
        rig.tool("status pod chart/kept")
            .await
            .ok()
            .contains("Held by:  the remote")
    })
    .await;
    rig.create(
        "services",
        json!({"metadata": {"name": "shared"}, "spec": {"ports": [{"port": 80}]}}),
    )
    .await;
    far.remote
        .wait("services", "shared", Value::is_object)
        .await;
    rig.kubectl("delete service/shared pod/dropped pvc/dropped")
        .await
        .ok();
    far.remote.wait("services", "shared", Value::is_null).await;
    rig.wait_all("persistentvolumes", "", |volumes| volumes.len() == 1)
        .await;
}

pub async fn drains_and_daemon_sets_work(release: &RunningRelease) {
    let rig = &release.rig;
    let on_any = |app| {
        merged(
            rig.template(app, ""),
            json!({"spec": {"nodeSelector": {"farnode.dev/provider": "any"}}}),
        )
    };
    rig.workload("deployments", "web", on_any("web"), json!({"replicas": 2}))
        .await;
    rig.workload("statefulsets", "db", on_any("db"), json!({}))
        .await;
    let budget = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"app": "db"}}});
    rig.create(
        "poddisruptionbudgets",
        json!({"metadata": {"name": "db"}, "spec": budget}),
    )
    .await;
    rig.wait_all("pods", "fieldSelector=spec.nodeName=any-0", |pods| {
        pods.len() == 3 && pods.iter().all(is_ready)
    })
    .await;
    release.nodes("admin", "drain any-0 --dry-run").await.ok();
    release
        .nodes("admin", "drain any-0 --deadline 3s --delete-blocked")
        .await;
    rig.wait_all(
        "pods",
        "fieldSelector=spec.nodeName=any-0",
        <[Value]>::is_empty,
    )
    .await;

    rig.patch(
        "nodes",
        "sim-0",
        json!({"metadata": {"labels": {"servicelb.flomesh.io/enablelb": "true"}}}),
    )
    .await;
    let real =
        json!({"metadata": {"name": "real", "labels": {"servicelb.flomesh.io/enablelb": "false"}}});
    rig.create("nodes", real).await;
    let allowed = json!({"metadata": {"annotations": {"farnode.dev/allow-daemonset": "true"}}, "spec": {"nodeSelector": null}});
    rig.workload(
        "daemonsets",
        "lb",
        merged(rig.template("lb", ""), allowed),
        json!({}),
    )
    .await;
    rig.patch(
        "daemonsets",
        "lb",
        json!({"metadata": {"labels": {"servicelb.flomesh.io/nodeselector": "false"}}}),
    )
    .await;
    rig.wait("daemonsets", "lb", |set| {
        set["spec"]["template"]["spec"]["nodeSelector"].is_object()
            && set["status"]["numberReady"] == 1
    })
    .await;
}

pub async fn uninstalling_leaves_only_the_data(release: &RunningRelease, far: &Pair) {
    let rig = &release.rig;
    let ours = async || {
        rig.list(
            "nodes",
            "labelSelector=farnode.dev/provider,farnode.dev/provider!=local",
        )
        .await
    };
    let plan = rig.tool("uninstall --dry-run").await.ok();
    for line in [
        "only these go: any,away,chart,far,sim\n",
        "node/far deleted",
        "pod/chart/steady evicted, with no controller",
        "daemonset/chart/lb restored",
        "persistentvolumeclaim/chart/kept",
    ] {
        assert!(plan.contains(line), "{plan}");
    }
    assert!(
        ours().await.len() == 4
            && !json!(ours().await).to_string().contains("uninstall")
            && is_ready(&rig.get("pods", "steady").await)
    );

    rig.tool("uninstall --provider any").await.ok();
    assert_eq!(ours().await.len(), 3);
    let budget = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "steady"}}});
    rig.create(
        "poddisruptionbudgets",
        json!({"metadata": {"name": "steady"}, "spec": budget}),
    )
    .await;
    rig.tool("uninstall --provider chart --timeout 1s")
        .await
        .fails_with("chart/steady (The disruption budget steady");
    rig.delete("poddisruptionbudgets", "steady", None).await;

    rig.tool("uninstall").await.ok();
    assert_eq!(
        rig.list("persistentvolumes", "").await[0]["spec"]["persistentVolumeReclaimPolicy"],
        "Retain"
    );
    rig.kubectl("delete pvc kept").await.ok();
    // Leaders go first, which is the order in which a standby could bring everything back. The cordon
    // keeps new pods from starting, which would know nothing of the uninstall.
    release.assert_nothing_was_forbidden().await;
    assert!(rig.get("nodes", "local").await["spec"]["unschedulable"].is_null());
    rig.kubectl("cordon local").await.ok();
    for service in ["node-controller", "taint"] {
        let leader = release.leader(service).await;
        let standbys =
            format!("logs -n farnode --tail=-1 -l app.kubernetes.io/component={service}");
        let holds_back = async || {
            rig.kubectl(&standbys)
                .await
                .stdout
                .contains("will not take over")
        };
        rig.kubectl(&format!("delete -n farnode pod {leader}"))
            .await
            .ok();
        until("the standby to hold back", holds_back).await;
    }
    release.assert_no_log_has_a_refusal();
    release.helm_line("uninstall farnode -n farnode").await.ok();
    rig.wait_all(&release.path("pods"), "", <[Value]>::is_empty)
        .await;

    assert!(ours().await.is_empty() && rig.pod_processes("steady").is_empty());
    let set = rig.get("daemonsets", "lb").await;
    assert!(
        set["spec"]["template"]["spec"]["nodeSelector"].is_null()
            && !set["metadata"]["annotations"]
                .to_string()
                .contains("farnode")
    );
    for kinds in ["pods", "secrets", "configmaps", "serviceaccounts"] {
        far.remote
            .wait_all(
                kinds,
                "labelSelector=farnode.dev/origin-cluster",
                <[Value]>::is_empty,
            )
            .await;
    }
    let kept = far.remote.list("persistentvolumeclaims", "").await;
    assert!(kept.len() == 1 && kept[0]["metadata"]["deletionTimestamp"].is_null());

    let left = rig
        .kubectl(
            "get clusterroles,roles,rolebindings,leases,secrets,services -A -o name -l app.kubernetes.io/name=farnode",
        )
        .await;
    assert_eq!(left.ok(), "");
}
