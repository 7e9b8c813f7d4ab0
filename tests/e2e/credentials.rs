//! Credentials that change, expire or are refused while a process runs.

use std::{fs, path::Path};

use farnode_dev::control_plane;
use farnode_proto::provider::Pod;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use crate::harness::*;

async fn token_of(rig: &Rig, namespace: &str, account: &str, spec: Value) -> String {
    let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
    text(&rig.create(&path, json!({"spec": spec})).await["status"]["token"]).to_owned()
}

/// A token that may do anything.
async fn admin_token(rig: &Rig) -> String {
    let name = &rig.name;
    let rights = format!("--clusterrole cluster-admin --serviceaccount {name}:default");
    rig.kubectl(&format!("create clusterrolebinding {name} {rights}"))
        .await
        .ok();
    token_of(rig, name, "default", json!({})).await
}

async fn readyz(socket: &Path) -> std::io::Result<String> {
    let mut http = UnixStream::connect(socket).await?;
    http.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").await?;
    let mut response = String::new();
    http.read_to_string(&mut response).await?;
    Ok(response)
}

/// Waits until the process, which has [`Rig::metrics_flag`], says in every way that it is refused.
async fn wait_until_refused(rig: &Rig, name: &str) {
    const WHY: &str = "not ready: the API server refuses the credential from the kubeconfig";
    let socket = rig.dir.join(format!("{name}.http"));
    eventually(async || match readyz(&socket).await {
        Ok(response) if response.contains(" 503 ") && response.contains(WHY) => Ok(()),
        other => Err(format!("{name} answers {other:?}")),
    })
    .await;
    rig.wait_for_log(name, WHY).await;
    assert_eq!(rig.metric(name, "farnode_ready").await, Some(0));
    until(&format!("{name} to fail gRPC's health check"), async || {
        !farnode_clients::is_serving(&rig.socket(name)).await
    })
    .await;
}

#[tokio::test]
async fn every_service_says_that_its_token_is_refused_and_takes_a_new_one() {
    const SERVICES: [&str; 4] = ["cache", "node-controller", "sync", "taint"];
    let mut rig = Rig::new("new-token").await;
    let name = rig.name.clone();
    let token_file = rig.dir.join("token");
    fs::write(&token_file, "hunter2\n").unwrap();
    rig.kubeconfig = rig.kubeconfig_with("kubeconfig", |config| {
        config["users"][0]["user"] = json!({"tokenFile": "token"});
    });

    let _mock = rig.mock(&name).await;
    let metrics = |service| rig.metrics_flag(service);
    let elect = format!("--leader-elect --leader-elect-namespace {name}");
    rig.start("cache", &format!("informer-cache {}", metrics("cache")));
    rig.controller(&[&name], &metrics("node-controller"));
    rig.sync(&[&name], &format!("{elect} {}", metrics("sync")));
    let taint = format!(
        "taint --cache {} --drain-selector farnode.dev/provider={name} --pin-daemonsets=false {}",
        rig.socket("cache"),
        metrics("taint")
    );
    rig.start("taint", &taint);
    for service in SERVICES {
        wait_until_refused(&rig, service).await;
    }

    let token = admin_token(&rig).await;
    fs::write(&token_file, format!("{token}\n")).unwrap();
    rig.wait("nodes", &name, is_ready).await;
    rig.pod("a", json!({})).await;
    rig.wait("pods", "a", is_ready).await;
    for service in SERVICES {
        rig.serving(service).await;
        let log = rig.log(service);
        assert!(!log.contains("hunter2") && !log.contains(&token));
    }
}

#[tokio::test]
async fn the_cluster_provider_survives_the_revocation_of_its_token() {
    let pair = Pair::new("far-token").await;
    let Pair { home, remote, .. } = &pair;
    let set_token = async |spec| {
        let token = token_of(remote, "farnode-remote", "farnode-provider", spec).await;
        let mut config: Value =
            serde_json::from_slice(&fs::read(&pair.credentials).unwrap()).unwrap();
        config["users"][0]["user"] = json!({"token": token});
        fs::write(&pair.credentials, config.to_string()).unwrap();
    };
    // A token that is bound to a Secret is revoked with it.
    let secrets = "/api/v1/namespaces/farnode-remote/secrets";
    let anchor = json!({"metadata": {"name": "far-token"}});
    remote.create(secrets, anchor).await;
    let anchor = json!({"apiVersion": "v1", "kind": "Secret", "name": "far-token"});
    set_token(json!({"boundObjectRef": anchor})).await;

    let _mock = pair.mock().await;
    let flags = format!("--remote-grace 4s {}", home.metrics_flag("far-token"));
    pair.join(&flags, "--provider-grace 2s", "").await;
    remote.delete(secrets, "far-token", None).await;
    wait_until_refused(home, "far-token").await;
    home.wait("nodes", "far-token", |node| {
        text(&condition(node, "Ready")["message"]).contains("refuses the credential")
    })
    .await;

    set_token(json!({})).await;
    home.serving("far-token").await;
    home.wait("nodes", "far-token", is_ready).await;
    home.pod("a", json!({})).await;
    home.wait("pods", "a", is_ready).await;
}

