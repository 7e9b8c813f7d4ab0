//! A volume's type, and what that means for a provider.

use farnode_proto::provider::Capability;
use farnode_rules::references::used_volumes;
use k8s_openapi::api::core::v1::{Volume, VolumeProjection};
use serde_json::Value;

use super::context::PodContext;

/// The types whose content sync can send as files.
const FILE_TYPES: [&str; 4] = ["configMap", "secret", "downwardAPI", "projected"];

pub struct TypedVolume<'a> {
    pub spec: &'a Volume,
    /// From the manifest, since the type may be newer than our structs.
    pub type_name: &'a str,
    /// Whether any container uses it. If none does, a missing source holds nothing up.
    pub is_used: bool,
}

/// The pod's volumes, less the injected one if the provider has no use for it. Every other volume
/// is either sent or has the pod refused.
pub fn to_send<'a>(context: &PodContext<'a>, manifest: &'a Value) -> Vec<TypedVolume<'a>> {
    let specs = context.spec.volumes.iter().flatten();
    let used = used_volumes(&manifest["spec"]);
    let mut volumes = Vec::new();
    for (index, spec) in specs.enumerate() {
        let volume = TypedVolume {
            spec,
            type_name: type_name(&manifest["spec"]["volumes"][index]).unwrap_or("emptyDir"),
            is_used: used.contains(&spec.name),
        };
        if !volume.is_injected() || (context.sends_tokens() && volume.is_supported(context)) {
            volumes.push(volume);
        }
    }
    volumes
}

/// A volume has a name, and one other key that is its type.
fn type_name(volume: &Value) -> Option<&str> {
    let mut keys = volume.as_object()?.keys().map(String::as_str);
    keys.find(|key| *key != "name")
}

impl<'a> TypedVolume<'a> {
    /// Whether this is the volume of API credentials that Kubernetes adds to every pod.
    pub fn is_injected(&self) -> bool {
        self.type_name == "projected" && self.spec.name.starts_with("kube-api-access-")
    }

    /// Whether sync resolves its content, and sends that.
    pub fn is_sent_as_files(&self, context: &PodContext) -> bool {
        context.can(Capability::VolumeFiles) && FILE_TYPES.contains(&self.type_name)
    }

    /// Whether it is sent as files, or the provider sets up this type by itself.
    pub fn is_supported(&self, context: &PodContext) -> bool {
        let mut declared = context.info.volume_types.iter();
        self.is_sent_as_files(context)
            || declared.any(|name| name == "*" || name.eq_ignore_ascii_case(self.type_name))
    }

    /// The parts of a projected volume. A volume of another type has none.
    pub fn projections(&self) -> impl Iterator<Item = &'a VolumeProjection> + use<'a> {
        let projected = self.spec.projected.iter();
        projected.flat_map(|projected| projected.sources.iter().flatten())
    }
}
