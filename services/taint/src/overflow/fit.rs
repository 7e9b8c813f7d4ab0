//! Whether a provider can run a pod now.
//!
//! A grant cannot be taken back, so this checks all that it can. Host ports, the skew of spread
//! constraints, and other pods' affinities are left to the scheduler.

use std::{fmt, sync::Arc};

use farnode_core::keys;
use farnode_proto::provider::{Capability, GetInfoResponse};
use farnode_rules::{
    nodes::is_cordoned,
    placement,
    resources::{self, Amounts},
    support,
};
use k8s_openapi::api::core::v1::{Node, PodSpec, Taint};
use kube::ResourceExt;

use super::{
    grant::provider_taint,
    neighbours::{Neighbour, RequiredAffinities},
    pods::WaitingPod,
};

/// A provider that pods may overflow to.
pub struct OverflowProvider<'a> {
    /// The taint that a grant of this provider tolerates.
    taint: Taint,
    /// What its nodes' annotations say that it can do.
    info: GetInfoResponse,
    pub nodes: Vec<OverflowNode<'a>>,
}

pub struct OverflowNode<'a> {
    pub name: String,
    node: Arc<Node>,
    /// It is Ready, and has not lately been otherwise.
    is_dependable: bool,
    allocatable: Amounts,
    /// What its pods request, and those that are on their way to it.
    pub taken: Amounts,
    /// Those same pods.
    pub pods: Vec<Neighbour<'a>>,
}

impl<'n> OverflowNode<'n> {
    pub fn new(
        node: Arc<Node>,
        is_dependable: bool,
        taken: Amounts,
        pods: Vec<Neighbour<'n>>,
    ) -> Self {
        let status = node.status.as_ref();
        Self {
            name: node.name_any(),
            allocatable: resources::amounts(status.and_then(|it| it.allocatable.as_ref())),
            node,
            is_dependable,
            taken,
            pods,
        }
    }

    fn taints(&self) -> impl Iterator<Item = &Taint> {
        let spec = self.node.spec.iter();
        spec.flat_map(|spec| spec.taints.iter().flatten())
    }

    /// A resource of which the node has too little for the requests, beside those of `others`.
    fn lacks<'a>(&self, requests: &'a Amounts, others: &Amounts) -> Option<&'a str> {
        let amount = |amounts: &Amounts, name: &str| amounts.get(name).copied().unwrap_or_default();
        let (name, _) = requests.iter().find(|(name, wanted)| {
            wanted.millis() > 0 && amount(others, name) + **wanted > amount(&self.allocatable, name)
        })?;
        Some(name)
    }
}

/// Why a node cannot take a pod. A later variant is nearer to a fit.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum NodeObstacle<'a> {
    Selectors,
    Topology(&'a str),
    Storage,
    Size(&'a str),
    NotReady,
    Cordoned,
    NotTainted,
    Taint(&'a str),
    Affinity,
    AntiAffinity,
    Full(&'a str),
}

impl fmt::Display for NodeObstacle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Selectors => write!(f, "has no node that matches its selectors"),
            Self::Topology(key) => write!(f, "has no node with the label {key}, to spread over"),
            Self::Storage => write!(f, "does not have the storage of its claim"),
            Self::Size(resource) => write!(f, "has no node that is large enough in {resource}"),
            Self::NotReady => write!(f, "is NotReady, or was so lately"),
            Self::Cordoned => write!(f, "is cordoned"),
            Self::NotTainted => write!(
                f,
                "lacks the taint {}, so there is nothing to grant",
                keys::PROVIDER_TAINT
            ),
            Self::Taint(key) => write!(f, "has the taint {key}, which it does not tolerate"),
            Self::Affinity => write!(f, "has none of the pods that its podAffinity requires"),
            Self::AntiAffinity => write!(f, "has no node that its podAntiAffinity allows"),
            Self::Full(resource) => write!(f, "has too little free {resource}"),
        }
    }
}

/// A waiting pod, with the nodes that hold its claims' storage.
pub struct OverflowCandidate<'a> {
    pub waiting: &'a WaitingPod,
    pub spec: &'a PodSpec,
    pub storage_nodes: Vec<&'a str>,
    pub affinities: RequiredAffinities<'a>,
}

impl<'n> OverflowProvider<'n> {
    pub fn new(name: &str, nodes: Vec<OverflowNode<'n>>) -> Self {
        Self {
            taint: provider_taint(name),
            info: nodes
                .first()
                .map(|it| declared(&it.node))
                .unwrap_or_default(),
            nodes,
        }
    }

