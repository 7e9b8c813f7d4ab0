//! What must hold after the provider has been killed and started again.

use std::{
    io::{Read, Seek},
    process::Stdio,
};

use farnode_proto::provider::{Capability::Durable, WatchPodsResponse};
use tokio::time::{Instant, sleep, timeout};

use super::{Check, Need::*, stop::stopped_pod};
use crate::{
    probe::{Probe, Stop, Verdict, require},
    watcher::{Shown, Watcher, exit_code, is_same_run, main},
};

pub const ALL: &[Check] = &[
    check!(
        restart_keeps_nodes,
        [Restart],
        "A restarted provider offers its nodes again before it marks a snapshot complete."
    ),
    check!(
        restart_keeps_pods,
        [Restart, Has(Durable), Running],
        "A durable provider's first snapshot has every pod that it accepted, with its revision."
    ),
    check!(
        restart_keeps_ends,
        [Restart, Has(Durable), Commands],
        "A pod that had ended keeps its exit code, and one that was stopped stays so."
    ),
    check!(
        restart_runs_once,
        [Restart, Running],
        "A pod that is found again is not started twice, and can be stopped."
    ),
    check!(
        restart_forgets_removed,
        [Restart, Running],
        "A removed pod does not come back."
    ),
];

async fn run_command(probe: &Probe) -> std::io::Result<Result<(), String>> {
    let (args, mut errors) = (&probe.target.args, tempfile::tempfile()?);
    let script = args.restart_command.as_deref().unwrap_or_default();
    probe.note(format_args!("--restart-command {script:?}"));
    // No pipes: the provider that it leaves running would hold them open.
    let mut command = tokio::process::Command::new("sh");
    command
        .args(["-c", script])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(errors.try_clone()?);
    let status = timeout(args.start_timeout, command.kill_on_drop(true).status()).await;
    let Ok(status) = status else {
        return Ok(Err(
            "it has not returned: start the provider with &".to_owned()
        ));
    };
    let (status, mut said) = (status?, Vec::new());
    if status.success() {
        return Ok(Ok(()));
    }
    errors.rewind()?;
    errors.take(1024).read_to_end(&mut said)?;
    Ok(Err(format!("{status}: {}", String::from_utf8_lossy(&said))))
}

/// Restarts the provider, and gives the first answer that the new one has for `ask`.
async fn restart<T>(probe: &Probe, ask: impl AsyncFn() -> Verdict<T>) -> Verdict<T> {
    let mut old = probe.watch_nodes().await?;
    let ran = run_command(probe)
        .await
        .map_err(|error| error.to_string())
        .flatten();
    ran.map_err(|why| Stop::Got(format!("--restart-command failed: {why}")))?;
    require(
        old.breaks().await,
        "--restart-command left the old connection open, so it has restarted nothing",
    )?;
    let deadline = Instant::now() + probe.target.args.start_timeout;
    loop {
        match async { probe.connect().await.map(|()| ask())?.await }.await {
            Err(_) if Instant::now() < deadline => {
                sleep(std::time::Duration::from_millis(50)).await
            }
            answer => return answer,
        }
    }
}

async fn first_snapshot(probe: &Probe) -> Verdict<Watcher<WatchPodsResponse>> {
    restart(probe, async || probe.watch().await).await
}

async fn restart_keeps_nodes(probe: &Probe) -> Verdict {
    let before = probe.watch_nodes().await?.items;
    let after = restart(probe, async || probe.watch_nodes().await)
        .await?
        .items;
    let missing = before.keys().find(|name| !after.contains_key(*name));
    require(
        missing.is_none(),
        format_args!("a complete snapshot without the node {missing:?}"),
    )
}

async fn restart_keeps_pods(probe: &Probe) -> Verdict {
    let (running, fresh) = (probe.pod(), probe.pod());
    probe.start(&running).await?;
    probe.apply(&running, 2).await?;
    probe.apply(&fresh, 1).await?;
    let watch = first_snapshot(probe).await?;
    [(running, 2), (fresh, 1)]
        .into_iter()
        .try_for_each(|(pod, number)| {
            let kept = watch
                .items
                .get(&pod.uid)
                .and_then(|status| status.revision.as_ref());
            let kept = kept.is_some_and(|revision| revision.number == number);
            require(
                kept,
                format_args!(
                    "a complete snapshot where {} is {}",
                    pod.uid,
                    watch.show(&pod.uid)
                ),
            )
        })
}

async fn restart_keeps_ends(probe: &Probe) -> Verdict {
    let (failed, (_, _, stopped)) = (probe.failing(), stopped_pod(probe).await?);
    let ended = probe.submit(&failed).await?.exits_with(&failed, 3).await?;
    let mut watch = first_snapshot(probe).await?;
    require(
        watch.items.get(&failed.uid).and_then(exit_code) == Some(3),
        watch.show(&failed.uid),
    )?;
    watch.stays_ended(&ended).await?;
    watch.stays_ended(&stopped).await
}

async fn restart_runs_once(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    let (_, before) = probe.start(&pod).await?;
    let mut watch = first_snapshot(probe).await?;
    if !watch.items.contains_key(&pod.uid) {
        // Lost, which only a durable provider rules out. It must not turn up after the marker.
        return watch.stays_away(&pod.uid).await;
    }
    probe.apply(&pod, 1).await?;
    let once = |now: &_| {
        is_same_run(&before, now) || (main(now).running().is_none() && main(now).restart_count == 0)
    };
    watch
        .stays(
            &pod.uid,
            &format!("in its one run ({})", before.show()),
            |now| now.is_some_and(once),
        )
        .await?;
    probe.stop(&pod, 1).await?;
    watch.stopped(&pod).await.map(drop)
}

async fn restart_forgets_removed(probe: &Probe) -> Verdict {
    let (pod, mut watch, _) = stopped_pod(probe).await?;
    probe.remove(&pod).await?;
    watch.gone(&pod.uid).await?;
    first_snapshot(probe).await?.stays_away(&pod.uid).await
}
