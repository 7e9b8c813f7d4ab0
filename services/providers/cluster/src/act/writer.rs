//! Makes and updates our objects in the remote, other than pods, and never anybody else's.

use std::sync::Arc;

use farnode_core::names::is_dns_subdomain;
use farnode_kube::ApiError;
use farnode_proto::object::Kind;
use farnode_provider_kit::Status;
use farnode_rules::raw::RawObject;
use serde_json::{Value, json};

use crate::{
    index::objects::RemoteObjectIndex,
    remote::{
        api::RemoteApi,
        errors::{mutation_status, name_clash},
        kind::RemoteKind,
    },
    translate::{
        json::text,
        neighbours::POD_SECURITY_LABEL,
        origin::{CopyOrigin, RECORD_ANNOTATION, RemoteName},
        pod::{NeededCopy, PodCopy},
        record::OriginRecord,
        seal::{SealedObject, seal},
    },
};

const NAMESPACES_PATH: &str = "/api/v1/namespaces";

/// How often a write is tried while the object turns out to differ from what we knew of it.
const MAX_ATTEMPTS: u32 = 4;

/// What to do about an object that does not exist.
#[derive(Clone, Copy, PartialEq)]
pub enum IfCopyMissing {
    Create,
    Fail,
}

#[derive(Clone)]
pub struct RemoteObjectWriter {
    pub api: Arc<RemoteApi>,
    pub origin: Arc<CopyOrigin>,
    pub objects: Arc<RemoteObjectIndex>,
}

impl RemoteObjectWriter {
    /// Returns the namespace's metadata. A namespace that exists is used as it is.
    pub async fn ensure_namespace(&self, name: &str) -> Result<Value, Status> {
        let path = format!("{NAMESPACES_PATH}/{name}");
        let mut answer = self.api.get_path(&path).await;
        if answer.as_ref().is_err_and(|error| error.is(404)) {
            let mut labels = self.origin.labels();
            labels.insert(POD_SECURITY_LABEL.to_owned(), "baseline".to_owned());
            let namespace = json!({"metadata": {"name": name, "labels": labels}});
            answer = self.api.post_path(NAMESPACES_PATH, &namespace).await;
        }
        // Another call has just made it.
        if answer.as_ref().is_err_and(|error| error.is(409)) {
            answer = self.api.get_path(&path).await;
        }

        let json = answer.map_err(mutation_status)?;
        let namespace: Value =
            serde_json::from_str(&json).map_err(|error| mutation_status(error.into()))?;
        Ok(namespace["metadata"].clone())
    }

    /// Makes the ServiceAccount that our pods in the namespace run as.
    pub async fn ensure_account(&self, namespace: &str) -> Result<(), Status> {
        let account = json!({
            "metadata": {"name": self.origin.account_name(), "labels": self.origin.labels()},
            "automountServiceAccountToken": false,
        });
        let account = seal(account, OriginRecord::new(""));
        self.put(
            RemoteKind::ServiceAccount,
            namespace,
            account,
            IfCopyMissing::Create,
        )
        .await
    }

    /// Writes the Secrets with the pod's tokens and variables, if it has any.
    pub async fn put_secrets(&self, pod: &PodCopy) -> Result<(), Status> {
        for secret in pod.secrets.iter().cloned() {
            let namespace = &pod.name.namespace;
            self.put(RemoteKind::SECRET, namespace, secret, IfCopyMissing::Create)
                .await?;
        }
        Ok(())
    }

    /// Fails if the pod would use somebody else's object, or lacks one that it requires.
    pub async fn check_needs(&self, pod: &PodCopy) -> Result<(), Status> {
        for needed in &pod.needs {
            self.check_needed_copy(&pod.name.namespace, needed).await?;
        }
        Ok(())
    }

    async fn check_needed_copy(&self, namespace: &str, needed: &NeededCopy) -> Result<(), Status> {
        let kind = RemoteKind::Object(needed.kind);
        let name = RemoteName::new(namespace, &needed.name);
        // No object can have an invalid name, and such a name is not safe in a path.
        if self.objects.get(kind, &name).is_some() || !is_dns_subdomain(&needed.name) {
            return Ok(());
        }
        match self.api.get(kind, &name).await.map_err(mutation_status)? {
            Some(found) if !self.origin.owns(&found.labels) => Err(name_clash(kind, &name)),
            None if !needed.optional => Err(Status::failed_precondition(format!(
                "the {kind} {} has not arrived",
                needed.name
            ))),
            _ => Ok(()),
        }
    }

