//! The remote copy of a pod. Every field is copied but those that are named here.

use std::collections::BTreeMap;

use farnode_kube::{
    keys,
    references::{self, containers, each},
};
use farnode_proto::{
    object::{Key, Kind},
    provider::{Pod, Revision},
};
use farnode_provider_kit::Status;
use k8s_openapi::{ByteString, apimachinery::pkg::apis::meta::v1::LabelSelector};
use serde_json::{Value, json};

use super::{entries, object::seal, parse, remove};
use crate::{
    Args,
    origin::{self, Origin, Place, PodRecord, Record},
};

/// They name something at home, or were set by its admission and scheduling.
const HOME_ONLY: &[&str] = &[
    "nodeName",
    "schedulerName",
    "schedulingGates",
    "priority",
    "priorityClassName",
    "preemptionPolicy",
    "overhead",
    "readinessGates",
    "serviceAccount",
    "ephemeralContainers",
];

pub struct Translated {
    pub place: Place,
    pub pod: Value,
    pub record: Record,
    /// The Secret with its tokens.
    pub tokens: Option<Value>,
    /// The remote objects that it names, and whether each is optional.
    pub named: Vec<(Kind, String, bool)>,
}

/// `group` is the value of `--split-by` that the pod's node stands for.
pub fn translate(
    pod: &Pod,
    revision: &Revision,
    origin: &Origin,
    args: &Args,
    group: Option<&str>,
) -> Result<Translated, Status> {
    let mut home = parse(&pod.manifest_json)?;
    let typed = serde_json::from_value::<k8s_openapi::api::core::v1::Pod>(home.clone())
        .ok()
        .filter(|typed| typed.spec.is_some());
    let typed = typed.ok_or_else(|| Status::invalid_argument("manifest_json is not a pod"))?;
    let (mut spec, mut labels) = (home["spec"].take(), entries(&home["metadata"]["labels"]));
    refuse_what_cannot_travel(&mut spec, &labels)?;
    let place = (
        origin.namespace(&pod.namespace)?,
        origin.pod_name(&pod.name, &pod.uid),
    );

    let account = spec["serviceAccountName"]
        .as_str()
        .unwrap_or("default")
        .to_owned();
    remove(&mut spec, HOME_ONLY);
    (
        spec["serviceAccountName"],
        spec["automountServiceAccountToken"],
    ) = (origin.account().into(), false.into());
    if !pod.hostname.is_empty() && spec["hostname"].is_null() {
        spec["hostname"] = pod.hostname.replace('.', "-").into();
    }
    drop_unsent_volumes(&mut spec, pod);
    let named = rename_objects(&mut spec, pod, origin)?;
    let tokens = take_tokens(&mut spec, pod, origin);
    let ignored: BTreeMap<_, _> = labels
        .extract_if(.., |key, _| args.ignore_labels.contains(key))
        .collect();
    point_home(&mut spec, pod, &ignored);
    place_in_pool(&mut spec, pod, args, group);

    let mut annotations = entries(&home["metadata"]["annotations"]);
    annotations.retain(|key, _| {
        key != "kubectl.kubernetes.io/last-applied-configuration"
            && !key.starts_with("kubernetes.io/config.")
    });
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let record = PodRecord {
        has_tokens: tokens.is_some(),
        controller: farnode_kube::pods::controller(&typed.metadata).map(|owner| owner.uid.clone()),
        labels: labels.keys().cloned().collect(),
        annotations: annotations.keys().cloned().collect(),
        images: containers(&mut spec)
            .map(|container| (text(&container["name"]), text(&container["image"])))
            .collect(),
        ..Default::default()
    };
    let record = Record::of_pod(revision, record);
    labels.extend(origin.labels_for(&pod.namespace, &pod.uid));
    let marks = [
        (origin::NAME, pod.name.clone()),
        (origin::NODE, pod.node_name.clone()),
        (origin::ACCOUNT, account),
        (origin::RECORD, record.text()),
    ];
    annotations.extend(marks.map(|(key, value)| (key.to_owned(), value)));
    let metadata = json!({"name": place.1, "labels": labels, "annotations": annotations});
    Ok(Translated {
        place,
        pod: json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
        record,
        tokens,
        named,
    })
}

