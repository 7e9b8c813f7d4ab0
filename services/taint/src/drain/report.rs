//! What callers of Drain are told. Progress is read from the Node, so it needs no word from the drain itself.

use std::sync::Arc;

use farnode_kube::{is_older, pods, version};
use farnode_proto::taint::{DrainPhase, DrainPod, DrainResponse};
use farnode_server::text::one_line;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tonic::Status;

use super::{
    Drainer, count, left_pod, needs_flag,
    plan::{Drain, Eviction, Verdict},
    state::{LeftPod, Order, Phase, Record},
};
use crate::{grpc::api_status, nodes::Nodes};

type Responses = BoxStream<'static, Result<DrainResponse, Status>>;

/// A message, and as many of its pods as fit on a line.
pub fn with_pods(message: &str, pods: &[LeftPod]) -> String {
    let named = pods
        .iter()
        .map(|pod| format!("; {}/{}: {}", pod.namespace, pod.name, pod.state));
    one_line(&format!("{message}{}", named.collect::<String>()))
}

fn listed(pods: &[LeftPod]) -> Vec<DrainPod> {
    pods.iter()
        .cloned()
        .map(
            |LeftPod {
                 namespace,
                 name,
                 state,
             }| DrainPod {
                namespace,
                name,
                state,
            },
        )
        .collect()
}

/// Streams the node's drain, from this state of it on, until the drain ends.
pub fn follow(nodes: Arc<Nodes>, from: Node) -> Responses {
    let name = from.name_any();
    let mut changes = nodes.changes();
    changes.mark_changed();
    let records = stream::unfold((changes, Arc::new(from)), move |(mut changes, known)| {
        let nodes = nodes.clone();
        async move {
            changes.changed().await.ok()?;
            let cached = nodes.get(&known.name_any());
            // The cache may just not have it yet.
            let deleted = cached.is_none()
                && nodes
                    .live(&known.name_any())
                    .await
                    .is_err_and(|error| error.is(404));
            let node = cached
                .filter(|cached| !is_older(version(cached), version(&known)))
                .unwrap_or(known);
            let record = match Record::read(&node) {
                _ if deleted => Err(Status::not_found("the node was deleted")),
                record => record.ok_or_else(|| {
                    Status::aborted("the node has no drain; if it had one, that was cancelled")
                }),
            };
            Some((record, (changes, node)))
        }
    });
    let responses = stream::unfold(
        (records.boxed(), None::<Record>),
        move |(mut records, last)| {
            let node = name.clone();
            async move {
                if let Some(last) = last.as_ref().filter(|last| last.has_ended()) {
                    // tonic ends the stream at its first error.
                    return Some((Err(failure(last)?), (records, None)));
                }
                let record = loop {
                    match records.next().await? {
                        Ok(record) if Some(&record) == last.as_ref() => {}
                        Ok(record) => break record,
                        Err(status) => return Some((Err(status), (records, last))),
                    }
                };
                let (phase, pods) = (DrainPhase::from(record.phase).into(), listed(&record.pods));
                let response = DrainResponse {
                    node,
                    phase,
                    message: record.message.clone(),
                    gone: record.gone,
                    left: record.left,
                    pods,
                };
                Some((Ok(response), (records, Some(record))))
            }
        },
    );
    responses.boxed()
}

fn failure(record: &Record) -> Option<Status> {
    let code = if record.timed_out {
        tonic::Code::DeadlineExceeded
    } else {
        tonic::Code::FailedPrecondition
    };
    (record.phase == Phase::Failed)
        .then(|| Status::new(code, with_pods(&record.message, &record.pods)))
}

/// Says what a drain would do now. The API server judges the budgets, in a dry run of its own.
pub async fn dry_run(drainer: &Drainer, node: &str, order: &Order) -> Result<Responses, Status> {
    let (pods, now) = (
        drainer.evictor.pods_on(node).await.map_err(api_status)?,
        Timestamp::now(),
    );
    let (mut all, mut refused, mut left) = (Vec::new(), Vec::new(), 0);
    let mut owners = std::collections::HashSet::new();
    for (pod, verdict) in (Drain {
        order,
        ordered_at: now,
    })
    .judge(&pods, now)
    {
        let state = match (drainer.attempt(pod, verdict.clone(), true).await, &verdict) {
            (
                Ok(()),
                Verdict::Evict(Eviction {
                    grace: Some(grace), ..
                }),
            ) => {
                format!("would be evicted, with {grace}s of grace")
            }
            (
                Ok(()),
                Verdict::Evict(Eviction {
                    mind_replicas: true,
                    ..
                }),
            ) if pods::controller(&pod.metadata)
                .is_some_and(|owner| !owners.insert(&owner.uid)) =>
            {
                "would be evicted, as far as its workload can spare it".to_owned()
            }
            (Ok(()), _) => "would be evicted".to_owned(),
            (Err(why), Verdict::Evict(_) | Verdict::Wait(_)) => format!("would wait: {why}"),
            (Err(why), _) => why,
        };
        all.push(left_pod(pod, &state));
        refused.extend(matches!(verdict, Verdict::Refuse(_)).then(|| left_pod(pod, &state)));
        left += u32::from(!matches!(verdict, Verdict::Skip(_)));
    }
    let message = format!("dry run: {} to evict", count(left as usize, "pod"));
    let response = DrainResponse {
        node: node.to_owned(),
        message,
        left,
        pods: listed(&all),
        ..Default::default()
    };
    let refusal = needs_flag(&refused);
    let refusal = (!refused.is_empty())
        .then(|| Err(Status::failed_precondition(with_pods(&refusal, &refused))));
    Ok(stream::iter([Ok(response)].into_iter().chain(refusal)).boxed())
}
