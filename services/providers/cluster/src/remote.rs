//! Requests to the remote API server, in JSON, so that fields newer than our types survive.

use farnode_kube::{
    ApiError, Bucket,
    client::{Cluster, ConfigError},
    raw::RawObject,
};
use farnode_proto::object::Kind;
use farnode_provider_kit::Status;
use kube::Client;
use serde_json::{Value, json};

use crate::origin::Place;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Pod,
    ServiceAccount,
    Object(Kind),
}

impl Resource {
    pub fn kind(self) -> String {
        if let Self::Object(kind) = self {
            kind.to_string()
        } else {
            format!("{self:?}")
        }
    }

    pub fn path(self, namespace: Option<&str>) -> String {
        let scope = namespace
            .map(|namespace| format!("namespaces/{namespace}/"))
            .unwrap_or_default();
        match self {
            Self::Object(kind) => kind.path(namespace),
            _ => format!("/api/v1/{scope}{}s", self.kind().to_lowercase()),
        }
    }

    pub fn at(self, (namespace, name): &Place) -> String {
        format!("{}/{name}", self.path(Some(namespace)))
    }

    pub fn parse(self, json: &str) -> serde_json::Result<RawObject> {
        RawObject::parse(
            json,
            if let Self::Object(kind) = self {
                kind.api_version()
            } else {
                "v1"
            },
            &self.kind(),
        )
    }
}

pub fn place(object: &RawObject) -> Place {
    (object.namespace.clone(), object.name.clone())
}

pub struct Remote {
    pub cluster: Cluster,
    pub client: Client,
    /// For logs and terminals.
    pub patient: Client,
    /// For Ping, which no other work may delay.
    pub probe: Client,
}

impl Remote {
    pub fn new(cluster: Cluster, qps: u32, burst: u32) -> Result<Self, ConfigError> {
        let limit = || Bucket::per_second(qps, burst);
        let probe = cluster
            .without_retries()
            .client(Bucket::per_second(10, 10))?;
        Ok(Self {
            client: cluster.client(limit())?,
            patient: cluster.patient_client(limit())?,
            probe,
            cluster,
        })
    }

    pub async fn send(
        &self,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<String, ApiError> {
        let media = if method == "PATCH" {
            "application/strategic-merge-patch+json"
        } else {
            "application/json"
        };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header(http::header::CONTENT_TYPE, media);
        let request = request.body(body.map(Value::to_string).unwrap_or_default().into_bytes());
        Ok(self
            .client
            .request_text(request.map_err(|error| ApiError::other(&error))?)
            .await?)
    }

    pub async fn get(
        &self,
        resource: Resource,
        place: &Place,
    ) -> Result<Option<RawObject>, ApiError> {
        match self.send("GET", &resource.at(place), None).await {
            Err(error) if error.is(404) => Ok(None),
            other => Ok(Some(resource.parse(&other?)?)),
        }
    }

    pub async fn create(
        &self,
        resource: Resource,
        namespace: &str,
        object: &Value,
    ) -> Result<RawObject, ApiError> {
        Ok(resource.parse(
            &self
                .send("POST", &resource.path(Some(namespace)), Some(object))
                .await?,
        )?)
    }

    /// A PUT or a PATCH, which lands only on that very object.
    pub async fn change(
        &self,
        method: &str,
        resource: Resource,
        held: &RawObject,
        mut body: Value,
    ) -> Result<RawObject, ApiError> {
        body["metadata"]["uid"] = json!(held.uid);
        if method == "PUT" {
            body["metadata"]["resourceVersion"] = json!(held.resource_version);
        }
        Ok(resource.parse(
            &self
                .send(method, &resource.at(&place(held)), Some(&body))
                .await?,
        )?)
    }

    /// Deletes that very object, and with `unchanged` only as it was read. One that is gone already is no error.
    pub async fn delete(
        &self,
        resource: Resource,
        held: &RawObject,
        grace: Option<u64>,
        unchanged: bool,
    ) -> Result<(), ApiError> {
        let preconditions = json!({"uid": held.uid, "resourceVersion": unchanged.then_some(&held.resource_version)});
        let options = json!({"preconditions": preconditions, "gracePeriodSeconds": grace});
        match self
            .send("DELETE", &resource.at(&place(held)), Some(&options))
            .await
        {
            Err(error) if !error.is(404) && (unchanged || !error.is(409)) => Err(error),
            _ => Ok(()),
        }
    }
}

/// Whether the request is sure to have had no effect.
pub fn is_refusal(error: &ApiError) -> bool {
    error
        .code
        .is_some_and(|code| [400, 401, 403, 404, 413, 422].contains(&code))
}

/// The remote's answer, in the terms of the provider contract.
pub fn to_status(error: ApiError) -> Status {
    let (says, message) = (
        |words| error.message.contains(words),
        format!("the remote cluster: {error}"),
    );
    match error.code {
        Some(403) if says("exceeded quota") => Status::resource_exhausted(message),
        Some(403) if says("violates PodSecurity") => Status::invalid_argument(message),
        Some(400 | 413 | 422) => Status::invalid_argument(message),
        _ if is_refusal(&error) => Status::failed_precondition(message),
        _ => Status::unavailable(message),
    }
}

pub fn clash(resource: Resource, (namespace, name): &Place) -> Status {
    let kind = resource.kind();
    Status::failed_precondition(format!(
        "the remote cluster has a {kind} {namespace}/{name} that is not ours; it is left alone"
    ))
}
