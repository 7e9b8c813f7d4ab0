//! The kinds that the cache serves. Secrets are not among them, and never will be.

use k8s_openapi::{
    ClusterResourceScope, NamespaceResourceScope, Resource,
    api::{
        apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
        core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, Service},
        discovery::v1::EndpointSlice,
        networking::v1::NetworkPolicy,
        policy::v1::PodDisruptionBudget,
        storage::v1::StorageClass,
    },
};

pub const ALL: &[CachedKind] = &[
    // A pod that is not bound to a node is in no shard.
    CachedKind {
        fields: Some("spec.nodeName!="),
        ..CachedKind::namespaced::<Pod>()
    },
    CachedKind::cluster_wide::<Node>(),
    CachedKind::cluster_wide::<Namespace>(),
    CachedKind::namespaced::<Service>(),
    CachedKind::namespaced::<EndpointSlice>(),
    CachedKind::cluster_wide::<PersistentVolume>(),
    CachedKind::namespaced::<PersistentVolumeClaim>(),
    CachedKind::cluster_wide::<StorageClass>(),
    CachedKind::namespaced::<DaemonSet>(),
    CachedKind::namespaced::<Deployment>(),
    CachedKind::namespaced::<ReplicaSet>(),
    CachedKind::namespaced::<StatefulSet>(),
    CachedKind::namespaced::<PodDisruptionBudget>(),
    CachedKind::namespaced::<NetworkPolicy>(),
    // A kind of its own, so that these pods are watched only while somebody asks for them.
    CachedKind {
        name: "UnscheduledPod",
        plural: "unscheduledpods",
        fields: Some("spec.nodeName="),
        ..CachedKind::namespaced::<Pod>()
    },
];

pub struct CachedKind {
    /// What readers call it.
    pub name: &'static str,
    pub plural: &'static str,
    /// What the API server calls its objects, and their collection.
    pub api_kind: &'static str,
    api_plural: &'static str,
    /// The field selector for those of the collection's objects that are of this kind.
    pub fields: Option<&'static str>,
    pub api_version: &'static str,
    pub is_namespaced: bool,
}

impl CachedKind {
    const fn namespaced<K: Resource<Scope = NamespaceResourceScope>>() -> Self {
        Self {
            name: K::KIND,
            plural: K::URL_PATH_SEGMENT,
            api_kind: K::KIND,
            api_plural: K::URL_PATH_SEGMENT,
            fields: None,
            api_version: K::API_VERSION,
            is_namespaced: true,
        }
    }

    const fn cluster_wide<K: Resource<Scope = ClusterResourceScope>>() -> Self {
        Self {
            name: K::KIND,
            plural: K::URL_PATH_SEGMENT,
            api_kind: K::KIND,
            api_plural: K::URL_PATH_SEGMENT,
            fields: None,
            api_version: K::API_VERSION,
            is_namespaced: false,
        }
    }

    /// Whether the text is the kind's name or plural, in any letter case.
    pub fn is_called(&self, text: &str) -> bool {
        text.eq_ignore_ascii_case(self.name) || text.eq_ignore_ascii_case(self.plural)
    }

    /// Whether objects are kept only for the nodes that readers name.
    pub fn is_sharded_by_node(&self) -> bool {
        self.name == Pod::KIND
    }

    /// The namespace that a request means. A cluster-wide kind ignores the one that it gives.
    pub fn namespace<'a>(&self, requested: &'a str) -> &'a str {
        if self.is_namespaced {
            requested.trim()
        } else {
            ""
        }
    }

    /// Where the API server serves the kind's objects of all namespaces.
    pub fn path(&self) -> String {
        let has_group = self.api_version.contains('/');
        let root = if has_group { "apis" } else { "api" };
        format!("/{root}/{}/{}", self.api_version, self.api_plural)
    }
}
