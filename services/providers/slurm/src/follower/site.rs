//! What the followers of all pods share.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use farnode_proto::provider::Pod;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    core::{options::OptionPolicy, partition::Partition, request::JobRequest},
    images::cache::ImageCache,
    settings::JobSettings,
    slurm::{commands::SlurmCommands, rounds::Rounds, submitter::Submitter},
};

/// One Slurm cluster, as one provider uses it.
pub struct SlurmSite {
    /// The state directory.
    pub state: PathBuf,
    /// The size of its file system.
    pub disk_bytes: u64,
    pub settings: Arc<JobSettings>,
    pub policy: OptionPolicy,
    /// The chosen partitions, by the names of their nodes.
    pub partitions: Mutex<BTreeMap<String, Partition>>,
    /// Signalled for each new pod, also one that is refused.
    pub pod_arrived: Notify,
    pub commands: Arc<SlurmCommands>,
    pub rounds: Arc<Rounds>,
    pub submitter: Submitter,
    /// `None` if the runtime needs no images.
    pub images: Option<Arc<ImageCache>>,
}

impl SlurmSite {
    /// The job of a pod. The error says why it can have none, for its owner.
    pub fn request_of(&self, pod: &Pod) -> Result<JobRequest, String> {
        let partition = self.partitions.lock().get(&pod.node_name).cloned();
        let partition = partition.ok_or("its partition is no longer one of the provider's")?;
        JobRequest::new(pod, &partition, &self.policy, &self.settings.gpu_resource)
    }
}
