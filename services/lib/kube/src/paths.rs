//! The paths at which the API server serves collections of objects.

use farnode_proto::object::Kind;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        core::v1::{ConfigMap, PersistentVolumeClaim, Secret, Service},
        discovery::v1::EndpointSlice,
        networking::v1::NetworkPolicy,
        policy::v1::PodDisruptionBudget,
    },
};
use kube::Resource;

/// The path of a kind's collection, in one namespace or in all.
pub fn collection(kind: Kind, namespace: Option<&str>) -> String {
    match kind {
        Kind::ConfigMap => collection_of::<ConfigMap>(namespace),
        Kind::Secret => collection_of::<Secret>(namespace),
        Kind::Service => collection_of::<Service>(namespace),
        Kind::EndpointSlice => collection_of::<EndpointSlice>(namespace),
        Kind::PersistentVolumeClaim => collection_of::<PersistentVolumeClaim>(namespace),
        Kind::NetworkPolicy => collection_of::<NetworkPolicy>(namespace),
        Kind::PodDisruptionBudget => collection_of::<PodDisruptionBudget>(namespace),
    }
}

/// Like [`collection`], for any namespaced type.
pub fn collection_of<K>(namespace: Option<&str>) -> String
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
{
    K::url_path(&(), namespace)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_method_gives_the_same_paths() {
        for kind in Kind::every() {
            for namespace in [None, Some("a")] {
                assert_eq!(collection(kind, namespace), kind.path(namespace));
            }
        }
    }
}
