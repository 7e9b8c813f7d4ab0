//! Carries out an Auto Scaling hook: heartbeats, a drain, and then the hook's completion.

use std::time::Duration;

use farnode_core::text::one_line;
use jiff::Timestamp;
use tokio::time::sleep;

use crate::{
    aws::HookState,
    notice::TerminationHook,
    plan::{elapsed, is_trusted},
    taint::{DrainEnding, LONGEST_FOLLOW},
    worker::{NoticeOutcome, NoticeWorker, RetryPacer},
};

/// How often a hook looks for a Node that may be joining.
const JOIN_POLL: Duration = Duration::from_secs(1);

/// Returns once the hook is completed, or is found to be over or not ours. Failures are retried.
#[tracing::instrument(name = "hook", skip_all, fields(
    instance = %hook.instance,
    group = one_line(&hook.group),
))]
pub async fn carry_out(worker: &NoticeWorker, hook: &TerminationHook) -> NoticeOutcome {
    let owns_group = worker.policy.owns_group(&hook.group);
    if !owns_group && worker.taint.wait_for_nodes(&hook.instance).await.is_empty() {
        return NoticeOutcome::Unclaimed;
    }
    // A late copy of a hook must not drain an instance that is back in service from a warm pool.
    if first_heartbeat(worker, hook).await == HookState::Over {
        return NoticeOutcome::Ignored;
    }

    let drain_and_complete = async {
        if owns_group {
            wait_for_join(worker, hook).await;
        }
        let outcome = drain(worker, hook).await;
        if outcome != NoticeOutcome::Unclaimed {
            complete(worker, hook).await;
        }
        outcome
    };
    tokio::select! {
        outcome = drain_and_complete => outcome,
        () = keep_alive(worker, hook) => {
            tracing::warn!("the hook has timed out, or was completed elsewhere; the drain goes on");
            NoticeOutcome::NotDrained
        }
    }
}

async fn first_heartbeat(worker: &NoticeWorker, hook: &TerminationHook) -> HookState {
    let mut retries = RetryPacer::default();
    loop {
        match worker.aws.record_heartbeat(hook).await {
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
            Ok(HookState::Open) => {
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
            Ok(DrainEnding::Drained) => return NoticeOutcome::Drained,
            Ok(DrainEnding::Failed) => return NoticeOutcome::NotDrained,
            Ok(DrainEnding::NoNode) => return NoticeOutcome::NoNode,
            Ok(DrainEnding::Declined) => return NoticeOutcome::Unclaimed,
            Ok(DrainEnding::UnderWay) => retries = RetryPacer::default(),
            Ok(DrainEnding::Cancelled) => {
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
            Err(error) => retries.after_failure(error).await,
        }
    }
}
