//! What sync needs to know of a Node.

use std::{collections::BTreeMap, net::IpAddr};

use farnode_core::{keys, names::ProviderName};
use farnode_rules::{
    nodes::is_node_ready,
    resources::{Amounts, amounts},
};
use k8s_openapi::api::core::v1::{Node, NodeStatus, Taint};

/// The parts of a Node that bear on its pods. A change to any other part wakes no pod.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeFacts {
    pub provider: ProviderName,
    /// False for a deleted Node, which is remembered for as long as it has pods to clean up.
    pub exists: bool,
    pub ready: bool,
    /// Its pods' host IPs.
    pub ips: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub allocatable: Amounts,
    /// Its taints with the effect NoExecute.
    pub no_execute: Vec<Taint>,
    /// The keys of all its taints.
    pub taint_keys: Vec<String>,
}

/// Which of a node's pods have to be looked at after a change to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AffectedPods {
    /// Labels and taints count only at admission, which each pod awaits in the queue anyway.
    None,
    /// Those whose downward API may show the node's resources, in place of limits of their own,
    /// and those whose resize waits for more.
    ReadersOfResources,
    All,
}

impl AffectedPods {
    pub fn includes(self, pod_json: &str) -> bool {
        match self {
            Self::None => false,
            // A search costs far less than parsing, and a pod too many does no harm.
            Self::ReadersOfResources => ["\"resourceFieldRef\"", "\"PodResizePending\""]
                .iter()
                .any(|word| pod_json.contains(word)),
            Self::All => true,
        }
    }
}

impl NodeFacts {
    pub fn affected_by(&self, new: &Self) -> AffectedPods {
        // Every field is named, so that a new one cannot be overlooked.
        let Self {
            provider,
            exists,
            ready,
            ips,
            allocatable,
            labels: _,
            no_execute: _,
            taint_keys: _,
        } = new;
        if self.provider != *provider
            || self.exists != *exists
            || self.ready != *ready
            || self.ips != *ips
        {
            AffectedPods::All
        } else if self.allocatable != *allocatable {
            AffectedPods::ReadersOfResources
        } else {
            AffectedPods::None
        }
    }

    /// `None` for a Node that belongs to no provider.
    pub fn of(node: Node) -> Option<Self> {
        let ready = is_node_ready(&node);
        let labels = node.metadata.labels?;
        let annotations = node.metadata.annotations.unwrap_or_default();
        let status = node.status.unwrap_or_default();
        let ips = match annotations.get(keys::HOST_IPS) {
            Some(list) => one_of_each_family(list.split(',')),
            None => one_of_each_family(internal_ips(&status)),
        };

        let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        let taint_keys = taints.iter().map(|taint| taint.key.clone()).collect();
        taints.retain(|taint| taint.effect == "NoExecute");

        Some(Self {
            provider: labels.get(keys::PROVIDER)?.as_str().into(),
            exists: true,
            ready,
            ips,
            labels,
            allocatable: amounts(status.allocatable.as_ref()),
            no_execute: taints,
            taint_keys,
        })
    }

    #[cfg(test)]
    pub fn example() -> Self {
        Self {
            provider: "p".into(),
            exists: true,
            ready: true,
            ips: vec!["192.0.2.1".into()],
            labels: BTreeMap::new(),
            allocatable: Amounts::default(),
            no_execute: Vec::new(),
            taint_keys: Vec::new(),
        }
    }
}

fn internal_ips(status: &NodeStatus) -> impl Iterator<Item = &str> {
    let addresses = status.addresses.iter().flatten();
    addresses
        .filter(|address| address.type_ == "InternalIP")
        .map(|address| address.address.as_str())
}

/// The first valid address of each family. Kubernetes allows a pod no more than that.
pub fn one_of_each_family<'a>(addresses: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut kept: Vec<IpAddr> = Vec::new();
    for text in addresses {
        let Ok(ip) = text.trim().parse::<IpAddr>() else {
            continue;
        };
        let ip = ip.to_canonical();
        if kept.iter().all(|other| other.is_ipv4() != ip.is_ipv4()) {
            kept.push(ip);
        }
    }
    kept.iter().map(ToString::to_string).collect()
}