fn refuse_what_cannot_travel(
    spec: &mut Value,
    labels: &BTreeMap<String, String>,
) -> Result<(), Status> {
    let claims_devices = each(spec.get_mut("resourceClaims")).next().is_some();
    let mut sources = each(spec.get_mut("volumes"))
        .flat_map(|volume| each(volume.pointer_mut("/projected/sources")));
    let why = if labels.contains_key(keys::ORIGIN_CLUSTER) {
        "it has come from another cluster, and is not passed on"
    } else if sources.any(|source| {
        source
            .get("podCertificate")
            .or(source.get("clusterTrustBundle"))
            .is_some()
    }) {
        "its pod certificates or trust bundles would be the remote cluster's"
    } else if claims_devices {
        "its resourceClaims would name the remote cluster's"
    } else {
        return Ok(());
    };
    Err(Status::invalid_argument(format!(
        "the pod cannot run in the remote cluster: {why}"
    )))
}

/// sync leaves out the injected token volume when it sends no tokens.
fn drop_unsent_volumes(spec: &mut Value, pod: &Pod) {
    let sent = |entry: &Value| {
        pod.volumes
            .iter()
            .any(|volume| entry["name"] == *volume.name)
    };
    let keep = |list: Option<&mut Value>| {
        list.and_then(Value::as_array_mut)
            .into_iter()
            .for_each(|list| list.retain(sent))
    };
    keep(spec.get_mut("volumes"));
    containers(spec).for_each(|container| keep(container.get_mut("volumeMounts")));
}

fn rename_objects(
    spec: &mut Value,
    pod: &Pod,
    origin: &Origin,
) -> Result<Vec<(Kind, String, bool)>, Status> {
    let (mut named, mut unknown) = (Vec::new(), None);
    references::name_ephemeral_claims(&pod.name, spec);
    references::visit(spec, |found| {
        let mut claims = pod.claims.iter().filter_map(|key| key.parse::<Key>().ok());
        let key = match found.kind {
            Kind::PersistentVolumeClaim => {
                claims.find(|key| key.name == *found.name && key.namespace == pod.namespace)
            }
            kind => Some(Key::new(kind, &pod.namespace, found.name)),
        };
        let Some(key) = key else {
            return unknown = Some(found.name.clone());
        };
        *found.name = origin.object_name(&key);
        named.push((found.kind, found.name.clone(), found.optional));
    });
    named.sort();
    named.dedup_by_key(|(kind, name, _)| (*kind, name.clone()));
    unknown.map_or(Ok(named), |name| {
        Err(Status::failed_precondition(format!(
            "the claim {name} has not been sent"
        )))
    })
}

/// Turns each projected token, which the remote would issue, into a key of a Secret that holds the home one.
fn take_tokens(spec: &mut Value, pod: &Pod, origin: &Origin) -> Option<Value> {
    let (name, mut data) = (origin.token_secret(&pod.uid), BTreeMap::new());
    for volume in each(spec.get_mut("volumes")) {
        let sent = pod.volumes.iter().find(|sent| volume["name"] == *sent.name);
        let Some(Value::Array(sources)) = volume.pointer_mut("/projected/sources") else {
            continue;
        };
        sources.retain(|source| source.get("serviceAccountToken").is_none());
        for (sent, (index, file)) in sent
            .iter()
            .flat_map(|sent| sent.files.iter().enumerate().map(move |file| (sent, file)))
        {
            let key = format!("{}.{index}", sent.name);
            sources.push(
                json!({"secret": {"name": name, "items": [{"key": key, "path": file.path}]}}),
            );
            data.insert(key, ByteString(file.content.clone()));
        }
    }
    let metadata = json!({"name": name, "labels": origin.labels_for(&pod.namespace, &pod.uid)});
    (!data.is_empty()).then(|| {
        seal(
            json!({"metadata": metadata, "type": "Opaque", "data": data}),
            Record::new(""),
        )
    })
}

