//! Checks of ApplyPod and WatchPods.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use farnode_clients::call_with_deadline;
use farnode_proto::{
    provider::{
        ApplyPodRequest, Capability::Pods, Pod, PodStatus, RestartPolicy, Revision,
        WatchPodsRequest,
    },
    time::ProtoTimestamp,
};
use tonic::Code;

use crate::{
    caller::CheckCaller,
    check::{Check, Need::*, check},
    pod_watcher::{is_running, main_container, restart_count},
    provider::{CreatedItem, NEWER_TOKEN, STALE_TOKEN},
    samples::{MAIN, new_uid, with_policy},
    show::ShowItem,
    verdict::{CheckResult, require, require_code},
};

pub const ALL: &[Check] = &[
    check!(
        pod_starts,
        [Has(Pods)],
        "ApplyPod starts a pod, and WatchPods shows its container running."
    )
    .gate(),
    check!(
        undeclared_pods,
        [Lacks(Pods)],
        "A provider that serves PodProvider declares CAPABILITY_PODS."
    ),
    check!(
        pods_snapshot,
        [Has(Pods)],
        "WatchPods sends a snapshot, marks it complete exactly once, and stays open."
    ),
    check!(
        pods_status_fields,
        [Running],
        "A status echoes its pod's identity and containers; its IPs and events are valid."
    ),
    check!(
        pods_many_callers,
        [Running],
        "Every watch hears of a change, whatever other callers cancel or leave unread."
    ),
    check!(
        apply_listed,
        [Running],
        "Once ApplyPod has returned OK, the pod is in every later snapshot."
    ),
    check!(
        apply_echoes_revision,
        [Running],
        "A status echoes the whole Revision unchanged."
    ),
    check!(
        apply_repeated,
        [Running],
        "ApplyPod is idempotent: the revision that is held changes nothing."
    ),
    check!(
        apply_concurrent,
        [Running],
        "ApplyPod is idempotent, also when a call overtakes the one that it repeats."
    ),
    check!(
        apply_abandoned,
        [Running],
        "A call whose deadline has passed can be repeated, and the pod then runs once."
    ),
    check!(
        apply_outdated,
        [Running],
        "A revision below the one that is held changes nothing, and gets OK."
    ),
    check!(
        apply_newer,
        [Running],
        "A newer revision is echoed, and restarts no container whose image is the same."
    ),
    check!(
        apply_new_image,
        [Running],
        "A newer revision should restart a container whose image has changed."
    )
    .advisory(),
    check!(
        apply_invalid,
        [Has(Pods)],
        "A request that lacks a required field gets INVALID_ARGUMENT, and starts nothing."
    ),
    check!(
        apply_large,
        [Running],
        "A provider accepts messages of 64 MiB, and sends none above 16 MiB."
    ),
    check!(
        same_name_new_uid,
        [Running],
        "A pod is known by its UID alone: a successor of the same name is another pod."
    ),
    check!(
        exit_success,
        [Commands],
        "A container's exit code is reported, and OnFailure restarts nothing after 0."
    ),
    check!(
        exit_failure,
        [Commands],
        "A run-once pod that fails shows its exit code, and never starts twice."
    ),
    check!(
        policy_on_failure,
        [Commands],
        "OnFailure restarts a container that fails, and reports how it ended."
    ),
    check!(
        policy_always,
        [Commands],
        "Always restarts a container after any exit."
    ),
    check!(
        fencing_apply,
        [Running],
        "A mutation with a token below the highest seen gets ABORTED; 0 is always accepted."
    ),
];

async fn pod_starts(caller: &CheckCaller) -> CheckResult {
    caller.start(&caller.samples.pod()).await?;
    Ok(())
}

async fn undeclared_pods(caller: &CheckCaller) -> CheckResult {
    require_code(
        caller.stop(&caller.samples.pod(), 0).await,
        Code::Unimplemented,
    )
}

async fn pods_snapshot(caller: &CheckCaller) -> CheckResult {
    caller.watch_pods().await?.stays_open().await
}

async fn pods_status_fields(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    let (_, status) = caller.start(&pod).await?;

    let identity = (&status.namespace, &status.name, &status.node_name);
    require(
        identity == (&pod.namespace, &pod.name, &pod.node_name),
        format_args!("a status for {identity:?}"),
    )?;

    let only_main = status
        .containers
        .iter()
        .all(|container| container.name == MAIN);
    require(only_main, status.show())?;

    let ips = &status.ips;
    require(
        are_valid_pod_ips(ips),
        format_args!("the addresses {ips:?}"),
    )?;

    let events = &status.events;
    let in_order = events.is_sorted_by(|earlier, later| earlier.sequence < later.sequence);
    let complete = events
        .iter()
        .all(|event| event.sequence > 0 && !event.reason.is_empty());
    require(in_order && complete, format_args!("{events:?}"))
}

