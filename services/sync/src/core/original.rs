//! An *original* is what a provider is sent of an object, in order to keep a copy of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use farnode_core::{keys, names::is_under, non_empty};
use farnode_proto::object::{Key, Kind};
use farnode_rules::pods::is_set_to;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{claim::VolumeClaim, copy_plan::WantedCopy, source::SourceContent};

/// The label of an EndpointSlice that names its Service.
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";

/// It has no `Debug`, since it may be a Secret.
#[derive(PartialEq)]
pub struct Original {
    pub uid: String,
    /// The provider echoes it, which shows whether its copy is current.
    pub digest: String,
    manifest: Value,
}

impl Original {
    pub(super) fn new(uid: &str, manifest: Value) -> Self {
        Self {
            uid: uid.to_owned(),
            digest: farnode_core::digest(format!("{uid}{manifest}")),
            manifest,
        }
    }

    pub fn of_source(kind: Kind, content: &SourceContent) -> Self {
        Self {
            uid: content.uid.clone(),
            digest: content.digest.clone(),
            manifest: content.manifest(kind),
        }
    }

    /// What the claim's user wrote, and nothing of its binding.
    pub fn of_claim(claim: &VolumeClaim) -> Self {
        let metadata = &claim.object.metadata;
        let spec = claim.object.spec.clone().unwrap_or_default();
        let manifest = json!({
            "metadata": {
                "labels": written_by_user(metadata.labels.as_ref()),
                "annotations": written_by_user(metadata.annotations.as_ref()),
            },
            "spec": {
                "accessModes": spec.access_modes,
                "resources": spec.resources,
                "storageClassName": spec.storage_class_name,
                "volumeMode": spec.volume_mode,
            },
        });
        Self::new(&claim.key.uid, manifest)
    }

    /// `None` for a Service or an EndpointSlice that is not shared. A slice loses the endpoints on
    /// the provider's own nodes, and is not shared if that leaves none.
    pub fn of_service_or_slice(
        kind: Kind,
        json: &str,
        is_providers_node: impl Fn(&str) -> bool,
    ) -> Option<Self> {
        let mut object: Value = serde_json::from_str(json).ok()?;
        let metadata = ObjectMeta::deserialize(object.get("metadata")?).ok()?;
        if !is_shared(&metadata) {
            return None;
        }

        let mut manifest = json!({"metadata": {"labels": metadata.labels}});
        if kind == Kind::Service {
            manifest["spec"] = object["spec"].take();
        } else {
            let Value::Array(mut endpoints) = object["endpoints"].take() else {
                return None;
            };
            endpoints.retain(|endpoint| {
                let node = endpoint["nodeName"].as_str();
                !node.is_some_and(&is_providers_node)
            });
            manifest["endpoints"] = non_empty(endpoints)?.into();
            manifest["addressType"] = object["addressType"].take();
            manifest["ports"] = object["ports"].take();
        }
        Some(Self::new(&metadata.uid?, manifest))
    }

    /// The whole manifest, with the kind and the name that the key gives.
    pub fn manifest_json(&self, key: &Key) -> String {
        let mut manifest = self.manifest.clone();
        manifest["apiVersion"] = json!(key.kind.api_version());
        manifest["kind"] = json!(key.kind.to_string());
        manifest["metadata"]["namespace"] = json!(key.namespace);
        manifest["metadata"]["name"] = json!(key.name);
        manifest.to_string()
    }

    /// The name of an EndpointSlice's Service.
    fn service_name(&self) -> &str {
        let label = &self.manifest["metadata"]["labels"][SERVICE_NAME];
        label.as_str().unwrap_or_default()
    }
}

fn written_by_user(entries: Option<&BTreeMap<String, String>>) -> BTreeMap<&String, &String> {
    let is_users = |key: &str| {
        let is_ours = key == keys::CLAIM_STATE || key == keys::PROVIDER;
        // The `app.kubernetes.io` labels are users', in spite of their domain.
        key.starts_with("app.") || !(is_ours || is_under(key, "kubernetes.io"))
    };
    let entries = entries.into_iter().flatten();
    entries.filter(|(key, _)| is_users(key)).collect()
}

