//! Checks of Logs.

use std::time::Duration;

use farnode_proto::{
    provider::{Capability::Logs, LogsRequest, LogsResponse, Pod, PodStatus, RestartPolicy},
    time::ProtoTimestamp,
};
use tokio::time::timeout;
use tonic::{Code, Status, Streaming};

use crate::{
    caller::CheckCaller,
    check::{Check, Need::*, check},
    pod_watcher::{exit_code, is_running, restart_count},
    retry::retry_on,
    samples::{MAIN, WAIT, with_policy},
    verdict::{CheckExit, CheckResult, require, require_code},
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
];

/// Reading stops here, in case a provider never does. No test pod prints nearly as much.
const MAX_LOG_BYTES: usize = 1 << 20;

/// The request for the whole log of the pod's main container.
fn main_log(pod: &Pod) -> LogsRequest {
    LogsRequest {
        uid: pod.uid.clone(),
        container: MAIN.to_owned(),
        ..Default::default()
    }
}

async fn open(
    caller: &CheckCaller,
    request: LogsRequest,
) -> Result<Streaming<LogsResponse>, Status> {
    caller
        .open(format!("{request:?}"), caller.streams().logs(request))
        .await
}

/// Reads the stream to its end.
async fn read(caller: &CheckCaller, request: LogsRequest) -> Result<String, Status> {
    let mut stream = open(caller, request).await?;
    let read_all = async {
        let mut bytes = Vec::new();
        while bytes.len() < MAX_LOG_BYTES
            && let Some(chunk) = stream.message().await?
        {
            bytes.extend(chunk.data);
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    caller.with_timeout(read_all).await
}

/// Reads the log again until it holds the text, since output may lag behind a container's state.
async fn read_until(caller: &CheckCaller, request: LogsRequest, text: &str) -> CheckResult<String> {
    /// A log without the text is turned into an error with this code, so that it is retried too.
    const LACKS_TEXT: Code = Code::OutOfRange;

    let attempt = async || {
        let log = read(caller, request.clone()).await?;
        if !log.contains(text) {
            let got = format!("the log {log:?}, without {text:?}");
            return Err(Status::new(LACKS_TEXT, got));
        }
        Ok(log)
    };
    let retried = [LACKS_TEXT, Code::FailedPrecondition];
    match retry_on(&retried, caller.timeout(), attempt).await {
        Err(status) if status.code() == LACKS_TEXT => {
            Err(CheckExit::Violation(status.message().to_owned()))
        }
        other => Ok(other?),
    }
}

/// Waits until the main container has printed the text.
pub async fn wait_for_text(caller: &CheckCaller, pod: &Pod, text: &str) -> CheckResult {
    read_until(caller, main_log(pod), text).await?;
    Ok(())
}

/// Starts a pod, and waits until its log is `one`, `two` and `three`. It then runs on.
async fn pod_with_three_lines(caller: &CheckCaller) -> CheckResult<Pod> {
    let pod = caller.samples.script(&format!(
        "trap 'exit 0' TERM; echo one; echo two; echo three; {WAIT}"
    ));
    caller.start(&pod).await?;
    wait_for_text(caller, &pod, "three\n").await?;
    Ok(pod)
}

async fn require_log(caller: &CheckCaller, request: LogsRequest, expected: &str) -> CheckResult {
    let log = read(caller, request).await?;
    require(
        log == expected,
        format_args!("the log {log:?}, where {expected:?} is due"),
    )
}

async fn undeclared_logs(caller: &CheckCaller) -> CheckResult {
    let request = main_log(&caller.samples.pod());
    require_code(read(caller, request).await, Code::Unimplemented)
}

async fn logs_output(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.script("echo out; echo err >&2");
    caller.submit(&pod).await?.exits_with(&pod, 0).await?;
    wait_for_text(caller, &pod, "out\n").await?;
    wait_for_text(caller, &pod, "err\n").await
}

async fn logs_after_stop(caller: &CheckCaller) -> CheckResult {
    let pod = if Shell.verify(&caller.provider).is_ok() {
        pod_with_three_lines(caller).await?
    } else {
        caller.samples.pod()
    };
    let (mut watch, _) = caller.start(&pod).await?;
    let before = read(caller, main_log(&pod)).await?;

    caller.stop(&pod, 1).await?;
    watch.stopped(&pod).await?;
    let after = read(caller, main_log(&pod)).await?;
    require(
        after.starts_with(&before),
        format_args!("the log {after:?}, which was {before:?}"),
    )
}

async fn logs_after_remove(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    let (mut watch, _) = caller.start(&pod).await?;
    caller.remove(&pod).await?;
    watch.gone(&pod.uid).await?;
    require_code(read(caller, main_log(&pod)).await, Code::NotFound)
}

async fn logs_follow(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.script("echo early; sleep 3; echo late");
    let started = |status: &PodStatus| is_running(status) || exit_code(status).is_some();
    let mut watch = caller.submit(&pod).await?;
    watch
        .until_after_start(&pod.uid, "started", started)
        .await?;

    let request = LogsRequest {
        follow: true,
        ..main_log(&pod)
    };
    require_log(caller, request, "early\nlate\n").await
}

async fn logs_tail(caller: &CheckCaller) -> CheckResult {
    let pod = pod_with_three_lines(caller).await?;
    for (lines, expected) in [(2, "two\nthree\n"), (0, ""), (9, "one\ntwo\nthree\n")] {
        let request = LogsRequest {
            tail_lines: Some(lines),
            ..main_log(&pod)
        };
        require_log(caller, request, expected).await?;
    }
    Ok(())
}

async fn logs_timestamps(caller: &CheckCaller) -> CheckResult {
    let pod = pod_with_three_lines(caller).await?;
    let request = LogsRequest {
        timestamps: true,
        ..main_log(&pod)
    };
    let log = read(caller, request).await?;

    let stamped_lines: Vec<_> = log
        .lines()
        .filter_map(|line| line.split_once(' '))
        .filter(|(time, _)| time.parse::<jiff::Timestamp>().is_ok())
        .map(|(_, text)| text)
        .collect();
    require(
        stamped_lines == ["one", "two", "three"],
        format_args!("the log {log:?}"),
    )
}

async fn logs_since(caller: &CheckCaller) -> CheckResult {
    const DAY: i64 = 86_400;

    let pod = pod_with_three_lines(caller).await?;
    let now = farnode_proto::time::now().seconds;
    // The times are a day away, so that the provider's clock need not agree with this one.
    for (seconds, expected) in [(now - DAY, "one\ntwo\nthree\n"), (now + DAY, "")] {
        let request = LogsRequest {
            since: Some(ProtoTimestamp { seconds, nanos: 0 }),
            ..main_log(&pod)
        };
        require_log(caller, request, expected).await?;
    }
    Ok(())
}

async fn logs_previous(caller: &CheckCaller) -> CheckResult {
    let previous_log = |pod: &Pod| LogsRequest {
        previous: true,
        ..main_log(pod)
    };

    let in_first_run = pod_with_three_lines(caller).await?;
    let answer = read(caller, previous_log(&in_first_run)).await;
    require_code(answer, Code::FailedPrecondition)?;

    let pod = caller.samples.script("echo ended; exit 1");
    let pod = with_policy(pod, RestartPolicy::OnFailure);
    let restarted = |status: &PodStatus| restart_count(status) > 0;
    caller
        .submit(&pod)
        .await?
        .until_after_start(&pod.uid, "restarted", restarted)
        .await?;

    let log = read_until(caller, previous_log(&pod), "ended\n").await?;
    require(
        log == "ended\n",
        format_args!("the log {log:?}, which is more than one run's"),
    )
}

async fn logs_not_found(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    require_code(read(caller, main_log(&pod)).await, Code::NotFound)?;

    caller.start(&pod).await?;
    let request = LogsRequest {
        container: "absent".to_owned(),
        ..main_log(&pod)
    };
    require_code(read(caller, request).await, Code::NotFound)
}

async fn logs_cancelled(caller: &CheckCaller) -> CheckResult {
    let pod = caller.samples.pod();
    let (mut watch, status) = caller.start(&pod).await?;

    for _ in 0..20 {
        let request = LogsRequest {
            follow: true,
            ..main_log(&pod)
        };
        // Each call is cancelled, by being dropped, whether or not its stream has opened. A
        // provider may hold back its headers until there is a line.
        if let Ok(Err(status)) = timeout(Duration::from_millis(50), open(caller, request)).await {
            return Err(status.into());
        }
    }

    read(caller, main_log(&pod)).await?;
    watch.keeps_running(&status).await
}
