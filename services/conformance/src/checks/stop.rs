//! StopPod and RemovePod.

use farnode_proto::provider::{
    Capability, Capability::Pods, Pod, PodStatus, RestartPolicy, WatchPodsResponse,
};
use tonic::Code;

use super::{Check, Need::*, apply::raise_fence, logs};
use crate::{
    probe::{Probe, Verdict, refused, require},
    sample::{WAIT, with_policy},
    watcher::{QUIET, Shown, Watcher, exit_code},
};

pub const ALL: &[Check] = &[
    check!(
        stop_ends_pod,
        [Running],
        "After StopPod the pod is reported as stopped, and nothing in it restarts."
    ),
    check!(
        stop_is_not_remove,
        [Running],
        "A stopped pod stays in every snapshot, with its exit codes, until RemovePod."
    ),
    check!(
        stop_repeated,
        [Running],
        "StopPod is idempotent, and says `unknown` only of a pod that is not held."
    ),
    check!(
        stop_unknown,
        [Has(Pods)],
        "Stopping an unknown UID succeeds."
    ),
    check!(
        stop_empty_uid,
        [Has(Pods)],
        "StopPod with an empty UID gets INVALID_ARGUMENT."
    ),
    check!(
        stop_then_apply,
        [Running],
        "No revision starts anything in a pod that is stopping or stopped."
    ),
    check!(
        stopping_then_apply,
        [Shell],
        "No revision restarts anything in a pod that is still stopping."
    ),
    check!(
        stop_gives_grace,
        [Shell],
        "StopPod asks the containers to end, and gives them the grace period."
    ),
    check!(
        stop_kills,
        [Shell],
        "What is left after the grace period is killed; a repeated call never puts that back."
    ),
    check!(
        stop_sooner,
        [Shell],
        "StopPod returns once it is recorded, and a repeated call can bring the kill forward."
    ),
    check!(
        remove_stopped,
        [Running],
        "RemovePod drops a pod from every watch and later snapshot, and is idempotent."
    ),
    check!(
        remove_running,
        [Running],
        "RemovePod needs no StopPod before it."
    ),
    check!(
        remove_unknown,
        [Has(Pods)],
        "Removing an unknown UID succeeds."
    ),
    check!(
        remove_empty_uid,
        [Has(Pods)],
        "RemovePod with an empty UID gets INVALID_ARGUMENT."
    ),
    check!(
        tombstone_stop,
        [Has(Pods)],
        "StopPod leaves a tombstone for an unknown UID: a late apply gets FAILED_PRECONDITION."
    ),
    check!(
        tombstone_only,
        [Running],
        "With tombstone_only, StopPod leaves its tombstone, and calls no held pod `unknown`."
    ),
    check!(
        tombstone_spares,
        [Running, Advice],
        "With tombstone_only, StopPod should let a held pod run on."
    ),
    check!(
        tombstone_remove,
        [Has(Pods)],
        "RemovePod leaves a tombstone for an unknown UID: a late apply gets FAILED_PRECONDITION."
    ),
    check!(
        tombstone_removed_pod,
        [Running],
        "A late apply of a removed pod gets FAILED_PRECONDITION, and revives nothing."
    ),
    check!(
        fencing_stop,
        [Running],
        "StopPod with a stale fencing token gets ABORTED, and stops nothing."
    ),
    check!(
        fencing_remove,
        [Running],
        "RemovePod with a stale fencing token gets ABORTED, and removes nothing."
    ),
];

type Watch = Watcher<WatchPodsResponse>;

/// A pod that would restart, once it has been stopped.
pub async fn stopped_pod(probe: &Probe) -> Verdict<(Pod, Watch, PodStatus)> {
    let pod = with_policy(probe.pod(), RestartPolicy::Always);
    let (mut watch, _) = probe.start(&pod).await?;
    probe.stop(&pod, 1).await?;
    let status = watch.stopped(&pod).await?;
    Ok((pod, watch, status))
}

async fn stop_ends_pod(probe: &Probe) -> Verdict {
    let (_, mut watch, status) = stopped_pod(probe).await?;
    watch.stays_ended(&status).await
}

async fn stop_is_not_remove(probe: &Probe) -> Verdict {
    let (pod, ..) = stopped_pod(probe).await?;
    let kept = |status: &PodStatus| status.stopped && exit_code(status).is_some();
    probe
        .watch()
        .await?
        .stays(&pod.uid, "listed with an exit code", |status| {
            status.is_some_and(kept)
        })
        .await
}

async fn stop_repeated(probe: &Probe) -> Verdict {
    let (pod, mut watch, status) = stopped_pod(probe).await?;
    require(!probe.stop(&pod, 1).await?.unknown, "unknown=true")?;
    watch.stays_ended(&status).await
}

async fn stop_unknown(probe: &Probe) -> Verdict {
    Ok(probe.stop(&probe.pod(), 1).await.map(drop)?)
}

async fn stop_empty_uid(probe: &Probe) -> Verdict {
    refused(probe.stop_with("", 1, 0).await, Code::InvalidArgument)
}

