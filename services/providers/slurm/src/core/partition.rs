//! A partition, as `sinfo` describes it.

use farnode_core::text::one_line;
use serde::{Deserialize, Serialize};

use super::time_limit;

/// The columns that [`parse`] reads: partition, CPUs, CPUs that a job may have, memory, generic
/// resources, time limit, and the number of such machines.
pub const SINFO_FORMAT: &str = "%P|%c|%B|%m|%G|%l|%D";

/// The size of a machine, or of a job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlurmResources {
    pub cpus: u64,
    pub mebibytes: u64,
    pub gpus: u64,
}

impl SlurmResources {
    fn holds(self, job: Self) -> bool {
        job.cpus <= self.cpus && job.mebibytes <= self.mebibytes && job.gpus <= self.gpus
    }

    fn show(self) -> String {
        format!(
            "{} CPUs, {} MiB and {} GPUs",
            self.cpus, self.mebibytes, self.gpus
        )
    }
}

/// A queue of Slurm's, and the machines behind it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub name: String,
    pub is_default: bool,
    /// Its longest time limit in minutes, if it has one.
    pub max_minutes: Option<u64>,
    /// Each size that its machines have.
    pub sizes: Vec<SlurmResources>,
    /// All of its machines together.
    pub total: SlurmResources,
}

impl Partition {
    /// Fails unless one machine could hold the job. Slurm would take some such jobs, and keep them
    /// waiting for ever.
    pub fn check_fit(&self, job: SlurmResources) -> Result<(), String> {
        if self.sizes.iter().any(|size| size.holds(job)) {
            return Ok(());
        }
        let sizes: Vec<String> = self.sizes.iter().map(|size| size.show()).collect();
        Err(one_line(&format!(
            "no machine of the partition {} could hold the pod's {}; its machines have {}",
            self.name,
            job.show(),
            sizes.join(", or ")
        )))
    }
}

/// The partitions in the output of `sinfo --exact`.
pub fn parse(output: &str) -> Vec<Partition> {
    let mut partitions: Vec<Partition> = Vec::new();
    for line in output.lines() {
        let columns: Vec<&str> = line.split('|').map(str::trim).collect();
        let [name, cpus, job_cpus, memory, gres, limit, count] = columns[..] else {
            continue;
        };
        let number = |text: &str| {
            text.trim_end_matches('+')
                .parse::<u32>()
                .ok()
                .map(u64::from)
        };
        let size = SlurmResources {
            cpus: number(cpus)
                .unwrap_or(0)
                .min(number(job_cpus).unwrap_or(u64::MAX)),
            mebibytes: number(memory).unwrap_or(0),
            gpus: count_gpus(gres),
        };
        let count = number(count).unwrap_or(0);

        let is_default = name.ends_with('*');
        let name = name.trim_end_matches('*');
        let index = partitions.iter().position(|known| known.name == name);
        let index = index.unwrap_or_else(|| {
            partitions.push(Partition {
                name: name.to_owned(),
                is_default,
                max_minutes: time_limit::parse(limit).ok(),
                ..Default::default()
            });
            partitions.len() - 1
        });
        let partition = &mut partitions[index];
        if !partition.sizes.contains(&size) {
            partition.sizes.push(size);
        }
        partition.total.cpus += count * size.cpus;
        partition.total.mebibytes += count * size.mebibytes;
        partition.total.gpus += count * size.gpus;
    }
    partitions
}

/// Sums the GPUs in a list such as `gpu:a100:4(S:0,1),gpu:2,nic:1`.
fn count_gpus(gres: &str) -> u64 {
    let gpus = gres
        .split(',')
        .filter_map(|entry| entry.strip_prefix("gpu:"));
    let count = |entry: &str| {
        entry
            .split('(')
            .next()?
            .rsplit(':')
            .next()?
            .parse::<u16>()
            .ok()
    };
    gpus.filter_map(count).map(u64::from).sum()
}

/// The name of a partition's node.
pub fn node_name(prefix: &str, partition: &str) -> String {
    let name = partition.to_ascii_lowercase();
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    format!("{prefix}-{}", name.trim_matches('-'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(cpus: u64, mebibytes: u64, gpus: u64) -> SlurmResources {
        SlurmResources {
            cpus,
            mebibytes,
            gpus,
        }
    }

    #[test]
    fn a_job_must_fit_one_machine_and_not_the_best_of_each() {
        let partitions = parse(
            "cpu*|8|6|8000|(null)|infinite|2\n\
             GPU_a|64|UNLIMITED|1000|gpu:a100:4(S:0,1),gpu:2,nic:1|2-00:00:00|3\n\
             GPU_a|4|UNLIMITED|9000|(null)|2-00:00:00|1\n",
        );
        let [cpu, gpu] = &partitions[..] else {
            panic!()
        };
        assert!(cpu.is_default && !gpu.is_default);
        assert_eq!([cpu.max_minutes, gpu.max_minutes], [None, Some(2880)]);
        assert_eq!(
            [cpu.total, gpu.total],
            [size(12, 16_000, 0), size(196, 12_000, 18)]
        );
        assert_eq!(node_name("hpc", &gpu.name), "hpc-gpu-a");

        assert_eq!(gpu.check_fit(size(64, 1000, 6)), Ok(()));
        assert_eq!(gpu.check_fit(size(1, 9000, 0)), Ok(()));
        assert!(gpu.check_fit(size(1, 9000, 1)).is_err());
        assert!(cpu.check_fit(size(7, 0, 0)).is_err());
    }
}
