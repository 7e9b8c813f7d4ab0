//! ApplyPod and WatchPods.

use std::{net::IpAddr, time::Duration};

use farnode_clients::within;
use farnode_proto::{
    provider::{
        ApplyPodRequest, Capability::Pods, Pod, PodStatus, RestartPolicy, Revision,
        WatchPodsRequest,
    },
    time::ProtoTimestamp,
};
use tonic::Code;

use super::{Check, Need::*};
use crate::{
    probe::{Probe, Verdict, refused, require},
    sample::{self, MAIN, with_policy},
    target::Made,
    watcher::{Shown, main},
};

pub const ALL: &[Check] = &[
    check!(
        pod_starts,
        [Has(Pods), Gate],
        "ApplyPod starts a pod, and WatchPods shows its container running."
    ),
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
        [Running, Advice],
        "A newer revision should restart a container whose image has changed."
    ),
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

async fn pod_starts(probe: &Probe) -> Verdict {
    probe.start(&probe.pod()).await.map(drop)
}

async fn undeclared_pods(probe: &Probe) -> Verdict {
    refused(probe.stop(&probe.pod(), 0).await, Code::Unimplemented)
}

async fn pods_snapshot(probe: &Probe) -> Verdict {
    probe.watch().await?.stays_away("").await
}

async fn pods_status_fields(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    let (_, status) = probe.start(&pod).await?;
    let PodStatus {
        namespace,
        name,
        node_name,
        ips,
        events,
        ..
    } = &status;
    let identity = (namespace, name, node_name);
    require(
        identity == (&pod.namespace, &pod.name, &pod.node_name),
        format_args!("a status for {identity:?}"),
    )?;
    require(
        status
            .containers
            .iter()
            .all(|container| container.name == MAIN),
        status.show(),
    )?;
    let valid = ips
        .iter()
        .filter_map(|ip| ip.parse::<IpAddr>().ok())
        .filter(|ip| !ip.is_loopback());
    let families: std::collections::BTreeSet<_> = valid.map(|ip| ip.is_ipv4()).collect();
    require(
        families.len() == ips.len(),
        format_args!("the addresses {ips:?}"),
    )?;
    let in_order = events.is_sorted_by(|earlier, later| earlier.sequence < later.sequence);
    require(
        in_order
            && events
                .iter()
                .all(|event| event.sequence > 0 && !event.reason.is_empty()),
        format_args!("{events:?}"),
    )
}

async fn pods_many_callers(probe: &Probe) -> Verdict {
    let (pod, other) = (probe.pod(), probe.another().await?);
    let _unread = other
        .open("WatchPods", other.pods().watch_pods(WatchPodsRequest {}))
        .await?;
    probe.note("WatchPods twenty times on a second connection, each cancelled after its snapshot");
    for _ in 0..20 {
        other.watch().await?;
    }
    let mut second = other.watch().await?;
    probe.start(&pod).await?;
    second.running(&pod).await.map(drop)
}

async fn apply_listed(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    probe.apply(&pod, 1).await?;
    require(
        probe.watch().await?.items.contains_key(&pod.uid),
        "a complete snapshot without the pod",
    )
}

async fn apply_echoes_revision(probe: &Probe) -> Verdict {
    let (pod, mut watch) = (probe.pod(), probe.watch().await?);
    let revision = Some(Revision {
        number: 7,
        digest: "0123456789abcdef".to_owned(),
        earlier_restarts: [(MAIN.to_owned(), 4)].into(),
        tokens_renew_at: Some(ProtoTimestamp {
            seconds: 4_000_000_000,
            nanos: 0,
        }),
    });
    probe
        .insist(ApplyPodRequest {
            revision: revision.clone(),
            ..probe.request(&pod, 7)
        })
        .await?;
    let echoed = watch.running(&pod).await?.revision;
    require(
        echoed == revision,
        format_args!("{echoed:?}, for {revision:?}"),
    )
}

/// Sends a revision that must change nothing, though its content differs.
async fn ignored(probe: &Probe, held: u64, sent: u64) -> Verdict {
    let (mut pod, mut watch) = (
        with_policy(probe.pod(), RestartPolicy::Always),
        probe.watch().await?,
    );
    probe.apply(&pod, held).await?;
    let before = watch.running(&pod).await?;
    pod.containers[0]
        .image
        .clone_from(&probe.target.args.pods.other_image);
    let revision = Some(Revision {
        number: sent,
        digest: "other".to_owned(),
        ..Default::default()
    });
    probe
        .send(ApplyPodRequest {
            revision,
            ..probe.request(&pod, sent)
        })
        .await?;
    watch.keeps_running(&before).await?;
    require(
        watch.items[&pod.uid].revision == before.revision,
        watch.show(&pod.uid),
    )
}

async fn apply_repeated(probe: &Probe) -> Verdict {
    ignored(probe, 1, 1).await
}

async fn apply_outdated(probe: &Probe) -> Verdict {
    ignored(probe, 3, 2).await
}

async fn runs_once(probe: &Probe, pod: &Pod) -> Verdict {
    let mut watch = probe.watch().await?;
    let status = watch.running(pod).await?;
    require(main(&status).restart_count == 0, status.show())?;
    watch.keeps_running(&status).await
}

async fn apply_concurrent(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    probe.note("the next call, four times at once");
    futures::future::try_join_all((0..4).map(|_| probe.apply(&pod, 1))).await?;
    runs_once(probe, &pod).await
}

