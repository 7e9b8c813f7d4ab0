//! Carries out an Auto Scaling hook: heartbeats, a drain, and then the hook's completion.

use std::{pin::pin, time::Duration};

use farnode_core::{duration::elapsed, text::one_line};
use jiff::Timestamp;
use tokio::time::sleep;

use crate::{
    aws::HookState,
    notice::TerminationHook,
    plan::is_trusted,
    retry::RetryPacer,
    taint::{FollowedDrain, LONGEST_FOLLOW},
    worker::{NoticeOutcome, NoticeWorker},
};

/// How often a hook looks for a Node that may be joining.
const JOIN_POLL: Duration = Duration::from_secs(1);

const UNKNOWN_HOOK: &str =
    "Auto Scaling does not know the hook or its group; check the credentials' account and region";

/// Returns once the hook is completed, or is found to be over or not ours. Failures are retried.
#[tracing::instrument(name = "hook", skip_all, fields(
    instance = %hook.instance,
    group = one_line(&hook.group),
))]
pub async fn carry_out(worker: &NoticeWorker, hook: &TerminationHook) -> NoticeOutcome {
    if !is_ours(worker, hook).await {
        return NoticeOutcome::Unclaimed;
    }
    // A late copy of a hook must not drain an instance that is back in service from a warm pool.
    if first_heartbeat(worker, hook).await == HookState::Over {
        tracing::info!("Auto Scaling has no such hook open");
        return NoticeOutcome::Ignored;
    }

    let mut heartbeats = pin!(keep_alive(worker, hook));
    let outcome = tokio::select! {
        outcome = drain(worker, hook) => outcome,
        () = &mut heartbeats => {
            tracing::warn!("the hook has timed out, or was completed elsewhere; the drain goes on");
            return NoticeOutcome::NotDrained;
        }
    };
    if outcome != NoticeOutcome::Unclaimed {
        // Heartbeats go on while the completion is retried. One may be the first to see it succeed.
        tokio::select! {
            () = complete(worker, hook) => {}
            () = heartbeats => {}
        }
    }
    outcome
}

/// This is asked before any heartbeat, which would keep another's instance waiting.
async fn is_ours(worker: &NoticeWorker, hook: &TerminationHook) -> bool {
    let owns_group = worker.policy.owns_group(&hook.group);
    let mut retries = RetryPacer::default();
    loop {
        let answer = match worker.taint.nodes_of(&hook.instance).await {
            Ok(nodes) if nodes.is_empty() => Ok(owns_group),
            Ok(nodes) => worker.taint.would_drain(&nodes).await,
            Err(error) => Err(error),
        };
        match answer {
            Ok(is_ours) => return is_ours,
            Err(_) if owns_group => return true,
            Err(error) => retries.after_failure(error).await,
        }
    }
}

async fn first_heartbeat(worker: &NoticeWorker, hook: &TerminationHook) -> HookState {
    let mut retries = RetryPacer::default();
    loop {
        match worker.aws.record_heartbeat(hook).await {
            Ok(HookState::Unknown) => {
                tracing::warn!("{UNKNOWN_HOOK}");
                let is_recent = is_trusted(hook.time, Timestamp::now());
                return if is_recent {
                    HookState::Open
                } else {
                    HookState::Over
                };
            }
            Ok(state) => return state,
            Err(error) if is_trusted(hook.time, Timestamp::now()) => {
                tracing::warn!("{error}; the hook is recent, so it is taken to be open");
                return HookState::Open;
            }
            Err(error) => retries.after_failure(error).await,
        }
    }
}

/// Sends heartbeats, and returns when AWS says that the hook is over.
async fn keep_alive(worker: &NoticeWorker, hook: &TerminationHook) {
    let mut retries = RetryPacer::default();
    sleep(worker.policy.heartbeat_interval).await;
    loop {
        match worker.aws.record_heartbeat(hook).await {
            Ok(HookState::Over) => return,
            Ok(HookState::Open | HookState::Unknown) => {
                retries = RetryPacer::default();
                sleep(worker.policy.heartbeat_interval).await;
            }
            Err(error) => retries.after_failure(error).await,
        }
    }
}

async fn wait_for_join(worker: &NoticeWorker, hook: &TerminationHook) {
    while elapsed(hook.time, Timestamp::now()) < worker.policy.join_wait
        && worker.taint.wait_for_nodes(&hook.instance).await.is_empty()
    {
        sleep(JOIN_POLL).await;
    }
}

/// Returns only when the drain has ended, or the taint service declines the node.
async fn drain(worker: &NoticeWorker, hook: &TerminationHook) -> NoticeOutcome {
    if worker.policy.owns_group(&hook.group) {
        wait_for_join(worker, hook).await;
    }
    let mut retries = RetryPacer::default();
    loop {
        let nodes = worker.taint.wait_for_nodes(&hook.instance).await;
        let now = Timestamp::now();
        let request = worker.policy.hook_drain(hook, now);
        let follow_for = match request.deadline {
            Some(_) => LONGEST_FOLLOW,
            None => LONGEST_FOLLOW.min(elapsed(now, worker.policy.hook_hurries_at(hook))),
        };
        match worker.taint.drain(&nodes, &request, follow_for).await {
            Ok(FollowedDrain::Drained) => return NoticeOutcome::Drained,
            Ok(FollowedDrain::Failed) => return NoticeOutcome::NotDrained,
            Ok(FollowedDrain::NoNode) => return NoticeOutcome::NoNode,
            Ok(FollowedDrain::Declined) => return NoticeOutcome::Unclaimed,
            Ok(FollowedDrain::UnderWay) => retries = RetryPacer::default(),
            Ok(FollowedDrain::Cancelled) => {
                let problem = "the drain was cancelled, but the instance will still go";
                retries.after_failure(problem).await;
            }
            Err(error) => retries.after_failure(error).await,
        }
    }
}

async fn complete(worker: &NoticeWorker, hook: &TerminationHook) {
    let mut retries = RetryPacer::default();
    loop {
        match worker.aws.complete_hook(hook).await {
            Ok(HookState::Open) => return tracing::info!("completed the hook"),
            Ok(HookState::Over) => return tracing::info!("the hook was over already"),
            Ok(HookState::Unknown) => return tracing::warn!("{UNKNOWN_HOOK}"),
            Err(error) => retries.after_failure(error).await,
        }
    }
}
