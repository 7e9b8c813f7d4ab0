//! Remote namespaces, and what our pods need in them besides copies: the empty account, and their tokens.

use std::{collections::HashMap, sync::Arc};

use farnode_kube::ApiError;
use farnode_proto::object::Kind;
use farnode_provider_kit::Status;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::RwLock;

use crate::{
    backend::Provider,
    objects::Sealed,
    origin::{Record, UID},
    remote::{Resource, to_status},
    translate::object::seal,
};

pub const SECRETS: Resource = Resource::Object(Kind::Secret);

pub const POD_SECURITY: &str = "pod-security.kubernetes.io/enforce";

/// Starts share a namespace's lock, and its sweep has it alone.
#[derive(Default)]
pub struct Locks(Mutex<HashMap<String, Arc<RwLock<()>>>>);

impl Locks {
    pub fn of(&self, namespace: &str) -> Arc<RwLock<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| Arc::strong_count(lock) > 1);
        locks.entry(namespace.to_owned()).or_default().clone()
    }
}

impl Provider {
    /// Returns its metadata. One that exists is used as it is.
    pub async fn ensure_namespace(&self, name: &str) -> Result<Value, Status> {
        let path = format!("/api/v1/namespaces/{name}");
        let mut answer = self.remote.send("GET", &path, None).await;
        if answer.as_ref().is_err_and(|error| error.is(404)) {
            let mut labels = self.origin()?.labels();
            labels.insert(POD_SECURITY.to_owned(), "baseline".to_owned());
            answer = self
                .remote
                .send(
                    "POST",
                    "/api/v1/namespaces",
                    Some(&json!({"metadata": {"name": name, "labels": labels}})),
                )
                .await;
        }
        if answer.as_ref().is_err_and(|error| error.is(409)) {
            answer = self.remote.send("GET", &path, None).await;
        }
        let namespace = answer
            .and_then(|json| Ok(serde_json::from_str::<Value>(&json)?))
            .map_err(to_status)?;
        Ok(namespace["metadata"].clone())
    }

    pub async fn ensure_account(&self, namespace: &str) -> Result<(), Status> {
        let origin = self.origin()?;
        let account = json!({"metadata": {"name": origin.account(), "labels": origin.labels()}, "automountServiceAccountToken": false});
        self.put(
            Resource::ServiceAccount,
            namespace,
            seal(account, Record::new("")),
        )
        .await
    }

    /// Deletes the tokens of pods that have ended, and the account once no pod is left.
    pub async fn sweep(&self, namespace: &str) -> Result<(), ApiError> {
        let lock = self.namespaces.of(namespace);
        let Ok(origin) = self.origin() else {
            return Ok(());
        };
        let _alone = lock.write().await;
        for secret in self.store(SECRETS).in_namespace(namespace) {
            let uid = secret
                .labels
                .get(UID)
                .filter(|uid| secret.name == origin.token_secret(uid));
            if uid.is_some_and(|uid| !self.pods.lock().may_run(uid))
                && Sealed::of(&secret).record.key.is_empty()
            {
                self.discard(SECRETS, &secret).await?;
                self.forget(SECRETS, &secret);
            }
        }
        let account = self
            .store(Resource::ServiceAccount)
            .get(&(namespace.to_owned(), origin.account()));
        if let Some(account) = account.filter(|_| !self.pods.lock().has_any_in(namespace)) {
            self.discard(Resource::ServiceAccount, &account).await?;
            self.forget(Resource::ServiceAccount, &account);
        }
        Ok(())
    }
}
