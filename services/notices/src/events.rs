//! Carries out the notices that are no hooks: spot warnings, state changes and maintenance.

use std::time::Duration;

use farnode_proto::taint::{DrainPhase, Node};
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
    let mut has_asked = None;
    loop {
        match attempt(worker, &event, has_asked).await {
            Ok(EventProgress::Done(outcome)) => return outcome,
            Ok(EventProgress::UnderWay(_)) if Instant::now() >= give_up_at => {
                return NoticeOutcome::NotDrained;
            }
            Ok(EventProgress::UnderWay(source)) => has_asked = Some(source),
            Ok(EventProgress::Again) => retries.pause().await,
            Err(error) => retries.after_failure(error).await,
        }
    }
}

enum EventProgress {
    Done(NoticeOutcome),
    /// This source has its request on the Node, and the drain goes on.
    UnderWay(NoticeSource),
    Again,
}

/// Looks at the instance afresh, and acts. `has_asked` is the source of an earlier attempt's
/// request.
async fn attempt(
    worker: &NoticeWorker,
    event: &InstanceEvent,
    has_asked: Option<NoticeSource>,
) -> Result<EventProgress, TaintCallError> {
    let nodes = worker.taint.nodes_of(&event.instance).await?;
    if nodes.is_empty() {
        return Ok(EventProgress::Done(NoticeOutcome::Unclaimed));
    }
    let ec2 = worker.aws.describe_instance(&event.instance).await;
    let ec2 = ec2.unwrap_or_else(|error| {
        tracing::warn!("{error}; only a recent notice is acted on without it");
        Ec2Report::Unavailable
    });

    let is_ready = nodes.iter().any(|node| node.ready);
    let request = match worker
        .policy
        .event_action(event, ec2, is_ready, Timestamp::now())
    {
        EventAction::Drain(request) => request,
        EventAction::Withdraw(sources) => {
            worker.taint.withdraw(&nodes, sources, &event.tag).await?;
            return Ok(EventProgress::Done(NoticeOutcome::Withdrawn));
        }
        EventAction::Ignore => return Ok(EventProgress::Done(NoticeOutcome::Ignored)),
        EventAction::Wait => return Ok(EventProgress::Again),
    };

    // A spot instance goes whatever the operator wants, while maintenance can be put off.
    let insists = request.source == NoticeSource::Spot;
    let was_cancelled = has_asked == Some(request.source)
        && nodes
            .iter()
            .all(|node| lacks_request(node, &request.source_name()));
    if was_cancelled && !insists {
        return Ok(EventProgress::Done(NoticeOutcome::NotDrained));
    }

    let ending = worker.taint.drain(&nodes, &request, LONGEST_FOLLOW).await?;
    if request.source == NoticeSource::State {
        // With only this request left, the instance's next start opens the node again.
        let nodes = worker.taint.nodes_of(&event.instance).await?;
        worker
            .taint
            .withdraw(&nodes, NoticeSource::WARNINGS, "")
            .await?;
    }
    Ok(match ending {
        FollowedDrain::Drained => EventProgress::Done(NoticeOutcome::Drained),
        FollowedDrain::NoNode => EventProgress::Done(NoticeOutcome::NoNode),
        FollowedDrain::Declined => EventProgress::Done(NoticeOutcome::Unclaimed),
        FollowedDrain::UnderWay => EventProgress::UnderWay(request.source),
        FollowedDrain::Cancelled if insists => EventProgress::Again,
        FollowedDrain::Cancelled | FollowedDrain::Failed => {
            EventProgress::Done(NoticeOutcome::NotDrained)
        }
    })
}

/// A taint service of the first release lists no sources, so any drain of its may be ours.
fn lacks_request(node: &Node, source: &str) -> bool {
    if node.drain_sources.is_empty() {
        return node.drain_phase() == DrainPhase::Unspecified;
    }
    !node.drain_sources.iter().any(|name| name == source)
}
