//! What a pod asks of Slurm.

use std::time::Duration;

use farnode_core::text::one_line;
use farnode_pod::manifest::spec_json;
use farnode_proto::{provider::Pod, time::to_duration};
use farnode_rules::resources;
use k8s_openapi::api::core::v1::PodSpec;

use super::{
    options::{JobOptions, OptionKey, OptionPolicy, OptionValue},
    partition::{Partition, SlurmResources},
    time_limit,
};

/// The options of one pod's job.
#[derive(Debug)]
pub struct JobRequest {
    pub partition: String,
    /// Zero leaves a resource to the site's default.
    size: SlurmResources,
    options: JobOptions,
    grace: Duration,
    /// The pod's namespace and name, for those who read the queue.
    comment: String,
}

impl JobRequest {
    /// Fails if the pod may not, or could never, run in the partition. The error is for its owner.
    pub fn new(
        pod: &Pod,
        partition: &Partition,
        policy: &OptionPolicy,
        gpu_resource: &str,
    ) -> Result<Self, String> {
        let spec: Option<PodSpec> = serde_json::from_value(spec_json(pod))
            // serde's own message quotes the manifest, which is secret.
            .map_err(|_| "the pod's manifest is not valid")?;
        let spec = spec.unwrap_or_default();

        let requests = resources::requests(&spec);
        let whole = |name: &str| requests.get(name).map_or(0, |amount| amount.whole());
        let size = SlurmResources {
            cpus: whole("cpu"),
            mebibytes: whole("memory").div_ceil(1 << 20),
            gpus: whole(gpu_resource),
        };
        partition.check_fit(size)?;

        let mut options = policy.defaults_of(&partition.name);
        let chosen = policy.chosen_by(&pod.annotations, &options)?;
        let limit_in = |options: &JobOptions| options.get(&OptionKey::TimeLimit)?.minutes();
        let own_limit = limit_in(&chosen);
        if let Some((own, most)) = own_limit.zip(partition.max_minutes)
            && own > most
        {
            return Err(format!(
                "the pod's time limit of {} is above the {} that the partition {} allows",
                time_limit::show(own),
                time_limit::show(most),
                partition.name
            ));
        }

        let grace = to_duration(pod.termination_grace_period);
        let limit = match spec.active_deadline_seconds {
            None => own_limit.or(limit_in(&options)),
            Some(seconds) => {
                let needed = (seconds.unsigned_abs() + grace.as_secs()).div_ceil(60) + 1;
                let ceiling = own_limit.or(policy.longest_limit(&options));
                Some(needed.min(ceiling.unwrap_or(u64::MAX)))
            }
        };
        options.extend(chosen);
        if let Some(minutes) = limit {
            let minutes = minutes.min(partition.max_minutes.unwrap_or(u64::MAX));
            options.insert(OptionKey::TimeLimit, OptionValue::Minutes(minutes));
        }
        Ok(Self {
            partition: partition.name.clone(),
            size,
            options,
            grace,
            comment: one_line(&format!("{}/{}", pod.namespace, pod.name)),
        })
    }

    /// Its options for `sbatch`. Each is one word that has its value after a `=`, so no value can
    /// pass for an option.
    pub fn arguments(&self) -> Vec<String> {
        let mut words = vec![
            format!("--partition={}", self.partition),
            format!("--comment={}", self.comment),
            format!(
                "--signal=B:USR1@{}",
                time_limit::warning_seconds(self.grace)
            ),
        ];
        if self.size.cpus > 0 {
            words.push(format!("--cpus-per-task={}", self.size.cpus));
        }
        // `--mem=0` would ask for all of the machine's.
        if self.size.mebibytes > 0 {
            words.push(format!("--mem={}M", self.size.mebibytes));
        }
        if self.size.gpus > 0 {
            words.push(format!("--gres=gpu:{}", self.size.gpus));
        }
        for (key, value) in &self.options {
            words.push(match value {
                OptionValue::Minutes(minutes) => format!("--time={minutes}"),
                OptionValue::Text(text) => format!("--{}={text}", key.name()),
            });
        }
        words
    }

