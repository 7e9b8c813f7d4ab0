//! What containers use, from /proc.

use farnode_pod_runner::{machine::ProcessTree, provider::Usages};
use farnode_proto::provider::{ContainerStatus, PodStatus, Usage};

use crate::container_id;

/// Measures the running containers of these pods. It blocks while it reads all of /proc.
pub fn read<'a>(pods: impl Iterator<Item = &'a PodStatus>) -> Usages {
    let tree = ProcessTree::read();
    let mut usages = Usages::new();
    for pod in pods {
        for container in &pod.containers {
            if let Some(usage) = measure(&tree, container) {
                usages.insert((pod.uid.clone(), container.name.clone()), usage);
            }
        }
    }
    usages
}

fn measure(tree: &ProcessTree, container: &ContainerStatus) -> Option<Usage> {
    // Without a sandbox, the ID names the command, which leads a session and whose parent is the
    // init. With one, it names the bubblewrap around the init.
    let recorded = tree.get(container_id::pid_of(container)?)?;
    let is_command = recorded.session == Some(recorded.pid);
    let root = if is_command {
        tree.get(recorded.parent?)?
    } else {
        recorded
    };

    Some(tree.usage_of_container(root))
}
