//! The remote copies of the objects that sync sends.

use std::collections::BTreeMap;

use farnode_proto::{
    object::{Key, Kind},
    provider::ApplyObjectRequest,
};
use farnode_provider_kit::Status;
use farnode_rules::references::each;
use serde_json::{Value, json};

use super::{
    json::{parse_manifest, remove_fields, string_map},
    origin::{CopyOrigin, NAMESPACE_LABEL},
    policy::PolicyTranslation,
    record::OriginRecord,
    seal::seal,
    selector::SelectorTranslator,
};

/// Annotation of a claim: its storage class in the remote, whatever `--storage-class` says.
const REMOTE_CLASS: &str = "farnode.dev/remote-storage-class";

/// The remote would fill a Secret of these types with an identity of its own, or accept it as one.
const IDENTITY_SECRET_TYPES: &[&str] = &[
    "kubernetes.io/service-account-token",
    "bootstrap.kubernetes.io/token",
];

/// Fields of a Service's spec that hold home's addresses, or expose it outside the cluster.
const HOME_ONLY_SERVICE_FIELDS: &[&str] = &[
    "clusterIP",
    "clusterIPs",
    "ipFamilies",
    "ipFamilyPolicy",
    "externalIPs",
    "externalTrafficPolicy",
    "healthCheckNodePort",
    "allocateLoadBalancerNodePorts",
    "loadBalancerClass",
    "loadBalancerIP",
    "loadBalancerSourceRanges",
];

/// Fields of an endpoint that name home's pods, nodes or zones.
const HOME_ONLY_ENDPOINT_FIELDS: &[&str] =
    &["targetRef", "nodeName", "hints", "deprecatedTopology"];

/// The remote storage class for each home one.
pub type StorageClassMap = BTreeMap<String, String>;

/// The sealed copy of an object. It is never immutable, so that it can follow an original that is
/// deleted and made again.
pub fn copy(
    origin: &CopyOrigin,
    classes: &StorageClassMap,
    ignored_labels: &[String],
    key: &Key,
    request: &ApplyObjectRequest,
) -> Result<Value, Status> {
    let mut home = parse_manifest(&request.manifest_json)?;
    let mut labels = string_map(&home["metadata"]["labels"]);
    let annotations = string_map(&home["metadata"]["annotations"]);

    let mut warning = String::new();
    let mut copy = match key.kind {
        Kind::ConfigMap => {
            json!({"data": home["data"].take(), "binaryData": home["binaryData"].take()})
        }
        Kind::Secret => secret(home),
        Kind::Service => service(origin, &key.namespace, home["spec"].take()),
        Kind::EndpointSlice => {
            // The remote's own controller leaves alone the slices that another manages.
            let managed_by = "endpointslice.kubernetes.io/managed-by";
            labels.insert(managed_by.to_owned(), "farnode.dev".to_owned());
            endpoint_slice(home)
        }
        Kind::PersistentVolumeClaim => claim(home["spec"].take(), &annotations, classes),
        Kind::NetworkPolicy | Kind::PodDisruptionBudget => {
            let selectors = SelectorTranslator {
                origin,
                ignored_labels,
            };
            let translation = PolicyTranslation::new(selectors, &key.namespace);
            let policy = if key.kind == Kind::NetworkPolicy {
                translation.network_policy(&home["spec"])?
            } else {
                translation.budget(&home["spec"])?
            };
            warning = policy.warning;
            json!({"spec": policy.spec})
        }
    };

    labels.extend(origin.labels_for(&key.namespace, &request.uid));
    copy["metadata"] = json!({
        "name": origin.object_name(key),
        "labels": labels,
        "annotations": annotations,
    });
    let record = OriginRecord {
        key: key.to_string(),
        warning,
        ..OriginRecord::new(&request.digest)
    };
    Ok(seal(copy, record))
}

fn secret(mut home: Value) -> Value {
    let data = home["data"].take();
    let secret_type = match home["type"].as_str() {
        Some(secret_type) if !IDENTITY_SECRET_TYPES.contains(&secret_type) => secret_type,
        _ => "Opaque",
    };
    json!({"type": secret_type, "data": data})
}

