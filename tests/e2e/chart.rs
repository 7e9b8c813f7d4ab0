//! The Helm chart, from its installation to its removal. It is one story, since it has a whole cluster to itself.

use farnode_dev::{control_plane::free_port, janitor::JanitorChore, programs};

use crate::harness::*;

#[tokio::test]
async fn the_chart_installs_upgrades_and_uninstalls() {
    let (cluster, _running) = own_cluster();
    let mut release = Release::new(cluster, "chart").await;
    bad_values_are_named(&release).await;
    release.helm("install", json!({})).await.ok();
    release.roll().await;
    release.rig.wait("nodes", "sim-0", is_ready).await;
    pods_are_restricted_and_keep_off_our_nodes(&release).await;
    accounts_may_do_no_more_than_they_must(&release).await;
    certificates_open_only_their_own_doors(&release).await;

    let far = Pair::new("chart-far").await;
    let _mock = far.mock().await;
    let values = with_every_kind_of_provider(&release, &far).await;
    let certificates = async |release: &Release| {
        release
            .rig
            .list(
                "/api/v1/namespaces/system/secrets",
                "fieldSelector=type=kubernetes.io/tls",
            )
            .await
    };
    let before = certificates(&release).await;
    release.helm("upgrade", values.clone()).await.ok();
    let after = certificates(&release).await;
    assert!(
        before.len() == 7
            && before
                .iter()
                .all(|old| after.iter().any(|new| new["data"] == old["data"]))
    );
    release.roll().await;
    for node in ["chart", "far", "any-0"] {
        release.rig.wait("nodes", node, is_ready).await;
    }

    a_rolling_upgrade_restarts_no_pod(&mut release, values).await;
    let prometheus = start_prometheus(&release).await;
    claims_and_objects_reach_the_remote(&release, &far).await;
    drains_and_daemon_sets_work(&release).await;
    the_dashboard_and_the_alerts_find_their_metrics(&release, &prometheus).await;
    uninstalling_leaves_only_the_data(&release, &far).await;
}

async fn bad_values_are_named(release: &Release) {
    let sim = json!({"name": "a", "builtin": "sim"});
    for (values, words) in [
        (json!({"replica": 2}), "replica"),
        (json!({"providers": [{"name": "a"}]}), "providers/0"),
        (
            json!({"providers": [{"name": "A b", "builtin": "sim"}]}),
            "providers/0/name",
        ),
        (
            json!({"providers": [{"name": "a", "builtin": "sim", "address": "h:1"}]}),
            "providers/0",
        ),
        (
            json!({"providers": [{"name": "a", "builtin": "cluster"}]}),
            "needs homeApiServer",
        ),
        (
            json!({"providers": [sim, sim]}),
            "two providers are named a",
        ),
    ] {
        release.helm("install", values).await.fails_with(words);
    }
    let managed = release
        .helm(
            "template",
            json!({"tls": {"certManager": {"enabled": true}}}),
        )
        .await
        .ok();
    assert!(
        !managed.contains("kind: Secret")
            && managed.matches("secretName: farnode-sync-tls").count() == 2
    );
    let plain = release
        .helm("template", json!({"tls": {"enabled": false}}))
        .await
        .ok();
    assert!(plain.contains("--insecure=true") && !plain.contains("tls"));
}

async fn pods_are_restricted_and_keep_off_our_nodes(release: &Release) {
    let rig = &release.rig;
    for pod in rig
        .wait_all("/api/v1/namespaces/system/pods", "", |pods| pods.len() == 9)
        .await
    {
        let spec = serde_json::from_value(pod["spec"].clone()).unwrap();
        let selects = |labels: Value| {
            farnode_rules::placement::selects(&spec, "n", &serde_json::from_value(labels).unwrap())
        };
        assert!(
            selects(json!({}))
                && !selects(json!({"farnode.dev/provider": "sim"}))
                && pod["spec"]["nodeName"].is_null()
        );
        assert!(pod["spec"]["containers"][0]["resources"]["requests"]["memory"].is_string());
    }
    assert_eq!(
        rig.list("/apis/policy/v1/namespaces/system/poddisruptionbudgets", "")
            .await
            .len(),
        4
    );
    assert_eq!(
        rig.list(
            "/apis/networking.k8s.io/v1/namespaces/system/networkpolicies",
            ""
        )
        .await
        .len(),
        5
    );
    rig.create(
        "pods",
        merged(
            rig.template("first", ""),
            json!({"metadata": {"name": "first"}, "spec": {"nodeSelector": null}}),
        ),
    )
    .await;
    rig.wait("pods", "first", is_ready).await;
}

