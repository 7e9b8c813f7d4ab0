//! What a Node should look like: our entries as offered, and everybody else's as they are.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use farnode_kube::{api_time, keys, non_empty, quantity::Amount, taints};
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{
        DaemonEndpoint, Node, NodeAddress, NodeCondition, NodeDaemonEndpoints, NodeSystemInfo,
        Taint,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::offer::{Condition, Offer};

/// Tells metrics-server where a node's metrics are.
const METRICS_PATH: &str = "metrics.k8s.io/resource-metrics-path";

/// The reason of the drain that a withdrawal begins.
pub const WITHDRAWN: &str = "withdrawn by its provider";

/// The flags that shape Nodes.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub taint: Option<Taint>,
    /// The providers whose nodes go without it.
    pub untainted: BTreeSet<String>,
    pub recreate: bool,
    pub retention: Duration,
    pub withdraw_timeout: Duration,
    /// Where we serve the kubelet API.
    pub kubelet: Option<std::net::SocketAddr>,
}

/// The keys that we set last time, stored on the Node. Only these are ever removed.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Managed {
    version: u32,
    labels: BTreeSet<String>,
    annotations: BTreeSet<String>,
    taints: BTreeSet<String>,
    conditions: BTreeSet<String>,
    resources: BTreeSet<String>,
}

pub struct Render<'a> {
    pub provider: &'a str,
    pub settings: &'a Settings,
    pub kubelet_version: &'a str,
    /// Set while something is wrong with the kubelet API's certificate.
    pub certificate: Option<Condition>,
    pub now: Timestamp,
}

