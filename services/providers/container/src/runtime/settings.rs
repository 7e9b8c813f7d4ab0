//! The settings that the provider passes to each pod's supervisor, as JSON on its command line.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use farnode_pod_runner::host_path::ListedPath;
use serde::{Deserialize, Serialize};

use crate::{
    layout::Layout,
    node::{links::PodRange, network_settings::NodeAddresses},
};

/// What the provider's flags say about pods.
#[derive(Debug, Serialize, Deserialize)]
pub struct RuncSettings {
    pub layout: Layout,
    pub runc: PathBuf,
    /// The highest user and group id in the node. 0 if it has no range of subordinate ids.
    pub highest_id: u32,
    /// Whether the image `none` stands for the machine's system directories.
    pub host_image: bool,
    /// What the host image and hostPath volumes never show.
    pub hidden: Vec<PathBuf>,
    pub host_paths: Vec<ListedPath>,
    /// The machine's addresses at which host ports are open.
    pub published: Vec<IpAddr>,
    pub pod_range: PodRange,
    pub cluster_domain: String,
    pub restart_backoff: Duration,
    pub pull_progress_interval: Duration,
    /// The whole environment of a puller.
    pub trust_variables: Vec<(String, PathBuf)>,
}

impl RuncSettings {
    pub fn node_addresses(&self) -> NodeAddresses<'_> {
        NodeAddresses {
            gateway: self.pod_range.gateway(),
            published: &self.published,
        }
    }
}