/// Whether all are addresses beyond loopback, with at most one of IPv4 and one of IPv6.
fn are_valid_pod_ips(ips: &[String]) -> bool {
    let families: BTreeSet<_> = ips
        .iter()
        .filter_map(|ip| ip.parse::<IpAddr>().ok())
        .filter(|ip| !ip.is_loopback())
        .map(|ip| ip.is_ipv4())
        .collect();
    families.len() == ips.len()
}

async fn pods_many_callers(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    let other = caller.second_caller().await?;
    let _unread = other
        .open("WatchPods", other.pods().watch_pods(WatchPodsRequest {}))
        .await?;
    caller.note("WatchPods twenty times on a second connection, each cancelled after its snapshot");
    for _ in 0..20 {
        other.watch_pods().await?;
    }

    let mut second = other.watch_pods().await?;
    caller.start(&pod).await?;
    second.running(&pod).await?;
    Ok(())
}

async fn apply_listed(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    caller.apply(&pod, 1).await?;
    let snapshot = caller.watch_pods().await?.items;
    require(
        snapshot.contains_key(&pod.uid),
        "a complete snapshot without the pod",
    )
}

async fn apply_echoes_revision(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    let revision = Some(Revision {
        number: 7,
        digest: "0123456789abcdef".to_owned(),
        earlier_restarts: [(MAIN.to_owned(), 4)].into(),
        tokens_renew_at: Some(ProtoTimestamp {
            seconds: 4_000_000_000,
            nanos: 0,
        }),
        ..Default::default()
    });
    let request = ApplyPodRequest {
        revision: revision.clone(),
        ..caller.samples.request(&pod, 7)
    };

    let mut watch = caller.watch_pods().await?;
    caller.send_with_retries(request).await?;
    let echoed = watch.running(&pod).await?.revision;
    require(
        echoed == revision,
        format_args!("{echoed:?}, for {revision:?}"),
    )
}

/// Starts a pod at revision `held`, and sends revision `sent` with another image and digest. That
/// must change nothing.
async fn is_ignored(caller: &CheckCaller, held: u64, sent: u64) -> CheckResult {
    let mut pod = with_policy(caller.samples.pod(), RestartPolicy::Always);
    let mut watch = caller.watch_pods().await?;
    caller.apply(&pod, held).await?;
    let before = watch.running(&pod).await?;

    caller.samples.change_image(&mut pod);
    let mut request = caller.samples.request(&pod, sent);
    request.revision = Some(Revision {
        number: sent,
        digest: "other".to_owned(),
        ..Default::default()
    });
    caller.send_once(request).await?;

    watch.keeps_running(&before).await?;
    require(
        watch.items[&pod.uid].revision == before.revision,
        watch.show(&pod.uid),
    )
}

async fn apply_repeated(caller: &CheckCaller) -> CheckResult {
    is_ignored(caller, 1, 1).await
}

async fn apply_outdated(caller: &CheckCaller) -> CheckResult {
    is_ignored(caller, 3, 2).await
}

/// Requires that the pod, which has been applied more than once, is in its first run and stays so.
async fn runs_once(caller: &CheckCaller, pod: &Pod) -> CheckResult {
    let mut watch = caller.watch_pods().await?;
    let status = watch.running(pod).await?;
    require(restart_count(&status) == 0, status.show())?;
    watch.keeps_running(&status).await
}

async fn apply_concurrent(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    caller.note("the next call, four times at once");
    futures::future::try_join_all((0..4).map(|_| caller.apply(&pod, 1))).await?;
    runs_once(caller, &pod).await
}

async fn apply_abandoned(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    caller.remove_later(CreatedItem::Pod(pod.uid.clone()));
    caller.note(format_args!(
        "ApplyPod {}, with a deadline of 3 ms",
        pod.show()
    ));

    // Any answer will do, since the call may or may not land before its deadline.
    let mut client = caller.pods();
    let request = caller.samples.request(&pod, 1);
    let deadline = Duration::from_millis(3);
    let _ = call_with_deadline(deadline, request, |request| client.apply_pod(request)).await;

    caller.apply(&pod, 1).await?;
    runs_once(caller, &pod).await
}

async fn apply_newer(caller: &CheckCaller) -> CheckResult {
    let mut pod = with_policy(caller.samples.pod(), RestartPolicy::Always);
    let (mut watch, before) = caller.start(&pod).await?;

    pod.labels.insert("changed".to_owned(), "yes".to_owned());
    caller.apply(&pod, 2).await?;

    let sent = caller.samples.request(&pod, 2).revision;
    watch
        .until(&pod.uid, "at revision 2", |status| status.revision == sent)
        .await?;
    watch.keeps_running(&before).await
}

async fn apply_new_image(caller: &CheckCaller) -> CheckResult {
    let mut pod = with_policy(caller.samples.pod(), RestartPolicy::Always);
    let (mut watch, _) = caller.start(&pod).await?;

    caller.samples.change_image(&mut pod);
    caller.note(format_args!(
        "the next call, with the image {}",
        pod.containers[0].image
    ));
    caller.apply(&pod, 2).await?;

    let restarted = |status: &PodStatus| restart_count(status) > 0 && is_running(status);
    watch
        .until_after_start(&pod.uid, "restarted", restarted)
        .await?;
    Ok(())
}

