//! The kubelet API as metrics-server and strangers meet it: who gets in, metrics, and its certificate.

use farnode_kube::ApiError;
use k8s_openapi::ByteString;
use rcgen::{CertificateParams, CertificateSigningRequestParams, DnType, Issuer, KeyPair};

use crate::harness::*;

/// A client of the node's own port. `user` is the `user` of a kubeconfig.
async fn direct(rig: &Rig, node: &str, user: Value, verify: bool) -> kube::Client {
    let node = rig
        .wait("nodes", node, |node| {
            node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"].as_u64() > Some(0)
        })
        .await;
    let server = format!(
        "https://{}:{}",
        text(&node["status"]["addresses"][0]["address"]),
        node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]
    );
    let path = rig.kubeconfig_with("direct", |config| {
        let cluster = &mut config["clusters"][0]["cluster"];
        *cluster = merged(
            cluster.take(),
            if verify {
                json!({"server": server})
            } else {
                json!({"server": server, "insecure-skip-tls-verify": true, "certificate-authority-data": null})
            },
        );
        config["users"][0]["user"] = user;
    });
    farnode_dev::control_plane::client(&path).await.unwrap()
}

async fn get(client: &kube::Client, path: &str) -> Result<String, ApiError> {
    Ok(client
        .request_text(http::Request::get(path).body(Vec::new()).unwrap())
        .await?)
}

async fn code(client: &kube::Client, path: &str) -> u16 {
    get(client, path)
        .await
        .map_or_else(|error| error.code.unwrap(), |_| 200)
}

fn pki(file: &str) -> std::path::PathBuf {
    SHARED.dir.join("pki").join(file)
}

fn holder(name: &str) -> Value {
    json!({"client-certificate": pki(&format!("{name}.crt")), "client-key": pki(&format!("{name}.key"))})
}

/// A service account's token, with a role on nodes.
async fn account(rig: &Rig, name: &str, role: &str) -> Value {
    let unique = format!("{}-{name}", rig.name);
    for line in [
        format!("create serviceaccount {name}"),
        format!("create clusterrole {unique} {role}"),
        format!(
            "create clusterrolebinding {unique} --clusterrole {unique} --serviceaccount {}:{name}",
            rig.name
        ),
    ] {
        rig.kubectl(&line).await.ok();
    }
    json!({"token": rig.kubectl(&format!("create token {name}")).await.ok().trim()})
}

#[tokio::test]
async fn it_is_closed_to_all_but_those_allowed_on_the_pods_own_node() {
    let mut rig = Rig::new("closed").await;
    let proxy = Proxy::before(&mut rig).await;
    let reader = account(
        &rig,
        "reader",
        "--verb get --resource nodes/proxy --resource-name closed-0",
    )
    .await;
    rig.start("closed", "provider sim --nodes 2 --node-prefix closed");
    rig.services(&["closed"], &kubelet_flags(), "");
    for (name, node) in [("mine", "closed-0"), ("theirs", "closed-1")] {
        rig.pod(name, json!({"spec": {"nodeName": node}})).await;
        rig.wait("pods", name, is_ready).await;
    }
    let logs = |pod: &str| format!("/containerLogs/closed/{pod}/main");
    for stranger in [json!({}), json!({"token": "forged"}), holder("etcd")] {
        let client = direct(&rig, "closed-0", stranger, true).await;
        for path in [
            &logs("mine"),
            "/healthz",
            "/nodes/closed-0/metrics/resource",
            "/nowhere",
        ] {
            assert_eq!(code(&client, path).await, 401, "{path}");
        }
    }
    let client = direct(&rig, "closed-0", reader.clone(), true).await;
    assert_eq!(get(&client, &logs("mine")).await.unwrap(), "main started\n");
    let asked = || {
        [
            "tokenreviews",
            "subjectaccessreviews",
            "GET /api/v1/namespaces/closed/pods/mine",
        ]
        .map(|words| proxy.requests(&[words]).len())
    };
    let before = asked();
    get(&client, &logs("mine")).await.unwrap();
    assert_eq!(asked(), [before[0], before[1], before[2] + 1]);
    assert!(
        get(&client, "/nodes/closed-0/pods")
            .await
            .unwrap()
            .contains("\"name\":\"mine\"")
    );
    // Reading does not allow exec, even by GET, and a pod that does not exist looks like one that is forbidden.
    for path in [
        &logs("theirs"),
        &logs("nobody"),
        "/exec/closed/mine/main?command=id&output=1",
        "/attach/closed/mine/main?output=1",
        "/portForward/closed/mine",
        "/nodes/closed-0/stats/summary",
        "/nodes/closed-1/pods",
        "/nodes/closed-0/metrics/probes",
        "/nodes/closed-1/runningpods/",
    ] {
        assert_eq!(code(&client, path).await, 403, "{path}");
    }

    let admin = direct(&rig, "closed-0", holder("admin"), true).await;
    for (path, expected) in [
        ("/healthz", 200),
        ("/nodes/closed-1/stats/summary", 200),
        ("/metrics/resource", 404),
        ("/metrics/cadvisor", 200),
        ("/runningpods/", 404),
        (&logs("nobody"), 404),
        ("/nodes/other/pods", 404),
    ] {
        assert_eq!(code(&admin, path).await, expected, "{path}");
    }
    assert!(!rig.log("node-controller").contains(text(&reader["token"])));

    // With authorities of its own, and a self-signed certificate.
    let port = rig.get("nodes", "closed-0").await["status"]["daemonEndpoints"].clone();
    rig.controller(
        &["closed"],
        &format!(
            "--kubelet-listen 127.0.0.1:0 --client-ca-file {}",
            pki("etcd-ca.crt").display()
        ),
    );
    rig.wait("nodes", "closed-0", |node| {
        node["status"]["daemonEndpoints"] != port
    })
    .await;
    for (name, expected) in [("admin", 401), ("etcd", 403)] {
        assert_eq!(
            code(
                &direct(&rig, "closed-0", holder(name), false).await,
                "/healthz"
            )
            .await,
            expected
        );
    }
}

