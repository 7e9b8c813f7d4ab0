//! Checks a provider's description of a node, since a provider is not trusted with the cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use farnode_core::{
    keys,
    names::{LABEL_SYNTAX, is_dns_subdomain, is_label_key, is_label_value, is_under, node_name},
    non_empty,
    quantity::Amount,
};
use farnode_proto::{
    provider::{self as proto, ConditionStatus, GetInfoResponse},
    time::to_timestamp,
};
use farnode_rules::{drains::StoredDrainRequest, taints};
use farnode_server::text::one_line;
use k8s_openapi::{
    api::core::v1::{NodeAddress, NodeSystemInfo, Taint},
    apimachinery::pkg::api::resource::Quantity,
};

/// The labels under kubernetes.io and k8s.io that a kubelet may set, less those that farnode sets
/// itself.
const KUBELET_LABELS: &[&str] = &[
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];

const MAX_REFUSED_FIELDS: usize = 100;
const MAX_FIELD_BYTES: usize = 100;

const ADDRESS_TYPES: [&str; 5] = [
    "InternalIP",
    "ExternalIP",
    "InternalDNS",
    "ExternalDNS",
    "Hostname",
];

/// A node as its provider describes it, with every value valid for a Node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    pub provider_id: String,
    pub capacity: BTreeMap<String, Quantity>,
    /// Has an entry for every resource of `capacity`.
    pub allocatable: BTreeMap<String, Quantity>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// By type. Ready and the three pressure conditions are always there.
    pub conditions: BTreeMap<String, Condition>,
    pub addresses: Vec<NodeAddress>,
    pub kubelet_port: u16,
    /// Everything but the kubelet's version, which is farnode's to set.
    pub system: NodeSystemInfo,
    /// The value of the annotation that lists the provider's capabilities.
    pub capabilities: String,
    /// The value of the annotation that lists the fields for which it refuses a pod.
    pub refused_fields: Option<String>,
    pub drain: Option<StoredDrainRequest>,
    /// The keys of the labels and annotations that were left out, as a provider may not set them.
    pub dropped: Vec<String>,
}

/// A Node's condition, without its type and its times.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub status: &'static str,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn new(status: ConditionStatus, reason: &str, message: &str) -> Self {
        let status = match status {
            ConditionStatus::True => "True",
            ConditionStatus::False => "False",
            ConditionStatus::Unspecified => "Unknown",
        };
        Self {
            status,
            reason: one_line(reason),
            message: one_line(message),
        }
    }

    fn from_proto(given: &proto::NodeCondition) -> Self {
        Self::new(given.status(), &given.reason, &given.message)
    }
}

/// The offer, or why the node is invalid.
pub fn check(node: proto::Node, info: &GetInfoResponse) -> Result<Offer, String> {
    node_name(&node.name)?;
    let conditions = conditions(&node)?;
    check_label_syntax(&node)?;

    let mut labels = node.labels;
    let mut annotations = node.annotations;
    let mut dropped = Vec::new();
    let forbidden_labels = labels.extract_if(.., |key, _| !may_set_label(key));
    dropped.extend(forbidden_labels.map(|(key, _)| key));
    let forbidden_annotations = annotations.extract_if(.., |key, _| is_reserved(key));
    dropped.extend(forbidden_annotations.map(|(key, _)| key));

    let capacity = resources(node.capacity)?;
    let mut allocatable = capacity.clone();
    allocatable.extend(resources(node.allocatable)?);

    let taints = node
        .taints
        .iter()
        .map(|taint| taints::new(&taint.key, &taint.value, &taint.effect))
        .collect::<Result<_, _>>()
        .map_err(|error| error.to_string())?;
    let addresses = addresses(&node.addresses)?;
    let kubelet_port =
        u16::try_from(node.kubelet_port).map_err(|_| "its kubelet port is above 65535")?;

    Ok(Offer {
        provider_id: node.provider_id,
        capacity,
        allocatable,
        labels,
        annotations,
        taints,
        conditions,
        addresses,
        kubelet_port,
        system: system(node.system_info.unwrap_or_default(), info)?,
        capabilities: capabilities(info),
        refused_fields: refused_fields(info),
        drain: node.drain.map(drain),
        dropped,
    })
}

