//! Turns a Kubernetes pod into what its provider is sent, as a kubelet would resolve it.
//!
//! Nothing here fetches. The caller takes a pod through three stages, and fetches in between:
//!
//! 1. [`Draft::new`] refuses a pod that its provider cannot run, and lists its [`Needs`].
//! 2. With those [`Known`], [`Draft::copies`] lists the objects that the provider must have a copy
//!    of.
//! 3. With the progress of each copy known too, [`Draft::resolve`] gives the [`PodInputs`].
//!
//! The first and the last stage also refuse a pod that passes its [`budget`].

mod actions;
mod api_server;
mod budget;
mod container;
mod context;
mod copies;
mod dns;
mod env;
mod ephemeral;
mod expansion;
mod fields;
mod findings;
mod ignored;
mod known;
mod needs;
mod pull_secrets;
mod service_links;
mod support;
mod volume_types;
mod volumes;

use farnode_pod::{manifest, resolver};
use farnode_proto::{
    object::Key,
    provider::{self as proto, Capability},
    time,
};
use k8s_openapi::api::core::v1::{Container, HostAlias};
use prost::Message;
use serde_json::Value;

use self::{
    budget::{InputBudget, OverBudget},
    copies::NamedObjects,
    ephemeral::DebugContainer,
    findings::Findings,
    volume_types::TypedVolume,
};
pub use self::{
    context::{BoundPod, InputSettings, PodContext},
    findings::{Blocker, TokenSlot, TokenSpec},
    known::Known,
    needs::Needs,
    service_links::{LinkDelivery, shared_links},
};
use super::{
    limits::MAX_PARTS,
    notice::Notice,
    source::SourceState,
    spec::{ContainerKind, all_containers, containers_with_kinds, grace_period, restart_policy},
};

/// A pod that is ready to be sent.
pub struct PodInputs {
    /// Its token files are still empty, so that the digest does not depend on them.
    pub pod: proto::Pod,
    pub digest: String,
    pub tokens: Vec<TokenSlot>,
    /// What is missing. A pod does not start with any gap, but one that already runs keeps what it
    /// has of those parts.
    pub gaps: Vec<Notice>,
    /// What the pod's owner should know, although the pod can start.
    pub warnings: Vec<Notice>,
    /// The fields that it runs without.
    pub ignored: Option<Notice>,
}

/// What follows from a [`PodContext`] alone. Each method must be given that same context.
pub struct Draft {
    manifest: Value,
    ephemeral: Vec<DebugContainer>,
    /// `None` for a provider that takes no copies.
    objects: Option<NamedObjects>,
    needs: Needs,
    /// The pod's parts have been paid for, but none of their content.
    budget: InputBudget,
}

impl Draft {
    /// Fails if the provider has not declared all that the pod requires, or if the pod has too many
    /// parts. Nothing has been fetched for it by then.
    pub fn new(context: &PodContext) -> Result<Self, Blocker> {
        let mut manifest = context.bound.manifest();
        let ephemeral = ephemeral::to_send(context, &mut manifest);
        let volumes = volume_types::to_send(context, &manifest);
        support::check(context, &volumes)?;
        let objects = NamedObjects::of(context, &manifest, &volumes);
        let needs = Needs::of(context, &volumes, &ephemeral, objects.as_ref());

        let mut budget = InputBudget::default();
        let parts = all_containers(context.spec).count() + volumes.len() + needs.sources.len();
        if budget.spend_on_parts(parts).is_err() {
            let parts = format!("its {parts} containers, volumes, ConfigMaps and Secrets");
            return Err(Blocker::Refuse(OverBudget::notice(parts)));
        }
        Ok(Self {
            manifest,
            ephemeral,
            objects,
            needs,
            budget,
        })
    }

    pub fn needs(&self) -> &Needs {
        &self.needs
    }

    /// The objects that the provider must have a copy of. `None` if it takes no copies, or the pod
    /// is too large or names a claim that it cannot use, which [`Draft::resolve`] then reports.
    pub fn copies(&self, context: &PodContext, known: &Known) -> Option<Vec<Key>> {
        if known.has_too_large_sources() {
            return None;
        }
        let objects = self.objects.as_ref()?;
        objects.keys(context, known, &mut Findings::default()).ok()
    }

    pub fn resolve(&self, context: &PodContext, known: &Known) -> Result<PodInputs, Blocker> {
        if known.has_too_large_sources() {
            let part = "the ConfigMaps and Secrets that it names";
            return Err(Blocker::Refuse(OverBudget::notice(part)));
        }
        self.resolve_with(context, known, Findings::default())
    }

    /// Like [`Draft::resolve`], for a pod that its provider holds. If it has outgrown its budget,
    /// it still gets new images and tokens, and keeps what it has of the rest.
    pub fn resolve_held(&self, context: &PodContext, known: &Known) -> Result<PodInputs, Blocker> {
        let refusal = match self.resolve(context, known) {
            Err(Blocker::Refuse(refusal)) => refusal,
            other => return other,
        };
        let mut essentials = known.clone();
        for (source, state) in &mut essentials.sources {
            if !self.needs.essential_sources.contains(source) {
                *state = SourceState::Failed(String::new());
            }
        }
        let findings = Findings {
            is_essentials_only: true,
            ..Default::default()
        };
        match self.resolve_with(context, &essentials, findings) {
            Ok(inputs) => Ok(PodInputs {
                gaps: vec![refusal],
                ..inputs
            }),
            Err(_) => Err(Blocker::Refuse(refusal)),
        }
    }

