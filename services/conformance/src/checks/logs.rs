//! Logs and Stats.

use std::time::Duration;

use farnode_proto::{
    provider::{
        Capability::{Logs, Stats},
        LogsRequest, LogsResponse, Pod, RestartPolicy, StatsRequest, StatsResponse,
    },
    time::ProtoTimestamp,
};
use tonic::{Code, Status, Streaming};

use super::{Check, Need::*};
use crate::{
    probe::{Probe, Stop, Verdict, refused, require},
    sample::{MAIN, WAIT, with_policy},
    target::persist,
    watcher::main,
};

pub const ALL: &[Check] = &[
    check!(
        undeclared_logs,
        [Lacks(Logs)],
        "A call whose capability is not declared gets UNIMPLEMENTED."
    ),
    check!(
        logs_output,
        [Has(Logs), Shell],
        "Logs sends both output streams of a container."
    ),
    check!(
        logs_after_stop,
        [Has(Logs), Running],
        "A stopped pod keeps its logs until RemovePod."
    ),
    check!(
        logs_after_remove,
        [Has(Logs), Running],
        "RemovePod deletes a pod's logs."
    ),
    check!(
        logs_follow,
        [Has(Logs), Shell],
        "With `follow`, Logs goes on sending until the run has ended."
    ),
    check!(
        logs_tail,
        [Has(Logs), Shell],
        "`tail_lines` gives only the last lines, and 0 gives none."
    ),
    check!(
        logs_timestamps,
        [Has(Logs), Shell],
        "`timestamps` begins each line with its time in RFC 3339, and a space."
    ),
    check!(
        logs_since,
        [Has(Logs), Shell],
        "`since` gives only lines from that time on."
    ),
    check!(
        logs_previous,
        [Has(Logs), Shell],
        "`previous` gives the run that last_termination describes."
    ),
    check!(
        logs_not_found,
        [Has(Logs), Running],
        "Logs of an unknown pod or container gets NOT_FOUND."
    ),
    check!(
        logs_cancelled,
        [Has(Logs), Running],
        "Cancelling Logs leaves the pod running, and the provider serving."
    ),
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
        [Has(Stats), Running, Advice],
        "Stats should list a running container within a few seconds."
    ),
];

/// No test pod prints nearly as much.
const MOST: usize = 1 << 20;

fn of(pod: &Pod) -> LogsRequest {
    LogsRequest {
        uid: pod.uid.clone(),
        container: MAIN.to_owned(),
        ..Default::default()
    }
}

async fn open(probe: &Probe, request: LogsRequest) -> Result<Streaming<LogsResponse>, Status> {
    probe
        .open(format!("{request:?}"), probe.streams().logs(request))
        .await
}

async fn read(probe: &Probe, request: LogsRequest) -> Result<String, Status> {
    let (mut stream, mut bytes) = (open(probe, request).await?, Vec::new());
    probe
        .in_time(async {
            while bytes.len() < MOST
                && let Some(chunk) = stream.message().await?
            {
                bytes.extend(chunk.data);
            }
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        })
        .await
}

/// Reads the log until it holds the words: output may lag behind a container's state.
async fn read_until(probe: &Probe, request: LogsRequest, words: &str) -> Verdict<String> {
    let attempt = async || match read(probe, request.clone()).await? {
        log if log.contains(words) => Ok(log),
        log => Err(Status::out_of_range(format!(
            "the log {log:?}, without {words:?}"
        ))),
    };
    let log = persist(
        probe.patience(),
        &[Code::OutOfRange, Code::FailedPrecondition],
        attempt,
    )
    .await;
    log.map_err(|status| {
        if status.code() == Code::OutOfRange {
            Stop::Got(status.message().to_owned())
        } else {
            status.into()
        }
    })
}

pub async fn wait_for(probe: &Probe, pod: &Pod, words: &str) -> Verdict<String> {
    read_until(probe, of(pod), words).await
}

/// A running pod that has printed three lines.
async fn talker(probe: &Probe) -> Verdict<Pod> {
    let pod = probe.script(&format!(
        "trap 'exit 0' TERM; echo one; echo two; echo three; {WAIT}"
    ));
    probe.start(&pod).await?;
    wait_for(probe, &pod, "three\n").await.map(|_| pod)
}

async fn gives(probe: &Probe, request: LogsRequest, expected: &str) -> Verdict {
    let log = read(probe, request).await?;
    require(
        log == expected,
        format_args!("the log {log:?}, where {expected:?} is due"),
    )
}

async fn undeclared_logs(probe: &Probe) -> Verdict {
    refused(read(probe, of(&probe.pod())).await, Code::Unimplemented)
}

async fn logs_output(probe: &Probe) -> Verdict {
    let pod = probe.script("echo out; echo err >&2");
    probe.submit(&pod).await?.exits_with(&pod, 0).await?;
    wait_for(probe, &pod, "out\n").await?;
    wait_for(probe, &pod, "err\n").await.map(drop)
}

async fn logs_after_stop(probe: &Probe) -> Verdict {
    let pod = if Shell.unmet(&probe.target).is_none() {
        talker(probe).await?
    } else {
        probe.pod()
    };
    let (mut watch, _) = probe.start(&pod).await?;
    let before = read(probe, of(&pod)).await?;
    probe.stop(&pod, 1).await?;
    watch.stopped(&pod).await?;
    let after = read(probe, of(&pod)).await?;
    require(
        after.starts_with(&before),
        format_args!("the log {after:?}, which was {before:?}"),
    )
}