#[tokio::test]
async fn a_new_authority_and_a_new_certificate_are_used_without_a_restart() {
    let rig = Rig::new("new-certs").await;
    let install = |from: &str, to: &str| {
        fs::copy(rig.cluster.dir.join("pki").join(from), rig.dir.join(to)).unwrap();
    };
    // The API server has nothing to do with etcd's authority.
    install("etcd-ca.crt", "ca.crt");
    install("etcd.crt", "client.crt");
    install("etcd.key", "client.key");
    let kubeconfig = rig.kubeconfig_with("kubeconfig", |config| {
        let cluster = &mut config["clusters"][0]["cluster"];
        *cluster = json!({"server": cluster["server"], "certificate-authority": "ca.crt"});
        config["users"][0]["user"] =
            json!({"client-certificate": "client.crt", "client-key": "client.key"});
    });
    let client = control_plane::client(&kubeconfig).await.unwrap();
    let ask = async || {
        let answer = client.apiserver_version().await;
        answer.map_err(farnode_kube::ApiError::from)
    };
    let error = ask().await.unwrap_err();
    assert!(error.message.contains("certificate"), "{error}");

    install("ca.crt", "ca.crt");
    until("the server to be trusted, and to refuse", async || {
        ask().await.is_err_and(|error| error.is(401))
    })
    .await;
    // The connection that was refused is still open.
    install("admin.crt", "client.crt");
    install("admin.key", "client.key");
    eventually(async || ask().await.map_err(|error| error.message)).await;
}

#[tokio::test]
async fn a_service_runs_its_plugin_once_and_skips_a_missing_kubeconfig() {
    let mut rig = Rig::new("plugin").await;
    let answer = json!({"status": {"token": admin_token(&rig).await}});
    let runs = rig.dir.join("runs");
    let kubeconfig = rig.kubeconfig_with("kubeconfig", |config| {
        config["users"][0]["user"] = json!({"exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "sh",
            "args": ["-c", "echo run >> $0; printenv ANSWER", runs],
            "env": [{"name": "ANSWER", "value": answer.to_string()}],
        }});
    });
    rig.kubeconfig = std::env::join_paths([rig.dir.join("missing"), kubeconfig])
        .unwrap()
        .into();

    let _mock = rig.mock("plugin").await;
    rig.controller(
        &["plugin"],
        "--leader-elect --leader-elect-namespace plugin",
    );
    rig.wait("nodes", "plugin", is_ready).await;
    rig.wait("leases", "plugin", Value::is_object).await;
    assert_eq!(fs::read_to_string(runs).unwrap(), "run\n");
}

#[tokio::test]
async fn a_new_pod_waits_while_its_secret_cannot_be_watched() {
    let mut rig = Rig::new("stale").await;
    let proxy = Proxy::before(&mut rig).await;
    let mock = rig.mock("stale").await;
    rig.services(&["stale"], "", "");
    rig.wait("nodes", "stale", is_ready).await;
    let secret = json!({"metadata": {"name": "login"}, "stringData": {"PASSWORD": "old"}});
    rig.create("secrets", secret).await;
    let start = async |name| {
        let container = json!({"envFrom": [{"secretRef": {"name": "login"}}]});
        rig.script(name, "true", container, json!({})).await
    };
    let running = start("running").await;
    rig.wait("pods", "running", is_ready).await;
    until("its watch", async || proxy.open_watches("/secrets") > 0).await;

    proxy.set_rule(|line| {
        if line.contains("/secrets") && line.contains("watch=true") {
            Verdict::Fail(403)
        } else {
            Verdict::Pass
        }
    });
    proxy.cut();
    rig.wait_for_log("sync", "cannot watch an object").await;
    let change = json!({"stringData": {"PASSWORD": "new"}});
    rig.patch("secrets", "login", change).await;
    let new = start("new").await;
    let why = rig.event("new", "Failed").await;
    assert!(why.contains("\"login\": its watch is failing"), "{why}");

    // A pod that runs keeps what it has, even if it is built again.
    let relabel = json!({"metadata": {"labels": {"edited": "yes"}}});
    rig.patch("pods", "running", relabel).await;
    let has_password = |pod: &Pod, password: &str| {
        let mut variables = pod.containers[0].env.iter();
        variables.any(|variable| variable.name == "PASSWORD" && variable.value == password)
    };
    let is_edited = |pod: &Pod| pod.labels.contains_key("edited");
    assert!(has_password(
        &mock.received(&running, is_edited).await,
        "old"
    ));
    assert_eq!(mock.wire.applies(&new), 0);

    proxy.set_rule(|_| Verdict::Pass);
    mock.received(&new, |pod| has_password(pod, "new")).await;
    assert_eq!(mock.wire.applies(&new), 1);
}