#[tokio::test]
async fn metrics_server_can_read_real_use() {
    let rig = Rig::new("usage").await;
    let scraper = account(
        &rig,
        "scraper",
        "--verb get --resource nodes/metrics,nodes/stats",
    )
    .await;
    rig.process_provider("--pod-ip 198.18.3.3");
    rig.services(&["usage"], &kubelet_flags(), "");
    let busy = "x=$(head -c 20000000 /dev/zero | tr '\\0' a); while :; do i=0; while [ $i -lt 2000 ]; do i=$((i+1)); done; sleep 0.1; done";
    rig.script("busy", busy, json!({}), json!({})).await;
    assert_eq!(
        rig.wait("pods", "busy", is_ready).await["status"]["hostIP"],
        "198.18.3.3"
    );

    let client = direct(&rig, "usage", scraper, true).await;
    let node = rig.get("nodes", "usage").await;
    let path = text(&node["metadata"]["annotations"]["metrics.k8s.io/resource-metrics-path"]);
    assert_eq!(
        (path, items(&node["status"]["addresses"]).len()),
        ("/nodes/usage/metrics/resource", 1)
    );
    let value = async |path, series: &str| {
        let scraped = get(&client, path).await.unwrap();
        scraped
            .lines()
            .find_map(|line| {
                line.strip_prefix(series)?
                    .split(' ')
                    .nth(1)?
                    .parse::<f64>()
                    .ok()
            })
            .unwrap_or_else(|| panic!("no {series} in {scraped}"))
    };
    let of_container = |name: &str| {
        format!(r#"container_{name}{{container="main",namespace="usage",pod="busy"}}"#)
    };
    let first = value(path, &of_container("cpu_usage_seconds_total")).await;
    until("its CPU time to rise", async || {
        value(
            "/metrics/resource",
            &of_container("cpu_usage_seconds_total"),
        )
        .await
            > first + 0.05
    })
    .await;
    until("its memory to show", async || {
        (20e6..200e6).contains(&value(path, &of_container("memory_working_set_bytes")).await)
    })
    .await;
    for series in [
        "node_cpu_usage_seconds_total",
        "node_memory_working_set_bytes",
        &of_container("start_time_seconds"),
    ] {
        assert!(value(path, series).await > 1.0, "{series}");
    }
    let summary: Value = serde_json::from_str(
        &get(&client, "/stats/summary?only_cpu_and_memory=true")
            .await
            .unwrap(),
    )
    .unwrap();
    assert_eq!(
        [
            &summary["node"]["nodeName"],
            &summary["pods"][0]["podRef"]["name"]
        ],
        ["usage", "busy"]
    );
    assert!(summary["pods"][0]["containers"][0]["cpu"]["usageNanoCores"].as_u64() > Some(0));
}

fn cluster_ca() -> Issuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.distinguished_name = rcgen::DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, "farnode-dev-ca");
    Issuer::new(
        params,
        KeyPair::from_pem(&std::fs::read_to_string(pki("ca.key")).unwrap()).unwrap(),
    )
}

async fn sim_pod(name: &str, flags: &str) -> Rig {
    let rig = Rig::new(name).await;
    rig.start(name, &format!("provider sim --node-prefix {name}"));
    rig.services(
        &[name],
        &format!("--kubelet-listen 127.0.0.1:0 {flags}"),
        "",
    );
    rig.pod("a", json!({"spec": {"nodeName": format!("{name}-0")}}))
        .await;
    rig
}

