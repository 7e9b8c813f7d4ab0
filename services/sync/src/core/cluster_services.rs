//! Every Service of the cluster with its EndpointSlices, as a provider that serves them gets them.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use farnode_proto::{
    provider::{ClusterService, ClusterServiceEndpoint, ClusterServicePort, ClusterServiceSlice},
    time,
};
use farnode_rules::decode::decode;
use k8s_openapi::api::{
    core::v1::{Service, ServiceSpec},
    discovery::v1::{Endpoint, EndpointSlice},
};
use prost::Message;

use super::original::SERVICE_NAME;

/// The most that is sent of one Service. Anybody can add slices to a Service of theirs, and must
/// not make a message too large for the others.
pub const MAX_SERVICE_BYTES: usize = 4 << 20;

/// Kubernetes' default for session affinity.
const AFFINITY_SECONDS: i32 = 10_800;

/// A namespace and a name.
type Name = (String, String);

/// Each setter returns the Services that it has changed.
#[derive(Default)]
pub struct ClusterServiceTable {
    services: HashMap<Name, StoredService>,
    /// By their Service, which need not exist, and then by their own name.
    slices: HashMap<Name, BTreeMap<String, ClusterServiceSlice>>,
    /// The Service that each slice belongs to.
    owners: HashMap<Name, Name>,
}

#[derive(PartialEq)]
struct StoredService {
    uid: String,
    /// It has no slices.
    service: ClusterService,
}

/// A Service, ready to be sent.
pub struct AssembledService {
    pub uid: String,
    pub service: ClusterService,
    /// Some of its slices did not fit.
    pub is_clipped: bool,
}

impl ClusterServiceTable {
    pub fn service_names(&self) -> Vec<Name> {
        self.services.keys().cloned().collect()
    }

    pub fn slice_names(&self) -> Vec<Name> {
        self.owners.keys().cloned().collect()
    }

    /// `json` is `None` for one that is gone.
    pub fn set_service(&mut self, name: Name, json: Option<&str>) -> Vec<Name> {
        let new = json.and_then(parse_service);
        if self.services.get(&name) == new.as_ref() {
            return Vec::new();
        }
        match new {
            Some(new) => self.services.insert(name.clone(), new),
            None => self.services.remove(&name),
        };
        vec![name]
    }

    /// `json` is `None` for one that is gone. A slice can move from one Service to another.
    pub fn set_slice(&mut self, name: Name, json: Option<&str>) -> Vec<Name> {
        let new = json.and_then(parse_slice);
        let old = self.take_slice(&name);
        let mut changed = Vec::new();
        if old != new {
            let owners = old.iter().chain(&new).map(|(owner, _)| owner.clone());
            changed.extend(owners.filter(|owner| self.services.contains_key(owner)));
            changed.dedup();
        }

        if let Some((owner, slice)) = new {
            let siblings = self.slices.entry(owner.clone()).or_default();
            siblings.insert(name.1.clone(), slice);
            self.owners.insert(name, owner);
        }
        changed
    }

    fn take_slice(&mut self, name: &Name) -> Option<(Name, ClusterServiceSlice)> {
        let owner = self.owners.remove(name)?;
        let siblings = self.slices.get_mut(&owner)?;
        let slice = siblings.remove(&name.1)?;
        if siblings.is_empty() {
            self.slices.remove(&owner);
        }
        Some((owner, slice))
    }

    /// `None` if there is no such Service.
    pub fn assemble(&self, name: &Name) -> Option<AssembledService> {
        let stored = self.services.get(name)?;
        let mut assembled = AssembledService {
            uid: stored.uid.clone(),
            service: stored.service.clone(),
            is_clipped: false,
        };
        let mut bytes = 0;
        for slice in self.slices.get(name).into_iter().flat_map(BTreeMap::values) {
            bytes += slice.encoded_len();
            if bytes > MAX_SERVICE_BYTES {
                assembled.is_clipped = true;
                break;
            }
            assembled.service.slices.push(slice.clone());
        }
        Some(assembled)
    }
}

fn parse_service(json: &str) -> Option<StoredService> {
    let Service { metadata, spec, .. } = decode(json).ok()?;
    let spec = spec?;
    let is_local = |policy: &Option<String>| policy.as_deref() == Some("Local");
    let mut service = ClusterService {
        namespace: metadata.namespace?,
        name: metadata.name?,
        session_affinity: session_affinity(&spec).map(time::from_duration),
        internal_traffic_local: is_local(&spec.internal_traffic_policy),
        external_traffic_local: is_local(&spec.external_traffic_policy),
        cluster_ips: spec.cluster_ips.unwrap_or_default(),
        ..Default::default()
    };
    service.cluster_ips.retain(|ip| ip != "None");
    // The API server keeps an external name on a Service of any type, where it means nothing.
    if spec.type_.as_deref() == Some("ExternalName") {
        service.external_name = spec.external_name.unwrap_or_default();
    }
    for own in spec.ports.into_iter().flatten() {
        service.ports.push(ClusterServicePort {
            node_port: own.node_port.unwrap_or_default().unsigned_abs(),
            ..port(own.name, own.protocol, own.port)
        });
    }
    let uid = metadata.uid?;
    Some(StoredService { uid, service })
}

