//! Writes a reading as `/metrics/resource`, the Prometheus text that metrics-server reads.

use std::fmt::Write;

use super::reading::{Reading, Sample};

pub fn prometheus(reading: &Reading) -> String {
    // Each series is its labels, with their braces, and its value.
    let mut pods = Vec::new();
    let mut containers = Vec::new();
    let mut start_times = Vec::new();
    for (pod, usage) in &reading.pods {
        let pod_labels = format!(r#"namespace="{}",pod="{}""#, pod.namespace, pod.name);
        pods.push((format!("{{{pod_labels}}}"), usage.total()));
        for (name, container) in &usage.containers {
            let labels = format!(r#"{{container="{name}",{pod_labels}}}"#);
            containers.push((labels.clone(), container.sample));
            start_times.push((labels, container.started_at));
        }
    }

    let mut text = String::new();
    write_usage(&mut text, "container", &containers);
    write_usage(&mut text, "node", &[(String::new(), reading.node)]);
    write_usage(&mut text, "pod", &pods);

    let name = "container_start_time_seconds";
    let _ = writeln!(text, "# TYPE {name} gauge");
    for (labels, started_at) in start_times {
        let seconds = started_at.as_millisecond() as f64 / 1e3;
        let _ = writeln!(text, "{name}{labels} {seconds}");
    }
    text
}

/// Writes the CPU and memory metrics whose names begin with `level`.
fn write_usage(text: &mut String, level: &str, series: &[(String, Sample)]) {
    let name = format!("{level}_cpu_usage_seconds_total");
    let _ = writeln!(text, "# TYPE {name} counter");
    for (labels, sample) in series {
        let seconds = sample.cpu_nanoseconds as f64 / 1e9;
        let time = sample.time.as_millisecond();
        let _ = writeln!(text, "{name}{labels} {seconds} {time}");
    }

    let name = format!("{level}_memory_working_set_bytes");
    let _ = writeln!(text, "# TYPE {name} gauge");
    for (labels, sample) in series {
        let bytes = sample.memory_bytes;
        let time = sample.time.as_millisecond();
        let _ = writeln!(text, "{name}{labels} {bytes} {time}");
    }
}
