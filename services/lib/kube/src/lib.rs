//! Kubernetes plumbing that farnode's services share.

mod bucket;
pub mod client;
pub mod election;
pub mod events;
pub mod keys;
pub mod names;
mod paced;
pub mod patch;
pub mod placement;
pub mod pods;
pub mod quantity;
pub mod queue;
pub mod raw;
pub mod references;
pub mod report;
pub mod resources;
pub mod selector;
pub mod taints;
mod term;
pub mod watch;

pub use bucket::Bucket;
pub use client::{ApiError, KubeArgs};
pub use term::Term;

use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Time};

/// A time as the API server stores it, in whole seconds, so that it compares equal after a round trip.
pub fn api_time(time: jiff::Timestamp) -> Time {
    Time(jiff::Timestamp::from_second(time.as_second()).unwrap_or(time))
}

/// `None` for what the API server would leave out, for the same reason.
pub fn non_empty<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

pub fn is_node_ready(node: &Node) -> bool {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// A Node's resourceVersion.
pub fn version(node: &Node) -> &str {
    node.metadata
        .resource_version
        .as_deref()
        .unwrap_or_default()
}

/// Whether one resourceVersion is known to be older than another of the same object.
pub fn is_older(version: &str, than: &str) -> bool {
    matches!((version.parse::<u128>(), than.parse::<u128>()), (Ok(version), Ok(than)) if version < than)
}

/// 128 bits of the SHA-256 of the bytes, in hexadecimal.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    use sha2::Digest;
    sha2::Sha256::digest(bytes)[..16]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

/// The UID of the namespace kube-system, once the API server answers. Empty if we may not read it.
pub async fn cluster_id(client: &kube::Client) -> String {
    let namespaces = kube::Api::<k8s_openapi::api::core::v1::Namespace>::all(client.clone());
    for failures in 1.. {
        match namespaces
            .get_metadata("kube-system")
            .await
            .map_err(ApiError::from)
        {
            Ok(namespace) => return namespace.metadata.uid.unwrap_or_default(),
            Err(error) if error.is(403) => {
                tracing::warn!(%error, "cannot read the cluster's ID; a cluster provider will need --home-cluster");
                break;
            }
            Err(error) if failures == 1 => {
                tracing::warn!(%error, "cannot read the cluster's ID; retrying")
            }
            Err(_) => {}
        }
        tokio::time::sleep(farnode_server::Backoff::from_millis(50, 1000).jittered(failures)).await;
    }
    String::new()
}
