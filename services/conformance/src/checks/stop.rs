//! Checks of StopPod and RemovePod, and of the tombstones that they leave.

use farnode_proto::provider::{
    Capability::{Logs, Pods},
    Pod, PodStatus, RestartPolicy,
};
use tonic::Code;

use super::{apply::raise_fence, logs};
use crate::{
    caller::CheckCaller,
    check::{Check, Need::*, check},
    pod_watcher::{PodWatcher, exit_code, restart_count},
    provider::{NO_TOKEN, STALE_TOKEN},
    samples::{WAIT, with_policy},
    show::ShowItem,
    verdict::{CheckResult, require, require_code},
    watcher::QUIET,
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
        [Running],
        "With tombstone_only, StopPod should let a held pod run on."
    )
    .advisory(),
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

/// A pod, a watch that was opened before it was sent, and its latest status there.
pub struct WatchedSample {
    pub pod: Pod,
    pub watch: PodWatcher,
    pub status: PodStatus,
}

/// Starts and stops a pod whose policy is Always, so that only the stop keeps it from restarting.
pub async fn stopped_pod(caller: &CheckCaller) -> CheckResult<WatchedSample> {
    let pod = with_policy(caller.samples.pod(), RestartPolicy::Always);
    let (mut watch, _) = caller.start(&pod).await?;
    caller.stop(&pod, 1).await?;
    let status = watch.stopped(&pod).await?;
    Ok(WatchedSample { pod, watch, status })
}

async fn stop_ends_pod(caller: &CheckCaller) -> CheckResult {
    let mut stopped = stopped_pod(caller).await?;
    stopped.watch.stays_ended(&stopped.status).await
}

async fn stop_is_not_remove(caller: &CheckCaller) -> CheckResult {
    let pod = stopped_pod(caller).await?.pod;
    let kept = |status: &PodStatus| status.stopped && exit_code(status).is_some();
    let what = "listed with an exit code";

    let mut new_watch = caller.watch_pods().await?;
    new_watch
        .stays(&pod.uid, what, |status| status.is_some_and(kept))
        .await
}

async fn stop_repeated(caller: &CheckCaller) -> CheckResult {
    let mut stopped = stopped_pod(caller).await?;
    let answer = caller.stop(&stopped.pod, 1).await?;
    require(!answer.unknown, "unknown=true")?;
    stopped.watch.stays_ended(&stopped.status).await
}

async fn stop_unknown(caller: &CheckCaller) -> CheckResult {
    caller.stop(&caller.samples.pod(), 1).await?;
    Ok(())
}

async fn stop_empty_uid(caller: &CheckCaller) -> CheckResult {
    require_code(
        caller.stop_uid("", 1, NO_TOKEN).await,
        Code::InvalidArgument,
    )
}

async fn stop_then_apply(caller: &CheckCaller) -> CheckResult {
    let mut stopped = stopped_pod(caller).await?;
    send_new_image(caller, &stopped.pod).await?;
    stopped.watch.stays_ended(&stopped.status).await
}

/// Sends a second revision, which would restart the container of a pod that is not stopping.
async fn send_new_image(caller: &CheckCaller, pod: &Pod) -> CheckResult {
    let mut pod = pod.clone();
    caller.samples.change_image(&mut pod);
    Ok(caller.send_once(caller.samples.request(&pod, 2)).await?)
}

/// Starts a script that runs `action` on SIGTERM, and waits until it has set that trap.
async fn pod_with_trap(caller: &CheckCaller, action: &str) -> CheckResult<WatchedSample> {
    let pod = caller
        .samples
        .script(&format!("trap '{action}' TERM; echo ready; {WAIT}"));
    let (watch, status) = caller.start(&pod).await?;
    if caller.can(Logs) {
        logs::wait_for_text(caller, &pod, "ready").await?;
    } else {
        tokio::time::sleep(QUIET).await;
    }
    Ok(WatchedSample { pod, watch, status })
}

async fn pod_ignoring_sigterm(caller: &CheckCaller) -> CheckResult<WatchedSample> {
    pod_with_trap(caller, "").await
}

async fn stopping_then_apply(caller: &CheckCaller) -> CheckResult {
    let WatchedSample { pod, mut watch, .. } = pod_ignoring_sigterm(caller).await?;
    caller.stop(&pod, 3).await?;
    send_new_image(caller, &pod).await?;
    let status = watch.stopped(&pod).await?;
    require(restart_count(&status) == 0, status.show())
}

