//! What we remember of each pod, besides its remote object. Every pod is known by its UID at home.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_provider_kit::Reporter;
use farnode_rules::{raw::RawObject, resources::Amounts};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use crate::{
    remote::log_tails::PodLogTails,
    translate::{
        alterations,
        hand_back::HandBackHistory,
        offer::CapacityCredit,
        origin::RemoteName,
        pool::GroupKey,
        resize,
        status::{self, CopyPresence, DeletionIntent},
        unapplied::{ResendSchedule, UnappliedChanges},
    },
};

/// How long a pod that the remote's quota refused is remembered after its last attempt.
pub const QUOTA_REFUSAL_MEMORY: Duration = Duration::from_secs(90);

#[derive(Default)]
pub struct PodCopyTable {
    /// The pods that we report on, or are just starting.
    tracked: HashMap<String, TrackedPodCopy>,
    /// The UID of each tracked pod, by the name of its copy.
    uids: HashMap<RemoteName, String>,
    /// The pods that may or may not exist in the remote: the answer to their creation was lost, or
    /// the watch showed them while we did not track them.
    pub uncertain: HashMap<String, RemoteName>,
    pub over_quota: HashMap<String, QuotaRefusal>,
    pub hand_backs: HandBackHistory,
}

pub struct TrackedPodCopy {
    pub reporter: Reporter,
    pub name: RemoteName,
    /// The group of the pool that the pod is confined to.
    pub group: GroupKey,
    /// When this process began to track the pod, or opened its gate.
    pub waiting_since: Timestamp,
    pub intent: DeletionIntent,
    /// The pod's last state, from when it leaves the watch unexplained until we know why.
    pub vanished: Option<Arc<RawObject>>,
    /// The pod's requests, while it fits no node. See [`CapacityCredit`].
    pub credit: Option<Amounts>,
    /// These are recorded from the moment that the pod is stopped.
    pub log_tails: Option<PodLogTails>,
    pub unapplied: UnappliedChanges,
    /// This is set while the copy lacks a part of its revision.
    pub resend: Option<ResendSchedule>,
    /// The resources that the copy asked for when it was last seen.
    size: Option<String>,
    /// Whether a change of that size may be our own.
    pub is_being_updated: bool,
}

impl TrackedPodCopy {
    /// Reports the remote pod's state to home.
    pub fn report(&self, pod: &Pod, presence: CopyPresence) {
        self.reporter.report(|status| {
            status::update(status, pod, &self.intent, presence);
            self.unapplied.show(status);
        });
    }

    /// Warns if the remote has resized the copy, as an autoscaler there would.
    pub fn note_size(&mut self, pod: &Pod) {
        let size = resize::describe_size(pod);
        let earlier = self.size.replace(size.clone());
        if !self.is_being_updated && earlier.is_some_and(|earlier| earlier != size) {
            let message = format!("the remote cluster has resized the pod, which now has: {size}");
            self.reporter
                .report(|status| status.add_event(true, alterations::REASON, message));
        }
    }
}

/// A pod that the remote's quota keeps out.
pub struct QuotaRefusal {
    /// The pod's node at home.
    pub node: String,
    pub requests: Amounts,
    pub first_at: Timestamp,
    pub last_at: Timestamp,
}

impl PodCopyTable {
    pub fn get(&self, uid: &str) -> Option<&TrackedPodCopy> {
        self.tracked.get(uid)
    }

    pub fn get_mut(&mut self, uid: &str) -> Option<&mut TrackedPodCopy> {
        self.tracked.get_mut(uid)
    }

    /// Borrows a pod and [`Self::hand_backs`] at once.
    pub fn get_with_hand_backs(
        &mut self,
        uid: &str,
    ) -> Option<(&mut TrackedPodCopy, &mut HandBackHistory)> {
        Some((self.tracked.get_mut(uid)?, &mut self.hand_backs))
    }

    pub fn get_by_name(&self, name: &RemoteName) -> Option<&TrackedPodCopy> {
        self.tracked.get(self.uids.get(name)?)
    }

    pub fn track(&mut self, uid: &str, reporter: Reporter, name: RemoteName, group: GroupKey) {
        self.uids.insert(name.clone(), uid.to_owned());
        let pod = TrackedPodCopy {
            reporter,
            name,
            group,
            waiting_since: Timestamp::now(),
            intent: DeletionIntent::None,
            vanished: None,
            credit: None,
            log_tails: None,
            unapplied: UnappliedChanges::default(),
            resend: None,
            size: None,
            is_being_updated: false,
        };
        self.tracked.insert(uid.to_owned(), pod);
    }

    /// Returns the name of the pod's copy, if the pod was tracked.
    pub fn untrack(&mut self, uid: &str) -> Option<RemoteName> {
        let pod = self.tracked.remove(uid)?;
        self.uids.remove(&pod.name);
        Some(pod.name)
    }

    /// Whether the pod may be running in the remote, now or later.
    pub fn may_run(&self, uid: &str) -> bool {
        let is_live = |pod: &TrackedPodCopy| !pod.reporter.read(|status| status.stopped);
        self.uncertain.contains_key(uid) || self.get(uid).is_some_and(is_live)
    }

    /// Whether any tracked or uncertain pod is in this remote namespace.
    pub fn has_any_in(&self, namespace: &str) -> bool {
        let mut names = self.uids.keys().chain(self.uncertain.values());
        names.any(|name| name.namespace == namespace)
    }

    /// The group of each tracked pod.
    pub fn groups(&self) -> impl Iterator<Item = &GroupKey> {
        self.tracked.values().map(|pod| &pod.group)
    }

    pub fn forget_old_refusals(&mut self, now: Timestamp) {
        self.over_quota
            .retain(|_, refusal| now < refusal.last_at + QUOTA_REFUSAL_MEMORY);
    }

    /// The credits of the pods that are over the quota, or that fit no node.
    pub fn credits(&self) -> Vec<CapacityCredit> {
        let over_quota = self.over_quota.values().map(|refusal| CapacityCredit {
            node: refusal.node.clone(),
            requests: refusal.requests.clone(),
        });
        let too_large = self.tracked.values().filter_map(|pod| {
            let requests = pod.credit.clone()?;
            let node = pod.reporter.read(|status| status.node_name.clone());
            Some(CapacityCredit { node, requests })
        });
        over_quota.chain(too_large).collect()
    }
}
