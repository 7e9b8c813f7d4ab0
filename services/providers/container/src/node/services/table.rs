//! The Services that the node knows, by key and by address.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::IpAddr,
    sync::Arc,
};

use farnode_proto::provider::{
    ClusterService, ClusterServiceEndpoint, ServiceInventory, UpdateServicesRequest,
};

pub struct ServiceTable {
    services: BTreeMap<String, Arc<ClusterService>>,
    /// Each cluster IP and endpoint's address, with the key of a Service that has it.
    addresses: BTreeSet<(IpAddr, String)>,
    domain: String,
    is_complete: bool,
}

impl ServiceTable {
    /// `domain` counts until an inventory names the cluster's.
    pub fn new(domain: &str) -> Self {
        Self {
            services: BTreeMap::new(),
            addresses: BTreeSet::new(),
            domain: domain.to_owned(),
            is_complete: false,
        }
    }

    /// Returns the keys of the Services that are gone, and then of those that the update has. In
    /// that order, a port that passes from one to another is free when it is wanted.
    pub fn apply(&mut self, update: UpdateServicesRequest) -> Vec<String> {
        let mut updated = Vec::new();
        for service in update.services {
            let key = service.key();
            self.remove(&key);
            let entries = addresses(&service).map(|address| (address, key.clone()));
            self.addresses.extend(entries);
            self.services.insert(key.clone(), service.into());
            updated.push(key);
        }

        let mut gone = update.removed;
        if let Some(inventory) = update.inventory {
            let existing: HashSet<_> = inventory.keys.into_iter().collect();
            let held = self.services.keys();
            gone.extend(held.filter(|key| !existing.contains(*key)).cloned());
            self.domain = inventory.cluster_domain;
            self.is_complete = true;
        }
        for key in &gone {
            self.remove(key);
        }
        [gone, updated].concat()
    }

    fn remove(&mut self, key: &str) {
        if let Some(service) = self.services.remove(key) {
            for address in addresses(&service) {
                self.addresses.remove(&(address, key.to_owned()));
            }
        }
    }

    /// The update that makes any table equal to this one.
    pub fn as_update(&self) -> UpdateServicesRequest {
        let services = self.services.values();
        UpdateServicesRequest {
            services: services.map(|service| (**service).clone()).collect(),
            inventory: Some(ServiceInventory {
                keys: self.services.keys().cloned().collect(),
                cluster_domain: self.domain.clone(),
            }),
            ..Default::default()
        }
    }

    /// Whether a Service that it lacks does not exist.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn domain(&self) -> &str {
        &self.domain
    }

    pub fn get(&self, key: &str) -> Option<&Arc<ClusterService>> {
        self.services.get(key)
    }

    pub fn has_namespace(&self, namespace: &str) -> bool {
        let mut from_there = self.services.range(ClusterService::key_of(namespace, "")..);
        from_there
            .next()
            .is_some_and(|(_, service)| service.namespace == namespace)
    }

    /// The Services that have the address, as their own or as a ready endpoint's.
    pub fn with_address(&self, address: IpAddr) -> impl Iterator<Item = &ClusterService> {
        let from_there = self.addresses.range((address, String::new())..);
        from_there
            .take_while(move |(other, _)| *other == address)
            .map(|(_, key)| &*self.services[key])
    }
}

pub fn cluster_ips(service: &ClusterService) -> impl Iterator<Item = IpAddr> {
    service.cluster_ips.iter().filter_map(|ip| ip.parse().ok())
}

/// Those of the endpoints that are ready, each after its address.
pub fn ready<'a>(
    endpoints: impl IntoIterator<Item = &'a ClusterServiceEndpoint>,
) -> impl Iterator<Item = (IpAddr, &'a ClusterServiceEndpoint)> {
    let ready = endpoints.into_iter().filter(|endpoint| endpoint.ready);
    ready.filter_map(|endpoint| Some((endpoint.address.parse().ok()?, endpoint)))
}

pub fn ready_endpoints(
    service: &ClusterService,
) -> impl Iterator<Item = (IpAddr, &ClusterServiceEndpoint)> {
    ready(service.slices.iter().flat_map(|slice| &slice.endpoints))
}

fn addresses(service: &ClusterService) -> impl Iterator<Item = IpAddr> {
    cluster_ips(service).chain(ready_endpoints(service).map(|(address, _)| address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_run_of_updates_leaves_what_one_whole_update_would() {
        let mut random = fastrand::Rng::with_seed(17);
        let mut table = ServiceTable::new("");
        let mut expected = BTreeMap::new();
        for _ in 0..2000 {
            let mut update = UpdateServicesRequest::default();
            let service = ClusterService {
                namespace: "ns".into(),
                name: random.u8(..8).to_string(),
                cluster_ips: vec![format!("10.96.0.{}", random.u8(..4))],
                ..Default::default()
            };
            let key = service.key();
            match random.u8(..5) {
                0 => {
                    expected.remove(&key);
                    update.removed.push(key.clone());
                }
                1 => {
                    expected.retain(|other, _| *other != key);
                    update.inventory.get_or_insert_default().keys =
                        Vec::from_iter(expected.keys().cloned());
                }
                _ => {
                    expected.insert(key.clone(), service.clone());
                    update.services.push(service);
                }
            }
            let was_held = table.get(&key).is_some();
            assert!(table.apply(update).contains(&key) || !was_held);

            let whole = table.as_update();
            assert!(whole.services.iter().eq(expected.values()));
            let mut fresh = ServiceTable::new("");
            fresh.apply(whole);
            assert_eq!(fresh.addresses, table.addresses);
        }
    }
}
