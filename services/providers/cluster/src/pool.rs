//! What the remote's nodes add up to. Pure.

use std::collections::{BTreeMap, HashMap};

use farnode_kube::{
    digest, is_node_ready, keys,
    names::node_name,
    placement,
    resources::{self, Amounts, add},
};
use k8s_openapi::api::core::v1::{Node, PodSpec, Taint};
use kube::core::SelectorExt;

use crate::{Args, origin::with_suffix};

/// What we keep of a remote node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    pub labels: BTreeMap<String, String>,
    /// Those that keep pods off.
    taints: Vec<Taint>,
    /// Ready and not cordoned.
    open: bool,
    allocatable: Amounts,
    /// HOST:PORT
    pub kubelet: Option<String>,
}

impl Member {
    pub fn of(node: Node) -> Self {
        let (ready, spec, status) = (
            is_node_ready(&node),
            node.spec.unwrap_or_default(),
            node.status.unwrap_or_default(),
        );
        let ip = status
            .addresses
            .iter()
            .flatten()
            .find(|address| address.type_ == "InternalIP")
            .and_then(|address| address.address.parse().ok());
        let port = status
            .daemon_endpoints
            .and_then(|ports| u16::try_from(ports.kubelet_endpoint?.port).ok())
            .filter(|port| *port > 0);
        Self {
            labels: node.metadata.labels.unwrap_or_default(),
            taints: spec
                .taints
                .into_iter()
                .flatten()
                .filter(|taint| taint.effect != "PreferNoSchedule")
                .collect(),
            open: ready && spec.unschedulable != Some(true),
            allocatable: resources::amounts(status.allocatable.as_ref()),
            kubelet: ip.zip(port).map(|address: (std::net::IpAddr, u16)| {
                std::net::SocketAddr::from(address).to_string()
            }),
        }
    }

    fn admits(&self, spec: &PodSpec) -> bool {
        self.open
            && self
                .taints
                .iter()
                .all(|taint| placement::tolerates(spec, taint))
    }
}

/// The remote nodes behind one of ours.
#[derive(Debug, Default, PartialEq)]
pub struct Group {
    pub capacity: Amounts,
    pub allocatable: Amounts,
    /// How many of them have each operating system and architecture.
    pub platforms: BTreeMap<(String, String), usize>,
}

/// The groups by their value of `--split-by`. `taken` is what other people's pods use of each node.
pub fn groups(
    args: &Args,
    members: &HashMap<String, Member>,
    taken: &HashMap<&str, Amounts>,
) -> BTreeMap<Option<String>, Group> {
    let ours = PodSpec {
        tolerations: Some(args.remote_toleration.clone()),
        ..Default::default()
    };
    let mut groups = BTreeMap::from_iter(args.split_by.is_none().then(|| (None, Group::default())));
    for (name, member) in members {
        let value = args
            .split_by
            .as_ref()
            .map(|label| member.labels.get(label).cloned());
        // Counting another cluster's virtual node could count our own capacity again.
        if value == Some(None)
            || member.labels.contains_key(keys::CLUSTER_NODE)
            || !args.remote_node_selector.matches(&member.labels)
        {
            continue;
        }
        let group = groups.entry(value.flatten()).or_default();
        if member.admits(&ours) {
            let used = |resource| {
                taken
                    .get(name.as_str())
                    .and_then(|taken| taken.get(resource))
                    .copied()
                    .unwrap_or_default()
            };
            let left = member.allocatable.iter().map(|(resource, amount)| {
                (resource.clone(), amount.saturating_sub(used(resource)))
            });
            group.allocatable = add(left.collect(), &group.allocatable);
            group.capacity = add(member.allocatable.clone(), &group.capacity);
            let label = |key| member.labels.get(key).cloned().unwrap_or_default();
            *group
                .platforms
                .entry((label("kubernetes.io/os"), label("kubernetes.io/arch")))
                .or_default() += 1;
        }
    }
    groups
}

