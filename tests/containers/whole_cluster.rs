//! What the API server of `farnode dev --containers` reaches, and what `dev` adds to which cluster.

use std::{fs, path::PathBuf, process::Command};

use farnode_dev::programs;

use crate::fixtures::*;

const METRICS_SERVER: &str = "sigs.k8s.io/metrics-server";
const METRICS_SERVER_VERSION: &str = "v0.8.1";
/// What `nice` exits with if there is no such program.
const NOT_FOUND: i32 = 127;
const METRICS_API: &str = "/apis/apiregistration.k8s.io/v1/apiservices/v1beta1.metrics.k8s.io";

#[tokio::test]
async fn the_api_server_reaches_pods_in_both_clusters() {
    needs_root!();
    let metrics_server = build_metrics_server();
    let resource = [("FARNODE_RESOURCE", "vendor.test/seats=1")];
    let dev = Dev::start_with(Rig::bare(&SHARED, "whole").await, &["--remote"], &resource).await;
    let rig = dev.rig_in_cluster("apps").await;
    rig.namespace("apps").await;

    proxies_lead_to_pods_and_services(&rig).await;
    a_daemon_set_needs_no_annotation(&rig).await;
    a_webhook_in_a_pod_judges_requests(&rig).await;
    usage_is_shown_and_scales_a_deployment(&rig).await;
    the_remote_has_its_own_addresses_and_a_way_home(&dev, &rig).await;
    if let Some(built) = metrics_server {
        the_real_metrics_server_takes_over(&dev, &rig, built).await;
    }
    assert!(!dev.rig.log("dev").contains("warning: cannot"));
    dev.interrupt().await;
}

/// Waits until kubectl succeeds, with the words in its output.
async fn shows(rig: &Rig, line: &str, words: &str) -> String {
    eventually(async || match rig.kubectl(line).await {
        output if output.code == 0 && output.stdout.contains(words) => Ok(output.stdout),
        output => Err(format!("{line}: {output:?}")),
    })
    .await
}

async fn proxies_lead_to_pods_and_services(rig: &Rig) {
    rig.kubectl("run web --image=nginx --port=80 --expose")
        .await
        .ok();
    for kinds in ["pods", "services"] {
        let line = format!("get --raw {}/web:80/proxy/", rig.path(kinds));
        shows(rig, &line, "web at 10.213.").await;
    }
    let closed = format!("get --raw {}/web:81/proxy/", rig.path("pods"));
    rig.kubectl(&closed).await.fails_with("refused");

    let lookup = "exec web -- nslookup -type=a web.apps.svc.cluster.local kube-dns.kube-system";
    shows(rig, lookup, "Address: 10.96.").await;
}

async fn a_daemon_set_needs_no_annotation(rig: &Rig) {
    let mut template = Pod::idle("").app("daemon").restart("Always").manifest("");
    template["metadata"]["name"].take();
    rig.workload("daemonsets", "daemon", template, json!({}))
        .await;
    rig.wait("daemonsets", "daemon", |set| {
        set["status"]["numberReady"] == 1
    })
    .await;
}

async fn a_webhook_in_a_pod_judges_requests(rig: &Rig) {
    let refusal = json!({"allowed": false, "status": {"message": "refused by $(hostname)"}});
    let client_config = serve_webhook(rig, "local", refusal).await;
    let webhook = json!({
        "name": "judge.apps.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "objectSelector": {"matchLabels": {"app": "judged"}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["services"]}],
        "clientConfig": client_config,
    });
    let path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    rig.create(
        path,
        json!({"metadata": {"name": "judge"}, "webhooks": [webhook]}),
    )
    .await;
    eventually(async || {
        match rig
            .kubectl("create service clusterip judged --tcp=80 --dry-run=server")
            .await
        {
            output if output.stderr.contains("refused by judge") => Ok(()),
            output => Err(format!("{output:?}")),
        }
    })
    .await;
}

async fn usage_is_shown_and_scales_a_deployment(rig: &Rig) {
    let busy = Pod::shell(
        "",
        "while true; do head -c 300000 /dev/zero | md5sum > /dev/null; sleep 0.1; done",
    )
    .app("busy")
    .restart("Always")
    .container(json!({"resources": {"requests": {"cpu": "2m"}}}));
    let mut template = busy.manifest("local");
    template["metadata"]["name"].take();
    rig.workload("deployments", "busy", template, json!({"replicas": 1}))
        .await;
    rig.kubectl("autoscale deployment busy --min=1 --max=2 --cpu=50%")
        .await
        .ok();

    let top = shows(rig, "top pods -l app=busy --containers", "main").await;
    assert!(!top.contains("web"), "{top}");
    shows(rig, "top pod web", "Mi").await;
    shows(rig, "top node local", "%").await;
    rig.kubectl("top pod absent").await.fails_with("NotFound");
    rig.wait("deployments", "busy", |set| {
        set["status"]["readyReplicas"] == 2
    })
    .await;
    rig.kubectl("delete deployment/busy hpa/busy").await.ok();
}

