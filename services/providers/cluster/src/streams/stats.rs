//! What our pods use: from the remote's metrics API, or without one from its kubelets.

use std::collections::{BTreeSet, HashMap};

use farnode_kube::{ApiError, Bucket, keys, quantity::Amount};
use farnode_proto::{
    provider::{ContainerStats, StatsResponse, Usage},
    time::from_timestamp,
};
use farnode_provider_kit::Status;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;

use super::refusal;
use crate::{backend::Provider, origin::Place, remote::place};

const KUBELETS_AT_ONCE: usize = 32;
const KUBELET_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(3);

/// By pod and container.
type Readings = HashMap<(Place, String), Usage>;

/// The metrics API gives rates, and the contract wants totals. These are the sums so far, for each of our nodes.
#[derive(Default)]
pub struct Meter(Mutex<HashMap<String, Readings>>);

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Each container of a list of pods, with its pod and its key. `identity` is the field that names a pod.
fn containers<'a>(
    pods: &'a Value,
    identity: &'a str,
) -> impl Iterator<Item = (&'a Value, &'a Value, (Place, String))> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    list(pods).flat_map(move |pod| {
        let place = (
            text(&pod[identity]["namespace"]),
            text(&pod[identity]["name"]),
        );
        list(&pod["containers"])
            .map(move |container| (pod, container, (place.clone(), text(&container["name"]))))
    })
}

fn from_rates(metrics: &Value, earlier: &Readings) -> Readings {
    let readings = containers(&metrics["items"], "metadata").filter_map(|(pod, container, key)| {
        let (time, cpu) = (
            pod["timestamp"].as_str()?.parse::<Timestamp>().ok()?,
            container["usage"]["cpu"].as_str()?,
        );
        // An amount is too coarse for what the API usually gives.
        let nanocores = cpu
            .strip_suffix('n')
            .and_then(|count| count.parse().ok())
            .or_else(|| Some(cpu.parse::<Amount>().ok()?.millis() as f64 * 1e6))?;
        let before = earlier
            .get(&key)
            .and_then(|usage| Some((usage.cpu_nanoseconds, usage.time?.seconds)));
        let (total, seconds) = before.map_or((1, 0), |(total, then)| {
            (total, (time.as_second() - then).max(0))
        });
        let memory = container["usage"]["memory"]
            .as_str()?
            .parse::<Amount>()
            .ok()?
            .in_units_of(Amount::ONE);
        let cpu_nanoseconds = total.saturating_add((nanocores * seconds as f64) as u64);
        Some((
            key,
            Usage {
                time: Some(from_timestamp(time)),
                cpu_nanoseconds,
                memory_bytes: memory.try_into().ok()?,
            },
        ))
    });
    readings.collect()
}

fn from_summary(summary: &Value) -> Readings {
    let readings = containers(&summary["pods"], "podRef").filter_map(|(_, container, key)| {
        let time = container["cpu"]["time"]
            .as_str()
            .and_then(|time| time.parse().ok())
            .map(from_timestamp);
        let (cpu_nanoseconds, memory_bytes) = (
            container["cpu"]["usageCoreNanoSeconds"].as_u64()?,
            container["memory"]["workingSetBytes"].as_u64()?,
        );
        Some((
            key,
            Usage {
                time,
                cpu_nanoseconds,
                memory_bytes,
            },
        ))
    });
    readings.collect()
}