fn session_affinity(spec: &ServiceSpec) -> Option<Duration> {
    if spec.session_affinity.as_deref() != Some("ClientIP") {
        return None;
    }
    let config = spec.session_affinity_config.as_ref();
    let seconds = config.and_then(|config| config.client_ip.as_ref()?.timeout_seconds);
    let seconds = seconds.unwrap_or(AFFINITY_SECONDS).unsigned_abs();
    Some(Duration::from_secs(seconds.into()))
}

/// The slice, after the name of its Service. `None` if it has no Service, or holds host names.
fn parse_slice(json: &str) -> Option<(Name, ClusterServiceSlice)> {
    let slice: EndpointSlice = decode(json).ok()?;
    if !matches!(slice.address_type.as_str(), "IPv4" | "IPv6") {
        return None;
    }
    let service = slice.metadata.labels?.remove(SERVICE_NAME)?;
    let ports = slice.ports.into_iter().flatten();
    let ports = ports.filter_map(|own| Some(port(own.name, own.protocol, own.port?)));
    let endpoints = slice.endpoints.into_iter().flatten().filter_map(endpoint);
    let parsed = ClusterServiceSlice {
        ports: ports.collect(),
        endpoints: endpoints.collect(),
    };
    Some(((slice.metadata.namespace?, service), parsed))
}

fn port(name: Option<String>, protocol: Option<String>, number: i32) -> ClusterServicePort {
    ClusterServicePort {
        name: name.unwrap_or_default(),
        protocol: protocol.unwrap_or_else(|| "TCP".to_owned()),
        port: number.try_into().unwrap_or_default(),
        node_port: 0,
    }
}

/// Kubernetes gives a meaning only to the first address, and takes an unset `ready` or `serving`
/// for true.
fn endpoint(endpoint: Endpoint) -> Option<ClusterServiceEndpoint> {
    let conditions = endpoint.conditions.unwrap_or_default();
    Some(ClusterServiceEndpoint {
        address: endpoint.addresses.into_iter().next()?,
        hostname: endpoint.hostname.unwrap_or_default(),
        node_name: endpoint.node_name.unwrap_or_default(),
        ready: conditions.ready != Some(false),
        draining: conditions.terminating == Some(true) && conditions.serving != Some(false),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn name(name: &str) -> Name {
        ("ns".into(), name.into())
    }

    fn with_services(names: &[&str], spec: Value) -> ClusterServiceTable {
        let mut table = ClusterServiceTable::default();
        for own in names {
            let metadata = json!({"namespace": "ns", "name": own, "uid": "u"});
            let json = json!({"metadata": metadata, "spec": spec}).to_string();
            assert_eq!(table.set_service(name(own), Some(&json)), [name(own)]);
            assert_eq!(table.set_service(name(own), Some(&json)), []);
        }
        table
    }

    fn slice(service: &str, endpoints: Value) -> String {
        let metadata = json!({"namespace": "ns", "labels": {SERVICE_NAME: service}});
        json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints}).to_string()
    }

    #[test]
    fn a_slice_changes_only_the_services_that_it_joins_or_leaves() {
        let mut table = with_services(&["a", "b"], json!({}));
        let mut set = |json: Option<String>| table.set_slice(name("s"), json.as_deref());
        assert_eq!(set(Some(slice("a", json!([])))), [name("a")]);
        assert_eq!(set(Some(slice("a", Value::Null))), []);
        assert_eq!(set(Some(slice("b", json!([])))), [name("a"), name("b")]);
        assert_eq!(set(Some(slice("absent", json!([])))), [name("b")]);
        assert_eq!(set(None), []);
        assert!(table.slices.is_empty() && table.owners.is_empty());
    }

    #[test]
    fn unset_fields_mean_what_kubernetes_says() {
        let spec = json!({
            "clusterIPs": ["None"], "externalName": "left.over", "sessionAffinity": "ClientIP",
        });
        let mut table = with_services(&["a"], spec);
        let endpoints = json!([
            {"addresses": ["10.0.0.1", "10.0.0.9"]},
            {"addresses": ["10.0.0.2"], "conditions": {"ready": false, "terminating": true}},
            {"addresses": ["10.0.0.3"],
             "conditions": {"ready": false, "serving": false, "terminating": true}},
        ]);
        table.set_slice(name("s"), Some(&slice("a", endpoints)));

        let service = table.assemble(&name("a")).unwrap().service;
        assert!(service.cluster_ips.is_empty() && service.external_name.is_empty());
        assert_eq!(service.session_affinity.unwrap().seconds, 10_800);
        let endpoints = service.slices[0].endpoints.iter();
        assert_eq!(
            Vec::from_iter(endpoints.map(|it| (&*it.address, it.ready, it.draining))),
            [
                ("10.0.0.1", true, false),
                ("10.0.0.2", false, true),
                ("10.0.0.3", false, false)
            ]
        );
    }

    #[test]
    fn a_service_with_too_many_slices_is_clipped() {
        let mut table = with_services(&["a"], json!({}));
        let endpoint = json!({"addresses": ["10.0.0.1"], "nodeName": "n".repeat(100_000)});
        for number in 0..50 {
            table.set_slice(
                name(&number.to_string()),
                Some(&slice("a", json!([endpoint]))),
            );
        }
        let assembled = table.assemble(&name("a")).unwrap();
        assert!(assembled.is_clipped);
        assert_eq!(assembled.service.slices.len(), 41);
    }
}