    /// The index of a node that can take the pod. An error reads on from the provider's name.
    pub fn place(&self, pod: &OverflowCandidate) -> Result<usize, String> {
        if placement::tolerates(pod.spec, &self.taint) {
            return Err("is open to it already, and the scheduler finds no place there".to_owned());
        }
        if self.nodes.is_empty() {
            return Err("has no node".to_owned());
        }
        self.check_support(pod)?;

        let mut nearest = NodeObstacle::Selectors;
        for (index, node) in self.nodes.iter().enumerate() {
            match self.obstacle(node, pod) {
                Some(obstacle) => nearest = nearest.max(obstacle),
                None => return Ok(index),
            }
        }
        Err(nearest.to_string())
    }

    fn check_support(&self, pod: &OverflowCandidate) -> Result<(), String> {
        if !self.info.can(Capability::Pods) {
            return Err("runs no pods".to_owned());
        }
        let volumes = pod.waiting.volumes(pod.spec);
        let mut lacking = support::lacking(&pod.waiting.pod, &volumes, &self.info, true);
        if lacking.is_empty() {
            let is_set = |path: &&String| pod.waiting.fields.contains(&path.as_str());
            lacking.extend(self.info.refused_fields.iter().filter(is_set).cloned());
        }
        if lacking.is_empty() {
            return Ok(());
        }
        Err(format!("does not support {}", lacking.join(", ")))
    }

    fn obstacle<'a>(
        &self,
        node: &'a OverflowNode,
        pod: &OverflowCandidate<'a>,
    ) -> Option<NodeObstacle<'a>> {
        let OverflowCandidate { spec, waiting, .. } = *pod;
        let labels = node.node.labels();
        let has_other_os =
            (spec.os.as_ref()).is_some_and(|os| labels.get("kubernetes.io/os") != Some(&os.name));
        if has_other_os || !placement::selects(spec, &node.name, labels) {
            return Some(NodeObstacle::Selectors);
        }
        let mut spreads = spec.topology_spread_constraints.iter().flatten();
        if let Some(spread) = spreads.find(|spread| {
            spread.when_unsatisfiable == "DoNotSchedule"
                && !labels.contains_key(&spread.topology_key)
        }) {
            return Some(NodeObstacle::Topology(&spread.topology_key));
        }
        if pod.storage_nodes.iter().any(|name| *name != node.name) {
            return Some(NodeObstacle::Storage);
        }
        // A node that is NotReady may show no resources, which says nothing of its size.
        if !node.is_dependable {
            return Some(NodeObstacle::NotReady);
        }
        if let Some(resource) = node.lacks(&waiting.requests, &Amounts::new()) {
            return Some(NodeObstacle::Size(resource));
        }
        if is_cordoned(&node.node) {
            return Some(NodeObstacle::Cordoned);
        }
        if !node.taints().any(|taint| *taint == self.taint) {
            return Some(NodeObstacle::NotTainted);
        }
        if let Some(taint) = node.taints().find(|taint| {
            **taint != self.taint
                && taint.effect != "PreferNoSchedule"
                && !placement::tolerates(spec, taint)
        }) {
            return Some(NodeObstacle::Taint(&taint.key));
        }
        if !pod.affinities.may_be_near(labels, &node.pods) {
            return Some(NodeObstacle::Affinity);
        }
        if !pod.affinities.may_be_apart(&node.pods) {
            return Some(NodeObstacle::AntiAffinity);
        }
        node.lacks(&waiting.requests, &node.taken)
            .map(NodeObstacle::Full)
    }
}

/// What a provider has declared, from the annotations in which node-controller shows it.
fn declared(node: &Node) -> GetInfoResponse {
    let list = |key| {
        let text = node.annotations().get(key).map_or("", String::as_str);
        text.split_terminator(',')
    };
    let mut info = GetInfoResponse {
        refused_fields: list(keys::REFUSED_FIELDS).map(str::to_owned).collect(),
        ..Default::default()
    };
    for label in list(keys::CAPABILITIES) {
        if let Some(volume_type) = label.strip_prefix("volume:") {
            info.volume_types.push(volume_type.to_owned());
        } else if let Some(capability) = Capability::from_label(label) {
            info.capabilities.push(capability.into());
        }
    }
    info
}
