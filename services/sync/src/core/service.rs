//! What pods are told of Services: enough for service links, and for the address of the DNS.

use std::collections::BTreeMap;

use farnode_rules::decode::decode;
use k8s_openapi::api::core::v1::{Service, ServicePort};

/// The Services that have a cluster IP, by namespace and name.
pub type ServiceDirectory = BTreeMap<(String, String), ServiceAddress>;

/// Whether pods of every namespace may be told of the Service: it is the API server's, or the DNS.
pub fn is_cluster_wide(namespace: &str, name: &str) -> bool {
    [("default", "kubernetes"), ("kube-system", "kube-dns")].contains(&(namespace, name))
}

/// Where a Service is reached.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceAddress {
    pub ip: String,
    pub ports: Vec<ExposedPort>,
}

/// One port of a Service.
#[derive(Clone, Debug, PartialEq)]
pub struct ExposedPort {
    pub name: Option<String>,
    pub number: i32,
    pub protocol: String,
}

impl ServiceAddress {
    /// `None` for a Service that has no cluster IP, or is unreadable.
    pub fn parse(json: &str) -> Option<Self> {
        let spec = decode::<Service>(json).ok()?.spec?;
        let ip = spec.cluster_ip?;
        if ip.is_empty() || ip == "None" {
            return None;
        }
        let ports = spec.ports.into_iter().flatten().map(ExposedPort::from);
        Some(Self {
            ip,
            ports: ports.collect(),
        })
    }

    /// Its address, as it is written before a port.
    pub fn host(&self) -> String {
        if self.ip.contains(':') {
            format!("[{}]", self.ip)
        } else {
            self.ip.clone()
        }
    }
}

impl From<ServicePort> for ExposedPort {
    fn from(port: ServicePort) -> Self {
        Self {
            name: port.name,
            number: port.port,
            protocol: port.protocol.unwrap_or_else(|| "TCP".to_owned()),
        }
    }
}
