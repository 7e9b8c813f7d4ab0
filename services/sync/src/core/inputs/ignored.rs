//! Lists the fields that a pod will run without.

use std::collections::BTreeSet;

use farnode_pod::fields::FieldUsage;
use farnode_proto::provider::Capability;
use serde_json::Value;

use super::context::PodContext;
use crate::core::{
    notice::Notice,
    spec::{all_containers, has_unknown_rule},
};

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

    if all_containers(context.spec).any(has_unknown_rule) {
        undeclared.push("containers.restartPolicyRules.action");
    }

    let mut parts = Vec::new();
    if !ignored.is_empty() {
        parts.push(format!("ignores {}", ignored.join(", ")));
    }
    if !undeclared.is_empty() {
        let fields = undeclared.join(", ");
        parts.push(format!("has not declared that it honours {fields}"));
    }
    let unoffered = Vec::from_iter(unoffered_resources(context));
    if !unoffered.is_empty() {
        parts.push(format!("offers no {} on this node", unoffered.join(", ")));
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

/// The extended resources and huge pages that the pod has limits for, and that its node lacks. Only
/// a pod that has bypassed the scheduler gets here with any.
fn unoffered_resources<'a>(context: &PodContext<'a>) -> BTreeSet<&'a str> {
    let of_containers = all_containers(context.spec).map(|container| &container.resources);
    of_containers
        .chain([&context.spec.resources])
        .filter_map(|resources| resources.as_ref()?.limits.as_ref())
        .flat_map(|limits| limits.keys())
        .filter(|name| name.contains('/') || name.starts_with("hugepages-"))
        .filter(|name| !context.node.allocatable.contains_key(*name))
        .map(String::as_str)
        .collect()
}
