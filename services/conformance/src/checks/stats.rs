//! Checks of Stats.

use std::time::Duration;

use farnode_proto::provider::{Capability::Stats, ContainerStats, StatsRequest, StatsResponse};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use crate::{
    caller::CheckCaller,
    check::{Check, Need::*, check},
    verdict::{CheckResult, require, require_code},
};

pub const ALL: &[Check] = &[
    check!(
        undeclared_stats,
        [Lacks(Stats)],
        "A call whose capability is not declared gets UNIMPLEMENTED."
    ),
    check!(
        stats,
        [Has(Stats), Running],
        "Stats answers for a node; each container has a UID, a name, a start and its use."
    ),
    check!(
        stats_of_pod,
        [Has(Stats), Running],
        "Stats should list a running container within a few seconds."
    )
    .advisory(),
];

async fn read_stats(caller: &CheckCaller) -> Result<StatsResponse, Status> {
    let request = StatsRequest {
        node_name: caller.provider.node.clone(),
        ..Default::default()
    };
    let stats = async |request| caller.streams().stats(request).await;
    caller.call(format!("{request:?}"), request, stats).await
}

async fn undeclared_stats(caller: &CheckCaller) -> CheckResult {
    require_code(read_stats(caller).await, Code::Unimplemented)
}

/// The pod need not be in the answer yet: some back ends measure once a minute.
async fn stats(caller: &CheckCaller) -> CheckResult {
    caller.start(&caller.samples.pod()).await?;
    let first = read_stats(caller).await?;
    let second = read_stats(caller).await?;

    for now in &second.containers {
        let is_complete = !now.uid.is_empty()
            && !now.name.is_empty()
            && now.started_at.is_some()
            && now.usage.is_some();
        require(is_complete, format_args!("{now:?}"))?;

        if let Some(before) = first.containers.iter().find(|old| is_of_same_run(old, now)) {
            require(
                cpu_time(before) <= cpu_time(now),
                format_args!("less CPU time than before: {now:?}"),
            )?;
        }
    }
    Ok(())
}

fn is_of_same_run(a: &ContainerStats, b: &ContainerStats) -> bool {
    a.uid == b.uid && a.name == b.name && a.started_at == b.started_at
}

fn cpu_time(stats: &ContainerStats) -> Option<u64> {
    stats.usage.map(|usage| usage.cpu_nanoseconds)
}

async fn stats_of_pod(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    caller.start(&pod).await?;

    let deadline = Instant::now() + caller.timeout();
    loop {
        let containers = read_stats(caller).await?.containers;
        if containers.iter().any(|container| container.uid == pod.uid) {
            return Ok(());
        }
        require(Instant::now() < deadline, "answers without the pod")?;
        sleep(Duration::from_millis(250)).await;
    }
}
