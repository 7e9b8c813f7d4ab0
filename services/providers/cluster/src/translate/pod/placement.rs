//! Replaces what chose the virtual node at home with what chooses our pool in the remote.

use farnode_core::keys;
use farnode_proto::provider::Pod;
use farnode_rules::references::each;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::{Value, json};

use crate::translate::{
    json::{string_map, text},
    pool::{ARCH_LABEL, OS_LABEL, PoolSettings},
};

/// `group` is the value of `--split-by` that the pod's node stands for.
pub fn confine_to_pool(spec: &mut Value, pod: &Pod, pool: &PoolSettings, group: Option<&str>) {
    let pool_selector = LabelSelector::from(pool.node_selector.clone());

    let mut node_selector = string_map(&spec["nodeSelector"]);
    node_selector.retain(|key, _| is_platform_label(key));
    node_selector.extend(pool_selector.match_labels.unwrap_or_default());
    if let Some(label) = &pool.split_by
        && let Some(group) = group
    {
        node_selector.insert(label.clone(), group.to_owned());
    }
    spec["nodeSelector"] = json!(node_selector);

    // A copy stays off other cluster providers' nodes, so that two clusters can point at each
    // other.
    let expressions = pool_selector.match_expressions.unwrap_or_default();
    let mut pool_rules: Vec<_> = expressions.iter().map(|rule| json!(rule)).collect();
    pool_rules.push(json!({"key": keys::CLUSTER_NODE, "operator": "DoesNotExist"}));
    replace_required_affinity(spec, &pool_rules);

    let kept = each(spec.get_mut("tolerations"))
        .map(Value::take)
        .filter(|toleration| !is_for_virtual_node(toleration, pod));
    let added = pool.tolerations.iter().map(|toleration| json!(toleration));
    spec["tolerations"] = kept.chain(added).collect();
}

/// Only these labels of a node mean the same in both clusters.
fn is_platform_label(key: &str) -> bool {
    key == OS_LABEL || key == ARCH_LABEL
}

/// Terms are alternatives, so each keeps its rules about the platform and gains all of the pool's.
fn replace_required_affinity(spec: &mut Value, pool_rules: &[Value]) {
    let required =
        &mut spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let mut terms = Vec::new();
    for term in each(required.get_mut("nodeSelectorTerms")) {
        let mut rules: Vec<_> = each(term.get_mut("matchExpressions"))
            .map(Value::take)
            .filter(|rule| is_platform_label(text(&rule["key"])))
            .collect();
        rules.extend_from_slice(pool_rules);
        terms.push(json!({"matchExpressions": rules}));
    }
    if terms.is_empty() {
        terms.push(json!({"matchExpressions": pool_rules}));
    }
    *required = json!({"nodeSelectorTerms": terms});
}

/// Whether the toleration is what let the pod onto the virtual node. One with no key tolerates
/// every taint. Taints under `node.kubernetes.io/` describe a node's state in any cluster.
fn is_for_virtual_node(toleration: &Value, pod: &Pod) -> bool {
    let key = text(&toleration["key"]);
    let is_own_taint =
        pod.node_taints.iter().any(|taint| taint == key) && !key.starts_with("node.kubernetes.io/");
    key.is_empty() || key == "virtual-kubelet.io/provider" || is_own_taint
}
