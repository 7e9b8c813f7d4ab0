//! A pod's resolver settings.

use farnode_proto::provider::Dns;

use super::{Findings, Resolver};
use crate::status::Notice;

impl Resolver<'_> {
    pub(super) fn dns(&self, found: &mut Findings) -> Dns {
        let policy = self.spec.dns_policy.as_deref().unwrap_or("ClusterFirst");
        let cluster_first = policy == "ClusterFirstWithHostNet"
            || (policy == "ClusterFirst" && self.spec.host_network != Some(true));
        let mut dns = Dns {
            extends_host: policy != "None",
            ..Default::default()
        };
        match cluster_first.then(|| self.cluster_dns(found)) {
            Some(nameservers) if !nameservers.is_empty() => {
                let (namespace, domain) = (
                    self.pod.metadata.namespace.as_deref().unwrap_or_default(),
                    &self.settings.cluster_domain,
                );
                let searches = vec![
                    format!("{namespace}.svc.{domain}"),
                    format!("svc.{domain}"),
                    domain.clone(),
                ];
                dns = Dns {
                    nameservers,
                    searches,
                    options: vec!["ndots:5".to_owned()],
                    extends_host: false,
                    append_host_searches: true,
                };
            }
            Some(_) => {
                let message = "the cluster has no kube-system/kube-dns Service and sync has no --cluster-dns, so the pod gets the Default DNS policy";
                found
                    .warnings
                    .push(Notice::new("MissingClusterDNS", message));
            }
            None => {}
        }

        let Some(config) = &self.spec.dns_config else {
            return dns;
        };
        for (list, more) in [
            (&mut dns.nameservers, &config.nameservers),
            (&mut dns.searches, &config.searches),
        ] {
            for entry in more.iter().flatten() {
                list.extend((!list.contains(entry)).then(|| entry.clone()));
            }
        }
        for (name, value) in config
            .options
            .iter()
            .flatten()
            .filter_map(|option| Some((option.name.as_ref()?, &option.value)))
        {
            dns.options
                .retain(|held| held.split(':').next() != Some(name));
            dns.options.push(
                value
                    .as_ref()
                    .map_or(name.clone(), |value| format!("{name}:{value}")),
            );
        }
        // A resolver reads no more than three.
        dns.nameservers.truncate(3);
        dns
    }

    fn cluster_dns(&self, found: &mut Findings) -> Vec<String> {
        if !self.settings.cluster_dns.is_empty() {
            return self
                .settings
                .cluster_dns
                .iter()
                .map(ToString::to_string)
                .collect();
        }
        let directory = self.lookup.services();
        found.loading |= directory.is_none();
        Vec::from_iter(directory.and_then(|directory| {
            Some(
                directory
                    .get(&("kube-system".to_owned(), "kube-dns".to_owned()))?
                    .ip
                    .clone(),
            )
        }))
    }
}
