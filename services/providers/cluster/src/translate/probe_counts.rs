//! The counts of our pods' probes, read from a kubelet's `/metrics/probes`.

use std::collections::{BTreeMap, HashMap};

use farnode_proto::provider::ProbeCount;

/// `home_uids` has the UID at home of each of our copies, by the copy's own. Other pods are left
/// out.
pub fn from_prometheus(text: &str, home_uids: &HashMap<String, String>) -> Vec<ProbeCount> {
    let mut counts = BTreeMap::new();
    for (labels, value) in text.lines().filter_map(probe_sample) {
        let label = |name| labels.get(name).copied().unwrap_or_default();
        let Some(uid) = home_uids.get(label("pod_uid")) else {
            continue;
        };
        let container = label("container");
        let probe_type = label("probe_type");
        let entry = counts.entry((uid, container, probe_type));
        let count = entry.or_insert_with(|| ProbeCount {
            uid: uid.clone(),
            container: container.to_owned(),
            probe_type: probe_type.to_owned(),
            ..Default::default()
        });
        match label("result") {
            "successful" => count.successes = value,
            "failed" => count.failures = value,
            _ => {}
        }
    }
    counts.into_values().collect()
}

/// The labels and the value, if the line is a sample of `prober_probe_total`. Its labels hold only
/// names and UIDs, so they have no commas or escapes.
fn probe_sample(line: &str) -> Option<(HashMap<&str, &str>, u64)> {
    let (labels, rest) = line.strip_prefix("prober_probe_total{")?.split_once('}')?;
    let value: f64 = rest.split_whitespace().next()?.parse().ok()?;
    let labels = labels.split(',').filter_map(|label| {
        let (name, quoted) = label.split_once('=')?;
        Some((name, quoted.trim_matches('"')))
    });
    Some((labels.collect(), value as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_copies_are_counted_and_under_their_uids_at_home() {
        let sample = |metric: &str, uid: &str, result: &str, value: &str| {
            format!(
                "{metric}{{container=\"c\",namespace=\"n\",pod=\"p\",pod_uid=\"{uid}\",\
                 probe_type=\"Liveness\",result=\"{result}\"}} {value}\n"
            )
        };
        let text = [
            "# TYPE prober_probe_total counter\n".to_owned(),
            sample("prober_probe_total", "copy", "failed", "2"),
            sample("prober_probe_total", "copy", "successful", "1.5e+06"),
            sample("prober_probe_total", "copy", "unknown", "9"),
            sample("prober_probe_total", "theirs", "failed", "7"),
            sample("prober_probe_duration_seconds_count", "copy", "failed", "8"),
        ];
        let home_uids = [("copy".to_owned(), "home".to_owned())].into();
        let expected = ProbeCount {
            uid: "home".into(),
            container: "c".into(),
            probe_type: "Liveness".into(),
            successes: 1_500_000,
            failures: 2,
        };
        assert_eq!(from_prometheus(&text.concat(), &home_uids), [expected]);
    }
}
