//! Carries out the notices that are no hooks: spot warnings, state changes and maintenance.

use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::Instant;

use crate::{
    notice::InstanceEvent,
    plan::{Ec2Report, EventAction, NoticeSource},
    retry::RetryPacer,
    taint::{FollowedDrain, LONGEST_FOLLOW, TaintCallError},
    worker::{NoticeOutcome, NoticeWorker},
};

/// How many instances of one notice are worked on at once.
const CONCURRENT_INSTANCES: usize = 50;

/// A budget can block a drain with no deadline for ever. After this long the message is let go, so
/// that it does not take the place of others. The request stays on the Node, and the drain goes on.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// Returns once each instance's drain has ended, or is found to be needless. Failures are retried.
pub async fn carry_out(worker: &NoticeWorker, events: &[InstanceEvent]) -> NoticeOutcome {
    let give_up_at = Instant::now() + LONGEST_WAIT;
    let outcomes: Vec<_> = stream::iter(events.to_vec())
        .map(|event| carry_out_one(worker, event, give_up_at))
        .buffer_unordered(CONCURRENT_INSTANCES)
        .collect()
        .await;
    outcomes.into_iter().max().unwrap_or(NoticeOutcome::Ignored)
}

#[tracing::instrument(name = "event", skip_all, fields(instance = %event.instance))]
async fn carry_out_one(
    worker: &NoticeWorker,
    event: InstanceEvent,
    give_up_at: Instant,
) -> NoticeOutcome {
    let mut retries = RetryPacer::default();
    loop {
        match attempt(worker, &event, give_up_at).await {
            Ok(Some(outcome)) => return outcome,
            Ok(None) => retries.pause().await,
            Err(error) => retries.after_failure(error).await,
        }
    }
}

/// Looks at the instance afresh, and acts. `None` asks for another attempt.
async fn attempt(
    worker: &NoticeWorker,
    event: &InstanceEvent,
    give_up_at: Instant,
) -> Result<Option<NoticeOutcome>, TaintCallError> {
    let nodes = worker.taint.nodes_of(&event.instance).await?;
    if nodes.is_empty() {
        return Ok(Some(NoticeOutcome::Unclaimed));
    }
    let ec2 = worker.aws.describe_instance(&event.instance).await;
    let ec2 = ec2.unwrap_or_else(|error| {
        tracing::warn!("{error}; only a recent notice is acted on without it");
        Ec2Report::Unavailable
    });

    let request = match worker.policy.event_action(event, ec2, Timestamp::now()) {
        EventAction::Drain(request) => request,
        EventAction::Withdraw(sources) => {
            worker.taint.withdraw(&nodes, sources).await?;
            return Ok(Some(NoticeOutcome::Withdrawn));
        }
        EventAction::Ignore => return Ok(Some(NoticeOutcome::Ignored)),
        EventAction::Wait => return Ok(None),
    };

    let ending = worker.taint.drain(&nodes, &request, LONGEST_FOLLOW).await?;
    if request.source == NoticeSource::State {
        // With only this request left, the instance's next start opens the node again.
        let nodes = worker.taint.nodes_of(&event.instance).await?;
        worker
            .taint
            .withdraw(&nodes, NoticeSource::WARNINGS)
            .await?;
    }
    Ok(match ending {
        FollowedDrain::Drained => Some(NoticeOutcome::Drained),
        FollowedDrain::NoNode => Some(NoticeOutcome::NoNode),
        FollowedDrain::Declined => Some(NoticeOutcome::Unclaimed),
        FollowedDrain::UnderWay if Instant::now() < give_up_at => None,
        // A spot instance goes whatever the operator wants, while maintenance can be put off.
        FollowedDrain::Cancelled if request.source == NoticeSource::Spot => None,
        FollowedDrain::UnderWay | FollowedDrain::Cancelled | FollowedDrain::Failed => {
            Some(NoticeOutcome::NotDrained)
        }
    })
}
