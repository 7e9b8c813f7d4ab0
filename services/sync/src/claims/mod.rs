//! The cluster's PersistentVolumeClaims. Followed from the first time that a provider of storage connects.

mod bind;

use std::{collections::HashMap, sync::Arc};

use farnode_clients::cache::{self, Update};
use farnode_kube::{
    ApiError, keys,
    names::{ProviderName, is_under},
    patch, pods,
    queue::Queue,
};
use farnode_proto::{cache::Object, object::Key};
use futures::StreamExt;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Api, Client, ResourceExt, api::PatchParams};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;

use crate::{
    mirror::{Mirror, Original},
    reconcile::Shared,
};

const WORKERS: usize = 8;

pub struct Claim {
    pub key: Key,
    pub object: PersistentVolumeClaim,
}

impl Claim {
    pub fn new(object: PersistentVolumeClaim) -> Self {
        let key = Key::claim(
            &object.namespace().unwrap_or_default(),
            &object.name_any(),
            &object.uid().unwrap_or_default(),
        );
        Self { key, object }
    }

    pub fn volume(&self) -> Option<&str> {
        self.object
            .spec
            .as_ref()?
            .volume_name
            .as_deref()
            .filter(|name| !name.is_empty())
    }

    /// The name of its placeholder volume.
    pub fn placeholder(&self) -> String {
        format!("farnode-{}", self.key.uid)
    }

    pub fn provider(&self) -> Option<&str> {
        self.object.labels().get(keys::PROVIDER).map(String::as_str)
    }

    pub fn is_bound_for(&self, provider: &ProviderName) -> bool {
        self.volume() == Some(&self.placeholder()) && self.provider() == Some(provider)
    }

    pub fn controller(&self) -> Option<&str> {
        pods::controller(&self.object.metadata).map(|owner| &*owner.uid)
    }

    /// `None` until its provider has made storage for it.
    pub fn state(&self) -> Option<&str> {
        self.object
            .annotations()
            .get(keys::CLAIM_STATE)
            .map(String::as_str)
    }

    pub fn is_deleted(&self) -> bool {
        self.object.metadata.deletion_timestamp.is_some()
    }

    /// Whether it is being deleted, no pod holds it any more, and we still do.
    pub fn is_ours_to_end(&self) -> bool {
        let has = |wanted| {
            self.object
                .finalizers()
                .iter()
                .any(|finalizer| finalizer == wanted)
        };
        self.is_deleted() && has(keys::CLAIM_FINALIZER) && !has("kubernetes.io/pvc-protection")
    }

    /// What its provider is sent: what its user wrote, and nothing of its binding.
    pub fn original(&self) -> Original {
        let spec = self.object.spec.clone().unwrap_or_default();
        let users = |key: &&String| {
            !is_under(key, "kubernetes.io")
                && ![keys::CLAIM_STATE, keys::PROVIDER].contains(&key.as_str())
        };
        let [labels, annotations] =
            [self.object.labels(), self.object.annotations()].map(|entries| {
                entries
                    .iter()
                    .filter(|(key, _)| users(key) || key.starts_with("app."))
                    .collect::<std::collections::BTreeMap<_, _>>()
            });
        let spec = json!({"accessModes": spec.access_modes, "resources": spec.resources, "storageClassName": spec.storage_class_name, "volumeMode": spec.volume_mode});
        Original::new(
            &self.key.uid,
            json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}),
        )
    }

    /// Writes a change, unless the claim has changed since it was read.
    pub async fn edit(
        &self,
        client: &Client,
        change: impl FnOnce(&mut PersistentVolumeClaim),
    ) -> Result<(), ApiError> {
        let mut changed = self.object.clone();
        change(&mut changed);
        if let Some(patch) = patch::between(&self.object.metadata, &self.object, &changed) {
            self.api(client)
                .patch(&self.key.name, &PatchParams::default(), &patch)
                .await?;
        }
        Ok(())
    }

    /// This very claim as the API server has it now.
    pub async fn read_again(&self, client: &Client) -> Result<Option<Self>, ApiError> {
        Ok(self
            .api(client)
            .get_opt(&self.key.name)
            .await?
            .map(Self::new)
            .filter(|live| live.key == self.key))
    }

    fn api(&self, client: &Client) -> Api<PersistentVolumeClaim> {
        Api::namespaced(client.clone(), &self.key.namespace)
    }
}

type Name = (String, String);

#[derive(Default)]
pub struct Claims {
    known: Mutex<Option<HashMap<Name, Arc<Claim>>>>,
    needed: Notify,
}

impl Claims {
    pub fn start(&self) {
        self.needed.notify_one();
    }

    /// The outer `None` is for while they load.
    pub fn get(&self, namespace: &str, name: &str) -> Option<Option<Arc<Claim>>> {
        self.known
            .lock()
            .as_ref()
            .map(|known| known.get(&(namespace.to_owned(), name.to_owned())).cloned())
    }

    pub fn of(&self, provider: &str) -> Vec<Key> {
        let known = self.known.lock();
        known
            .iter()
            .flat_map(HashMap::values)
            .filter(|claim| claim.provider() == Some(provider))
            .map(|claim| claim.key.clone())
            .collect()
    }
}

pub async fn run(shared: &Arc<Shared>, mirrors: &[Arc<Mirror>]) {
    shared.claims.needed.notified().await;
    let (queue, lanes): (_, Arc<[_]>) = (Queue::default(), mirrors.into());
    let take = |object: &Object| {
        let claim = Arc::new(Claim::new(serde_json::from_str(&object.json).ok()?));
        Some(((object.namespace.clone(), object.name.clone()), claim))
    };
    let announce = |(name, claim): &(Name, Arc<Claim>)| {
        queue.add(name.clone());
        mirrors
            .iter()
            .filter(|mirror| claim.provider() == Some(&mirror.provider))
            .for_each(|mirror| mirror.look_at(&claim.key));
    };
    let follow = async {
        let mut updates = cache::follow(&shared.cache, cache::select("PersistentVolumeClaim", ""));
        while let Some(update) = updates.next().await {
            let known = &shared.claims.known;
            let namespace = match update {
                Update::Snapshot(objects) => {
                    let claims: Vec<_> = objects.iter().filter_map(take).collect();
                    *known.lock() = Some(claims.iter().cloned().collect());
                    claims.iter().for_each(announce);
                    None
                }
                Update::Applied(object) => {
                    let claim = take(&object);
                    known.lock().get_or_insert_default().extend(claim.clone());
                    claim.iter().for_each(announce);
                    Some(object.namespace)
                }
                Update::Deleted(object) | Update::Left(object) => {
                    known
                        .lock()
                        .get_or_insert_default()
                        .remove(&(object.namespace.clone(), object.name));
                    Some(object.namespace)
                }
                Update::Current(_) => continue,
            };
            shared.world.queue_pods(|pod| {
                namespace
                    .as_ref()
                    .is_none_or(|namespace| pod.namespace == *namespace)
                    && ["\"claimName\"", "\"ephemeral\""]
                        .iter()
                        .any(|field| pod.json.contains(field))
            });
        }
    };
    tokio::join!(
        follow,
        queue.run("claims", WORKERS, |name| bind::reconcile(
            shared.clone(),
            lanes.clone(),
            name
        ))
    );
}
