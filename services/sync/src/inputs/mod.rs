//! Turns a Kubernetes pod into what its provider is sent, as a kubelet would resolve it. Pure: all that comes from
//! the cluster comes through [`Lookup`].

mod container;
mod dns;
mod env;
mod fields;
mod objects;
mod support;
mod volumes;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use farnode_proto::{
    provider::{self as proto, Capability, GetInfoResponse, RestartPolicy},
    time,
};
use farnode_server::text::clip;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use prost::Message;
use serde_json::{Value, value::RawValue};

use crate::{
    claims::Claim,
    mirror::Copied,
    services::Directory,
    sources::{Content, Key, Kind, Source},
    status::Notice,
    tokens::Slot,
    world::NodeFacts,
};

/// Metadata that changes without the pod changing, and so must not cause a new revision.
const VOLATILE: &[&str] = &[
    "resourceVersion",
    "generation",
    "finalizers",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
];

/// A pod as the API server has it.
pub struct BoundPod {
    pub typed: Pod,
    json: String,
}

impl BoundPod {
    pub fn parse(json: &str) -> serde_json::Result<Self> {
        Ok(Self {
            typed: serde_json::from_str(json)?,
            json: json.to_owned(),
        })
    }

    /// What a provider is sent of it, fields that we do not know included.
    fn manifest(&self) -> Value {
        let parts: BTreeMap<String, &RawValue> =
            serde_json::from_str(&self.json).unwrap_or_default();
        let sent = parts.into_iter().filter(|(key, _)| key != "status");
        let mut manifest: Value = sent
            .map(|(key, part)| {
                (
                    key,
                    serde_json::from_str::<Value>(part.get()).unwrap_or_default(),
                )
            })
            .collect();
        if let Some(Value::Object(metadata)) = manifest.get_mut("metadata") {
            metadata.retain(|key, _| !VOLATILE.contains(&key.as_str()));
        }
        manifest
    }
}

/// The flags that shape pods.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub send_tokens: bool,
    /// The host and port at which pods reach the API server, if not at its Service's.
    pub api_server: Option<(String, u16)>,
    pub cluster_dns: Vec<IpAddr>,
    pub cluster_domain: String,
    /// HOST:PORT of the API server for pods in another cluster, where its Service's address leads elsewhere.
    pub outside_api_server: String,
    pub bind_claims: bool,
}

/// The cluster, as far as a pod's inputs come from it.
pub trait Lookup {
    /// A ConfigMap or Secret in the pod's namespace.
    fn source(&self, kind: Kind, name: &str) -> Source;

    /// `None` while they load.
    fn services(&self) -> Option<Arc<Directory>>;

    /// A claim in the pod's namespace. The outer `None` is for while they load.
    fn claim(&self, name: &str) -> Option<Option<Arc<Claim>>>;

    /// Has the provider keep copies of these for the pod, and says how far each has come.
    fn copies(&self, keys: &[Key]) -> Vec<Copied>;
}

pub struct Inputs {
    /// With its token files still empty, so that the digest does not depend on them.
    pub pod: proto::Pod,
    pub digest: String,
    pub tokens: Vec<Slot>,
    /// What is missing. A pod does not start with any, but one that runs keeps what it has of those parts.
    pub gaps: Vec<Notice>,
    /// What its owner should know, although the pod can start.
    pub warnings: Vec<Notice>,
}

/// Why a pod cannot be sent.
#[derive(Clone, Debug, PartialEq)]
pub enum Hold {
    /// For a moment, while something loads.
    Loading,
    /// Until the provider changes.
    Wait(Notice),
    /// For good, with the same effect as a provider's refusal.
    Refuse(Notice),
}

/// Why a part of a pod cannot be resolved.
enum Gap {
    Loading,
    Missing(String),
}

pub fn restart_policy(pod: &Pod) -> RestartPolicy {
    match pod
        .spec
        .as_ref()
        .and_then(|spec| spec.restart_policy.as_deref())
    {
        Some("Never") => RestartPolicy::Never,
        Some("OnFailure") => RestartPolicy::OnFailure,
        _ => RestartPolicy::Always,
    }
}

pub fn grace_period(pod: &Pod) -> Duration {
    let seconds = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.termination_grace_period_seconds);
    Duration::from_secs(seconds.unwrap_or(30).try_into().unwrap_or_default())
}

/// What a pod's inputs are made from.
pub struct Resolver<'a> {
    pub pod: &'a Pod,
    pub spec: &'a PodSpec,
    pub node: &'a NodeFacts,
    pub info: &'a GetInfoResponse,
    pub settings: &'a Settings,
    pub lookup: &'a dyn Lookup,
}

/// What turns up besides the pod.
#[derive(Default)]
struct Findings {
    loading: bool,
    tokens: Vec<Slot>,
    gaps: Vec<Notice>,
    warnings: Vec<Notice>,
}

impl Findings {
    /// The part, or else `None` and a note of why.
    fn take<T>(
        &mut self,
        part: Result<T, Gap>,
        notice: impl FnOnce(String) -> Notice,
    ) -> Option<T> {
        match part {
            Ok(part) => return Some(part),
            Err(Gap::Loading) => self.loading = true,
            Err(Gap::Missing(why)) => self.gaps.push(notice(why)),
        }
        None
    }
}