impl Render<'_> {
    /// Brings the node in line with the offer.
    pub fn apply(&self, offer: &Offer, node: &mut Node) {
        let before: Managed = (node.annotations().get(keys::MANAGED))
            .and_then(|json| serde_json::from_str(json).ok())
            .unwrap_or_default();

        // Offered again after all, so the drain that its withdrawal began is off.
        if node.annotations_mut().remove(keys::WITHDRAWN_AT).is_some() {
            node.annotations_mut().retain(|key, value| {
                key != keys::DRAIN_DEADLINE && (key != keys::DRAIN || value != WITHDRAWN)
            });
        }
        let labels = self.labels(offer, &node.name_any());
        let mut annotations = offer.annotations.clone();
        annotations.insert(keys::CAPABILITIES.to_owned(), offer.capabilities.clone());
        let (mut addresses, mut port) = (offer.addresses.clone(), offer.kubelet_port);
        if let Some(kubelet) = self.settings.kubelet {
            // The API server may pick any address of the Node, so none of the provider's can stay.
            let own = NodeAddress {
                type_: "InternalIP".to_owned(),
                address: kubelet.ip().to_string(),
            };
            let host_ips = std::mem::replace(&mut addresses, vec![own])
                .into_iter()
                .filter(|address| address.type_ == "InternalIP");
            port = kubelet.port();
            annotations.insert(
                keys::HOST_IPS.to_owned(),
                host_ips
                    .map(|address| address.address)
                    .collect::<Vec<_>>()
                    .join(","),
            );
            annotations.insert(
                METRICS_PATH.to_owned(),
                format!("/nodes/{}/metrics/resource", node.name_any()),
            );
        }
        let mut own_conditions = offer.conditions.clone();
        own_conditions.extend(
            self.certificate
                .clone()
                .map(|condition| (keys::CERTIFICATE.to_owned(), condition)),
        );
        if let Some((reason, deadline)) = &offer.drain {
            // Somebody else's drain stays theirs, and so outlasts the provider's.
            let free = before.annotations.contains(keys::DRAIN)
                || !node.annotations().contains_key(keys::DRAIN);
            annotations.extend(free.then(|| (keys::DRAIN.to_owned(), reason.clone())));
            annotations.extend(
                deadline.map(|deadline| (keys::DRAIN_DEADLINE.to_owned(), deadline.to_string())),
            );
            // An earlier drain's timeout must not end one that has a deadline.
            node.annotations_mut()
                .retain(|key, _| key != keys::DRAIN_TIMEOUT || deadline.is_none());
        }
        let own_taints: Vec<Taint> = offer.taints.iter().cloned().chain(self.taint()).collect();
        let managed = Managed {
            version: 1,
            labels: labels.keys().cloned().collect(),
            annotations: annotations.keys().cloned().collect(),
            taints: own_taints.iter().map(taints::identity).collect(),
            conditions: own_conditions.keys().cloned().collect(),
            resources: offer.allocatable.keys().cloned().collect(),
        };

        node.labels_mut()
            .retain(|key, _| !before.labels.contains(key));
        node.labels_mut().extend(labels);
        node.annotations_mut()
            .retain(|key, _| !before.annotations.contains(key) && key != keys::MISSING_SINCE);
        node.annotations_mut().extend(annotations);
        node.annotations_mut().insert(
            keys::MANAGED.to_owned(),
            serde_json::json!(managed).to_string(),
        );

        let spec = node.spec.get_or_insert_default();
        spec.provider_id = spec
            .provider_id
            .take()
            .or(non_empty(offer.provider_id.clone()));
        taints::edit(node, |held| {
            held.retain(|taint| {
                !dropped(&taints::identity(taint), &before.taints, &managed.taints)
            });
            own_taints
                .iter()
                .for_each(|taint| taints::set(held, taint, self.now));
        });

        let status = node.status.get_or_insert_default();
        set_resources(&mut status.capacity, &offer.capacity, &before.resources);
        set_resources(
            &mut status.allocatable,
            &offer.allocatable,
            &before.resources,
        );
        status.addresses = non_empty(addresses);
        let kubelet_endpoint = Some(DaemonEndpoint { port: port.into() });
        status.daemon_endpoints = Some(NodeDaemonEndpoints { kubelet_endpoint });
        status.node_info = Some(NodeSystemInfo {
            kubelet_version: self.kubelet_version.to_owned(),
            ..offer.system.clone()
        });
        let conditions = status.conditions.get_or_insert_default();
        conditions.retain(|condition| {
            !dropped(&condition.type_, &before.conditions, &managed.conditions)
        });
        for (kind, condition) in &own_conditions {
            set_condition(node, kind, condition, self.now);
        }
    }

    fn labels(&self, offer: &Offer, name: &str) -> BTreeMap<String, String> {
        let fixed = [
            ("type", "virtual-kubelet"),
            ("kubernetes.io/role", "agent"),
            ("node-role.kubernetes.io/agent", ""),
            ("kubernetes.io/hostname", name),
            ("kubernetes.io/os", &offer.system.operating_system),
            ("kubernetes.io/arch", &offer.system.architecture),
            ("beta.kubernetes.io/os", &offer.system.operating_system),
            (
                "alpha.service-controller.kubernetes.io/exclude-balancer",
                "true",
            ),
            (
                "node.kubernetes.io/exclude-from-external-load-balancers",
                "true",
            ),
            (keys::PROVIDER, self.provider),
        ];
        let mut labels = offer.labels.clone();
        // Kubernetes copies kubernetes.io/arch over this one, and would do so for ever if they differed.
        labels.remove("beta.kubernetes.io/arch");
        labels.extend(fixed.map(|(key, value)| (key.to_owned(), value.to_owned())));
        labels
    }

    fn taint(&self) -> Option<Taint> {
        let default =
            || taints::new("virtual-kubelet.io/provider", self.provider, "NoSchedule").ok();
        self.settings
            .taint
            .clone()
            .or_else(default)
            .filter(|_| !self.settings.untainted.contains(self.provider))
    }
}

fn dropped(key: &str, before: &BTreeSet<String>, now: &BTreeSet<String>) -> bool {
    before.contains(key) && !now.contains(key)
}

fn set_resources(
    list: &mut Option<BTreeMap<String, Quantity>>,
    ours: &BTreeMap<String, Quantity>,
    before: &BTreeSet<String>,
) {
    let mut held = list.take().unwrap_or_default();
    held.retain(|name, _| ours.contains_key(name) || !before.contains(name));
    for (name, quantity) in ours {
        // By value: the API server stores "1024Mi" as "1Gi".
        if held
            .get(name)
            .is_none_or(|held| held.0.parse::<Amount>() != quantity.0.parse())
        {
            held.insert(name.clone(), quantity.clone());
        }
    }
    *list = non_empty(held);
}

