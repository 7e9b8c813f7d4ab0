//! The downward API: a pod's own fields and resources, for variables and files.

use std::collections::BTreeMap;

use farnode_core::quantity::Amount;
use k8s_openapi::api::core::v1::{Container, ResourceFieldSelector, ResourceRequirements};

use super::{
    budget::{InputBudget, OverBudget},
    context::PodContext,
    findings::Gap,
};
use crate::core::spec::all_containers;

/// Labels or annotations.
type StringMap = Option<BTreeMap<String, String>>;

/// Text that stands for a field that only the provider knows, and that the provider replaces. The
/// UID keeps it from occurring in the pod by chance.
pub fn placeholder(context: &PodContext, field: &str) -> String {
    format!("{{{field}:{}}}", context.uid())
}

/// The value of a `fieldRef`.
pub fn field(context: &PodContext, path: &str, budget: &mut InputBudget) -> Result<String, Gap> {
    let value = field_value(context, path)?;
    budget.spend_on_entry(value.len())?;
    Ok(value)
}

fn field_value(context: &PodContext, path: &str) -> Result<String, Gap> {
    let PodContext { spec, node, .. } = *context;
    let metadata = &context.pod.metadata;
    if let Some(key) = subscript(path, "metadata.labels") {
        return Ok(entry(&metadata.labels, key));
    }
    if let Some(key) = subscript(path, "metadata.annotations") {
        return Ok(entry(&metadata.annotations, key));
    }
    Ok(match path {
        "metadata.name" => context.name().to_owned(),
        "metadata.namespace" => context.namespace().to_owned(),
        "metadata.uid" => context.uid().to_owned(),
        "metadata.labels" => lines(&metadata.labels),
        "metadata.annotations" => lines(&metadata.annotations),
        "spec.nodeName" | "spec.host" => spec.node_name.clone().unwrap_or_default(),
        "spec.serviceAccountName" => spec.service_account_name.clone().unwrap_or_default(),
        "status.hostIP" => node.ips.first().cloned().unwrap_or_default(),
        "status.hostIPs" => node.ips.join(","),
        "status.podIP" => placeholder(context, "podIP"),
        "status.podIPs" => placeholder(context, "podIPs"),
        _ => return Err(Gap::Missing(format!("the field {path} is not supported"))),
    })
}

/// The value of a `resourceFieldRef`, in units of its divisor and rounded up. `own` is the
/// container that asks, if one does.
pub fn resource(
    context: &PodContext,
    selector: &ResourceFieldSelector,
    own: Option<&Container>,
    budget: &mut InputBudget,
) -> Result<String, Gap> {
    let container = match selector.container_name.as_deref() {
        None | Some("") => own,
        Some(name) => all_containers(context.spec).find(|container| container.name == name),
    };
    let Some(container) = container else {
        return Err(Gap::Missing(format!(
            "{} is asked of a container that the pod does not have",
            selector.resource
        )));
    };

    let (list, name) = selector.resource.split_once('.').unwrap_or_default();
    let mut amount = amount_in(container.resources.as_ref(), list, name, budget)?;
    // A container with no limit may use all that its pod may, or else all that its node has.
    if amount.is_none() && list == "limits" && !name.starts_with("hugepages-") {
        let of_pod = amount_in(context.spec.resources.as_ref(), list, name, budget)?;
        amount = of_pod.or(context.node.allocatable.get(name).copied());
    }

    let divisor = selector
        .divisor
        .as_ref()
        .and_then(|divisor| divisor.0.parse::<Amount>().ok())
        .filter(|divisor| divisor.millis() > 0)
        .unwrap_or(Amount::ONE);
    Ok(amount.unwrap_or_default().in_units_of(divisor).to_string())
}

/// `list` is "limits" or "requests". Zero counts as unset.
fn amount_in(
    resources: Option<&ResourceRequirements>,
    list: &str,
    name: &str,
    budget: &mut InputBudget,
) -> Result<Option<Amount>, OverBudget> {
    let quantities = resources.and_then(|resources| match list {
        "limits" => resources.limits.as_ref(),
        _ => resources.requests.as_ref(),
    });
    let Some(quantity) = quantities.and_then(|quantities| quantities.get(name)) else {
        return Ok(None);
    };
    // A quantity can have any number of digits, and each reference reads them all.
    budget.spend_on_entry(quantity.0.len())?;
    let amount = Amount::saturating_parse(&quantity.0);
    Ok(amount.filter(|amount| amount.millis() > 0))
}

/// The key in a path such as `metadata.labels['key']`.
fn subscript<'a>(path: &'a str, map: &str) -> Option<&'a str> {
    let index = path.strip_prefix(map)?;
    index.strip_prefix("['")?.strip_suffix("']")
}

fn entry(entries: &StringMap, key: &str) -> String {
    let value = entries.as_ref().and_then(|entries| entries.get(key));
    value.cloned().unwrap_or_default()
}

/// One `key="value"` line for each entry.
fn lines(entries: &StringMap) -> String {
    let lines: Vec<String> = entries
        .iter()
        .flatten()
        .map(|(key, value)| format!("{key}=\"{}\"", escape(value)))
        .collect();
    lines.join("\n")
}

/// Escapes text as Go's `%q` does, since that is what a kubelet writes.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        match c {
            '\x07' => escaped.push_str(r"\a"),
            '\x08' => escaped.push_str(r"\b"),
            '\x0b' => escaped.push_str(r"\v"),
            '\x0c' => escaped.push_str(r"\f"),
            '\n' | '\r' | '\t' | '\\' | '"' => escaped.extend(c.escape_default()),
            _ if c.is_ascii_control() => escaped.push_str(&format!(r"\x{:02x}", u32::from(c))),
            _ if c.is_control() || (c.is_whitespace() && c != ' ') => {
                escaped.push_str(&format!(r"\u{:04x}", u32::from(c)));
            }
            _ => escaped.push(c),
        }
    }
    escaped
}