async fn accounts_may_do_no_more_than_they_must(release: &Release) {
    let accounts = [
        "informer-cache",
        "node-controller",
        "sync",
        "taint",
        "provider-sim",
    ];
    for (request, allowed) in [
        ("list secrets", "sync"),
        ("watch secrets", "sync"),
        ("get secrets", ""),
        ("list configmaps", "sync"),
        ("create serviceaccounts/token", "sync"),
        ("update pods/status", "sync"),
        ("create pods", ""),
        ("create pods/exec", ""),
        ("delete pods", "sync taint"),
        ("create pods/eviction", "taint"),
        ("create nodes", "node-controller"),
        ("delete nodes", "node-controller"),
        ("patch nodes", "node-controller taint"),
        ("get nodes/proxy", ""),
        ("create events", "node-controller sync taint"),
    ] {
        let (verb, path) = request.split_once(' ').unwrap();
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        for account in accounts {
            let attributes = json!({"verb": verb, "resource": resource, "subresource": subresource, "namespace": "default"});
            let spec = json!({"user": format!("system:serviceaccount:system:farnode-{account}"), "resourceAttributes": attributes});
            let review = release
                .rig
                .create(
                    "/apis/authorization.k8s.io/v1/subjectaccessreviews",
                    json!({"spec": spec}),
                )
                .await;
            assert_eq!(
                review["status"]["allowed"],
                allowed.contains(account),
                "{account}: {request}"
            );
        }
    }
    let rules = release
        .rig
        .kubectl("auth can-i --list --no-headers --as system:serviceaccount:system:farnode-informer-cache -n system")
        .await
        .ok();
    let writes = rules.lines().filter(|rule| {
        !rule.starts_with("selfsubject")
            && !rule.ends_with("[get]")
            && !rule.ends_with("[list watch]")
    });
    assert_eq!(writes.collect::<Vec<_>>(), [""; 0]);
}

impl Rig {
    async fn nodes_with(&self, release: &Release, holder: &str, line: &str) -> Output {
        let dir = release.secret(&format!("farnode-{holder}-tls")).await;
        let tls = format!(
            "--tls-cert-file {0}/tls.crt --tls-key-file {0}/tls.key --tls-ca-file {0}/ca.crt",
            dir.display()
        );
        farnode(&format!(
            "nodes --server {} {tls} {line}",
            release.service("taint")
        ))
        .await
    }
}

async fn certificates_open_only_their_own_doors(release: &Release) {
    let grpcurl = async |holder: &str, line: &str| {
        let mut command =
            tokio::process::Command::new(SHARED.programs.path(&programs::GRPCURL).unwrap());
        run(command
            .args(words(line))
            .current_dir(release.secret(&format!("farnode-{holder}-tls")).await))
        .await
    };
    for (command, expected) in crate::docs::commands("docs/tls.md") {
        let servers = [
            ("7440", "informer-cache"),
            ("7441", "taint"),
            ("7450", "provider-sim"),
        ];
        let line = servers.iter().fold(command, |line, (port, name)| {
            line.replace(&format!("127.0.0.1:{port}"), release.service(name))
        });
        assert!(
            grpcurl("admin", &line["grpcurl".len()..])
                .await
                .ok()
                .contains(&expected),
            "{line}"
        );
    }
    for (server, callers) in [
        ("informer-cache", "sync taint admin"),
        ("taint", "admin"),
        ("provider-sim", "node-controller sync admin"),
        ("sync", "admin"),
    ] {
        for holder in [
            "provider-sim",
            "informer-cache",
            "node-controller",
            "sync",
            "taint",
            "admin",
        ] {
            let line = format!(
                "-cacert ca.crt -cert tls.crt -key tls.key -servername farnode-{server} {} list",
                release.service(server)
            );
            let output = grpcurl(holder, &line).await;
            assert_eq!(
                output.stderr.contains("PermissionDenied"),
                !callers.contains(holder),
                "{holder} to {server}: {output:?}"
            );
            assert_eq!(
                output.code == 0,
                callers.contains(holder),
                "{holder} to {server}: {output:?}"
            );
        }
    }
    release
        .rig
        .nodes_with(release, "provider-sim", "list")
        .await
        .fails_with("--allow-peer");
    assert!(
        release
            .rig
            .nodes_with(release, "admin", "list")
            .await
            .ok()
            .contains("sim-0")
    );
}

