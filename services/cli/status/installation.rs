//! farnode's part of a cluster, as `status` finds it: our Nodes, and the services' elections.

use farnode_core::{health::ProviderHealth, keys};
use farnode_kube::ApiError;
use farnode_rules::{placement, pods};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, PodSpec};
use kube::{Client, ResourceExt};

use crate::cluster::{self, Leader};

#[derive(Default)]
pub struct Installation {
    pub nodes: Vec<Node>,
    pub leaders: Vec<Leader>,
    /// Those with the label for overflow. It is empty for a user who may not list Namespaces.
    pub overflow_namespaces: Vec<Namespace>,
    /// Why those could not be listed.
    pub namespaces_error: Option<ApiError>,
}

impl Installation {
    pub async fn read(client: &Client) -> Result<Self, ApiError> {
        let (nodes, leaders) = tokio::try_join!(
            cluster::list(client, keys::PROVIDER, ""),
            cluster::leaders(client)
        )?;
        let overflow_namespaces = cluster::list(client, keys::OVERFLOW, "").await;
        Ok(Self {
            nodes,
            leaders,
            namespaces_error: overflow_namespaces.as_ref().err().cloned(),
            overflow_namespaces: overflow_namespaces.unwrap_or_default(),
        })
    }

    pub fn overflows(&self, pod: &Pod) -> bool {
        let is_enabled = |namespace: &Namespace| {
            namespace.metadata.name == pod.metadata.namespace
                && pods::is_set_to(&namespace.metadata, keys::OVERFLOW, "enabled")
        };
        self.overflow_namespaces.iter().any(is_enabled)
            && !pods::is_of_daemon_set(&pod.metadata)
            && !pods::refuses_overflow(&pod.metadata)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes
            .iter()
            .find(|node| node.metadata.name.as_deref() == Some(name))
    }

    /// Our nodes that a pod's node selector and affinity allow.
    pub fn nodes_selected_by(&self, spec: &PodSpec) -> impl Iterator<Item = &Node> {
        self.nodes
            .iter()
            .filter(move |node| placement::selects(spec, &node.name_any(), node.labels()))
    }

    /// What each live leader says of the provider.
    pub fn health_of(&self, provider: &str) -> impl Iterator<Item = &ProviderHealth> {
        self.leaders
            .iter()
            .filter(|leader| leader.is_live())
            .filter_map(move |leader| leader.report.providers.get(provider))
    }

    /// Whether the sync that last served the provider is known to have no leader. If no sync has
    /// served it, every sync counts. A sync without an election has no Lease, so nothing is known.
    pub fn lacks_sync(&self, provider: &str) -> bool {
        let serves = |sync: &&Leader| sync.report.providers.contains_key(provider);
        let mut syncs: Vec<_> = self
            .leaders
            .iter()
            .filter(|leader| leader.is_sync())
            .collect();
        if syncs.iter().any(serves) {
            syncs.retain(serves);
        }
        !syncs.is_empty() && !syncs.iter().any(|sync| sync.is_live())
    }
}
