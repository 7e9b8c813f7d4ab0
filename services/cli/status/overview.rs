//! The screen of a plain `farnode status`: services, providers, nodes and waiting pods.
//!
//! Where a list is too long for one screen, what is in trouble comes first.

use std::collections::{BTreeSet, HashMap};

use farnode_core::{
    duration, keys,
    text::{clip, one_line},
};
use farnode_kube::election;
use farnode_rules::nodes::{is_cordoned, is_node_ready};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, Pod},
};
use kube::ResourceExt;

use super::{
    conditions::{node_problems, provider_outage},
    installation::Installation,
    pod::diagnose,
};
use crate::{
    cluster::{Leader, full_name, provider_of, since_renewal},
    output::{ago, since, table},
};

/// The most nodes, and the most pods, that are shown.
const MAX_ROWS: usize = 8;

pub fn render(installation: &Installation, node_leases: &[Lease], pending: &[Pod]) -> String {
    let sections = [
        services(installation),
        providers(installation),
        nodes(installation, node_leases),
        waiting_pods(installation, pending),
    ];
    sections.join("\n\n")
}

fn services(installation: &Installation) -> String {
    const NO_LEASE: &str = "unknown: it runs without --leader-elect, or has never run";

    let mut rows = Vec::new();
    for service in ["node-controller", "sync", "taint"] {
        let leaders: Vec<_> = installation
            .leaders
            .iter()
            .filter(|leader| leader.service == service)
            .collect();
        if leaders.is_empty() {
            rows.push([service, NO_LEASE, "-"].map(str::to_owned));
        }
        rows.extend(leaders.into_iter().map(leader_row));
    }
    table(["SERVICE", "LEADER", "LEASE"], rows)
}

fn leader_row(leader: &Leader) -> [String; 3] {
    let lease = &leader.lease;
    let holder = match election::holder(lease) {
        Some(holder) if leader.is_live() => holder,
        _ => "NO LIVE LEADER",
    };
    [
        leader.service.clone(),
        holder.to_owned(),
        format!(
            "{}, renewed {}",
            full_name(lease),
            last_renewal(Some(lease))
        ),
    ]
}

fn providers(installation: &Installation) -> String {
    let mut names: BTreeSet<&str> = installation.nodes.iter().map(provider_of).collect();
    for leader in &installation.leaders {
        names.extend(leader.report.providers.keys().map(String::as_str));
    }
    if names.is_empty() {
        return "No provider has a node in this cluster.".to_owned();
    }

    let mut rows = Vec::new();
    let mut capability_lines = String::new();
    for name in names {
        let nodes: Vec<_> = installation
            .nodes
            .iter()
            .filter(|node| provider_of(node) == name)
            .collect();
        rows.push(provider_row(installation, name, &nodes));

        let capabilities = nodes
            .iter()
            .find_map(|node| node.annotations().get(keys::CAPABILITIES));
        if let Some(capabilities) = capabilities {
            let capabilities = one_line(&capabilities.replace(',', " "));
            capability_lines += &format!("\n{name} can: {capabilities}");
        }
    }
    table(["PROVIDER", "STATE", "READY NODES", "LAST ERROR"], rows) + &capability_lines
}

fn provider_row(installation: &Installation, name: &str, nodes: &[&Node]) -> [String; 4] {
    let reports: Vec<_> = installation.health_of(name).collect();
    let outage = nodes.iter().find_map(|node| provider_outage(node));
    let state = if outage.is_some() || reports.iter().any(|health| !health.up) {
        "DOWN"
    } else if reports.is_empty() && nodes.is_empty() {
        "unknown"
    } else {
        "up"
    };

    let newest_error = reports
        .iter()
        .filter_map(|health| Some((health.last_error_at?, &health.last_error)))
        .max();
    let last_error = match newest_error {
        Some((at, error)) => format!("{}: {error}", ago(since(at))),
        None => outage.unwrap_or_else(|| "none".to_owned()),
    };

    let ready = nodes.iter().filter(|node| is_node_ready(node)).count();
    [
        name.to_owned(),
        state.to_owned(),
        format!("{ready}/{}", nodes.len()),
        last_error,
    ]
}

