//! The Services and EndpointSlices of one namespace that has pods at the provider.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use farnode_clients::cache::{self, Update};
use farnode_kube::{keys, pods::is_set_to};
use farnode_proto::{
    cache::{Object, Selector},
    object::{Key, Kind},
};
use futures::{StreamExt, stream};
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::{Mirror, Original, plan::Desire};

const SERVICE_NAME: &str = "kubernetes.io/service-name";

/// What is to be shared.
#[derive(Default)]
pub struct Directory {
    loaded: BTreeSet<Kind>,
    shared: BTreeMap<Key, Arc<Original>>,
}

/// The name of a slice's Service.
fn service_of(slice: &Original) -> &str {
    slice.manifest["metadata"]["labels"][SERVICE_NAME]
        .as_str()
        .unwrap_or_default()
}

impl Directory {
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.shared.keys()
    }

    pub fn slices_of<'a>(&'a self, service: &'a str) -> impl Iterator<Item = &'a Key> {
        self.shared
            .iter()
            .filter(move |(key, slice)| {
                key.kind == Kind::EndpointSlice && service_of(slice) == service
            })
            .map(|(key, _)| key)
    }

    /// For a slice, the key of its Service.
    pub fn parent(&self, key: &Key) -> Option<Key> {
        self.shared
            .get(key)
            .filter(|_| key.kind == Kind::EndpointSlice)
            .map(|slice| Key::new(Kind::Service, &key.namespace, service_of(slice)))
    }

    /// A slice is shared only along with its Service.
    pub fn get(&self, key: &Key) -> Option<&Arc<Original>> {
        self.shared.get(key).filter(|_| {
            self.parent(key)
                .is_none_or(|service| self.shared.contains_key(&service))
        })
    }

    pub fn desire(&self, key: &Key) -> Desire {
        match self.get(key) {
            _ if self.loaded.len() < 2 => Desire::Unknown,
            Some(original) => Desire::Present(original.digest.clone()),
            None => Desire::Absent,
        }
    }
}

/// What is sent of a Service or a slice; `None` for one that is not shared. `is_away` says whether a node is the
/// provider's own.
pub fn original(kind: Kind, json: &str, is_away: impl Fn(&str) -> bool) -> Option<Original> {
    let mut object: Value = serde_json::from_str(json).ok()?;
    let meta = ObjectMeta::deserialize(object.get("metadata")?).ok()?;
    let is_api =
        meta.namespace.as_deref() == Some("default") && meta.name.as_deref() == Some("kubernetes");
    // A copy is never copied on, so that two clusters can point at each other.
    let is_copy = meta
        .labels
        .as_ref()
        .is_some_and(|labels| labels.contains_key(keys::ORIGIN_CLUSTER));
    if is_api || is_copy || is_set_to(&meta, keys::MIRROR, "false") {
        return None;
    }
    let mut manifest = json!({"metadata": {"labels": meta.labels}});
    if kind == Kind::Service {
        manifest["spec"] = object["spec"].take();
    } else {
        let Value::Array(mut endpoints) = object["endpoints"].take() else {
            return None;
        };
        endpoints.retain(|endpoint| !endpoint["nodeName"].as_str().is_some_and(&is_away));
        manifest["endpoints"] = farnode_kube::non_empty(endpoints)?.into();
        ["addressType", "ports"]
            .into_iter()
            .for_each(|field| manifest[field] = object[field].take());
    }
    Some(Original::new(&meta.uid?, manifest))
}

impl Mirror {
    pub(super) fn follow_services(self: &Arc<Self>, namespace: &str) -> AbortOnDropHandle<()> {
        let (mirror, namespace) = (self.clone(), namespace.to_owned());
        let follow = async move {
            let watches = [Kind::Service, Kind::EndpointSlice].map(|kind| {
                let selector = Selector {
                    namespace: namespace.clone(),
                    ..cache::select(&kind.to_string(), "")
                };
                cache::follow(&mirror.shared.cache, selector).map(move |update| (kind, update))
            });
            let mut updates = stream::select_all(watches);
            while let Some((kind, update)) = updates.next().await {
                mirror.take_in(&namespace, kind, update);
            }
        };
        AbortOnDropHandle::new(tokio::spawn(follow))
    }

    fn take_in(&self, namespace: &str, kind: Kind, update: Update) {
        let is_away =
            |node: &str| self.shared.world.provider_of(node).as_ref() == Some(&self.provider);
        let entry = |object: &Object, exists: bool| {
            let original = original(kind, &object.json, is_away).filter(|_| exists);
            (
                Key::new(kind, namespace, &object.name),
                original.map(Arc::new),
            )
        };
        let (whole, entries): (_, Vec<_>) = match &update {
            Update::Snapshot(objects) => (
                true,
                objects.iter().map(|object| entry(object, true)).collect(),
            ),
            Update::Applied(object) => (false, vec![entry(object, true)]),
            Update::Deleted(object) | Update::Left(object) => (false, vec![entry(object, false)]),
            Update::Current(_) => return,
        };
        let state = &mut *self.state.lock();
        let Some(directory) = state
            .namespaces
            .get_mut(namespace)
            .map(|entry| &mut entry.services)
        else {
            return;
        };
        if whole {
            directory.loaded.insert(kind);
            directory.shared.retain(|key, _| key.kind != kind);
        }
        for (key, original) in entries {
            match original {
                Some(original) => directory.shared.insert(key.clone(), original),
                None => directory.shared.remove(&key),
            };
            directory
                .slices_of(&key.name)
                .chain([&key])
                .for_each(|key| self.look_at(key));
        }
        if whole {
            state
                .held
                .keys()
                .filter(|key| key.namespace == namespace)
                .chain(directory.keys())
                .for_each(|key| self.look_at(key));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_home_backends_of_shared_services_travel() {
        let sent = |kind, metadata: Value, nodes: &[&str]| {
            let endpoints: Vec<_> = nodes.iter().map(|node| json!({"nodeName": node})).collect();
            let object = json!({"metadata": metadata, "endpoints": endpoints}).to_string();
            original(kind, &object, |node| node == "away")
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
