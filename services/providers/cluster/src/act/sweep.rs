//! Deletes what supported our pods in a remote namespace, once they no longer need it.

use std::{collections::HashMap, sync::Arc};

use farnode_kube::ApiError;
use farnode_rules::raw::RawObject;
use parking_lot::Mutex;
use tokio::sync::RwLock;

use super::writer::RemoteObjectWriter;
use crate::{
    index::{objects::RemoteObjectIndex, pods::RemotePodIndex},
    remote::kind::RemoteKind,
    translate::{
        origin::{CopyOrigin, RemoteName, UID_LABEL},
        seal::SealedObject,
    },
};

/// Keeps a sweep from deleting what a start has just made. Starts share a namespace's lock, and its
/// sweep holds it alone.
#[derive(Default)]
pub struct SweepLocks(Mutex<HashMap<String, Arc<RwLock<()>>>>);

impl SweepLocks {
    pub fn for_namespace(&self, namespace: &str) -> Arc<RwLock<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| Arc::strong_count(lock) > 1);
        locks.entry(namespace.to_owned()).or_default().clone()
    }
}

pub struct NamespaceSweeper {
    pub origin: Arc<CopyOrigin>,
    pub pods: Arc<RemotePodIndex>,
    pub objects: Arc<RemoteObjectIndex>,
    pub writer: RemoteObjectWriter,
    pub locks: Arc<SweepLocks>,
}

impl NamespaceSweeper {
    /// Deletes the Secrets of pods that have ended, and our ServiceAccount once no pod is left.
    pub async fn sweep(&self, namespace: &str) -> Result<(), ApiError> {
        let lock = self.locks.for_namespace(namespace);
        let _no_starts = lock.write().await;

        for secret in self.objects.in_namespace(RemoteKind::SECRET, namespace) {
            if self.is_of_ended_pod(&secret) {
                self.writer.delete(RemoteKind::SECRET, &secret).await?;
            }
        }

        let account_name = RemoteName::new(namespace, self.origin.account_name());
        let Some(account) = self.objects.get(RemoteKind::ServiceAccount, &account_name) else {
            return Ok(());
        };
        if self.pods.table().has_any_in(namespace) {
            return Ok(());
        }
        self.writer
            .delete(RemoteKind::ServiceAccount, &account)
            .await
    }

    fn is_of_ended_pod(&self, secret: &RawObject) -> bool {
        let Some(uid) = secret.labels.get(UID_LABEL) else {
            return false;
        };
        let own_names = [
            self.origin.token_secret_name(uid),
            self.origin.variable_secret_name(uid),
        ];
        if !own_names.contains(&secret.name) || self.pods.table().may_run(uid) {
            return false;
        }
        // A Secret with a key is a copy that sync asked for, whatever its name.
        SealedObject::of(secret).record.key.is_empty()
    }
}
