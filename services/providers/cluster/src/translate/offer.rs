//! The node that we offer at home for one group of the pool.

use std::collections::BTreeMap;

use farnode_core::{keys, quantity::Amount};
use farnode_proto::provider::{Node, SystemInfo};
use farnode_rules::resources::{Amounts, add};

use super::pool::{PoolGroup, PoolSettings};

/// Every node offers these resources, if only as zero.
const BASIC_RESOURCES: [&str; 3] = ["cpu", "memory", "pods"];

/// The requests of a pod that waits to be handed back. The scheduler at home counts them against
/// our node, though the pod takes nothing of the remote. They are added to the node's offer, so
/// that the pod locks out no smaller one.
pub struct CapacityCredit {
    pub node: String,
    pub requests: Amounts,
}

/// `split_value` is the group's value of the `--split-by` label. `credits` may be for any node.
pub fn node_offer(
    settings: &PoolSettings,
    split_value: Option<&str>,
    group: &PoolGroup,
    credits: &[CapacityCredit],
) -> Node {
    let name = settings.node_name(split_value);
    let offered = |counted: &Amounts| {
        let zeros = BASIC_RESOURCES.map(|resource| (resource.to_owned(), Amount::default()));
        let total = match &settings.fixed_capacity {
            Some(fixed) => add(zeros.into(), fixed),
            None => with_credits(add(zeros.into(), counted), &name, credits),
        };
        total
            .into_iter()
            .map(|(resource, amount)| (resource, amount.to_string()))
            .collect()
    };

    let mut labels = BTreeMap::new();
    if let Some(label) = &settings.split_by
        && let Some(value) = split_value
    {
        labels.insert(label.clone(), value.to_owned());
    }
    labels.insert(keys::CLUSTER_NODE.to_owned(), "true".to_owned());

    let platform = group.most_common_platform();
    Node {
        provider_id: format!("cluster:///{name}"),
        capacity: offered(&group.capacity),
        allocatable: offered(&group.allocatable),
        labels,
        system_info: Some(SystemInfo {
            operating_system: platform.operating_system,
            architecture: platform.architecture,
            ..Default::default()
        }),
        name,
        ..Default::default()
    }
}

/// Only what the pool has is credited. Otherwise any pod could add names to the Node without limit.
fn with_credits(mut total: Amounts, node: &str, credits: &[CapacityCredit]) -> Amounts {
    for credit in credits.iter().filter(|credit| credit.node == node) {
        for (resource, amount) in &mut total {
            if let Some(requested) = credit.requests.get(resource) {
                *amount = *amount + *requested;
            }
        }
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credit_adds_no_resource_to_the_node() {
        let one_of = |names: &[&str]| {
            Amounts::from_iter(names.iter().map(|name| (name.to_string(), Amount::ONE)))
        };
        let credit = |node: &str| CapacityCredit {
            node: node.into(),
            requests: one_of(&["cpu", "tenant.test/made-up"]),
        };
        let total = with_credits(one_of(&["cpu"]), "n", &[credit("n"), credit("other")]);
        assert_eq!(total, [("cpu".into(), Amount::ONE + Amount::ONE)].into());
    }
}
