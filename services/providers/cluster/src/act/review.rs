//! Looks at a pod after each change to it: finds out why it has vanished, has it sent again if its
//! copy lacks something, hands it back if it finds no place, and ends what outlasts it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use farnode_kube::{ApiError, queue::Next};
use farnode_provider_kit::Ledger;
use farnode_rules::{
    pods::is_terminal,
    raw::RawObject,
    resources::{self, Amounts},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::settle::UncertainPodSettler;
use crate::{
    index::{
        objects::RemoteObjectIndex,
        pods::RemotePodIndex,
        pool::RemotePoolIndex,
        work::{RemoteWorkItem, RemoteWorkQueue},
    },
    remote::{api::RemoteApi, kind::RemoteKind},
    translate::{
        gate,
        hand_back::UnplacedPod,
        leftovers,
        origin::{CopyOrigin, MARK_PREFIX, RemoteName},
        record::OriginRecord,
        seal::SealedObject,
        status::{CopyPresence, DeletionIntent, scheduling_message, typed_pod},
    },
};

/// How often a pod without a place is compared with the remote's nodes.
const UNPLACED_RECHECK: Duration = Duration::from_secs(2);

/// How soon sync is asked again for a pod that it has not sent.
const RESEND_RECHECK: Duration = Duration::from_secs(5);

pub struct RemotePodReviewer {
    pub api: Arc<RemoteApi>,
    pub origin: Arc<CopyOrigin>,
    pub ledger: Ledger,
    pub pods: Arc<RemotePodIndex>,
    pub objects: Arc<RemoteObjectIndex>,
    pub pool: Arc<RemotePoolIndex>,
    pub work_queue: Arc<RemoteWorkQueue>,
    pub settler: UncertainPodSettler,
}

enum HandBackDecision {
    /// The pod has a node, or it is being stopped.
    NotNeeded,
    DueIn(Duration),
    Due,
}

impl RemotePodReviewer {
    /// Returns when to look at the pod again, if it does not change before then.
    pub async fn review(&self, uid: &str) -> Result<Next, ApiError> {
        let name = self
            .pods
            .table()
            .get(uid)
            .map(|tracked| tracked.name.clone());
        let Some(name) = name else {
            self.settler.settle(uid).await?;
            return Ok(Next::Rest);
        };
        self.explain_if_vanished(uid).await?;

        let unfinished = self.unfinished_copy(&name);
        let may_run = self.pods.table().may_run(uid);
        if may_run && let Some((raw, pod)) = &unfinished {
            let record = OriginRecord::of(pod);
            self.check_secrets(uid, &name.namespace, &record);
            // A gated pod waits for sync, however long that takes, and not for a place.
            if gate::id(pod).is_some() {
                return Ok(Next::Rest);
            }
            self.end_leftovers(raw, pod, &record).await?;
            let next = self.hand_back_if_due(uid, raw, pod, &record).await?;
            return Ok(match (next, self.resend_if_due(uid)) {
                (Next::After(wait), Some(until_resend)) => Next::After(wait.min(until_resend)),
                (Next::Rest, Some(until_resend)) => Next::After(until_resend),
                (next, _) => next,
            });
        }

        self.set_credit(uid, None);
        if !may_run {
            self.work_queue
                .add(RemoteWorkItem::SweepNamespace(name.namespace));
        }
        // A create that was long on its way must not run a pod that has been reported as ended.
        if let Some((raw, pod)) = &unfinished
            && pod.metadata.deletion_timestamp.is_none()
        {
            self.api.delete(RemoteKind::Pod, raw, None).await?;
        }
        Ok(Next::Rest)
    }

    fn unfinished_copy(&self, name: &RemoteName) -> Option<(Arc<RawObject>, Pod)> {
        let raw = self.pods.get(name)?;
        let pod = typed_pod(&raw);
        if is_terminal(pod.status.as_ref()) {
            None
        } else {
            Some((raw, pod))
        }
    }

    /// A pod that left the watch unexplained has either been deleted, which is then reported, or
    /// lost our labels, which are then put back.
    async fn explain_if_vanished(&self, uid: &str) -> Result<(), ApiError> {
        let vanished = self
            .pods
            .table()
            .get(uid)
            .and_then(|tracked| tracked.vanished.clone());
        let Some(last) = vanished else {
            return Ok(());
        };
        let live = self
            .api
            .get(RemoteKind::Pod, &RemoteName::of(&last))
            .await?;

        if let Some(live) = live.filter(|live| live.uid == last.uid) {
            let marks: BTreeMap<_, _> = last
                .labels
                .iter()
                .filter(|(key, _)| key.starts_with(MARK_PREFIX))
                .collect();
            let patch = json!({"metadata": {"labels": marks}});
            let relabelled = self.api.patch(RemoteKind::Pod, &live, patch).await?;
            self.pods.put(relabelled);
        } else if let Some(tracked) = self.pods.table().get_mut(uid) {
            tracked.vanished = None;
            tracked.report(&typed_pod(&last), CopyPresence::Gone);
        }
        Ok(())
    }

    /// We keep no tokens, so if a Secret of the pod's is missing or changed, only sync can restore
    /// it.
    fn check_secrets(&self, uid: &str, namespace: &str, record: &OriginRecord) {
        let Some(pod) = &record.pod else { return };
        let is_intact = |name: String| {
            let secret = self
                .objects
                .get(RemoteKind::SECRET, &RemoteName::new(namespace, name));
            secret.is_some_and(|secret| SealedObject::of(&secret).is_intact())
        };
        let lacks_tokens = pod.has_tokens && !is_intact(self.origin.token_secret_name(uid));
        let lacks_variables =
            pod.has_variables && !is_intact(self.origin.variable_secret_name(uid));
        if lacks_tokens || lacks_variables {
            self.ask_for_resend(uid);
        }
    }

    /// For a copy that lacks a part of its revision: returns when to look at it again.
    fn resend_if_due(&self, uid: &str) -> Option<Duration> {
        let due = self.pods.table().get(uid)?.resend?.due;
        if let Ok(wait) = Timestamp::now().duration_until(due).try_into() {
            return Some(wait);
        }
        self.ask_for_resend(uid);
        Some(RESEND_RECHECK)
    }

    /// Reporting no digest has sync send the pod again.
    fn ask_for_resend(&self, uid: &str) {
        let Some(reporter) = self.ledger.pod(uid) else {
            return;
        };
        reporter.report(|status| {
            if let Some(revision) = &mut status.revision {
                revision.digest.clear();
            }
        });
    }

    async fn end_leftovers(
        &self,
        raw: &RawObject,
        pod: &Pod,
        record: &OriginRecord,
    ) -> Result<(), ApiError> {
        if let Some(from_home) = &record.pod
            && leftovers::keep_running(pod, &from_home.images)
            && !leftovers::are_being_ended(pod)
        {
            let patch = leftovers::ending_patch();
            let patched = self.api.patch(RemoteKind::Pod, raw, patch).await?;
            self.pods.put(patched);
        }
        Ok(())
    }

    fn set_credit(&self, uid: &str, credit: Option<Amounts>) {
        if let Some(tracked) = self.pods.table().get_mut(uid)
            && tracked.credit != credit
        {
            tracked.credit = credit;
            self.pool.mark_capacity_changed();
        }
    }

    async fn hand_back_if_due(
        &self,
        uid: &str,
        raw: &RawObject,
        pod: &Pod,
        record: &OriginRecord,
    ) -> Result<Next, ApiError> {
        let unbound_spec = pod.spec.as_ref().filter(|spec| spec.node_name.is_none());
        let timeout = unbound_spec.map(|spec| self.pool.placement_timeout(spec));
        let fits_no_node = timeout == Some(Duration::ZERO);
        let credit = if fits_no_node {
            unbound_spec.map(resources::requests)
        } else {
            None
        };
        self.set_credit(uid, credit);
        if pod.metadata.deletion_timestamp.is_some() {
            return Ok(Next::Rest);
        }

        match self.decide_hand_back(uid, pod, record, timeout) {
            HandBackDecision::NotNeeded => Ok(Next::Rest),
            HandBackDecision::DueIn(wait) => Ok(Next::After(wait.min(UNPLACED_RECHECK))),
            HandBackDecision::Due => {
                // This fails for a pod that has found a node since it was read.
                self.api.delete_if_unchanged(RemoteKind::Pod, raw).await?;
                Ok(Next::Rest)
            }
        }
    }

    /// Decides, and notes the decision as the pod's intent. `timeout` is `None` for a pod that has
    /// a node.
    fn decide_hand_back(
        &self,
        uid: &str,
        pod: &Pod,
        record: &OriginRecord,
        timeout: Option<Duration>,
    ) -> HandBackDecision {
        let mut table = self.pods.table();
        let Some((tracked, history)) = table.get_with_hand_backs(uid) else {
            return HandBackDecision::NotNeeded;
        };
        if tracked.intent == DeletionIntent::Stop {
            return HandBackDecision::NotNeeded;
        }
        let Some(timeout) = timeout else {
            // It may have found its node just as we tried to hand it back.
            tracked.intent = DeletionIntent::None;
            return HandBackDecision::NotNeeded;
        };
        if let DeletionIntent::HandBack(_) = tracked.intent {
            return HandBackDecision::Due;
        }

        let now = Timestamp::now();
        let unplaced = UnplacedPod {
            controller: record.controller(),
            waiting_since: tracked.waiting_since,
            timeout,
        };
        let wait = history.remaining_wait(&unplaced, now);
        if !wait.is_zero() {
            return HandBackDecision::DueIn(wait);
        }
        history.record(&unplaced, now);
        let message = unplaced.hand_back_message(scheduling_message(pod).as_deref());
        tracked.intent = DeletionIntent::HandBack(message);
        HandBackDecision::Due
    }
}
