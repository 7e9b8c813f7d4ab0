//! A volume's type, and what that means for a provider.

use farnode_proto::provider::{Capability, GetInfoResponse};
use k8s_openapi::api::core::v1::{Volume, VolumeProjection};
use serde_json::Value;

/// The types whose content sync can send as files.
const FILE_TYPES: [&str; 4] = ["configMap", "secret", "downwardAPI", "projected"];

/// One of a pod's volumes, with its type.
pub struct TypedVolume<'a> {
    /// As the pod has it.
    pub spec: &'a Volume,
    /// From the manifest, since the type may be newer than our structs.
    pub type_name: &'a str,
    /// Whether any container uses it. If none does, a missing source holds nothing up.
    pub is_used: bool,
}

/// The type of a volume in a manifest. A volume has a name, and one other key that is its type.
pub fn type_name(volume: &Value) -> &str {
    let fields = volume.as_object().into_iter().flatten();
    let mut keys = fields.map(|(key, _)| key.as_str());
    keys.find(|key| *key != "name").unwrap_or("emptyDir")
}

impl<'a> TypedVolume<'a> {
    /// Whether this is the volume of API credentials that Kubernetes adds to every pod.
    pub fn is_injected(&self) -> bool {
        self.type_name == "projected" && self.spec.name.starts_with("kube-api-access-")
    }

    /// Whether sync resolves its content, and sends that.
    pub fn is_sent_as_files(&self, info: &GetInfoResponse) -> bool {
        info.can(Capability::VolumeFiles) && FILE_TYPES.contains(&self.type_name)
    }

    /// Whether it is sent as files, or the provider sets up this type by itself.
    pub fn is_supported(&self, info: &GetInfoResponse) -> bool {
        let mut declared = info.volume_types.iter();
        self.is_sent_as_files(info)
            || declared.any(|name| name == "*" || name.eq_ignore_ascii_case(self.type_name))
    }

    /// The parts of a projected volume. A volume of another type has none.
    pub fn projections(&self) -> impl Iterator<Item = &'a VolumeProjection> + use<'a> {
        let projected = self.spec.projected.iter();
        projected.flat_map(|projected| projected.sources.iter().flatten())
    }
}