async fn with_every_kind_of_provider(release: &Release, far: &Pair) -> Value {
    let rig = &release.rig;
    let state = release.rig.state();
    rig.cluster.janitor.add(JanitorChore::Halt(state.clone()));
    let credentials = json!({"metadata": {"name": "remote"}, "stringData": {"config": std::fs::read_to_string(&far.credentials).unwrap()}});
    rig.create("/api/v1/namespaces/system/secrets", credentials)
        .await;
    rig.kubectl(&format!("apply -f {}", source("deploy/storage-class.yaml")))
        .await
        .ok();
    let bubblewrap = SHARED.programs.path(&programs::BUBBLEWRAP).unwrap();
    let providers = json!([
        {"name": "sim", "builtin": "sim"},
        {"name": "chart", "builtin": "process", "args": [format!("--bubblewrap={}", bubblewrap.display())]},
        {"name": "far", "builtin": "cluster",
         "args": ["--client-kubeconfig=/remote/config", "--remote-node-selector=farnode.dev/provider=chart-far", "--namespace-template=chart-far"],
         "volumes": [{"name": "remote", "secret": {"secretName": "remote"}}], "volumeMounts": [{"name": "remote", "mountPath": "/remote"}]},
        {"name": "any", "image": "any", "command": ["farnode", "provider", "sim", "--node-prefix=any"]},
        {"name": "away", "address": format!("127.0.0.1:{}", free_port().unwrap())},
    ]);
    json!({"homeApiServer": "https://home.invalid", "providers": providers, "kubelet": {"approve": true}})
}

/// Runs a pod that needs everything that sync can send, through an upgrade to a new image.
async fn a_rolling_upgrade_restarts_no_pod(release: &mut Release, values: Value) {
    let rig = &release.rig;
    rig.create(
        "secrets",
        json!({"metadata": {"name": "s"}, "stringData": {"A": "sealed"}}),
    )
    .await;
    rig.create(
        "configmaps",
        json!({"metadata": {"name": "c"}, "data": {"B": "open"}}),
    )
    .await;
    let sources =
        json!({"envFrom": [{"secretRef": {"name": "s"}}, {"configMapRef": {"name": "c"}}]});
    let script =
        "test -s /var/run/secrets/kubernetes.io/serviceaccount/token && echo $A $B; exec sleep 600";
    rig.script("steady", script, sources, json!({})).await;
    rig.wait("pods", "steady", is_ready).await;
    let logs = async |rig: &Rig| {
        until("the pod's log", async || {
            rig.kubectl("logs steady").await.stdout == "sealed open\n"
        })
        .await
    };
    logs(rig).await;

    let processes = rig.pod_processes("steady");
    let nodes = rig.history("nodes", "").await;
    let pods = rig.history("pods", "").await;
    // As a kubelet would, for the chart to see that these providers work.
    for provider in ["sim", "chart"] {
        let selector = format!("labelSelector=app.kubernetes.io/component=provider-{provider}");
        let pods = "/api/v1/namespaces/system/pods";
        let pod = rig
            .wait_all(pods, &selector, |pods| pods.len() == 1)
            .await
            .remove(0);
        rig.patch(
            pods,
            &format!("{}/status", name_of(&pod)),
            json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}),
        )
        .await;
        let ready = |deployment: &Value| deployment["status"]["readyReplicas"] == 1;
        rig.wait(
            "/apis/apps/v1/namespaces/system/deployments",
            &format!("farnode-provider-{provider}"),
            ready,
        )
        .await;
    }
    let old = release.replicas();
    release
        .helm("upgrade", merged(values, json!({"image": {"tag": "next"}})))
        .await
        .ok();
    release.roll().await;
    assert_eq!(
        release
            .replicas()
            .iter()
            .filter(|new| old.iter().all(|old| old.name != new.name))
            .count(),
        9
    );

    let rig = &release.rig;
    logs(rig).await;
    assert_eq!(
        rig.kubectl("exec steady -- printenv A").await.ok(),
        "sealed\n"
    );
    // With a token, as metrics-server asks. This one is recognised, and may not.
    let node = rig.get("nodes", "chart").await;
    let token = rig.kubeconfig_of("chart", "default").await;
    let kubelet = format!(
        "https://{}:10250",
        text(&node["status"]["addresses"][0]["address"])
    );
    let scrape = format!(
        "--kubeconfig {} --server {kubelet} get --raw /nodes/chart/metrics/resource",
        token.display()
    );
    rig.kubectl(&scrape)
        .await
        .fails_with("system:serviceaccount:chart:default");
    rig.round_trip().await;
    // sync works on one pod serially, so it shows this edit only after all that the upgrade did.
    let edit = json!({"spec": {"activeDeadlineSeconds": 86_400}});
    let edited = rig.patch("pods", "steady", edit).await;
    pods.wait(|pod| {
        name_of(pod) == "steady"
            && pod["status"]["observedGeneration"] == edited["metadata"]["generation"]
    })
    .await;
    assert!(
        nodes.states().iter().all(is_ready) && rig.pod_processes("steady").starts_with(&processes)
    );
    let untouched =
        |pod: &Value| is_ready(pod) && pod["status"]["containerStatuses"][0]["restartCount"] == 0;
    assert!(
        pods.states()
            .iter()
            .filter(|pod| !is_probe(name_of(pod)))
            .all(untouched)
    );

    let status = eventually(async || {
        let status = rig.tool("status").await.ok();
        let away = status.lines().any(|line| {
            line.starts_with("away") && line.contains("DOWN") && line.contains("refused")
        });
        if away && !status.contains("NO LIVE LEADER") {
            Ok(status)
        } else {
            Err(status)
        }
    })
    .await;
    assert!(
        status.contains("system/farnode-sync, renewed")
            && status.contains("far can: ")
            && status.lines().count() < 40,
        "{status}"
    );
}

