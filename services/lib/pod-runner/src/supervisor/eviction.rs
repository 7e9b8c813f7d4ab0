//! Ends a pod that has used more of the node than it may, as a kubelet does: at once, and for good.

use std::time::Duration;

use super::context::Context;
use crate::{files::remove_tree, volumes::is_empty_dir};

const REASON: &str = "Evicted";

/// What the containers get, whatever their pod asks for.
const GRACE: Duration = Duration::from_secs(1);

/// Whether this supervisor, or an earlier one, has evicted the pod.
pub fn is_evicted(context: &Context) -> bool {
    context.status.borrow().reason == REASON
}

/// Stops the pod once its runtime finds overuse. Never returns.
pub async fn watch<T>(context: &Context) -> T {
    let message = context.runtime.overuse().await;
    // A pod that is ending anyway keeps its grace period and its own result.
    if !context.is_stopping() {
        context.status.send_modify(|status| {
            status.reason = REASON.to_owned();
            status.message.clone_from(&message);
        });
        context.kill_in(GRACE);
        context.warn(REASON, &message).await;
    }
    std::future::pending().await
}

/// Deletes an evicted pod's emptyDirs. The pod can stay in the cluster for long, and its eviction
/// is to free the disk. What cannot be deleted goes with the pod.
pub async fn free_disk(context: &Context) {
    let pod = context.pod.borrow().clone();
    for volume in pod.volumes.iter().filter(|volume| is_empty_dir(volume)) {
        let dir = context.dir.volumes().join(&volume.name);
        let _ = tokio::task::spawn_blocking(move || remove_tree(&dir)).await;
    }
}
