//! What is kept of a pod between its turns.

use std::{mem, time::Instant};

use farnode_core::names::is_dns_subdomain;

use super::tokens::IssuedToken;
use crate::{
    core::{
        events::Announced, handover::Handover, notice::Notice, resize::HeldResize, state::PodState,
    },
    index::pods::{NodeOwnership, PodView},
};

pub struct PodRecord {
    /// All that the plan decides by. The other fields only serve to carry out its steps.
    pub state: PodState,
    /// It is kept so that a pod can still be cleaned up once neither side lists it.
    pub location: Option<PodLocation>,
    pub first_seen: Instant,
    pub tokens: Vec<IssuedToken>,
    pub announced: Announced,
    /// Set while the pod's new resources are not granted.
    pub held_resize: Option<Box<HeldResize>>,
    /// What the pod has last been told of its NetworkPolicies and budgets.
    pub policy_warnings: Vec<Notice>,
    /// For a pod whose node belongs to another provider.
    pub handover: Handover,
}

/// Where a pod is found.
pub struct PodLocation {
    pub namespace: String,
    pub name: String,
    pub node: String,
}

impl Default for PodRecord {
    fn default() -> Self {
        Self {
            state: PodState::default(),
            location: None,
            first_seen: Instant::now(),
            tokens: Vec::new(),
            announced: Announced::default(),
            held_resize: None,
            policy_warnings: Vec::new(),
            handover: Handover::None,
        }
    }
}

impl PodRecord {
    /// Notes what the index shows now, and may not show later.
    pub fn learn(&mut self, view: &PodView) {
        // The node has come back, so the pod is no longer an orphan here.
        if matches!(view.node, NodeOwnership::Own(_))
            && matches!(mem::take(&mut self.handover), Handover::Abandoned)
        {
            self.state = PodState::default();
        }
        if view.deleted {
            self.state.presence.note_deleted();
        }
        if view.report.is_some() && view.connection.session().is_some() {
            self.state.note_listed();
        }
        self.state.was_listed_elsewhere |= view.is_listed_elsewhere;

        if let Some(pod) = &view.pod {
            self.location = Some(PodLocation::new(&pod.namespace, &pod.name, &pod.node_name));
        } else if self.location.is_none()
            && let Some(report) = &view.report
        {
            // These names come from a provider, and will go into the path of a request.
            if is_dns_subdomain(&report.namespace) && is_dns_subdomain(&report.name) {
                let location = PodLocation::new(&report.namespace, &report.name, &report.node_name);
                self.location = Some(location);
            }
        }
    }
}

impl PodLocation {
    fn new(namespace: &str, name: &str, node: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            node: node.to_owned(),
        }
    }
}
