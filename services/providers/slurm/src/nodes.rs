//! The chosen partitions, and their nodes.

use std::{collections::BTreeMap, env::consts, io, path::Path, time::Duration};

use farnode_core::names::{self, go_architecture};
use farnode_proto::provider::{ConditionStatus, Node, NodeCondition, SystemInfo, Taint};

use crate::{
    core::partition::{Partition, node_name},
    flags::{SlurmProviderArgs, cap_of},
    records::{read_json, write_json},
    slurm::commands::SlurmCommands,
};

const PARTITIONS_FILE: &str = "partitions.json";

const DEFAULT_PODS: u32 = 100;

/// How long a start waits for `sinfo` if it can do without. Its nodes turn NotReady after 15 s.
const OPTIONAL_TIMEOUT: Duration = Duration::from_secs(3);

/// Partitions by the names of their nodes.
pub type NodePartitions = BTreeMap<String, Partition>;

/// The partitions that the flags choose. If Slurm does not answer, they are as it last described
/// them, so that a restart during an outage evicts no pod.
pub async fn discover(
    args: &SlurmProviderArgs,
    commands: &SlurmCommands,
    state: &Path,
) -> Result<NodePartitions, String> {
    let known: Vec<Partition> = read_json(&state.join(PARTITIONS_FILE))
        .unwrap_or_default()
        .unwrap_or_default();
    let last_seen = choose(args, &known);
    let patience = if last_seen.is_ok() {
        OPTIONAL_TIMEOUT
    } else {
        Duration::MAX
    };
    let answer = tokio::time::timeout(patience, commands.partitions()).await;
    match answer.unwrap_or(Err("sinfo does not answer".to_owned())) {
        Ok(all) => choose(args, &all),
        Err(why) if last_seen.is_ok() => {
            tracing::warn!(%why, "cannot list Slurm's partitions; using them as they last were");
            last_seen
        }
        Err(why) => Err(format!("cannot list Slurm's partitions: {why}")),
    }
}

/// Keeps the partitions for the next [`discover`].
pub fn remember(partitions: &NodePartitions, state: &Path) -> io::Result<()> {
    write_json(
        &state.join(PARTITIONS_FILE),
        &Vec::from_iter(partitions.values()),
    )
}

fn choose(args: &SlurmProviderArgs, all: &[Partition]) -> Result<NodePartitions, String> {
    let names: Vec<&str> = all.iter().map(|partition| &*partition.name).collect();
    let names = names.join(", ");
    let mut wanted = Vec::new();
    for name in &args.partition {
        let found = all.iter().find(|partition| partition.name == *name);
        wanted.push(found.ok_or_else(|| format!("Slurm has no partition {name:?}, only {names}"))?);
    }
    if wanted.is_empty() {
        let default = all.iter().find(|partition| partition.is_default);
        wanted.push(default.ok_or_else(|| {
            format!("Slurm has no default partition; give --partition, with one of {names}")
        })?);
    }

    let is_chosen = |name: &&String| wanted.iter().any(|partition| partition.name == **name);
    if let Some(other) = args.named_partitions().find(|name| !is_chosen(name)) {
        return Err(format!(
            "a flag has a value for the partition {other:?}, which --partition does not choose"
        ));
    }
    let mut chosen = NodePartitions::new();
    for partition in wanted {
        let node = node_name(&args.node, &partition.name);
        names::node_name(&node).map_err(|why| format!("cannot name a node {node:?}: {why}"))?;
        if let Some(other) = chosen.insert(node.clone(), partition.clone())
            && other.name != partition.name
        {
            return Err(format!(
                "the partitions {} and {} would both be the node {node}; run a provider for each",
                other.name, partition.name
            ));
        }
    }
    Ok(chosen)
}

/// A partition's node. During an outage it stays Ready, so that it keeps its pods, and gets no
/// more.
pub fn offer(
    args: &SlurmProviderArgs,
    name: &str,
    partition: &Partition,
    disk_bytes: u64,
    outage: Option<&str>,
) -> Node {
    let caps = &args.capacity;
    let total = partition.total;
    let mut capacity = BTreeMap::new();
    let mut add = |resource: &str, cap: Option<String>, default: String| {
        capacity.insert(resource.to_owned(), cap.unwrap_or(default));
    };
    add(
        "cpu",
        cap_of(&caps.cpu, &partition.name),
        total.cpus.to_string(),
    );
    add(
        "memory",
        cap_of(&caps.memory, &partition.name),
        format!("{}Mi", total.mebibytes),
    );
    add(
        "pods",
        cap_of(&caps.pods, &partition.name),
        DEFAULT_PODS.to_string(),
    );
    add("ephemeral-storage", None, disk_bytes.to_string());
    if total.gpus > 0 {
        add(
            &caps.gpu_resource,
            cap_of(&caps.gpus, &partition.name),
            total.gpus.to_string(),
        );
    }

    let mut condition = NodeCondition {
        r#type: "SlurmUnreachable".to_owned(),
        status: ConditionStatus::False.into(),
        reason: "NoKnownOutage".to_owned(),
        message: String::new(),
    };
    let mut taints = Vec::new();
    if let Some(why) = outage {
        condition.set_status(ConditionStatus::True);
        condition.reason = "RoundFailed".to_owned();
        condition.message = why.to_owned();
        taints.push(Taint {
            key: "slurm.farnode.dev/unreachable".to_owned(),
            value: String::new(),
            effect: "NoSchedule".to_owned(),
        });
    }
    Node {
        name: name.to_owned(),
        provider_id: format!("slurm:///{name}"),
        capacity,
        taints,
        conditions: vec![condition],
        system_info: Some(SystemInfo {
            architecture: go_architecture(consts::ARCH).to_owned(),
            ..Default::default()
        }),
        ..Default::default()
    }
}
