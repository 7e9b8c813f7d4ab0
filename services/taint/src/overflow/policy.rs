//! What a Namespace's label and annotations say about overflow.

use std::time::Duration;

use farnode_core::{
    duration, keys,
    names::is_label_key,
    quantity::Amount,
    text::{clip, one_line},
};
use farnode_rules::resources::Amounts;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

const DEFAULT_WAIT: Duration = Duration::from_secs(10);

/// The most resources in one limit. Each is a series of two metrics.
const MAX_LIMITED_RESOURCES: usize = 16;

const KEYS: [&str; 4] = [
    keys::OVERFLOW_TO,
    keys::OVERFLOW_AFTER,
    keys::OVERFLOW_LIMIT,
    keys::OVERFLOW_RETURN,
];

#[derive(Clone, Debug, PartialEq)]
pub struct OverflowPolicy {
    /// The providers to try, in order. Empty means all of the operator's.
    pub providers: Vec<String>,
    /// How long a pod waits at home first.
    pub wait: Duration,
    /// The most that the granted pods may request together.
    pub limit: Amounts,
    /// Whether replicas move home when there is room.
    pub returns: bool,
}

impl OverflowPolicy {
    /// `None` if the Namespace has not opted in. An error begins with the key that is wrong.
    pub fn read(namespace: &Namespace) -> Option<Result<Self, String>> {
        let key = keys::OVERFLOW;
        let Some(label) = namespace.labels().get(key) else {
            let is_misplaced = namespace.annotations().contains_key(key);
            return is_misplaced
                .then(|| Err(format!("{key}: this is an annotation; make it a label")));
        };
        match label.to_lowercase().as_str() {
            "enabled" => Some(Self::from_annotations(namespace)),
            "disabled" => None,
            _ => Some(Err(format!(
                "{key}: {label:?} is neither enabled nor disabled"
            ))),
        }
    }

    fn from_annotations(namespace: &Namespace) -> Result<Self, String> {
        // A limit that is misspelt, or written as a label, would otherwise be no limit.
        if let Some(key) = namespace.labels().keys().find(|key| is_setting(key)) {
            return Err(format!("{key}: this is a label; make it an annotation"));
        }
        let mut policy = Self {
            providers: Vec::new(),
            wait: DEFAULT_WAIT,
            limit: Amounts::new(),
            returns: false,
        };
        let settings = namespace.annotations().iter();
        for (key, text) in settings.filter(|(key, _)| is_setting(key)) {
            policy
                .set(key, text.trim_start_matches('\u{feff}'))
                .map_err(|error| format!("{key}: {error}"))?;
        }
        Ok(policy)
    }

    fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        match key {
            keys::OVERFLOW_TO => self.providers = providers(text)?,
            keys::OVERFLOW_AFTER if text.trim() == "0" => self.wait = Duration::ZERO,
            keys::OVERFLOW_AFTER => self.wait = duration::duration(text)?,
            keys::OVERFLOW_LIMIT => self.limit = limit(text)?,
            keys::OVERFLOW_RETURN => self.returns = switch(text)?,
            _ => return Err(format!("no such annotation; use {}", KEYS.join(", "))),
        }
        Ok(())
    }

    /// Holds the policy to the providers that the operator has listed, which are also its default.
    pub fn among(mut self, listed: &[String]) -> Result<Self, String> {
        if let Some(name) = self.providers.iter().find(|name| !listed.contains(name)) {
            return Err(format!("{}: {}", not_listed(name), listed.join(", ")));
        }
        if self.providers.is_empty() {
            self.providers = listed.to_vec();
        }
        Ok(self)
    }

    /// The entry of the limit that a pod with these requests would pass, such as `cpu=64`.
    pub fn limit_passed_by(&self, used: &Amounts, requests: &Amounts) -> Option<String> {
        self.limit.iter().find_map(|(resource, limit)| {
            let wanted = *requests.get(resource)?;
            let total = used.get(resource).copied().unwrap_or_default() + wanted;
            (wanted.millis() > 0 && total > *limit).then(|| format!("{resource}={limit}"))
        })
    }
}

/// How the error begins for a provider that the operator has not listed.
pub fn not_listed(provider: &str) -> String {
    let key = keys::OVERFLOW_TO;
    format!(
        "{key}: {} is not among the operator's overflow providers",
        quoted(provider)
    )
}

fn is_setting(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    key.starts_with(keys::OVERFLOW) && key != keys::OVERFLOW
}

fn quoted(text: &str) -> String {
    format!("{:?}", one_line(clip(text, 100)))
}

/// The items of a list, which commas or line breaks separate.
fn items(text: &str) -> impl Iterator<Item = &str> {
    let items = text.split([',', '\n']).map(str::trim);
    items.filter(|item| !item.is_empty())
}

fn providers(text: &str) -> Result<Vec<String>, String> {
    let mut seen = std::collections::HashSet::new();
    let names = items(text).flat_map(str::split_whitespace);
    let names: Vec<_> = names
        .filter(|name| seen.insert(*name))
        .map(str::to_owned)
        .collect();
    if names.is_empty() {
        return Err("it names no provider; remove it to use all of the operator's".to_owned());
    }
    Ok(names)
}

