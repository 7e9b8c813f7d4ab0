//! Finds out whether a pod that may exist in the remote does.

use std::sync::Arc;

use farnode_kube::ApiError;

use crate::{
    index::{
        pods::RemotePodIndex,
        work::{RemoteWorkItem, RemoteWorkQueue},
    },
    remote::{api::RemoteApi, kind::RemoteKind},
};

#[derive(Clone)]
pub struct UncertainPodSettler {
    pub api: Arc<RemoteApi>,
    pub pods: Arc<RemotePodIndex>,
    pub work_queue: Arc<RemoteWorkQueue>,
}

impl UncertainPodSettler {
    /// If the pod is uncertain, asks the remote, and adopts the pod if it is there. After an error
    /// the pod stays uncertain.
    pub async fn settle(&self, uid: &str) -> Result<(), ApiError> {
        let Some(name) = self.pods.table().uncertain.get(uid).cloned() else {
            return Ok(());
        };
        if let Some(found) = self.api.get(RemoteKind::Pod, &name).await?
            && self.pods.is_copy_of(uid, &found)
        {
            self.pods.put(found.clone());
            self.pods.adopt(uid, &found);
        }
        self.pods.table().uncertain.remove(uid);
        self.work_queue
            .add(RemoteWorkItem::SweepNamespace(name.namespace));
        Ok(())
    }
}
