//! The real Prometheus, with the usual jobs for kubelets.

use std::fs;

use farnode_dev::{control_plane::free_port, programs};

use crate::fixtures::*;

const PAGES: [&str; 3] = ["/metrics", "/metrics/cadvisor", "/metrics/probes"];

/// How a job reaches a node: at its own port, through the API server, or at the port of all nodes.
const WAYS: [&str; 3] = ["direct", "proxy", "shared"];

/// Starts Prometheus with a job for each way and page, and returns its address.
pub async fn start(dev: &Dev, rig: &Rig) -> String {
    let kubeconfig = fs::read_to_string(&rig.cluster.kubeconfig).unwrap();
    let kubeconfig: Value = serde_json::from_str(&kubeconfig).unwrap();
    let api_server = text(&kubeconfig["clusters"][0]["cluster"]["server"]);
    let log = fs::read_to_string(dev.root.join("logs/node-controller.log")).unwrap();
    let (_, rest) = log.split_once("serving the kubelet API").unwrap();
    let (_, shared_port) = rest.lines().next().unwrap().rsplit_once(':').unwrap();

    let mut jobs = Vec::new();
    for way in WAYS {
        // Prometheus runs on the machine, where the nodes' ports are on loopback.
        let (subresource, address) = match way {
            "direct" => ("metrics", "127.0.0.1:$1".to_owned()),
            "proxy" => ("proxy", api_server.replace("https://", "")),
            _ => ("metrics", format!("127.0.0.1:{shared_port}")),
        };
        let token = token_for(rig, way, subresource).await;
        for page in PAGES {
            let path = match way {
                "proxy" => format!("/api/v1/nodes/$1/proxy{page}"),
                _ => page.to_owned(),
            };
            jobs.push(json!({
                "job_name": format!("{way}{page}"),
                "scheme": "https",
                "tls_config": {"ca_file": dev.root.join("pki/ca.crt")},
                "authorization": {"credentials": token},
                "kubernetes_sd_configs": [
                    {"role": "node", "kubeconfig_file": rig.cluster.kubeconfig},
                ],
                "relabel_configs": [
                    relabel("__address__", ".*:(.*)", "__address__", &address),
                    relabel("__meta_kubernetes_node_name", "(.*)", "__metrics_path__", &path),
                ],
            }));
        }
    }
    let config = json!({"global": {"scrape_interval": "10s"}, "scrape_configs": jobs});
    fs::write(rig.dir.join("prometheus.yml"), config.to_string()).unwrap();

    let address = format!("127.0.0.1:{}", free_port().unwrap());
    let mut prometheus = std::process::Command::new(program(programs::PROMETHEUS).await);
    prometheus
        .env_clear()
        .arg(format!("--web.listen-address={address}"))
        .current_dir(&rig.dir);
    rig.adopt("prometheus", prometheus);
    address
}

fn relabel(source: &str, regex: &str, target: &str, replacement: &str) -> Value {
    json!({
        "source_labels": [source],
        "regex": regex,
        "target_label": target,
        "replacement": replacement,
    })
}

/// The token of a new account that may get only this subresource of nodes.
async fn token_for(rig: &Rig, name: &str, subresource: &str) -> String {
    let account = format!("{}:{name}", rig.name);
    for line in [
        format!("create serviceaccount {name}"),
        format!("create clusterrole {name} --verb get --resource nodes/{subresource}"),
        format!("create clusterrolebinding {name} --clusterrole {name} --serviceaccount {account}"),
    ] {
        rig.kubectl(&line).await.ok();
    }
    let token = rig.kubectl(&format!("create token {name}")).await.ok();
    token.trim().to_owned()
}

/// Each of the nodes must have one pod, of the node's name, that passes its readiness probe and
/// fails its liveness probe.
pub async fn finds_every_target_up(address: &str, nodes: &[&str]) {
    let targets = nodes.len() * WAYS.len() * PAGES.len();
    finds(address, "up == 1", targets).await;

    for way in ["direct", "proxy"] {
        for node in nodes {
            let target = format!(r#"job=~"{way}/.*",instance="{node}""#);
            let own = format!(r#"{target},namespace="clients",pod="{node}",container="main""#);
            let probe = |labels: &str| format!("prober_probe_total{{{own},{labels}}} > 1");
            for query in [
                format!(r#"kubelet_node_name{{{target},node="{node}"}}"#),
                format!("kubelet_running_pods{{{target}}} == 1"),
                format!(r#"container_cpu_usage_seconds_total{{{own},image=~".*busybox.*"}} > 0"#),
                format!("container_memory_working_set_bytes{{{own}}} > 100000"),
                format!(r#"container_start_time_seconds{{{target},pod!=""}} > time() - 3600"#),
                probe(r#"probe_type="Readiness",result="successful""#),
                probe(r#"probe_type="Liveness",result="failed""#),
            ] {
                finds(address, &query, 1).await;
            }
        }
    }
    // No pod is counted once for each node, as it would be if the shared port listed it.
    finds(address, r#"{job=~"shared/.*",pod!=""}"#, 0).await;
    finds(address, "farnode_kubelet_port_shared", targets / WAYS.len()).await;
}

/// Waits until the query gives so many series.
async fn finds(address: &str, query: &str, count: usize) {
    let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
    eventually(async || {
        let answer = http_get(address, &format!("/api/v1/query?query={encoded}")).await?;
        let answer: Value = serde_json::from_str(&answer).unwrap();
        let found = &answer["data"]["result"];
        if items(found).len() == count {
            return Ok(());
        }
        Err(format!("not {count} series for {query}: {found}"))
    })
    .await;
}