async fn the_remote_has_its_own_addresses_and_a_way_home(dev: &Dev, rig: &Rig) {
    let layer = Layer::new().program("bin/kubectl", 0o755, &program(programs::KUBECTL).await);
    let image = PUBLIC.push("whole/far:1", &catalog::nginx().layer(layer.plain()));
    let pod = Pod::of("far", &image).app("far").manifest("remote");
    rig.create("pods", pod).await;
    rig.kubectl("expose pod far --port=80").await.ok();
    rig.wait("pods", "far", is_ready).await;

    // Only home has this Service, and it refuses the pod by the name of its account there.
    let denied = rig.kubectl("exec far -- kubectl get service judge").await;
    denied.fails_with("system:serviceaccount:apps:default");
    shows(rig, "exec far -- wget -qO- far", "far at 10.214.").await;
    shows(
        rig,
        &format!("get --raw {}/far:80/proxy/", rig.path("pods")),
        "far at 10.214.",
    )
    .await;
    shows(rig, "top pod far", "Mi").await;

    let remote = format!("--kubeconfig {}/remote/kubeconfig", dev.root.display());
    shows(rig, &format!("{remote} get service far"), " 10.215.").await;
    let expose = format!(
        "{remote} expose service far --name=open --type=NodePort -o jsonpath={{..nodePort}}"
    );
    let node_port = format!("127.0.0.2:{}", rig.kubectl(&expose).await.ok());
    assert_contains(
        &eventually(async || http_get(&node_port, "/").await).await,
        "far at ",
    );
    shows(rig, "describe node local", "vendor.test/seats").await;
    assert!(
        !shows(rig, &format!("{remote} describe node worker"), "pods")
            .await
            .contains("seats")
    );
    shows(
        rig,
        &format!("{remote} get storageclasses"),
        "farnode (default)",
    )
    .await;
}

/// The program and its source, from its makers' Go module. It is built once, which takes minutes.
fn build_metrics_server() -> Option<(PathBuf, PathBuf)> {
    let module = format!("{METRICS_SERVER}@{METRICS_SERVER_VERSION}");
    let dir = debian::cache().join(format!("metrics-server-{METRICS_SERVER_VERSION}"));
    let go = |line: String| {
        // The build must not starve the tests that run beside it.
        let mut go = Command::new("nice");
        go.args(["-n", "19", "go"])
            .args(words(&line))
            .current_dir("/")
            .env("GOBIN", &dir)
            .env("CGO_ENABLED", "0");
        let output = go
            .output()
            .ok()
            .filter(|output| output.status.code() != Some(NOT_FOUND))?;
        assert!(output.status.success(), "go {line}: {output:?}");
        Some(output.stdout)
    };
    let Some(found) = go(format!("mod download -json {module}")) else {
        machine::skip("the real metrics-server needs Go");
        return None;
    };
    let program = dir.join("metrics-server");
    if !program.exists() {
        go(format!(
            "install -ldflags=-s {METRICS_SERVER}/cmd/metrics-server@{METRICS_SERVER_VERSION}"
        ));
    }
    let found: Value = serde_json::from_slice(&found).unwrap();
    Some((program, text(&found["Dir"]).into()))
}

/// It is an aggregated API that checks the API server's own certificate, and scrapes the nodes. Its
/// manifests are unchanged but for the image.
async fn the_real_metrics_server_takes_over(
    dev: &Dev,
    rig: &Rig,
    (program, source): (PathBuf, PathBuf),
) {
    let layer = Layer::new().program("metrics-server", 0o755, &program);
    let image = Image::empty()
        .layer(layer.plain())
        .settings(json!({"Entrypoint": ["/metrics-server"]}));
    let image = PUBLIC.push("whole/metrics-server:1", &image);
    let manifests = dev
        .paste(&format!(
            "kubectl kustomize '{}/manifests/base'",
            source.display()
        ))
        .await;
    let is_image = |word: &&str| word.ends_with("/metrics-server:master");
    let theirs = manifests.split_whitespace().find(is_image).unwrap();
    let file = rig.dir.join("metrics-server.yaml");
    fs::write(&file, manifests.replace(theirs, &image)).unwrap();

    dev.paste(&format!("kubectl apply -f {}", file.display()))
        .await;
    let api = rig
        .request("GET", METRICS_API, "json", Value::Null)
        .await
        .unwrap();
    assert_eq!(api["spec"]["service"]["name"], "metrics-server");
    dev.paste("kubectl -n kube-system rollout status deployment/metrics-server")
        .await;
    shows(rig, "top pod web", "Mi").await;
    shows(rig, "top node local", "%").await;
}

#[tokio::test]
async fn a_cluster_that_dev_joins_gets_nothing_added_and_grants_nothing() {
    needs_root!();
    let rig = Rig::new("joined").await;
    let kubeconfig = format!("--kubeconfig={}", rig.kubeconfig.display());
    let wider = [
        ("FARNODE_GRANT_SERVICES", "joined"),
        ("FARNODE_HOST_PATH", "/usr"),
    ];
    let dev = Dev::start_with(rig, &[&kubeconfig, "--node=joined"], &wider).await;
    let rig = &dev.rig;

    rig.create("pods", Pod::idle("plain").manifest("joined"))
        .await;
    assert_contains(
        &rig.event("plain", "MissingClusterDNS").await,
        "--grant-services=joined",
    );
    let prying = Pod::idle("prying").data_volume(json!({"hostPath": {"path": "/usr"}}));
    rig.create("pods", prying.manifest("joined")).await;
    rig.wait("pods", "prying", |pod| {
        pod["status"]["reason"] == "ProviderRefused"
    })
    .await;

    let all = rig
        .kubectl("get storageclasses,apiservices,services --all-namespaces")
        .await
        .ok();
    for added in ["(default)", "metrics.k8s.io", "kube-dns"] {
        assert!(!all.contains(added), "{all}");
    }
    dev.interrupt().await;
}
