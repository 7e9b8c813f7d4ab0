//! Kubernetes' rules for names, and types that keep different names apart.

use std::{borrow::Borrow, fmt, ops::Deref, sync::Arc};

macro_rules! name_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Arc<str>);

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl Deref for $name {
            type Target = str;
            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

name_type!(
    /// The name of a Node.
    NodeName
);
name_type!(
    /// The UID of a pod.
    PodUid
);
name_type!(
    /// The name that a cluster knows a provider by.
    ProviderName
);

/// What a label key or value may hold, for error messages.
pub const LABEL_SYNTAX: &str =
    "at most 63 letters, digits, '-', '_' or '.', beginning and ending with a letter or digit";

/// Whether the text begins and ends with an alphanumeric character, and has only those and the
/// `punctuation` in between. Empty text is no word.
fn is_word(text: &str, is_alphanumeric: impl Fn(char) -> bool + Copy, punctuation: &str) -> bool {
    text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text
            .chars()
            .all(|c| is_alphanumeric(c) || punctuation.contains(c))
}

/// Whether the text can name an object such as a Node or a pod.
pub fn is_dns_subdomain(text: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= 253
        && text
            .split('.')
            .all(|part| is_word(part, is_alphanumeric, "-"))
}

/// Whether the text is valid as a namespace's name.
pub fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && !text.contains('.') && is_dns_subdomain(text)
}

/// Parses a flag that names a Node. The name must also be valid as the Node's host name label.
pub fn node_name(text: &str) -> Result<String, &'static str> {
    if is_dns_subdomain(text) && is_label_value(text) {
        Ok(text.to_owned())
    } else {
        Err("a node's name has at most 63 lower-case letters, digits, '-' or '.'")
    }
}

/// Whether the text can be the value of a label or a taint. Empty text can.
pub fn is_label_value(text: &str) -> bool {
    text.is_empty() || (text.len() <= 63 && is_word(text, |c| c.is_ascii_alphanumeric(), "-_."))
}

/// Whether the text can be the key of a label, an annotation or a taint.
pub fn is_label_key(text: &str) -> bool {
    let is_name = |name: &str| !name.is_empty() && is_label_value(name);
    match text.split_once('/') {
        Some((prefix, name)) => is_dns_subdomain(prefix) && is_name(name),
        None => is_name(text),
    }
}

/// Whether a key's prefix, the part before `/`, is the domain or one of its subdomains.
pub fn is_under(key: &str, domain: &str) -> bool {
    let prefix = key
        .split_once('/')
        .map_or("", |(prefix, _)| prefix)
        .to_ascii_lowercase();
    prefix
        .strip_suffix(domain)
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// A processor's architecture as Kubernetes and images name it, from the name in Rust or `uname`.
/// A name that is already Go's, or unknown, stays as it is.
pub fn go_architecture(name: &str) -> &str {
    match name {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "x86" => "386",
        "loongarch64" => "loong64",
        "powerpc64" if cfg!(target_endian = "little") => "ppc64le",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_follow_kubernetes_rules() {
        assert!(["a", "sim-0", "a.b-c"].into_iter().all(is_dns_subdomain));
        assert!(
            !["", "A", "a_b", "a..b", "-a", "../x", "a?b"]
                .into_iter()
                .any(is_dns_subdomain)
        );
        assert!(
            ["a", "A_b.c", "example.com/Key"]
                .into_iter()
                .all(is_label_key)
        );
        assert!(
            ![
                "",
                "a/",
                "/a",
                "a/b/c",
                "Example.com/a",
                "a b",
                &"x".repeat(64)
            ]
            .into_iter()
            .any(is_label_key)
        );
    }

    #[test]
    fn a_domain_covers_its_subdomains_only() {
        assert!(
            is_under("kubernetes.io/a", "kubernetes.io")
                && is_under("node.kubernetes.io/a", "kubernetes.io")
        );
        assert!(
            !is_under("notkubernetes.io/a", "kubernetes.io")
                && !is_under("kubernetes.io", "kubernetes.io")
        );
    }
}
