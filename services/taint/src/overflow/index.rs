//! All that overflow knows, and the grants that it has made but not yet seen.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use farnode_clients::reflector::ObjectName;
use farnode_kube::ApiError;
use farnode_rules::resources::{self, Amounts};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;

use super::{
    avoidance::{Avoidance, later},
    claims::ClaimFacts,
    pods::{GrantedPod, ResidentPod, WaitingPod},
    policy::OverflowPolicy,
};

/// How long the scheduler gets to bind a granted pod. Room on a node is kept for it meanwhile.
pub const BINDING_TIME: Duration = Duration::from_secs(5);

/// A request that got no answer may be carried out for this long: the API server's own timeout, and
/// a margin.
const UNANSWERED_TIME: Duration = Duration::from_secs(70);

const RESEND_AFTER: Duration = Duration::from_secs(1);

/// How long a pod is left alone after the API server has rejected its grant.
const REJECTED_PAUSE: Duration = Duration::from_secs(30);

pub struct OverflowIndex {
    /// The providers that the operator has listed.
    pub providers: Vec<String>,
    /// The namespaces that have opted in, by name.
    pub namespaces: BTreeMap<String, OverflowNamespace>,
    pub waiting: HashMap<ObjectName, WaitingPod>,
    /// By UID.
    pub granted: HashMap<String, GrantedPod>,
    pub residents: HashMap<ObjectName, ResidentPod>,
    pub claims: HashMap<ObjectName, ClaimFacts>,
    /// The StorageClasses whose claims get their storage from a provider.
    pub own_classes: HashSet<String>,
    /// By the pod's UID.
    pub reservations: HashMap<String, GrantReservation>,
    pub avoidance: Avoidance,
}

pub struct OverflowNamespace {
    pub about: ObjectReference,
    /// The error says what is wrong with its annotations.
    pub policy: Result<OverflowPolicy, String>,
    /// Whether that error has had its Event.
    pub is_announced: bool,
}

/// Holds a pod's share of a limit and of a node, from the sending of its grant until the watches
/// show what came of that.
pub struct GrantReservation {
    pub pod: ObjectName,
    /// The version of the pod that the patch can land on.
    pub version: String,
    pub provider: String,
    pub node: String,
    pub requests: Amounts,
    pub progress: GrantProgress,
    /// `None` for as long as only a watch can say that the reservation is not needed.
    pub expires: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GrantProgress {
    Sending,
    Answered,
    /// The patch may have landed, or may yet land. Sending it again is harmless.
    Unanswered {
        resend_at: Timestamp,
    },
}

impl OverflowIndex {
    pub fn new(providers: Vec<String>, backoff: Duration) -> Self {
        Self {
            providers,
            namespaces: BTreeMap::new(),
            waiting: HashMap::new(),
            granted: HashMap::new(),
            residents: HashMap::new(),
            claims: HashMap::new(),
            own_classes: HashSet::new(),
            reservations: HashMap::new(),
            avoidance: Avoidance::new(backoff),
        }
    }

    /// Takes in an unscheduled pod. `None` if it does not wait, or no longer.
    pub fn put_waiting(&mut self, name: ObjectName, pod: Option<WaitingPod>) {
        let old = self.waiting.remove(&name);
        let Some(mut pod) = pod else {
            return;
        };
        if let Some(old) = old.filter(|old| old.uid() == pod.uid()) {
            pod.since = old.since;
            pod.not_before = old.not_before;
            pod.announced = old.announced;
        }
        if let Some(reservation) = self.reservations.get(pod.uid())
            && farnode_rules::meta::is_older(&reservation.version, pod.version())
        {
            // The pod has moved on without this grant, which can now never land.
            let is_void = pod.grant.as_ref().is_none_or(|grant| {
                !grant.includes(&reservation.provider) && self.granted.contains_key(pod.uid())
            });
            if is_void {
                self.reservations.remove(pod.uid());
            }
        }
        self.waiting.insert(name, pod);
    }

    /// Takes in a pod from the watch of those with a grant. `None` if it is gone, or has none.
    pub fn put_granted(&mut self, uid: &str, pod: Option<GrantedPod>, now: Timestamp) {
        let Some(pod) = pod else {
            self.granted.remove(uid);
            self.reservations.remove(uid);
            return;
        };
        if pod.node.is_some() {
            self.reservations.remove(uid);
        } else if let Some(reservation) = self.reservations.get_mut(uid) {
            reservation.expires = Some(later(now, BINDING_TIME));
        }
        self.granted.insert(uid.to_owned(), pod);
    }

