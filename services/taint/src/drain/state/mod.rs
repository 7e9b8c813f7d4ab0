//! How a drain begins, starts and is cancelled. Each step is a pure change to a Node.

use farnode_core::keys;
use farnode_rules::{
    drains::{CONDITION, OPERATOR, PROVIDER},
    nodes::is_cordoned,
    taints,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;

use super::{
    order::DrainOrder,
    record::{DrainRecord, RecordedPhase},
    requests,
};

/// Whether the Node has a request or a record.
pub fn has_drain(node: &Node) -> bool {
    node.annotations().contains_key(keys::DRAIN_STATUS) || !requests::sources(node).is_empty()
}

/// Makes the source's request, or joins the drain under way if the source's request in that is the
/// same or has a deadline.
pub fn request(node: &mut Node, source: &str, order: &DrainOrder, now: Timestamp) {
    acknowledge(node, now);
    let running = match DrainRecord::read_unfinished(node) {
        Some(record) if requests::has_request(node, source) && !record.is_spent(source) => {
            requests::read(node, source, record.typed_at()).ok()
        }
        _ => None,
    };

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
        requests::write(node, source, &order);
        begin(node, Some(source), now);
    }
}

/// Takes back the source's request. The drain goes on if another source has one.
pub fn withdraw(node: &mut Node, source: &str, now: Timestamp) {
    if requests::has_request(node, source) {
        requests::remove(node, source);
    }
    if requests::sources(node).is_empty() {
        cancel(node);
    } else {
        acknowledge(node, now);
    }
}

/// Brings the record in line with the requests and the cordon, which anybody can change.
pub fn acknowledge(node: &mut Node, now: Timestamp) {
    if !has_drain(node) {
        return;
    }
    if !node.annotations().contains_key(keys::DRAIN_STATUS) {
        // A call writes its request together with a record. So this one's drain was cancelled by a
        // taint service of the first release, perhaps weeks ago.
        for source in requests::sources(node) {
            if ![OPERATOR, PROVIDER, CONDITION].contains(&source.as_str()) {
                requests::remove(node, &source);
            }
        }
    }
    if requests::sources(node).is_empty() {
        return cancel(node);
    }
    let Some(record) = DrainRecord::read(node) else {
        return begin(node, None, now);
    };
    if record.was_uncordoned(node) {
        return cancel(node);
    }
    if record.had_operator() && !node.annotations().contains_key(keys::DRAIN) {
        // The rest of the operator's request would become part of their next.
        requests::remove(node, OPERATOR);
    }
    if !record.matches_order(node) {
        begin(node, None, now);
    }
}

/// Writes a new record for the Node's requests. If none can be read, the drain fails at once.
/// `asking` is the source whose call this is.
fn begin(node: &mut Node, asking: Option<&str>, now: Timestamp) {
    let mut record = DrainRecord::queued(node, now);
    if let Some(replaced) = DrainRecord::read(node) {
        record.has_closed_node = replaced.has_closed_node;
        record.owns_cordon = replaced.owns_cordon;
        record.spent = requests::sources(node);
        record
            .spent
            .retain(|source| asking != Some(source) && is_spent(node, source, &replaced, now));
        // A drain that starts over keeps its place among the running ones.
        if replaced.phase == RecordedPhase::Draining {
            record.phase = RecordedPhase::Draining;
        }
    }
    let merged = requests::merge(node, &record);
    if merged.order.is_none() {
        record.phase = RecordedPhase::Failed;
        record.message = merged.problem.unwrap_or_default();
    }
    record.write(node);
}

fn is_spent(node: &Node, source: &str, replaced: &DrainRecord, now: Timestamp) -> bool {
    let order = requests::read(node, source, replaced.typed_at());
    let is_past = order.is_ok_and(|order| order.deadline.is_some_and(|deadline| deadline <= now));
    is_past
        && replaced.matches_request(node, source)
        && (replaced.has_ended() || replaced.is_spent(source))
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

/// Removes every request, and undoes what the drain did to the Node and nothing else.
fn cancel(node: &mut Node) {
    if DrainRecord::read(node).is_some_and(|record| record.owns_cordon) {
        node.spec.get_or_insert_default().unschedulable = None;
    }
    taints::edit(node, |all| all.retain(|taint| taint.key != keys::DRAIN));
    requests::remove(node, OPERATOR);
    if let Some(annotations) = &mut node.metadata.annotations {
        annotations.retain(|key, _| !key.starts_with(keys::DRAIN_REQUEST_PREFIX));
        annotations.remove(keys::DRAIN_STATE);
        annotations.remove(keys::DRAIN_STATUS);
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
