//! The three pages that a Prometheus job for kubelets scrapes: `/metrics`, `/metrics/cadvisor` and
//! `/metrics/probes`. They have a kubelet's names and labels, and only the series that we know.

use std::collections::{BTreeMap, HashMap};

use farnode_proto::provider::{ProbeCount, StatsResponse};
use farnode_rules::pods::container_statuses;
use farnode_server::VERSION;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};

use super::{
    exposition::MetricsPage,
    reading::{PodRef, Reading, Sample},
};
use crate::bound_pods::{has_exited, is_running};

const PROBE_TYPES: [&str; 3] = ["Startup", "Liveness", "Readiness"];

/// A provider's stats, or why it could not give them. A page says so in a gauge rather than fail,
/// since the kubelet API itself is up.
pub type ScrapedStats = Result<StatsResponse, String>;

/// Each of the three pages, for a request that does not tell which node it means. Every node's
/// series would be counted once for each node that has this port, so it has none.
pub fn page_without_node() -> String {
    let mut page = MetricsPage::default();
    page.comment("This port serves several nodes, so the page has no node's series.");
    page.comment("Put /nodes/NAME before the path, or give node-controller --kubelet-node-ports.");
    page.gauge(
        "farnode_kubelet_port_shared",
        "1 if the scraped port is not one node's own.",
    );
    page.sample(&[], 1);
    page.into_text()
}

/// `/metrics`
pub fn kubelet_page(node: &str, pods: &[Pod]) -> String {
    let mut page = MetricsPage::default();
    page.gauge("farnode_kubelet_info", "The version of farnode. Always 1.");
    page.sample(&[("version", VERSION)], 1);
    page.gauge("kubelet_node_name", "The node's name. Always 1.");
    page.sample(&[("node", node)], 1);

    let running_pods = pods
        .iter()
        .filter(|pod| container_statuses(pod).any(is_running));
    page.gauge(
        "kubelet_running_pods",
        "The pods that have a running container.",
    );
    page.sample(&[], running_pods.count());

    let containers = || pods.iter().flat_map(container_statuses);
    let running = containers().filter(|status| is_running(status)).count();
    let exited = containers().filter(|status| has_exited(status)).count();
    page.gauge(
        "kubelet_running_containers",
        "The containers in each state.",
    );
    page.sample(&[("container_state", "running")], running);
    page.sample(&[("container_state", "exited")], exited);
    page.into_text()
}

/// The node as a whole, or one of its containers.
struct CadvisorSeries<'a> {
    labels: Vec<(&'static str, &'a str)>,
    sample: Sample,
    started_at: Option<Timestamp>,
}

/// `/metrics/cadvisor`
pub fn cadvisor_page(node: &str, stats: ScrapedStats, pods: &[Pod], now: Timestamp) -> String {
    let mut page = MetricsPage::default();
    let stats = note_error(&mut page, "container_scrape_error", stats);
    let has_node_usage = stats.node.is_some();
    let names: Vec<_> = pods
        .iter()
        .filter_map(|pod| PodRef::of(&pod.metadata))
        .collect();
    let reading = Reading::new(node, stats, &names, now);

    let mut all = container_series(&reading, pods);
    if has_node_usage {
        all.push(CadvisorSeries {
            labels: vec![("id", "/")],
            sample: reading.node,
            started_at: None,
        });
    }

    page.counter("container_cpu_usage_seconds_total", "The CPU time used.");
    for series in &all {
        let labels = [&series.labels[..], &[("cpu", "total")]].concat();
        let seconds = series.sample.cpu_nanoseconds as f64 / 1e9;
        page.sample_at(&labels, seconds, series.sample.time);
    }
    page.gauge("container_memory_working_set_bytes", "The working set.");
    for series in &all {
        page.sample_at(
            &series.labels,
            series.sample.memory_bytes,
            series.sample.time,
        );
    }
    page.gauge(
        "container_last_seen",
        "When the container was last measured.",
    );
    for series in &all {
        page.sample(&series.labels, series.sample.time.as_second());
    }
    page.gauge(
        "container_start_time_seconds",
        "When the container's run began.",
    );
    for series in &all {
        if let Some(started_at) = series.started_at {
            page.sample(&series.labels, started_at.as_second());
        }
    }
    page.into_text()
}

/// Dashboards pick containers by their `image`, and tell runs apart by their `name`. So a container
/// is left out until its pod's status has it.
fn container_series<'a>(reading: &'a Reading, pods: &'a [Pod]) -> Vec<CadvisorSeries<'a>> {
    let by_uid = pods_by_uid(pods);
    let mut all = Vec::new();
    for (names, usage) in &reading.pods {
        let pod = by_uid.get(names.uid.as_str());
        for status in pod.into_iter().flat_map(|pod| container_statuses(pod)) {
            let Some(container) = usage.containers.get(&status.name) else {
                continue;
            };
            all.push(CadvisorSeries {
                labels: vec![
                    ("container", &status.name),
                    ("image", &status.image),
                    ("name", run_id(status)),
                    ("namespace", &names.namespace),
                    ("pod", &names.name),
                ],
                sample: container.sample,
                started_at: Some(container.started_at),
            });
        }
    }
    all
}

/// The container's ID without its scheme.
fn run_id(status: &ContainerStatus) -> &str {
    let id = status.container_id.as_deref().unwrap_or_default();
    id.split_once("://").map_or(id, |(_, rest)| rest)
}