/// The copy is reached only from inside the remote, so that no load balancer is paid for and no
/// node port is taken.
fn service(origin: &CopyOrigin, home_namespace: &str, mut spec: Value) -> Value {
    let is_headless = spec["clusterIP"] == "None";
    remove_fields(&mut spec, HOME_ONLY_SERVICE_FIELDS);
    for port in each(spec.get_mut("ports")) {
        remove_fields(port, &["nodePort"]);
    }
    if spec["type"] != "ExternalName" {
        spec["type"] = json!("ClusterIP");
    }
    if is_headless {
        spec["clusterIP"] = json!("None");
    }

    // Somebody else's pods with the same labels must get none of its traffic.
    if let Some(Value::Object(selector)) = spec.get_mut("selector")
        && !selector.is_empty()
    {
        for (key, value) in origin.labels() {
            selector.insert(key, value.into());
        }
        selector.insert(NAMESPACE_LABEL.to_owned(), home_namespace.into());
    }
    json!({"spec": spec})
}

fn endpoint_slice(mut home: Value) -> Value {
    for endpoint in each(home.get_mut("endpoints")) {
        remove_fields(endpoint, HOME_ONLY_ENDPOINT_FIELDS);
    }
    json!({
        "addressType": home["addressType"],
        "endpoints": home["endpoints"],
        "ports": home["ports"],
    })
}

/// A claim that neither its annotation nor the flag gives a class gets the remote's default.
fn claim(
    mut spec: Value,
    annotations: &BTreeMap<String, String>,
    classes: &StorageClassMap,
) -> Value {
    let annotated = annotations
        .get(REMOTE_CLASS)
        .map(|class| class.trim())
        .filter(|class| !class.is_empty());
    let mapped = spec["storageClassName"]
        .as_str()
        .and_then(|home_class| classes.get(home_class))
        .map(String::as_str);
    spec["storageClassName"] = json!(annotated.or(mapped));
    json!({"spec": spec})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::translate::origin::example;

    fn copied(key: Key, manifest: Value) -> Value {
        let request = ApplyObjectRequest {
            uid: "u".into(),
            manifest_json: manifest.to_string(),
            ..Default::default()
        };
        let classes = StorageClassMap::from([("fast".into(), "ssd".into())]);
        copy(&example("c"), &classes, &[], &key, &request).unwrap()
    }

    fn copied_service(spec: Value) -> Value {
        copied(Key::new(Kind::Service, "ns", "s"), json!({"spec": spec}))["spec"].take()
    }

    #[test]
    fn a_service_becomes_internal_and_selects_only_our_pods() {
        let home = json!({
            "type": "LoadBalancer",
            "clusterIP": "10.0.0.1",
            "ports": [{"port": 1, "nodePort": 2}],
            "selector": {"a": "b"},
            "novel": 1,
        });
        let expected = json!({
            "type": "ClusterIP",
            "ports": [{"port": 1}],
            "selector": {
                "a": "b",
                "farnode.dev/origin-cluster": "c",
                "farnode.dev/origin-provider": "far",
                NAMESPACE_LABEL: "ns",
            },
            "novel": 1,
        });
        assert_eq!(copied_service(home), expected);
        assert_eq!(
            copied_service(json!({"clusterIP": "None"}))["clusterIP"],
            "None"
        );
    }

    #[test]
    fn a_token_secret_becomes_opaque() {
        let home = json!({"type": "kubernetes.io/service-account-token"});
        assert_eq!(
            copied(Key::new(Kind::Secret, "ns", "s"), home)["type"],
            "Opaque"
        );
    }

    #[test]
    fn storage_classes_are_mapped() {
        for (class, annotations, expected) in [
            ("fast", json!({}), json!("ssd")),
            ("other", json!({}), Value::Null),
            ("fast", json!({REMOTE_CLASS: "own"}), json!("own")),
        ] {
            let home = json!({
                "metadata": {"annotations": annotations},
                "spec": {"storageClassName": class},
            });
            let copy = copied(Key::claim("ns", "c", "u"), home);
            assert_eq!(copy["spec"]["storageClassName"], expected);
        }
    }
}