async fn stop_gives_grace(caller: &CheckCaller) -> CheckResult {
    let slow_exit = "trap \"\" TERM; sleep 1; exit 7";
    let WatchedSample { pod, mut watch, .. } = pod_with_trap(caller, slow_exit).await?;
    caller.stop(&pod, 600).await?;
    let status = watch.stopped(&pod).await?;
    require(
        exit_code(&status) == Some(7),
        format_args!("no exit code 7: {}", status.show()),
    )
}

async fn stop_kills(caller: &CheckCaller) -> CheckResult {
    let WatchedSample { pod, mut watch, .. } = pod_ignoring_sigterm(caller).await?;
    caller.stop(&pod, 2).await?;
    caller.stop(&pod, 600).await?;
    let status = watch.stopped(&pod).await?;
    require(
        exit_code(&status).is_some_and(|code| code > 128),
        format_args!("no code of a signal: {}", status.show()),
    )
}

async fn stop_sooner(caller: &CheckCaller) -> CheckResult {
    let mut running = pod_ignoring_sigterm(caller).await?;
    caller.stop(&running.pod, 600).await?;
    running.watch.keeps_running(&running.status).await?;

    caller.stop(&running.pod, 0).await?;
    running.watch.stopped(&running.pod).await?;
    Ok(())
}

/// Removes the pod twice, and requires that it leaves `watch` and the next snapshot.
async fn is_removable(caller: &CheckCaller, pod: &Pod, mut watch: PodWatcher) -> CheckResult {
    caller.remove(pod).await?;
    watch.gone(&pod.uid).await?;
    caller.remove(pod).await?;
    caller.watch_pods().await?.stays_unlisted(&pod.uid).await
}

async fn remove_stopped(caller: &CheckCaller) -> CheckResult {
    let WatchedSample { pod, watch, .. } = stopped_pod(caller).await?;
    is_removable(caller, &pod, watch).await
}

async fn remove_running(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    let (watch, _) = caller.start(&pod).await?;
    is_removable(caller, &pod, watch).await
}

async fn remove_unknown(caller: &CheckCaller) -> CheckResult {
    Ok(caller.remove(&caller.samples.pod()).await?)
}

async fn remove_empty_uid(caller: &CheckCaller) -> CheckResult {
    require_code(caller.remove_uid("", NO_TOKEN).await, Code::InvalidArgument)
}

/// Requires that a late apply of the pod is refused, and starts nothing.
async fn has_tombstone(caller: &CheckCaller, pod: &Pod) -> CheckResult {
    let late = caller.samples.request(pod, 2);
    require_code(caller.send_once(late).await, Code::FailedPrecondition)?;

    let snapshot = caller.watch_pods().await?.items;
    require(!snapshot.contains_key(&pod.uid), "a snapshot with the pod")
}

async fn tombstone_stop(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    caller.stop(&pod, 1).await?;
    has_tombstone(caller, &pod).await
}

async fn tombstone_only(caller: &CheckCaller) -> CheckResult {
    let held = caller.samples.pod();
    caller.start(&held).await?;
    let answer = caller.tombstone(&held).await?;
    require(!answer.unknown, "unknown=true")?;

    let unknown = caller.samples.pod();
    caller.tombstone(&unknown).await?;
    has_tombstone(caller, &unknown).await
}

async fn tombstone_spares(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    let (mut watch, status) = caller.start(&pod).await?;
    caller.tombstone(&pod).await?;
    watch.keeps_running(&status).await
}

async fn tombstone_remove(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    caller.remove(&pod).await?;
    has_tombstone(caller, &pod).await
}

async fn tombstone_removed_pod(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    let (mut watch, _) = caller.start(&pod).await?;
    caller.remove(&pod).await?;
    watch.gone(&pod.uid).await?;
    has_tombstone(caller, &pod).await
}

async fn fencing_stop(caller: &CheckCaller) -> CheckResult {
    let (mut watch, status) = caller.start(&caller.samples.pod()).await?;
    raise_fence(caller).await?;
    let answer = caller.stop_uid(&status.uid, 0, STALE_TOKEN).await;
    require_code(answer, Code::Aborted)?;
    watch.keeps_running(&status).await
}

async fn fencing_remove(caller: &CheckCaller) -> CheckResult {
    let (mut watch, status) = caller.start(&caller.samples.pod()).await?;
    raise_fence(caller).await?;
    let answer = caller.remove_uid(&status.uid, STALE_TOKEN).await;
    require_code(answer, Code::Aborted)?;
    watch.keeps_running(&status).await
}