async fn logs_work(rig: &Rig) {
    until("logs to work", async || {
        rig.kubectl("logs a").await.stdout == "main started\n"
    })
    .await;
}

#[tokio::test]
async fn pods_run_while_a_csr_waits_and_its_certificate_is_rotated() {
    const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
    let rig = sim_pod("csr", "--csr-signer example.com/by-hand").await;
    rig.wait("pods", "a", is_ready).await;
    let trouble = |node: &Value| condition(node, "farnode.dev/KubeletCertificate").clone();
    let waiting = rig
        .wait("nodes", "csr-0", |node| {
            trouble(node)["reason"] == "CertificatePending"
        })
        .await;
    assert!(
        is_ready(&waiting) && text(&trouble(&waiting)["message"]).contains("logs and exec fail")
    );
    rig.kubectl("logs a").await.fails_with("certificate");

    let pid = rig.pid("node-controller");
    let mut expiry = std::time::SystemTime::now();
    for seconds in [8, 3600] {
        let unsigned = |request: &Value| request["status"]["certificate"].is_null();
        let requests = rig
            .wait_all(
                REQUESTS,
                "fieldSelector=spec.signerName=example.com/by-hand",
                |requests| requests.iter().any(unsigned),
            )
            .await;
        let request = requests.into_iter().find(unsigned).unwrap();
        assert!(
            request["status"]["conditions"].is_null(),
            "it approved its own request unasked"
        );
        let name = text(&request["metadata"]["name"]);
        let pem = serde_json::from_value::<ByteString>(request["spec"]["request"].clone()).unwrap();
        let mut asked =
            CertificateSigningRequestParams::from_pem(str::from_utf8(&pem.0).unwrap()).unwrap();
        let now = std::time::SystemTime::now();
        (asked.params.not_before, asked.params.not_after) = (
            now.into(),
            (now + std::time::Duration::from_secs(seconds)).into(),
        );
        rig.kubectl(&format!("certificate approve {name}"))
            .await
            .ok();
        let certificate = ByteString(asked.signed_by(&cluster_ca()).unwrap().pem().into_bytes());
        rig.patch(
            REQUESTS,
            &format!("{name}/status"),
            json!({"status": {"certificate": certificate}}),
        )
        .await;
        expiry = if seconds == 8 {
            asked.params.not_after.into()
        } else {
            expiry
        };
    }
    rig.wait("nodes", "csr-0", |node| trouble(node).is_null())
        .await;
    until("the first certificate to expire", async || {
        expiry.elapsed().is_ok()
    })
    .await;
    // A new connection, which would refuse the first.
    assert_eq!(
        code(
            &direct(&rig, "csr-0", holder("admin"), true).await,
            "/healthz"
        )
        .await,
        200
    );
    logs_work(&rig).await;
    assert_eq!(rig.pid("node-controller"), pid);
}

#[tokio::test]
async fn the_clusters_own_signer_signs_a_request_that_we_may_approve() {
    logs_work(&sim_pod("approved", "--approve-csr").await).await;
}

#[tokio::test]
async fn supplied_files_are_reloaded_and_bad_ones_are_named() {
    let dir = tempfile::tempdir().unwrap();
    let supply = |name: &str| {
        ["crt", "key"].map(|kind| {
            std::fs::copy(pki(&format!("{name}.{kind}")), dir.path().join(kind)).unwrap()
        })
    };
    supply("etcd");
    let files = format!(
        "--kubelet-cert-file {0}/crt --kubelet-key-file {0}/key",
        dir.path().display()
    );
    let rig = sim_pod("files", &files).await;
    rig.wait("pods", "a", is_ready).await;
    rig.kubectl("logs a").await.fails_with("certificate");
    supply("kubelet");
    logs_work(&rig).await;

    std::fs::copy(pki("admin.key"), dir.path().join("key")).unwrap();
    rig.wait("nodes", "files-0", |node| {
        condition(node, "farnode.dev/KubeletCertificate")["reason"] == "CertificateUnreadable"
    })
    .await;
    assert_eq!(
        code(
            &direct(&rig, "files-0", holder("admin"), true).await,
            "/healthz"
        )
        .await,
        200
    );
    for (flags, words) in [
        (&*format!("127.0.0.1:0 {files}"), "not this certificate's"),
        ("unix:/tmp/x", "HOST:PORT"),
        (
            "127.0.0.1:0 --advertise-address 0.0.0.0",
            "--advertise-address",
        ),
    ] {
        let line = format!(
            "node-controller --kubeconfig {} --provider a=localhost:1 --kubelet-listen {flags}",
            rig.kubeconfig.display()
        );
        assert_eq!(
            farnode(&line)
                .await
                .fails_with(words)
                .stderr
                .lines()
                .count(),
            1
        );
    }
}
