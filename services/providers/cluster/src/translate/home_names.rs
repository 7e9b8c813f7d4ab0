//! The remote's messages name our copies of ConfigMaps and Secrets, which a pod's owner has never
//! heard of.

use std::collections::BTreeMap;

use farnode_core::keys;
use farnode_proto::object::{Key, Kind};

use super::origin::{CopyOrigin, NAMESPACE_LABEL, PROVIDER_LABEL};

/// The message about the pod with these labels, with each such copy's name replaced by its
/// original's. A name that was cut to make the copy's stays as it is.
pub fn with_home_names(message: &str, pod_labels: &BTreeMap<String, String>) -> String {
    let label = |key: &str| pod_labels.get(key).cloned().unwrap_or_default();
    let origin = CopyOrigin {
        cluster: label(keys::ORIGIN_CLUSTER),
        provider: label(PROVIDER_LABEL),
        namespace_template: String::new(),
    };
    let namespace = label(NAMESPACE_LABEL);
    let is_copy_of = |word: &str, original: &str| {
        let keys = [Kind::ConfigMap, Kind::Secret].map(|kind| Key::new(kind, &namespace, original));
        keys.iter().any(|key| origin.object_name(key) == word)
    };

    let is_separator = |c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c);
    let mut restored = String::new();
    for piece in message.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        match word.rsplit_once('-') {
            Some((original, _)) if is_copy_of(word, original) => restored.push_str(original),
            _ => restored.push_str(word),
        }
        restored.push_str(&piece[word.len()..]);
    }
    restored
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::translate::origin::example;

    #[test]
    fn only_the_names_of_our_copies_lose_their_suffix() {
        let origin = example("c");
        let copy = origin.object_name(&Key::new(Kind::Secret, "ns", "db-login"));
        let message = format!("secret \"{copy}\" € other-0123456789 in ns/{copy}");
        assert_eq!(
            with_home_names(&message, &origin.labels_for("ns", "u")),
            "secret \"db-login\" € other-0123456789 in ns/db-login"
        );
    }
}
