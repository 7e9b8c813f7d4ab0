//! A provider's description of a node, checked. The provider is not trusted with the cluster.

use std::{collections::BTreeMap, net::IpAddr};

use farnode_kube::{
    keys,
    names::{LABEL_SYNTAX, is_dns_subdomain, is_label_key, is_label_value, is_under, node_name},
    non_empty,
    quantity::Amount,
    taints,
};
use farnode_proto::{
    provider::{self as proto, ConditionStatus, GetInfoResponse},
    time::to_timestamp,
};
use farnode_server::text::one_line;
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{NodeAddress, NodeSystemInfo, Taint},
    apimachinery::pkg::api::resource::Quantity,
};

/// The labels under kubernetes.io and k8s.io that a kubelet may set, less those that farnode sets itself.
const KUBELET_LABELS: &[&str] = &[
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    pub provider_id: String,
    pub capacity: BTreeMap<String, Quantity>,
    pub allocatable: BTreeMap<String, Quantity>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub conditions: BTreeMap<String, Condition>,
    pub addresses: Vec<NodeAddress>,
    pub kubelet_port: u16,
    /// All but the kubelet's version.
    pub system: NodeSystemInfo,
    pub capabilities: String,
    /// The reason and the deadline of a drain that the provider asks for.
    pub drain: Option<(String, Option<Timestamp>)>,
    /// Keys of labels and annotations that the provider may not set.
    pub dropped: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub status: &'static str,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn new(holds: bool, reason: &str, message: &str) -> Self {
        Self {
            status: if holds { "True" } else { "False" },
            reason: reason.to_owned(),
            message: one_line(message),
        }
    }
}

fn is_reserved(key: &str) -> bool {
    [keys::DOMAIN, "kubernetes.io", "k8s.io"]
        .iter()
        .any(|domain| is_under(key, domain))
}

fn may_label(key: &str) -> bool {
    !is_reserved(key)
        || KUBELET_LABELS.contains(&key)
        || is_under(key, "kubelet.kubernetes.io")
        || is_under(key, "node.kubernetes.io")
}

/// The offer, or why the node is invalid.
pub fn check(node: proto::Node, info: &GetInfoResponse) -> Result<Offer, String> {
    node_name(&node.name)?;
    let conditions = conditions(&node)?;
    if let Some(key) = node
        .labels
        .keys()
        .chain(node.annotations.keys())
        .find(|key| !is_label_key(key))
    {
        return Err(format!(
            "the key {:?} must have {LABEL_SYNTAX}, after an optional prefix",
            one_line(key)
        ));
    }
    if let Some((key, _)) = node.labels.iter().find(|(_, value)| !is_label_value(value)) {
        return Err(format!(
            "the value of the label {key} must have {LABEL_SYNTAX}"
        ));
    }
    let (labels, bad_labels): (BTreeMap<_, _>, BTreeMap<_, _>) =
        node.labels.into_iter().partition(|(key, _)| may_label(key));
    let (bad_annotations, annotations): (BTreeMap<_, _>, _) = node
        .annotations
        .into_iter()
        .partition(|(key, _)| is_reserved(key));

    let capacity = resources(node.capacity)?;
    let mut allocatable = capacity.clone();
    allocatable.extend(resources(node.allocatable)?);
    let taints = node
        .taints
        .iter()
        .map(|taint| taints::new(&taint.key, &taint.value, &taint.effect));
    let capabilities: std::collections::BTreeSet<_> = info
        .capabilities()
        .map(proto::Capability::label)
        .chain(
            info.volume_types
                .iter()
                .map(|kind| format!("volume:{}", one_line(kind))),
        )
        .collect();
    Ok(Offer {
        provider_id: node.provider_id,
        capacity,
        allocatable,
        labels,
        annotations,
        taints: taints
            .collect::<Result<_, _>>()
            .map_err(|error| error.to_string())?,
        conditions,
        addresses: addresses(&node.addresses)?,
        kubelet_port: node
            .kubelet_port
            .try_into()
            .map_err(|_| "its kubelet port is above 65535")?,
        system: system(node.system_info.unwrap_or_default(), info)?,
        capabilities: Vec::from_iter(capabilities).join(","),
        drain: node.drain.map(|drain| {
            (
                non_empty(one_line(&drain.reason))
                    .unwrap_or_else(|| "requested by the provider".to_owned()),
                to_timestamp(drain.deadline),
            )
        }),
        dropped: bad_labels
            .into_keys()
            .chain(bad_annotations.into_keys())
            .collect(),
    })
}

fn resources(list: BTreeMap<String, String>) -> Result<BTreeMap<String, Quantity>, String> {
    let checked = list
        .into_iter()
        .map(|(name, quantity)| match quantity.parse::<Amount>() {
            _ if !is_label_key(&name) => Err(format!(
                "{:?} is not the name of a resource",
                one_line(&name)
            )),
            Err(error) => Err(format!("{name}: {error}")),
            Ok(_) => Ok((name, Quantity(quantity.trim().to_owned()))),
        });
    checked.collect()
}

