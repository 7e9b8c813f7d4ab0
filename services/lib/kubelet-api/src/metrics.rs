//! `/metrics/resource` and `/stats/summary`, as metrics-server reads them.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Write,
    time::Duration,
};

use farnode_clients::{provider::Provider, within};
use farnode_kube::{ApiError, names::is_dns_subdomain};
use farnode_proto::{
    provider::{Capability, StatsRequest, StatsResponse, Usage},
    time::to_timestamp,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::ListParams};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::routes::{Refusal, Upstream};

const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
struct Sample {
    time: Timestamp,
    cpu_nanoseconds: u64,
    memory_bytes: u64,
}

impl Sample {
    fn of(usage: Usage, now: Timestamp) -> Self {
        Self {
            time: to_timestamp(usage.time).unwrap_or(now),
            cpu_nanoseconds: usage.cpu_nanoseconds,
            memory_bytes: usage.memory_bytes,
        }
    }

    fn sum(samples: impl Iterator<Item = Self>) -> Self {
        samples.fold(Self::default(), |total, more| Self {
            time: total.time.max(more.time),
            cpu_nanoseconds: total.cpu_nanoseconds.saturating_add(more.cpu_nanoseconds),
            memory_bytes: total.memory_bytes.saturating_add(more.memory_bytes),
        })
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct PodRef {
    namespace: String,
    name: String,
    uid: String,
}

/// A container's start, and its use.
type Containers = BTreeMap<String, (Timestamp, Sample)>;

pub struct Reading {
    node_name: String,
    node: Sample,
    pods: BTreeMap<PodRef, Containers>,
}

/// Each node's samples in its last summary, by what they are of. The summary gives rates, and providers totals.
#[derive(Default)]
pub struct Rates(Mutex<HashMap<String, HashMap<String, Sample>>>);

pub async fn read(client: &Client, provider: Provider, node: &str) -> Result<Reading, Refusal> {
    let upstream = Upstream::open(provider, Capability::Stats).await?;
    let (mut streams, request) = (
        upstream.session.streams(),
        StatsRequest {
            node_name: node.to_owned(),
        },
    );
    let stats = within(DEADLINE, request, |request| streams.stats(request))
        .await
        .map_err(|status| upstream.refusal(&status))?;
    let bound = Api::<Pod>::all(client.clone())
        .list_metadata(&ListParams::default().fields(&format!("spec.nodeName={node}")))
        .await
        .map_err(ApiError::from)?;
    let pods = bound.into_iter().filter_map(|pod| {
        Some(PodRef {
            namespace: pod.metadata.namespace?,
            name: pod.metadata.name?,
            uid: pod.metadata.uid?,
        })
    });
    Ok(Reading::new(node, stats, pods, Timestamp::now()))
}

impl Reading {
    /// Only the node's own pods count, under the cluster's names for them, and only with valid container names: so no
    /// label needs escaping.
    fn new(
        node_name: &str,
        stats: StatsResponse,
        bound: impl Iterator<Item = PodRef>,
        now: Timestamp,
    ) -> Self {
        let (by_uid, mut pods): (HashMap<_, _>, BTreeMap<_, Containers>) = (
            bound.map(|pod| (pod.uid.clone(), pod)).collect(),
            BTreeMap::new(),
        );
        for container in stats
            .containers
            .into_iter()
            .filter(|container| is_dns_subdomain(&container.name))
        {
            if let Some((pod, usage)) = by_uid.get(&container.uid).zip(container.usage) {
                pods.entry(pod.clone()).or_default().insert(
                    container.name,
                    (
                        to_timestamp(container.started_at).unwrap_or_default(),
                        Sample::of(usage, now),
                    ),
                );
            }
        }
        let node = stats.node.map_or_else(
            || {
                Sample::sum(pods.values().map(total).chain([Sample {
                    time: now,
                    ..Default::default()
                }]))
            },
            |usage| Sample::of(usage, now),
        );
        Self {
            node_name: node_name.to_owned(),
            node,
            pods,
        }
    }

    pub fn prometheus(&self) -> String {
        let labels = |pod: &PodRef| format!("namespace=\"{}\",pod=\"{}\"", pod.namespace, pod.name);
        let pods: Vec<_> = self
            .pods
            .iter()
            .map(|(pod, containers)| (format!("{{{}}}", labels(pod)), total(containers)))
            .collect();
        let containers = self.pods.iter().flat_map(|(pod, containers)| {
            containers
                .iter()
                .map(move |(name, run)| (format!("{{container=\"{name}\",{}}}", labels(pod)), *run))
        });
        let (starts, containers): (Vec<_>, Vec<_>) = containers
            .map(|(labels, (start, sample))| ((labels.clone(), start), (labels, sample)))
            .unzip();

        let mut text = String::new();
        let mut family =
            |name: &str, kind: &str, lines: &mut dyn Iterator<Item = (&String, String)>| {
                let _ = writeln!(text, "# TYPE {name} {kind}");
                lines.for_each(|(labels, value)| _ = writeln!(text, "{name}{labels} {value}"));
            };
        for (level, samples) in [
            ("container", &containers),
            ("node", &vec![(String::new(), self.node)]),
            ("pod", &pods),
        ] {
            let cpu = |sample: &Sample| {
                format!(
                    "{} {}",
                    sample.cpu_nanoseconds as f64 / 1e9,
                    sample.time.as_millisecond()
                )
            };
            let memory = |sample: &Sample| {
                format!("{} {}", sample.memory_bytes, sample.time.as_millisecond())
            };
            family(
                &format!("{level}_cpu_usage_seconds_total"),
                "counter",
                &mut samples.iter().map(|(labels, sample)| (labels, cpu(sample))),
            );
            family(
                &format!("{level}_memory_working_set_bytes"),
                "gauge",
                &mut samples
                    .iter()
                    .map(|(labels, sample)| (labels, memory(sample))),
            );
        }
        family(
            "container_start_time_seconds",
            "gauge",
            &mut starts
                .iter()
                .map(|(labels, start)| (labels, (start.as_millisecond() as f64 / 1e3).to_string())),
        );
        text
    }

    pub fn summary(&self, rates: &Rates) -> Value {
        let (before, mut samples) = (
            rates.0.lock().remove(&self.node_name).unwrap_or_default(),
            HashMap::new(),
        );
        let mut with_usage = |mut object: Value,
                              key: String,
                              sample: Sample,
                              start: Option<Timestamp>| {
            // The first time, the rate since its start.
            let earlier = before.get(&key).copied().filter(|earlier| {
                earlier.time < sample.time && earlier.cpu_nanoseconds <= sample.cpu_nanoseconds
            });
            let earlier = earlier.or(start.map(|time| Sample {
                time,
                ..Default::default()
            }));
            let rate = earlier.map(|earlier| {
                (sample.cpu_nanoseconds - earlier.cpu_nanoseconds) as f64
                    / earlier
                        .time
                        .duration_until(sample.time)
                        .as_secs_f64()
                        .max(1e-3)
            });
            object["cpu"] = json!({"time": sample.time, "usageCoreNanoSeconds": sample.cpu_nanoseconds, "usageNanoCores": rate.map(|rate| rate as u64)});
            object["memory"] = json!({"time": sample.time, "workingSetBytes": sample.memory_bytes});
            samples.insert(key, sample);
            object
        };
        let mut pods = Vec::new();
        for (
            PodRef {
                namespace,
                name,
                uid,
            },
            containers,
        ) in &self.pods
        {
            let listed = containers.iter().map(|(name, (start, sample))| {
                with_usage(
                    json!({"name": name, "startTime": start}),
                    format!("{uid}/{name}"),
                    *sample,
                    Some(*start),
                )
            });
            let (listed, start) = (
                listed.collect::<Vec<_>>(),
                containers.values().map(|(start, _)| *start).min(),
            );
            let pod = json!({"podRef": {"name": name, "namespace": namespace, "uid": uid}, "startTime": start, "containers": listed});
            pods.push(with_usage(pod, uid.clone(), total(containers), start));
        }
        let node = with_usage(
            json!({"nodeName": self.node_name}),
            String::new(),
            self.node,
            None,
        );
        rates.0.lock().insert(self.node_name.clone(), samples);
        json!({"node": node, "pods": pods})
    }
}

fn total(containers: &Containers) -> Sample {
    Sample::sum(containers.values().map(|(_, sample)| *sample))
}

#[cfg(test)]
mod tests {
    use farnode_proto::{provider::ContainerStats, time::from_timestamp};

    use super::*;

    fn reading(second: i64, cpu_nanoseconds: u64) -> Reading {
        let at = |second| Timestamp::from_second(second).unwrap();
        let usage = Some(Usage {
            time: None,
            cpu_nanoseconds,
            memory_bytes: 7,
        });
        let container = |uid: &str, name: &str| ContainerStats {
            uid: uid.into(),
            name: name.into(),
            started_at: Some(from_timestamp(at(10))),
            usage,
        };
        let containers = vec![
            container("u", "c"),
            container("somebody-elses", "c"),
            container("u", "x\"} 1\nforged"),
        ];
        let bound = PodRef {
            namespace: "ns".into(),
            name: "p".into(),
            uid: "u".into(),
        };
        Reading::new(
            "n",
            StatsResponse {
                node: None,
                containers,
            },
            [bound].into_iter(),
            at(second),
        )
    }

    #[test]
    fn only_the_nodes_own_pods_are_reported_under_the_clusters_names() {
        let text = reading(20, 1_500_000_000).prometheus();
        let expected = [
            r#"container_cpu_usage_seconds_total{container="c",namespace="ns",pod="p"} 1.5 20000"#,
            r#"container_memory_working_set_bytes{container="c",namespace="ns",pod="p"} 7 20000"#,
            "node_cpu_usage_seconds_total 1.5 20000",
            "node_memory_working_set_bytes 7 20000",
            r#"pod_cpu_usage_seconds_total{namespace="ns",pod="p"} 1.5 20000"#,
            r#"pod_memory_working_set_bytes{namespace="ns",pod="p"} 7 20000"#,
            r#"container_start_time_seconds{container="c",namespace="ns",pod="p"} 10"#,
        ];
        assert_eq!(
            text.lines()
                .filter(|line| !line.starts_with('#'))
                .collect::<Vec<_>>(),
            expected
        );
    }

    #[test]
    fn a_summarys_rate_is_since_the_last_one() {
        let rates = Rates::default();
        let rate = |second, cpu| {
            reading(second, cpu).summary(&rates)["pods"][0]["containers"][0]["cpu"]["usageNanoCores"].clone()
        };
        assert_eq!([rate(20, 1000), rate(22, 5000)], [100, 2000]);
    }
}
