//! Opens and closes the ports of Services, as their plans say.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    net::Ipv4Addr,
    sync::Arc,
};

use farnode_proto::{provider::ClusterService, time};

use super::plan::ServicePlan;
use crate::{
    node::{links::Netlink, network_settings::NetworkSettings},
    relay::{Balancer, Frontend, Networks, PortListener},
};

pub struct ServiceProxy {
    settings: Arc<NetworkSettings>,
    networks: Networks,
    netlink: Netlink,
    /// By key.
    services: HashMap<String, ProxiedService>,
    /// How many Services have each cluster IP. It is two while one passes to another Service.
    address_users: HashMap<Ipv4Addr, usize>,
    /// The keys of the Services with a port that could not be opened.
    blocked: HashSet<String>,
}

#[derive(Default)]
struct ProxiedService {
    cluster_ip: Option<Ipv4Addr>,
    ports: HashMap<Frontend, ProxiedPort>,
}

#[derive(Default)]
struct ProxiedPort {
    balancer: Arc<Balancer>,
    /// `None` while the port cannot be opened.
    listener: Option<PortListener>,
}

impl ServiceProxy {
    pub fn new(settings: Arc<NetworkSettings>, networks: Networks, netlink: Netlink) -> Self {
        Self {
            settings,
            networks,
            netlink,
            services: HashMap::new(),
            address_users: HashMap::new(),
            blocked: HashSet::new(),
        }
    }

    /// Serves the Service as it now is, or no longer if it is `None`. Returns its problems.
    pub async fn set(&mut self, key: &str, service: Option<&ClusterService>) -> BTreeSet<String> {
        let plan = service.map(|service| ServicePlan::of(service, &self.settings));
        let mut plan = plan.unwrap_or_default();
        let affinity = service.and_then(|service| service.session_affinity);
        let affinity = affinity.map(|affinity| time::to_duration(Some(affinity)));

        let mut proxied = self.services.remove(key).unwrap_or_default();
        let is_unwanted = |frontend: &Frontend, _: &mut _| !plan.frontends.contains_key(frontend);
        for (_, port) in Vec::from_iter(proxied.ports.extract_if(is_unwanted)) {
            if let Some(listener) = port.listener {
                listener.close().await;
            }
        }
        if let Err(error) = self.change_address(&mut proxied, plan.cluster_ip).await {
            plan.problems.insert(error.to_string());
        }
        for (frontend, targets) in plan.frontends {
            let port = proxied.ports.entry(frontend).or_default();
            port.balancer.set(targets, affinity);
        }

        if service.is_some() {
            self.services.insert(key.to_owned(), proxied);
        }
        plan.problems.extend(self.open_ports(key).await);
        plan.problems
    }

    pub fn has_blocked_ports(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// Tries once more to open the ports that could not be.
    pub async fn retry(&mut self) {
        for key in self.blocked.clone() {
            self.open_ports(&key).await;
        }
    }

    /// Returns why some could not be opened.
    async fn open_ports(&mut self, key: &str) -> Vec<String> {
        let mut errors = Vec::new();
        let service = self.services.get_mut(key).into_iter();
        for (frontend, port) in service.flat_map(|service| &mut service.ports) {
            if port.listener.is_none() {
                match PortListener::open(&self.networks, *frontend, port.balancer.clone()).await {
                    Ok(listener) => port.listener = Some(listener),
                    Err(error) => errors.push(error.to_string()),
                }
            }
        }
        if errors.is_empty() {
            self.blocked.remove(key);
        } else {
            self.blocked.insert(key.to_owned());
        }
        errors
    }

    async fn change_address(
        &mut self,
        proxied: &mut ProxiedService,
        new: Option<Ipv4Addr>,
    ) -> io::Result<()> {
        if proxied.cluster_ip == new {
            return Ok(());
        }
        if let Some(old) = proxied.cluster_ip.take() {
            self.release_address(old).await;
        }
        if let Some(new) = new {
            self.netlink.take_address(new).await?;
            *self.address_users.entry(new).or_default() += 1;
            proxied.cluster_ip = Some(new);
        }
        Ok(())
    }

    async fn release_address(&mut self, ip: Ipv4Addr) {
        let others = self.address_users.remove(&ip).unwrap_or(1) - 1;
        if others > 0 {
            self.address_users.insert(ip, others);
        } else if !self.settings.forwarded_addresses().any(|own| own == ip) {
            // If it stays, the node only refuses connections to it.
            let _ = self.netlink.release_address(ip).await;
        }
    }
}
