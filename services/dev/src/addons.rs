//! The objects that make a cluster of `dev --containers` whole: a default StorageClass, the DNS
//! Service, and the metrics API. `dev` adds them only to a cluster that it has started.

use farnode_core::keys;
use farnode_kube::{ApiError, answers};
use http::{Method, Request, header::CONTENT_TYPE};
use kube::Client;
use serde_json::{Value, json};

use crate::{metrics, network::ClusterNetwork, ranges::nth};

const CLASSES: &str = "/apis/storage.k8s.io/v1/storageclasses";
const SERVICES: &str = "/api/v1/namespaces/kube-system/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices";
const API_SERVICES: &str = "/apis/apiregistration.k8s.io/v1/apiservices";

const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const DEV: &str = "farnode-dev";
const IS_DEFAULT: &str = "storageclass.kubernetes.io/is-default-class";
const CLASS: &str = "farnode";
const DNS_SERVICE: &str = "kube-dns";
const DNS_SLICE: &str = "kube-dns-farnode-dev";
const METRICS_API: &str = "v1beta1.metrics.k8s.io";
const METRICS_SERVICE: &str = "farnode-dev-metrics";

/// Creates those that are missing. One that the user has changed or replaced stays as it is. Each is
/// tried, even if another has failed.
pub async fn install(
    client: &Client,
    network: &ClusterNetwork,
    has_dns_service: bool,
) -> Result<(), ApiError> {
    let class = install_class(client).await;
    let metrics = install_metrics_api(client).await;
    let dns = if has_dns_service {
        install_dns_service(client, network).await
    } else {
        remove_dns_service(client).await
    };
    class.and(metrics).and(dns)
}

async fn install_class(client: &Client) -> Result<(), ApiError> {
    let classes = call(client, Method::GET, CLASSES, None).await?;
    let mut classes = classes["items"].as_array().into_iter().flatten();
    let is_default = !classes.any(|class| class["metadata"]["annotations"][IS_DEFAULT] == "true");
    create(client, CLASSES, storage_class(is_default)).await?;

    // The user may have applied the class before, from its manifest, which says nothing of this.
    let mut class = get(client, CLASSES, CLASS).await?;
    let is_undecided = class["metadata"]["annotations"][IS_DEFAULT].is_null();
    if is_default && is_undecided && class["provisioner"] == keys::PROVISIONER {
        class["metadata"]["annotations"][IS_DEFAULT] = "true".into();
        call(
            client,
            Method::PUT,
            &format!("{CLASSES}/{CLASS}"),
            Some(class),
        )
        .await?;
    }
    Ok(())
}

async fn install_metrics_api(client: &Client) -> Result<(), ApiError> {
    create(client, SERVICES, metrics_service()).await?;
    create(client, API_SERVICES, metrics_api()).await
}

async fn install_dns_service(client: &Client, network: &ClusterNetwork) -> Result<(), ApiError> {
    let slice = get(client, SLICES, DNS_SLICE).await?;
    if slice["endpoints"][0]["addresses"][0] != network.node_address().to_string() {
        delete_ours(client, SLICES, DNS_SLICE).await?;
    }
    create(client, SERVICES, dns_service(network)).await?;
    create(client, SLICES, dns_slice(network)).await
}

async fn remove_dns_service(client: &Client) -> Result<(), ApiError> {
    delete_ours(client, SLICES, DNS_SLICE).await?;
    delete_ours(client, SERVICES, DNS_SERVICE).await
}

/// Deletes those that work only with `--containers`. An API that does not answer would keep every
/// namespace from being deleted.
pub async fn remove(client: &Client) -> Result<(), ApiError> {
    if is_metrics_api(&get(client, API_SERVICES, METRICS_API).await?) {
        delete(client, API_SERVICES, METRICS_API).await?;
    }
    delete_ours(client, SERVICES, METRICS_SERVICE).await?;
    remove_dns_service(client).await
}

