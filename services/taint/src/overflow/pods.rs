//! What overflow keeps of the three sorts of pod that it looks at.

use std::{collections::BTreeMap, time::Duration};

use farnode_core::{digest, duration::later};
use farnode_kube::reflector::Via;
use farnode_pod::fields::{FieldUsage, all_paths};
use farnode_rules::{
    decode::decode,
    pods,
    references::items,
    resources::{self, Amounts},
    volumes::{TypedVolume, type_name},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use serde_json::Value;

use super::{
    claims::claims_of,
    grant::{OverflowGrant, has_our_cost},
};

/// How long a busy scheduler may take to come to a granted pod.
const SCHEDULER_PATIENCE: Duration = Duration::from_secs(300);

/// A pod for which the scheduler has found no node, and which may overflow.
pub struct WaitingPod {
    /// Without its status.
    pub pod: Pod,
    pub requests: Amounts,
    pub grant: Option<OverflowGrant>,
    /// The type of each of its volumes.
    volume_types: Vec<String>,
    /// The paths of the fields that it sets.
    pub fields: Vec<&'static str>,
    /// A digest of the scheduler's latest message about it.
    pub verdict: String,
    /// That message is known to be about an earlier spec. Kubernetes 1.34 and later say so.
    is_verdict_outdated: bool,
    pub history: WaitHistory,
}

/// What is remembered of a waiting pod from one version of it to the next.
pub struct WaitHistory {
    /// When its wait began.
    pub since: Timestamp,
    /// How often sending its grant has failed.
    pub failures: u32,
    /// The version for which that last failed, and until when that version is left alone.
    pub paused: Option<(String, Timestamp)>,
    /// Why it stays at home, as its latest Event has it, and the time of that.
    pub announced: Option<(String, Timestamp)>,
}

impl WaitingPod {
    /// `None` for a pod that overflow leaves alone.
    pub fn read(json: &str, via: Via, now: Timestamp) -> Option<Self> {
        let mut pod: Pod = decode(json).ok()?;
        let unschedulable = pods::unschedulable(&pod)?.clone();
        let is_left_alone = pod.metadata.deletion_timestamp.is_some()
            || pods::is_terminal(pod.status.as_ref())
            || pods::is_of_daemon_set(&pod.metadata)
            || pods::refuses_overflow(&pod.metadata);
        if is_left_alone {
            return None;
        }
        pod.status = None;

        // The condition's time may be that of a scheduling gate, so it serves only where the start
        // was not seen. It is cut to whole seconds, and the wait must not end early.
        let since = match unschedulable.last_transition_time {
            Some(at) if via == Via::List => later(at.0, Duration::from_secs(1)).min(now),
            _ => now,
        };
        let manifest: Value = serde_json::from_str(json).ok()?;
        let usage = FieldUsage::of_pod(&manifest["spec"]);
        let volumes = items(&manifest["spec"]["volumes"]);
        Some(Self {
            requests: resources::requests(pod.spec.as_ref()?),
            grant: OverflowGrant::read(&pod),
            volume_types: volumes.map(|volume| type_name(volume).to_owned()).collect(),
            fields: all_paths().filter(|path| usage.sets(path)).collect(),
            is_verdict_outdated: (unschedulable.observed_generation)
                .is_some_and(|observed| Some(observed) < pod.metadata.generation),
            verdict: digest(unschedulable.message.unwrap_or_default()),
            history: WaitHistory {
                since,
                failures: 0,
                paused: None,
                announced: None,
            },
            pod,
        })
    }

    pub fn uid(&self) -> &str {
        self.pod.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn version(&self) -> &str {
        let version = self.pod.metadata.resource_version.as_deref();
        version.unwrap_or_default()
    }

    /// If the scheduler has not tried the pod since its latest grant, how long that is waited for.
    /// Its message counts the nodes with each obstacle, so a new toleration changes it.
    pub fn awaits_scheduler_until(&self) -> Option<Timestamp> {
        let grant = self.grant.as_ref()?;
        let is_untried = grant.verdict == self.verdict || self.is_verdict_outdated;
        is_untried.then(|| later(grant.at, SCHEDULER_PATIENCE))
    }

    pub fn priority(&self) -> i32 {
        let spec = self.pod.spec.as_ref();
        spec.and_then(|spec| spec.priority).unwrap_or_default()
    }

    pub fn volumes<'a>(&'a self, spec: &'a PodSpec) -> Vec<TypedVolume<'a>> {
        let volumes = spec.volumes.iter().flatten().zip(&self.volume_types);
        let typed = volumes.map(|(spec, type_name)| TypedVolume {
            spec,
            type_name,
            is_used: true,
        });
        typed.collect()
    }
}

/// A pod that has a grant.
#[derive(PartialEq)]
pub struct GrantedPod {
    pub namespace: String,
    pub name: String,
    pub grant: OverflowGrant,
    pub has_our_cost: bool,
    pub node: Option<String>,
    /// What it counts for. Once it has ended, that is nothing.
    pub requests: Amounts,
    /// When its provider handed it back, or refused it.
    pub returned_at: Option<Timestamp>,
    /// Its provider has said that it has no room for it now.
    pub finds_provider_full: bool,
    /// It stays Pending at a provider that has refused it, and a controller would replace it.
    pub is_stranded: bool,
    /// The UID of its ReplicaSet, if the pod could be moved home.
    pub movable_in: Option<String>,
}

impl GrantedPod {
    pub fn read(pod: &Pod) -> Option<Self> {
        let grant = OverflowGrant::read(pod)?;
        Some(Self {
            namespace: pod.namespace()?,
            name: pod.name_any(),
            has_our_cost: has_our_cost(pod, &grant),
            grant,
            node: pods::node_name(pod).map(str::to_owned),
            requests: live_requests(pod),
            returned_at: returned_at(pod),
            finds_provider_full: waits_for(pod, "ProviderFull"),
            is_stranded: is_refused(pod)
                && pods::controller(&pod.metadata).is_some()
                && pod.metadata.deletion_timestamp.is_none(),
            movable_in: movable_in(pod),
        })
    }
}

/// What the pod takes of a node, and of its namespace's limit.
pub fn live_requests(pod: &Pod) -> Amounts {
    match &pod.spec {
        Some(spec) if !pods::is_terminal(pod.status.as_ref()) => resources::requests(spec),
        _ => Amounts::new(),
    }
}

fn has_run(pod: &Pod) -> bool {
    pods::container_statuses(pod).any(|container| {
        let mut states = container.state.iter().chain(&container.last_state);
        states.any(|state| {
            let ended = state.terminated.as_ref();
            state.running.is_some() || ended.is_some_and(|ended| ended.started_at.is_some())
        })
    })
}

fn waits_for(pod: &Pod, reason: &str) -> bool {
    let mut reasons = pods::container_statuses(pod).filter_map(|container| {
        let waiting = container.state.as_ref()?.waiting.as_ref()?;
        waiting.reason.as_deref()
    });
    reasons.any(|given| given == reason) && !pods::is_terminal(pod.status.as_ref()) && !has_run(pod)
}

/// Whether the pod is Pending for good. sync does not fail a refused pod that restarts always.
fn is_refused(pod: &Pod) -> bool {
    waits_for(pod, "ProviderRefused") || waits_for(pod, "ProviderUnsupported")
}

/// When the pod was refused, or failed without having run.
fn returned_at(pod: &Pod) -> Option<Timestamp> {
    let status = pod.status.as_ref()?;
    let has_failed_unrun = match status.reason.as_deref() {
        // The cluster provider's, for a pod that its controller may be deleting already.
        Some("RemoteUnschedulable") => true,
        // These are the pod's own doing.
        Some("DeadlineExceeded" | "PodTooLarge") => false,
        _ => {
            status.phase.as_deref() == Some("Failed")
                && pod.metadata.deletion_timestamp.is_none()
                && !has_run(pod)
        }
    };
    if !has_failed_unrun && !is_refused(pod) {
        return None;
    }
    let conditions = status.conditions.iter().flatten();
    let changes = conditions.filter_map(|condition| condition.last_transition_time.as_ref());
    changes.map(|at| at.0).max()
}

/// The UID of the ReplicaSet of a ready pod that has no storage to leave behind.
pub fn movable_in(pod: &Pod) -> Option<String> {
    let owner = pods::controller(&pod.metadata)?;
    let is_movable = owner.api_version == "apps/v1"
        && owner.kind == "ReplicaSet"
        && pods::is_ready(pod)
        && pod.metadata.deletion_timestamp.is_none()
        && claims_of(pod).is_empty()
        && !pods::refuses_overflow(&pod.metadata);
    is_movable.then(|| owner.uid.clone())
}

/// Any pod on one of the providers' nodes that has not ended.
#[derive(PartialEq)]
pub struct ResidentPod {
    pub uid: String,
    pub node: String,
    pub requests: Amounts,
    pub labels: BTreeMap<String, String>,
}

impl ResidentPod {
    pub fn read(json: &str) -> Option<Self> {
        let pod: Pod = decode(json).ok()?;
        if pods::is_terminal(pod.status.as_ref()) {
            return None;
        }
        Some(Self {
            uid: pod.uid()?,
            node: pods::node_name(&pod)?.to_owned(),
            requests: live_requests(&pod),
            labels: pod.metadata.labels.unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn replica(spec: Value, status: Value) -> Pod {
        let owner = json!({
            "apiVersion": "apps/v1",
            "kind": "ReplicaSet",
            "name": "r",
            "uid": "r",
            "controller": true,
        });
        let pod = json!({"metadata": {"ownerReferences": [owner]}, "spec": spec, "status": status});
        let mut pod: Pod = serde_json::from_value(pod).unwrap();
        let ready = json!({
            "type": "Ready",
            "status": "True",
            "lastTransitionTime": Timestamp::UNIX_EPOCH,
        });
        let conditions = &mut pod.status.get_or_insert_default().conditions;
        *conditions = serde_json::from_value(json!([ready])).unwrap();
        pod
    }

    #[test]
    fn only_a_pod_that_its_provider_never_ran_counts_against_that() {
        let container = |state: Value| json!([{"name": "c", "state": state}]);
        let waiting = |reason| container(json!({"waiting": {"reason": reason}}));
        let crashed = json!({"terminated": {"exitCode": 1, "startedAt": Timestamp::UNIX_EPOCH}});
        for (status, counts) in [
            (
                json!({"phase": "Failed", "reason": "RemoteUnschedulable"}),
                true,
            ),
            (json!({"phase": "Failed", "reason": "OutOfcpu"}), true),
            (
                json!({"containerStatuses": waiting("ProviderRefused")}),
                true,
            ),
            (json!({"containerStatuses": waiting("PodTooLarge")}), false),
            (json!({"containerStatuses": waiting("ErrImagePull")}), false),
            (
                json!({"phase": "Failed", "reason": "DeadlineExceeded"}),
                false,
            ),
            (json!({"phase": "Failed", "reason": "PodTooLarge"}), false),
            (
                json!({"phase": "Failed", "containerStatuses": container(crashed)}),
                false,
            ),
        ] {
            let pod = replica(json!({}), status.clone());
            assert_eq!(returned_at(&pod).is_some(), counts, "{status}");
        }
    }

    #[test]
    fn a_replica_with_a_claim_does_not_move() {
        assert!(movable_in(&replica(json!({}), json!({}))).is_some());
        for volume in [
            json!({"name": "v", "persistentVolumeClaim": {"claimName": "c"}}),
            json!({"name": "v", "ephemeral": {}}),
        ] {
            assert!(movable_in(&replica(json!({"volumes": [volume]}), json!({}))).is_none());
        }
    }
}
