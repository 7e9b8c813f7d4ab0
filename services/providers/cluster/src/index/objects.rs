//! Our remote objects other than pods: the copies that sync asked for, which are shown in the
//! ledger, and the ServiceAccounts and Secrets that support our pods.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_proto::{
    object::{Key, Kind},
    provider::ObjectStatus,
};
use farnode_provider_kit::Ledger;
use farnode_rules::raw::RawObject;
use futures::future::join_all;
use kube::Client;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};

use super::{
    store::{RemoteKindStore, RemoteStoreListener},
    work::{RemoteWorkItem, RemoteWorkQueue},
};
use crate::{
    remote::{health::RemoteApiHealth, kind::RemoteKind},
    translate::{
        json::text,
        origin::{CopyOrigin, RemoteName, UID_LABEL},
        seal::SealedObject,
    },
};

pub struct RemoteObjectIndex {
    origin: Arc<CopyOrigin>,
    ledger: Ledger,
    work_queue: Arc<RemoteWorkQueue>,
    /// The time between fresh lists of each kind.
    relist_interval: Duration,
    /// There is one for every kind but pods.
    stores: HashMap<RemoteKind, RemoteKindStore>,
    /// The key of each copy's original. With it, a copy whose record somebody has damaged is still
    /// known as that copy, and so gets restored.
    keys: Mutex<HashMap<(RemoteKind, RemoteName), String>>,
    /// Signalled at each write of an optional kind, which shows that we have been given its role.
    optional_kind_written: Notify,
}

/// What an object with our labels is to us.
enum RemoteObjectRole {
    /// It is the copy of the original with this key.
    Copy(String),
    /// It is our ServiceAccount, or a Secret with a pod's tokens or variables.
    PodSupport,
    /// It has a key, but not the name for it. It is somebody's duplicate of our copy, or a copy
    /// from before `--namespace-template` changed.
    Stray,
}

impl RemoteObjectIndex {
    pub fn new(
        origin: Arc<CopyOrigin>,
        ledger: Ledger,
        work_queue: Arc<RemoteWorkQueue>,
        relist_interval: Duration,
    ) -> Self {
        let copied_kinds = Kind::every().map(RemoteKind::Object);
        let kinds = copied_kinds.chain([RemoteKind::ServiceAccount]);
        Self {
            origin,
            ledger,
            work_queue,
            relist_interval,
            stores: kinds
                .map(|kind| (kind, RemoteKindStore::new(kind)))
                .collect(),
            keys: Mutex::default(),
            optional_kind_written: Notify::new(),
        }
    }

    pub fn get(&self, kind: RemoteKind, name: &RemoteName) -> Option<Arc<RawObject>> {
        self.stores[&kind].get(name)
    }

    pub fn in_namespace(&self, kind: RemoteKind, namespace: &str) -> Vec<Arc<RawObject>> {
        self.stores[&kind].in_namespace(namespace)
    }

    /// Takes in the answer to one of our own writes.
    pub fn put(&self, kind: RemoteKind, object: RawObject) {
        self.stores[&kind].put(object, self);
        if kind.is_optional() {
            self.optional_kind_written.notify_waiters();
        }
    }

    /// Takes out an object that we have deleted.
    pub fn remove(&self, kind: RemoteKind, object: &RawObject) {
        self.stores[&kind].remove(object, self);
    }

    pub async fn wait_until_listed(&self) {
        for store in self.stores.values() {
            store.wait_until_listed().await;
        }
    }

    /// Watches every kind until dropped, and lists each anew at intervals.
    pub async fn follow(&self, client: &Client, health: &RemoteApiHealth) {
        let watches = self.stores.values().map(async |store| {
            loop {
                let relist_is_due = async {
                    store.wait_until_listed().await;
                    sleep(self.relist_interval).await;
                };
                let follow_while_allowed = async {
                    let written = self.optional_kind_written.notified();
                    store
                        .follow(client, health, self.origin.selector(), self)
                        .await;
                    written.await;
                };
                tokio::select! {
                    () = follow_while_allowed => {}
                    () = relist_is_due => {}
                }
            }
        });
        join_all(watches).await;
    }

    fn role(&self, kind: RemoteKind, name: &RemoteName, recorded_key: &str) -> RemoteObjectRole {
        let key = if recorded_key.is_empty() {
            self.keys.lock().get(&(kind, name.clone())).cloned()
        } else {
            Some(recorded_key.to_owned())
        };
        let Some(key) = key else {
            return RemoteObjectRole::PodSupport;
        };
        let belongs_here = key.parse::<Key>().is_ok_and(|key| {
            RemoteKind::Object(key.kind) == kind
                && self
                    .origin
                    .remote_name(&key)
                    .is_ok_and(|proper| proper == *name)
        });
        if belongs_here {
            RemoteObjectRole::Copy(key)
        } else {
            RemoteObjectRole::Stray
        }
    }

    /// A pod may need the object restored, or no pod may need it any more.
    fn recheck_support(&self, object: &RawObject) {
        if let Some(uid) = object.labels.get(UID_LABEL) {
            self.work_queue.add(RemoteWorkItem::ReviewPod(uid.clone()));
        }
        self.work_queue
            .add(RemoteWorkItem::SweepNamespace(object.namespace.clone()));
    }
}

impl RemoteStoreListener for RemoteObjectIndex {
    fn on_applied(&self, kind: RemoteKind, object: &RawObject) {
        let name = RemoteName::of(object);
        let sealed = SealedObject::of(object);
        match self.role(kind, &name, &sealed.record.key) {
            RemoteObjectRole::Copy(key) => {
                self.keys.lock().insert((kind, name), key.clone());
                self.ledger.show_object(object_status(key, sealed));
            }
            RemoteObjectRole::PodSupport => self.recheck_support(object),
            RemoteObjectRole::Stray => {}
        }
    }

    fn on_removed(&self, kind: RemoteKind, last: &RawObject) {
        let name = RemoteName::of(last);
        match self.role(kind, &name, &SealedObject::of(last).record.key) {
            RemoteObjectRole::Copy(key) => {
                self.keys.lock().remove(&(kind, name));
                self.ledger.forget_object(&key);
            }
            RemoteObjectRole::PodSupport => self.recheck_support(last),
            RemoteObjectRole::Stray => {}
        }
    }
}

/// A copy that somebody has changed shows no digest, so sync sends its original again.
fn object_status(key: String, copy: SealedObject) -> ObjectStatus {
    let state = if copy.object["metadata"]["deletionTimestamp"].is_null() {
        text(&copy.object["status"]["phase"]).to_owned()
    } else {
        "Terminating".to_owned()
    };
    let digest = if copy.is_intact() {
        copy.record.digest
    } else {
        String::new()
    };
    ObjectStatus {
        key,
        digest,
        state,
        warning: copy.record.warning,
    }
}
