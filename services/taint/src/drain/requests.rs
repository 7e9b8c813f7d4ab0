//! Reads and writes the requests of a Node's sources.

use std::ops::Deref;

use farnode_core::{keys, names::is_dns_label, text::one_line};
use farnode_rules::drains::{
    self, CONDITION, OPERATOR, OPERATOR_KEYS, PROVIDER, StoredDrainRequest,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::{order::DrainOrder, record::DrainRecord};

/// Who asks for a drain.
#[derive(Clone, Debug, PartialEq)]
pub struct DrainSource(String);

impl DrainSource {
    pub fn operator() -> Self {
        Self(OPERATOR.to_owned())
    }

    /// Parses a caller's source. The error tells the caller what to do instead.
    pub fn parse(text: &str) -> Result<Self, String> {
        let name = text.trim().to_lowercase();
        match name.as_str() {
            "" => Ok(Self::operator()),
            PROVIDER => Err("only a node's provider makes and cancels its own request".to_owned()),
            CONDITION => Err(format!(
                "the request of the source {CONDITION} lasts as long as the node's condition"
            )),
            _ if is_dns_label(&name) => Ok(Self(name)),
            _ => Err(format!(
                "the source {:?} must have at most 63 letters, digits or '-'",
                one_line(text)
            )),
        }
    }
}

impl Deref for DrainSource {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// The sources that have a request, sorted.
pub fn sources(node: &Node) -> Vec<String> {
    let mut sources: Vec<_> = drains::stored_requests(node)
        .map(|(source, _)| source.to_owned())
        .filter(|source| source != OPERATOR)
        .collect();
    if node.annotations().contains_key(keys::DRAIN) && !drains::has_mirror(node) {
        sources.push(OPERATOR.to_owned());
    }
    sources.sort();
    sources
}

pub fn has_request(node: &Node, source: &str) -> bool {
    sources(node).iter().any(|asking| asking == source)
}

/// What a source that has a request asks for. `typed_at` is when the operator's was first seen.
pub fn read(node: &Node, source: &str, typed_at: Timestamp) -> Result<DrainOrder, String> {
    if source == OPERATOR {
        return DrainOrder::read(&drains::operators_annotations(node), typed_at);
    }
    let key = drains::request_key(source);
    let stored = StoredDrainRequest::read(node, source)
        .ok_or_else(|| format!("{key}: this is not a request that farnode wrote"))?;
    DrainOrder::read(&stored.as_operators(), typed_at).map_err(|error| format!("{key}: {error}"))
}

/// All of a Node's requests, taken together.
#[derive(Default)]
pub struct MergedRequests {
    /// `None` if no request can be read.
    pub order: Option<DrainOrder>,
    /// What is wrong with a request. That one is left out, so that it holds up no other.
    pub problem: Option<String>,
}

/// Requests that are spent count only if there is no other.
pub fn merge(node: &Node, record: &DrainRecord) -> MergedRequests {
    let mut counted = sources(node);
    if counted.iter().any(|source| !record.is_spent(source)) {
        counted.retain(|source| !record.is_spent(source));
    }

    let mut orders = Vec::new();
    let mut problem = None;
    for source in counted {
        match read(node, &source, record.typed_at()) {
            Ok(order) => orders.push(order),
            Err(error) => problem = Some(error),
        }
    }
    MergedRequests {
        order: orders.into_iter().reduce(DrainOrder::merge),
        problem,
    }
}

/// Replaces the source's request.
pub fn write(node: &mut Node, source: &str, order: &DrainOrder) {
    let stored = order.to_stored();
    if source != OPERATOR {
        node.annotations_mut()
            .insert(drains::request_key(source), stored.to_json());
        return;
    }
    remove(node, OPERATOR);
    node.annotations_mut().extend(stored.as_operators());
    if drains::has_mirror(node) {
        // The operator has asked in the provider's very words. No mirror has options.
        node.annotations_mut()
            .insert(keys::DRAIN_OPTIONS.to_owned(), String::new());
    }
}

pub fn remove(node: &mut Node, source: &str) {
    let Some(annotations) = &mut node.metadata.annotations else {
        return;
    };
    if source == OPERATOR {
        annotations.retain(|key, _| !OPERATOR_KEYS.contains(&key.as_str()));
    } else {
        annotations.remove(&drains::request_key(source));
    }
}

/// The sources that are spent once those whose deadline has passed are, if that leaves the drain
/// any source to go on for.
pub fn spent_by(node: &Node, record: &DrainRecord, now: Timestamp) -> Option<Vec<String>> {
    let mut spent = Vec::new();
    let mut has_others = false;
    for source in sources(node) {
        match read(node, &source, record.typed_at()) {
            Ok(order) if order.deadline.is_some_and(|at| at <= now) => spent.push(source),
            Ok(_) => has_others = true,
            Err(_) => {}
        }
    }
    (has_others && spent != record.spent).then_some(spent)
}