async fn apply_invalid(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    let request_for = |pod: &Pod| caller.samples.request(pod, 1);
    let without_pod = ApplyPodRequest {
        pod: None,
        ..request_for(&pod)
    };
    let without_revision = ApplyPodRequest {
        revision: None,
        ..request_for(&pod)
    };
    let without_uid = request_for(&Pod {
        uid: String::new(),
        ..pod.clone()
    });
    let without_containers = request_for(&Pod {
        containers: Vec::new(),
        ..pod.clone()
    });

    for request in [
        without_pod,
        without_revision,
        without_uid,
        without_containers,
    ] {
        require_code(caller.send_once(request).await, Code::InvalidArgument)?;
    }
    let snapshot = caller.watch_pods().await?.items;
    require(
        !snapshot.contains_key(&pod.uid),
        "a snapshot with the refused pod",
    )
}

async fn apply_large(caller: &CheckCaller) -> CheckResult {
    /// 64 MiB, less 16 KiB for the rest of the message.
    const PADDING: usize = (64 << 20) - (16 << 10);

    let pod = caller.samples.pod();
    let mut request = caller.samples.request(&pod, 1);
    // The padding is blanks, since any content of this size would break some back end's own limit.
    if let Some(pod) = &mut request.pod {
        pod.manifest_json += &" ".repeat(PADDING);
    }

    caller.note("the next call, with a manifest of nearly 64 MiB");
    match caller.send_once(request).await {
        // A slow provider may have taken the pod all the same, which the watch will show.
        Err(status) if status.code() == Code::DeadlineExceeded => {}
        other => other?,
    }
    caller.watch_pods().await?.running(&pod).await?;
    Ok(())
}

async fn same_name_new_uid(caller: &CheckCaller) -> CheckResult {
    let old = caller.samples.pod();
    let new = Pod {
        name: old.name.clone(),
        ..caller.samples.pod()
    };
    let (mut watch, _) = caller.start(&old).await?;

    caller.stop(&old, 1).await?;
    caller.apply(&new, 1).await?;
    let running = watch.running(&new).await?;
    watch.stopped(&old).await?;

    caller.stop(&old, 0).await?;
    caller.remove(&old).await?;
    watch.gone(&old.uid).await?;
    watch.keeps_running(&running).await
}

async fn exit_success(caller: &CheckCaller) -> CheckResult {
    let pod = with_policy(caller.samples.succeeding(), RestartPolicy::OnFailure);
    let mut watch = caller.submit(&pod).await?;
    let ended = watch.exits_with(&pod, 0).await?;
    watch.stays_ended(&ended).await
}

async fn exit_failure(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.failing();
    let mut watch = caller.submit(&pod).await?;
    let ended = watch.exits_with(&pod, 3).await?;
    require(restart_count(&ended) == 0, ended.show())?;
    caller.apply(&pod, 1).await?;
    caller.apply(&pod, 2).await?;
    watch.stays_ended(&ended).await
}

/// Requires that the pod restarts, and reports `code` as the end of its last run.
async fn restarts_after(caller: &CheckCaller, pod: Pod, code: i32) -> CheckResult {
    let restarted = |status: &PodStatus| {
        let last_run = main_container(status).last_termination;
        restart_count(status) > 0 && last_run.is_some_and(|end| end.exit_code == code)
    };
    let what = format!("restarted, with {code} in last_termination,");

    let mut watch = caller.submit(&pod).await?;
    watch.until_after_start(&pod.uid, &what, restarted).await?;
    Ok(())
}

async fn policy_on_failure(caller: &CheckCaller) -> CheckResult {
    let pod = with_policy(caller.samples.failing(), RestartPolicy::OnFailure);
    restarts_after(caller, pod, 3).await
}

async fn policy_always(caller: &CheckCaller) -> CheckResult {
    let pod = with_policy(caller.samples.succeeding(), RestartPolicy::Always);
    restarts_after(caller, pod, 0).await
}

/// Makes [`STALE_TOKEN`] stale, by a call with a newer token about a pod that does not exist.
pub async fn raise_fence(caller: &CheckCaller) -> CheckResult {
    match caller.stop_uid(&new_uid(), 0, NEWER_TOKEN).await {
        // A real leader has been here, so both tokens are stale already.
        Err(status) if status.code() == Code::Aborted => Ok(()),
        Err(status) => Err(status.into()),
        Ok(_) => Ok(()),
    }
}

async fn fencing_apply(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    raise_fence(caller).await?;

    let stale = ApplyPodRequest {
        fencing_token: STALE_TOKEN,
        ..caller.samples.request(&pod, 1)
    };
    require_code(caller.send_once(stale).await, Code::Aborted)?;
    caller.watch_pods().await?.stays_unlisted(&pod.uid).await?;

    caller.start(&pod).await?;
    Ok(())
}