    /// Makes the sealed object, or brings ours of that name in line with it. Fails, and changes
    /// nothing, if the name is that of somebody else's object or of another original's copy.
    pub async fn put(
        &self,
        kind: RemoteKind,
        namespace: &str,
        wanted: Value,
        if_missing: IfCopyMissing,
    ) -> Result<(), Status> {
        let wanted = SealedObject::new(wanted);
        let name = RemoteName::new(namespace, text(&wanted.object["metadata"]["name"]));
        let mut existing = self.objects.get(kind, &name);
        let mut attempts = 0;
        loop {
            let answer = match &existing {
                Some(existing) => {
                    let current = SealedObject::of(existing);
                    // Two home namespaces can share a remote one, and each have a Service of the
                    // same name.
                    let is_this_copy = current.record.may_be_for(&wanted.record.key);
                    if !self.origin.owns(&existing.labels) || !is_this_copy {
                        return Err(name_clash(kind, &name));
                    }
                    self.update(kind, existing, &current, &wanted).await
                }
                None if if_missing == IfCopyMissing::Create => {
                    self.api.create(kind, namespace, &wanted.object).await
                }
                None => {
                    let message = "its copy is gone from the remote cluster";
                    return Err(Status::failed_precondition(message));
                }
            };
            let error = match answer {
                Ok(written) => return self.accept(kind, written).await.map_err(mutation_status),
                Err(error) => error,
            };

            attempts += 1;
            let was_out_of_date = error.is(404) || error.is(409);
            if !was_out_of_date || attempts == MAX_ATTEMPTS {
                return Err(mutation_status(error));
            }
            if error.is(404) && existing.is_none() {
                self.ensure_namespace(namespace).await?;
            } else {
                let live = self.api.get(kind, &name).await.map_err(mutation_status)?;
                existing = live.map(Arc::new);
            }
        }
    }

    /// Deletes an object, unless it has changed since it was read, and takes it out of the index.
    pub async fn delete(&self, kind: RemoteKind, known: &RawObject) -> Result<(), ApiError> {
        self.api.delete_if_unchanged(kind, known).await?;
        self.objects.remove(kind, known);
        Ok(())
    }

    /// `current` is `existing`, parsed. Returns the object as it is afterwards.
    async fn update(
        &self,
        kind: RemoteKind,
        existing: &RawObject,
        current: &SealedObject,
        wanted: &SealedObject,
    ) -> Result<RawObject, ApiError> {
        if current.record == wanted.record && current.is_intact() {
            return Ok(existing.clone());
        }
        // A claim's spec cannot change, and making the claim anew would lose its data.
        if kind == RemoteKind::Object(Kind::PersistentVolumeClaim) {
            let patch = json!({"metadata": wanted.object["metadata"]});
            return self.api.patch(kind, existing, patch).await;
        }

        // A Service that becomes headless, or ceases to be, has to be made anew. A PUT with no
        // address would succeed, but keep the old "None".
        if is_headless(&current.object) == is_headless(&wanted.object) {
            match self
                .api
                .replace(kind, existing, wanted.object.clone())
                .await
            {
                Err(error) if is_about_immutable_field(&error) => {}
                answer => return answer,
            }
        }
        self.delete(kind, existing).await?;
        self.api
            .create(kind, &existing.namespace, &wanted.object)
            .await
    }

    /// Takes in the answer to a write. What the remote's defaults and webhooks have made of the
    /// object is sealed as ours, or we would restore it for ever.
    async fn accept(&self, kind: RemoteKind, mut written: RawObject) -> Result<(), ApiError> {
        let stored = SealedObject::of(&written);
        if !stored.is_intact() {
            let resealed = seal(stored.object, stored.record);
            let record = &resealed["metadata"]["annotations"][RECORD_ANNOTATION];
            let patch = json!({"metadata": {"annotations": {RECORD_ANNOTATION: record}}});
            written = self.api.patch(kind, &written, patch).await?;
        }
        self.objects.put(kind, written);
        Ok(())
    }
}

fn is_headless(object: &Value) -> bool {
    object["spec"]["clusterIP"] == "None"
}

fn is_about_immutable_field(error: &ApiError) -> bool {
    error.is(422)
        && (error.message.contains("immutable") || error.message.contains("may not change"))
}
