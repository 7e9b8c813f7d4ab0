//! The JSON of the metrics API.

use http::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::usage::ClusterUsage;

const API_VERSION: &str = "metrics.k8s.io/v1beta1";

pub fn typed(kind: &str, mut object: Value) -> Value {
    object["apiVersion"] = API_VERSION.into();
    object["kind"] = kind.into();
    object
}

/// What the API has, for discovery.
pub fn resources() -> Value {
    let resource = |name, kind, namespaced| {
        json!({
            "name": name,
            "singularName": "",
            "kind": kind,
            "namespaced": namespaced,
            "verbs": ["get", "list"],
        })
    };
    json!({
        "apiVersion": "v1",
        "kind": "APIResourceList",
        "groupVersion": API_VERSION,
        "resources": [resource("nodes", "NodeMetrics", false), resource("pods", "PodMetrics", true)],
    })
}

pub fn failure(status: StatusCode, message: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": status.as_u16(),
        "reason": status.canonical_reason().unwrap_or_default().replace(' ', ""),
        "message": message,
    })
}

/// `None` until the node has a rate.
pub fn node(node: &ObjectMeta, all: &ClusterUsage) -> Option<Value> {
    let stats = all.nodes.get(node.name.as_ref()?)?;
    let mut object = reading("NodeMetrics", node, stats, all);
    object["usage"] = usage(stats)?;
    Some(object)
}

/// `None` until each of the pod's running containers has a rate.
pub fn pod(pod: &ObjectMeta, all: &ClusterUsage) -> Option<Value> {
    let stats = all.pods.get(pod.uid.as_ref()?)?;
    let container = |own: &Value| Some(json!({"name": own["name"], "usage": usage(own)?}));
    let containers: Option<Vec<_>> = stats["containers"]
        .as_array()?
        .iter()
        .map(container)
        .collect();
    let mut object = reading("PodMetrics", pod, stats, all);
    object["containers"] = containers?.into();
    Some(object)
}

fn reading(kind: &str, of: &ObjectMeta, stats: &Value, all: &ClusterUsage) -> Value {
    let metadata = json!({
        "name": of.name,
        "namespace": of.namespace,
        "labels": of.labels,
        "creationTimestamp": stats["cpu"]["time"],
    });
    let window = format!("{:.3}s", all.window.as_secs_f64());
    typed(
        kind,
        json!({"metadata": metadata, "timestamp": stats["cpu"]["time"], "window": window}),
    )
}

fn usage(stats: &Value) -> Option<Value> {
    let nanocores = stats["cpu"]["usageNanoCores"].as_u64()?;
    let kibibytes = stats["memory"]["workingSetBytes"].as_u64()? >> 10;
    Some(json!({"cpu": format!("{nanocores}n"), "memory": format!("{kibibytes}Ki")}))
}
