//! The one screen. Where a list is too long for it, what is in trouble comes first.

use std::collections::{BTreeSet, HashMap};

use farnode_kube::{election, is_node_ready, keys};
use farnode_server::{flags::show, text::clip};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, Pod},
};
use kube::ResourceExt;

use super::{Farnode, pod};
use crate::{
    cluster::{age, full_name, is_live, provider_of, since},
    output::table,
};

const ROWS: usize = 8;

pub fn render(farnode: &Farnode, heartbeats: &[Lease], pending: &[Pod]) -> String {
    [
        services(farnode),
        providers(farnode),
        nodes(farnode, heartbeats),
        pods(farnode, pending),
    ]
    .join("\n\n")
}

fn capped<const N: usize>(header: [&str; N], rows: Vec<[String; N]>, if_none: &str) -> String {
    match rows.len() {
        0 => if_none.to_owned(),
        1..=ROWS => table(header, rows),
        count => format!(
            "{}\nand {} more",
            table(header, rows.into_iter().take(ROWS)),
            count - ROWS
        ),
    }
}

fn renewed(lease: Option<&Lease>) -> String {
    lease
        .and_then(age)
        .map_or("never".to_owned(), |age| format!("{} ago", show(age)))
}

fn services(farnode: &Farnode) -> String {
    let mut rows = Vec::new();
    for service in ["node-controller", "sync", "taint"] {
        let mut leases = farnode
            .leaders
            .iter()
            .filter(|leader| leader.service == service)
            .map(|leader| &leader.lease)
            .peekable();
        if leases.peek().is_none() {
            rows.push(
                [
                    service,
                    "unknown: it runs without --leader-elect, or has never run",
                    "-",
                ]
                .map(str::to_owned),
            );
        }
        rows.extend(leases.map(|lease| {
            let leader = election::holder(lease)
                .filter(|_| is_live(lease))
                .unwrap_or("NO LIVE LEADER");
            [
                service.to_owned(),
                leader.to_owned(),
                format!("{}, renewed {}", full_name(lease), renewed(Some(lease))),
            ]
        }));
    }
    table(["SERVICE", "LEADER", "LEASE"], rows)
}

fn providers(farnode: &Farnode) -> String {
    let reported = farnode
        .leaders
        .iter()
        .flat_map(|leader| leader.report.providers.keys().map(String::as_str));
    let names: BTreeSet<_> = farnode
        .nodes
        .iter()
        .map(provider_of)
        .chain(reported)
        .collect();
    let (mut rows, mut capabilities) = (Vec::new(), String::new());
    for name in names {
        let nodes: Vec<_> = farnode
            .nodes
            .iter()
            .filter(|node| provider_of(node) == name)
            .collect();
        let standings: Vec<_> = farnode.standings(name).collect();
        let newest = standings
            .iter()
            .filter_map(|standing| Some((standing.last_error_at?, &standing.last_error)))
            .max();
        let outage = nodes.iter().find_map(|node| pod::outage(node));
        let state = match outage.is_some() || standings.iter().any(|standing| !standing.up) {
            true => "DOWN",
            false if standings.is_empty() && nodes.is_empty() => "unknown",
            false => "up",
        };
        let error = newest
            .map(|(at, error)| format!("{} ago: {error}", show(since(at))))
            .or(outage);
        let ready = nodes.iter().filter(|node| is_node_ready(node)).count();
        rows.push([
            name.to_owned(),
            state.to_owned(),
            format!("{ready}/{}", nodes.len()),
            error.unwrap_or("none".to_owned()),
        ]);
        if let Some(listed) = nodes
            .iter()
            .find_map(|node| node.annotations().get(keys::CAPABILITIES))
        {
            capabilities += &format!(
                "\n{name} can: {}",
                farnode_server::text::one_line(&listed.replace(',', " "))
            );
        }
    }
    if rows.is_empty() {
        return "No provider has a node in this cluster.".to_owned();
    }
    table(["PROVIDER", "STATE", "READY NODES", "LAST ERROR"], rows) + &capabilities
}

fn nodes(farnode: &Farnode, heartbeats: &[Lease]) -> String {
    let leases: HashMap<_, _> = heartbeats
        .iter()
        .map(|lease| (lease.name_any(), lease))
        .collect();
    let row = |node: &Node| {
        let lease = leases.get(&node.name_any()).copied();
        let late = lease
            .is_some_and(|lease| age(lease).is_none_or(|age| age > election::duration(lease) / 2));
        let mut notes: Vec<_> = pod::troubles(node).collect();
        notes.extend(late.then(|| "no heartbeat: is node-controller running?".to_owned()));
        notes.extend(
            node.spec
                .as_ref()
                .is_some_and(|spec| spec.unschedulable == Some(true))
                .then(|| "cordoned".to_owned()),
        );
        let ready = if is_node_ready(node) {
            "Ready"
        } else {
            "NotReady"
        };
        [
            node.name_any(),
            provider_of(node).to_owned(),
            ready.to_owned(),
            renewed(lease),
            clip(&notes.join("; "), 200).to_owned(),
        ]
    };
    let mut rows: Vec<_> = farnode.nodes.iter().map(row).collect();
    rows.sort_by_key(|[.., ready, _, notes]| (ready == "Ready", notes.is_empty()));
    capped(
        ["NODE", "PROVIDER", "STATUS", "LEASE RENEWED", "NOTES"],
        rows,
        "No nodes.",
    )
}

fn pods(farnode: &Farnode, pending: &[Pod]) -> String {
    let mut waiting: Vec<_> = pending
        .iter()
        .filter(|pod| pod::concerns(pod, farnode))
        .collect();
    let is_bound = |pod: &Pod| {
        pod.spec
            .as_ref()
            .is_some_and(|spec| spec.node_name.is_some())
    };
    waiting.sort_by_key(|pod| (!is_bound(pod), pod.creation_timestamp()));
    let row = |pod: &Pod| {
        let ((hop, why), waited) = (
            pod::diagnose(pod, farnode),
            pod.creation_timestamp().map(|time| show(since(time.0))),
        );
        [
            full_name(pod),
            waited.unwrap_or_default(),
            hop.to_string(),
            clip(&why, 160).to_owned(),
        ]
    };
    capped(
        ["WAITING POD", "AGE", "HELD BY", "WHY"],
        waiting.into_iter().map(row).collect(),
        "No pod waits.",
    )
}
