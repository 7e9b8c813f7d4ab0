//! Checks of what must hold after the provider has been killed and started again.

use std::{
    fs::File,
    io::{self, Read, Seek},
    process::Stdio,
    time::Duration,
};

use farnode_proto::provider::{Capability::Durable, PodStatus};
use tokio::{
    process::Command,
    time::{Instant, sleep, timeout},
};

use super::stop::stopped_pod;
use crate::{
    caller::CheckCaller,
    check::{Check, Need::*, check},
    pod_watcher::{PodWatcher, exit_code, is_running, is_same_run, restart_count},
    show::ShowItem,
    verdict::{CheckExit, CheckResult, require},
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

/// Runs `--restart-command`. It fails if that does, or has not returned within `--start-timeout`.
async fn run_restart_command(caller: &CheckCaller) -> io::Result<()> {
    let args = caller.args();
    let script = args.restart_command.as_deref().unwrap_or_default();
    caller.note(format_args!("--restart-command {script:?}"));

    // Its errors go to a file, since the provider that it leaves running would hold a pipe open.
    let stderr = tempfile::tempfile()?;
    let mut command = Command::new("sh");
    command
        .args(["-c", script])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(stderr.try_clone()?)
        .kill_on_drop(true);

    let Ok(status) = timeout(args.start_timeout, command.status()).await else {
        return Err(io::Error::other(
            "it has not returned: start the provider with &",
        ));
    };
    let status = status?;
    if !status.success() {
        return Err(io::Error::other(format!("{status}: {}", start_of(stderr)?)));
    }
    Ok(())
}

fn start_of(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(1024).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Restarts the provider, and gives the first answer that the new one has for `ask`.
async fn restart_and_ask<T>(
    caller: &CheckCaller,
    ask: impl AsyncFn() -> CheckResult<T>,
) -> CheckResult<T> {
    let mut old_watch = caller.watch_nodes().await?;
    if let Err(error) = run_restart_command(caller).await {
        let got = format!("--restart-command failed: {error}");
        return Err(CheckExit::Violation(got));
    }
    require(
        old_watch.breaks().await,
        "--restart-command left the old connection open, so it has restarted nothing",
    )?;

    let reconnect_and_ask = async || {
        caller.connect().await?;
        ask().await
    };
    let deadline = Instant::now() + caller.args().start_timeout;
    loop {
        match reconnect_and_ask().await {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(50)).await,
            answer => return answer,
        }
    }
}

/// Restarts the provider, and gives the first watch of pods whose snapshot the new one completes.
async fn restart_and_watch(caller: &CheckCaller) -> CheckResult<PodWatcher> {
    restart_and_ask(caller, async || caller.watch_pods().await).await
}

async fn restart_keeps_nodes(caller: &CheckCaller) -> CheckResult {
    let before = caller.watch_nodes().await?.items;
    let watch = restart_and_ask(caller, async || caller.watch_nodes().await).await?;
    let missing = before.keys().find(|name| !watch.items.contains_key(*name));
    require(
        missing.is_none(),
        format_args!("a complete snapshot without the node {missing:?}"),
    )
}

async fn restart_keeps_pods(caller: &CheckCaller) -> CheckResult {
    let updated = caller.samples.pod();
    caller.start(&updated).await?;
    caller.apply(&updated, 2).await?;
    let just_accepted = caller.samples.pod();
    caller.apply(&just_accepted, 1).await?;

    let watch = restart_and_watch(caller).await?;
    require_revision(&watch, &updated.uid, 2)?;
    require_revision(&watch, &just_accepted.uid, 1)
}

fn require_revision(watch: &PodWatcher, uid: &str, number: u64) -> CheckResult {
    let status = watch.items.get(uid);
    let revision = status.and_then(|status| status.revision.as_ref());
    require(
        revision.is_some_and(|revision| revision.number == number),
        format_args!("a complete snapshot where {uid} is {}", watch.show(uid)),
    )
}

async fn restart_keeps_ends(caller: &CheckCaller) -> CheckResult {
    let stopped = stopped_pod(caller).await?.status;
    let pod = caller.samples.failing();
    let failed = caller.submit(&pod).await?.exits_with(&pod, 3).await?;

    let mut watch = restart_and_watch(caller).await?;
    let code = watch.items.get(&pod.uid).and_then(exit_code);
    require(code == Some(3), watch.show(&pod.uid))?;
    watch.stays_ended(&failed).await?;
    watch.stays_ended(&stopped).await
}

async fn restart_runs_once(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    let (_, before) = caller.start(&pod).await?;
    let mut watch = restart_and_watch(caller).await?;
    if !watch.items.contains_key(&pod.uid) {
        // A provider that is not durable may lose the pod, but must not list it after the snapshot.
        return watch.stays_unlisted(&pod.uid).await;
    }

    caller.apply(&pod, 1).await?;
    let what = format!("in its one run ({})", before.show());
    let ran_once = |now: &PodStatus| {
        let ended_in_first_run = !is_running(now) && restart_count(now) == 0;
        is_same_run(&before, now) || ended_in_first_run
    };
    watch
        .stays(&pod.uid, &what, |now| now.is_some_and(ran_once))
        .await?;

    caller.stop(&pod, 1).await?;
    watch.stopped(&pod).await?;
    Ok(())
}

async fn restart_forgets_removed(caller: &CheckCaller) -> CheckResult {
    let mut stopped = stopped_pod(caller).await?;
    let uid = &stopped.pod.uid;
    caller.remove(&stopped.pod).await?;
    stopped.watch.gone(uid).await?;

    restart_and_watch(caller).await?.stays_unlisted(uid).await
}
