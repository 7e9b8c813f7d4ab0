//! The keys of ObjectProvider.

use std::{fmt, str::FromStr};

use crate::provider::Capability;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    ConfigMap,
    Secret,
    Service,
    EndpointSlice,
    PersistentVolumeClaim,
}

impl Kind {
    pub const ALL: [Self; 5] = [
        Self::ConfigMap,
        Self::Secret,
        Self::Service,
        Self::EndpointSlice,
        Self::PersistentVolumeClaim,
    ];

    pub fn capability(self) -> Capability {
        match self {
            Self::ConfigMap => Capability::ConfigMaps,
            Self::Secret => Capability::Secrets,
            Self::Service | Self::EndpointSlice => Capability::Services,
            Self::PersistentVolumeClaim => Capability::Claims,
        }
    }

    pub fn api_version(self) -> &'static str {
        if self == Self::EndpointSlice {
            "discovery.k8s.io/v1"
        } else {
            "v1"
        }
    }

    /// The path of its collection, in one namespace or in all.
    pub fn path(self, namespace: Option<&str>) -> String {
        let root = if self == Self::EndpointSlice {
            "apis"
        } else {
            "api"
        };
        let scope = namespace
            .map(|namespace| format!("namespaces/{namespace}/"))
            .unwrap_or_default();
        format!(
            "/{root}/{}/{scope}{}s",
            self.api_version(),
            self.to_string().to_lowercase()
        )
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
    /// Empty for all but claims.
    pub uid: String,
}

impl Key {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        Self {
            kind,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            uid: String::new(),
        }
    }

    pub fn claim(namespace: &str, name: &str, uid: &str) -> Self {
        Self {
            uid: uid.to_owned(),
            ..Self::new(Kind::PersistentVolumeClaim, namespace, name)
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kind,
            namespace,
            name,
            uid,
        } = self;
        write!(
            f,
            "{kind}/{namespace}/{name}{}{uid}",
            if uid.is_empty() { "" } else { "/" }
        )
    }
}

impl FromStr for Key {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The parts go into the paths of requests.
        let plain = |part: &&str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.len() <= 253
                && part
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        };
        let parts: Vec<_> = text.split('/').collect();
        let kind = Kind::ALL
            .into_iter()
            .find(|kind| parts[0] == kind.to_string() && parts.iter().all(plain));
        match (kind, &parts[1..]) {
            (Some(Kind::PersistentVolumeClaim), [namespace, name, uid]) => {
                Ok(Self::claim(namespace, name, uid))
            }
            (Some(kind), [namespace, name]) if kind != Kind::PersistentVolumeClaim => {
                Ok(Self::new(kind, namespace, name))
            }
            _ => Err("a key is KIND/NAMESPACE/NAME, and a claim's ends in /UID"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_round_trip_and_cannot_leave_their_path() {
        for key in [
            Key::new(Kind::Secret, "a", "b.c"),
            Key::claim("a", "b", "1-2"),
        ] {
            assert_eq!(key.to_string().parse(), Ok(key));
        }
        for bad in [
            "",
            "Pod/a/b",
            "Secret/a",
            "Secret/a/b/c",
            "PersistentVolumeClaim/a/b",
            "Secret/../b",
            "Secret/a/b?c",
        ] {
            assert!(bad.parse::<Key>().is_err(), "{bad}");
        }
    }
}
