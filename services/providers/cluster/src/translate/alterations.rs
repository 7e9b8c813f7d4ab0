//! What the remote has made of a spec that we sent it. Its API server drops the fields that it does
//! not know or whose feature gates are off, and its admission may change or add anything.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::json::{items, text};

/// How many paths of each sort a message names.
const MAX_PATHS: usize = 8;

/// Paths only, since a value may be a secret.
#[derive(Default)]
struct SpecAlterations {
    dropped: Vec<String>,
    changed: Vec<String>,
}

/// The reason of the Event that holds a description.
pub const REASON: &str = "RemoteAlteredPod";

/// Says how the stored spec of a new pod differs from the one that was sent. Of additions, only
/// containers and resources count, since the API server adds defaults to every pod.
pub fn describe_new_pod(sent: &Value, stored: &Value) -> Option<String> {
    describe(sent, stored, additions(sent, stored))
}

/// Says what the stored spec lacks of a patch to it.
pub fn describe_patch(sent: &Value, stored: &Value) -> Option<String> {
    describe(sent, stored, Vec::new())
}

fn describe(sent: &Value, stored: &Value, added: Vec<String>) -> Option<String> {
    let mut found = SpecAlterations::default();
    found.compare("", sent, stored);

    let sorts = [
        ("dropped", found.dropped),
        ("changed", found.changed),
        ("added", added),
    ];
    let mut parts = Vec::new();
    for (verb, mut paths) in sorts {
        if paths.len() > MAX_PATHS {
            let more = paths.split_off(MAX_PATHS).len();
            paths.push(format!("and {more} more"));
        }
        if !paths.is_empty() {
            parts.push(format!("{verb} {}", paths.join(", ")));
        }
    }
    (!parts.is_empty()).then(|| format!("the remote cluster has {}", parts.join("; ")))
}

fn additions(sent: &Value, stored: &Value) -> Vec<String> {
    let mut added = Vec::new();
    for list in ["initContainers", "containers"] {
        let by_name: HashMap<_, _> = items(&sent[list]).map(|one| (identity(one), one)).collect();
        for container in items(&stored[list]) {
            let path = format!("{list}[{}]", text(&container["name"]));
            let Some(own) = by_name.get(&identity(container)) else {
                added.push(path);
                continue;
            };
            for field in ["requests", "limits"] {
                let quantities = container["resources"][field]
                    .as_object()
                    .into_iter()
                    .flatten();
                let new = quantities.filter(|(name, _)| own["resources"][field][name].is_null());
                added.extend(new.map(|(name, _)| format!("{path}.resources.{field}.{name}")));
            }
        }
    }
    added
}

impl SpecAlterations {
    fn compare(&mut self, path: &str, sent: &Value, stored: &Value) {
        if sent == stored || is_blank(sent) {
            return;
        }
        match (sent, stored) {
            (_, Value::Null) => self.dropped.push(path.to_owned()),
            (Value::Object(fields), Value::Object(_)) => {
                let separator = if path.is_empty() { "" } else { "." };
                for (field, value) in fields {
                    self.compare(&format!("{path}{separator}{field}"), value, &stored[field]);
                }
            }
            (Value::Array(sent), Value::Array(stored)) => self.compare_lists(path, sent, stored),
            _ => self.changed.push(path.to_owned()),
        }
    }

    /// An entry that has a name is found by that, wherever a webhook has put its own entries.
    fn compare_lists(&mut self, path: &str, sent: &[Value], stored: &[Value]) {
        let unchanged: HashSet<_> = stored.iter().collect();
        let by_name: HashMap<_, _> = stored.iter().map(|one| (identity(one), one)).collect();
        for (index, entry) in sent.iter().enumerate() {
            if unchanged.contains(entry) {
                continue;
            }
            let (label, counterpart) = match identity(entry) {
                Some(name) => (name.to_owned(), by_name.get(&Some(name)).copied()),
                None => (index.to_string(), stored.get(index)),
            };
            let counterpart = counterpart.unwrap_or(&Value::Null);
            self.compare(&format!("{path}[{label}]"), entry, counterpart);
        }
    }
}

/// What tells an entry from the others in its list. One volume can be mounted twice.
fn identity(entry: &Value) -> Option<&str> {
    entry["mountPath"].as_str().or(entry["name"].as_str())
}

/// Whether the API server may store the value as nothing at all.
fn is_blank(value: &Value) -> bool {
    value.is_null() || *value == "" || *value == json!([]) || *value == json!({})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent() -> Value {
        let container = json!({"name": "c", "image": "i", "env": [], "args": ["a"]});
        json!({"containers": [container], "hostUsers": false, "tolerations": [{"key": "k"}]})
    }

    #[test]
    fn defaults_and_blanks_are_no_alteration() {
        let container = json!({"name": "c", "image": "i", "args": ["a"], "resources": {}});
        let stored = json!({
            "containers": [container],
            "hostUsers": false,
            "priority": 0,
            "tolerations": [{"key": "theirs"}, {"key": "k"}],
        });
        assert_eq!(describe_new_pod(&sent(), &stored), None);
    }

    #[test]
    fn what_is_dropped_changed_or_added_is_named_without_its_value() {
        let limited = json!({"limits": {"cpu": "1"}});
        let container =
            json!({"name": "c", "image": "secret", "args": ["a"], "resources": limited});
        let stored = json!({
            "containers": [{"name": "proxy"}, container],
            "tolerations": [{"key": "k"}],
        });
        assert_eq!(
            describe_new_pod(&sent(), &stored).unwrap(),
            "the remote cluster has dropped hostUsers; changed containers[c].image; added \
             containers[proxy], containers[c].resources.limits.cpu"
        );
    }
}
