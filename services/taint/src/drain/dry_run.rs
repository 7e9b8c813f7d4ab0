//! Says what a drain would do now. The API server judges the budgets, in a dry run of its own.

use std::collections::HashSet;

use farnode_kube::ApiError;
use farnode_proto::taint::DrainResponse;
use farnode_rules::pods;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tonic::Status;

use super::{
    evict::{EvictionMode, Evictor},
    messages::{count, needs_flag, with_pods},
    order::DrainOrder,
    plan::{DrainPlanner, DrainVerdict, PlannedEviction},
    record::LeftPod,
};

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

    let mut listed = Vec::new();
    let mut refused = Vec::new();
    let mut to_evict: u32 = 0;
    let mut controllers = HashSet::new();
    for (pod, verdict) in planner.judge(&pods, now) {
        let state = match &verdict {
            DrainVerdict::Skip(kind) => format!("skipped: {kind}"),
            DrainVerdict::Refuse(why) => why.to_string(),
            DrainVerdict::Wait(why) => format!("would wait: {why}"),
            DrainVerdict::Evict(eviction) => {
                match evictor.evict(pod, *eviction, EvictionMode::DryRun).await {
                    Ok(()) => describe(pod, eviction, &mut controllers),
                    Err(why) => format!("would wait: {why}"),
                }
            }
        };

        let entry = LeftPod::new(pod, &state);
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

/// Describes an eviction that would succeed now. `controllers` holds the UIDs of those that would
/// have lost a replica already, which a real drain would have to wait for.
fn describe<'p>(
    pod: &'p Pod,
    eviction: &PlannedEviction,
    controllers: &mut HashSet<&'p str>,
) -> String {
    if let Some(grace) = eviction.grace_seconds {
        return format!("would be evicted, with {grace}s of grace");
    }
    if eviction.needs_all_replicas
        && let Some(controller) = pods::controller(&pod.metadata)
    {
        let is_first_replica = controllers.insert(&controller.uid);
        if !is_first_replica {
            return "would be evicted, as far as its workload can spare it".to_owned();
        }
    }
    "would be evicted".to_owned()
}
