//! Copies of ConfigMaps, Secrets, Services, EndpointSlices and claims.

use farnode_kube::{digest, references::each};
use farnode_proto::{
    object::{Key, Kind},
    provider::ApplyObjectRequest,
};
use farnode_provider_kit::Status;
use serde_json::{Value, json};

use super::{entries, parse, remove};
use crate::origin::{NAMESPACE, Origin, RECORD, Record};

pub const SERVICE_NAME: &str = "kubernetes.io/service-name";

/// Annotation of a claim: its storage class in the remote, whatever `--storage-class` says.
const REMOTE_CLASS: &str = "farnode.dev/remote-storage-class";

pub fn copy(
    origin: &Origin,
    classes: &[(String, String)],
    key: &Key,
    request: &ApplyObjectRequest,
) -> Result<Value, Status> {
    let mut home = parse(&request.manifest_json)?;
    let (mut labels, annotations) = (
        entries(&home["metadata"]["labels"]),
        entries(&home["metadata"]["annotations"]),
    );
    // Never immutable, so that it can follow an original that is made again.
    let mut copy = match key.kind {
        Kind::ConfigMap => {
            json!({"data": home["data"].take(), "binaryData": home["binaryData"].take()})
        }
        Kind::Secret => {
            // The remote would fill these with an identity of its own, or accept them as one.
            let active = [
                "kubernetes.io/service-account-token",
                "bootstrap.kubernetes.io/token",
            ];
            let kind = home["type"]
                .as_str()
                .filter(|kind| !active.contains(kind))
                .unwrap_or("Opaque")
                .to_owned();
            json!({"type": kind, "data": home["data"].take()})
        }
        Kind::Service => json!({"spec": service(origin, &key.namespace, home["spec"].take())}),
        Kind::EndpointSlice => {
            each(home.get_mut("endpoints")).for_each(|endpoint| {
                remove(
                    endpoint,
                    &["targetRef", "nodeName", "hints", "deprecatedTopology"],
                )
            });
            labels.insert(
                "endpointslice.kubernetes.io/managed-by".to_owned(),
                "farnode.dev".to_owned(),
            );
            json!({"addressType": home["addressType"], "endpoints": home["endpoints"], "ports": home["ports"]})
        }
        Kind::PersistentVolumeClaim => {
            let mapped = classes
                .iter()
                .rfind(|(name, _)| home["spec"]["storageClassName"] == **name)
                .map(|(_, remote)| remote);
            home["spec"]["storageClassName"] = json!(
                annotations
                    .get(REMOTE_CLASS)
                    .map(|name| name.trim())
                    .filter(|name| !name.is_empty())
                    .or(mapped.map(String::as_str))
            );
            json!({"spec": home["spec"]})
        }
    };
    labels.extend(origin.labels_for(&key.namespace, &request.uid));
    copy["metadata"] =
        json!({"name": origin.object_name(key), "labels": labels, "annotations": annotations});
    Ok(seal(
        copy,
        Record {
            key: key.to_string(),
            ..Record::new(&request.digest)
        },
    ))
}

/// It is reached from inside the remote only: no load balancer is paid for, and no node port is taken.
fn service(origin: &Origin, namespace: &str, home: Value) -> Value {
    let mut spec = if home.is_object() { home } else { json!({}) };
    let (headless, external) = (spec["clusterIP"] == "None", spec["type"] == "ExternalName");
    remove(
        &mut spec,
        &[
            "clusterIP",
            "clusterIPs",
            "ipFamilies",
            "ipFamilyPolicy",
            "externalIPs",
            "externalTrafficPolicy",
            "healthCheckNodePort",
        ],
    );
    remove(
        &mut spec,
        &[
            "allocateLoadBalancerNodePorts",
            "loadBalancerClass",
            "loadBalancerIP",
            "loadBalancerSourceRanges",
        ],
    );
    each(spec.get_mut("ports")).for_each(|port| remove(port, &["nodePort"]));
    spec["type"] = json!(if external {
        "ExternalName"
    } else {
        "ClusterIP"
    });
    if headless {
        spec["clusterIP"] = json!("None");
    }
    // Somebody else's pods with the same labels must get none of its traffic.
    if let Some(selector) = spec
        .get_mut("selector")
        .and_then(Value::as_object_mut)
        .filter(|selector| !selector.is_empty())
    {
        selector.extend(
            origin
                .labels()
                .into_iter()
                .chain([(NAMESPACE.to_owned(), namespace.to_owned())])
                .map(|(key, value)| (key, value.into())),
        );
    }
    spec
}

