//! The remote copy of a pod. Every field is copied, except those that these modules name.

mod api_server;
mod identity;
mod neighbourhood;
mod patch;
mod placement;
mod volumes;

use std::{collections::BTreeMap, sync::Arc};

use farnode_core::keys;
use farnode_pod::fields::FieldUsage;
use farnode_proto::provider::{Pod, Revision};
use farnode_provider_kit::Status;
use farnode_rules::{decode::decode, pods, references::containers};
use k8s_openapi::api::core::v1 as k8s;
use serde_json::{Value, json};

pub use self::{patch::update_patch, volumes::NeededCopy};
use super::{
    json::{items, parse_manifest, remove_fields, string_map, text},
    leftovers,
    origin::{self, CopyOrigin, RemoteName},
    pool::PoolSettings,
    record::{OriginRecord, PodOrigin},
    resize,
    selector::SelectorTranslator,
};

/// Fields of a spec that name something at home, or that home's admission and scheduling have set.
const HOME_ONLY_FIELDS: &[&str] = &[
    "nodeName",
    "schedulerName",
    "schedulingGates",
    "priority",
    "priorityClassName",
    "preemptionPolicy",
    "overhead",
    "readinessGates",
    "serviceAccount",
    "evictionResponders",
    "schedulingGroup",
    // This is what Kubernetes 1.35 calls the scheduling group.
    "workloadRef",
];

/// A pod as it is to be made in the remote, with what it needs there.
pub struct PodCopy {
    pub name: RemoteName,
    pub manifest: Value,
    /// The record that the manifest carries.
    pub record: OriginRecord,
    /// These are not in the manifest, since they can only be added to a pod that exists.
    pub ephemeral_containers: Vec<Value>,
    /// The Secrets with the pod's home tokens and with the address of home's API server, as far as
    /// it needs them.
    pub secrets: Vec<Value>,
    pub needs: Vec<NeededCopy>,
    /// The keys of the author's labels and annotations that our own marks take the place of.
    pub overridden_keys: Vec<String>,
}

impl PodCopy {
    /// Changes the record, also in the manifest.
    pub fn edit_record(&mut self, edit: impl FnOnce(&mut OriginRecord)) {
        edit(&mut self.record);
        let annotations = &mut self.manifest["metadata"]["annotations"];
        annotations[origin::RECORD_ANNOTATION] = self.record.to_json().into();
    }
}

pub struct PodTranslator {
    pub origin: Arc<CopyOrigin>,
    pub pool: Arc<PoolSettings>,
    /// The keys of the labels that are not copied.
    pub ignored_labels: Vec<String>,
}

impl PodTranslator {
    /// `group` is the value of `--split-by` that the pod's node stands for.
    ///
    /// Fails with `InvalidArgument` for a pod that can never run in the remote, and with
    /// `FailedPrecondition` for one that names a claim which sync has not sent.
    pub fn translate(
        &self,
        pod: &Pod,
        revision: &Revision,
        group: Option<&str>,
    ) -> Result<PodCopy, Status> {
        let origin = &*self.origin;
        let mut home = parse_manifest(&pod.manifest_json)?;
        let typed = parse_pod(&pod.manifest_json)?;
        let mut spec = home["spec"].take();
        remove_unsent_containers(&mut spec, pod);
        let mut labels = string_map(&home["metadata"]["labels"]);
        let mut annotations = string_map(&home["metadata"]["annotations"]);

        if let Some(why) = why_not_portable(&spec, &labels) {
            return Err(Status::invalid_argument(format!(
                "the pod cannot run in the remote cluster: {why}"
            )));
        }
        let name = RemoteName {
            namespace: origin.namespace(&pod.namespace)?,
            name: origin.pod_name(&pod.name, &pod.uid),
        };

        let selectors = SelectorTranslator {
            origin,
            ignored_labels: &self.ignored_labels,
        };
        neighbourhood::confine(&mut spec, &labels, pod, selectors);
        let ignored_labels: BTreeMap<_, _> = labels
            .extract_if(.., |key, _| self.ignored_labels.contains(key))
            .collect();
        annotations.retain(|key, _| !is_home_only_annotation(key));

        remove_fields(&mut spec, HOME_ONLY_FIELDS);
        let resources = resize::resources_in(&spec);
        let home_account = identity::replace_account(&mut spec, origin);
        volumes::remove_unsent(&mut spec, pod);
        let needs = volumes::refer_to_copies(&mut spec, pod, origin)?;
        let mut token_secret = volumes::move_tokens_to_secret(&mut spec, pod, origin);
        // sync could get no new tokens, so the Secret stays as it is.
        let keeps_tokens = pod.volumes.iter().any(|volume| volume.unresolved);
        let has_tokens = keeps_tokens || token_secret.is_some();
        if keeps_tokens {
            token_secret = None;
        }
        identity::point_home(&mut spec, pod, &ignored_labels);
        let variable_secret = api_server::add_variables(&mut spec, pod, origin);
        placement::confine_to_pool(&mut spec, pod, &self.pool, group);

        // The record lists what was copied, so it is made before our marks are added.
        let copied = PodOrigin {
            has_tokens,
            has_variables: variable_secret.is_some(),
            resources,
            controller: pods::controller(&typed.metadata).map(|owner| owner.uid.clone()),
            labels: labels.keys().cloned().collect(),
            annotations: annotations.keys().cloned().collect(),
            images: images(&mut spec),
            ..Default::default()
        };
        let record = OriginRecord::for_pod(revision, copied);

        let ephemeral_containers = items(&spec["ephemeralContainers"]).cloned().collect();
        remove_fields(&mut spec, &["ephemeralContainers"]);

        let our_labels = origin.labels_for(&pod.namespace, &pod.uid);
        let our_annotations = BTreeMap::from([
            (origin::NAME_ANNOTATION.to_owned(), pod.name.clone()),
            (origin::NODE_ANNOTATION.to_owned(), pod.node_name.clone()),
            (origin::ACCOUNT_ANNOTATION.to_owned(), home_account),
            (origin::RECORD_ANNOTATION.to_owned(), record.to_json()),
        ]);
        let mut overridden_keys = add_marks(&mut labels, our_labels);
        overridden_keys.extend(add_marks(&mut annotations, our_annotations));
        let manifest = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name.name, "labels": labels, "annotations": annotations},
            "spec": spec,
        });
        Ok(PodCopy {
            name,
            manifest,
            record,
            ephemeral_containers,
            secrets: token_secret.into_iter().chain(variable_secret).collect(),
            needs,
            overridden_keys,
        })
    }
}