/// False while `dev`'s own metrics API is registered, and the API server has yet to reach it.
pub async fn is_ready(client: &Client) -> bool {
    let Ok(api) = get(client, API_SERVICES, METRICS_API).await else {
        return false;
    };
    !is_metrics_api(&api) || api["status"]["conditions"][0]["status"] == "True"
}

/// Installing metrics-server gives the APIService another Service.
fn is_metrics_api(api: &Value) -> bool {
    api["spec"]["service"]["name"] == METRICS_SERVICE
}

fn metadata(name: &str) -> Value {
    json!({"name": name, "labels": {MANAGED_BY: DEV}})
}

fn storage_class(is_default: bool) -> Value {
    let mut metadata = metadata(CLASS);
    metadata["annotations"] = json!({IS_DEFAULT: is_default.to_string()});
    json!({
        "metadata": metadata,
        "provisioner": keys::PROVISIONER,
        "volumeBindingMode": "WaitForFirstConsumer",
    })
}

/// An ExternalName needs no endpoints, which could not be on loopback.
fn metrics_service() -> Value {
    let spec = json!({"type": "ExternalName", "externalName": metrics::HOST});
    json!({"metadata": metadata(METRICS_SERVICE), "spec": spec})
}

fn metrics_api() -> Value {
    json!({
        "metadata": {"name": METRICS_API},
        "spec": {
            "group": metrics::GROUP,
            "version": metrics::VERSION,
            "service": {"namespace": "kube-system", "name": METRICS_SERVICE},
            // The connection never leaves a private socket.
            "insecureSkipTLSVerify": true,
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
        },
    })
}

fn dns_ports() -> Value {
    json!([
        {"name": "dns", "port": 53, "protocol": "UDP"},
        {"name": "dns-tcp", "port": 53, "protocol": "TCP"},
    ])
}

/// Pods do not need it, but configurations such as nginx's `resolver` name it.
fn dns_service(network: &ClusterNetwork) -> Value {
    let spec = json!({"clusterIP": nth(network.services, 10), "ports": dns_ports()});
    json!({"metadata": metadata(DNS_SERVICE), "spec": spec})
}

fn dns_slice(network: &ClusterNetwork) -> Value {
    let mut metadata = metadata(DNS_SLICE);
    metadata["labels"]["kubernetes.io/service-name"] = DNS_SERVICE.into();
    json!({
        "metadata": metadata,
        "addressType": "IPv4",
        "endpoints": [{"addresses": [network.node_address()]}],
        "ports": dns_ports(),
    })
}

/// It reads first, since a write could need a webhook whose pod has not started yet.
async fn create(client: &Client, collection: &str, object: Value) -> Result<(), ApiError> {
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    if get(client, collection, name).await?.is_null() {
        call(client, Method::POST, collection, Some(object)).await?;
    }
    Ok(())
}

/// Null if there is none.
async fn get(client: &Client, collection: &str, name: &str) -> Result<Value, ApiError> {
    match call(client, Method::GET, &format!("{collection}/{name}"), None).await {
        Err(error) if error.is(404) => Ok(Value::Null),
        other => other,
    }
}

async fn delete(client: &Client, collection: &str, name: &str) -> Result<(), ApiError> {
    let path = format!("{collection}/{name}");
    call(client, Method::DELETE, &path, None).await?;
    Ok(())
}

async fn delete_ours(client: &Client, collection: &str, name: &str) -> Result<(), ApiError> {
    if get(client, collection, name).await?["metadata"]["labels"][MANAGED_BY] == DEV {
        delete(client, collection, name).await?;
    }
    Ok(())
}

async fn call(
    client: &Client,
    method: Method,
    path: &str,
    body: Option<Value>,
) -> Result<Value, ApiError> {
    let body = body.map(|body| body.to_string()).unwrap_or_default();
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(CONTENT_TYPE, "application/json");
    let request = request
        .body(body.into_bytes())
        .map_err(kube::Error::HttpError)?;
    Ok(serde_json::from_str(
        &answers::text(client, request).await?,
    )?)
}
