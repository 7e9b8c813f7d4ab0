//! How all that we make in the remote is named and marked. These marks are a stored format: never rename one.

use std::collections::BTreeMap;

use farnode_kube::{digest, keys, names::is_dns_subdomain};
use farnode_proto::{
    object::{Key, Kind},
    provider::Revision,
    time::{from_timestamp, to_timestamp},
};
use farnode_provider_kit::Status;
use farnode_server::text::clip;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Labels: the provider's `--node`, and the original's namespace and UID.
pub const PROVIDER: &str = "farnode.dev/origin-provider";
pub const NAMESPACE: &str = "farnode.dev/origin-namespace";
pub const UID: &str = "farnode.dev/origin-uid";

/// Annotations of a pod, which its downward API reads in place of its own fields.
pub const NAME: &str = "farnode.dev/origin-name";
pub const NODE: &str = "farnode.dev/origin-node";
pub const ACCOUNT: &str = "farnode.dev/origin-service-account";

/// Annotation: a [`Record`].
pub const RECORD: &str = "farnode.dev/origin";

/// A remote object's namespace and name.
pub type Place = (String, String);

pub fn is_namespace(name: &str) -> bool {
    name.len() <= 63 && !name.contains('.') && is_dns_subdomain(name)
}

/// The name, cut so that it has at most 63 bytes with the suffix.
pub fn with_suffix(name: &str, suffix: &str) -> String {
    format!(
        "{}-{suffix}",
        clip(name, 62 - suffix.len()).trim_end_matches(['-', '.'])
    )
}

/// One provider of one home cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub cluster: String,
    pub provider: String,
    pub namespace_template: String,
}

impl Origin {
    pub fn labels(&self) -> BTreeMap<String, String> {
        [
            (keys::ORIGIN_CLUSTER, &self.cluster),
            (PROVIDER, &self.provider),
        ]
        .map(|(key, value)| (key.to_owned(), value.clone()))
        .into()
    }

    pub fn labels_for(&self, namespace: &str, uid: &str) -> BTreeMap<String, String> {
        self.labels()
            .into_iter()
            .chain(
                [(NAMESPACE, namespace), (UID, uid)]
                    .map(|(key, value)| (key.to_owned(), value.to_owned())),
            )
            .collect()
    }

    pub fn selector(&self) -> String {
        format!(
            "{}={},{PROVIDER}={}",
            keys::ORIGIN_CLUSTER,
            self.cluster,
            self.provider
        )
    }

    pub fn owns(&self, labels: &BTreeMap<String, String>) -> bool {
        labels.get(keys::ORIGIN_CLUSTER) == Some(&self.cluster)
            && labels.get(PROVIDER) == Some(&self.provider)
    }

    pub fn namespace(&self, home: &str) -> Result<String, Status> {
        let name = self
            .namespace_template
            .replace("{cluster}", clip(&self.cluster, 8))
            .replace("{namespace}", home);
        if name.starts_with("kube-") || !is_namespace(&name) {
            let rule = "a remote namespace has at most 63 letters, digits or '-', and never begins with kube-";
            return Err(Status::invalid_argument(format!(
                "its remote namespace would be {name:?}: {rule}. See --namespace-template"
            )));
        }
        Ok(name)
    }

    fn unique(&self, name: &str, identity: &str) -> String {
        with_suffix(
            name,
            &digest(format!("{}/{}/{identity}", self.cluster, self.provider))[..10],
        )
    }

    /// The same for every attempt, which is what keeps a pod from being created twice.
    pub fn pod_name(&self, name: &str, uid: &str) -> String {
        self.unique(name, uid)
    }

    pub fn token_secret(&self, uid: &str) -> String {
        self.unique("farnode-token", uid)
    }

    pub fn account(&self) -> String {
        self.unique("farnode", "")
    }

    /// A Service keeps its name, which is what its clients know it by.
    pub fn object_name(&self, key: &Key) -> String {
        if key.kind == Kind::Service {
            key.name.clone()
        } else {
            self.unique(&key.name, &key.to_string())
        }
    }
}

/// What a remote object remembers for us.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    pub version: u32,
    /// sync's digest of the original.
    pub digest: String,
    /// Of a copy that sync asked for.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// Of the content as we wrote it, to tell whether somebody has changed it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fingerprint: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodRecord>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodRecord {
    pub revision: u64,
    pub earlier_restarts: BTreeMap<String, u32>,
    pub tokens_renew_at: Option<Timestamp>,
    pub has_tokens: bool,
    /// The UID of its controller at home.
    pub controller: Option<String>,
    /// What we copied, as against what the remote's controllers have added or rewritten.
    pub labels: Vec<String>,
    pub annotations: Vec<String>,
    pub images: BTreeMap<String, String>,
}

impl Record {
    pub const VERSION: u32 = 1;

    pub fn new(digest: &str) -> Self {
        Self {
            version: Self::VERSION,
            digest: digest.to_owned(),
            ..Default::default()
        }
    }

    pub fn of_pod(revision: &Revision, rest: PodRecord) -> Self {
        let (earlier_restarts, tokens_renew_at) = (
            revision.earlier_restarts.clone(),
            to_timestamp(revision.tokens_renew_at),
        );
        Self {
            pod: Some(PodRecord {
                revision: revision.number,
                earlier_restarts,
                tokens_renew_at,
                ..rest
            }),
            ..Self::new(&revision.digest)
        }
    }

    /// One that is damaged, or of a version that we do not know, reads as blank, which has sync send the original again.
    pub fn read(annotation: Option<&str>) -> Self {
        let record = annotation.and_then(|json| serde_json::from_str::<Self>(json).ok());
        record
            .filter(|record| record.version == Self::VERSION)
            .unwrap_or_default()
    }

    pub fn text(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn revision(&self) -> Revision {
        let pod = self.pod.clone().unwrap_or_default();
        let tokens_renew_at = pod.tokens_renew_at.map(from_timestamp);
        Revision {
            number: pod.revision,
            digest: self.digest.clone(),
            earlier_restarts: pod.earlier_restarts,
            tokens_renew_at,
        }
    }
}

#[cfg(test)]
pub fn example(cluster: &str) -> Origin {
    Origin {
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
        let [one, other] = ["1", "2"].map(|cluster| example(cluster).object_name(&key));
        assert!(
            one != other && one.len() <= 63 && is_dns_subdomain(&one),
            "{one}"
        );
        assert!(example("1").namespace("kube-system").is_err());
        let prefixed = Origin {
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
    fn version_1_names_and_records_stay_as_they_are() {
        let origin = example("c");
        assert_eq!(origin.pod_name("web-0", "u"), "web-0-211e61e1bd");
        assert_eq!(
            origin.object_name(&Key::claim("ns", "data", "u")),
            "data-afd45bd44b"
        );
        let stored = r#"{"version":1,"digest":"d","pod":{"revision":3,"earlierRestarts":{"c":2},"tokensRenewAt":"2030-01-01T00:00:00Z",
            "hasTokens":true,"controller":"o","labels":["app"],"annotations":[],"images":{"c":"i"}}}"#;
        let record = Record::read(Some(stored));
        assert_eq!(
            serde_json::json!(record),
            serde_json::from_str::<serde_json::Value>(stored).unwrap()
        );
        assert_eq!(record.revision().number, 3);
    }
}