async fn stop_then_apply(probe: &Probe) -> Verdict {
    let (mut pod, mut watch, status) = stopped_pod(probe).await?;
    pod.containers[0]
        .image
        .clone_from(&probe.target.args.pods.other_image);
    probe.send(probe.request(&pod, 2)).await?;
    watch.stays_ended(&status).await
}

/// Starts a script that does this on SIGTERM, and waits until it would.
async fn trapping(probe: &Probe, action: &str) -> Verdict<(Pod, Watch, PodStatus)> {
    let pod = probe.script(&format!("trap '{action}' TERM; echo ready; {WAIT}"));
    let (watch, status) = probe.start(&pod).await?;
    if probe.can(Capability::Logs) {
        logs::wait_for(probe, &pod, "ready").await?;
    } else {
        tokio::time::sleep(QUIET).await;
    }
    Ok((pod, watch, status))
}

async fn stopping_then_apply(probe: &Probe) -> Verdict {
    let (mut pod, mut watch, _) = trapping(probe, "").await?;
    probe.stop(&pod, 3).await?;
    pod.containers[0]
        .image
        .clone_from(&probe.target.args.pods.other_image);
    probe.send(probe.request(&pod, 2)).await?;
    let status = watch.stopped(&pod).await?;
    require(
        crate::watcher::main(&status).restart_count == 0,
        status.show(),
    )
}

async fn stop_gives_grace(probe: &Probe) -> Verdict {
    let (pod, mut watch, _) = trapping(probe, "trap \"\" TERM; sleep 1; exit 7").await?;
    probe.stop(&pod, 600).await?;
    let status = watch.stopped(&pod).await?;
    require(
        exit_code(&status) == Some(7),
        format_args!("no exit code 7: {}", status.show()),
    )
}

async fn stop_kills(probe: &Probe) -> Verdict {
    let (pod, mut watch, _) = trapping(probe, "").await?;
    probe.stop(&pod, 2).await?;
    probe.stop(&pod, 600).await?;
    let status = watch.stopped(&pod).await?;
    require(
        exit_code(&status).is_some_and(|code| code > 128),
        format_args!("no code of a signal: {}", status.show()),
    )
}

async fn stop_sooner(probe: &Probe) -> Verdict {
    let (pod, mut watch, running) = trapping(probe, "").await?;
    probe.stop(&pod, 600).await?;
    watch.keeps_running(&running).await?;
    probe.stop(&pod, 0).await?;
    watch.stopped(&pod).await.map(drop)
}

async fn removes(probe: &Probe, pod: &Pod, mut watch: Watch) -> Verdict {
    probe.remove(pod).await?;
    watch.gone(&pod.uid).await?;
    probe.remove(pod).await?;
    probe.watch().await?.stays_away(&pod.uid).await
}

async fn remove_stopped(probe: &Probe) -> Verdict {
    let (pod, watch, _) = stopped_pod(probe).await?;
    removes(probe, &pod, watch).await
}

async fn remove_running(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    removes(probe, &pod, probe.start(&pod).await?.0).await
}

async fn remove_unknown(probe: &Probe) -> Verdict {
    Ok(probe.remove(&probe.pod()).await?)
}

async fn remove_empty_uid(probe: &Probe) -> Verdict {
    refused(probe.remove_with("", 0).await, Code::InvalidArgument)
}

async fn stays_buried(probe: &Probe, pod: &Pod) -> Verdict {
    refused(
        probe.send(probe.request(pod, 2)).await,
        Code::FailedPrecondition,
    )?;
    require(
        !probe.watch().await?.items.contains_key(&pod.uid),
        "a snapshot with the pod",
    )
}

async fn tombstone_stop(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    probe.stop(&pod, 1).await?;
    stays_buried(probe, &pod).await
}

async fn tombstone_only(probe: &Probe) -> Verdict {
    let (held, unknown) = (probe.pod(), probe.pod());
    probe.start(&held).await?;
    require(!probe.bury(&held).await?.unknown, "unknown=true")?;
    probe.bury(&unknown).await?;
    stays_buried(probe, &unknown).await
}

async fn tombstone_spares(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    let (mut watch, status) = probe.start(&pod).await?;
    probe.bury(&pod).await?;
    watch.keeps_running(&status).await
}

async fn tombstone_remove(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    probe.remove(&pod).await?;
    stays_buried(probe, &pod).await
}

async fn tombstone_removed_pod(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    let (mut watch, _) = probe.start(&pod).await?;
    probe.remove(&pod).await?;
    watch.gone(&pod.uid).await?;
    stays_buried(probe, &pod).await
}

async fn fencing_stop(probe: &Probe) -> Verdict {
    let (mut watch, status) = probe.start(&probe.pod()).await?;
    raise_fence(probe).await?;
    refused(probe.stop_with(&status.uid, 0, 1).await, Code::Aborted)?;
    watch.keeps_running(&status).await
}

async fn fencing_remove(probe: &Probe) -> Verdict {
    let (mut watch, status) = probe.start(&probe.pod()).await?;
    raise_fence(probe).await?;
    refused(probe.remove_with(&status.uid, 1).await, Code::Aborted)?;
    watch.keeps_running(&status).await
}
