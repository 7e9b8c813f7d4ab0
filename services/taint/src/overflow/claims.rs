//! Where a pod's claims let it run.

use std::collections::HashSet;

use farnode_core::keys;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;

/// What overflow needs to know of a claim.
#[derive(PartialEq)]
pub struct ClaimFacts {
    class: Option<String>,
    is_bound: bool,
    /// sync labels each claim that it binds with the provider that holds the storage.
    has_provider: bool,
    selected_node: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum ClaimPlace<'a> {
    Home,
    /// It has no storage yet, and gets that wherever its pod goes.
    Anywhere,
    OnNode(&'a str),
}

impl ClaimFacts {
    pub fn of(claim: &PersistentVolumeClaim) -> Self {
        let spec = claim.spec.clone().unwrap_or_default();
        Self {
            class: spec.storage_class_name,
            is_bound: spec.volume_name.is_some_and(|name| !name.is_empty()),
            has_provider: claim.labels().contains_key(keys::PROVIDER),
            selected_node: claim.annotations().get(keys::SELECTED_NODE).cloned(),
        }
    }

    /// `own_classes` are the StorageClasses whose claims get their storage from a provider.
    pub fn place(&self, own_classes: &HashSet<String>) -> ClaimPlace<'_> {
        let is_at_provider = if self.is_bound {
            self.has_provider
        } else {
            (self.class.as_ref()).is_some_and(|class| own_classes.contains(class))
        };
        match &self.selected_node {
            Some(node) if is_at_provider => ClaimPlace::OnNode(node),
            None if is_at_provider => ClaimPlace::Anywhere,
            _ => ClaimPlace::Home,
        }
    }
}

/// The names of the pod's claims, those of ephemeral volumes among them.
pub fn claims_of(pod: &Pod) -> Vec<String> {
    let mut names = Vec::new();
    for volume in pod
        .spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten())
    {
        if let Some(claim) = &volume.persistent_volume_claim {
            names.push(claim.claim_name.clone());
        } else if volume.ephemeral.is_some() {
            names.push(format!("{}-{}", pod.name_any(), volume.name));
        }
    }
    names
}
