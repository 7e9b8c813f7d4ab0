//! Makes and deletes the copies of objects that sync asks for.

use std::sync::Arc;

use farnode_proto::{
    object::{Key, Kind},
    provider::ApplyObjectRequest,
};
use farnode_provider_kit::Status;
use farnode_rules::raw::RawObject;
use serde_json::{Value, json};

use super::writer::{IfCopyMissing, RemoteObjectWriter};
use crate::{
    index::objects::RemoteObjectIndex,
    remote::{api::RemoteApi, errors::mutation_status, kind::RemoteKind},
    translate::{
        json::text,
        object::{self, StorageClassMap},
        origin::CopyOrigin,
        seal::{SERVICE_NAME_LABEL, SealedObject},
    },
};

pub struct RemoteObjectCopier {
    pub api: Arc<RemoteApi>,
    pub origin: Arc<CopyOrigin>,
    pub storage_classes: StorageClassMap,
    /// The keys of the labels that our pods lack.
    pub ignored_labels: Vec<String>,
    pub objects: Arc<RemoteObjectIndex>,
    pub writer: RemoteObjectWriter,
}

impl RemoteObjectCopier {
    pub async fn apply(&self, key: &Key, request: &ApplyObjectRequest) -> Result<(), Status> {
        let namespace = self.origin.namespace(&key.namespace)?;
        let mut copy = object::copy(
            &self.origin,
            &self.storage_classes,
            &self.ignored_labels,
            key,
            request,
        )?;
        if key.kind == Kind::EndpointSlice {
            self.give_to_service(&key.namespace, &mut copy)?;
        }
        let if_missing = if request.must_exist {
            IfCopyMissing::Fail
        } else {
            IfCopyMissing::Create
        };
        self.writer
            .put(RemoteKind::Object(key.kind), &namespace, copy, if_missing)
            .await
    }

    /// The copy stays in the ledger until the watch sees it go, since finalizers may hold it.
    pub async fn delete(&self, key: &Key) -> Result<(), Status> {
        let Some(copy) = self.copy_of(key) else {
            return Ok(());
        };
        let kind = RemoteKind::Object(key.kind);
        self.api
            .delete_if_unchanged(kind, &copy)
            .await
            .map_err(mutation_status)
    }

    /// Makes our Service the owner of a slice. The slice then goes with it, and so can never serve
    /// a Service of that name that is somebody else's.
    fn give_to_service(&self, home_namespace: &str, slice: &mut Value) -> Result<(), Status> {
        let name = text(&slice["metadata"]["labels"][SERVICE_NAME_LABEL]);
        let Some(service) = self.copy_of(&Key::new(Kind::Service, home_namespace, name)) else {
            return Err(Status::failed_precondition(format!(
                "its Service {name} has no copy"
            )));
        };
        let owner =
            json!({"apiVersion": "v1", "kind": "Service", "name": name, "uid": service.uid});
        slice["metadata"]["ownerReferences"] = json!([owner]);
        Ok(())
    }

    fn copy_of(&self, key: &Key) -> Option<Arc<RawObject>> {
        // A key that has no valid remote name was never copied.
        let name = self.origin.remote_name(key).ok()?;
        self.objects
            .get(RemoteKind::Object(key.kind), &name)
            .filter(|copy| SealedObject::of(copy).record.may_be_for(&key.to_string()))
    }
}
