//! The downward API: a pod's own fields and resources, for variables and files.

use std::{collections::BTreeMap, fmt::Write};

use farnode_kube::{quantity::Amount, resources::amounts};
use k8s_openapi::api::core::v1::{Container, ResourceFieldSelector, ResourceRequirements};
use kube::ResourceExt;

use super::{Gap, Resolver};

impl Resolver<'_> {
    pub(super) fn field(&self, path: &str) -> Result<String, Gap> {
        let (pod, spec) = (self.pod, self.spec);
        let entry = |of: &str| {
            path.strip_prefix(of)?
                .strip_prefix("['")?
                .strip_suffix("']")
        };
        Ok(match path {
            "metadata.name" => pod.name_any(),
            "metadata.namespace" => pod.namespace().unwrap_or_default(),
            "metadata.uid" => pod.uid().unwrap_or_default(),
            "metadata.labels" => lines(pod.labels()),
            "metadata.annotations" => lines(pod.annotations()),
            "spec.nodeName" | "spec.host" => spec.node_name.clone().unwrap_or_default(),
            "spec.serviceAccountName" => spec.service_account_name.clone().unwrap_or_default(),
            "status.hostIP" => self.node.ips.first().cloned().unwrap_or_default(),
            "status.hostIPs" => self.node.ips.join(","),
            "status.podIP" => self.placeholder("podIP"),
            "status.podIPs" => self.placeholder("podIPs"),
            _ => {
                let value = entry("metadata.labels")
                    .map(|key| pod.labels().get(key))
                    .or(entry("metadata.annotations").map(|key| pod.annotations().get(key)));
                value
                    .ok_or_else(|| Gap::Missing(format!("the field {path} is not supported")))?
                    .cloned()
                    .unwrap_or_default()
            }
        })
    }

    /// In units of the divisor, rounded up. A limit that is not set is the pod's, or else all that the node has.
    pub(super) fn resource(
        &self,
        selector: &ResourceFieldSelector,
        own: Option<&Container>,
    ) -> Result<String, Gap> {
        let container = match selector
            .container_name
            .as_deref()
            .filter(|name| !name.is_empty())
        {
            Some(name) => self
                .spec
                .init_containers
                .iter()
                .flatten()
                .chain(&self.spec.containers)
                .find(|container| container.name == name),
            None => own,
        };
        let container = container.ok_or_else(|| {
            Gap::Missing(format!(
                "{} is asked of a container that the pod does not have",
                selector.resource
            ))
        })?;
        let (side, name) = selector.resource.split_once('.').unwrap_or_default();
        let of = |resources: &Option<ResourceRequirements>| {
            let list = resources.as_ref().and_then(|resources| {
                if side == "limits" {
                    resources.limits.as_ref()
                } else {
                    resources.requests.as_ref()
                }
            });
            amounts(list)
                .remove(name)
                .filter(|amount| amount.millis() > 0)
        };
        let unlimited = || of(&self.spec.resources).or(self.node.allocatable.get(name).copied());
        let amount = of(&container.resources).or_else(|| {
            unlimited().filter(|_| side == "limits" && !name.starts_with("hugepages-"))
        });
        let divisor = selector
            .divisor
            .as_ref()
            .and_then(|divisor| divisor.0.parse::<Amount>().ok())
            .filter(|divisor| divisor.millis() > 0);
        Ok(amount
            .unwrap_or_default()
            .in_units_of(divisor.unwrap_or(Amount::ONE))
            .to_string())
    }
}

/// `key="value"` lines, quoted as Go does it.
fn lines(entries: &BTreeMap<String, String>) -> String {
    let quote = |value: &str| {
        value.chars().fold(String::new(), |mut quoted, c| {
            let _ = match "\x07\x08\x0c\n\r\t\x0b\\\"".find(c) {
                Some(index) => write!(quoted, "\\{}", &"abfnrtv\\\""[index..=index]),
                None if c.is_ascii_control() => write!(quoted, "\\x{:02x}", u32::from(c)),
                None if c.is_control() || (c.is_whitespace() && c != ' ') => {
                    write!(quoted, "\\u{:04x}", u32::from(c))
                }
                None => write!(quoted, "{c}"),
            };
            quoted
        })
    };
    entries
        .iter()
        .map(|(key, value)| format!("{key}=\"{}\"", quote(value)))
        .collect::<Vec<_>>()
        .join("\n")
}
