//! The kinds of object that we make in the remote, and their paths.

use std::fmt;

use farnode_kube::paths;
use farnode_proto::object::Kind;
use farnode_rules::raw::RawObject;
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};

use crate::translate::origin::RemoteName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RemoteKind {
    Pod,
    ServiceAccount,
    /// A kind that sync asks for copies of.
    Object(Kind),
}

impl RemoteKind {
    pub const SECRET: Self = Self::Object(Kind::Secret);

    /// Whether the provider works without the right to list this kind.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::Object(kind) if kind.is_policy())
    }

    /// The path of the kind's collection, in one namespace or in all.
    pub fn collection_path(self, namespace: Option<&str>) -> String {
        match self {
            Self::Pod => paths::collection_of::<Pod>(namespace),
            Self::ServiceAccount => paths::collection_of::<ServiceAccount>(namespace),
            Self::Object(kind) => paths::collection(kind, namespace),
        }
    }

    pub fn object_path(self, object: &RemoteName) -> String {
        let collection = self.collection_path(Some(&object.namespace));
        format!("{collection}/{}", object.name)
    }

    pub fn parse(self, json: &str) -> serde_json::Result<RawObject> {
        let api_version = match self {
            Self::Pod | Self::ServiceAccount => "v1",
            Self::Object(kind) => kind.api_version(),
        };
        RawObject::parse(json, api_version, &self.to_string())
    }
}

/// Shows the kind as a manifest names it.
impl fmt::Display for RemoteKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Pod => f.write_str("Pod"),
            Self::ServiceAccount => f.write_str("ServiceAccount"),
            Self::Object(kind) => write!(f, "{kind}"),
        }
    }
}
