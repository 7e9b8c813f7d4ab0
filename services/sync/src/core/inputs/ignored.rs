//! Lists the fields that a pod will run without.

use farnode_pod::fields::FieldUsage;
use farnode_proto::provider::Capability;
use serde_json::Value;

use super::context::PodContext;
use crate::core::notice::Notice;

/// The most of a provider's ignored fields that are read.
const MAX_DECLARED: usize = 1000;

/// The fields that need a capability, but for whose lack no pod is refused. A provider that is older
/// than the capability may honour them all the same.
const OPTIONAL: [(&str, Capability); 5] = [
    ("containers.lifecycle.stopSignal", Capability::StopSignals),
    ("hostnameOverride", Capability::HostNames),
    ("resources.limits", Capability::PodResources),
    ("setHostnameAsFQDN", Capability::HostNames),
    ("shareProcessNamespace", Capability::SharedProcesses),
];

/// The one notice that names them all, if there are any.
pub fn notice(context: &PodContext, manifest: &Value) -> Option<Notice> {
    let mut usage = FieldUsage::of_pod(&manifest["spec"]);
    if context.can(Capability::EphemeralContainers) {
        usage = usage.with_ephemeral();
    }

    let declared = context.info.ignored_fields.iter().take(MAX_DECLARED);
    let ignored: Vec<&str> = declared
        .map(String::as_str)
        .filter(|path| usage.sets(path))
        .collect();
    let mut undeclared = Vec::new();
    for (path, capability) in OPTIONAL {
        let is_listed = ignored.iter().any(|listed| listed.starts_with(path));
        if !context.can(capability) && !is_listed && usage.sets(path) {
            undeclared.push(path);
        }
    }

    let mut parts = Vec::new();
    if !ignored.is_empty() {
        parts.push(format!("ignores {}", ignored.join(", ")));
    }
    if !undeclared.is_empty() {
        let fields = undeclared.join(", ");
        parts.push(format!("has not declared that it honours {fields}"));
    }
    if parts.is_empty() {
        return None;
    }
    let message = format!(
        "provider {} {}",
        context.node.provider,
        parts.join(", and ")
    );
    Some(Notice::new("FieldsIgnored", message))
}
