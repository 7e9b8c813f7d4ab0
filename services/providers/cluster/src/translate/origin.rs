//! How everything that we make in the remote is named and marked.
//!
//! These names and marks are a stored format. If one changes, the objects that an earlier release
//! made are no longer found.

use std::{collections::BTreeMap, fmt};

use farnode_core::{digest, keys, names::is_dns_subdomain, text::clip};
use farnode_proto::object::{Key, Kind};
use farnode_provider_kit::Status;
use farnode_rules::raw::RawObject;

/// The key of every label and annotation that marks an object as ours begins with this.
pub const MARK_PREFIX: &str = "farnode.dev/origin";

/// Label: the provider's `--node`.
pub const PROVIDER_LABEL: &str = "farnode.dev/origin-provider";
/// Label: the original's namespace.
pub const NAMESPACE_LABEL: &str = "farnode.dev/origin-namespace";
/// Label: the original's UID.
pub const UID_LABEL: &str = "farnode.dev/origin-uid";

/// Annotation of a pod: its name at home.
pub const NAME_ANNOTATION: &str = "farnode.dev/origin-name";
/// Annotation of a pod: its node at home.
pub const NODE_ANNOTATION: &str = "farnode.dev/origin-node";
/// Annotation of a pod: its ServiceAccount at home.
pub const ACCOUNT_ANNOTATION: &str = "farnode.dev/origin-service-account";
/// Annotation: what the provider remembers of the object, as an `OriginRecord`.
pub const RECORD_ANNOTATION: &str = "farnode.dev/origin";

/// The length of a DNS label, which bounds namespaces and the names that we make.
const MAX_NAME_BYTES: usize = 63;

/// An object's namespace and name in the remote.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RemoteName {
    pub namespace: String,
    pub name: String,
}

impl RemoteName {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    pub fn of(object: &RawObject) -> Self {
        Self::new(&object.namespace, &object.name)
    }
}

impl fmt::Display for RemoteName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

pub fn is_namespace(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES && !name.contains('.') && is_dns_subdomain(name)
}

/// `NAME-SUFFIX`, with the name cut so that the whole has at most 63 bytes.
pub fn with_suffix(name: &str, suffix: &str) -> String {
    let room = MAX_NAME_BYTES - "-".len() - suffix.len();
    let name = clip(name, room).trim_end_matches(['-', '.']);
    format!("{name}-{suffix}")
}

/// Where our copies come from: one provider of one home cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct CopyOrigin {
    /// The home cluster's ID.
    pub cluster: String,
    /// The provider's `--node`.
    pub provider: String,
    pub namespace_template: String,
}

impl CopyOrigin {
    /// The labels that make an object ours.
    pub fn labels(&self) -> BTreeMap<String, String> {
        BTreeMap::from([
            (keys::ORIGIN_CLUSTER.to_owned(), self.cluster.clone()),
            (PROVIDER_LABEL.to_owned(), self.provider.clone()),
        ])
    }

    /// Our labels, and those that name the original at home.
    pub fn labels_for(&self, home_namespace: &str, home_uid: &str) -> BTreeMap<String, String> {
        let mut labels = self.labels();
        labels.insert(NAMESPACE_LABEL.to_owned(), home_namespace.to_owned());
        labels.insert(UID_LABEL.to_owned(), home_uid.to_owned());
        labels
    }

    /// The label selector of our objects.
    pub fn selector(&self) -> String {
        format!(
            "{}={},{PROVIDER_LABEL}={}",
            keys::ORIGIN_CLUSTER,
            self.cluster,
            self.provider
        )
    }

    /// Whether an object with these labels is ours.
    pub fn owns(&self, labels: &BTreeMap<String, String>) -> bool {
        labels.get(keys::ORIGIN_CLUSTER) == Some(&self.cluster)
            && labels.get(PROVIDER_LABEL) == Some(&self.provider)
    }

    /// The remote namespace for a home one. Fails if the template gives one that we may not use.
    pub fn namespace(&self, home_namespace: &str) -> Result<String, Status> {
        let name = self
            .namespace_template
            .replace("{cluster}", clip(&self.cluster, 8))
            .replace("{namespace}", home_namespace);
        if name.starts_with("kube-") || !is_namespace(&name) {
            return Err(Status::invalid_argument(format!(
                "its remote namespace would be {name:?}: a remote namespace has at most 63 \
                 letters, digits or '-', and never begins with kube-. See --namespace-template"
            )));
        }
        Ok(name)
    }

    /// A pod's name is the same for every attempt, which keeps it from being created twice.
    pub fn pod_name(&self, home_name: &str, home_uid: &str) -> String {
        self.unique_name(home_name, home_uid)
    }

    /// The name of the Secret that holds a pod's tokens.
    pub fn token_secret_name(&self, home_uid: &str) -> String {
        self.unique_name("farnode-token", home_uid)
    }

    /// The name of the Secret with the variables that lead a pod to home's API server.
    pub fn variable_secret_name(&self, home_uid: &str) -> String {
        self.unique_name("farnode-env", home_uid)
    }

    /// The name of the ServiceAccount, with no rights and no token, that our pods run as.
    pub fn account_name(&self) -> String {
        self.unique_name("farnode", "")
    }

    /// The name of an object's copy. A Service keeps its own, since its clients know it by that.
    pub fn object_name(&self, key: &Key) -> String {
        if key.kind == Kind::Service {
            key.name.clone()
        } else {
            self.unique_name(&key.name, &key.to_string())
        }
    }

    /// Where an object's copy belongs. Fails as [`Self::namespace`] does.
    pub fn remote_name(&self, key: &Key) -> Result<RemoteName, Status> {
        let namespace = self.namespace(&key.namespace)?;
        Ok(RemoteName::new(namespace, self.object_name(key)))
    }

    /// The name with a suffix that differs for every origin and identity.
    fn unique_name(&self, name: &str, identity: &str) -> String {
        let digest = digest(format!("{}/{}/{identity}", self.cluster, self.provider));
        with_suffix(name, &digest[..10])
    }
}

#[cfg(test)]
pub fn example(cluster: &str) -> CopyOrigin {
    CopyOrigin {
        cluster: cluster.into(),
        provider: "far".into(),
        namespace_template: "{namespace}".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_valid_and_differ_by_origin() {
        let key = Key::new(Kind::Secret, "ns", &format!("{}.b", "a".repeat(51)));
        let name = example("1").object_name(&key);
        assert_ne!(name, example("2").object_name(&key));
        assert!(name.len() <= 63 && is_dns_subdomain(&name), "{name}");

        assert!(example("1").namespace("kube-system").is_err());
        let prefixed = CopyOrigin {
            namespace_template: "{cluster}-{namespace}".into(),
            ..example("0123456789")
        };
        assert_eq!(
            prefixed.namespace("kube-system").unwrap(),
            "01234567-kube-system"
        );
        assert!(prefixed.namespace(&"n".repeat(60)).is_err());
    }

    /// If this fails, objects that an earlier release made are no longer found.
    #[test]
    fn version_1_names_stay_as_they_are() {
        let origin = example("c");
        assert_eq!(origin.pod_name("web-0", "u"), "web-0-211e61e1bd");
        assert_eq!(
            origin.object_name(&Key::claim("ns", "data", "u")),
            "data-afd45bd44b"
        );
    }
}
