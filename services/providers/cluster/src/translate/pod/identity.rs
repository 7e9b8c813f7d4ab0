//! Has a remote pod see its identity at home, and gives it none in the remote.

use std::collections::BTreeMap;

use farnode_proto::provider::Pod;
use farnode_rules::references::{containers, each};
use serde_json::{Value, json};

use crate::translate::{
    json::text,
    origin::{self, CopyOrigin},
};

/// Has the pod run as our ServiceAccount, with no token. Returns the name of its account at home.
pub fn replace_account(spec: &mut Value, origin: &CopyOrigin) -> String {
    let home_account = spec["serviceAccountName"]
        .as_str()
        .unwrap_or("default")
        .to_owned();
    spec["serviceAccountName"] = origin.account_name().into();
    spec["automountServiceAccountToken"] = false.into();
    home_account
}

/// Has the pod see its home host name and its home downward API.
pub fn point_home(spec: &mut Value, pod: &Pod, ignored_labels: &BTreeMap<String, String>) {
    if !pod.hostname.is_empty() && spec["hostname"].is_null() {
        keep_hostname(spec, &pod.hostname);
    }
    for container in containers(spec) {
        for variable in each(container.get_mut("env")) {
            redirect_variable(variable, ignored_labels);
        }
    }
    for volume in each(spec.get_mut("volumes")) {
        redirect_files(volume);
        for source in each(volume.pointer_mut("/projected/sources")) {
            redirect_files(source);
        }
    }
}

/// A kubelet would take the host name from the copy's name. A pod's name may have dots, which
/// `hostname` may not. `hostnameOverride` may, but does not go with every other field.
fn keep_hostname(spec: &mut Value, hostname: &str) {
    spec["hostname"] = hostname.replace('.', "-").into();
    let may_override = spec["hostnameOverride"].is_null()
        && spec["subdomain"].is_null()
        && spec["setHostnameAsFQDN"] != true
        && spec["hostNetwork"] != true;
    if hostname.contains('.') && may_override {
        spec["hostnameOverride"] = hostname.into();
    }
}

/// The copy lacks the ignored labels, so a variable that reads one gets its value as a literal.
fn redirect_variable(variable: &mut Value, ignored_labels: &BTreeMap<String, String>) {
    let path = &variable["valueFrom"]["fieldRef"]["fieldPath"];
    let ignored_label = ignored_labels
        .iter()
        .find(|(key, _)| *path == format!("metadata.labels['{key}']"));
    if let Some((_, value)) = ignored_label {
        *variable = json!({"name": variable["name"], "value": value});
    } else if let Some(source) = variable.get_mut("valueFrom") {
        redirect_field_ref(source);
    }
}

/// Redirects the downward API's files in a volume, or in one source of a projected volume.
fn redirect_files(volume: &mut Value) {
    for file in each(volume.pointer_mut("/downwardAPI/items")) {
        redirect_field_ref(file);
    }
}

/// A field that differs in the copy is read from the mark that holds its home value.
fn redirect_field_ref(holder: &mut Value) {
    let Some(path) = holder.pointer_mut("/fieldRef/fieldPath") else {
        return;
    };
    let label = |key| format!("metadata.labels['{key}']");
    let annotation = |key| format!("metadata.annotations['{key}']");
    let redirected = match text(path) {
        "metadata.name" => annotation(origin::NAME_ANNOTATION),
        "metadata.namespace" => label(origin::NAMESPACE_LABEL),
        "metadata.uid" => label(origin::UID_LABEL),
        "spec.nodeName" => annotation(origin::NODE_ANNOTATION),
        "spec.serviceAccountName" => annotation(origin::ACCOUNT_ANNOTATION),
        _ => return,
    };
    *path = redirected.into();
}