pub fn build(
    bound: &BoundPod,
    node: &NodeFacts,
    info: &GetInfoResponse,
    settings: &Settings,
    lookup: &dyn Lookup,
) -> Result<Inputs, Hold> {
    if !info.can(Capability::Pods) {
        return Err(Hold::Wait(Notice::new(
            "ProviderUnsupported",
            format!("provider {} runs no pods", node.provider),
        )));
    }
    let (source, Some(spec)) = (&bound.typed, &bound.typed.spec) else {
        return Err(Hold::Loading);
    };
    let resolver = Resolver {
        pod: source,
        spec,
        node,
        info,
        settings,
        lookup,
    };
    let manifest = bound.manifest();
    let typed_volumes = volumes::with_types(spec, &manifest);
    if let lacking @ [_, ..] = &resolver.lacking(&typed_volumes)[..] {
        let message = format!(
            "provider {} does not support {}",
            node.provider,
            lacking.join(", ")
        );
        return Err(Hold::Refuse(Notice::new("ProviderUnsupported", message)));
    }

    let mut found = Findings::default();
    let volumes = resolver.volumes(&typed_volumes, &mut found);
    let claims = resolver.objects(&manifest, &volumes, &mut found)?;
    let builds_environment = info.can(Capability::OwnEnvironment) && info.can(Capability::Tokens);
    let mut containers = |specs: &[_]| {
        specs
            .iter()
            .map(|spec| resolver.container(spec, &volumes, &mut found))
            .collect()
    };
    let mut pod = proto::Pod {
        init_containers: containers(spec.init_containers.as_deref().unwrap_or_default()),
        containers: containers(&spec.containers),
        image_pull_secrets: resolver.pull_secrets(&mut found),
        dns: info.can(Capability::Dns).then(|| resolver.dns(&mut found)),
        volumes,
        uid: source.uid().unwrap_or_default(),
        namespace: source.namespace().unwrap_or_default(),
        name: source.name_any(),
        node_name: spec.node_name.clone().unwrap_or_default(),
        labels: source.labels().clone(),
        annotations: source.annotations().clone(),
        restart_policy: restart_policy(source).into(),
        termination_grace_period: Some(time::from_duration(grace_period(source))),
        manifest_json: manifest.to_string(),
        hostname: clip(spec.hostname.as_ref().unwrap_or(&source.name_any()), 63)
            .trim_end_matches(['-', '.'])
            .to_owned(),
        host_aliases: spec
            .host_aliases
            .iter()
            .flatten()
            .map(|alias| {
                format!(
                    "{} {}",
                    alias.ip,
                    alias.hostnames.as_deref().unwrap_or_default().join(" ")
                )
            })
            .collect(),
        pod_ip_placeholder: resolver.placeholder("podIP"),
        pod_ips_placeholder: resolver.placeholder("podIPs"),
        claims,
        api_server: if builds_environment {
            settings.outside_api_server.clone()
        } else {
            String::new()
        },
        node_taints: Vec::new(),
    };
    if found.loading {
        return Err(Hold::Loading);
    }
    let digest = farnode_kube::digest(pod.encode_to_vec());
    pod.node_taints.clone_from(&node.taint_keys);
    Ok(Inputs {
        pod,
        digest,
        tokens: found.tokens,
        gaps: found.gaps,
        warnings: found.warnings,
    })
}

impl Resolver<'_> {
    fn placeholder(&self, field: &str) -> String {
        format!(
            "{{{field}:{}}}",
            self.pod.metadata.uid.as_deref().unwrap_or_default()
        )
    }

    /// `None` for an optional object that is missing.
    fn object(
        &self,
        kind: Kind,
        name: &str,
        optional: Option<bool>,
    ) -> Result<Option<Arc<Content>>, Gap> {
        let described = || format!("{} {name:?}", format!("{kind:?}").to_lowercase());
        match self.lookup.source(kind, name) {
            Source::Present(content) => Ok(Some(content)),
            Source::Missing if optional == Some(true) => Ok(None),
            Source::Missing => Err(Gap::Missing(format!("{} not found", described()))),
            Source::Failed(error) => Err(Gap::Missing(format!(
                "cannot read {}: {error}",
                described()
            ))),
            Source::Loading => Err(Gap::Loading),
        }
    }

    /// As with a kubelet, one that is missing holds nothing up: the image may not need it.
    fn pull_secrets(&self, found: &mut Findings) -> Vec<proto::ImagePullSecret> {
        let named = self
            .spec
            .image_pull_secrets
            .iter()
            .flatten()
            .filter(|named| !named.name.is_empty() && self.info.can(Capability::ImagePullSecrets));
        let secrets = named.filter_map(|named| {
            let config = self
                .object(Kind::Secret, &named.name, None)
                .and_then(|content| {
                    let text = |key| {
                        Some(String::from_utf8_lossy(content.as_ref()?.data.get(key)?).into_owned())
                    };
                    let config = text(".dockerconfigjson")
                        .or(text(".dockercfg").map(|auths| format!("{{\"auths\":{auths}}}")));
                    config.ok_or_else(|| {
                        Gap::Missing(format!(
                            "secret {:?} holds no registry credentials",
                            named.name
                        ))
                    })
                });
            match config {
                Ok(docker_config_json) => {
                    return Some(proto::ImagePullSecret {
                        name: named.name.clone(),
                        docker_config_json,
                    });
                }
                Err(Gap::Loading) => found.loading = true,
                Err(Gap::Missing(why)) => found
                    .warnings
                    .push(Notice::new("FailedToRetrieveImagePullSecret", why)),
            }
            None
        });
        secrets.collect()
    }
}

#[cfg(test)]
mod tests;