/// The manifest also has the ephemeral containers that sync has ended at home, as the released sync
/// does with all of them. Those must not run.
fn remove_unsent_containers(spec: &mut Value, pod: &Pod) {
    if let Some(Value::Array(listed)) = spec.get_mut("ephemeralContainers") {
        let sent = &pod.ephemeral_containers;
        listed.retain(|container| sent.iter().any(|one| container["name"] == one.name));
    }
}

/// Returns the keys that the author had set. Ours must win, since they say whose the copy is.
fn add_marks(own: &mut BTreeMap<String, String>, marks: BTreeMap<String, String>) -> Vec<String> {
    let overridden = marks.keys().filter(|key| own.contains_key(*key));
    let overridden = overridden.cloned().collect();
    own.extend(marks);
    overridden
}

/// Once this has succeeded, the manifest's known fields have their proper types.
fn parse_pod(manifest_json: &str) -> Result<k8s::Pod, Status> {
    match decode::<k8s::Pod>(manifest_json) {
        Ok(pod) if pod.spec.is_some() => Ok(pod),
        _ => Err(Status::invalid_argument("manifest_json is not a pod")),
    }
}

/// Why the pod can never run in another cluster, if that is so.
fn why_not_portable(spec: &Value, labels: &BTreeMap<String, String>) -> Option<&'static str> {
    let projects_certificates = items(&spec["volumes"])
        .flat_map(|volume| items(&volume["projected"]["sources"]))
        .any(|source| {
            source.get("podCertificate").is_some() || source.get("clusterTrustBundle").is_some()
        });
    let usage = FieldUsage::of_pod(spec);
    let claims_devices = [
        "resourceClaims",
        "resources.claims",
        "containers.resources.claims",
    ]
    .iter()
    .any(|path| usage.sets(path));

    if labels.contains_key(keys::ORIGIN_CLUSTER) {
        Some("it has come from another cluster, and is not passed on")
    } else if projects_certificates {
        Some("its podCertificate or clusterTrustBundle would be the remote cluster's")
    } else if claims_devices {
        Some("its resourceClaims would name the remote cluster's")
    } else {
        None
    }
}

fn is_home_only_annotation(key: &str) -> bool {
    key == "kubectl.kubernetes.io/last-applied-configuration"
        || key.starts_with("kubernetes.io/config.")
        // On a copy, only we may say this.
        || key == leftovers::FINISHED_ANNOTATION
}

/// Each container's image, by the container's name.
fn images(spec: &mut Value) -> BTreeMap<String, String> {
    let mut images = BTreeMap::new();
    for container in containers(spec) {
        let name = text(&container["name"]).to_owned();
        images.insert(name, text(&container["image"]).to_owned());
    }
    images
}

#[cfg(test)]
mod tests;
