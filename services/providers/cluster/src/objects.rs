//! Makes and deletes our objects in the remote, and never anybody else's.

use farnode_kube::{ApiError, non_empty, raw::RawObject};
use farnode_proto::{
    object::{Key, Kind},
    provider::{ApplyObjectRequest, ObjectStatus},
};
use farnode_provider_kit::Status;
use serde_json::{Value, json};

use crate::{
    backend::{Chore, Provider},
    origin::{Place, RECORD, Record, UID},
    remote::{Resource, clash, to_status},
    translate::object::{self, SERVICE_NAME, fingerprint},
};

/// An object, read for what it says of itself.
pub struct Sealed {
    pub record: Record,
    pub object: Value,
}

impl Sealed {
    pub fn of(raw: &RawObject) -> Self {
        Self::new(serde_json::from_str(&raw.json).unwrap_or_default())
    }

    fn new(object: Value) -> Self {
        Self {
            record: Record::read(object["metadata"]["annotations"][RECORD].as_str()),
            object,
        }
    }

    /// Whether it is as we wrote it.
    pub fn is_intact(&self) -> bool {
        self.record.fingerprint == fingerprint(&self.object)
    }
}

impl Provider {
    pub fn object_changed(&self, resource: Resource, raw: &RawObject, gone: bool) {
        let sealed = Sealed::of(raw);
        let at = (resource, crate::remote::place(raw));
        // One whose record has been damaged is still the copy, and so gets restored.
        let key = non_empty(sealed.record.key.clone())
            .or_else(|| self.keys.lock().get(&at).cloned())
            .unwrap_or_default();
        if key.is_empty() {
            // An account, or a pod's tokens.
            raw.labels
                .get(UID)
                .into_iter()
                .for_each(|uid| self.chores.add(Chore::Pod(uid.clone())));
            return self.chores.add(Chore::Namespace(raw.namespace.clone()));
        }
        // Somebody's duplicate of our copy, or one from before --namespace-template changed, is not the copy.
        let place = key
            .parse::<Key>()
            .ok()
            .filter(|key| Resource::Object(key.kind) == resource)
            .and_then(|key| self.place_of(&key).ok());
        if place.as_ref() != Some(&at.1) {
            return;
        }

        if gone {
            self.keys.lock().remove(&at);
            return self.ledger.forget_object(&key);
        }
        self.keys.lock().insert(at, key.clone());
        let deleted = !sealed.object["metadata"]["deletionTimestamp"].is_null();
        let state = if deleted {
            "Terminating"
        } else {
            sealed.object["status"]["phase"]
                .as_str()
                .unwrap_or_default()
        };
        let digest = if sealed.is_intact() {
            sealed.record.digest.clone()
        } else {
            String::new()
        };
        self.ledger.show_object(ObjectStatus {
            key,
            digest,
            state: state.to_owned(),
        });
    }

    fn place_of(&self, key: &Key) -> Result<Place, Status> {
        let origin = self.origin()?;
        Ok((origin.namespace(&key.namespace)?, origin.object_name(key)))
    }

    pub async fn copy(&self, key: &Key, request: &ApplyObjectRequest) -> Result<(), Status> {
        let (namespace, _) = self.place_of(key)?;
        let mut copy = object::copy(self.origin()?, &self.args.storage_class, key, request)?;
        if key.kind == Kind::EndpointSlice {
            let name = copy["metadata"]["labels"][SERVICE_NAME]
                .as_str()
                .unwrap_or_default();
            let service = self.held(&Key::new(Kind::Service, &key.namespace, name))?;
            let service = service.ok_or_else(|| {
                Status::failed_precondition(format!("its Service {name} has no copy"))
            })?;
            // So that it goes with our Service, and can never serve one of that name that is somebody else's.
            copy["metadata"]["ownerReferences"] =
                json!([{"apiVersion": "v1", "kind": "Service", "name": name, "uid": service.uid}]);
        }
        self.put_if(
            !request.must_exist,
            Resource::Object(key.kind),
            &namespace,
            copy,
        )
        .await
    }

    pub async fn delete_copy(&self, key: &Key) -> Result<(), Status> {
        match self.held(key) {
            Ok(Some(held)) => self
                .discard(Resource::Object(key.kind), &held)
                .await
                .map_err(to_status),
            // A key that has no place was never copied.
            _ => Ok(()),
        }
    }

