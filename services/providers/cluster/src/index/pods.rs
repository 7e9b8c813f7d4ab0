//! Our remote pods: reports each change to home, and adopts those that an earlier process made.

use std::sync::Arc;

use farnode_proto::provider as proto;
use farnode_provider_kit::Ledger;
use farnode_rules::raw::RawObject;
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, ResourceExt};
use parking_lot::{Mutex, MutexGuard};

use super::{
    pod_table::PodCopyTable,
    store::{RemoteKindStore, RemoteStoreListener},
    work::{RemoteWorkItem, RemoteWorkQueue},
};
use crate::{
    remote::{health::RemoteApiHealth, kind::RemoteKind},
    translate::{
        copy_state::{ephemeral_names, init_and_app_containers},
        origin::{self, CopyOrigin, RemoteName, UID_LABEL},
        pool::GroupKey,
        record::OriginRecord,
        status::{self, CopyPresence, DeletionIntent, typed_pod},
    },
};

pub struct RemotePodIndex {
    origin: Arc<CopyOrigin>,
    /// The `--split-by` label, by which an adopted pod's group is known.
    split_by: Option<String>,
    ledger: Ledger,
    work_queue: Arc<RemoteWorkQueue>,
    store: RemoteKindStore,
    table: Mutex<PodCopyTable>,
}

impl RemotePodIndex {
    pub fn new(
        origin: Arc<CopyOrigin>,
        split_by: Option<String>,
        ledger: Ledger,
        work_queue: Arc<RemoteWorkQueue>,
    ) -> Self {
        Self {
            origin,
            split_by,
            ledger,
            work_queue,
            store: RemoteKindStore::new(RemoteKind::Pod),
            table: Mutex::default(),
        }
    }

    /// Locks the table. No other method of this index may be called until the guard is dropped.
    pub fn table(&self) -> MutexGuard<'_, PodCopyTable> {
        self.table.lock()
    }

    pub fn get(&self, name: &RemoteName) -> Option<Arc<RawObject>> {
        self.store.get(name)
    }

    /// The copy of the tracked pod with this UID at home, unless it is known to be gone.
    pub fn copy_of(&self, uid: &str) -> Option<Arc<RawObject>> {
        let table = self.table();
        let tracked = table.get(uid)?;
        let name = tracked.name.clone();
        let vanished = tracked.vanished.clone();
        drop(table);
        self.get(&name).or(vanished)
    }

    /// The pod's copy, unless the pod has been reported as stopped.
    pub fn live_copy_of(&self, uid: &str) -> Option<Arc<RawObject>> {
        let copy = self.copy_of(uid)?;
        if self.table().may_run(uid) {
            Some(copy)
        } else {
            None
        }
    }

    /// Whether the remote pod's labels say that it is our copy of the pod with this UID.
    pub fn is_copy_of(&self, uid: &str, pod: &RawObject) -> bool {
        self.origin.owns(&pod.labels) && pod.labels.get(UID_LABEL).is_some_and(|own| own == uid)
    }

    /// Takes in the answer to one of our own requests.
    pub fn put(&self, pod: RawObject) {
        self.store.put(pod, self);
    }

    pub async fn wait_until_listed(&self) {
        self.store.wait_until_listed().await;
    }

    /// Watches our pods until dropped.
    pub async fn follow(&self, client: &Client, health: &RemoteApiHealth) {
        self.store
            .follow(client, health, self.origin.selector(), self)
            .await;
    }

    /// Reports a state of a remote pod to home, and queues its review.
    pub fn observe(&self, raw: &RawObject) {
        let Some(uid) = raw.labels.get(UID_LABEL) else {
            return;
        };
        let pod = typed_pod(raw);

        // The first list holds what an earlier process made. After it, a pod that we do not track
        // may be a late event for one that we have removed, so its review asks the remote first.
        if !self.store.is_listed() {
            self.adopt(uid, raw);
        }

        let name = RemoteName::of(raw);
        let mut table = self.table();
        match table.get_mut(uid) {
            // Somebody has duplicated our copy, labels and all.
            Some(tracked) if tracked.name != name => return,
            Some(tracked) => {
                tracked.vanished = None;
                tracked.report(&pod, CopyPresence::MayExist);
                tracked.note_size(&pod);
            }
            None => {
                table.uncertain.entry(uid.clone()).or_insert(name);
            }
        }
        self.work_queue.add(RemoteWorkItem::ReviewPod(uid.clone()));
    }

    /// Tracks a remote pod and lists it in the ledger, if it is not tracked yet and its name shows
    /// that we made it.
    pub fn adopt(&self, uid: &str, raw: &RawObject) {
        let pod = typed_pod(raw);
        let home_name = annotation(&pod, origin::NAME_ANNOTATION);
        let mut table = self.table();
        if table.get(uid).is_some() || self.origin.pod_name(&home_name, uid) != raw.name {
            return;
        }

        let record = OriginRecord::of(&pod);
        let home = home_pod(uid, &pod, &record);
        let reporter = self.ledger.adopt(&home, record.revision(), |status| {
            status::update(status, &pod, &DeletionIntent::None, CopyPresence::MayExist)
        });
        table.track(uid, reporter, RemoteName::of(raw), self.group_of(&pod));
        table.uncertain.remove(uid);
    }

    fn group_of(&self, pod: &Pod) -> GroupKey {
        let node_selector = pod.spec.as_ref()?.node_selector.as_ref()?;
        node_selector.get(self.split_by.as_ref()?).cloned()
    }
}

