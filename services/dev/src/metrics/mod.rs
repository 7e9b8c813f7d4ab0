//! Serves `metrics.k8s.io`, which `kubectl top` and HorizontalPodAutoscalers read.
//!
//! It stands in for metrics-server, of which no built package can be installed. It has no port: the
//! API server reaches it through the `egress` socket, having authorised the request itself.

mod objects;
mod usage;

use std::{convert::Infallible, io, path::PathBuf, sync::Arc};

use farnode_kube::{ApiError, answers};
use http::{Request, Response, StatusCode, Uri, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client, api::ListParams};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::OnceCell,
};
use tokio_rustls::TlsAcceptor;

use self::usage::UsageCache;
use crate::control_plane;

/// The name that the API server dials. No name server knows it.
pub const HOST: &str = "metrics.farnode-dev.invalid";

pub const GROUP: &str = "metrics.k8s.io";
pub const VERSION: &str = "v1beta1";

pub struct MetricsApi {
    /// The control plane's keys, with its kubeconfig. They are made after this is.
    keys: PathBuf,
    client: OnceCell<Client>,
    usage: UsageCache,
}

/// A status, and why.
type MetricsRefusal = (StatusCode, String);

impl MetricsApi {
    pub fn new(keys: PathBuf) -> Self {
        Self {
            keys,
            client: OnceCell::new(),
            usage: UsageCache::default(),
        }
    }

    /// Serves one connection of the API server's.
    pub async fn serve(
        self: Arc<Self>,
        tunnel: impl AsyncRead + AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let acceptor = self.tls().map_err(io::Error::other)?;
        let stream = TokioIo::new(acceptor.accept(tunnel).await?);
        let service = service_fn(|request: Request<_>| self.clone().answer(request.uri().clone()));
        let served = http1::Builder::new()
            .serve_connection(stream, service)
            .await;
        served.map_err(io::Error::other)
    }

    fn tls(&self) -> Result<TlsAcceptor, Box<dyn std::error::Error + Send + Sync>> {
        let certificate = CertificateDer::from_pem_file(self.keys.join("apiserver.crt"))?;
        let key = PrivateKeyDer::from_pem_file(self.keys.join("apiserver.key"))?;
        let config = ServerConfig::builder_with_provider(farnode_server::crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)?;
        Ok(Arc::new(config).into())
    }

    async fn answer(self: Arc<Self>, uri: Uri) -> Result<Response<String>, Infallible> {
        let (status, body) = match self.route(&uri).await {
            Ok(body) => (StatusCode::OK, body),
            Err((status, message)) => (status, objects::failure(status, &message)),
        };
        let mut response = Response::new(body.to_string());
        *response.status_mut() = status;
        let json = http::HeaderValue::from_static("application/json");
        response.headers_mut().insert(CONTENT_TYPE, json);
        Ok(response)
    }

    async fn route(&self, uri: &Uri) -> Result<Value, MetricsRefusal> {
        let mut params = ListParams::default();
        for (name, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
            match &*name {
                "labelSelector" => params = params.labels(&value),
                "fieldSelector" => params = params.fields(&value),
                "watch" if value != "false" => {
                    let why = "metrics cannot be watched".to_owned();
                    return Err((StatusCode::METHOD_NOT_ALLOWED, why));
                }
                _ => {}
            }
        }
        let named = |name| ListParams::default().fields(&format!("metadata.name={name}"));
        let not_found = |what| {
            (
                StatusCode::NOT_FOUND,
                format!("there are no metrics of {what}"),
            )
        };

        let segments: Vec<_> = uri.path().trim_matches('/').split('/').collect();
        let ["apis", GROUP, VERSION, rest @ ..] = &segments[..] else {
            return Err(not_found(uri.path()));
        };
        let list = |kind, items| objects::typed(kind, json!({"metadata": {}, "items": items}));
        match *rest {
            [] => Ok(objects::resources()),
            ["nodes"] => Ok(list("NodeMetricsList", self.nodes(params).await?)),
            ["nodes", name] => self
                .nodes(named(name))
                .await?
                .pop()
                .ok_or_else(|| not_found(name)),
            ["pods"] => Ok(list("PodMetricsList", self.pods(None, params).await?)),
            ["namespaces", namespace, "pods"] => Ok(list(
                "PodMetricsList",
                self.pods(Some(namespace), params).await?,
            )),
            ["namespaces", namespace, "pods", name] => {
                let mut found = self.pods(Some(namespace), named(name)).await?;
                found.pop().ok_or_else(|| not_found(name))
            }
            _ => Err(not_found(uri.path())),
        }
    }

    async fn nodes(&self, params: ListParams) -> Result<Vec<Value>, MetricsRefusal> {
        let client = self.client().await?;
        let api = Api::<Node>::all(client.clone());
        let nodes = answers::list_metadata(&api, &params)
            .await
            .map_err(refusal)?;
        let usage = self.usage.read(client).await.map_err(refusal)?;
        Ok(nodes
            .iter()
            .filter_map(|node| objects::node(node, &usage))
            .collect())
    }

    async fn pods(
        &self,
        namespace: Option<&str>,
        params: ListParams,
    ) -> Result<Vec<Value>, MetricsRefusal> {
        let client = self.client().await?;
        let api: Api<Pod> = match namespace {
            Some(namespace) => Api::namespaced(client.clone(), namespace),
            None => Api::all(client.clone()),
        };
        let pods = answers::list_metadata(&api, &params)
            .await
            .map_err(refusal)?;
        let usage = self.usage.read(client).await.map_err(refusal)?;
        Ok(pods
            .iter()
            .filter_map(|pod| objects::pod(pod, &usage))
            .collect())
    }

    async fn client(&self) -> Result<&Client, MetricsRefusal> {
        let kubeconfig = self.keys.join("kubeconfig");
        let client = self
            .client
            .get_or_try_init(|| control_plane::client(&kubeconfig))
            .await;
        client.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))
    }
}

fn refusal(error: ApiError) -> MetricsRefusal {
    if error.is(400) {
        return (StatusCode::BAD_REQUEST, error.message);
    }
    (StatusCode::SERVICE_UNAVAILABLE, error.message)
}
