//! Chooses the ephemeral containers that a provider is sent.

use std::collections::HashSet;

use farnode_proto::provider::Capability;
use k8s_openapi::api::core::v1::Container;
use serde::Deserialize;
use serde_json::Value;

use super::context::PodContext;
use crate::core::status;

/// An ephemeral container that is sent.
pub struct DebugContainer {
    pub spec: Container,
    /// The container whose processes it is to see, or empty.
    pub target: String,
}

/// Those to send. Any that must not start is taken out of the manifest too.
pub fn to_send(context: &PodContext, manifest: &mut Value) -> Vec<DebugContainer> {
    if !context.can(Capability::EphemeralContainers) {
        return Vec::new();
    }
    let Some(Value::Array(listed)) = manifest.pointer_mut("/spec/ephemeralContainers") else {
        return Vec::new();
    };

    let spent = spent(context);
    listed.retain(|entry| !spent.contains(entry["name"].as_str().unwrap_or_default()));
    let parse = |entry: &Value| {
        let target = entry["targetContainerName"].as_str().unwrap_or_default();
        Some(DebugContainer {
            spec: Container::deserialize(entry).ok()?,
            target: target.to_owned(),
        })
    };
    listed.iter().filter_map(parse).collect()
}

/// The containers that have had their one run, in a pod that was lost since, and those that were
/// ended when the provider could not run any.
fn spent<'a>(context: &PodContext<'a>) -> HashSet<&'a str> {
    let mut names = HashSet::new();
    for container in status::ephemeral_statuses(context.pod) {
        let has_run_earlier = match context.report {
            Some(report) => report
                .revision
                .as_ref()
                .is_some_and(|revision| revision.earlier_restarts.contains_key(&container.name)),
            None => status::has_run(container),
        };
        if has_run_earlier || status::was_refused(container) {
            names.insert(container.name.as_str());
        }
    }
    names
}
