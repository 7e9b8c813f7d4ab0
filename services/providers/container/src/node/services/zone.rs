//! The cluster's DNS records, by version 1.1.0 of Kubernetes' specification.
//!
//! As CoreDNS does, it also has names for the endpoints of a Service that is not headless, and SRV
//! records under a Service's own name.

use std::{collections::BTreeSet, net::IpAddr};

use farnode_proto::provider::{ClusterService, ClusterServiceEndpoint, ClusterServicePort};
use hickory_proto::rr::{
    Name, RData, Record, RecordType,
    rdata::{CNAME, PTR, SOA, SRV, TXT},
};

use super::table::{ServiceTable, cluster_ips, ready, ready_endpoints};
use crate::node::links::PodRange;

const SCHEMA_VERSION: &str = "1.1.0";

/// How many seconds an answer may be kept, whether it has records or not.
pub const TTL: u32 = 1;

/// About as many records as fill the largest DNS message.
const MAX_RECORDS: usize = 4000;

/// What the cluster knows of a name.
#[derive(Debug, PartialEq)]
pub enum Lookup {
    /// It is another name server's to answer.
    Foreign,
    /// There is no such name.
    Absent,
    /// Its records of the type, which may be none, or else its CNAME.
    Found(Vec<RData>),
}

pub struct Zone<'a> {
    pub table: &'a ServiceTable,
    pub pod_range: PodRange,
}