    fn held(&self, key: &Key) -> Result<Option<std::sync::Arc<RawObject>>, Status> {
        let held = self
            .store(Resource::Object(key.kind))
            .get(&self.place_of(key)?);
        Ok(held.filter(|held| ["", &key.to_string()].contains(&&*Sealed::of(held).record.key)))
    }

    /// Deletes an object as we know it: one that has changed meanwhile may no longer be ours.
    pub async fn discard(&self, resource: Resource, held: &RawObject) -> Result<(), ApiError> {
        self.remote.delete(resource, held, None, true).await
    }

    /// Makes the object, or brings ours of that name in line with it.
    pub async fn put(
        &self,
        resource: Resource,
        namespace: &str,
        wanted: Value,
    ) -> Result<(), Status> {
        self.put_if(true, resource, namespace, wanted).await
    }

    async fn put_if(
        &self,
        may_create: bool,
        resource: Resource,
        namespace: &str,
        wanted: Value,
    ) -> Result<(), Status> {
        let (origin, wanted) = (self.origin()?, Sealed::new(wanted));
        let place = (
            namespace.to_owned(),
            wanted.object["metadata"]["name"]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
        );
        let mut held = self.store(resource).get(&place).map(|held| (*held).clone());
        let mut tries = 0;
        loop {
            let written = match held.as_ref().map(|raw| (raw, Sealed::of(raw))) {
                None if !may_create => {
                    return Err(Status::failed_precondition(
                        "its copy is gone from the remote cluster",
                    ));
                }
                None => {
                    self.remote
                        .create(resource, namespace, &wanted.object)
                        .await
                }
                // Two home namespaces can share a remote one, and each have a Service of one name.
                Some((raw, sealed))
                    if !origin.owns(&raw.labels)
                        || !["", &wanted.record.key].contains(&&*sealed.record.key) =>
                {
                    return Err(clash(resource, &place));
                }
                Some((raw, sealed)) if sealed.record == wanted.record && sealed.is_intact() => {
                    Ok(raw.clone())
                }
                Some((raw, _)) => self.replace(resource, raw, &wanted.object).await,
            };
            tries += 1;
            match written {
                Ok(written) => return self.accept(resource, written).await.map_err(to_status),
                Err(error) if tries == 4 || !(error.is(404) || error.is(409)) => {
                    return Err(to_status(error));
                }
                Err(error) if error.is(404) && held.is_none() => {
                    drop(self.ensure_namespace(namespace).await?)
                }
                Err(_) => held = self.remote.get(resource, &place).await.map_err(to_status)?,
            }
        }
    }

    async fn replace(
        &self,
        resource: Resource,
        held: &RawObject,
        wanted: &Value,
    ) -> Result<RawObject, ApiError> {
        if resource == Resource::Object(Kind::PersistentVolumeClaim) {
            return self
                .remote
                .change(
                    "PATCH",
                    resource,
                    held,
                    json!({"metadata": wanted["metadata"]}),
                )
                .await;
        }
        // A PUT with no address would keep the old "None".
        let headless = |service: &Value| service["spec"]["clusterIP"] == "None";
        if headless(&Sealed::of(held).object) == headless(wanted) {
            let unchangeable = |error: &ApiError| {
                error.is(422)
                    && ["immutable", "may not change"]
                        .iter()
                        .any(|words| error.message.contains(words))
            };
            match self
                .remote
                .change("PUT", resource, held, wanted.clone())
                .await
            {
                Err(error) if unchangeable(&error) => {}
                other => return other,
            }
        }
        self.discard(resource, held).await?;
        self.forget(resource, held);
        self.remote.create(resource, &held.namespace, wanted).await
    }

    /// What the remote's defaults and webhooks made of our write counts as ours, or we would write for ever.
    async fn accept(&self, resource: Resource, mut written: RawObject) -> Result<(), ApiError> {
        let sealed = Sealed::of(&written);
        if !sealed.is_intact() {
            let resealed = object::seal(sealed.object, sealed.record);
            let patch = json!({"metadata": {"annotations": {RECORD: resealed["metadata"]["annotations"][RECORD]}}});
            written = self
                .remote
                .change("PATCH", resource, &written, patch)
                .await?;
        }
        self.remember(resource, written);
        Ok(())
    }
}