fn is_shared(metadata: &ObjectMeta) -> bool {
    let is_api_server = metadata.namespace.as_deref() == Some("default")
        && metadata.name.as_deref() == Some("kubernetes");
    // A copy is never copied again, so that two clusters can each be the other's provider.
    let labels = metadata.labels.as_ref();
    let is_copy = labels.is_some_and(|labels| labels.contains_key(keys::ORIGIN_CLUSTER));
    let has_opted_out = is_set_to(metadata, keys::MIRROR, "false");
    !(is_api_server || is_copy || has_opted_out)
}

/// The originals of one namespace's Services and EndpointSlices.
#[derive(Default)]
pub struct SharedServices {
    loaded_kinds: BTreeSet<Kind>,
    originals: BTreeMap<Key, Arc<Original>>,
    /// The keys of the slices, by the name of their Service.
    slices: BTreeMap<String, BTreeSet<Key>>,
}

impl SharedServices {
    /// `None` is for an object that is gone, or is not shared.
    pub fn set(&mut self, key: &Key, original: Option<Original>) {
        if let Some(old) = self.originals.remove(key)
            && let Some(slices) = self.slices.get_mut(old.service_name())
        {
            slices.remove(key);
            if slices.is_empty() {
                self.slices.remove(old.service_name());
            }
        }
        let Some(original) = original else {
            return;
        };
        if key.kind == Kind::EndpointSlice {
            let service = original.service_name().to_owned();
            self.slices.entry(service).or_default().insert(key.clone());
        }
        self.originals.insert(key.clone(), original.into());
    }

    pub fn note_loaded(&mut self, kind: Kind) {
        self.loaded_kinds.insert(kind);
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.originals.keys()
    }

    pub fn slices_of(&self, service: &str) -> impl Iterator<Item = &Key> {
        self.slices.get(service).into_iter().flatten()
    }

    /// The key of a slice's Service. `None` for any other key.
    pub fn service_of(&self, key: &Key) -> Option<Key> {
        if key.kind != Kind::EndpointSlice {
            return None;
        }
        let name = self.originals.get(key)?.service_name();
        Some(Key::new(Kind::Service, &key.namespace, name))
    }

    /// A slice is shared only along with its Service.
    pub fn get(&self, key: &Key) -> Option<&Arc<Original>> {
        match self.service_of(key) {
            Some(service) if !self.originals.contains_key(&service) => None,
            _ => self.originals.get(key),
        }
    }

    pub fn wanted(&self, key: &Key) -> WantedCopy {
        let is_loaded = self.loaded_kinds.contains(&Kind::Service)
            && self.loaded_kinds.contains(&Kind::EndpointSlice);
        if !is_loaded {
            return WantedCopy::Unknown;
        }
        match self.get(key) {
            Some(original) => WantedCopy::Present(original.digest.clone()),
            None => WantedCopy::Absent,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_backends_at_home_of_shared_services_are_sent() {
        let sent = |kind, metadata: Value, nodes: &[&str]| {
            let endpoints: Vec<_> = nodes.iter().map(|node| json!({"nodeName": node})).collect();
            let object = json!({"metadata": metadata, "endpoints": endpoints}).to_string();
            Original::of_service_or_slice(kind, &object, |node| node == "away")
                .map(|original| original.manifest["endpoints"].clone())
        };
        assert_eq!(
            sent(Kind::EndpointSlice, json!({"uid": "u"}), &["away", "home"]),
            Some(json!([{"nodeName": "home"}]))
        );
        assert_eq!(
            sent(Kind::EndpointSlice, json!({"uid": "u"}), &["away"]),
            None
        );
        assert!(sent(Kind::Service, json!({"uid": "u"}), &[]).is_some());
        for unshared in [
            json!({"uid": "u", "annotations": {keys::MIRROR: " False"}}),
            json!({"uid": "u", "labels": {keys::ORIGIN_CLUSTER: "x"}}),
            json!({"uid": "u", "namespace": "default", "name": "kubernetes"}),
        ] {
            assert_eq!(sent(Kind::Service, unshared, &[]), None);
        }
    }
}