impl RemoteStoreListener for RemotePodIndex {
    fn on_applied(&self, _: RemoteKind, pod: &RawObject) {
        self.observe(pod);
    }

    fn on_removed(&self, _: RemoteKind, last: &RawObject) {
        let Some(uid) = last.labels.get(UID_LABEL) else {
            return;
        };
        let pod = typed_pod(last);

        let mut table = self.table();
        match table.get_mut(uid) {
            Some(tracked) if tracked.name != RemoteName::of(last) => return,
            Some(tracked) if pod.metadata.deletion_timestamp.is_some() => {
                tracked.vanished = None;
                tracked.report(&pod, CopyPresence::Gone);
            }
            // A pod that merely loses our labels leaves the watch too. Its review finds out.
            Some(tracked) => {
                tracked.vanished = Some(Arc::new(last.clone()));
                tracked.report(&pod, CopyPresence::MayExist);
            }
            None => {}
        }
        self.work_queue.add(RemoteWorkItem::ReviewPod(uid.clone()));
    }
}

fn annotation(pod: &Pod, key: &str) -> String {
    pod.annotations().get(key).cloned().unwrap_or_default()
}

/// As much of the pod at home as the ledger needs, from the marks on its copy.
fn home_pod(uid: &str, copy: &Pod, record: &OriginRecord) -> proto::Pod {
    // The record does not list the containers that the remote's webhooks have added.
    let is_from_home = |name: &String| {
        record
            .pod
            .as_ref()
            .is_none_or(|pod| pod.images.contains_key(name))
    };
    let containers = init_and_app_containers(copy)
        .map(|container| &container.name)
        .chain(ephemeral_names(copy))
        .chain(
            record
                .pod
                .iter()
                .flat_map(|pod| pod.refused_containers.keys()),
        )
        .filter(|name| is_from_home(name))
        .map(|name| proto::Container {
            name: name.clone(),
            ..Default::default()
        });
    let namespace = copy.labels().get(origin::NAMESPACE_LABEL);
    proto::Pod {
        uid: uid.to_owned(),
        namespace: namespace.cloned().unwrap_or_default(),
        name: annotation(copy, origin::NAME_ANNOTATION),
        node_name: annotation(copy, origin::NODE_ANNOTATION),
        containers: containers.collect(),
        ..Default::default()
    }
}
