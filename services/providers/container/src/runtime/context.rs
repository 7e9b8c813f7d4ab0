//! What a supervisor knows and holds from its start, for all the runs of its pod's containers.

use farnode_pod::manifest::PodSpec;
use farnode_pod_runner::{state::PodDir, volumes::Ownership};

use super::{processes::PodProcesses, reaper::Reaper, settings::RuncSettings};
use crate::node::namespaces::Namespaces;

/// What the runs of a pod's containers share.
pub struct RuncPodContext {
    pub settings: RuncSettings,
    pub dir: PodDir,
    /// The pod's spec when the supervisor started. No revision changes the parts that are used, but
    /// it lacks the ephemeral containers that came later.
    pub spec: PodSpec,
    pub node: Namespaces,
    pub reaper: Reaper,
    pub processes: PodProcesses,
}

impl RuncPodContext {
    /// Whether the node has any user but root.
    pub fn has_id_range(&self) -> bool {
        self.settings.highest_id > 0
    }

    /// Who owns the files of the pod's volumes. An id that the node lacks is left out. The user
    /// still learns of it: either the containers refuse to start, or an Event says that it is
    /// ignored.
    pub fn ownership(&self) -> Ownership {
        let if_mapped = |id: Option<u32>| id.filter(|id| *id <= self.settings.highest_id);
        let with_tokens = self
            .spec
            .volumes
            .iter()
            .filter(|volume| volume.token_paths().next().is_some());
        Ownership {
            user: None,
            fs_group: if_mapped(self.spec.security_context.fs_group),
            token_user: if_mapped(self.spec.common_user()),
            token_volumes: with_tokens.map(|volume| volume.name.clone()).collect(),
        }
    }
}
