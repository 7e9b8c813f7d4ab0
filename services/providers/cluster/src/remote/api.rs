//! Requests to the remote API server, in JSON, so that fields newer than our types survive.

use farnode_kube::{
    ApiError, Bucket,
    client::{Cluster, ConfigError},
};
use farnode_rules::raw::RawObject;
use http::{Method, header::CONTENT_TYPE};
use kube::Client;
use serde_json::{Value, json};

use super::kind::RemoteKind;
use crate::translate::origin::RemoteName;

/// Every write to an existing object carries its UID, so none can land on a later object of the
/// same name.
pub struct RemoteApi {
    pub cluster: Cluster,
    pub client: Client,
    /// For logs and terminals, which may be silent for any length of time.
    pub streaming_client: Client,
}

impl RemoteApi {
    pub fn new(cluster: Cluster, qps: u32, burst: u32) -> Result<Self, ConfigError> {
        Ok(Self {
            client: cluster.client(Bucket::per_second(qps, burst))?,
            streaming_client: cluster.patient_client(Bucket::per_second(qps, burst))?,
            cluster,
        })
    }

    /// Returns the body of the answer.
    pub async fn get_path(&self, path: &str) -> Result<String, ApiError> {
        self.send(Method::GET, path, None).await
    }

    /// Returns the body of the answer.
    pub async fn post_path(&self, path: &str, body: &Value) -> Result<String, ApiError> {
        self.send(Method::POST, path, Some(body)).await
    }

    pub async fn get(
        &self,
        kind: RemoteKind,
        name: &RemoteName,
    ) -> Result<Option<RawObject>, ApiError> {
        match self.get_path(&kind.object_path(name)).await {
            Ok(json) => Ok(Some(kind.parse(&json)?)),
            Err(error) if error.is(404) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn create(
        &self,
        kind: RemoteKind,
        namespace: &str,
        object: &Value,
    ) -> Result<RawObject, ApiError> {
        let json = self
            .post_path(&kind.collection_path(Some(namespace)), object)
            .await?;
        Ok(kind.parse(&json)?)
    }

    /// Applies a strategic merge patch.
    pub async fn patch(
        &self,
        kind: RemoteKind,
        known: &RawObject,
        patch: Value,
    ) -> Result<RawObject, ApiError> {
        self.write(Method::PATCH, kind, known, patch).await
    }

    /// Applies a strategic merge patch to a subresource of a pod. Returns the whole pod.
    pub async fn patch_pod_subresource(
        &self,
        known: &RawObject,
        subresource: &str,
        mut patch: Value,
    ) -> Result<RawObject, ApiError> {
        patch["metadata"]["uid"] = json!(known.uid);
        let pod_path = RemoteKind::Pod.object_path(&RemoteName::of(known));
        let path = format!("{pod_path}/{subresource}");
        let json = self.send(Method::PATCH, &path, Some(&patch)).await?;
        Ok(RemoteKind::Pod.parse(&json)?)
    }

    /// Replaces the object. Fails with 409 if it has changed since it was read.
    pub async fn replace(
        &self,
        kind: RemoteKind,
        known: &RawObject,
        mut object: Value,
    ) -> Result<RawObject, ApiError> {
        object["metadata"]["resourceVersion"] = json!(known.resource_version);
        self.write(Method::PUT, kind, known, object).await
    }

    /// Deletes the object, with its own grace period unless one is given. It is no error if the
    /// object is gone already, or if its name is another's by now.
    pub async fn delete(
        &self,
        kind: RemoteKind,
        known: &RawObject,
        grace_seconds: Option<u64>,
    ) -> Result<(), ApiError> {
        let options = json!({
            "preconditions": {"uid": known.uid},
            "gracePeriodSeconds": grace_seconds,
        });
        match self.send_delete(kind, known, &options).await {
            Err(error) if error.is(409) => Ok(()),
            other => other,
        }
    }

    /// Deletes the object. Fails with 409 if it has changed since it was read, for then it may no
    /// longer be ours. It is no error if the object is gone already.
    pub async fn delete_if_unchanged(
        &self,
        kind: RemoteKind,
        known: &RawObject,
    ) -> Result<(), ApiError> {
        let preconditions = json!({"uid": known.uid, "resourceVersion": known.resource_version});
        self.send_delete(kind, known, &json!({"preconditions": preconditions}))
            .await
    }

    async fn send_delete(
        &self,
        kind: RemoteKind,
        known: &RawObject,
        options: &Value,
    ) -> Result<(), ApiError> {
        let path = kind.object_path(&RemoteName::of(known));
        match self.send(Method::DELETE, &path, Some(options)).await {
            Err(error) if !error.is(404) => Err(error),
            _ => Ok(()),
        }
    }

    async fn write(
        &self,
        method: Method,
        kind: RemoteKind,
        known: &RawObject,
        mut body: Value,
    ) -> Result<RawObject, ApiError> {
        body["metadata"]["uid"] = json!(known.uid);
        let path = kind.object_path(&RemoteName::of(known));
        let json = self.send(method, &path, Some(&body)).await?;
        Ok(kind.parse(&json)?)
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<String, ApiError> {
        let media_type = if method == Method::PATCH {
            "application/strategic-merge-patch+json"
        } else {
            "application/json"
        };
        let body = body.map(Value::to_string).unwrap_or_default();
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, media_type)
            .body(body.into_bytes())
            .map_err(|error| ApiError::other(&error))?;
        farnode_kube::answers::text(&self.client, request).await
    }
}
