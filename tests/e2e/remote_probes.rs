//! The counts of probes behind a cluster provider that has only the role which we ship.

use crate::harness::*;

/// That role has no proxy to nodes, so the provider asks the remote's kubelet itself.
#[tokio::test]
async fn the_shipped_role_reads_probe_counts_from_the_remotes_kubelets() {
    let name = "far-probes";
    let pair = Pair::new(name).await;
    let remote = &pair.remote;
    remote.process_provider("");
    let flags = format!("--disable-taint {}", kubelet_flags_in(remote.cluster));
    remote.services(&[name], &flags, "");
    pair.join("", &kubelet_flags(), "").await;

    let probe = json!({"exec": {"command": ["true"]}, "periodSeconds": 1, "timeoutSeconds": 60});
    let home = &pair.home;
    let container = json!({"readinessProbe": probe});
    let uid = home
        .script("probed", "sleep 600", container, json!({}))
        .await;
    home.wait("pods", "probed", is_ready).await;

    let node = home.get("nodes", name).await;
    let port = &node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"];
    let line = format!("--server https://127.0.0.1:{port} get --raw /metrics/probes");
    let series = format!(r#"pod_uid="{uid}",probe_type="Readiness",result="successful""#);
    eventually(async || match home.kubectl(&line).await {
        page if page.stdout.contains(&series) => Ok(()),
        page => Err(format!("{page:?}")),
    })
    .await;
    home.delete("pods", "probed", Some(1)).await;
    pair.wait_until_clean().await;
}