/// Has the pod see its home identity, and its home API server.
fn point_home(spec: &mut Value, pod: &Pod, ignored_labels: &BTreeMap<String, String>) {
    let redirect = |holder: Option<&mut Value>| {
        let Some(path) = holder.and_then(|holder| holder.pointer_mut("/fieldRef/fieldPath")) else {
            return;
        };
        let (entries, key) = match path.as_str().unwrap_or_default() {
            "metadata.name" => ("annotations", origin::NAME),
            "metadata.namespace" => ("labels", origin::NAMESPACE),
            "metadata.uid" => ("labels", origin::UID),
            "spec.nodeName" => ("annotations", origin::NODE),
            "spec.serviceAccountName" => ("annotations", origin::ACCOUNT),
            _ => return,
        };
        *path = format!("metadata.{entries}['{key}']").into();
    };
    let api = pod.api_server.rsplit_once(':').map(|(host, port)| {
        let url = format!("tcp://{}", pod.api_server);
        [
            ("SERVICE_HOST", host.trim_matches(['[', ']'])),
            ("SERVICE_PORT", port),
            ("SERVICE_PORT_HTTPS", port),
            ("PORT", &url),
        ]
        .map(|(name, value)| json!({"name": format!("KUBERNETES_{name}"), "value": value}))
    });
    for container in containers(spec) {
        let mut own: Vec<_> = each(container.get_mut("env")).map(Value::take).collect();
        for variable in &mut own {
            let path = &variable["valueFrom"]["fieldRef"]["fieldPath"];
            match ignored_labels
                .iter()
                .find(|(key, _)| *path == format!("metadata.labels['{key}']"))
            {
                Some((_, value)) => *variable = json!({"name": variable["name"], "value": value}),
                None => redirect(variable.get_mut("valueFrom")),
            }
        }
        let added = api
            .iter()
            .flatten()
            .filter(|added| own.iter().all(|variable| variable["name"] != added["name"]));
        container["env"] = added.chain(&own).cloned().collect();
    }
    for volume in each(spec.get_mut("volumes")) {
        each(volume.pointer_mut("/downwardAPI/items")).for_each(|item| redirect(Some(item)));
        let sources = each(volume.pointer_mut("/projected/sources"));
        sources
            .flat_map(|source| each(source.pointer_mut("/downwardAPI/items")))
            .for_each(|item| redirect(Some(item)));
    }
}

/// Replaces what chose the virtual node with what chooses our pool.
fn place_in_pool(spec: &mut Value, pod: &Pod, args: &Args, group: Option<&str>) {
    let mut selector = entries(&spec["nodeSelector"]);
    let is_platform = |key: &str| ["kubernetes.io/os", "kubernetes.io/arch"].contains(&key);
    selector.retain(|key, _| is_platform(key));
    let pool = LabelSelector::from(args.remote_node_selector.clone());
    selector.extend(
        pool.match_labels
            .into_iter()
            .flatten()
            .chain(args.split_by.clone().zip(group.map(str::to_owned))),
    );
    spec["nodeSelector"] = json!(selector);

    let not_a_cluster = json!({"key": keys::CLUSTER_NODE, "operator": "DoesNotExist"});
    let rules: Vec<_> = pool
        .match_expressions
        .iter()
        .flatten()
        .map(|rule| json!(rule))
        .chain([not_a_cluster])
        .collect();
    let required =
        &mut spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let term = |own: Option<&mut Value>| {
        let kept = each(own)
            .map(Value::take)
            .filter(|rule| rule["key"].as_str().is_some_and(is_platform));
        json!({"matchExpressions": Value::from_iter(kept.chain(rules.clone()))})
    };
    let terms: Vec<_> = each(required.get_mut("nodeSelectorTerms"))
        .map(|own| term(own.get_mut("matchExpressions")))
        .collect();
    *required =
        json!({"nodeSelectorTerms": if terms.is_empty() { vec![term(None)] } else { terms }});

    let chose_the_node = |toleration: &Value| {
        let key = toleration["key"].as_str().unwrap_or_default();
        let of_node = pod.node_taints.iter().any(|taint| taint == key)
            && !key.starts_with("node.kubernetes.io/");
        key.is_empty() || key == "virtual-kubelet.io/provider" || of_node
    };
    let kept = each(spec.get_mut("tolerations"))
        .map(Value::take)
        .filter(|toleration| !chose_the_node(toleration));
    spec["tolerations"] = kept
        .chain(
            args.remote_toleration
                .iter()
                .map(|toleration| json!(toleration)),
        )
        .collect();
}

/// The patch that takes a remote pod from its `earlier` record to the new copy. It leaves alone what the remote's
/// own controllers have added or rewritten.
pub fn patch(new: &Translated, earlier: &Record) -> Value {
    let (earlier, mut patch) = (earlier.pod.clone().unwrap_or_default(), json!({}));
    for (field, keys) in [
        ("labels", &earlier.labels),
        ("annotations", &earlier.annotations),
    ] {
        let mut entries = new.pod["metadata"][field].clone();
        // A key that has gone becomes null, which removes it.
        keys.iter()
            .for_each(|key| entries[key] = entries[key].take());
        patch["metadata"][field] = entries;
    }
    for list in ["initContainers", "containers"] {
        let changed = new.pod["spec"][list]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|container| {
                container["name"]
                    .as_str()
                    .and_then(|name| earlier.images.get(name))
                    .is_some_and(|image| container["image"] != **image)
            });
        let changed: Vec<_> = changed
            .map(|container| json!({"name": container["name"], "image": container["image"]}))
            .collect();
        if !changed.is_empty() {
            patch["spec"][list] = changed.into();
        }
    }
    patch
}

#[cfg(test)]
mod tests;
