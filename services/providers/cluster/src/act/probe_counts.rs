//! Reads how often our pods' probes have passed and failed, from the remote's kubelets.

use std::collections::{BTreeSet, HashMap};

use farnode_kube::ApiError;
use farnode_proto::provider::ProbeCount;
use farnode_provider_kit::Status;
use futures::{StreamExt, stream};
use tokio::time::timeout;

use super::stats::{KUBELET_TIMEOUT, KUBELETS_AT_ONCE, RemoteStatsReader};
use crate::translate::probe_counts::from_prometheus;

/// The counts of the pods on one of our nodes. Fails only if none of their kubelets answers.
pub async fn read(reader: &RemoteStatsReader, node: &str) -> Result<Vec<ProbeCount>, Status> {
    let mut home_uids = HashMap::new();
    let mut remote_nodes = BTreeSet::new();
    for pod in reader.ledger.pods_on(node) {
        if !pod.stopped
            && let Some(copy) = reader.pods.copy_of(&pod.uid)
            && !copy.node_name.is_empty()
        {
            home_uids.insert(copy.uid.clone(), pod.uid);
            remote_nodes.insert(copy.node_name.clone());
        }
    }

    let requests: Vec<_> = remote_nodes
        .into_iter()
        .map(|node| ask_kubelet(reader, node))
        .collect();
    let mut answers = stream::iter(requests).buffer_unordered(KUBELETS_AT_ONCE);
    let mut counts = Vec::new();
    let mut any_answered = false;
    let mut last_error = None;
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(text) => {
                any_answered = true;
                counts.extend(from_prometheus(&text, &home_uids));
            }
            Err(error) => {
                tracing::debug!(%error, "cannot read the probe counts of a remote node");
                last_error = Some(error);
            }
        }
    }

    match last_error {
        Some(error) if !any_answered => Err(Status::unavailable(format!(
            "the remote cluster's kubelets cannot be read: {error}"
        ))),
        _ => Ok(counts),
    }
}

/// The API server's proxy needs no route to the node, so it is tried first. Our own role does not
/// allow it, because that permission also opens exec in every pod.
async fn ask_kubelet(reader: &RemoteStatsReader, node: String) -> Result<String, ApiError> {
    let path = reader.kubelet_path(&node, "/metrics/probes");
    let through_proxy = format!("/api/v1/nodes/{node}/proxy{path}");
    let answer = timeout(KUBELET_TIMEOUT, reader.api.get_path(&through_proxy))
        .await
        .map_err(|elapsed| ApiError::other(&elapsed))?;
    match answer {
        Ok(text) => Ok(text),
        Err(_) => reader.get_from_kubelet(&node, &path).await,
    }
}
