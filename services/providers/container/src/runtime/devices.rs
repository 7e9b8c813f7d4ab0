//! Waits for a pod's devices, and puts them into its containers' configurations.

use std::{io, sync::Arc, time::Duration};

use farnode_pod_runner::runtime::Events;
use farnode_proto::provider::Pod;

use super::{config::BindMount, context::RuncPodContext};
use crate::devices::{
    allocation::{PodDevices, allocate},
    cdi::ContainerEdits,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// The scheduler counts a pod's devices as free once the pod has left the cluster, which can be
/// before it has stopped. So the next pod may have to wait.
pub async fn obtain(
    context: &Arc<RuncPodContext>,
    pod: &Pod,
    events: &dyn Events,
) -> io::Result<PodDevices> {
    let mut limits = pod.all_containers().flat_map(|spec| spec.limits.keys());
    // Only an extended resource has a domain in its name.
    if !limits.any(|resource| resource.contains('/')) {
        return Ok(PodDevices::new());
    }

    let pod = Arc::new(pod.clone());
    let mut has_said_why = false;
    loop {
        let layout = context.settings.layout.clone();
        let pod = pod.clone();
        match tokio::task::spawn_blocking(move || allocate(&layout, &pod)).await?? {
            Ok(devices) => return Ok(devices),
            Err(shortage) if !has_said_why => {
                events.record(true, "WaitingForDevices", &shortage);
                events.publish().await;
                has_said_why = true;
            }
            Err(_) => {}
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// A user namespace cannot make device nodes, so they are mounted like the driver's files.
pub fn binds(edits: &ContainerEdits) -> Vec<BindMount> {
    let nodes = edits.device_nodes.iter().map(|node| BindMount {
        source: node.source().to_owned(),
        target: node.path.clone(),
        writable: true,
    });
    let files = edits.mounts.iter().map(|mount| BindMount {
        source: mount.host_path.clone(),
        target: mount.container_path.clone(),
        writable: !mount
            .options
            .iter()
            .any(|option| option == "ro" || option == "rro"),
    });
    let mut binds: Vec<_> = nodes.chain(files).collect();
    binds.sort_by(|a, b| a.target.cmp(&b.target));
    binds
}
