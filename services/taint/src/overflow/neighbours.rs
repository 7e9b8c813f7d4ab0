//! Whether a pod's required affinities to other pods allow a node.
//!
//! Only the providers' own pods are known here. So a rule is judged only where its domain is the
//! node itself, or where the node is in no domain of it. The rest is left to the scheduler.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Pod, PodAffinityTerm};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

const HOST_NAME: &str = "kubernetes.io/hostname";

/// Rules beyond this many of each sort are left to the scheduler.
const MAX_TERMS: usize = 8;

/// A pod on a node, or on its way there.
#[derive(Clone, Copy)]
pub struct Neighbour<'a> {
    pub namespace: &'a str,
    pub labels: &'a BTreeMap<String, String>,
}

impl<'a> Neighbour<'a> {
    pub fn of(pod: &'a Pod) -> Self {
        Self {
            namespace: pod.metadata.namespace.as_deref().unwrap_or_default(),
            labels: pod.labels(),
        }
    }
}

pub struct RequiredAffinities<'a> {
    own: Neighbour<'a>,
    near: Vec<NeighbourTerm<'a>>,
    apart: Vec<NeighbourTerm<'a>>,
}

struct NeighbourTerm<'a> {
    topology_key: &'a str,
    /// Empty means the pod's own.
    namespaces: &'a [String],
    selector: Selector,
}

impl<'a> NeighbourTerm<'a> {
    /// Leaves out those that select namespaces by their labels.
    fn read_all(terms: Option<&'a Vec<PodAffinityTerm>>) -> Vec<Self> {
        let read = |term: &'a PodAffinityTerm| {
            if term.namespace_selector.is_some() {
                return None;
            }
            Some(Self {
                topology_key: &term.topology_key,
                namespaces: term.namespaces.as_deref().unwrap_or_default(),
                selector: term.label_selector.clone()?.try_into().ok()?,
            })
        };
        terms
            .into_iter()
            .flatten()
            .take(MAX_TERMS)
            .filter_map(read)
            .collect()
    }

    fn matches(&self, own: Neighbour, other: Neighbour) -> bool {
        let is_in_namespace = match self.namespaces {
            [] => other.namespace == own.namespace,
            listed => listed.iter().any(|namespace| namespace == other.namespace),
        };
        is_in_namespace && self.selector.matches(other.labels)
    }
}

impl<'a> RequiredAffinities<'a> {
    pub fn of(pod: &'a Pod) -> Self {
        let affinity = pod.spec.as_ref().and_then(|spec| spec.affinity.as_ref());
        let near = affinity.and_then(|all| {
            let near = all.pod_affinity.as_ref()?;
            near.required_during_scheduling_ignored_during_execution
                .as_ref()
        });
        let apart = affinity.and_then(|all| {
            let apart = all.pod_anti_affinity.as_ref()?;
            apart
                .required_during_scheduling_ignored_during_execution
                .as_ref()
        });
        Self {
            own: Neighbour::of(pod),
            near: NeighbourTerm::read_all(near),
            apart: NeighbourTerm::read_all(apart),
        }
    }

    /// Whether a node with these labels and pods may meet the pod's affinity.
    pub fn may_be_near(&self, labels: &BTreeMap<String, String>, pods: &[Neighbour]) -> bool {
        self.near.iter().all(|term| {
            if term.topology_key != HOST_NAME {
                return labels.contains_key(term.topology_key);
            }
            // The first of a group of pods that want each other may go anywhere.
            let mut candidates = pods.iter().chain([&self.own]);
            candidates.any(|other| term.matches(self.own, *other))
        })
    }

    /// Whether a node with these pods may meet the pod's anti-affinity.
    pub fn may_be_apart(&self, pods: &[Neighbour]) -> bool {
        let mut of_node = self
            .apart
            .iter()
            .filter(|term| term.topology_key == HOST_NAME);
        of_node.all(|term| !pods.iter().any(|other| term.matches(self.own, *other)))
    }
}