/// The node's Ready condition, which can be read even if the rest of the node is invalid.
pub fn readiness(node: &proto::Node) -> Condition {
    let given = node
        .conditions
        .iter()
        .rfind(|condition| condition.r#type == "Ready");
    match given {
        Some(given) => Condition::from_proto(given),
        None => Condition::new(
            ConditionStatus::True,
            "ProviderReady",
            "the provider offers this node",
        ),
    }
}

fn check_label_syntax(node: &proto::Node) -> Result<(), String> {
    for key in node.labels.keys().chain(node.annotations.keys()) {
        if !is_label_key(key) {
            let key = one_line(key);
            return Err(format!(
                "the key {key:?} must have {LABEL_SYNTAX}, after an optional prefix"
            ));
        }
    }
    for (key, value) in &node.labels {
        if !is_label_value(value) {
            return Err(format!(
                "the value of the label {key} must have {LABEL_SYNTAX}"
            ));
        }
    }
    Ok(())
}

fn is_reserved(key: &str) -> bool {
    [keys::DOMAIN, "kubernetes.io", "k8s.io"]
        .iter()
        .any(|domain| is_under(key, domain))
}

/// Labels attract other people's pods, so a provider may set only those that a kubelet may.
fn may_set_label(key: &str) -> bool {
    !is_reserved(key)
        || KUBELET_LABELS.contains(&key)
        || is_under(key, "kubelet.kubernetes.io")
        || is_under(key, "node.kubernetes.io")
}

fn resources(given: BTreeMap<String, String>) -> Result<BTreeMap<String, Quantity>, String> {
    let mut resources = BTreeMap::new();
    for (name, quantity) in given {
        if !is_label_key(&name) {
            let name = one_line(&name);
            return Err(format!("{name:?} is not the name of a resource"));
        }
        if let Err(error) = quantity.parse::<Amount>() {
            return Err(format!("{name}: {error}"));
        }
        resources.insert(name, Quantity(quantity.trim().to_owned()));
    }
    Ok(resources)
}

fn capabilities(info: &GetInfoResponse) -> String {
    let mut names: BTreeSet<_> = info.capabilities().map(proto::Capability::label).collect();
    for volume_type in &info.volume_types {
        names.insert(format!("volume:{}", one_line(volume_type)));
    }
    Vec::from_iter(names).join(",")
}

/// The paths that could be fields of a pod, as far as an annotation has room for them.
fn refused_fields(info: &GetInfoResponse) -> Option<String> {
    let is_path = |path: &&str| {
        path.len() <= MAX_FIELD_BYTES
            && path
                .bytes()
                .all(|c| c.is_ascii_alphanumeric() || b".-".contains(&c))
    };
    let paths = info.refused_fields.iter().map(String::as_str);
    let kept: Vec<_> = paths.filter(is_path).take(MAX_REFUSED_FIELDS).collect();
    non_empty(kept.join(","))
}

fn drain(given: proto::Drain) -> StoredDrainRequest {
    let reason = non_empty(one_line(&given.reason));
    let reason = reason.unwrap_or_else(|| "requested by the provider".to_owned());
    StoredDrainRequest::new(reason, to_timestamp(given.deadline))
}

fn conditions(node: &proto::Node) -> Result<BTreeMap<String, Condition>, String> {
    // These four are always set. When heartbeats lapse, Kubernetes turns them to Unknown, and
    // nobody else would turn them back.
    let mut conditions = BTreeMap::from([("Ready".to_owned(), readiness(node))]);
    for (kind, reason) in [
        ("MemoryPressure", "ProviderHasSufficientMemory"),
        ("DiskPressure", "ProviderHasNoDiskPressure"),
        ("PIDPressure", "ProviderHasSufficientPID"),
    ] {
        let no_pressure = Condition::new(ConditionStatus::False, reason, "");
        conditions.insert(kind.to_owned(), no_pressure);
    }

    for given in &node.conditions {
        if !is_label_key(&given.r#type) {
            let kind = one_line(&given.r#type);
            return Err(format!("{kind:?} is not the type of a condition"));
        }
        conditions.insert(given.r#type.clone(), Condition::from_proto(given));
    }
    Ok(conditions)
}

/// The addresses in their order, without repeats.
fn addresses(given: &[proto::NodeAddress]) -> Result<Vec<NodeAddress>, String> {
    let mut addresses = Vec::new();
    for given in given {
        let address = address(given)?;
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

/// The address, and its type, in their canonical spelling.
fn address(given: &proto::NodeAddress) -> Result<NodeAddress, String> {
    let is_given = |kind: &&str| kind.eq_ignore_ascii_case(given.r#type.trim());
    let Some(kind) = ADDRESS_TYPES.into_iter().find(is_given) else {
        return Err(format!(
            "the address type {:?} is not one of {}",
            one_line(&given.r#type),
            ADDRESS_TYPES.join(", ")
        ));
    };

    let text = given.address.trim();
    let invalid = || format!("{:?} is not a valid {kind}", one_line(&given.address));
    let address = if kind.ends_with("IP") {
        text.parse::<IpAddr>().map_err(|_| invalid())?.to_string()
    } else {
        let name = text.to_ascii_lowercase();
        if !is_dns_subdomain(&name) {
            return Err(invalid());
        }
        name
    };
    Ok(NodeAddress {
        type_: kind.to_owned(),
        address,
    })
}

/// An operating system or an architecture, which also becomes the value of a label.
fn platform_name(given: &str, default: &str) -> Result<String, String> {
    let name = given.trim().to_lowercase();
    if name.is_empty() {
        return Ok(default.to_owned());
    }
    if !is_label_value(&name) {
        let name = one_line(&name);
        return Err(format!(
            "its operating system or architecture {name:?} must have {LABEL_SYNTAX}"
        ));
    }
    Ok(name)
}

fn system(given: proto::SystemInfo, info: &GetInfoResponse) -> Result<NodeSystemInfo, String> {
    let runtime = match given.container_runtime_version.as_str() {
        "" => format!("{}://{}", info.name, info.version),
        given => given.to_owned(),
    };
    Ok(NodeSystemInfo {
        operating_system: platform_name(&given.operating_system, "linux")?,
        architecture: platform_name(&given.architecture, "amd64")?,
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
        let allocatable = offer.unwrap().allocatable;
        let quantities = allocatable.into_values().map(|quantity| quantity.0);
        assert_eq!(Vec::from_iter(quantities), ["3", "9"]);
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