async fn logs_after_remove(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    let (mut watch, _) = probe.start(&pod).await?;
    probe.remove(&pod).await?;
    watch.gone(&pod.uid).await?;
    refused(read(probe, of(&pod)).await, Code::NotFound)
}

async fn logs_follow(probe: &Probe) -> Verdict {
    let pod = probe.script("echo early; sleep 3; echo late");
    probe
        .submit(&pod)
        .await?
        .in_the_end(&pod.uid, "started", |status| {
            main(status).running().is_some() || main(status).terminated().is_some()
        })
        .await?;
    gives(
        probe,
        LogsRequest {
            follow: true,
            ..of(&pod)
        },
        "early\nlate\n",
    )
    .await
}

async fn logs_tail(probe: &Probe) -> Verdict {
    let pod = talker(probe).await?;
    for (lines, expected) in [(2, "two\nthree\n"), (0, ""), (9, "one\ntwo\nthree\n")] {
        gives(
            probe,
            LogsRequest {
                tail_lines: Some(lines),
                ..of(&pod)
            },
            expected,
        )
        .await?;
    }
    Ok(())
}

async fn logs_timestamps(probe: &Probe) -> Verdict {
    let log = read(
        probe,
        LogsRequest {
            timestamps: true,
            ..of(&talker(probe).await?)
        },
    )
    .await?;
    let stamped = log.lines().filter_map(|line| {
        line.split_once(' ')
            .filter(|(time, _)| time.parse::<jiff::Timestamp>().is_ok())
    });
    require(
        stamped.map(|(_, text)| text).eq(["one", "two", "three"]),
        format_args!("the log {log:?}"),
    )
}

async fn logs_since(probe: &Probe) -> Verdict {
    let (pod, now) = (talker(probe).await?, farnode_proto::time::now().seconds);
    // A day either way, so that the provider's clock need not agree with this one.
    for (offset, expected) in [(-86_400, "one\ntwo\nthree\n"), (86_400, "")] {
        gives(
            probe,
            LogsRequest {
                since: Some(ProtoTimestamp {
                    seconds: now + offset,
                    nanos: 0,
                }),
                ..of(&pod)
            },
            expected,
        )
        .await?;
    }
    Ok(())
}

async fn logs_previous(probe: &Probe) -> Verdict {
    let running = talker(probe).await?;
    let none = read(
        probe,
        LogsRequest {
            previous: true,
            ..of(&running)
        },
    )
    .await;
    refused(none, Code::FailedPrecondition)?;
    let pod = with_policy(probe.script("echo ended; exit 1"), RestartPolicy::OnFailure);
    probe
        .submit(&pod)
        .await?
        .in_the_end(&pod.uid, "restarted", |status| {
            main(status).restart_count > 0
        })
        .await?;
    let log = read_until(
        probe,
        LogsRequest {
            previous: true,
            ..of(&pod)
        },
        "ended\n",
    )
    .await?;
    require(
        log == "ended\n",
        format_args!("the log {log:?}, which is more than one run's"),
    )
}

async fn logs_not_found(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    refused(read(probe, of(&pod)).await, Code::NotFound)?;
    probe.start(&pod).await?;
    refused(
        read(
            probe,
            LogsRequest {
                container: "absent".to_owned(),
                ..of(&pod)
            },
        )
        .await,
        Code::NotFound,
    )
}

async fn logs_cancelled(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    let (mut watch, status) = probe.start(&pod).await?;
    for _ in 0..20 {
        // A provider may hold back its headers until there is a line.
        let follow = open(
            probe,
            LogsRequest {
                follow: true,
                ..of(&pod)
            },
        );
        tokio::time::timeout(Duration::from_millis(50), follow)
            .await
            .ok()
            .transpose()?;
    }
    read(probe, of(&pod)).await?;
    watch.keeps_running(&status).await
}

async fn read_stats(probe: &Probe) -> Result<StatsResponse, Status> {
    let request = StatsRequest {
        node_name: probe.target.node.clone(),
    };
    probe
        .call(format!("{request:?}"), request, async |request| {
            probe.streams().stats(request).await
        })
        .await
}

async fn undeclared_stats(probe: &Probe) -> Verdict {
    refused(read_stats(probe).await, Code::Unimplemented)
}

/// The pod need not be in the answer yet: some back ends measure once a minute.
async fn stats(probe: &Probe) -> Verdict {
    probe.start(&probe.pod()).await?;
    let (first, second) = (read_stats(probe).await?, read_stats(probe).await?);
    second.containers.iter().try_for_each(|now| {
        let whole = !now.uid.is_empty()
            && !now.name.is_empty()
            && now.started_at.is_some()
            && now.usage.is_some();
        require(whole, format_args!("{now:?}"))?;
        let same_run = first.containers.iter().find(|old| {
            (&old.uid, &old.name, old.started_at) == (&now.uid, &now.name, now.started_at)
        });
        let cpu = |usage: Option<farnode_proto::provider::Usage>| {
            usage.map(|usage| usage.cpu_nanoseconds)
        };
        require(
            same_run.is_none_or(|old| cpu(old.usage) <= cpu(now.usage)),
            format_args!("less CPU time than before: {now:?}"),
        )
    })
}

async fn stats_of_pod(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    probe.start(&pod).await?;
    let deadline = tokio::time::Instant::now() + probe.patience();
    while read_stats(probe)
        .await?
        .containers
        .iter()
        .all(|container| container.uid != pod.uid)
    {
        require(
            tokio::time::Instant::now() < deadline,
            "answers without the pod",
        )?;
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    Ok(())
}
