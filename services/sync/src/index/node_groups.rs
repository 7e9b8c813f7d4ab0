//! Divides our nodes among a few watches of the cache, so that a change to the set of nodes has few
//! pods sent again.

use std::{collections::BTreeSet, sync::Arc};

use farnode_core::names::NodeName;

/// Each watch takes a connection.
const MAX_GROUPS: usize = 8;

/// The nodes whose pods one watch follows.
pub type NodeGroup = BTreeSet<NodeName>;

/// One new watch, in place of some old ones.
pub struct Regrouping {
    pub nodes: NodeGroup,
    pub replaced: Vec<Arc<NodeGroup>>,
}

/// `None` if the groups hold just the wanted nodes.
pub fn regroup(groups: Vec<Arc<NodeGroup>>, wanted: &NodeGroup) -> Option<Regrouping> {
    let (mut kept, mut replaced): (Vec<_>, Vec<_>) = groups
        .into_iter()
        .partition(|group| group.is_subset(wanted));
    let is_kept = |node: &NodeName| kept.iter().any(|group| group.contains(node));
    let mut nodes: NodeGroup = wanted
        .iter()
        .filter(|node| !is_kept(node))
        .cloned()
        .collect();
    if nodes.is_empty() && replaced.is_empty() {
        return None;
    }

    // Merging all that are no larger makes room for several more, and seldom touches a large one.
    if kept.len() >= MAX_GROUPS {
        kept.sort_by_key(|group| group.len());
        for group in kept {
            if !replaced.is_empty() && group.len() > nodes.len() {
                break;
            }
            nodes.extend(group.iter().cloned());
            replaced.push(group);
        }
    }
    Some(Regrouping { nodes, replaced })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Applies the regrouping, and returns for how many nodes the pods are sent.
    fn follow(groups: &mut Vec<Arc<NodeGroup>>, wanted: &NodeGroup) -> usize {
        let Regrouping { nodes, replaced } = regroup(groups.clone(), wanted).unwrap();
        let sent = nodes.len();
        groups.retain(|group| !replaced.contains(group));
        groups.extend(farnode_core::non_empty(nodes).map(Arc::new));

        let mut covered = Vec::from_iter(groups.iter().flat_map(|group| group.iter()));
        covered.sort();
        assert!(covered.into_iter().eq(wanted) && groups.len() <= MAX_GROUPS);
        assert!(regroup(groups.clone(), wanted).is_none());
        sent
    }

    fn name(number: usize) -> NodeName {
        number.to_string().as_str().into()
    }

    #[test]
    fn a_node_that_joins_and_leaves_costs_no_other_nodes_pods() {
        for size in [100, 1000] {
            let mut groups = Vec::new();
            let mut wanted: NodeGroup = (0..size).map(name).collect();
            assert_eq!(follow(&mut groups, &wanted), size);
            wanted.insert(name(size));
            assert_eq!(follow(&mut groups, &wanted), 1);
            wanted.remove(&name(size));
            assert_eq!(follow(&mut groups, &wanted), 0);
            wanted.remove(&name(0));
            assert_eq!(follow(&mut groups, &wanted), size - 1);
        }
    }

    #[test]
    fn nodes_that_join_one_by_one_have_their_pods_sent_a_few_times_each() {
        for size in [100, 1000] {
            let mut groups = Vec::new();
            let mut wanted = NodeGroup::new();
            let mut sent = 0;
            for number in 0..size {
                wanted.insert(name(number));
                sent += follow(&mut groups, &wanted);
            }
            assert!(sent <= 6 * size, "{sent} for {size}");
        }
    }
}