/// Adds the record, with the object's fingerprint.
pub fn seal(mut object: Value, record: Record) -> Value {
    object["metadata"]["annotations"][RECORD] = Record {
        fingerprint: fingerprint(&object),
        ..record
    }
    .text()
    .into();
    object
}

/// A digest of the fields that we keep in step. It is the same before and after the API server has stored them.
pub fn fingerprint(object: &Value) -> String {
    const TOP: &[&str] = &[
        "data",
        "binaryData",
        "type",
        "endpoints",
        "ports",
        "imagePullSecrets",
        "automountServiceAccountToken",
    ];
    const OF_SERVICE: &[&str] = &[
        "type",
        "selector",
        "ports",
        "externalName",
        "externalIPs",
        "sessionAffinity",
        "publishNotReadyAddresses",
    ];
    let of_service = OF_SERVICE
        .iter()
        .map(|field| &object["spec"][field])
        .filter(|_| object["spec"]["accessModes"].is_null());
    let parts = TOP
        .iter()
        .map(|field| &object[field])
        .chain(of_service)
        .chain([&object["metadata"]["labels"][SERVICE_NAME]]);
    let shown = parts.map(|part| {
        if *part == json!({}) || *part == json!([]) {
            &Value::Null
        } else {
            part
        }
    });
    digest(json!(shown.collect::<Vec<_>>()).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::origin::example;

    fn copied(key: Key, manifest: Value) -> Value {
        let request = ApplyObjectRequest {
            uid: "u".into(),
            manifest_json: manifest.to_string(),
            ..Default::default()
        };
        copy(
            &example("c"),
            &[("fast".into(), "ssd".into())],
            &key,
            &request,
        )
        .unwrap()
    }

    #[test]
    fn a_service_becomes_internal_and_selects_only_our_pods() {
        let spec = json!({"type": "LoadBalancer", "clusterIP": "10.0.0.1", "ports": [{"port": 1, "nodePort": 2}], "selector": {"a": "b"}, "novel": 1});
        let copy = copied(Key::new(Kind::Service, "ns", "s"), json!({"spec": spec}));
        let selector = json!({"a": "b", "farnode.dev/origin-cluster": "c", "farnode.dev/origin-provider": "far", NAMESPACE: "ns"});
        assert_eq!(
            copy["spec"],
            json!({"type": "ClusterIP", "ports": [{"port": 1}], "selector": selector, "novel": 1})
        );
        assert_eq!(
            copied(
                Key::new(Kind::Service, "ns", "s"),
                json!({"spec": {"clusterIP": "None"}})
            )["spec"]["clusterIP"],
            "None"
        );
    }

    #[test]
    fn a_token_secret_becomes_opaque_and_classes_are_mapped() {
        assert_eq!(
            copied(
                Key::new(Kind::Secret, "ns", "s"),
                json!({"type": "kubernetes.io/service-account-token"})
            )["type"],
            "Opaque"
        );
        for (class, annotations, expected) in [
            ("fast", json!({}), json!("ssd")),
            ("other", json!({}), Value::Null),
            ("fast", json!({REMOTE_CLASS: "own"}), json!("own")),
        ] {
            let claim = json!({"metadata": {"annotations": annotations}, "spec": {"storageClassName": class}});
            assert_eq!(
                copied(Key::claim("ns", "c", "u"), claim)["spec"]["storageClassName"],
                expected
            );
        }
    }
}