fn limit(text: &str) -> Result<Amounts, String> {
    const FORM: &str = "write a limit as pods=20,cpu=64";
    let mut limit = Amounts::new();
    for item in items(text) {
        let Some((name, quantity)) = item.split_once('=') else {
            return Err(format!("{} has no '='; {FORM}", quoted(item)));
        };
        let resource = resource(name.trim())?;
        let amount: Amount = quantity
            .parse()
            .map_err(|error| format!("{resource}: {error}"))?;
        if limit.insert(resource.clone(), amount).is_some() {
            return Err(format!("it has {resource} twice"));
        }
        if limit.len() > MAX_LIMITED_RESOURCES {
            return Err(format!(
                "it has more than {MAX_LIMITED_RESOURCES} resources"
            ));
        }
    }
    if limit.is_empty() {
        return Err(format!("it is empty; {FORM}, or remove it to have none"));
    }
    Ok(limit)
}

/// A resource's name, which may also be written as in a ResourceQuota.
fn resource(written: &str) -> Result<String, String> {
    let name = written.strip_prefix("requests.").unwrap_or(written);
    let lower_case = name.to_lowercase();
    match lower_case.as_str() {
        "pods" | "cpu" | "memory" | "ephemeral-storage" => return Ok(lower_case),
        "count/pods" => return Ok("pods".to_owned()),
        _ => {}
    }
    let is_named_by_nodes = name.contains('/') || name.starts_with("hugepages-");
    if is_named_by_nodes && is_label_key(name) && !name.starts_with("limits.") {
        return Ok(name.to_owned());
    }
    Err(format!(
        "{} is not a resource that pods request, such as pods, cpu, memory or nvidia.com/gpu",
        quoted(written)
    ))
}

fn switch(text: &str) -> Result<bool, String> {
    match text.trim().to_lowercase().as_str() {
        "true" => Ok(true),
        "false" => Ok(false),
        _ => Err(format!("{} is neither true nor false", quoted(text))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(labels: Value, annotations: Value) -> Option<Result<OverflowPolicy, String>> {
        let namespace = json!({"metadata": {"labels": labels, "annotations": annotations}});
        let policy = OverflowPolicy::read(&serde_json::from_value(namespace).unwrap())?;
        Some(policy.and_then(|policy| policy.among(&["a".into(), "b".into()])))
    }

    fn enabled(annotations: Value) -> Result<OverflowPolicy, String> {
        read(json!({keys::OVERFLOW: "enabled"}), annotations).unwrap()
    }

    #[test]
    fn the_label_alone_means_every_provider_after_ten_seconds() {
        let expected = OverflowPolicy {
            providers: vec!["a".into(), "b".into()],
            wait: Duration::from_secs(10),
            limit: Amounts::new(),
            returns: false,
        };
        assert_eq!(enabled(json!({})), Ok(expected));
        assert_eq!(read(json!({}), json!({keys::OVERFLOW_TO: "a"})), None);
        assert_eq!(read(json!({keys::OVERFLOW: "disabled"}), json!({})), None);
    }

    #[test]
    fn annotations_are_read_as_people_type_them() {
        let policy = enabled(json!({
            keys::OVERFLOW_TO: " b, a b,\r\n",
            keys::OVERFLOW_AFTER: "0",
            keys::OVERFLOW_LIMIT: "Pods = 20, requests.cpu=500m\r\nnvidia.com/gpu=8,",
            keys::OVERFLOW_RETURN: "True\n",
        }))
        .unwrap();
        assert_eq!(policy.providers, ["b", "a"]);
        assert!(policy.wait.is_zero() && policy.returns);
        let limit = policy
            .limit
            .iter()
            .map(|(name, most)| format!("{name}={most}"));
        assert!(limit.eq(["cpu=500m", "nvidia.com/gpu=8", "pods=20"]));
    }

    #[test]
    fn a_mistake_is_named_with_its_key() {
        for (key, text, words) in [
            (keys::OVERFLOW_TO, "a,c", "\"c\" is not among"),
            (keys::OVERFLOW_TO, " ", "names no provider"),
            (keys::OVERFLOW_AFTER, "10", "30s or 5m"),
            (keys::OVERFLOW_LIMIT, "20", "has no '='"),
            (keys::OVERFLOW_LIMIT, "", "empty"),
            (keys::OVERFLOW_LIMIT, "cpus=4", "not a resource"),
            (keys::OVERFLOW_LIMIT, "limits.cpu=4", "not a resource"),
            (keys::OVERFLOW_LIMIT, "cpu=-1", "not a quantity"),
            (keys::OVERFLOW_LIMIT, "memory=8GB", "not a quantity"),
            (keys::OVERFLOW_LIMIT, "cpu=1,cpu=2", "twice"),
            (keys::OVERFLOW_RETURN, "yes", "neither"),
            (
                "farnode.dev/overflow-limits",
                "pods=1",
                "no such annotation",
            ),
        ] {
            let error = enabled(json!({key: text})).unwrap_err();
            assert!(error.starts_with(key) && error.contains(words), "{error}");
        }
        let misplaced = read(json!({}), json!({keys::OVERFLOW: "enabled"}));
        assert!(misplaced.unwrap().unwrap_err().contains("make it a label"));
        for labels in [
            json!({keys::OVERFLOW: "true"}),
            json!({keys::OVERFLOW: "enabled", keys::OVERFLOW_TO: "a"}),
        ] {
            assert!(read(labels, json!({})).unwrap().is_err());
        }
    }
}
