//! Takes each request through authentication and authorisation to its handler.

use std::sync::Arc;

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use farnode_clients::provider::{Provider, Session};
use farnode_kube::{ApiError, names::is_dns_subdomain};
use farnode_proto::provider::Capability;
use farnode_server::text;
use http::{Method, StatusCode, header::CONTENT_TYPE};
use k8s_openapi::api::{authentication::v1::UserInfo, core::v1::Pod};
use kube::{Api, Client, ResourceExt, api::ListParams};
use tonic::{Code, Status};

use crate::{
    Nodes, auth::Gate, logs, metrics, port_forward, process, serve::Peer, spdy::Patience,
    upgrade::Upgrade,
};

pub type Request = http::Request<hyper::body::Incoming>;

pub struct Routes {
    pub client: Client,
    pub nodes: Arc<dyn Nodes>,
    pub gate: Gate,
    pub patience: Patience,
    pub rates: metrics::Rates,
}

/// An answer other than success.
#[derive(Debug)]
pub struct Refusal(pub StatusCode, pub String);

impl Refusal {
    pub fn bad(message: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, message.into())
    }
}

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        Self(
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("a request to the API server failed: {error}"),
        )
    }
}

/// A provider, connected for one request.
pub struct Upstream {
    pub provider: Provider,
    pub session: Session,
}

impl Upstream {
    /// Fails at once if the provider lacks the capability.
    pub async fn open(provider: Provider, capability: Capability) -> Result<Self, Refusal> {
        let session = Session::open(&provider.address, &provider.identity(), "")
            .await
            .map_err(|status| refusal(&provider, &status))?;
        if !session.info.can(capability) {
            return Err(unsupported(&provider, &capability.label()));
        }
        Ok(Self { provider, session })
    }

    pub fn refusal(&self, status: &Status) -> Refusal {
        refusal(&self.provider, status)
    }
}

/// The API server passes a kubelet's words on to the user for 400 and 500, and replaces them for other codes.
fn refusal(provider: &Provider, status: &Status) -> Refusal {
    match status.code() {
        Code::FailedPrecondition | Code::InvalidArgument => Refusal::bad(text::status(status)),
        Code::NotFound | Code::Unimplemented => Refusal::bad(format!(
            "provider {}: {}",
            provider.name,
            text::status(status)
        )),
        _ => Refusal(
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("provider {}: {}", provider.name, text::status(status)),
        ),
    }
}

fn unsupported(provider: &Provider, feature: &str) -> Refusal {
    Refusal::bad(format!(
        "provider {} does not support {feature}",
        provider.name
    ))
}

/// A request's query.
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn parse(text: &str) -> Self {
        Self(
            form_urlencoded::parse(text.as_bytes())
                .into_owned()
                .collect(),
        )
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0
            .iter()
            .filter(move |(key, _)| key == name)
            .map(|(_, value)| value.as_str())
    }

    pub fn is_set(&self, name: &str) -> bool {
        self.all(name)
            .next()
            .is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
    }
}

impl Routes {
    pub async fn answer(&self, request: Request, peer: Peer) -> Response {
        // The query stays out of the log: it holds exec's command.
        let path = text::one_line(request.uri().path());
        let response = self
            .route(request, peer)
            .await
            .unwrap_or_else(|Refusal(code, message)| {
                (code, text::one_line(&message)).into_response()
            });
        tracing::debug!(path, status = response.status().as_u16(), "answered");
        response
    }

    async fn route(&self, request: Request, peer: Peer) -> Result<Response, Refusal> {
        let user = self
            .gate
            .authenticate(&peer.certificates, request.headers())
            .await?;
        let (uri, is_get) = (request.uri().clone(), request.method() == Method::GET);
        let (path, query): (Vec<_>, _) = (
            uri.path().trim_matches('/').split('/').collect(),
            Query::parse(uri.query().unwrap_or_default()),
        );
        let upgrades = matches!(path[..], ["exec" | "attach" | "portForward", ..]);
        if !(is_get || (upgrades && request.method() == Method::POST)) {
            return Err(Refusal(
                StatusCode::METHOD_NOT_ALLOWED,
                "the method is not allowed".to_owned(),
            ));
        }
        // These do more than read, whichever method opens them.
        let pod = |namespace, name, container| {
            self.pod(
                &user,
                if upgrades { "create" } else { "get" },
                namespace,
                name,
                container,
            )
        };
        match path[..] {
            ["containerLogs", namespace, name, container] => {
                let (uid, provider) = pod(namespace, name, Some(container)).await?;
                logs::serve(provider, uid, container, &query).await
            }
            [verb @ ("exec" | "attach"), namespace, name, container] => {
                let (uid, provider) = pod(namespace, name, Some(container)).await?;
                tracing::info!(
                    user = user.username.as_deref().map(text::one_line),
                    namespace,
                    pod = name,
                    container,
                    "{verb}"
                );
                process::serve(
                    Upgrade {
                        request,
                        peer,
                        patience: self.patience,
                    },
                    provider,
                    uid,
                    container,
                    &query,
                    verb == "exec",
                )
                .await
            }
            ["portForward", namespace, name] => {
                let (uid, provider) = pod(namespace, name, None).await?;
                tracing::info!(
                    user = user.username.as_deref().map(text::one_line),
                    namespace,
                    pod = name,
                    "port-forward"
                );
                port_forward::serve(
                    Upgrade {
                        request,
                        peer,
                        patience: self.patience,
                    },
                    provider,
                    uid,
                )
                .await
            }
            ["nodes", node, ref rest @ ..] => self.node(&user, Some(node.to_owned()), rest).await,
            ref rest => self.node(&user, self.nodes.only(), rest).await,
        }
    }

