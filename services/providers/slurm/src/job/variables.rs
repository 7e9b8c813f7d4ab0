//! What a container gets of its job's environment.

use farnode_core::quantity::Amount;
use farnode_proto::provider::{Container, Pod};

/// The variables that describe the job. The others are about the account, or about reaching Slurm.
const JOB_VARIABLES: [&str; 9] = [
    "SLURM_CLUSTER_NAME",
    "SLURM_JOB_ID",
    "SLURM_JOB_NAME",
    "SLURM_JOB_PARTITION",
    "SLURM_JOB_NODELIST",
    "SLURM_CPUS_ON_NODE",
    "SLURM_CPUS_PER_TASK",
    "SLURM_MEM_PER_NODE",
    "SLURM_GPUS_ON_NODE",
];

/// Whether the resource stands for AMD's GPUs, and not for NVIDIA's.
pub fn is_amd(gpu_resource: &str) -> bool {
    gpu_resource.starts_with("amd.com/")
}

/// How many GPUs a container requests.
pub fn gpus_of(spec: &Container, resource: &str) -> usize {
    let amount = spec
        .requests
        .get(resource)
        .and_then(|text| Amount::saturating_parse(text));
    amount.map_or(0, |amount| amount.whole() as usize)
}

/// The job's variables, with the container's share of its GPUs. `job_value` reads one.
pub fn for_container(
    pod: &Pod,
    spec: &Container,
    gpu_resource: &str,
    job_value: impl Fn(&str) -> Option<String>,
) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    for name in JOB_VARIABLES {
        variables.extend(job_value(name).map(|value| (name.to_owned(), value)));
    }

    // A container comes after those that started before it and still run. An init container has
    // ended by then, so its GPUs serve again.
    let sidecars = pod
        .init_containers
        .iter()
        .filter(|init| init.sidecar || init.name == spec.name);
    let earlier = sidecars
        .chain(&pod.containers)
        .take_while(|other| other.name != spec.name);
    let taken: usize = earlier.map(|other| gpus_of(other, gpu_resource)).sum();
    // AMD's libraries would apply both variables, one after the other.
    let name = if is_amd(gpu_resource) {
        "ROCR_VISIBLE_DEVICES"
    } else {
        "CUDA_VISIBLE_DEVICES"
    };
    if let Some(devices) = job_value(name) {
        let own = devices
            .split(',')
            .skip(taken)
            .take(gpus_of(spec, gpu_resource));
        variables.push((name.to_owned(), Vec::from_iter(own).join(",")));
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_that_run_side_by_side_share_no_gpu() {
        let container = |name: &str, gpus: u32| Container {
            name: name.to_owned(),
            sidecar: name == "sidecar",
            requests: [("x/gpu".to_owned(), gpus.to_string())].into(),
            ..Default::default()
        };
        let pod = Pod {
            init_containers: vec![container("sidecar", 1), container("init", 3)],
            containers: vec![container("a", 2), container("none", 0), container("b", 1)],
            ..Default::default()
        };
        let job_value = |name: &str| (name == "CUDA_VISIBLE_DEVICES").then(|| "4,5,6,7".to_owned());
        let shares = pod
            .all_containers()
            .map(|spec| for_container(&pod, spec, "x/gpu", job_value).remove(0).1);
        assert_eq!(Vec::from_iter(shares), ["4", "5,6,7", "5,6", "", "7"]);
    }
}
