//! What a pod's inputs are made from, apart from the other objects of the cluster.

use std::{collections::BTreeMap, net::IpAddr};

use farnode_core::names::ProviderName;
use farnode_proto::provider::{Capability, GetInfoResponse, PodStatus};
use farnode_rules::{decode::decode, references};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde_json::{Value, value::RawValue};

use crate::core::{node::NodeFacts, resize::ContainerSizes};

/// Metadata that changes without the pod changing, and so must not cause a new revision.
const VOLATILE_METADATA: &[&str] = &[
    "resourceVersion",
    "generation",
    "finalizers",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
];

/// A pod as the API server has it.
pub struct BoundPod {
    pub typed: Pod,
    /// It keeps the fields that are newer than our types.
    json: String,
}

impl BoundPod {
    pub fn parse(json: &str) -> serde_json::Result<Self> {
        Ok(Self {
            typed: decode(json)?,
            json: json.to_owned(),
        })
    }

    /// The same pod, with these requests and limits in the spec of the named containers.
    pub fn with_sizes(&self, sizes: &ContainerSizes) -> serde_json::Result<Self> {
        let mut pod: Value = serde_json::from_str(&self.json)?;
        for container in references::containers(&mut pod["spec"]) {
            let Some(size) = container["name"].as_str().and_then(|name| sizes.get(name)) else {
                continue;
            };
            let mut resources = serde_json::to_value(size)?;
            if let Some(claims) = container["resources"].get("claims") {
                resources["claims"] = claims.clone();
            }
            container["resources"] = resources;
        }
        Self::parse(&pod.to_string())
    }

    /// The manifest that a provider is sent: all but the status and the volatile metadata.
    pub(super) fn manifest(&self) -> Value {
        // The status is often the largest part, so it is dropped before it is parsed.
        let mut parts: BTreeMap<String, &RawValue> =
            serde_json::from_str(&self.json).unwrap_or_default();
        parts.remove("status");

        let parse = |part: &RawValue| serde_json::from_str::<Value>(part.get()).unwrap_or_default();
        let mut manifest: Value = parts
            .into_iter()
            .map(|(key, part)| (key, parse(part)))
            .collect();
        if let Some(Value::Object(metadata)) = manifest.get_mut("metadata") {
            metadata.retain(|key, _| !VOLATILE_METADATA.contains(&key.as_str()));
        }
        manifest
    }
}

/// The flags that shape pods.
#[derive(Clone, Debug, Default)]
pub struct InputSettings {
    pub send_tokens: bool,
    /// The host and port at which pods reach the API server, if not at its Service's address.
    pub api_server: Option<(String, u16)>,
    /// The providers whose pods reach the API server at its Service's address all the same.
    pub routed_providers: Vec<ProviderName>,
    /// The providers that may have all Services.
    pub granted_services: Vec<ProviderName>,
    pub cluster_dns: Vec<IpAddr>,
    pub cluster_domain: String,
    /// HOST:PORT of the API server, for pods in another cluster.
    pub outside_api_server: String,
    pub bind_claims: bool,
}

/// A pod, with the node and the provider that it is bound to.
#[derive(Clone, Copy)]
pub struct PodContext<'a> {
    pub(super) bound: &'a BoundPod,
    pub(super) pod: &'a Pod,
    pub(super) spec: &'a PodSpec,
    pub(super) node: &'a NodeFacts,
    pub(super) info: &'a GetInfoResponse,
    pub(super) settings: &'a InputSettings,
    /// Whether the provider could be left to add the service links.
    pub may_share_links: bool,
    /// The provider's report, if it lists the pod.
    pub(super) report: Option<&'a PodStatus>,
}

impl<'a> PodContext<'a> {
    /// `None` for a pod with no spec, which no API server serves.
    pub fn new(
        bound: &'a BoundPod,
        node: &'a NodeFacts,
        info: &'a GetInfoResponse,
        settings: &'a InputSettings,
    ) -> Option<Self> {
        Some(Self {
            bound,
            pod: &bound.typed,
            spec: bound.typed.spec.as_ref()?,
            node,
            info,
            settings,
            may_share_links: info.can(Capability::ServiceLinks),
            report: None,
        })
    }

    /// The same, for a pod that its provider lists with this report. One that was started with its
    /// links in its environment keeps them there: what runs it may be older than its provider.
    pub fn listed_as(mut self, report: &'a PodStatus) -> Self {
        self.report = Some(report);
        let revision = report.revision.as_ref();
        self.may_share_links &= revision.is_some_and(|revision| revision.service_links);
        self
    }

    pub fn namespace(&self) -> &'a str {
        self.pod.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub(super) fn name(&self) -> &'a str {
        self.pod.metadata.name.as_deref().unwrap_or_default()
    }

    pub(super) fn uid(&self) -> &'a str {
        self.pod.metadata.uid.as_deref().unwrap_or_default()
    }

    /// Whether the provider has declared the capability.
    pub(super) fn can(&self, capability: Capability) -> bool {
        self.info.can(capability)
    }

    /// Whether the provider serves Services and DNS to its pods, and the operator allows that.
    pub(super) fn has_own_dns(&self) -> bool {
        let granted = &self.settings.granted_services;
        self.can(Capability::ClusterServices) && granted.contains(&self.node.provider)
    }

    /// Whether the provider wants service account tokens, and the operator allows that.
    pub(super) fn sends_tokens(&self) -> bool {
        self.settings.send_tokens && self.can(Capability::Tokens)
    }
}