    /// Jobs with the same lane count against the same submit limits.
    pub fn lane(&self) -> String {
        let account = self.options.get(&OptionKey::Account);
        let qos = self.options.get(&OptionKey::Qos);
        format!("{} {account:?} {qos:?}", self.partition)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{super::partition, *};

    /// The arguments after the fixed ones, or the refusal. The policy is `DEFAULTS / GRANTS`.
    fn outcome(policy: &str, annotations: &[(&str, &str)], spec: Value) -> String {
        let (defaults, grants) = policy.split_once('/').unwrap();
        let policy = OptionPolicy {
            defaults: defaults
                .split_whitespace()
                .map(|text| text.parse().unwrap())
                .collect(),
            grants: grants
                .split_whitespace()
                .map(|text| text.parse().unwrap())
                .collect(),
        };
        let annotations = annotations
            .iter()
            .map(|(key, value)| (format!("slurm.farnode.dev/{key}"), value.to_string()));
        let pod = Pod {
            annotations: annotations.collect(),
            manifest_json: json!({"spec": spec}).to_string(),
            ..Default::default()
        };
        let partitions = partition::parse("p|8|UNLIMITED|8000|gpu:2|4:00:00|1");
        match JobRequest::new(&pod, &partitions[0], &policy, "nvidia.com/gpu") {
            Ok(request) => request.arguments()[3..].join(" "),
            Err(why) => why,
        }
    }

    #[test]
    fn requests_are_summed_as_the_scheduler_sums_them_and_rounded_up() {
        let container = |requests| json!({"name": "c", "resources": {"requests": requests}});
        let mut sidecar = container(json!({"cpu": "100m", "memory": "1"}));
        sidecar["restartPolicy"] = "Always".into();
        let spec = json!({
            "initContainers": [sidecar, container(json!({"memory": "1Gi"}))],
            "containers": [
                container(json!({"cpu": "1", "nvidia.com/gpu": "1"})),
                container(json!({"cpu": "1"})),
            ],
        });
        assert_eq!(
            outcome("/", &[], spec),
            "--cpus-per-task=3 --mem=1025M --gres=gpu:1"
        );
        assert_eq!(outcome("/", &[], json!({"containers": []})), "");
        let large = json!({"containers": [container(json!({"cpu": "8001m"}))]});
        assert!(outcome("/", &[], large).contains("could hold the pod's 9 CPUs"));
    }

    #[test]
    fn a_pod_sets_only_what_the_operator_lets_it() {
        for (policy, key, value, expected) in [
            (
                "p:account=own account=all q:qos=x / qos",
                "qos",
                " high ",
                "--account=own --qos=high",
            ),
            ("account=a / none", "account", "a", "--account=a"),
            ("account=a / none", "account", "b", "does not allow it"),
            (
                "/ account=a account=b",
                "account",
                "c",
                "allows only a or b",
            ),
            (
                "/ constraint",
                "constraint",
                "[a|b]&c",
                "--constraint=[a|b]&c",
            ),
            (
                "/ qos",
                "qos",
                "a\n#SBATCH --uid=0",
                "expected 1 to 256 letters",
            ),
            ("/ qos", "qos", "$(id)", "expected 1 to 256 letters"),
            ("/ qos", "flags", "-N9", "no such option, only account, qos"),
            ("/ time-limit=1h", "time-limit", "59", "--time=59"),
            ("/ time-limit=1h", "time-limit", "61", "allows at most 1h"),
            (
                "/ time-limit",
                "time-limit",
                "5h",
                "above the 4h that the partition p allows",
            ),
        ] {
            let outcome = outcome(policy, &[(key, value)], json!({"containers": []}));
            assert!(outcome.contains(expected), "{policy}: {outcome}");
        }
    }

    #[test]
    fn an_active_deadline_becomes_a_limit_that_the_pod_could_have_asked_for() {
        for (policy, annotation, seconds, minutes) in [
            ("/ time-limit", None, 600, 11),
            ("time-limit=5 / time-limit", None, 600, 11),
            ("time-limit=5 / none", None, 600, 5),
            ("time-limit=5 / time-limit=8", None, 600, 8),
            ("/ time-limit", Some(("time-limit", "7")), 600, 7),
            ("/ time-limit", Some(("time-limit", "70")), 600, 11),
            ("/ none", None, 86_400, 240),
        ] {
            let spec = json!({"containers": [], "activeDeadlineSeconds": seconds});
            assert_eq!(
                outcome(policy, annotation.as_slice(), spec),
                format!("--time={minutes}"),
                "{policy}"
            );
        }
    }
}