/// `/metrics/probes`
pub fn probes_page(stats: ScrapedStats, pods: &[Pod]) -> String {
    let mut page = MetricsPage::default();
    let counts = note_error(&mut page, "farnode_prober_scrape_error", stats).probes;
    // The provider is not trusted. A probe counts once, and only for a container on this node.
    let distinct: BTreeMap<_, &ProbeCount> = counts
        .iter()
        .map(|count| ((&count.uid, &count.container, &count.probe_type), count))
        .collect();
    let by_uid = pods_by_uid(pods);

    page.counter(
        "prober_probe_total",
        "The checks of each probe, by their result.",
    );
    for count in distinct.into_values() {
        if let Some(pod) = by_uid.get(count.uid.as_str())
            && let Some(names) = PodRef::of(&pod.metadata)
            && container_statuses(pod).any(|status| status.name == count.container)
            && PROBE_TYPES.contains(&count.probe_type.as_str())
        {
            write_probe(&mut page, &names, count);
        }
    }
    page.into_text()
}

fn write_probe(page: &mut MetricsPage, pod: &PodRef, count: &ProbeCount) {
    for (result, checks) in [("failed", count.failures), ("successful", count.successes)] {
        // As from a kubelet, a series begins with its first check.
        if checks == 0 {
            continue;
        }
        let labels = [
            ("container", count.container.as_str()),
            ("namespace", &pod.namespace),
            ("pod", &pod.name),
            ("pod_uid", &pod.uid),
            ("probe_type", &count.probe_type),
            ("result", result),
        ];
        page.sample(&labels, checks);
    }
}

/// Writes the gauge that says whether the provider failed. If it did, the stats are empty.
fn note_error(page: &mut MetricsPage, gauge: &'static str, stats: ScrapedStats) -> StatsResponse {
    if let Err(error) = &stats {
        page.comment(&format!("There are no figures: {error}"));
    }
    page.gauge(gauge, "1 if the provider could not be read.");
    page.sample(&[], u8::from(stats.is_err()));
    stats.unwrap_or_default()
}

fn pods_by_uid(pods: &[Pod]) -> HashMap<&str, &Pod> {
    pods.iter()
        .filter_map(|pod| Some((pod.metadata.uid.as_deref()?, pod)))
        .collect()
}

#[cfg(test)]
mod tests {
    use farnode_proto::provider::{ContainerStats, Usage};
    use serde_json::json;

    use super::*;

    fn pods() -> Vec<Pod> {
        let status = |name: &str, state: &str| {
            json!({
                "name": name,
                "image": "i\"\n",
                "containerID": "x://7",
                "state": {state: {"exitCode": 0}},
            })
        };
        let pod = |uid: &str, statuses| {
            json!({
                "metadata": {"namespace": "n", "name": "p", "uid": uid},
                "status": {"containerStatuses": statuses},
            })
        };
        let live = pod("u", vec![status("c", "running"), status("d", "waiting")]);
        let ended = pod("v", vec![status("c", "terminated")]);
        serde_json::from_value(json!([live, ended])).unwrap()
    }

    fn samples<'a>(page: &'a str, metric: &str) -> Vec<&'a str> {
        let lines = page.lines();
        lines.filter_map(|line| line.strip_prefix(metric)).collect()
    }

    #[test]
    fn only_what_runs_is_counted_as_running() {
        let expected = [
            "pods 1",
            r#"containers{container_state="running"} 1"#,
            r#"containers{container_state="exited"} 1"#,
        ];
        assert_eq!(
            samples(&kubelet_page("a", &pods()), "kubelet_running_"),
            expected
        );
    }

    #[test]
    fn a_provider_speaks_once_and_only_for_containers_on_its_node() {
        let mut stats = StatsResponse::default();
        for (uid, name) in [("u", "c"), ("u", "c"), ("u", "unknown"), ("theirs", "c")] {
            stats.containers.push(ContainerStats {
                uid: uid.into(),
                name: name.into(),
                started_at: None,
                usage: Some(Usage {
                    memory_bytes: 5,
                    ..Default::default()
                }),
            });
            for probe_type in ["Startup", "Other"] {
                stats.probes.push(ProbeCount {
                    uid: uid.into(),
                    container: name.into(),
                    probe_type: probe_type.into(),
                    successes: 0,
                    failures: 3,
                });
            }
        }

        let page = cadvisor_page("a", Ok(stats.clone()), &pods(), Timestamp::UNIX_EPOCH);
        assert_eq!(
            samples(&page, "container_memory_working_set_bytes"),
            [r#"{container="c",image="i\"\n",name="7",namespace="n",pod="p"} 5 0"#]
        );
        let labels = r#"container="c",namespace="n",pod="p",pod_uid="u",probe_type="Startup""#;
        assert_eq!(
            samples(&probes_page(Ok(stats), &pods()), "prober_probe_total"),
            [format!(r#"{{{labels},result="failed"}} 3"#)]
        );
    }

    #[test]
    fn a_providers_failure_is_one_gauge_and_no_figures() {
        let failure = Err("gone\ncontainer_forged 1".to_owned());
        let page = cadvisor_page("a", failure, &pods(), Timestamp::UNIX_EPOCH);
        assert_eq!(samples(&page, "container_"), ["scrape_error 1"]);
    }
}
