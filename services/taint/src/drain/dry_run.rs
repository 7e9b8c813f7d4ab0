//! Says what a drain would do now. The API server judges the budgets, in a dry run of its own.

use farnode_kube::ApiError;
use farnode_proto::taint::DrainResponse;
use jiff::Timestamp;
use tonic::Status;

use super::{
    messages::{count, needs_flag, with_pods},
    order::DrainOrder,
    pass::{EvictionPass, PassOutcome, refusal_allowance},
    plan::{DrainPlanner, DrainVerdict, PlannedEviction},
    record::LeftPod,
    refusals::RefusalHistory,
};
use crate::eviction::{EvictionMode, Evictor};

/// Returns what the caller is sent: a response that lists every pod, and then an error if the drain
/// would fail for lack of a flag.
pub async fn dry_run(
    evictor: &Evictor,
    node: &str,
    order: &DrainOrder,
) -> Result<Vec<Result<DrainResponse, Status>>, ApiError> {
    let pods = evictor.pods_on(node).await?;
    let now = Timestamp::now();
    let planner = DrainPlanner {
        order,
        ordered_at: now,
    };

    let verdicts = planner.judge(&pods, now);
    let pass = EvictionPass {
        evictor,
        allowance: &refusal_allowance(),
        mode: EvictionMode::DryRun,
        is_wanted: &|| true,
    };
    let outcomes = pass.run(&verdicts, &mut RefusalHistory::default()).await;

    let mut listed = Vec::new();
    let mut refused = Vec::new();
    let mut to_evict: u32 = 0;
    for ((pod, verdict), outcome) in verdicts.iter().zip(&outcomes) {
        let entry = LeftPod::new(pod, &describe(verdict, outcome));
        listed.push(entry.to_proto());
        if !matches!(verdict, DrainVerdict::Skip(_)) {
            to_evict += 1;
        }
        if matches!(verdict, DrainVerdict::Refuse(_)) {
            refused.push(entry);
        }
    }

    let mut responses = vec![Ok(DrainResponse {
        node: node.to_owned(),
        message: format!("dry run: {} to evict", count(to_evict as usize, "pod")),
        left: to_evict,
        pods: listed,
        ..Default::default()
    })];
    if !refused.is_empty() {
        let message = with_pods(&needs_flag(&refused), &refused);
        responses.push(Err(Status::failed_precondition(message)));
    }
    Ok(responses)
}

fn describe(verdict: &DrainVerdict, outcome: &PassOutcome) -> String {
    match (verdict, outcome) {
        (DrainVerdict::Skip(kind), _) => format!("skipped: {kind}"),
        (DrainVerdict::Refuse(why), _) => (*why).to_owned(),
        (_, PassOutcome::Stays(why)) => format!("would wait: {why}"),
        (_, PassOutcome::Behind(_)) => {
            "would be evicted, as far as its workload can spare it".to_owned()
        }
        (
            DrainVerdict::Evict(PlannedEviction {
                grace_seconds: Some(grace),
                ..
            }),
            _,
        ) => {
            format!("would be evicted, with {grace}s of grace")
        }
        (_, PassOutcome::Evicted) => "would be evicted".to_owned(),
    }
}