    fn resolve_with(
        &self,
        context: &PodContext,
        known: &Known,
        mut findings: Findings,
    ) -> Result<PodInputs, Blocker> {
        findings.budget = self.budget.clone();
        findings.links = self.needs.links;
        let typed_volumes = volume_types::to_send(context, &self.manifest);
        let mut pod = self.plain_fields(context);
        pod.host_names = host_names(context, &pod);
        // The manifest counts twice: as it is, and for all that typed fields take from it
        // unchanged, such as labels, images and hooks.
        if findings.budget.spend(2 * pod.manifest_json.len()).is_err() {
            return Err(findings.over_budget_at("its manifest"));
        }

        pod.volumes = resolve_volumes(context, known, &typed_volumes, &mut findings)?;
        if let Some(objects) = &self.objects {
            pod.claims = objects.await_copies(context, known, &mut findings)?;
        }

        let volumes = pod.volumes.iter().map(|volume| &*volume.name).collect();
        let mut resolve = |spec: &Container, kind| {
            container::resolve(context, known, spec, kind, &volumes, &mut findings).map_err(
                |OverBudget| findings.over_budget_at(format_args!("the container {}", spec.name)),
            )
        };
        for (spec, kind) in containers_with_kinds(context.pod) {
            let list = match kind {
                ContainerKind::App => &mut pod.containers,
                _ => &mut pod.init_containers,
            };
            list.push(resolve(spec, kind)?);
        }
        for DebugContainer { spec, target } in self.ephemeral.iter().take(MAX_PARTS) {
            pod.ephemeral_containers.push(proto::Container {
                target: target.clone(),
                ..resolve(spec, ContainerKind::Ephemeral)?
            });
        }

        pod.image_pull_secrets = pull_secrets::resolve(context, known, &mut findings)
            .map_err(|OverBudget| findings.over_budget_at("its image pull secrets"))?;
        if context.can(Capability::Dns) {
            pod.dns = Some(dns::resolve(context, known, &mut findings));
        }
        pod.api_server = api_server::resolve(context, known, &mut findings);
        if findings.is_loading {
            return Err(Blocker::Loading);
        }

        let digest = farnode_core::digest(pod.encode_to_vec());
        // These come after the digest, so that a new taint does not send every pod again.
        pod.node_taints.clone_from(&context.node.taint_keys);
        if context.spec.affinity.is_some() {
            pod.node_labels = context.node.labels.keys().cloned().collect();
        }
        Ok(PodInputs {
            pod,
            digest,
            tokens: findings.tokens,
            gaps: findings.gaps,
            warnings: findings.warnings,
            ignored: ignored::notice(context, &self.manifest),
        })
    }

    /// The fields that need nothing from the cluster.
    fn plain_fields(&self, context: &PodContext) -> proto::Pod {
        let PodContext { pod, spec, .. } = *context;
        let hostname = spec.hostname.as_deref().unwrap_or(context.name());
        let host_aliases = spec.host_aliases.iter().flatten().map(hosts_line);
        proto::Pod {
            uid: context.uid().to_owned(),
            namespace: context.namespace().to_owned(),
            name: context.name().to_owned(),
            node_name: spec.node_name.clone().unwrap_or_default(),
            labels: pod.metadata.labels.clone().unwrap_or_default(),
            annotations: pod.metadata.annotations.clone().unwrap_or_default(),
            restart_policy: restart_policy(pod).into(),
            termination_grace_period: Some(time::from_duration(grace_period(pod))),
            manifest_json: self.manifest.to_string(),
            hostname: resolver::short_name(hostname).to_owned(),
            host_aliases: host_aliases.collect(),
            pod_ip_placeholder: fields::placeholder(context, "podIP"),
            pod_ips_placeholder: fields::placeholder(context, "podIPs"),
            service_links: self.needs.links == LinkDelivery::Shared,
            ..Default::default()
        }
    }
}

fn resolve_volumes(
    context: &PodContext,
    known: &Known,
    volumes: &[TypedVolume],
    findings: &mut Findings,
) -> Result<Vec<proto::Volume>, Blocker> {
    let resolve = |volume: &TypedVolume| {
        volumes::resolve(context, known, volume, findings).map_err(|OverBudget| {
            findings.over_budget_at(format_args!("the volume {}", volume.spec.name))
        })
    };
    volumes.iter().map(resolve).collect()
}

/// `None` for a pod whose plain host name is its only one, so that its digest is the same for a
/// provider that has gained the capability.
fn host_names(context: &PodContext, pod: &proto::Pod) -> Option<proto::HostNames> {
    let spec = manifest::PodSpec {
        subdomain: context.spec.subdomain.clone().unwrap_or_default(),
        hostname_override: context.spec.hostname_override.clone().unwrap_or_default(),
        set_hostname_as_fqdn: context.spec.set_hostname_as_fqdn == Some(true),
        ..Default::default()
    };
    let has_other_names = !spec.subdomain.is_empty() || !spec.hostname_override.is_empty();
    if !has_other_names || !context.can(Capability::HostNames) {
        return None;
    }
    let domain = &context.settings.cluster_domain;
    Some(resolver::host_names(pod, &spec, domain))
}

/// The alias as a line of /etc/hosts.
fn hosts_line(alias: &HostAlias) -> String {
    let names = alias.hostnames.as_deref().unwrap_or_default();
    format!("{} {}", alias.ip, names.join(" "))
}

#[cfg(test)]
mod tests;
