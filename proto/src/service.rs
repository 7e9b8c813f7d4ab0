//! The keys by which ClusterServiceProvider names Services.

use crate::provider::ClusterService;

impl ClusterService {
    /// The key of the Service with this namespace and name.
    pub fn key_of(namespace: &str, name: &str) -> String {
        format!("{namespace}/{name}")
    }

    /// Its key, which is `NAMESPACE/NAME`.
    pub fn key(&self) -> String {
        Self::key_of(&self.namespace, &self.name)
    }
}
