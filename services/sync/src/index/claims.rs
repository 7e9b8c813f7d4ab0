//! The cluster's PersistentVolumeClaims. They are followed from the first time that a provider of
//! storage connects.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use farnode_clients::{
    cache,
    reflector::{CacheWatchStore, Changes, ObjectName, name_of, reflect},
};
use farnode_proto::{cache::Object, object::Key};
use farnode_rules::decode::decode;
use farnode_server::Address;
use parking_lot::Mutex;

use super::pods::PodIndex;
use crate::core::claim::VolumeClaim;

#[derive(Default)]
pub struct ClaimIndex {
    /// `None` until they are loaded.
    claims: Mutex<Option<HashMap<ObjectName, Arc<VolumeClaim>>>>,
}

impl ClaimIndex {
    /// Never returns. It calls `changed` with each claim that is new or may have changed.
    pub async fn follow(&self, cache: &Address, pods: &PodIndex, changed: impl Fn(&VolumeClaim)) {
        let store = ClaimUpdater {
            index: self,
            pods,
            changed,
        };
        reflect(cache, cache::select("PersistentVolumeClaim", ""), store).await;
    }

    /// `None` if there is no such claim, or the claims are still loading.
    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<VolumeClaim>> {
        let claims = self.claims.lock();
        let name = (namespace.to_owned(), name.to_owned());
        claims.as_ref()?.get(&name).cloned()
    }

    /// Those of the named claims that exist. `None` while the claims are loading.
    pub fn get_all(
        &self,
        namespace: &str,
        names: &[String],
    ) -> Option<BTreeMap<String, Arc<VolumeClaim>>> {
        let claims = self.claims.lock();
        let claims = claims.as_ref()?;
        let entry = |name: &String| {
            let claim = claims.get(&(namespace.to_owned(), name.clone()))?;
            Some((name.clone(), claim.clone()))
        };
        Some(names.iter().filter_map(entry).collect())
    }

    /// The claims whose storage is this provider's to hold.
    pub fn keys_for(&self, provider: &str) -> Vec<Key> {
        let claims = self.claims.lock();
        claims
            .iter()
            .flat_map(HashMap::values)
            .filter(|claim| claim.provider() == Some(provider))
            .map(|claim| claim.key.clone())
            .collect()
    }
}

struct ClaimUpdater<'a, F> {
    index: &'a ClaimIndex,
    pods: &'a PodIndex,
    changed: F,
}

impl<F: Fn(&VolumeClaim)> CacheWatchStore for ClaimUpdater<'_, F> {
    fn names(&self) -> Vec<ObjectName> {
        let claims = self.index.claims.lock();
        claims.iter().flat_map(HashMap::keys).cloned().collect()
    }

    fn update(&mut self, changes: Changes) {
        let parse = |object: &Object| {
            let claim = VolumeClaim::new(decode(&object.json).ok()?);
            Some((name_of(object), Arc::new(claim)))
        };
        let applied: Vec<_> = changes.applied.iter().filter_map(parse).collect();
        {
            let mut claims = self.index.claims.lock();
            let claims = claims.get_or_insert_default();
            for name in changes.removed() {
                claims.remove(name);
            }
            claims.extend(applied.iter().cloned());
        }

        for (_, claim) in &applied {
            (self.changed)(claim);
        }
        if changes.is_snapshot {
            self.pods.wake_pods(may_use_claims);
            return;
        }
        let namespaces: HashSet<&String> = changes
            .applied
            .iter()
            .map(|object| &object.namespace)
            .chain(changes.removed().map(|(namespace, _)| namespace))
            .collect();
        for namespace in namespaces {
            self.pods.wake_pods_in(namespace, may_use_claims);
        }
    }
}

/// This is cheaper than parsing every pod. It errs only by waking one that has these words
/// elsewhere.
fn may_use_claims(pod: &Object) -> bool {
    pod.json.contains("\"claimName\"") || pod.json.contains("\"ephemeral\"")
}
