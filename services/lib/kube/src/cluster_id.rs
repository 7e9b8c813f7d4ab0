//! The ID by which providers tell one cluster from another.

use farnode_core::Backoff;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};

use crate::api_error::ApiError;

const RETRY: Backoff = Backoff::from_millis(50, 1000);

/// The UID of the namespace kube-system. It waits until the API server answers, and is empty if we
/// may not read it.
pub async fn cluster_id(client: &Client) -> String {
    let namespaces = Api::<Namespace>::all(client.clone());
    let mut failures = 0u32;
    loop {
        let error = match namespaces.get_metadata("kube-system").await {
            Ok(namespace) => return namespace.metadata.uid.unwrap_or_default(),
            Err(error) => ApiError::from(error),
        };
        if error.is(403) {
            tracing::warn!(
                %error,
                "cannot read the cluster's ID; a cluster provider will need --home-cluster"
            );
            return String::new();
        }
        if failures == 0 {
            tracing::warn!(%error, "cannot read the cluster's ID; retrying");
        }
        failures = failures.saturating_add(1);
        tokio::time::sleep(RETRY.jittered(failures)).await;
    }
}