async fn start_prometheus(release: &Release) -> String {
    let rig = &release.rig;
    let address = format!("127.0.0.1:{}", free_port().unwrap());
    let own = release
        .replicas()
        .into_iter()
        .filter(|replica| replica.component != "provider-any");
    let targets: Value = own
        .map(|replica| json!({"targets": [format!("{}:9090", replica.ip)], "labels": {"job": replica.component}}))
        .collect();
    let config = json!({"global": {"scrape_interval": "1s"}, "rule_files": [source("deploy/chart/monitoring/alerts.yaml")],
                        "scrape_configs": [{"job_name": "farnode", "static_configs": targets}]});
    std::fs::write(rig.dir.join("prometheus.yml"), config.to_string()).unwrap();
    let mut prometheus = std::process::Command::new(program(programs::PROMETHEUS).await);
    prometheus
        .arg(format!("--web.listen-address={address}"))
        .current_dir(&rig.dir);
    rig.adopt("prometheus", prometheus);
    address
}

async fn claims_and_objects_reach_the_remote(release: &Release, far: &Pair) {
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

async fn drains_and_daemon_sets_work(release: &Release) {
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
    rig.nodes_with(release, "admin", "drain any-0 --dry-run")
        .await
        .ok();
    rig.nodes_with(
        release,
        "admin",
        "drain any-0 --deadline 3s --delete-blocked",
    )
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

async fn the_dashboard_and_the_alerts_find_their_metrics(release: &Release, prometheus: &str) {
    let ask = async |path: &str| {
        Ok::<Value, String>(
            serde_json::from_str(&http_get(prometheus, &format!("/api/v1/{path}")).await?).unwrap(),
        )
    };
    let finds = async |query: &str| {
        let encoded: String = query
            .replace("$__rate_interval", "5m")
            .bytes()
            .map(|byte| format!("%{byte:02x}"))
            .collect();
        eventually(async || {
            ask(&format!("query?query={encoded}")).await?["data"]["result"]
                .get(0)
                .map(drop)
                .ok_or(format!("nothing for {query}"))
        })
        .await;
    };
    let dashboard: Value = serde_json::from_str(
        &std::fs::read_to_string(source("deploy/chart/monitoring/dashboard.json")).unwrap(),
    )
    .unwrap();
    assert!(items(&dashboard["panels"]).len() > 10);
    for panel in items(&dashboard["panels"]) {
        let target = &panel["targets"][0];
        finds(text(&target["expr"])).await;
        for label in text(&target["legendFormat"])
            .split("{{")
            .filter_map(|part| Some(part.split_once("}}")?.0))
        {
            finds(&format!("label_replace({}, \"has\", \"yes\", \"{label}\", \".+\") and on(has) label_replace(vector(1), \"has\", \"yes\", \"\", \"\")", text(&target["expr"]))).await;
        }
    }
    let rules = ask("rules").await.unwrap()["data"]["groups"][0]["rules"].take();
    assert!(items(&rules).len() > 5);
    for rule in items(&rules) {
        for metric in text(&rule["query"])
            .split(|c: char| !c.is_ascii_lowercase() && c != '_')
            .filter(|word| word.starts_with("farnode_"))
        {
            finds(metric).await;
        }
    }
    let labels = ask("labels").await.unwrap()["data"].take();
    assert!(
        ["pod", "uid", "node"]
            .iter()
            .all(|label| !items(&labels).contains(&json!(label))),
        "{labels}"
    );
    release.rig.kill("prometheus");
}

async fn uninstalling_leaves_only_the_data(release: &Release, far: &Pair) {
    let rig = &release.rig;
    let ours = async || {
        rig.list("nodes", "labelSelector=farnode.dev/provider")
            .await
    };
    let plan = rig.tool("uninstall --dry-run").await.ok();
    for line in [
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
    // Leaders first, which is the order that could bring everything back.
    let mut replicas = release.replicas();
    replicas.sort_by_key(|replica| !rig.log(&replica.name).contains("\"leading\""));
    for replica in replicas {
        release.stop(&replica).await;
    }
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

    release.helm("uninstall", json!({})).await.ok();
    let left = rig
        .kubectl(
            "get clusterroles,roles,rolebindings,leases,secrets,services -A -o name -l app.kubernetes.io/name=farnode",
        )
        .await;
    assert_eq!(left.ok(), "");
}
