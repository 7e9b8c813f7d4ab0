//! Plans after each change, and sends the grants. It also takes the marks off granted pods that
//! have landed at home.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_clients::reflector::ObjectName;
use farnode_kube::{
    ApiError, answers,
    events::{self, Recorder},
};
use farnode_rules::nodes::provider_of;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    follow::OverflowWatches,
    grant::{granting_patch, unmarking_patch},
    index::OverflowIndex,
    metrics,
    plan::{PlannedGrant, plan},
};
use crate::nodes::ClusterNodes;

/// Changes within this time share one plan.
const DEBOUNCE: Duration = Duration::from_millis(20);

/// After a long plan the next waits this many times as long, so that drains keep the thread.
const REST_FACTOR: u32 = 2;

/// How long until the marks of a pod at home are taken off again, if they are still there.
const UNMARK_RETRY: Duration = Duration::from_secs(10);

const STAYS_REASON: &str = "NotOverflowed";

type PodWrite<'a> = BoxFuture<'a, ()>;

pub struct Granter<'a> {
    pub watches: &'a OverflowWatches,
    pub client: &'a Client,
    pub nodes: &'a ClusterNodes,
    pub events: &'a Recorder,
}

impl Granter<'_> {
    /// Runs until dropped.
    pub async fn run(&self) {
        let mut node_changes = self.nodes.changes();
        let mut writes = FuturesUnordered::new();
        // When each pod's marks were last taken off, by its UID.
        let mut unmarked = HashMap::new();
        loop {
            let began = Instant::now();
            let mut wait = UNMARK_RETRY;
            if *node_changes.borrow_and_update()
                && let Some(next) = self.round(&mut writes, &mut unmarked)
            {
                let until_next = Timestamp::now().duration_until(next);
                wait = wait.min(until_next.try_into().unwrap_or_default());
            }
            let rested = Instant::now() + DEBOUNCE.max(began.elapsed() * REST_FACTOR);

            let until_next_round = async {
                tokio::select! {
                    () = self.watches.changed.notified() => {}
                    _ = node_changes.changed() => {}
                    () = sleep(wait) => {}
                }
                sleep_until(rested).await;
            };
            let drive_writes = async {
                while writes.next().await.is_some() {}
                std::future::pending().await
            };
            tokio::select! {
                () = until_next_round => {}
                () = drive_writes => {}
            }
        }
    }

    /// Starts what is due now, and returns when the next thing is.
    fn round<'s>(
        &'s self,
        writes: &mut FuturesUnordered<PodWrite<'s>>,
        unmarked: &mut HashMap<String, Instant>,
    ) -> Option<Timestamp> {
        let nodes = self.providers_nodes();
        self.watches
            .cover(nodes.iter().map(|node| node.name_any()).collect());

        let now = Timestamp::now();
        let index = &mut *self.watches.index.lock();
        index.avoidance.note_nodes(&nodes, now);
        if !self.watches.are_current() {
            return None;
        }
        index.expire_reservations(now);
        self.announce_mistakes(index);
        writes.extend(self.unmark_those_at_home(index, unmarked));

        let plan = plan(index, &nodes, now);
        for grant in plan.grants {
            writes.extend(self.send(index, grant, now));
        }
        for (name, why) in plan.staying {
            self.announce_stay(index, &name, why);
        }
        metrics::show_usage(index);
        plan.next
    }

    fn providers_nodes(&self) -> Vec<Arc<Node>> {
        let listed = &self.watches.index.lock().providers;
        let mut nodes = self.nodes.all();
        nodes.retain(|node| listed.iter().any(|name| provider_of(node) == Some(name)));
        nodes
    }

    fn send(
        &self,
        index: &mut OverflowIndex,
        grant: PlannedGrant,
        now: Timestamp,
    ) -> Option<PodWrite<'_>> {
        index.reserve(&grant.pod, &grant.provider, &grant.node);
        let waiting = index.waiting.get(&grant.pod)?;
        let patch = granting_patch(&waiting.pod, &grant.provider, now);
        let uid = waiting.uid().to_owned();
        let version = waiting.version().to_owned();

        let write = async move {
            let answer = self.patch(&grant.pod, patch).await;
            let index = &mut *self.watches.index.lock();
            let is_rejected = index.note_answer(&uid, &version, &answer, Timestamp::now());
            self.watches.changed.notify_one();

            let (namespace, pod) = &grant.pod;
            let provider = &grant.provider;
            match answer {
                // A grant gets no Event, which would double the writes of a burst.
                Ok(()) => {
                    metrics::GRANTS.inc();
                    tracing::info!(namespace, pod, provider, "granted a provider");
                }
                Err(error) if is_rejected => {
                    let why = format!("the API server rejects its toleration: {error}");
                    self.announce_stay(index, &grant.pod, why);
                }
                Err(error) if error.is(404) || error.is(409) => {}
                Err(error) => tracing::warn!(namespace, pod, %error, "cannot grant; retrying"),
            }
        };
        Some(write.boxed())
    }

    /// A granted pod is still free to take room at home. It must then neither count against the
    /// limit, nor be the first to go when its ReplicaSet scales in.
    fn unmark_those_at_home(
        &self,
        index: &OverflowIndex,
        unmarked: &mut HashMap<String, Instant>,
    ) -> Vec<PodWrite<'_>> {
        unmarked.retain(|_, at| at.elapsed() < UNMARK_RETRY);
        let mut writes = Vec::new();
        for (uid, pod) in &index.granted {
            let Some(node) = pod.node.as_ref().and_then(|name| self.nodes.get(name)) else {
                continue;
            };
            let is_remote = provider_of(&node).is_some_and(|name| pod.grant.includes(name));
            if is_remote || unmarked.contains_key(uid) {
                continue;
            }
            unmarked.insert(uid.clone(), Instant::now());

            let name = (pod.namespace.clone(), pod.name.clone());
            let patch = unmarking_patch(uid, pod.has_our_cost);
            let write = async move {
                if let Err(error) = self.patch(&name, patch).await
                    && !error.is(404)
                {
                    let (namespace, pod) = &name;
                    tracing::warn!(namespace, pod, %error, "cannot unmark a pod at home; retrying");
                }
            };
            writes.push(write.boxed());
        }
        writes
    }

    async fn patch(&self, (namespace, name): &ObjectName, patch: Value) -> Result<(), ApiError> {
        let api = Api::<Pod>::namespaced(self.client.clone(), namespace);
        answers::patch(&api, name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    fn announce_mistakes(&self, index: &mut OverflowIndex) {
        for (namespace, entry) in &mut index.namespaces {
            if let Err(error) = &entry.policy
                && !entry.is_announced
            {
                entry.is_announced = true;
                let message = format!("no pod overflows until this is corrected: {error}");
                tracing::warn!(namespace, "{message}");
                self.events
                    .warning(entry.about.clone(), "InvalidOverflow", &message);
            }
        }
    }

    /// Records an Event, unless the pod's last said the same.
    fn announce_stay(&self, index: &mut OverflowIndex, name: &ObjectName, why: String) {
        if let Some(waiting) = index.waiting.get_mut(name)
            && waiting.announced.as_ref() != Some(&why)
        {
            let message = format!("the pod waits for room at home: {why}");
            self.events
                .warning(events::about(&waiting.pod), STAYS_REASON, &message);
            waiting.announced = Some(why);
        }
    }
}
