//! What the provider remembers of each remote object. It keeps no state of its own, so this is
//! stored in an annotation of the object, as JSON of version 1.

use std::collections::BTreeMap;

use farnode_proto::{
    provider::Revision,
    time::{from_timestamp, to_timestamp},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::origin::RECORD_ANNOTATION;

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OriginRecord {
    pub version: u32,
    /// sync's digest of the original. It is empty on a pod that lacks a part of its revision.
    pub digest: String,
    /// The original's key, if sync asked for this object. It is empty for a pod, for the Secret
    /// with a pod's tokens, and for our ServiceAccount.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// A digest of the content as we wrote it, to tell whether somebody has changed it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fingerprint: String,
    /// For a NetworkPolicy or a budget: how the copy is stricter than its original.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub warning: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodOrigin>,
}

/// The part of a record that only pods have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodOrigin {
    /// The number of the contract's [`Revision`]. The next two fields are that revision's too.
    pub revision: u64,
    pub earlier_restarts: BTreeMap<String, u32>,
    pub tokens_renew_at: Option<Timestamp>,
    /// Whether the pod needs a Secret with its tokens.
    pub has_tokens: bool,
    /// Whether it needs one with the variables that lead to home's API server.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_variables: bool,
    /// The UID of the pod's controller at home.
    pub controller: Option<String>,
    /// The keys of the labels that we copied, as against those that the remote has added.
    pub labels: Vec<String>,
    /// The keys of the annotations that we copied.
    pub annotations: Vec<String>,
    /// Each container's image as we sent it, before any webhook of the remote rewrote it.
    pub images: BTreeMap<String, String>,
    /// Likewise the resources that the copy was last given, by container, or under [`WHOLE_POD`].
    /// The records of an earlier release lack them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub resources: BTreeMap<String, RecordedResources>,
    /// The ephemeral containers that have ended without being added to the copy, and why.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub refused_containers: BTreeMap<String, String>,
}

/// What stands in place of a container's name for the resources of the pod as a whole.
pub const WHOLE_POD: &str = "";

/// Quantities by the resource's name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RecordedResources {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: BTreeMap<String, String>,
}

impl OriginRecord {
    pub fn new(digest: &str) -> Self {
        Self {
            version: VERSION,
            digest: digest.to_owned(),
            ..Default::default()
        }
    }

    /// The record of a pod at this revision. `rest` gives the fields that a revision lacks.
    pub fn for_pod(revision: &Revision, rest: PodOrigin) -> Self {
        let pod = PodOrigin {
            revision: revision.number,
            earlier_restarts: revision.earlier_restarts.clone(),
            tokens_renew_at: to_timestamp(revision.tokens_renew_at),
            ..rest
        };
        Self {
            pod: Some(pod),
            ..Self::new(&revision.digest)
        }
    }

    /// A record that is missing, damaged or of an unknown version reads as blank. Its digest then
    /// matches nothing, so sync sends the original again.
    pub fn parse(annotation: Option<&str>) -> Self {
        annotation
            .and_then(|json| serde_json::from_str::<Self>(json).ok())
            .filter(|record| record.version == VERSION)
            .unwrap_or_default()
    }

    /// The record that a remote pod carries.
    pub fn of(pod: &Pod) -> Self {
        Self::parse(pod.annotations().get(RECORD_ANNOTATION).map(String::as_str))
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Whether the object can be the copy of this key. A blank record rules nothing out.
    pub fn may_be_for(&self, key: &str) -> bool {
        self.key.is_empty() || self.key == key
    }

    /// The UID of the pod's controller at home.
    pub fn controller(&self) -> Option<&str> {
        self.pod.as_ref()?.controller.as_deref()
    }

    pub fn revision(&self) -> Revision {
        let pod = self.pod.clone().unwrap_or_default();
        Revision {
            number: pod.revision,
            digest: self.digest.clone(),
            earlier_restarts: pod.earlier_restarts,
            tokens_renew_at: pod.tokens_renew_at.map(from_timestamp),
            service_links: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// If this fails, the records that an earlier release wrote are no longer read.
    #[test]
    fn version_1_records_stay_as_they_are() {
        let stored = r#"{"version":1,"digest":"d","pod":{"revision":3,"earlierRestarts":{"c":2},
            "tokensRenewAt":"2030-01-01T00:00:00Z","hasTokens":true,"controller":"o",
            "labels":["app"],"annotations":[],"images":{"c":"i"}}}"#;
        let record = OriginRecord::parse(Some(stored));
        assert_eq!(
            json!(record),
            serde_json::from_str::<Value>(stored).unwrap()
        );
        assert_eq!(record.revision().number, 3);
    }
}
