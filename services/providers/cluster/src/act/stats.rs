//! Reads what our pods use: from the remote's metrics API, or without one from its kubelets.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use farnode_core::keys;
use farnode_kube::{ApiError, Bucket};
use farnode_proto::provider::{ContainerStats, PodStatus, StatsResponse};
use farnode_provider_kit::{Ledger, Status};
use farnode_rules::raw::RawObject;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    index::{pods::RemotePodIndex, pool::RemotePoolIndex},
    remote::{api::RemoteApi, errors::stream_status},
    translate::{
        origin::{CopyOrigin, RemoteName},
        usage::{self, NodeUsageCounter, UsageByContainer},
    },
};

pub const KUBELETS_AT_ONCE: usize = 32;
pub const KUBELET_TIMEOUT: Duration = Duration::from_secs(3);

pub struct RemoteStatsReader {
    pub api: Arc<RemoteApi>,
    pub origin: Arc<CopyOrigin>,
    pub ledger: Ledger,
    pub pods: Arc<RemotePodIndex>,
    pub pool: Arc<RemotePoolIndex>,
    /// The totals so far of the metrics API's rates, for each of our nodes.
    pub totals: Mutex<HashMap<String, UsageByContainer>>,
    /// By the name of our node.
    pub counters: Mutex<HashMap<String, NodeUsageCounter>>,
}

impl RemoteStatsReader {
    /// The usage of one of our nodes, and of the running containers on it.
    pub async fn read(&self, node: &str) -> Result<StatsResponse, Status> {
        let live_pods: Vec<_> = self
            .ledger
            .pods_on(node)
            .into_iter()
            .filter(|status| !status.stopped)
            .filter_map(|status| Some((self.pods.copy_of(&status.uid)?, status)))
            .collect();

        let usage = match self.ask_metrics_api(node).await {
            Ok(usage) => usage,
            Err(error) if error.is(404) => {
                let remote_nodes = live_pods.iter().map(|(copy, _)| copy.node_name.clone());
                self.ask_kubelets(remote_nodes.collect()).await?
            }
            Err(error) => return Err(stream_status(error)),
        };
        let containers: Vec<_> = live_pods
            .iter()
            .flat_map(|(copy, status)| container_stats(copy, status, &usage))
            .collect();

        let uids = live_pods.iter().map(|(_, pod)| pod.uid.as_str()).collect();
        let mut counters = self.counters.lock();
        let counter = counters.entry(node.to_owned()).or_default();
        Ok(StatsResponse {
            node: Some(counter.add(&containers, &uids)),
            containers,
            ..Default::default()
        })
    }

    async fn ask_metrics_api(&self, node: &str) -> Result<UsageByContainer, ApiError> {
        let selector = self.origin.selector();
        let selector: String = form_urlencoded::byte_serialize(selector.as_bytes()).collect();
        let path = format!("/apis/metrics.k8s.io/v1beta1/pods?labelSelector={selector}");
        let json = self.api.get_path(&path).await?;
        let list = serde_json::from_str(&json).unwrap_or_default();

        let mut totals_by_node = self.totals.lock();
        let totals = totals_by_node.entry(node.to_owned()).or_default();
        *totals = usage::from_metrics(&list, totals);
        Ok(totals.clone())
    }

    /// Fails only if none of the kubelets answers.
    async fn ask_kubelets(&self, nodes: BTreeSet<String>) -> Result<UsageByContainer, Status> {
        let requests: Vec<_> = nodes
            .into_iter()
            .filter(|node| !node.is_empty())
            .map(|node| self.ask_kubelet(node))
            .collect();
        let answers: Vec<_> = stream::iter(requests)
            .buffer_unordered(KUBELETS_AT_ONCE)
            .collect()
            .await;

        if answers.iter().all(Result::is_err)
            && let Some(Err(error)) = answers.first()
        {
            return Err(Status::unavailable(format!(
                "the remote cluster has no metrics API, and its kubelets cannot be read: {error}"
            )));
        }
        Ok(answers
            .into_iter()
            .filter_map(Result::ok)
            .flatten()
            .collect())
    }

    async fn ask_kubelet(&self, node: String) -> Result<UsageByContainer, ApiError> {
        let path = self.kubelet_path(&node, "/stats/summary?only_cpu_and_memory=true");
        let json = self.get_from_kubelet(&node, &path).await?;
        Ok(usage::from_summary(&serde_json::from_str(&json)?))
    }

    /// A path of a remote node's kubelet API. One of farnode's nodes may share its port with other
    /// nodes, so its paths have its name in them.
    pub fn kubelet_path(&self, node: &str, path: &str) -> String {
        let facts = self.pool.node(node).unwrap_or_default();
        if facts.labels.contains_key(keys::PROVIDER) {
            format!("/nodes/{node}{path}")
        } else {
            path.to_owned()
        }
    }

    /// Asks a remote node's kubelet, at its own address.
    pub async fn get_from_kubelet(&self, node: &str, path: &str) -> Result<String, ApiError> {
        let facts = self.pool.node(node).unwrap_or_default();
        let url = facts
            .kubelet
            .and_then(|address| format!("https://{address}").parse().ok());
        let url = url.ok_or_else(|| ApiError {
            code: None,
            message: format!("the node {node} has no address"),
        })?;
        let kubelet = self.api.cluster.at(url);
        let client = kubelet
            .client(Bucket::per_second(1, 1))
            .map_err(|error| ApiError::other(&error))?;

        let request = http::Request::get(path)
            .body(Vec::new())
            .map_err(|error| ApiError::other(&error))?;
        let answer = timeout(KUBELET_TIMEOUT, client.request_text(request))
            .await
            .map_err(|elapsed| ApiError::other(&elapsed))?;
        Ok(answer?)
    }
}

/// The stats of those containers of a pod that are running and have been measured.
fn container_stats(
    copy: &RawObject,
    pod: &PodStatus,
    usage: &UsageByContainer,
) -> impl Iterator<Item = ContainerStats> {
    pod.containers.iter().filter_map(move |container| {
        let running = container.running()?;
        let usage = usage.get(&(RemoteName::of(copy), container.name.clone()))?;
        Some(ContainerStats {
            uid: pod.uid.clone(),
            name: container.name.clone(),
            started_at: running.started_at,
            usage: Some(*usage),
        })
    })
}