impl Zone<'_> {
    pub fn lookup(&self, name: &Name, kind: RecordType) -> Lookup {
        let records = match self.labels_below_domain(name) {
            Some(labels) => self.records(&Vec::from_iter(labels.iter().map(String::as_str)), kind),
            None if self.is_search_attempt(name) => None,
            None => match self.reverse(name) {
                None => return Lookup::Foreign,
                found => found.filter(|records| !records.is_empty()),
            },
        };
        let Some(mut records) = records else {
            return Lookup::Absent;
        };
        let is_asked_for = |own| own == kind || own == RecordType::CNAME || kind == RecordType::ANY;
        records.retain(|record| is_asked_for(record.record_type()));
        Lookup::Found(records)
    }

    /// The record that goes with an answer that has none, and says how long that may be kept.
    pub fn start_of_authority(&self) -> Option<Record> {
        let zone = absolute(self.table.domain())?;
        let server = absolute(&format!("ns.dns.{}", self.table.domain()))?;
        let contact = zone.prepend_label("hostmaster").ok()?;
        let data = SOA::new(server, contact, 1, 7200, 1800, 86_400, TTL);
        Some(Record::from_rdata(zone, TTL, RData::SOA(data)))
    }

    /// Whether a resolver has put one of the machine's search domains after a Service's full name.
    /// If that were passed on, a machine that is offline would fail the lookup of the name itself.
    fn is_search_attempt(&self, name: &Name) -> bool {
        let services = format!(".svc.{}.", self.table.domain());
        name.to_lowercase().to_ascii().contains(&services)
    }

    /// In lower case. `None` for a name outside the cluster's domain.
    fn labels_below_domain(&self, name: &Name) -> Option<Vec<String>> {
        let lower = |label| String::from_utf8_lossy(label).to_ascii_lowercase();
        let labels: Vec<_> = name.iter().map(lower).collect();
        let domain: Vec<_> = self.table.domain().split('.').map(str::to_owned).collect();
        Some(labels.strip_suffix(&*domain)?.to_vec())
    }

    /// `None` if there is no such name.
    fn records(&self, labels: &[&str], kind: RecordType) -> Option<Vec<RData>> {
        match *labels {
            [] => Some(vec![self.start_of_authority()?.data]),
            ["dns-version"] => Some(vec![RData::TXT(
                TXT::try_new([SCHEMA_VERSION.as_bytes()].into_iter()).ok()?,
            )]),
            // These have names below them, so they exist, though with no records.
            ["svc" | "pod"] | [_, "pod"] => Some(Vec::new()),
            [namespace, "svc"] => self.table.has_namespace(namespace).then(Vec::new),
            [dashed, _, "pod"] => Some(address_records([undash(dashed)?])),
            [ref below @ .., name, namespace, "svc"] => {
                let service = self.table.get(&ClusterService::key_of(namespace, name))?;
                self.service_records(service, below, kind)
            }
            _ => None,
        }
    }

    /// `below` are the labels before the Service's own name.
    fn service_records(
        &self,
        service: &ClusterService,
        below: &[&str],
        kind: RecordType,
    ) -> Option<Vec<RData>> {
        if !service.external_name.is_empty() {
            let alias = RData::CNAME(CNAME(absolute(&service.external_name)?));
            return below.is_empty().then(|| vec![alias]);
        }
        let has_protocol = |port: &ClusterServicePort, label: &str| {
            label
                .strip_prefix('_')
                .is_some_and(|own| port.protocol.eq_ignore_ascii_case(own))
        };
        let records = match *below {
            [] if kind == RecordType::SRV => self.srv_records(service, true, |_| true),
            [] if is_headless(service) => {
                address_records(ready_endpoints(service).map(|(address, _)| address))
            }
            [] => address_records(cluster_ips(service)),
            [protocol] if protocol.starts_with('_') => {
                let mut ports = service.ports.iter();
                return ports
                    .any(|port| has_protocol(port, protocol))
                    .then(Vec::new);
            }
            [host] => {
                let named = ready_endpoints(service).filter(|(_, own)| hostname(own) == host);
                address_records(named.map(|(address, _)| address))
            }
            [name, protocol] => {
                let name = name.strip_prefix('_').filter(|name| !name.is_empty())?;
                let is_wanted = |port: &_| has_protocol(port, protocol) && port.name == name;
                self.srv_records(service, false, is_wanted)
            }
            _ => return None,
        };
        (!records.is_empty()).then_some(records)
    }

    /// With `lists_portless`, an endpoint that has no ports is listed at port 0. Peers of a
    /// StatefulSet find each other that way.
    fn srv_records(
        &self,
        service: &ClusterService,
        lists_portless: bool,
        is_wanted: impl Fn(&ClusterServicePort) -> bool,
    ) -> Vec<RData> {
        let numbers = |ports: &[ClusterServicePort]| {
            if ports.is_empty() && lists_portless {
                return vec![0];
            }
            let wanted = ports.iter().filter(|port| is_wanted(port));
            wanted
                .filter_map(|port| u16::try_from(port.port).ok())
                .collect()
        };

        let mut targets = BTreeSet::new();
        if is_headless(service) {
            for slice in &service.slices {
                let numbers = numbers(&slice.ports);
                for (_, endpoint) in ready(&slice.endpoints) {
                    let name = self.endpoint_name(service, endpoint);
                    let pairs = numbers.iter().map(|number| (name.clone(), *number));
                    targets.extend(pairs.take(MAX_RECORDS - targets.len()));
                }
            }
        } else {
            let pairs = numbers(&service.ports).into_iter();
            targets.extend(pairs.map(|number| (self.service_name(service), number)));
        }

        let record = |(name, port): (String, u16)| {
            Some(RData::SRV(SRV::new(0, 100, port, absolute(&name)?)))
        };
        targets.into_iter().filter_map(record).collect()
    }

    /// The PTR records of a name. `None` unless it stands for an address of the cluster's.
    fn reverse(&self, name: &Name) -> Option<Vec<RData>> {
        let range = name.parse_arpa_name().ok()?;
        if range.prefix_len() != range.max_prefix_len() {
            return None;
        }
        let address = range.addr();

        let mut names = BTreeSet::new();
        for service in self.table.with_address(address) {
            if cluster_ips(service).any(|own| own == address) {
                names.insert(self.service_name(service));
            } else if is_headless(service) {
                let own = ready_endpoints(service).filter(|(own, _)| *own == address);
                names.extend(own.map(|(_, endpoint)| self.endpoint_name(service, endpoint)));
            }
        }
        let is_pods = matches!(address, IpAddr::V4(ip) if self.pod_range.contains(ip));
        if names.is_empty() && !is_pods {
            return None;
        }
        let record = |name: String| Some(RData::PTR(PTR(absolute(&name)?)));
        Some(names.into_iter().filter_map(record).collect())
    }

    fn service_name(&self, service: &ClusterService) -> String {
        let ClusterService {
            name, namespace, ..
        } = service;
        format!("{name}.{namespace}.svc.{}", self.table.domain())
    }

    fn endpoint_name(&self, service: &ClusterService, endpoint: &ClusterServiceEndpoint) -> String {
        format!("{}.{}", hostname(endpoint), self.service_name(service))
    }
}

fn is_headless(service: &ClusterService) -> bool {
    service.cluster_ips.is_empty()
}

/// Its own label, or else its address with dashes.
fn hostname(endpoint: &ClusterServiceEndpoint) -> String {
    if endpoint.hostname.is_empty() {
        endpoint.address.replace(['.', ':'], "-")
    } else {
        endpoint.hostname.clone()
    }
}

fn undash(label: &str) -> Option<IpAddr> {
    let parse = |separator| label.replace('-', separator).parse().ok();
    parse(".").or_else(|| parse(":"))
}

fn absolute(name: &str) -> Option<Name> {
    Name::from_labels(name.trim_end_matches('.').split('.').map(str::as_bytes)).ok()
}

fn address_records(addresses: impl IntoIterator<Item = IpAddr>) -> Vec<RData> {
    let distinct = BTreeSet::from_iter(addresses).into_iter();
    distinct.take(MAX_RECORDS).map(RData::from).collect()
}

#[cfg(test)]
mod tests {
    use farnode_proto::provider::{ClusterServiceSlice, UpdateServicesRequest};

