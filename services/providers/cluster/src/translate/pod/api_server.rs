//! The variables by which clients in a pod find home's API server, and not the remote's.
//!
//! On a kubelet these yield to every variable of the container's own. An entry in `env` would
//! override the container's `envFrom`, so a container that has one gets them from a Secret instead,
//! as the first of its sources.

use std::collections::{BTreeMap, HashSet};

use farnode_proto::provider::Pod;
use farnode_rules::references::containers;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::translate::{
    json::{items, text},
    origin::CopyOrigin,
    record::OriginRecord,
    seal::seal,
};

/// Gives each container the variables. Returns their Secret, sealed, if any container needs it.
pub fn add_variables(spec: &mut Value, pod: &Pod, origin: &CopyOrigin) -> Option<Value> {
    let variables = variables_for(&pod.api_server)?;
    let secret_name = origin.variable_secret_name(&pod.uid);
    let mut needs_secret = false;
    for container in containers(spec) {
        if items(&container["envFrom"]).next().is_some() {
            let source = json!({"secretRef": {"name": secret_name}});
            prepend(&mut container["envFrom"], vec![source]);
            needs_secret = true;
            continue;
        }
        let own: HashSet<_> = items(&container["env"])
            .map(|one| text(&one["name"]))
            .collect();
        let added = variables
            .iter()
            .filter(|(name, _)| !own.contains(name))
            .map(|(name, value)| json!({"name": name, "value": value}))
            .collect();
        // Ours come first, so that the container's own can refer to them.
        prepend(&mut container["env"], added);
    }
    if !needs_secret {
        return None;
    }

    let data: BTreeMap<_, _> = variables
        .into_iter()
        .map(|(name, value)| (name, ByteString(value.into_bytes())))
        .collect();
    let secret = json!({
        "metadata": {"name": secret_name, "labels": origin.labels_for(&pod.namespace, &pod.uid)},
        "type": "Opaque",
        "data": data,
    });
    Some(seal(secret, OriginRecord::new("")))
}

fn prepend(list: &mut Value, mut entries: Vec<Value>) {
    entries.extend(items(list).cloned());
    *list = entries.into();
}

/// Every variable in which the remote's kubelet would name its own API server. `None` unless the
/// address is `HOST:PORT`.
fn variables_for(address: &str) -> Option<Vec<(&'static str, String)>> {
    let (host, port) = address.rsplit_once(':')?;
    let host = host.trim_matches(['[', ']']);
    let url = format!("tcp://{address}");
    Some(vec![
        ("KUBERNETES_SERVICE_HOST", host.to_owned()),
        ("KUBERNETES_SERVICE_PORT", port.to_owned()),
        ("KUBERNETES_SERVICE_PORT_HTTPS", port.to_owned()),
        ("KUBERNETES_PORT", url.clone()),
        ("KUBERNETES_PORT_443_TCP", url),
        ("KUBERNETES_PORT_443_TCP_ADDR", host.to_owned()),
        ("KUBERNETES_PORT_443_TCP_PORT", port.to_owned()),
    ])
}
