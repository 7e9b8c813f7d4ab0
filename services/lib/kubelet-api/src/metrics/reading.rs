//! A provider's stats for one node, checked against the cluster.

use std::collections::{BTreeMap, HashMap};

use farnode_core::names::is_dns_subdomain;
use farnode_proto::{
    provider::{StatsResponse, Usage},
    time::to_timestamp,
};
use jiff::Timestamp;
use kube::api::ObjectMeta;

/// What a node, its pods and their containers use at one time.
pub struct Reading {
    pub node_name: String,
    pub node: Sample,
    pub pods: BTreeMap<PodRef, PodReading>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Default)]
pub struct PodReading {
    pub containers: BTreeMap<String, ContainerReading>,
}

pub struct ContainerReading {
    pub started_at: Timestamp,
    pub sample: Sample,
}

#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub time: Timestamp,
    /// All the CPU time that has been used up to `time`.
    pub cpu_nanoseconds: u64,
    pub memory_bytes: u64,
}

impl PodRef {
    pub fn of(pod: &ObjectMeta) -> Option<Self> {
        Some(Self {
            namespace: pod.namespace.clone()?,
            name: pod.name.clone()?,
            uid: pod.uid.clone()?,
        })
    }
}

impl Reading {
    /// The provider is not trusted. A container counts only if its pod is among `pods_on_node` and
    /// its name is valid, and pods get the cluster's names. So no name needs escaping in a label.
    pub fn new(
        node_name: &str,
        stats: StatsResponse,
        pods_on_node: &[PodRef],
        now: Timestamp,
    ) -> Self {
        let by_uid: HashMap<_, _> = pods_on_node.iter().map(|pod| (&pod.uid, pod)).collect();
        let mut pods = BTreeMap::<PodRef, PodReading>::new();
        for container in stats.containers {
            if let Some(&pod) = by_uid.get(&container.uid)
                && let Some(usage) = container.usage
                && is_dns_subdomain(&container.name)
            {
                let reading = ContainerReading {
                    started_at: to_timestamp(container.started_at).unwrap_or_default(),
                    sample: Sample::new(usage, now),
                };
                let pod = pods.entry(pod.clone()).or_default();
                pod.containers.insert(container.name, reading);
            }
        }

        let node = match stats.node {
            Some(usage) => Sample::new(usage, now),
            None => {
                let totals = pods.values().map(PodReading::total);
                totals.fold(Sample::zero_at(now), Sample::plus)
            }
        };
        Self {
            node_name: node_name.to_owned(),
            node,
            pods,
        }
    }
}

impl PodReading {
    pub fn total(&self) -> Sample {
        let samples = self.containers.values().map(|container| container.sample);
        samples.fold(Sample::default(), Sample::plus)
    }

    /// When the first of its containers started.
    pub fn started_at(&self) -> Option<Timestamp> {
        let containers = self.containers.values();
        containers.map(|container| container.started_at).min()
    }
}

impl Sample {
    fn new(usage: Usage, now: Timestamp) -> Self {
        Self {
            time: to_timestamp(usage.time).unwrap_or(now),
            cpu_nanoseconds: usage.cpu_nanoseconds,
            memory_bytes: usage.memory_bytes,
        }
    }

    pub fn zero_at(time: Timestamp) -> Self {
        Self {
            time,
            ..Default::default()
        }
    }

    /// The sum of two samples, at the later of their times.
    fn plus(self, other: Self) -> Self {
        Self {
            time: self.time.max(other.time),
            cpu_nanoseconds: self.cpu_nanoseconds.saturating_add(other.cpu_nanoseconds),
            memory_bytes: self.memory_bytes.saturating_add(other.memory_bytes),
        }
    }
}