/// Whether there are nodes that the remote pod may use, and each of them is too small for it even when empty.
pub fn is_too_large(spec: &PodSpec, members: &HashMap<String, Member>) -> bool {
    let requests = resources::requests(spec);
    // A node that is down or cordoned may come back.
    let may_use = |name: &str, member: &Member| {
        let mut lasting = member
            .taints
            .iter()
            .filter(|taint| !taint.key.starts_with("node.kubernetes.io/"));
        lasting.all(|taint| placement::tolerates(spec, taint))
            && placement::selects(spec, name, &member.labels)
    };
    let mut usable = members
        .iter()
        .filter(|(name, member)| may_use(name, member))
        .peekable();
    let holds = |member: &Member| {
        requests.iter().all(|(name, wanted)| {
            *wanted <= member.allocatable.get(name).copied().unwrap_or_default()
        })
    };
    usable.peek().is_some() && !usable.any(|(_, member)| holds(member))
}

/// The name of our node for a group. A value that is no part of a name as it is gets a digest, so that two never meet.
pub fn name_of(node: &str, value: Option<&str>) -> String {
    let Some(value) = value else {
        return node.to_owned();
    };
    let plain = format!("{node}-{value}");
    node_name(&plain).unwrap_or_else(|_| {
        with_suffix(
            &plain.to_lowercase().replace(['_', '.'], "-"),
            &digest(value)[..6],
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::flags::try_parse;

    fn members() -> HashMap<String, Member> {
        let node = |labels: Value, spec: Value, ready: &str| {
            let status = json!({"allocatable": {"cpu": "4", "pods": "10", "x.io/gpu": "1"}, "conditions": [{"type": "Ready", "status": ready}]});
            Member::of(
                serde_json::from_value(
                    json!({"metadata": {"labels": labels}, "spec": spec, "status": status}),
                )
                .unwrap(),
            )
        };
        let all = [
            ("a", node(json!({"zone": "a"}), json!({}), "True")),
            ("b", node(json!({"zone": "b"}), json!({}), "True")),
            ("down", node(json!({"zone": "c"}), json!({}), "False")),
            (
                "cordoned",
                node(json!({}), json!({"unschedulable": true}), "True"),
            ),
            (
                "tainted",
                node(
                    json!({}),
                    json!({"taints": [{"key": "own", "effect": "NoSchedule"}]}),
                    "True",
                ),
            ),
            (
                "virtual",
                node(json!({keys::CLUSTER_NODE: "true"}), json!({}), "True"),
            ),
        ];
        all.into_iter()
            .map(|(name, member)| (name.to_owned(), member))
            .collect()
    }

    fn left(flags: &[&str], resource: &str) -> Vec<String> {
        let taken = [
            ("a", [("cpu".to_owned(), "9".parse().unwrap())].into()),
            ("down", [("cpu".to_owned(), "1".parse().unwrap())].into()),
        ];
        let groups = groups(&try_parse(flags).unwrap(), &members(), &taken.into());
        groups
            .values()
            .map(|group| {
                group
                    .allocatable
                    .get(resource)
                    .copied()
                    .unwrap_or_default()
                    .to_string()
            })
            .collect()
    }

    #[test]
    fn only_what_usable_nodes_have_left_is_counted() {
        assert_eq!(
            (left(&[], "cpu"), left(&[], "x.io/gpu")),
            (vec!["4".into()], vec!["2".into()])
        );
        assert_eq!(left(&["--remote-toleration=own"], "cpu"), ["8"]);
        assert_eq!(left(&["--remote-node-selector=zone=a"], "pods"), ["10"]);
        assert_eq!(left(&["--split-by=zone"], "pods"), ["10", "10", "0"]);
    }

    #[test]
    fn a_pod_is_too_large_only_if_there_are_nodes_to_judge_by() {
        let pod = |cpu: &str| {
            serde_json::from_value(
                json!({"containers": [{"name": "c", "resources": {"requests": {"cpu": cpu}}}]}),
            )
            .unwrap()
        };
        assert_eq!(
            [
                is_too_large(&pod("4"), &members()),
                is_too_large(&pod("5"), &members())
            ],
            [false, true]
        );
        assert!(!is_too_large(&pod("5"), &HashMap::new()));
    }

    #[test]
    fn every_value_gives_a_name_of_its_own() {
        let names =
            ["a-b", "A_b", "a_b", "", &"x".repeat(63)].map(|value| name_of("far", Some(value)));
        assert!(
            names.iter().all(|name| node_name(name).is_ok())
                && names[0] == "far-a-b"
                && names[1] != names[2],
            "{names:?}"
        );
    }
}
