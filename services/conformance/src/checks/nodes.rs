//! NodeProvider, and what every server offers.

use std::net::IpAddr;

use farnode_kube::{
    names::{is_dns_subdomain, node_name},
    quantity::Amount,
    taints,
};
use farnode_proto::provider::{Capability, Node};
use futures::stream;
use tonic::Code;
use tonic_reflection::pb::{v1, v1alpha};

use super::{Check, Need::*};
use crate::probe::{Probe, Stop, Verdict, require};

pub const ALL: &[Check] = &[
    check!(
        info_name,
        [],
        "GetInfo gives a name, and never CAPABILITY_UNSPECIFIED."
    ),
    check!(
        info_stable,
        [],
        "GetInfo's answer does not change while a connection lasts, and needs no cluster ID."
    ),
    check!(
        ping,
        [],
        "Ping succeeds while the provider can reach its back end."
    ),
    check!(health, [Advice], "A provider should serve grpc.health.v1."),
    check!(reflection, [Advice], "A provider should serve reflection."),
    check!(
        nodes_snapshot,
        [],
        "WatchNodes sends a snapshot, marks it complete exactly once, and stays open."
    ),
    check!(
        nodes_valid,
        [],
        "A node has a valid name, quantities, taints, conditions and addresses."
    ),
    check!(
        nodes_take_pods,
        [Has(Capability::Pods)],
        "Pods need a node with \"pods\" in its capacity."
    ),
    check!(
        nodes_many_callers,
        [],
        "Several callers connect at once, and one that leaves disturbs no other."
    ),
];

async fn info_name(probe: &Probe) -> Verdict {
    let info = probe.info(&probe.target.args.cluster_id).await?;
    require(
        !info.name.is_empty() && !info.can(Capability::Unspecified),
        format_args!("{info:?}"),
    )
}

async fn info_stable(probe: &Probe) -> Verdict {
    let (first, second) = (
        probe.info(&probe.target.args.cluster_id).await?,
        probe.info("").await?,
    );
    require(
        first == second,
        format_args!("{first:?}, and then {second:?}"),
    )
}

async fn ping(probe: &Probe) -> Verdict {
    Ok(probe.ping().await?)
}

async fn health(probe: &Probe) -> Verdict {
    probe.note("grpc.health.v1.Health/Check");
    Ok(farnode_clients::check_health(probe.channel(), "", probe.patience()).await?)
}

async fn reflection(probe: &Probe) -> Verdict {
    macro_rules! list {
        ($version:ident) => {
            probe.in_time(async {
                let list = $version::server_reflection_request::MessageRequest::ListServices(
                    String::new(),
                );
                let request = $version::ServerReflectionRequest {
                    host: String::new(),
                    message_request: Some(list),
                };
                let mut client = $version::server_reflection_client::ServerReflectionClient::new(
                    probe.channel(),
                );
                let answer = client
                    .server_reflection_info(stream::iter([request]))
                    .await?
                    .into_inner()
                    .message()
                    .await?;
                Ok(format!(
                    "{:?}",
                    answer.and_then(|answer| answer.message_response)
                ))
            })
        };
    }
    probe.note("ServerReflectionInfo list_services");
    let services = match list!(v1).await {
        Err(status) if status.code() == Code::Unimplemented => list!(v1alpha).await?,
        other => other?,
    };
    require(
        services.contains("farnode.provider.v1.NodeProvider"),
        services,
    )
}

async fn nodes_snapshot(probe: &Probe) -> Verdict {
    probe.watch_nodes().await?.stays_away("").await
}

fn fault(node: &Node) -> Result<(), String> {
    if node_name(&node.name)? != node.name {
        return Err("its name is not in lower case".to_owned());
    }
    for (resource, quantity) in node.capacity.iter().chain(&node.allocatable) {
        Amount::check(quantity).map_err(|error| format!("{resource}: {error}"))?;
    }
    for taint in &node.taints {
        taints::parse(&format!("{}={}:{}", taint.key, taint.value, taint.effect))
            .map_err(|error| error.to_string())?;
    }
    let bad_address = node
        .addresses
        .iter()
        .find(|address| match address.r#type.as_str() {
            "InternalIP" | "ExternalIP" => address.address.parse::<IpAddr>().is_err(),
            "InternalDNS" | "ExternalDNS" | "Hostname" => {
                !is_dns_subdomain(&address.address.to_lowercase())
            }
            _ => true,
        });
    match bad_address {
        Some(address) => Err(format!("{address:?}")),
        None if node.conditions.iter().any(|held| held.r#type.is_empty()) => {
            Err("a condition has no type".to_owned())
        }
        None => Ok(()),
    }
}

async fn nodes_valid(probe: &Probe) -> Verdict {
    let nodes = probe.watch_nodes().await?.items;
    nodes.values().try_for_each(|node| {
        fault(node).map_err(|why| Stop::Got(format!("node {:?}: {why}", node.name)))
    })
}

async fn nodes_take_pods(probe: &Probe) -> Verdict {
    let (nodes, name) = (probe.watch_nodes().await?.items, &probe.target.node);
    let node = nodes
        .get(name)
        .ok_or_else(|| Stop::Got(format!("{} nodes, and none is {name:?}", nodes.len())))?;
    require(
        node.capacity.contains_key("pods"),
        format_args!("node {name:?} with capacity {:?}", node.capacity),
    )
}

async fn nodes_many_callers(probe: &Probe) -> Verdict {
    let (mut first, other) = (probe.watch_nodes().await?, probe.another().await?);
    let (name, count) = (&probe.target.node, first.items.len());
    probe.note("WatchNodes on a second connection, which is then closed");
    let second = other.watch_nodes().await?.items;
    drop(other);
    let agree = second.contains_key(name) == first.items.contains_key(name);
    require(
        agree,
        format_args!(
            "{count} nodes for one caller, and {} for the other",
            second.len()
        ),
    )?;
    first.stays_away("").await?;
    Ok(probe.ping().await?)
}
