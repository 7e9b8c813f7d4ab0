//! All that overflow knows, and the grants that it has made but not yet seen.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use farnode_clients::reflector::ObjectName;
use farnode_core::{Backoff, duration::later};
use farnode_kube::ApiError;
use farnode_rules::{
    meta::is_older,
    resources::{self, Amounts},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;

use super::{
    avoidance::Avoidance,
    claims::ClaimFacts,
    neighbours::Neighbour,
    pods::{GrantedPod, ResidentPod, WaitingPod},
    policy::OverflowPolicy,
    reservation::{GrantProgress, GrantReservation},
};

/// How long a pod is left alone after each failure in a row to send its grant.
const RESEND: Backoff = Backoff::from_millis(1000, 300_000);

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
    /// When that error last had an Event.
    pub announced_at: Option<Timestamp>,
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
            pod.history = old.history;
        }
        // A patch lands only on the version that it names, so this pod's can no longer land.
        if let Some(reservation) = self.reservations.get(pod.uid())
            && is_older(&reservation.version, pod.version())
            && pod.grant.is_none()
        {
            self.reservations.remove(pod.uid());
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
        } else if let Some(reservation) = self.reservations.get_mut(uid)
            && pod.grant.includes(&reservation.provider)
        {
            reservation.note_seen(now);
        }
        self.granted.insert(uid.to_owned(), pod);
    }

    /// The granted pods have been listed anew. An accepted grant that is still unseen is then of a
    /// pod that is gone, or the watch will bring it at once.
    pub fn note_granted_listed(&mut self, now: Timestamp) {
        for reservation in self.reservations.values_mut() {
            if reservation.progress == GrantProgress::Accepted {
                reservation.note_seen(now);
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
            kept_until: earlier.map_or(Timestamp::MIN, |earlier| earlier.kept_until),
        };
        self.reservations.insert(pod.uid().to_owned(), reservation);
    }

    /// Takes in the answer to the grant that was sent for this version of a pod.
    pub fn note_answer(
        &mut self,
        uid: &str,
        version: &str,
        answer: &Result<(), ApiError>,
        now: Timestamp,
    ) {
        let reservation = self.reservations.get_mut(uid);
        let Some(reservation) = reservation.filter(|it| it.version == version) else {
            return;
        };
        reservation.note_answer(answer, now);
        if reservation.progress == GrantProgress::Failed
            && let Some(pod) = self.waiting.get_mut(&reservation.pod)
        {
            pod.history.failures += 1;
            let pause = RESEND.after(pod.history.failures);
            pod.history.paused = Some((version.to_owned(), later(now, pause)));
        }
    }

    /// Call this only while the watches are current.
    pub fn expire_reservations(&mut self, now: Timestamp) {
        self.reservations.retain(|_, reservation| {
            let pod = self.waiting.get(&reservation.pod);
            let next_try = pod.and_then(WaitingPod::awaits_scheduler_until);
            reservation.is_needed(next_try.is_some_and(|until| now < until), now)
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

    /// The pods on each of the providers' nodes, and those on their way to it, by its name.
    pub fn neighbours(&self) -> HashMap<&str, Vec<Neighbour<'_>>> {
        let mut by_node: HashMap<&str, Vec<_>> = HashMap::new();
        for ((namespace, _), pod) in &self.residents {
            let labels = &pod.labels;
            by_node
                .entry(&pod.node)
                .or_default()
                .push(Neighbour { namespace, labels });
        }
        for reservation in self.reservations.values() {
            if let Some(waiting) = self.waiting.get(&reservation.pod)
                && reservation.progress != GrantProgress::Failed
            {
                let pods = by_node.entry(&reservation.node).or_default();
                pods.push(Neighbour::of(&waiting.pod));
            }
        }
        by_node
    }

    /// What is taken of each of the providers' nodes, by its name.
    pub fn taken(&self) -> HashMap<String, Amounts> {
        // Each of the three sources can be ahead of the others, so a pod is counted by its UID.
        let mut pods = HashMap::new();
        for (uid, reservation) in &self.reservations {
            // One namespace's failing grants must not take room from the others.
            if reservation.progress != GrantProgress::Failed {
                pods.insert(uid, (&reservation.node, &reservation.requests));
            }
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