async fn apply_abandoned(probe: &Probe) -> Verdict {
    let (pod, mut client) = (probe.pod(), probe.pods());
    probe.made(Made::Pod(pod.uid.clone()));
    probe.note(format_args!(
        "ApplyPod {}, with a deadline of 3 ms",
        sample::describe(&pod)
    ));
    let _ = within(
        Duration::from_millis(3),
        probe.request(&pod, 1),
        |request| client.apply_pod(request),
    )
    .await;
    probe.apply(&pod, 1).await?;
    runs_once(probe, &pod).await
}

async fn apply_newer(probe: &Probe) -> Verdict {
    let mut pod = with_policy(probe.pod(), RestartPolicy::Always);
    let (mut watch, before) = probe.start(&pod).await?;
    pod.labels.insert("changed".to_owned(), "yes".to_owned());
    probe.apply(&pod, 2).await?;
    watch
        .until(&pod.uid, "at revision 2", |status| {
            status.revision == probe.request(&pod, 2).revision
        })
        .await?;
    watch.keeps_running(&before).await
}

async fn apply_new_image(probe: &Probe) -> Verdict {
    let mut pod = with_policy(probe.pod(), RestartPolicy::Always);
    let (mut watch, _) = probe.start(&pod).await?;
    pod.containers[0]
        .image
        .clone_from(&probe.target.args.pods.other_image);
    probe.note(format_args!(
        "the next call, with the image {}",
        pod.containers[0].image
    ));
    probe.apply(&pod, 2).await?;
    let restarted =
        |status: &PodStatus| main(status).restart_count > 0 && main(status).running().is_some();
    watch
        .in_the_end(&pod.uid, "restarted", restarted)
        .await
        .map(drop)
}

async fn apply_invalid(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    for request in [
        ApplyPodRequest {
            pod: None,
            ..probe.request(&pod, 1)
        },
        ApplyPodRequest {
            revision: None,
            ..probe.request(&pod, 1)
        },
        probe.request(
            &Pod {
                uid: String::new(),
                ..pod.clone()
            },
            1,
        ),
        probe.request(
            &Pod {
                containers: Vec::new(),
                ..pod.clone()
            },
            1,
        ),
    ] {
        refused(probe.send(request).await, Code::InvalidArgument)?;
    }
    require(
        !probe.watch().await?.items.contains_key(&pod.uid),
        "a snapshot with the refused pod",
    )
}

async fn apply_large(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    let mut request = probe.request(&pod, 1);
    // Blanks, since any content of this size would break a limit of some back end's own.
    request
        .pod
        .iter_mut()
        .for_each(|pod| pod.manifest_json += &" ".repeat((64 << 20) - (16 << 10)));
    probe.note("the next call, with a manifest of nearly 64 MiB");
    let answer = probe.send(request).await;
    answer.or_else(|status| {
        if status.code() == Code::DeadlineExceeded {
            Ok(())
        } else {
            Err(status)
        }
    })?;
    probe.watch().await?.running(&pod).await.map(drop)
}

async fn same_name_new_uid(probe: &Probe) -> Verdict {
    let old = probe.pod();
    let new = Pod {
        name: old.name.clone(),
        ..probe.pod()
    };
    let (mut watch, _) = probe.start(&old).await?;
    probe.stop(&old, 1).await?;
    probe.apply(&new, 1).await?;
    let running = watch.running(&new).await?;
    watch.stopped(&old).await?;
    probe.stop(&old, 0).await?;
    probe.remove(&old).await?;
    watch.gone(&old.uid).await?;
    watch.keeps_running(&running).await
}

async fn exit_success(probe: &Probe) -> Verdict {
    let pod = with_policy(probe.succeeding(), RestartPolicy::OnFailure);
    let mut watch = probe.submit(&pod).await?;
    let ended = watch.exits_with(&pod, 0).await?;
    watch.stays_ended(&ended).await
}

async fn exit_failure(probe: &Probe) -> Verdict {
    let pod = probe.failing();
    let mut watch = probe.submit(&pod).await?;
    let ended = watch.exits_with(&pod, 3).await?;
    require(main(&ended).restart_count == 0, ended.show())?;
    probe.apply(&pod, 1).await?;
    probe.apply(&pod, 2).await?;
    watch.stays_ended(&ended).await
}

async fn restarts(probe: &Probe, pod: Pod, code: i32) -> Verdict {
    let restarted = |status: &PodStatus| {
        main(status).restart_count > 0
            && main(status)
                .last_termination
                .is_some_and(|end| end.exit_code == code)
    };
    let what = format!("restarted, with {code} in last_termination,");
    probe
        .submit(&pod)
        .await?
        .in_the_end(&pod.uid, &what, restarted)
        .await
        .map(drop)
}

async fn policy_on_failure(probe: &Probe) -> Verdict {
    restarts(
        probe,
        with_policy(probe.failing(), RestartPolicy::OnFailure),
        3,
    )
    .await
}

async fn policy_always(probe: &Probe) -> Verdict {
    restarts(
        probe,
        with_policy(probe.succeeding(), RestartPolicy::Always),
        0,
    )
    .await
}

/// Makes token 1 stale. A real leader's tokens are far higher, so none is locked out.
pub async fn raise_fence(probe: &Probe) -> Verdict {
    match probe.stop_with(&sample::new_uid(), 0, 2).await {
        Err(status) if status.code() != Code::Aborted => Err(status.into()),
        _ => Ok(()),
    }
}

async fn fencing_apply(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    raise_fence(probe).await?;
    refused(
        probe
            .send(ApplyPodRequest {
                fencing_token: 1,
                ..probe.request(&pod, 1)
            })
            .await,
        Code::Aborted,
    )?;
    probe.watch().await?.stays_away(&pod.uid).await?;
    probe.start(&pod).await.map(drop)
}