/// Sets one condition. Its times move only when it changes.
pub fn set_condition(node: &mut Node, kind: &str, condition: &Condition, now: Timestamp) {
    let conditions = node
        .status
        .get_or_insert_default()
        .conditions
        .get_or_insert_default();
    let mut fresh = NodeCondition {
        type_: kind.to_owned(),
        status: condition.status.to_owned(),
        reason: non_empty(condition.reason.clone()),
        message: non_empty(condition.message.clone()),
        last_heartbeat_time: Some(api_time(now)),
        last_transition_time: Some(api_time(now)),
    };
    match conditions.iter_mut().find(|held| held.type_ == kind) {
        None => conditions.push(fresh),
        Some(held) if held.status != fresh.status => *held = fresh,
        Some(held) if (&held.reason, &held.message) != (&fresh.reason, &fresh.message) => {
            fresh.last_transition_time = held.last_transition_time.take();
            *held = fresh;
        }
        Some(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use farnode_proto::provider as proto;
    use serde_json::json;

    use super::*;

    fn render(
        node: &mut Node,
        settings: &Settings,
        second: i64,
        change: impl FnOnce(&mut proto::Node),
    ) {
        let mut offered = proto::Node {
            name: "n".into(),
            ..Default::default()
        };
        change(&mut offered);
        let offer = crate::offer::check(offered, &Default::default()).unwrap();
        let now = Timestamp::from_second(second).unwrap();
        Render {
            provider: "p",
            settings,
            kubelet_version: "v1",
            certificate: None,
            now,
        }
        .apply(&offer, node);
    }

    #[test]
    fn an_unchanged_offer_changes_nothing_however_the_server_spells_it() {
        let offer = |node: &mut proto::Node| {
            node.capacity = [("memory".into(), "1024Mi".into())].into();
            node.taints = vec![proto::Taint {
                key: "a".into(),
                value: "".into(),
                effect: "NoExecute".into(),
            }];
        };
        let mut node = Node::default();
        render(&mut node, &Settings::default(), 1, offer);
        node.status.as_mut().unwrap().capacity =
            Some([("memory".into(), Quantity("1Gi".into()))].into());
        let stored = node.clone();
        render(&mut node, &Settings::default(), 99, offer);
        assert_eq!(node, stored);
    }

    /// This is what version 1 writes. Every later release must read it.
    #[test]
    fn a_record_of_version_1_is_read() {
        let managed = r#"{"annotations":[],"conditions":[],"labels":["old"],"resources":[],"taints":["old:NoSchedule"],"version":1}"#;
        let metadata = json!({"labels": {"old": "1"}, "annotations": {keys::MANAGED: managed}});
        let mut node = serde_json::from_value(
            json!({"metadata": metadata, "spec": {"taints": [{"key": "old", "effect": "NoSchedule"}]}}),
        )
        .unwrap();
        render(&mut node, &Settings::default(), 1, |_| {});
        assert!(!json!(node).to_string().contains("old"));
    }

    #[test]
    fn only_entries_that_we_set_are_removed() {
        let mut node: Node = serde_json::from_value(json!({
            "metadata": {"labels": {"theirs": "1"}, "annotations": {"theirs": "1"}},
            "spec": {"unschedulable": true, "providerID": "first", "taints": [{"key": "theirs", "effect": "NoSchedule"}]},
            "status": {"capacity": {"x.io/theirs": "1"}, "conditions": [{"type": "Theirs", "status": "True"}]},
        }))
        .unwrap();
        render(&mut node, &Settings::default(), 1, |node| {
            node.provider_id = "second".into();
            (node.labels, node.annotations) = (
                [("ours".into(), "1".into())].into(),
                [("ours".into(), "1".into())].into(),
            );
            node.capacity = [("x.io/ours".into(), "1".into())].into();
            node.conditions = vec![proto::NodeCondition {
                r#type: "Ours".into(),
                ..Default::default()
            }];
        });
        assert_eq!(
            json!(node)
                .to_string()
                .to_lowercase()
                .matches("ours\"")
                .count(),
            5
        );

        render(
            &mut node,
            &Settings {
                untainted: ["p".into()].into(),
                ..Default::default()
            },
            2,
            |_| {},
        );
        let text = json!(node).to_string().to_lowercase();
        assert_eq!(
            (text.matches("ours").count(), text.matches("theirs").count()),
            (0, 5),
            "{text}"
        );
        let spec = node.spec.unwrap();
        assert_eq!(
            (spec.unschedulable, spec.provider_id.as_deref()),
            (Some(true), Some("first"))
        );
        assert_eq!(spec.taints.unwrap().len(), 1);
    }
}
