//! The keys by which ObjectProvider names the objects that a provider gets copies of.

use std::{fmt, str::FromStr};

use crate::provider::Capability;

/// A kind of object that a provider can get copies of. It is displayed as Kubernetes spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// A ConfigMap that a pod names.
    ConfigMap,
    /// A Secret that a pod names.
    Secret,
    /// A Service in a pod's namespace.
    Service,
    /// The endpoints of such a Service.
    EndpointSlice,
    /// A claim whose storage the provider supplies.
    PersistentVolumeClaim,
    /// A NetworkPolicy that selects a pod.
    NetworkPolicy,
    /// A disruption budget that selects a pod.
    PodDisruptionBudget,
}

impl Kind {
    /// The kinds that pods use. [`Kind::every`] adds those that select pods.
    pub const ALL: [Self; 5] = [
        Self::ConfigMap,
        Self::Secret,
        Self::Service,
        Self::EndpointSlice,
        Self::PersistentVolumeClaim,
    ];

    /// The *policies*: the kinds that select pods, and restrict what may be done to them.
    pub const POLICIES: [Self; 2] = [Self::NetworkPolicy, Self::PodDisruptionBudget];

    /// Every kind.
    pub fn every() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().chain(Self::POLICIES)
    }

    /// Whether it is among [`Kind::POLICIES`].
    pub fn is_policy(self) -> bool {
        Self::POLICIES.contains(&self)
    }

    /// The capability that a provider must have to be sent this kind.
    pub fn capability(self) -> Capability {
        match self {
            Self::ConfigMap => Capability::ConfigMaps,
            Self::Secret => Capability::Secrets,
            Self::Service | Self::EndpointSlice => Capability::Services,
            Self::PersistentVolumeClaim => Capability::Claims,
            Self::NetworkPolicy => Capability::NetworkPolicies,
            Self::PodDisruptionBudget => Capability::DisruptionBudgets,
        }
    }

    /// The `apiVersion` in the JSON of such an object.
    pub fn api_version(self) -> &'static str {
        match self {
            Self::ConfigMap | Self::Secret | Self::Service | Self::PersistentVolumeClaim => "v1",
            Self::EndpointSlice => "discovery.k8s.io/v1",
            Self::NetworkPolicy => "networking.k8s.io/v1",
            Self::PodDisruptionBudget => "policy/v1",
        }
    }

    /// A released method. `farnode_kube::paths::collection` has taken its place.
    #[doc(hidden)]
    pub fn path(self, namespace: Option<&str>) -> String {
        let (root, plural) = match self {
            Self::ConfigMap => ("api", "configmaps"),
            Self::Secret => ("api", "secrets"),
            Self::Service => ("api", "services"),
            Self::EndpointSlice => ("apis", "endpointslices"),
            Self::PersistentVolumeClaim => ("api", "persistentvolumeclaims"),
            Self::NetworkPolicy => ("apis", "networkpolicies"),
            Self::PodDisruptionBudget => ("apis", "poddisruptionbudgets"),
        };
        let version = self.api_version();
        match namespace {
            Some(namespace) => format!("/{root}/{version}/namespaces/{namespace}/{plural}"),
            None => format!("/{root}/{version}/{plural}"),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Names one object. As text it is `KIND/NAMESPACE/NAME`, followed by `/UID` for a claim.
///
/// Every part of a key that was parsed is safe to put into the path of a request or a file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    /// The object's kind.
    pub kind: Kind,
    /// Its namespace in the cluster that farnode serves.
    pub namespace: String,
    /// Its name in that cluster.
    pub name: String,
    /// A claim's UID, so that a new claim never gets the data of an old one with its name. It is
    /// empty for other kinds.
    pub uid: String,
}

impl Key {
    /// The key of any object but a claim. The parts are not checked.
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        Self {
            kind,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            uid: String::new(),
        }
    }

    /// The key of a claim. The parts are not checked.
    pub fn claim(namespace: &str, name: &str, uid: &str) -> Self {
        Self {
            uid: uid.to_owned(),
            ..Self::new(Kind::PersistentVolumeClaim, namespace, name)
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.kind, self.namespace, self.name)?;
        if !self.uid.is_empty() {
            write!(f, "/{}", self.uid)?;
        }
        Ok(())
    }
}

impl FromStr for Key {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SYNTAX: &str = "a key is KIND/NAMESPACE/NAME, and a claim's ends in /UID";

        let parts: Vec<_> = text.split('/').collect();
        if !parts.iter().all(|part| is_safe_in_path(part)) {
            return Err(SYNTAX);
        }
        let kind = Kind::every()
            .find(|kind| parts[0] == kind.to_string())
            .ok_or(SYNTAX)?;
        let is_claim = kind == Kind::PersistentVolumeClaim;
        match parts[1..] {
            [namespace, name, uid] if is_claim => Ok(Self::claim(namespace, name, uid)),
            [namespace, name] if !is_claim => Ok(Self::new(kind, namespace, name)),
            _ => Err(SYNTAX),
        }
    }
}

fn is_safe_in_path(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.len() <= 253
        && part
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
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
