//! Chooses the volumes that a provider is sent.

pub use farnode_rules::volumes::TypedVolume;
use farnode_rules::{references::used_volumes, volumes::type_name};
use serde_json::Value;

use super::context::PodContext;

/// The pod's volumes, less the injected one if the provider has no use for it. Every other volume
/// is either sent or has the pod refused.
pub fn to_send<'a>(context: &PodContext<'a>, manifest: &'a Value) -> Vec<TypedVolume<'a>> {
    let specs = context.spec.volumes.iter().flatten();
    let used = used_volumes(&manifest["spec"]);
    let mut volumes = Vec::new();
    for (index, spec) in specs.enumerate() {
        let volume = TypedVolume {
            spec,
            type_name: type_name(&manifest["spec"]["volumes"][index]),
            is_used: used.contains(&spec.name),
        };
        if !volume.is_injected() || (context.sends_tokens() && volume.is_supported(context.info)) {
            volumes.push(volume);
        }
    }
    volumes
}
