//! What a provider offers and holds, as its watches show it.

use std::sync::Arc;

use farnode_proto::provider::{ContainerStatus, Node, ObjectStatus, Pod, PodStatus, Revision};
use farnode_server::feed::{Feed, Item};
use parking_lot::Mutex;
use prost::Message;

#[derive(PartialEq)]
pub(crate) struct Entry<T>(pub T);

impl Item for Entry<Node> {
    type Key = String;

    fn key(&self) -> String {
        self.0.name.clone()
    }

    fn size(&self) -> usize {
        self.0.encoded_len()
    }
}

impl Item for Entry<PodStatus> {
    type Key = String;

    fn key(&self) -> String {
        self.0.uid.clone()
    }

    fn size(&self) -> usize {
        self.0.encoded_len()
    }
}

impl Item for Entry<ObjectStatus> {
    type Key = String;

    fn key(&self) -> String {
        self.0.key.clone()
    }

    fn size(&self) -> usize {
        self.0.encoded_len()
    }
}

/// The nodes, pods and objects of one provider. Clones share them.
#[derive(Clone, Default)]
pub struct Ledger {
    pub(crate) nodes: Feed<Entry<Node>>,
    pub(crate) pods: Feed<Entry<PodStatus>>,
    pub(crate) objects: Feed<Entry<ObjectStatus>>,
    reporters: Arc<Mutex<std::collections::HashMap<String, Reporter>>>,
}

impl Ledger {
    /// Offers a node, or changes one.
    pub fn offer(&self, node: Node) {
        self.nodes.put(Entry(node));
    }

    /// Gives a node up for good.
    pub fn withdraw(&self, name: &str) {
        self.nodes.remove(&name.to_owned());
    }

    /// Lists the copy of an object, or changes it.
    pub fn show_object(&self, object: ObjectStatus) {
        self.objects.put(Entry(object));
    }

    pub fn forget_object(&self, key: &str) {
        self.objects.remove(&key.to_owned());
    }

    /// Lists a pod that was found after a restart. `known` fills in its state before anybody can see it.
    pub fn adopt(
        &self,
        pod: &Pod,
        revision: Revision,
        known: impl FnOnce(&mut PodStatus),
    ) -> Reporter {
        let reporter = self.draft(pod, revision);
        reporter.report(known);
        self.publish(&reporter);
        reporter
    }

    /// Drops a pod from the watches. Later reports on it have no effect.
    pub fn forget(&self, uid: &str) {
        if let Some(reporter) = self.reporters.lock().remove(uid) {
            reporter.draft.lock().listed = false;
            self.pods.remove(&uid.to_owned());
        }
    }

    /// The reporter of a listed pod.
    pub fn pod(&self, uid: &str) -> Option<Reporter> {
        self.reporters.lock().get(uid).cloned()
    }

    /// The same, or the error for a call about a pod that is not.
    pub fn held(&self, uid: &str) -> Result<Reporter, tonic::Status> {
        self.pod(uid).ok_or_else(|| {
            tonic::Status::not_found("it does not have this pod; the pod may not have started yet")
        })
    }

    pub fn pods_on(&self, node: &str) -> Vec<PodStatus> {
        self.pods
            .select(|pod| pod.0.node_name == node)
            .iter()
            .map(|pod| pod.0.clone())
            .collect()
    }

    /// A reporter whose pod is not listed until [`Ledger::publish`].
    pub(crate) fn draft(&self, pod: &Pod, revision: Revision) -> Reporter {
        let status = PodStatus {
            uid: pod.uid.clone(),
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            node_name: pod.node_name.clone(),
            revision: Some(revision),
            containers: pod
                .all_containers()
                .map(|container| ContainerStatus::new(&container.name))
                .collect(),
            ..Default::default()
        };
        Reporter {
            draft: Arc::new(Mutex::new(Draft {
                status,
                listed: false,
            })),
            pods: self.pods.clone(),
        }
    }

    pub(crate) fn publish(&self, reporter: &Reporter) {
        let mut reporters = self.reporters.lock();
        let mut draft = reporter.draft.lock();
        draft.listed = true;
        self.pods.put(Entry(draft.status.clone()));
        reporters.insert(draft.status.uid.clone(), reporter.clone());
    }
}

/// How a back end reports on one pod.
#[derive(Clone)]
pub struct Reporter {
    draft: Arc<Mutex<Draft>>,
    pods: Feed<Entry<PodStatus>>,
}

struct Draft {
    status: PodStatus,
    listed: bool,
}

impl Reporter {
    /// Changes the pod's status. Watchers hear of it if it differs.
    pub fn report(&self, change: impl FnOnce(&mut PodStatus)) {
        let mut draft = self.draft.lock();
        change(&mut draft.status);
        if draft.listed {
            self.pods.put(Entry(draft.status.clone()));
        }
    }

    pub fn read<T>(&self, read: impl FnOnce(&PodStatus) -> T) -> T {
        read(&self.draft.lock().status)
    }

    pub fn status(&self) -> PodStatus {
        self.read(Clone::clone)
    }
}