    use super::*;

    fn service(
        name: &str,
        cluster_ips: &[&str],
        endpoints: &[(&str, &str, bool)],
    ) -> ClusterService {
        let ports = |port| {
            vec![ClusterServicePort {
                name: "web".into(),
                protocol: "TCP".into(),
                port,
                node_port: 0,
            }]
        };
        let endpoint = |&(address, hostname, ready): &(&str, &str, bool)| ClusterServiceEndpoint {
            address: address.into(),
            hostname: hostname.into(),
            ready,
            ..Default::default()
        };
        let slice = ClusterServiceSlice {
            ports: ports(8080),
            endpoints: endpoints.iter().map(endpoint).collect(),
        };
        ClusterService {
            namespace: "ns".into(),
            name: name.into(),
            cluster_ips: cluster_ips.iter().map(ToString::to_string).collect(),
            ports: ports(80),
            // An endpoint can be in two slices.
            slices: vec![slice.clone(), slice],
            ..Default::default()
        }
    }

    fn table() -> ServiceTable {
        let pods = [
            ("10.1.0.2", "db-0", true),
            ("10.1.0.3", "", true),
            ("10.1.0.4", "db-2", false),
        ];
        let mut alias = service("alias", &[], &[]);
        alias.external_name = "example.test.".into();
        let mut portless = service("portless", &[], &[("10.1.0.5", "peer", true)]);
        portless
            .slices
            .iter_mut()
            .for_each(|slice| slice.ports.clear());

        let mut table = ServiceTable::new("c.local");
        table.apply(UpdateServicesRequest {
            services: vec![
                service("web", &["10.96.0.5", "fd00::5"], &pods),
                service("db", &[], &pods),
                service("down", &[], &pods[2..]),
                alias,
                portless,
            ],
            ..Default::default()
        });
        table
    }

    #[test]
    fn each_name_has_the_records_that_the_specification_gives_it() {
        let table = table();
        let zone = Zone {
            table: &table,
            pod_range: "10.1.0.0/24".parse().unwrap(),
        };
        let cases = "
            TXT dns-version.c.local = 1.1.0
            A WEB.ns.SVC.c.Local = 10.96.0.5
            AAAA web.ns.svc.c.local = fd00::5
            MX web.ns.svc.c.local = no records
            SRV _web._tcp.web.ns.svc.c.local = 0 100 80 web.ns.svc.c.local.
            SRV _web._udp.web.ns.svc.c.local = Absent
            SRV _other._tcp.web.ns.svc.c.local = Absent
            A _tcp.web.ns.svc.c.local = no records
            PTR 5.0.96.10.in-addr.arpa = web.ns.svc.c.local.
            A db-0.web.ns.svc.c.local = 10.1.0.2
            A db.ns.svc.c.local = 10.1.0.2, 10.1.0.3
            AAAA db.ns.svc.c.local = no records
            A db-0.db.ns.svc.c.local = 10.1.0.2
            A 10-1-0-3.db.ns.svc.c.local = 10.1.0.3
            A db-2.db.ns.svc.c.local = Absent
            SRV _web._tcp.db.ns.svc.c.local = 0 100 8080 10-1-0-3.db.ns.svc.c.local., 0 100 8080 db-0.db.ns.svc.c.local.
            SRV portless.ns.svc.c.local = 0 100 0 peer.portless.ns.svc.c.local.
            PTR 2.0.1.10.in-addr.arpa = db-0.db.ns.svc.c.local.
            PTR 3.0.1.10.in-addr.arpa = 10-1-0-3.db.ns.svc.c.local.
            PTR 4.0.1.10.in-addr.arpa = Absent
            PTR 1.2.0.192.in-addr.arpa = Foreign
            PTR 0.1.10.in-addr.arpa = Foreign
            A down.ns.svc.c.local = Absent
            A alias.ns.svc.c.local = example.test.
            A 10-9-8-7.any.pod.c.local = 10.9.8.7
            A 10-9-8.any.pod.c.local = Absent
            A ns.svc.c.local = no records
            A n.svc.c.local = Absent
            A web.other.svc.c.local = Absent
            A web.ns.svc.c.local.ns.svc.c.local = Absent
            A web.ns.svc.c.local.lan = Absent
            A web.ns.svc.xc.local = Foreign";
        for case in cases.trim().lines() {
            let (question, expected) = case.trim().split_once(" = ").unwrap();
            let (kind, name) = question.split_once(' ').unwrap();
            let found = match zone.lookup(&absolute(name).unwrap(), kind.parse().unwrap()) {
                Lookup::Found(records) if records.is_empty() => "no records".to_owned(),
                Lookup::Found(records) => {
                    Vec::from_iter(records.iter().map(RData::to_string)).join(", ")
                }
                other => format!("{other:?}"),
            };
            assert_eq!(found, expected, "{question}");
        }
    }
}