pub fn readiness(node: &proto::Node) -> Condition {
    let given = node
        .conditions
        .iter()
        .rfind(|condition| condition.r#type == "Ready");
    given.map_or_else(
        || Condition::new(true, "ProviderReady", "the provider offers this node"),
        convert,
    )
}

fn convert(condition: &proto::NodeCondition) -> Condition {
    let status = match condition.status() {
        ConditionStatus::True => "True",
        ConditionStatus::False => "False",
        ConditionStatus::Unspecified => "Unknown",
    };
    Condition {
        status,
        reason: one_line(&condition.reason),
        message: one_line(&condition.message),
    }
}

fn conditions(node: &proto::Node) -> Result<BTreeMap<String, Condition>, String> {
    if let Some(bad) = node
        .conditions
        .iter()
        .find(|condition| !is_label_key(&condition.r#type))
    {
        return Err(format!(
            "{:?} is not the type of a condition",
            one_line(&bad.r#type)
        ));
    }
    // All four always: when heartbeats lapse Kubernetes sets them to Unknown, and nothing else sets them back.
    let standard = [
        ("Ready", readiness(node)),
        (
            "MemoryPressure",
            Condition::new(false, "ProviderHasSufficientMemory", ""),
        ),
        (
            "DiskPressure",
            Condition::new(false, "ProviderHasNoDiskPressure", ""),
        ),
        (
            "PIDPressure",
            Condition::new(false, "ProviderHasSufficientPID", ""),
        ),
    ];
    let given = node
        .conditions
        .iter()
        .map(|condition| (&*condition.r#type, convert(condition)));
    Ok(standard
        .into_iter()
        .chain(given)
        .map(|(kind, condition)| (kind.to_owned(), condition))
        .collect())
}

fn addresses(given: &[proto::NodeAddress]) -> Result<Vec<NodeAddress>, String> {
    let mut addresses = Vec::new();
    for proto::NodeAddress { r#type, address } in given {
        let known = [
            "InternalIP",
            "ExternalIP",
            "InternalDNS",
            "ExternalDNS",
            "Hostname",
        ];
        let kind = (known
            .into_iter()
            .find(|kind| kind.eq_ignore_ascii_case(r#type.trim())))
        .ok_or_else(|| {
            format!(
                "the address type {:?} is not one of {}",
                one_line(r#type),
                known.join(", ")
            )
        })?;
        let text = match kind.ends_with("IP") {
            true => address
                .trim()
                .parse::<IpAddr>()
                .ok()
                .map(|ip| ip.to_string()),
            false => {
                Some(address.trim().to_ascii_lowercase()).filter(|name| is_dns_subdomain(name))
            }
        };
        let address =
            text.ok_or_else(|| format!("{:?} is not a valid {kind}", one_line(address)))?;
        let address = NodeAddress {
            type_: kind.to_owned(),
            address,
        };
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

fn system(given: proto::SystemInfo, info: &GetInfoResponse) -> Result<NodeSystemInfo, String> {
    let label = |text: &str, default: &str| match text.trim().to_lowercase() {
        text if text.is_empty() => Ok(default.to_owned()),
        text if is_label_value(&text) => Ok(text),
        text => Err(format!(
            "its operating system or architecture {:?} must have {LABEL_SYNTAX}",
            one_line(&text)
        )),
    };
    let runtime = match given.container_runtime_version.as_str() {
        "" => format!("{}://{}", info.name, info.version),
        given => given.to_owned(),
    };
    Ok(NodeSystemInfo {
        operating_system: label(&given.operating_system, "linux")?,
        architecture: label(&given.architecture, "amd64")?,
        container_runtime_version: one_line(&runtime),
        kernel_version: one_line(&given.kernel_version),
        os_image: one_line(&given.os_image),
        machine_id: one_line(&given.machine_id),
        system_uuid: one_line(&given.system_uuid),
        boot_id: one_line(&given.boot_id),
        ..Default::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checked(change: impl FnOnce(&mut proto::Node)) -> Result<Offer, String> {
        let mut node = proto::Node {
            name: "n".into(),
            ..Default::default()
        };
        change(&mut node);
        check(node, &GetInfoResponse::default())
    }

    #[test]
    fn labels_that_could_attract_other_peoples_pods_are_dropped() {
        let allowed = [
            "example.com/a",
            "node.kubernetes.io/instance-type",
            "topology.kubernetes.io/zone",
        ];
        let forbidden = [
            "farnode.dev/provider",
            "kubernetes.io/hostname",
            "node-restriction.kubernetes.io/pci",
            "node-role.kubernetes.io/control-plane",
        ];
        let offer = checked(|node| {
            node.labels = allowed
                .iter()
                .chain(&forbidden)
                .map(|key| (key.to_string(), "x".into()))
                .collect();
            node.annotations = [("metrics.k8s.io/resource-metrics-path".into(), "/".into())].into();
        })
        .unwrap();
        assert_eq!(Vec::from_iter(offer.labels.keys()), allowed);
        assert_eq!(
            offer.dropped,
            [&forbidden[..], &["metrics.k8s.io/resource-metrics-path"]].concat()
        );
    }

    #[test]
    fn allocatable_defaults_to_capacity_for_each_resource() {
        let offer = checked(|node| {
            node.capacity = [("cpu".into(), "4".into()), ("pods".into(), "9".into())].into();
            node.allocatable = [("cpu".into(), "3".into())].into();
        });
        assert_eq!(
            Vec::from_iter(offer.unwrap().allocatable.into_values().map(|q| q.0)),
            ["3", "9"]
        );
    }

    #[test]
    fn an_invalid_node_says_what_is_wrong() {
        let fault = |change: fn(&mut proto::Node)| checked(change).unwrap_err();
        assert!(fault(|node| node.name = "Bad_Name".into()).contains("name"));
        assert!(
            fault(|node| node.capacity = [("memory".into(), "8GB".into())].into())
                .contains("memory: \"8GB\"")
        );
        assert!(
            fault(|node| node.labels = [("a".into(), "b c".into())].into()).contains("label a")
        );
        assert!(fault(|node| node.kubelet_port = 70_000).contains("port"));
        let bad_ip = |node: &mut proto::Node| {
            node.addresses = vec![proto::NodeAddress {
                r#type: "internalip".into(),
                address: "x".into(),
            }];
        };
        assert!(fault(bad_ip).contains("InternalIP"));
    }
}
