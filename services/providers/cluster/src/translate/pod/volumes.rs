//! Points a pod's volumes, and its other uses of objects, at what we make in the remote.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use farnode_proto::{
    object::{Key, Kind},
    provider::Pod,
};
use farnode_provider_kit::Status;
use farnode_rules::references::{self, containers, each};
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::translate::{
    json::{items, text},
    origin::CopyOrigin,
    record::OriginRecord,
    seal::seal,
};

/// An object's copy that a remote pod names in its own namespace.
pub struct NeededCopy {
    pub kind: Kind,
    pub name: String,
    /// The copy is made without it. One behind a variable holds only its container in the remote.
    pub optional: bool,
}

/// Removes the volumes that sync did not send, and their mounts. sync leaves out the injected token
/// volume when it sends no tokens.
pub fn remove_unsent(spec: &mut Value, pod: &Pod) {
    let sent: HashSet<&str> = pod.volumes.iter().map(|volume| &*volume.name).collect();
    let was_sent = |entry: &Value| {
        entry["name"]
            .as_str()
            .is_some_and(|name| sent.contains(name))
    };
    if let Some(Value::Array(volumes)) = spec.get_mut("volumes") {
        volumes.retain(was_sent);
    }
    for container in containers(spec) {
        if let Some(Value::Array(mounts)) = container.get_mut("volumeMounts") {
            mounts.retain(was_sent);
        }
    }
}

/// Replaces the name of each ConfigMap, Secret and claim with its copy's, and lists those copies.
/// Fails if the pod names a claim that sync has not sent.
pub fn refer_to_copies(
    spec: &mut Value,
    pod: &Pod,
    origin: &CopyOrigin,
) -> Result<Vec<NeededCopy>, Status> {
    let mut named = BTreeSet::new();
    let mut unsent_claim = None;
    references::name_ephemeral_claims(&pod.name, spec);
    references::visit(spec, |reference| {
        let Some(key) = home_key(pod, reference.kind, reference.name) else {
            unsent_claim = Some(reference.name.clone());
            return;
        };
        *reference.name = origin.object_name(&key);
        named.insert((reference.kind, reference.name.clone()));
    });
    if let Some(name) = unsent_claim {
        return Err(Status::failed_precondition(format!(
            "the claim {name} has not been sent"
        )));
    }

    let mut required = HashSet::new();
    let used = references::used_volumes(spec);
    let used_volumes = items(&spec["volumes"]).filter(|one| used.contains(text(&one["name"])));
    let mut only_used = json!({"volumes": Vec::from_iter(used_volumes)});
    references::visit(&mut only_used, |reference| {
        if !reference.optional {
            required.insert((reference.kind, reference.name.clone()));
        }
    });
    let needs = named.into_iter().map(|(kind, name)| NeededCopy {
        optional: !required.contains(&(kind, name.clone())),
        kind,
        name,
    });
    Ok(needs.collect())
}

/// A claim's key includes its UID, so it is known only if sync sent it with the pod.
fn home_key(pod: &Pod, kind: Kind, name: &str) -> Option<Key> {
    if kind != Kind::PersistentVolumeClaim {
        return Some(Key::new(kind, &pod.namespace, name));
    }
    pod.claims
        .iter()
        .filter_map(|key| key.parse::<Key>().ok())
        .find(|key| key.name == name && key.namespace == pod.namespace)
}

/// Turns each projected token, which the remote would issue, into a key of a Secret that holds the
/// home token. Returns that Secret, sealed, unless there are no tokens.
pub fn move_tokens_to_secret(spec: &mut Value, pod: &Pod, origin: &CopyOrigin) -> Option<Value> {
    let secret_name = origin.token_secret_name(&pod.uid);
    let mut tokens = BTreeMap::new();
    for volume in each(spec.get_mut("volumes")) {
        let sent = pod.volumes.iter().find(|sent| volume["name"] == *sent.name);
        let Some(Value::Array(sources)) = volume.pointer_mut("/projected/sources") else {
            continue;
        };
        let is_token = |source: &mut Value| source.get("serviceAccountToken").is_some();
        let owners: HashMap<_, _> = sources
            .extract_if(.., is_token)
            .map(|mut source| source["serviceAccountToken"].take())
            .filter_map(|token| Some((text(&token["path"]).to_owned(), token["user"].as_i64()?)))
            .collect();

        // The only files that sync sends this provider are tokens.
        let Some(sent) = sent else { continue };
        for (index, file) in sent.files.iter().enumerate() {
            let key = format!("{}.{index}", sent.name);
            let mut item = json!({"key": key, "path": file.path});
            if let Some(user) = owners.get(&file.path) {
                item["user"] = json!(user);
            }
            sources.push(json!({"secret": {"name": secret_name, "items": [item]}}));
            tokens.insert(key, ByteString(file.content.clone()));
        }
    }
    if tokens.is_empty() {
        return None;
    }

    let secret = json!({
        "metadata": {"name": secret_name, "labels": origin.labels_for(&pod.namespace, &pod.uid)},
        "type": "Opaque",
        "data": tokens,
    });
    Some(seal(secret, OriginRecord::new("")))
}
