//! The kinds that the cache serves. Secrets are not among them, and never will be.

pub struct Kind {
    pub name: &'static str,
    pub plural: &'static str,
    pub api_version: &'static str,
    pub namespaced: bool,
}

const fn kind(
    api_version: &'static str,
    name: &'static str,
    plural: &'static str,
    namespaced: bool,
) -> Kind {
    Kind {
        name,
        plural,
        api_version,
        namespaced,
    }
}

pub const ALL: &[Kind] = &[
    kind("v1", "Pod", "pods", true),
    kind("v1", "Node", "nodes", false),
    kind("v1", "Namespace", "namespaces", false),
    kind("v1", "Service", "services", true),
    kind(
        "discovery.k8s.io/v1",
        "EndpointSlice",
        "endpointslices",
        true,
    ),
    kind("v1", "PersistentVolume", "persistentvolumes", false),
    kind(
        "v1",
        "PersistentVolumeClaim",
        "persistentvolumeclaims",
        true,
    ),
    kind("storage.k8s.io/v1", "StorageClass", "storageclasses", false),
    kind("apps/v1", "DaemonSet", "daemonsets", true),
    kind("apps/v1", "Deployment", "deployments", true),
    kind("apps/v1", "ReplicaSet", "replicasets", true),
    kind("apps/v1", "StatefulSet", "statefulsets", true),
    kind(
        "policy/v1",
        "PodDisruptionBudget",
        "poddisruptionbudgets",
        true,
    ),
];

impl Kind {
    pub fn is_called(&self, text: &str) -> bool {
        text.eq_ignore_ascii_case(self.name) || text.eq_ignore_ascii_case(self.plural)
    }

    /// Whether objects are kept only for the nodes that readers name.
    pub fn is_by_node(&self) -> bool {
        self.name == "Pod"
    }

    pub fn path(&self) -> String {
        let root = if self.api_version.contains('/') {
            "apis"
        } else {
            "api"
        };
        format!("/{root}/{}/{}", self.api_version, self.plural)
    }
}