    /// The pod's UID and provider, by the API server's word. Whether it exists is told only to those who may know.
    async fn pod(
        &self,
        user: &UserInfo,
        verb: &str,
        namespace: &str,
        name: &str,
        container: Option<&str>,
    ) -> Result<(String, Provider), Refusal> {
        let pod = match is_dns_subdomain(namespace) && is_dns_subdomain(name) {
            true => Api::<Pod>::namespaced(self.client.clone(), namespace)
                .get_opt(name)
                .await
                .map_err(ApiError::from)?,
            false => None,
        };
        let found = pod.and_then(|pod| {
            let (uid, spec) = (pod.uid()?, pod.spec?);
            Some((uid, self.nodes.provider_of(spec.node_name.as_ref()?)?, spec))
        });
        let node = found
            .as_ref()
            .and_then(|(.., spec)| spec.node_name.clone())
            .or_else(|| self.nodes.only());
        self.gate
            .authorize(user, verb, &node.unwrap_or_default(), &["proxy"])
            .await?;

        let (uid, provider, spec) = found.ok_or_else(|| {
            Refusal(
                StatusCode::NOT_FOUND,
                format!("there is no pod {namespace}/{name} on these nodes"),
            )
        })?;
        match container {
            Some(name)
                if spec
                    .ephemeral_containers
                    .iter()
                    .flatten()
                    .any(|own| own.name == name) =>
            {
                Err(unsupported(&provider, "ephemeral containers"))
            }
            Some(name)
                if spec
                    .containers
                    .iter()
                    .chain(spec.init_containers.iter().flatten())
                    .all(|own| own.name != name) =>
            {
                Err(Refusal(
                    StatusCode::NOT_FOUND,
                    format!("the pod has no container {name}"),
                ))
            }
            _ => Ok((uid, provider)),
        }
    }

    async fn node(
        &self,
        user: &UserInfo,
        name: Option<String>,
        path: &[&str],
    ) -> Result<Response, Refusal> {
        let subresources: &[&str] = match path {
            ["stats", ..] => &["stats"],
            ["metrics", ..] => &["metrics"],
            ["pods"] => &["pods", "proxy"],
            ["healthz"] => &["healthz", "proxy"],
            _ => &["proxy"],
        };
        self.gate
            .authorize(
                user,
                "get",
                name.as_deref().unwrap_or_default(),
                subresources,
            )
            .await?;
        let missing = |what: &str| Refusal(StatusCode::NOT_FOUND, what.to_owned());
        let served = || {
            let name = name.as_deref().ok_or_else(|| {
                missing("this port serves several nodes; put /nodes/NAME before the path")
            })?;
            self.nodes
                .provider_of(name)
                .map(|provider| (name, provider))
                .ok_or_else(|| missing("no such node is served here"))
        };
        match path {
            ["healthz"] if name.is_none() => Ok("ok".into_response()),
            ["healthz"] => served().map(|_| "ok".into_response()),
            ["pods"] => {
                let bound = ListParams::default().fields(&format!("spec.nodeName={}", served()?.0));
                let list = kube::core::Request::new("/api/v1/pods")
                    .list(&bound)
                    .map_err(ApiError::from)?;
                Ok((
                    [(CONTENT_TYPE, "application/json")],
                    Body::from(
                        self.client
                            .request_text(list)
                            .await
                            .map_err(ApiError::from)?,
                    ),
                )
                    .into_response())
            }
            ["stats", "summary"] | ["metrics", "resource"] => {
                let (name, provider) = served()?;
                let reading = metrics::read(&self.client, provider, name).await?;
                Ok(match path[0] {
                    "stats" => (
                        [(CONTENT_TYPE, "application/json")],
                        reading.summary(&self.rates).to_string(),
                    )
                        .into_response(),
                    _ => (
                        [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
                        reading.prometheus(),
                    )
                        .into_response(),
                })
            }
            _ => Err(missing("there is no such path")),
        }
    }
}
