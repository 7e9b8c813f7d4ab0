//! A pod's resolver settings.

use std::collections::BTreeSet;

use farnode_proto::provider::{Capability, Dns};
use k8s_openapi::api::core::v1::{PodDNSConfig, PodSpec};

use super::{context::PodContext, findings::Findings, known::Known};

/// A resolver reads no more than this many.
const MAX_NAMESERVERS: usize = 3;

/// Whether the pod's name server has to be looked up among the cluster's Services.
pub fn needs_services(context: &PodContext) -> bool {
    uses_cluster_dns(context.spec)
        && context.settings.cluster_dns.is_empty()
        && !context.has_own_dns()
}

pub fn resolve(context: &PodContext, known: &Known, findings: &mut Findings) -> Dns {
    let mut dns = Dns {
        extends_host: policy(context.spec) != "None",
        ..Default::default()
    };
    if uses_cluster_dns(context.spec) && context.has_own_dns() {
        dns = cluster_first(context, Vec::new());
        dns.own_nameserver = true;
    } else if uses_cluster_dns(context.spec) {
        let nameservers = cluster_nameservers(context, known, findings);
        if nameservers.is_empty() {
            findings.warn("MissingClusterDNS", why_no_cluster_dns(context));
        } else {
            dns = cluster_first(context, nameservers);
        }
    }
    if let Some(config) = &context.spec.dns_config {
        merge(&mut dns, config);
    }
    dns
}

fn why_no_cluster_dns(context: &PodContext) -> String {
    let mut why = "the cluster has no kube-system/kube-dns Service and sync has no --cluster-dns, \
                   so the pod gets the Default DNS policy"
        .to_owned();
    if context.can(Capability::ClusterServices) {
        let provider = &context.node.provider;
        why += &format!("; with sync's --grant-services={provider}, its node would serve DNS");
    }
    why
}

fn policy(spec: &PodSpec) -> &str {
    spec.dns_policy.as_deref().unwrap_or("ClusterFirst")
}

fn uses_cluster_dns(spec: &PodSpec) -> bool {
    match policy(spec) {
        "ClusterFirstWithHostNet" => true,
        "ClusterFirst" => spec.host_network != Some(true),
        _ => false,
    }
}

fn cluster_nameservers(
    context: &PodContext,
    known: &Known,
    findings: &mut Findings,
) -> Vec<String> {
    let from_flag = &context.settings.cluster_dns;
    if !from_flag.is_empty() {
        return from_flag.iter().map(ToString::to_string).collect();
    }
    let Some(services) = &known.services else {
        findings.is_loading = true;
        return Vec::new();
    };
    match services.get(&("kube-system".to_owned(), "kube-dns".to_owned())) {
        Some(service) => vec![service.ip.clone()],
        None => Vec::new(),
    }
}

fn cluster_first(context: &PodContext, nameservers: Vec<String>) -> Dns {
    let domain = &context.settings.cluster_domain;
    Dns {
        nameservers,
        searches: vec![
            format!("{}.svc.{domain}", context.namespace()),
            format!("svc.{domain}"),
            domain.clone(),
        ],
        options: vec!["ndots:5".to_owned()],
        extends_host: false,
        append_host_searches: true,
        own_nameserver: false,
    }
}

/// Adds the pod's own `dnsConfig`. Its options replace those of the same name.
fn merge(dns: &mut Dns, config: &PodDNSConfig) {
    append_new(&mut dns.nameservers, config.nameservers.as_deref());
    dns.nameservers.truncate(MAX_NAMESERVERS);
    append_new(&mut dns.searches, config.searches.as_deref());

    // The API server does not limit the options, so they are read once, from the last to the first.
    let mut later_names = BTreeSet::new();
    let mut kept = Vec::new();
    for option in config.options.iter().flatten().rev() {
        let Some(name) = &option.name else {
            continue;
        };
        let text = match &option.value {
            Some(value) => format!("{name}:{value}"),
            None => name.clone(),
        };
        if !later_names.contains(option_name(&text)) {
            kept.push(text);
        }
        later_names.insert(name.as_str());
    }
    dns.options
        .retain(|old| !later_names.contains(option_name(old)));
    dns.options.extend(kept.into_iter().rev());
}

/// The name of an option such as `ndots:5`.
fn option_name(option: &str) -> &str {
    option.split_once(':').map_or(option, |(name, _)| name)
}

fn append_new(list: &mut Vec<String>, more: Option<&[String]>) {
    for entry in more.unwrap_or_default() {
        if !list.contains(entry) {
            list.push(entry.clone());
        }
    }
}
