//! Turns a Kubernetes pod into what its provider is sent.

mod env;

use std::{collections::BTreeMap, fmt::Write, time::Duration};

use farnode_proto::{
    provider::{self as proto, Capability, GetInfoResponse, RestartPolicy},
    time,
};
use k8s_openapi::{
    api::core::v1::{Container, Pod},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::ResourceExt;
use prost::Message;
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::status::Notice;

/// Metadata that changes without the pod changing, and so must not cause a new revision.
const VOLATILE: &[&str] =
    &["resourceVersion", "generation", "finalizers", "deletionTimestamp", "deletionGracePeriodSeconds"];

/// A pod as the API server has it.
pub struct BoundPod {
    pub typed: Pod,
    manifest: String,
}

impl BoundPod {
    pub fn parse(json: &str) -> serde_json::Result<Self> {
        let mut manifest: serde_json::Map<String, Value> = serde_json::from_str(json)?;
        let typed = Pod::deserialize(&manifest)?;
        manifest.remove("status");
        if let Some(Value::Object(metadata)) = manifest.get_mut("metadata") {
            metadata.retain(|key, _| !VOLATILE.contains(&key.as_str()));
        }
        Ok(Self { typed, manifest: serde_json::to_string(&manifest)? })
    }
}

pub struct Inputs {
    pub pod: proto::Pod,
    pub digest: String,
}

/// Why a pod cannot be sent.
#[derive(Clone, Debug, PartialEq)]
pub enum Hold {
    /// Until something changes.
    Wait(Notice),
    /// For good, with the same effect as a provider's refusal.
    Refuse(Notice),
}

pub fn restart_policy(pod: &Pod) -> RestartPolicy {
    match pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref()) {
        Some("Never") => RestartPolicy::Never,
        Some("OnFailure") => RestartPolicy::OnFailure,
        _ => RestartPolicy::Always,
    }
}

pub fn grace_period(pod: &Pod) -> Duration {
    let seconds = pod.spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds);
    Duration::from_secs(seconds.unwrap_or(30).try_into().unwrap_or_default())
}

pub fn build(bound: &BoundPod, provider: &str, info: &GetInfoResponse) -> Result<Inputs, Hold> {
    if !info.can(Capability::Pods) {
        return Err(Hold::Wait(Notice::new("ProviderUnsupported", format!("provider {provider} runs no pods"))));
    }
    let source = &bound.typed;
    let spec = source.spec.clone().unwrap_or_default();
    if spec.init_containers.is_some() {
        return Err(Hold::Refuse(Notice::new("ProviderUnsupported", "init containers are not supported")));
    }
    let pod = proto::Pod {
        uid: source.uid().unwrap_or_default(),
        namespace: source.namespace().unwrap_or_default(),
        name: source.name_any(),
        node_name: spec.node_name.unwrap_or_default(),
        labels: source.labels().clone(),
        annotations: source.annotations().clone(),
        containers: spec.containers.into_iter().map(|spec| container(spec, info)).collect::<Result<_, _>>()?,
        restart_policy: restart_policy(source).into(),
        termination_grace_period: Some(time::from_duration(grace_period(source))),
        manifest_json: bound.manifest.clone(),
    };
    let digest = Sha256::digest(pod.encode_to_vec())[..16].iter().fold(String::new(), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}");
        hex
    });
    Ok(Inputs { pod, digest })
}

fn container(spec: Container, info: &GetInfoResponse) -> Result<proto::Container, Hold> {
    let quantities =
        |list: Option<BTreeMap<String, Quantity>>| list.into_iter().flatten().map(|(name, q)| (name, q.0)).collect();
    let env = if info.can(Capability::Environment) { env::resolve(&spec)? } else { Vec::new() };
    let resources = spec.resources.unwrap_or_default();
    Ok(proto::Container {
        name: spec.name,
        image: spec.image.unwrap_or_default(),
        command: spec.command.unwrap_or_default(),
        args: spec.args.unwrap_or_default(),
        env,
        working_dir: spec.working_dir.unwrap_or_default(),
        requests: quantities(resources.requests),
        limits: quantities(resources.limits),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn inputs(change: impl FnOnce(&mut Value)) -> Inputs {
        let mut pod = json!({"metadata": {"name": "a", "uid": "u"}, "spec": {"containers": [{"name": "c"}]}});
        change(&mut pod);
        let info = GetInfoResponse { capabilities: vec![Capability::Pods.into()], ..Default::default() };
        build(&BoundPod::parse(&pod.to_string()).unwrap(), "p", &info).unwrap()
    }

    #[test]
    fn the_digest_follows_the_pod_and_not_its_status() {
        let plain = inputs(|_| {}).digest;
        let bookkeeping = |pod: &mut Value| {
            pod["status"] = json!({"phase": "Running"});
            pod["metadata"]["resourceVersion"] = json!("9");
            pod["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
        };
        assert_eq!(inputs(bookkeeping).digest, plain);
        assert_ne!(inputs(|pod| pod["metadata"]["labels"] = json!({"a": "b"})).digest, plain);
    }

    #[test]
    fn a_field_newer_than_our_types_survives_in_the_manifest() {
        let manifest = inputs(|pod| pod["spec"]["fromTheFuture"] = json!([1])).pod.manifest_json;
        assert_eq!(serde_json::from_str::<Value>(&manifest).unwrap()["spec"]["fromTheFuture"], json!([1]));
    }
}
