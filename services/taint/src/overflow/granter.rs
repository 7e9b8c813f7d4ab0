//! Plans after each change, and sends the grants. It also follows up those that came to nothing,
//! since the pod landed at home or was refused.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_clients::reflector::ObjectName;
use farnode_core::duration::{elapsed, later};
use farnode_kube::{ApiError, answers};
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
    announcer::OverflowAnnouncer,
    follow::OverflowWatches,
    grant::{granting_patch, unmarking_patch},
    index::OverflowIndex,
    metrics,
    plan::{PlannedGrant, plan},
    reservation::is_rejection,
};
use crate::{
    eviction::{EvictionMode, Evictor},
    nodes::ClusterNodes,
};

/// Changes within this time share one plan.
const DEBOUNCE: Duration = Duration::from_millis(20);

/// After a long plan the next waits this many times as long, so that drains keep the thread.
const REST_FACTOR: u32 = 2;

/// How long until a granted pod is unmarked or evicted again, if it still needs that.
const FOLLOW_UP_RETRY: Duration = Duration::from_secs(10);

type PodWrite<'a> = BoxFuture<'a, ()>;

pub struct Granter<'a> {
    pub watches: &'a OverflowWatches,
    pub client: &'a Client,
    pub nodes: &'a ClusterNodes,
    pub announcer: OverflowAnnouncer<'a>,
    pub evictor: &'a Evictor,
}

impl Granter<'_> {
    /// Runs until dropped.
    pub async fn run(&self) {
        let mut node_changes = self.nodes.changes();
        let mut writes = FuturesUnordered::new();
        let mut followed_up = HashMap::new();
        loop {
            let began = Instant::now();
            let mut wait = FOLLOW_UP_RETRY;
            if *node_changes.borrow_and_update()
                && let Some(next) = self.round(&mut writes, &mut followed_up)
            {
                wait = wait.min(elapsed(Timestamp::now(), next));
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
        followed_up: &mut HashMap<String, Instant>,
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
        self.announcer.mistakes(index);
        writes.extend(self.follow_up(index, followed_up));

        let plan = plan(index, &nodes, now);
        for grant in plan.grants {
            writes.extend(self.send(index, grant, now));
        }
        let mut next = plan.next;
        for (name, why) in plan.staying {
            if !self.announcer.stay(index, &name, why) {
                let soon = later(now, Duration::from_secs(1));
                next = Some(next.map_or(soon, |next| next.min(soon)));
                break;
            }
        }
        metrics::show_usage(index);
        next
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
        let patch = granting_patch(&waiting.pod, &waiting.verdict, &grant.provider, now);
        let uid = waiting.uid().to_owned();
        let version = waiting.version().to_owned();

        let write = async move {
            let answer = self.patch(&grant.pod, patch).await;
            let index = &mut *self.watches.index.lock();
            index.note_answer(&uid, &version, &answer, Timestamp::now());
            self.watches.changed.notify_one();

            let (namespace, pod) = &grant.pod;
            let provider = &grant.provider;
            match answer {
                // A grant gets no Event, which would double the writes of a burst.
                Ok(()) => {
                    metrics::GRANTS.inc();
                    tracing::info!(namespace, pod, provider, "granted a provider");
                }
                Err(error) if is_rejection(&error) => {
                    let why = format!("the API server rejects its toleration: {error}");
                    self.announcer.stay(index, &grant.pod, why);
                }
                Err(error) if error.is(404) || error.is(409) => {}
                Err(error) => tracing::warn!(namespace, pod, %error, "cannot grant; retrying"),
            }
        };
        Some(write.boxed())
    }

    /// Starts the writes that granted pods need once they have a node. `followed_up` has when each
    /// pod was last written, by its UID.
    fn follow_up(
        &self,
        index: &OverflowIndex,
        followed_up: &mut HashMap<String, Instant>,
    ) -> Vec<PodWrite<'_>> {
        followed_up.retain(|_, at| at.elapsed() < FOLLOW_UP_RETRY);
        let mut writes = Vec::new();
        for (uid, pod) in &index.granted {
            let Some(node) = pod.node.as_ref().and_then(|name| self.nodes.get(name)) else {
                continue;
            };
            let is_remote = provider_of(&node).is_some_and(|name| pod.grant.includes(name));
            if (is_remote && !pod.is_stranded) || followed_up.contains_key(uid) {
                continue;
            }
            followed_up.insert(uid.clone(), Instant::now());

            let name = (pod.namespace.clone(), pod.name.clone());
            if is_remote {
                writes.push(self.evict_stranded(name, uid.clone()).boxed());
            } else {
                let patch = unmarking_patch(uid, pod.has_our_cost);
                writes.push(self.unmark(name, patch).boxed());
            }
        }
        writes
    }

    /// A pod that has taken room at home must neither count against the limit, nor be the first to
    /// go when its ReplicaSet scales in.
    async fn unmark(&self, name: ObjectName, patch: Value) {
        if let Err(error) = self.patch(&name, patch).await
            && !error.is(404)
        {
            let (namespace, pod) = &name;
            tracing::warn!(namespace, pod, %error, "cannot unmark a pod at home; retrying");
        }
    }

    /// Our grant has bound the pod where it will never run. Its replacement passes that provider
    /// over, and is free to take room at home.
    async fn evict_stranded(&self, (namespace, name): ObjectName, uid: String) {
        let mut pod = Pod::default();
        pod.metadata.namespace = Some(namespace.clone());
        pod.metadata.name = Some(name.clone());
        pod.metadata.uid = Some(uid);
        match self.evictor.evict(&pod, None, EvictionMode::Real).await {
            Ok(()) => self.announcer.evicted(&pod),
            Err(error) => {
                tracing::warn!(namespace, pod = name, %error, "cannot evict a refused pod");
            }
        }
    }

    async fn patch(&self, (namespace, name): &ObjectName, patch: Value) -> Result<(), ApiError> {
        let api = Api::<Pod>::namespaced(self.client.clone(), namespace);
        answers::patch(&api, name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }
}