    /// The granted pods have been listed anew. A grant that is still unseen is then of a pod that
    /// is gone, or the watch will bring it at once.
    pub fn note_granted_listed(&mut self, now: Timestamp) {
        for reservation in self.reservations.values_mut() {
            if reservation.progress == GrantProgress::Answered {
                reservation.expires.get_or_insert(later(now, BINDING_TIME));
            }
        }
    }

    /// Notes that a grant is about to be sent, for the first time or again.
    pub fn reserve(&mut self, name: &ObjectName, provider: &str, node: &str) {
        let Some(pod) = self.waiting.get(name) else {
            return;
        };
        let earlier = self.reservations.get(pod.uid());
        let reservation = GrantReservation {
            pod: name.clone(),
            version: pod.version().to_owned(),
            provider: provider.to_owned(),
            node: node.to_owned(),
            requests: pod.requests.clone(),
            progress: GrantProgress::Sending,
            expires: earlier.and_then(|earlier| earlier.expires),
        };
        self.reservations.insert(pod.uid().to_owned(), reservation);
    }

    /// Takes in the answer to the grant that was sent for this version of a pod. Returns whether
    /// the API server has rejected the grant itself.
    pub fn note_answer(
        &mut self,
        uid: &str,
        version: &str,
        answer: &Result<(), ApiError>,
        now: Timestamp,
    ) -> bool {
        let is_seen = self.granted.contains_key(uid);
        let reservation = self.reservations.get_mut(uid);
        let Some(reservation) = reservation.filter(|it| it.version == version) else {
            return false;
        };
        reservation.progress = GrantProgress::Answered;
        let soon = Some(later(now, BINDING_TIME));
        match answer.as_ref().map_err(|error| error.code) {
            Ok(()) => reservation.expires = if is_seen { soon } else { None },
            // What got there first may be an earlier attempt, or the last leader's grant.
            Err(Some(404 | 409)) => reservation.expires = reservation.expires.max(soon),
            Err(Some(400 | 403 | 413 | 422)) => {
                reservation.expires.get_or_insert(now);
                if let Some(pod) = self.waiting.get_mut(&reservation.pod) {
                    pod.not_before = Some(later(now, REJECTED_PAUSE));
                }
                return true;
            }
            Err(_) => {
                let resend_at = later(now, RESEND_AFTER);
                reservation.progress = GrantProgress::Unanswered { resend_at };
                reservation.expires = Some(later(now, UNANSWERED_TIME));
            }
        }
        false
    }

    /// Call this only while the watches are current.
    pub fn expire_reservations(&mut self, now: Timestamp) {
        self.reservations.retain(|_, reservation| {
            reservation.progress == GrantProgress::Sending
                || reservation.expires.is_none_or(|expires| now < expires)
        });
    }

    /// What each namespace's granted pods request together, whether they have a node or not.
    pub fn usage(&self) -> HashMap<String, Amounts> {
        let granted = self
            .granted
            .values()
            .map(|pod| (&pod.namespace, &pod.requests));
        let unseen = (self.reservations.iter())
            .filter(|(uid, _)| !self.granted.contains_key(*uid))
            .map(|(_, reservation)| (&reservation.pod.0, &reservation.requests));
        totals(granted.chain(unseen))
    }

    /// What is taken of each of the providers' nodes, by its name.
    pub fn taken(&self) -> HashMap<String, Amounts> {
        // Each of the three sources can be ahead of the others, so a pod is counted by its UID.
        let mut pods = HashMap::new();
        for (uid, reservation) in &self.reservations {
            pods.insert(uid, (&reservation.node, &reservation.requests));
        }
        for (uid, pod) in &self.granted {
            if let Some(node) = &pod.node {
                pods.insert(uid, (node, &pod.requests));
            }
        }
        for pod in self.residents.values() {
            pods.insert(&pod.uid, (&pod.node, &pod.requests));
        }
        totals(pods.into_values())
    }
}

/// The sum of the requests under each name.
fn totals<'a>(all: impl Iterator<Item = (&'a String, &'a Amounts)>) -> HashMap<String, Amounts> {
    let mut totals: HashMap<String, Amounts> = HashMap::new();
    for (name, requests) in all {
        resources::add_to(totals.entry(name.clone()).or_default(), requests);
    }
    totals
}