fn nodes(installation: &Installation, node_leases: &[Lease]) -> String {
    let leases: HashMap<_, _> = node_leases
        .iter()
        .map(|lease| (lease.name_any(), lease))
        .collect();
    let mut rows: Vec<_> = installation
        .nodes
        .iter()
        .map(|node| node_row(node, leases.get(&node.name_any()).copied()))
        .collect();
    // Nodes that are not Ready come first, and then those with notes.
    rows.sort_by_key(|[_name, _provider, status, _renewed, notes]| {
        (status == "Ready", notes.is_empty())
    });

    if rows.is_empty() {
        return "No nodes.".to_owned();
    }
    short_table(
        ["NODE", "PROVIDER", "STATUS", "LEASE RENEWED", "NOTES"],
        rows,
    )
}

fn node_row(node: &Node, lease: Option<&Lease>) -> [String; 5] {
    let mut notes: Vec<_> = node_problems(node).collect();
    if lease.is_some_and(is_heartbeat_late) {
        notes.push("no heartbeat: is node-controller running?".to_owned());
    }
    if is_cordoned(node) {
        notes.push("cordoned".to_owned());
    }
    if let Some(phase) = node.annotations().get(keys::DRAIN_STATE) {
        notes.push(format!("drain: {}", one_line(phase)));
    }

    let status = if is_node_ready(node) {
        "Ready"
    } else {
        "NotReady"
    };
    [
        node.name_any(),
        provider_of(node).to_owned(),
        status.to_owned(),
        last_renewal(lease),
        clip(&notes.join("; "), 200).to_owned(),
    ]
}

fn is_heartbeat_late(lease: &Lease) -> bool {
    since_renewal(lease).is_none_or(|age| age > election::duration(lease) / 2)
}

fn waiting_pods(installation: &Installation, pending: &[Pod]) -> String {
    let mut waiting: Vec<_> = pending
        .iter()
        .filter(|pod| !pod.labels().contains_key(keys::PLACEHOLDER))
        .filter(|pod| may_run_on_our_nodes(pod, installation))
        .collect();
    if waiting.is_empty() {
        return "No pod waits.".to_owned();
    }

    // Pods that have a node come first, and the oldest first among those and among the rest.
    waiting.sort_by_key(|pod| {
        let is_bound = pod
            .spec
            .as_ref()
            .is_some_and(|spec| spec.node_name.is_some());
        (!is_bound, pod.creation_timestamp())
    });
    let rows = waiting.into_iter().map(|pod| pod_row(pod, installation));
    short_table(["WAITING POD", "AGE", "HELD BY", "WHY"], rows.collect())
}

/// Whether the pod is bound to one of our nodes, or could be.
fn may_run_on_our_nodes(pod: &Pod, installation: &Installation) -> bool {
    let Some(spec) = &pod.spec else {
        return false;
    };
    match &spec.node_name {
        Some(name) => installation.node(name).is_some(),
        None => installation.nodes_selected_by(spec).next().is_some(),
    }
}

fn pod_row(pod: &Pod, installation: &Installation) -> [String; 4] {
    let diagnosis = diagnose(pod, installation);
    let age = pod
        .creation_timestamp()
        .map(|created| duration::show(since(created.0)));
    [
        full_name(pod),
        age.unwrap_or_default(),
        diagnosis.hop.to_string(),
        clip(&diagnosis.why, 160).to_owned(),
    ]
}

/// A table of the first [`MAX_ROWS`] rows, with a count of the rest.
fn short_table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> String {
    let hidden = rows.len().saturating_sub(MAX_ROWS);
    let mut text = table(header, rows.into_iter().take(MAX_ROWS));
    if hidden > 0 {
        text += &format!("\nand {hidden} more");
    }
    text
}

fn last_renewal(lease: Option<&Lease>) -> String {
    match lease.and_then(since_renewal) {
        Some(age) => ago(age),
        None => "never".to_owned(),
    }
}