impl Provider {
    pub async fn measure(&self, node: &str) -> Result<StatsResponse, Status> {
        let running = self
            .ledger
            .pods_on(node)
            .into_iter()
            .filter(|status| !status.stopped);
        let pods: Vec<_> = running
            .filter_map(|status| Some((self.remote_pod(&status.uid)?, status)))
            .collect();
        let selector: String =
            form_urlencoded::byte_serialize(self.origin()?.selector().as_bytes()).collect();
        let readings = match self
            .remote
            .send(
                "GET",
                &format!("/apis/metrics.k8s.io/v1beta1/pods?labelSelector={selector}"),
                None,
            )
            .await
        {
            Ok(json) => {
                let mut meters = self.meter.0.lock();
                let totals = meters.entry(node.to_owned()).or_default();
                *totals = from_rates(&serde_json::from_str(&json).unwrap_or_default(), totals);
                totals.clone()
            }
            Err(error) if error.is(404) => {
                self.ask_kubelets(pods.iter().map(|(pod, _)| pod.node_name.clone()).collect())
                    .await?
            }
            Err(error) => return Err(refusal(error)),
        };
        let containers = pods.iter().flat_map(|(pod, status)| {
            status.containers.iter().filter_map(|container| {
                let (usage, name) = (
                    Some(*readings.get(&(place(pod), container.name.clone()))?),
                    container.name.clone(),
                );
                Some(ContainerStats {
                    uid: status.uid.clone(),
                    name,
                    started_at: container.running()?.started_at,
                    usage,
                })
            })
        });
        Ok(StatsResponse {
            node: None,
            containers: containers.collect(),
        })
    }

    /// Fails only if none of them answers.
    async fn ask_kubelets(&self, nodes: BTreeSet<String>) -> Result<Readings, Status> {
        let asks = nodes
            .into_iter()
            .filter(|node| !node.is_empty())
            .map(|node| self.ask_kubelet(node));
        let answers: Vec<_> = stream::iter(Vec::from_iter(asks))
            .buffer_unordered(KUBELETS_AT_ONCE)
            .collect()
            .await;
        match answers
            .first()
            .filter(|_| answers.iter().all(Result::is_err))
        {
            Some(Err(error)) => Err(Status::unavailable(format!(
                "the remote cluster has no metrics API, and its kubelets cannot be read: {error}"
            ))),
            _ => Ok(answers.into_iter().flatten().flatten().collect()),
        }
    }

    async fn ask_kubelet(&self, node: String) -> Result<Readings, ApiError> {
        let member = self
            .nodes
            .members
            .lock()
            .as_ref()
            .and_then(|members| members.get(&node).cloned())
            .unwrap_or_default();
        let url = member
            .kubelet
            .and_then(|address| format!("https://{address}").parse().ok());
        let url = url.ok_or_else(|| ApiError {
            code: None,
            message: format!("the node {node} has no address"),
        })?;
        let client = self
            .remote
            .cluster
            .at(url)
            .client(Bucket::per_second(1, 1))
            .map_err(|error| ApiError::other(&error))?;
        // farnode serves all of its nodes on one port.
        let prefix = if member.labels.contains_key(keys::PROVIDER) {
            format!("/nodes/{node}")
        } else {
            String::new()
        };
        let request =
            http::Request::get(format!("{prefix}/stats/summary?only_cpu_and_memory=true"))
                .body(Vec::new());
        let answer = tokio::time::timeout(
            KUBELET_TIMEOUT,
            client.request(request.map_err(|error| ApiError::other(&error))?),
        )
        .await;
        Ok(from_summary(
            &answer.map_err(|error| ApiError::other(&error))??,
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn rates_add_up_to_a_total_that_never_falls() {
        let mut totals = Readings::new();
        let sums = [(10, "5n"), (20, "250m"), (20, "1"), (22, "7n")].map(|(second, cpu)| {
            let containers = json!([{"name": "c", "usage": {"cpu": cpu, "memory": "1Ki"}}]);
            totals = from_rates(
                &json!({"items": [{"timestamp": format!("2030-01-01T00:00:{second}Z"), "containers": containers}]}),
                &totals,
            );
            totals.values().map(|usage| (usage.cpu_nanoseconds, usage.memory_bytes)).next().unwrap()
        });
        assert_eq!(
            sums,
            [
                (1, 1024),
                (2_500_000_001, 1024),
                (2_500_000_001, 1024),
                (2_500_000_015, 1024)
            ]
        );
    }
}
