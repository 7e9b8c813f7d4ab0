//! Reads what the nodes and their pods use, only when somebody asks.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_kube::{ApiError, answers};
use farnode_rules::nodes::is_node_ready;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use serde_json::Value;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};

/// A reading is given to all who ask within this time.
const FRESH_FOR: Duration = Duration::from_secs(5);

/// A node gives its rates of CPU use since the reading before. If that is older than this, a new
/// one is taken first, and the rates are those of the short window after it.
const LONGEST_WINDOW: Duration = Duration::from_secs(60);
const SHORT_WINDOW: Duration = Duration::from_secs(1);

const NODE_TIMEOUT: Duration = Duration::from_secs(5);
const NODES_AT_ONCE: usize = 16;

/// The parts of the nodes' `/stats/summary`.
#[derive(Default)]
pub struct ClusterUsage {
    /// The time that the rates are taken over.
    pub window: Duration,
    /// By name.
    pub nodes: HashMap<String, Value>,
    /// By UID.
    pub pods: HashMap<String, Value>,
}

#[derive(Default)]
pub struct UsageCache(Mutex<Option<(Instant, Arc<ClusterUsage>)>>);

impl UsageCache {
    pub async fn read(&self, client: &Client) -> Result<Arc<ClusterUsage>, ApiError> {
        let mut last = self.0.lock().await;
        let window = match &*last {
            Some((at, usage)) if at.elapsed() < FRESH_FOR => return Ok(usage.clone()),
            Some((at, _)) if at.elapsed() < LONGEST_WINDOW => at.elapsed(),
            _ => {
                read_nodes(client).await?;
                sleep(SHORT_WINDOW).await;
                SHORT_WINDOW
            }
        };
        let usage = Arc::new(ClusterUsage {
            window,
            ..read_nodes(client).await?
        });
        *last = Some((Instant::now(), usage.clone()));
        Ok(usage)
    }
}

/// A node that does not answer is left out, as metrics-server leaves it out.
async fn read_nodes(client: &Client) -> Result<ClusterUsage, ApiError> {
    let mut nodes = answers::list(&Api::<Node>::all(client.clone()), &Default::default()).await?;
    nodes.retain(is_node_ready);
    let mut summaries = stream::iter(nodes)
        .map(|node| read_summary(client, node))
        .buffer_unordered(NODES_AT_ONCE);

    let mut usage = ClusterUsage::default();
    while let Some(summary) = summaries.next().await {
        let Some((name, summary)) = summary else {
            continue;
        };
        usage.nodes.insert(name, summary["node"].clone());
        for pod in summary["pods"].as_array().into_iter().flatten() {
            let uid = pod["podRef"]["uid"].as_str().unwrap_or_default();
            usage.pods.insert(uid.to_owned(), pod.clone());
        }
    }
    Ok(usage)
}

async fn read_summary(client: &Client, node: Node) -> Option<(String, Value)> {
    let name = node.name_any();
    // One port serves all of a node-controller's nodes, so its own path names the node again.
    let path = format!("/api/v1/nodes/{name}/proxy/nodes/{name}/stats/summary");
    let request = http::Request::get(path).body(Vec::new()).ok()?;
    let text = timeout(NODE_TIMEOUT, answers::text(client, request))
        .await
        .ok()?
        .ok()?;
    Some((name, serde_json::from_str(&text).ok()?))
}
