//! A record of the requests about pods that reach a provider, taken before provider-kit sees them.
//!
//! The kit answers a repeated ApplyPod by itself, so a back end cannot tell that it was sent.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex},
};

use farnode_proto::provider::{ApplyPodRequest, RemovePodRequest, StopPodRequest};

use super::{
    is_probe,
    twisted::{Twist, all, on},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodRequest {
    /// With the revision's number.
    Apply(u64),
    /// With the grace period in seconds.
    Stop(i64),
    /// A StopPod with `tombstone_only`.
    Tombstone,
    Remove,
}

#[derive(Clone, Default)]
pub struct WireLog(Arc<Mutex<WireRecords>>);

#[derive(Default)]
struct WireRecords {
    by_uid: BTreeMap<String, Vec<PodRequest>>,
    probe_uids: HashSet<String>,
}

impl WireLog {
    /// A twist that changes nothing, and writes to this log.
    pub fn tap(&self) -> Twist {
        all([
            self.tap_with(Self::note_apply),
            self.tap_with(Self::note_stop),
            self.tap_with(Self::note_remove),
        ])
    }

    fn tap_with<T: 'static>(&self, note: fn(&Self, &T)) -> Twist {
        let log = self.clone();
        on(move |request: &mut T| note(&log, request))
    }

    fn note_apply(&self, request: &ApplyPodRequest) {
        let Some(pod) = &request.pod else { return };
        if is_probe(&pod.name) {
            self.0.lock().unwrap().probe_uids.insert(pod.uid.clone());
        }
        let revision = request.revision.clone().unwrap_or_default();
        self.note(&pod.uid, PodRequest::Apply(revision.number));
    }

    fn note_stop(&self, request: &StopPodRequest) {
        let stop = if request.tombstone_only {
            PodRequest::Tombstone
        } else {
            PodRequest::Stop(request.grace_period.unwrap_or_default().seconds)
        };
        self.note(&request.uid, stop);
    }

    fn note_remove(&self, request: &RemovePodRequest) {
        self.note(&request.uid, PodRequest::Remove);
    }

    fn note(&self, uid: &str, request: PodRequest) {
        let mut records = self.0.lock().unwrap();
        if !records.probe_uids.contains(uid) {
            let requests = records.by_uid.entry(uid.to_owned()).or_default();
            requests.push(request);
        }
    }

    /// Each pod's requests in order, by its UID. The harness's probe pods are left out.
    pub fn all(&self) -> BTreeMap<String, Vec<PodRequest>> {
        self.0.lock().unwrap().by_uid.clone()
    }

    /// One pod's requests in order.
    pub fn of(&self, uid: &str) -> Vec<PodRequest> {
        self.all().remove(uid).unwrap_or_default()
    }

    /// How many times the pod was sent, in any revision.
    pub fn applies(&self, uid: &str) -> usize {
        let is_apply = |request: &&PodRequest| matches!(request, PodRequest::Apply(_));
        self.of(uid).iter().filter(is_apply).count()
    }

    /// How many times any pod was sent.
    pub fn total_applies(&self) -> usize {
        self.all().keys().map(|uid| self.applies(uid)).sum()
    }

    /// Asserts that so many pods were sent, that none was sent a revision twice, and that nothing
    /// else was asked.
    #[track_caller]
    pub fn assert_no_revision_repeated(&self, pods: usize) {
        let all = self.all();
        for (uid, requests) in &all {
            let revisions = Vec::from_iter((1..).map(PodRequest::Apply).take(requests.len()));
            assert_eq!(requests, &revisions, "the requests for {uid}");
        }
        assert_eq!(all.len(), pods, "the number of pods that were sent");
    }

    /// Asserts that so many pods were sent, each once, and that nothing else was asked.
    #[track_caller]
    pub fn assert_each_sent_once(&self, pods: usize) {
        let all = self.all();
        for (uid, requests) in &all {
            assert_eq!(requests, &[PodRequest::Apply(1)], "the requests for {uid}");
        }
        assert_eq!(all.len(), pods, "the number of pods that were sent");
    }
}
