//! Asks the API server for its version, which is part of every Node's kubelet version.

use farnode_core::Backoff;
use farnode_kube::ApiError;
use kube::Client;

const RETRY: Backoff = Backoff::from_millis(100, 2000);

/// The version as MAJOR.MINOR.PATCH. Retries until the API server answers.
pub async fn fetch(client: &Client) -> String {
    let mut failures = 0u32;
    loop {
        let error = match client.apiserver_version().await {
            Ok(info) => return number_of(&info.git_version).to_owned(),
            Err(error) => ApiError::from(error),
        };
        if failures == 0 {
            tracing::warn!(%error, "waiting for the API server");
        }
        failures = failures.saturating_add(1);
        tokio::time::sleep(RETRY.jittered(failures)).await;
    }
}

/// The `1.34.3` of `v1.34.3-eks-1` or of `v1.34.3+k3s1`.
fn number_of(git_version: &str) -> &str {
    let version = git_version.trim_start_matches('v');
    match version.split_once(['-', '+']) {
        Some((number, _)) => number,
        None => version,
    }
}
