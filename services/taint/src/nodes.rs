//! The cluster's Nodes: read through the cache, and changed on the live object.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use farnode_clients::cache::{self, Update};
use farnode_kube::{ApiError, is_node_ready, is_older, patch, version};
use farnode_proto::{cache::Object, taint as proto, time};
use farnode_server::{
    Address, Backoff, Health,
    feed::{Feed, Item},
};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, NodeCondition, NodeStatus};
use kube::{Api, Client, ResourceExt, api::PatchParams};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::drain::state::Record;

const CONFLICT_RETRY: Backoff = Backoff::from_millis(5, 200);
const CONFLICT_PATIENCE: Duration = Duration::from_secs(30);

#[derive(PartialEq)]
pub struct Summary(pub proto::Node);

impl Item for Summary {
    type Key = String;

    fn key(&self) -> String {
        self.0.name.clone()
    }

    fn size(&self) -> usize {
        prost::Message::encoded_len(&self.0)
    }
}

pub struct Nodes {
    api: Api<Node>,
    known: Mutex<HashMap<String, Arc<Node>>>,
    pub summaries: Feed<Summary>,
    /// Whether the cache's Nodes are current. Also signalled by every change but a heartbeat.
    current: watch::Sender<bool>,
    /// Our own edits of one node take turns, so that fifty callers cost fifty writes and not a thousand conflicts.
    turns: [tokio::sync::Mutex<()>; 32],
    turn_of: RandomState,
}

pub fn instance_id(node: &Node) -> &str {
    let provider_id = node
        .spec
        .as_ref()
        .and_then(|spec| spec.provider_id.as_deref())
        .unwrap_or_default();
    provider_id.rsplit('/').next().unwrap_or_default()
}

fn ready_condition(node: &Node) -> Option<&NodeCondition> {
    node.status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|condition| condition.type_ == "Ready")
}

pub fn summarize(node: &Node) -> proto::Node {
    let spec = node.spec.clone().unwrap_or_default();
    let taints = spec
        .taints
        .into_iter()
        .flatten()
        .map(|taint| proto::NodeTaint {
            key: taint.key,
            value: taint.value.unwrap_or_default(),
            effect: taint.effect,
            time_added: taint.time_added.map(|added| time::from_timestamp(added.0)),
        });
    proto::Node {
        name: node.name_any(),
        instance_id: instance_id(node).to_owned(),
        unschedulable: spec.unschedulable.unwrap_or_default(),
        ready: is_node_ready(node),
        taints: taints.collect(),
        drain_phase: Record::read(node)
            .map_or(proto::DrainPhase::Unspecified, |record| record.phase.into())
            .into(),
    }
}

impl Nodes {
    pub fn new(client: Client) -> Self {
        let (known, summaries, current, turns, turn_of) = Default::default();
        Self {
            api: Api::all(client),
            known,
            summaries,
            current,
            turns,
            turn_of,
        }
    }

    pub fn get(&self, name: &str) -> Option<Arc<Node>> {
        self.known.lock().get(name).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Node>> {
        self.known.lock().values().cloned().collect()
    }

    /// Yields whether the Nodes are current, at each change to them or to that.
    pub fn changes(&self) -> watch::Receiver<bool> {
        self.current.subscribe()
    }

    pub async fn follow(&self, address: &Address, health: Health) {
        let parse = |object: &Object| serde_json::from_str::<Node>(&object.json).ok();
        let set_current = |now: bool| {
            health.set(now);
            self.current
                .send_if_modified(|current| std::mem::replace(current, now) != now);
        };
        let (mut updates, mut synced) = (cache::follow(address, cache::select("Node", "")), false);
        while let Some(update) = updates.next().await {
            match update {
                Update::Snapshot(objects) => {
                    let listed: HashSet<&str> =
                        objects.iter().map(|object| &*object.name).collect();
                    self.all()
                        .iter()
                        .map(|node| node.name_any())
                        .filter(|name| !listed.contains(&**name))
                        .for_each(|name| self.remove(&name));
                    objects
                        .iter()
                        .filter_map(parse)
                        .for_each(|node| self.put(node, true));
                    synced = true;
                    set_current(true);
                }
                Update::Applied(object) => parse(&object)
                    .into_iter()
                    .for_each(|node| self.put(node, false)),
                Update::Deleted(object) | Update::Left(object) => self.remove(&object.name),
                Update::Current(current) => set_current(current && synced),
            }
        }
    }

    /// Keeps what matters of a node, unless a newer state is known and `even_if_older` is not set.
    fn put(&self, mut node: Node, even_if_older: bool) {
        let ready = ready_condition(&node).map(|ready| NodeCondition {
            type_: ready.type_.clone(),
            status: ready.status.clone(),
            ..Default::default()
        });
        node.status = Some(NodeStatus {
            conditions: Some(Vec::from_iter(ready)),
            ..Default::default()
        });
        node.metadata.managed_fields = None;

        let (mut known, name) = (self.known.lock(), node.name_any());
        let old = known.get(&name);
        if even_if_older || old.is_none_or(|old| !is_older(version(&node), version(old))) {
            let same = old.is_some_and(|old| {
                (
                    old.uid(),
                    old.labels(),
                    old.annotations(),
                    &old.spec,
                    &old.status,
                ) == (
                    node.uid(),
                    node.labels(),
                    node.annotations(),
                    &node.spec,
                    &node.status,
                )
            });
            self.summaries.put(Summary(summarize(&node)));
            known.insert(name, node.into());
            self.current.send_if_modified(|_| !same);
        }
    }

    fn remove(&self, name: &String) {
        self.known.lock().remove(name);
        self.summaries.remove(name);
        self.current.send_modify(|_| {});
    }

    pub async fn live(&self, name: &str) -> Result<Node, ApiError> {
        Ok(self.api.get(name).await?)
    }

    /// Changes the live Node, trying again on conflict. Returns it as it then is, and whether it changed.
    pub async fn edit(
        &self,
        name: &str,
        mut change: impl FnMut(&mut Node),
    ) -> Result<(Node, bool), ApiError> {
        let _turn = self.turns[self.turn_of.hash_one(name) as usize % self.turns.len()]
            .lock()
            .await;
        let (began, mut conflicts) = (Instant::now(), 0);
        let (node, changed) = loop {
            let live = self.live(name).await?;
            let mut wanted = live.clone();
            change(&mut wanted);
            let Some(patch) = patch::between(&live.metadata, &live, &wanted) else {
                break (live, false);
            };
            match self
                .api
                .patch(name, &PatchParams::default(), &patch)
                .await
                .map_err(ApiError::from)
            {
                Err(error) if error.is(409) && began.elapsed() < CONFLICT_PATIENCE => {
                    conflicts += 1
                }
                written => break (written?, true),
            }
            sleep(CONFLICT_RETRY.jittered(conflicts)).await;
        };
        // Only the cache adds nodes, so that this cannot bring back one whose deletion it has just reported.
        if self.get(name).is_some() {
            self.put(node.clone(), false);
        }
        Ok((node, changed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_instance_id_is_the_last_path_segment() {
        for (provider_id, expected) in [
            (Some("aws:///eu-west-1a/i-0abc"), "i-0abc"),
            (Some("k3s://host"), "host"),
            (Some("x:///"), ""),
            (None, ""),
        ] {
            let node =
                serde_json::from_value(serde_json::json!({"spec": {"providerID": provider_id}}))
                    .unwrap();
            assert_eq!(instance_id(&node), expected);
        }
    }
}
