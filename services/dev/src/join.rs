//! Joins an existing cluster, unless somebody else serves a node that `dev` would need.

use std::{path::Path, time::Duration};

use farnode_core::keys;
use farnode_kube::ApiError;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Node};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep};

use crate::{
    context::{DevContext, REMOTE},
    control_plane::{self, ControlPlane},
    error::{DevError, Explain},
    progress::StartupProgress,
};

/// A little more than the time between two heartbeats.
const HEARTBEAT_WAIT: Duration = Duration::from_secs(12);

/// The cluster of `kubeconfig`, as a control plane with no processes of ours.
pub async fn join(dev: &DevContext, kubeconfig: &Path) -> Result<ControlPlane, DevError> {
    let client = control_plane::client(kubeconfig).await?;
    client
        .apiserver_version()
        .await
        .map_err(ApiError::from)
        .explain("cannot reach the cluster")?;

    let node = &dev.args.node;
    if is_node_taken(&client, node, &dev.progress).await {
        return Err(DevError(format!(
            "the cluster already has a node {node}; choose another name with --node"
        )));
    }
    if dev.args.remote && is_node_taken(&client, REMOTE, &dev.progress).await {
        return Err(DevError(format!(
            "the cluster already has a node {REMOTE}, which --remote would need"
        )));
    }

    dev.progress.note(&format!(
        "warning: anybody who can create pods in this cluster can now run commands on this \
         machine. The node {node} keeps its taint, but any pod may tolerate that."
    ));
    Ok(ControlPlane {
        kubeconfig: std::path::absolute(kubeconfig).explain("--kubeconfig")?,
        processes: Vec::new(),
    })
}

/// Whether the node exists and is somebody else's.
async fn is_node_taken(client: &Client, name: &str, progress: &StartupProgress) -> bool {
    let Ok(node) = Api::<Node>::all(client.clone()).get(name).await else {
        return false;
    };
    let is_from_dev = node
        .labels()
        .get(keys::PROVIDER)
        .is_some_and(|provider| provider == name);
    if !is_from_dev {
        return true;
    }

    // Only heartbeats tell the node of another `dev` from one that an earlier run has left.
    progress.step(&format!("Checking that nobody else serves the node {name}"));
    has_heartbeats(client, name).await
}

async fn has_heartbeats(client: &Client, node: &str) -> bool {
    let leases = Api::<Lease>::namespaced(client.clone(), "kube-node-lease");
    let renew_time = async || leases.get(node).await.ok()?.spec?.renew_time;

    let first = renew_time().await;
    let began = Instant::now();
    while began.elapsed() < HEARTBEAT_WAIT {
        sleep(Duration::from_millis(500)).await;
        if renew_time().await != first {
            return true;
        }
    }
    false
}
