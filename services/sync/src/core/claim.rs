//! A PersistentVolumeClaim, and the placeholder volume that stands for its storage at a provider.

use farnode_core::{keys, names::ProviderName};
use farnode_proto::object::Key;
use farnode_rules::pods;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde_json::{Value, json};

const STORAGE_PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";

/// Kubernetes keeps this finalizer on a claim for as long as a pod uses it.
const PROTECTION: &str = "kubernetes.io/pvc-protection";

#[derive(PartialEq)]
pub struct VolumeClaim {
    pub key: Key,
    pub object: PersistentVolumeClaim,
}

impl VolumeClaim {
    pub fn new(object: PersistentVolumeClaim) -> Self {
        let metadata = &object.metadata;
        let key = Key::claim(
            metadata.namespace.as_deref().unwrap_or_default(),
            metadata.name.as_deref().unwrap_or_default(),
            metadata.uid.as_deref().unwrap_or_default(),
        );
        Self { key, object }
    }

    /// The name of the volume that it is bound to.
    pub fn volume(&self) -> Option<&str> {
        let name = self.object.spec.as_ref()?.volume_name.as_deref();
        name.filter(|name| !name.is_empty())
    }

    /// The provider that is to hold its storage.
    pub fn provider(&self) -> Option<&str> {
        let labels = self.object.metadata.labels.as_ref()?;
        labels.get(keys::PROVIDER).map(String::as_str)
    }

    /// Whether it is bound to its placeholder volume, with its storage at this provider.
    pub fn is_bound_for(&self, provider: &ProviderName) -> bool {
        self.volume() == Some(&self.placeholder_name()) && self.provider() == Some(provider)
    }

    /// The UID of its controller, which for an ephemeral volume's claim is the pod.
    pub fn controller(&self) -> Option<&str> {
        pods::controller(&self.object.metadata).map(|owner| owner.uid.as_str())
    }

    /// The state of its storage, as sync last recorded it. `None` until its provider has made any.
    pub fn recorded_state(&self) -> Option<&str> {
        self.annotation(keys::CLAIM_STATE)
    }

    pub fn is_deleted(&self) -> bool {
        self.object.metadata.deletion_timestamp.is_some()
    }

    pub fn has_our_finalizer(&self) -> bool {
        self.has_finalizer(keys::CLAIM_FINALIZER)
    }

    /// Whether it is being deleted, no pod uses it any more, and our finalizer still keeps it.
    pub fn awaits_release(&self) -> bool {
        self.is_deleted() && self.has_our_finalizer() && !self.has_finalizer(PROTECTION)
    }

    /// The node that the scheduler has chosen, if the claim waits for us to bind it.
    pub fn node_to_bind_for(&self) -> Option<&str> {
        if !self.awaits_us() {
            return None;
        }
        self.annotation(keys::SELECTED_NODE)
    }

    /// Whether Kubernetes waits for us to make its volume.
    pub fn awaits_us(&self) -> bool {
        let is_ours = self.annotation(STORAGE_PROVISIONER) == Some(keys::PROVISIONER);
        is_ours && self.volume().is_none() && !self.is_deleted()
    }

    /// Whether it asks for a volume that has data in it already.
    pub fn expects_data(&self) -> bool {
        self.object.spec.as_ref().is_some_and(|spec| {
            spec.data_source.is_some() || spec.data_source_ref.is_some() || spec.selector.is_some()
        })
    }

    pub fn placeholder_name(&self) -> String {
        format!("farnode-{}", self.key.uid)
    }

    /// The PersistentVolume to bind it to. No CSI driver has the name that this gives, so no real
    /// node can mount it.
    pub fn placeholder(&self, provider: &str, node: &str, reclaim_policy: Option<String>) -> Value {
        let spec = json!(self.object.spec);
        let on_node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
        json!({
            "metadata": {
                "name": self.placeholder_name(),
                "labels": {keys::PROVIDER: provider},
                "annotations": {"pv.kubernetes.io/provisioned-by": keys::PROVISIONER},
            },
            "spec": {
                "accessModes": spec["accessModes"],
                "capacity": spec["resources"]["requests"],
                "claimRef": {
                    "apiVersion": "v1",
                    "kind": "PersistentVolumeClaim",
                    "namespace": self.key.namespace,
                    "name": self.key.name,
                    "uid": self.key.uid,
                },
                "csi": {"driver": "placeholder.farnode.dev", "volumeHandle": self.key.uid},
                "nodeAffinity": {
                    "required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]},
                },
                "persistentVolumeReclaimPolicy": reclaim_policy,
                "storageClassName": spec["storageClassName"],
                "volumeMode": spec["volumeMode"],
            },
        })
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        let annotations = self.object.metadata.annotations.as_ref()?;
        annotations.get(key).map(String::as_str)
    }

    fn has_finalizer(&self, name: &str) -> bool {
        let mut finalizers = self.object.metadata.finalizers.iter().flatten();
        finalizers.any(|finalizer| finalizer == name)
    }
}
