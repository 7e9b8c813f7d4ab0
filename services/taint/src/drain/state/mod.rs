//! How a drain begins, starts and is cancelled. Each step is a pure change to a Node.

use farnode_core::keys;
use farnode_rules::taints;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;

use super::{
    order::{DrainOrder, ORDER_KEYS},
    record::{DrainRecord, RecordedPhase, is_cordoned},
};

/// Whether the Node has an order or a record.
pub fn has_drain(node: &Node) -> bool {
    let annotations = node.annotations();
    annotations.contains_key(keys::DRAIN) || annotations.contains_key(keys::DRAIN_STATUS)
}

/// Asks for a drain, or joins the one under way if that has the same order or a deadline.
pub fn request(node: &mut Node, order: &DrainOrder, now: Timestamp) {
    acknowledge(node, now);
    let running = DrainRecord::read_unfinished(node)
        .and_then(|record| DrainOrder::read(node, record.ordered_at).ok());

    let order = match &running {
        // The machine goes at its deadline whoever asks again. So a later order can only bring that
        // forward or allow deletions, and its timeout may not end the drain.
        Some(urgent) if urgent.deadline.is_some() => DrainOrder {
            deadline: order.deadline.into_iter().chain(urgent.deadline).min(),
            delete_blocked: order.delete_blocked || urgent.delete_blocked,
            ..urgent.clone()
        },
        _ => order.clone(),
    };
    if running.as_ref() != Some(&order) {
        order.write(node);
        begin(node, now);
    }
}

/// Brings the record in line with the order and the cordon, which anybody can change.
pub fn acknowledge(node: &mut Node, now: Timestamp) {
    if !has_drain(node) {
        return;
    }
    let record = DrainRecord::read(node);
    let has_order = node.annotations().contains_key(keys::DRAIN);
    if !has_order
        || record
            .as_ref()
            .is_some_and(|record| record.was_uncordoned(node))
    {
        cancel(node);
    } else if record.is_none_or(|record| !record.matches_order(node)) {
        begin(node, now);
    }
}

/// Writes a new record for the Node's order. An order that cannot be read fails at once.
fn begin(node: &mut Node, now: Timestamp) {
    let mut record = DrainRecord::queued(node, now);
    if let Some(replaced) = DrainRecord::read(node) {
        record.has_closed_node = replaced.has_closed_node;
        record.owns_cordon = replaced.owns_cordon;
        // A drain that starts over keeps its place among the running ones.
        if replaced.phase == RecordedPhase::Draining {
            record.phase = RecordedPhase::Draining;
        }
    }
    if let Err(error) = DrainOrder::read(node, now) {
        record.phase = RecordedPhase::Failed;
        record.message = error;
    }
    record.write(node);
}

/// Starts a queued drain, and closes the node to new pods.
pub fn start(node: &mut Node, now: Timestamp) {
    let Some(mut record) = DrainRecord::read_unfinished(node) else {
        return;
    };
    if record.phase == RecordedPhase::Queued {
        record.phase = RecordedPhase::Draining;
        record.message.clear();
    }
    record.has_closed_node = true;
    if !is_cordoned(node) {
        record.owns_cordon = true;
    }
    record.write(node);

    node.spec.get_or_insert_default().unschedulable = Some(true);
    let taint = Taint {
        key: keys::DRAIN.to_owned(),
        effect: "NoSchedule".to_owned(),
        ..Default::default()
    };
    taints::edit(node, |all| taints::set(all, &taint, now));
}

/// Undoes what a drain did to the Node, and nothing else.
pub fn cancel(node: &mut Node) {
    if DrainRecord::read(node).is_some_and(|record| record.owns_cordon) {
        node.spec.get_or_insert_default().unschedulable = None;
    }
    taints::edit(node, |all| all.retain(|taint| taint.key != keys::DRAIN));
    if let Some(annotations) = &mut node.metadata.annotations {
        for key in ORDER_KEYS
            .into_iter()
            .chain([keys::DRAIN_STATE, keys::DRAIN_STATUS])
        {
            annotations.remove(key);
        }
    }
}

/// Cordons the node. The cordon is then the caller's, and outlasts any drain that had made one.
pub fn cordon(node: &mut Node) {
    node.spec.get_or_insert_default().unschedulable = Some(true);
    if let Some(mut record) = DrainRecord::read(node) {
        record.owns_cordon = false;
        record.write(node);
    }
}

/// Uncordons the node, and cancels its drain.
pub fn uncordon(node: &mut Node) {
    cancel(node);
    node.spec.get_or_insert_default().unschedulable = None;
}

#[cfg(test)]
mod tests;
