//! The chart's dashboard and alerts, against a real Prometheus that scrapes its pods.

use farnode_dev::{control_plane::free_port, programs};

use super::release::{RunningRelease, component_of};
use crate::fixtures::*;

pub async fn start_prometheus(release: &RunningRelease) -> String {
    let rig = &release.rig;
    let address = format!("127.0.0.1:{}", free_port().unwrap());
    let mut targets = Vec::new();
    for pod in release.settled().await {
        let job = component_of(&pod);
        if job != "provider-any" {
            let target = release
                .dev
                .expose(&format!("{}:9090", text(&pod["status"]["podIP"])))
                .await;
            targets.push(json!({"targets": [target], "labels": {"job": job}}));
        }
    }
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

pub async fn the_dashboard_and_the_alerts_find_their_metrics(
    release: &RunningRelease,
    prometheus: &str,
) {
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
