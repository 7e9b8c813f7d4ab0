//! Follows the remote's nodes and what is taken of them, and offers ours.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use farnode_kube::{
    keys,
    quantity::Amount,
    resources::{self, Amounts, add},
    watch::{self, Event, Target},
};
use farnode_proto::provider::{self as proto, SystemInfo};
use farnode_provider_kit::Status;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch::Sender};

use crate::{
    backend::Provider,
    origin::Origin,
    pods::REFUSAL_MEMORY,
    pool::{self, Member},
};

/// Each new offer costs a write at home.
const SPACING: Duration = Duration::from_secs(1);

const DEFAULT_PODS: &str = "1000";

#[derive(Default)]
pub struct Nodes {
    pub changed: Notify,
    pub offered: Sender<bool>,
    pub members: Mutex<Option<HashMap<String, Member>>>,
    /// Other people's pods: the node of each, and what it takes.
    tenants: Mutex<Option<HashMap<String, (String, Amounts)>>>,
    /// The value of `--split-by` behind each of our nodes.
    groups: Mutex<HashMap<String, Option<String>>>,
}

impl Nodes {
    pub fn is_too_large(&self, spec: &PodSpec) -> bool {
        self.members
            .lock()
            .as_ref()
            .is_some_and(|members| pool::is_too_large(spec, members))
    }
}

impl Provider {
    pub fn group_of(&self, node: &str) -> Result<Option<String>, Status> {
        match self.args.split_by {
            None if node == self.args.node => Ok(None),
            None => Err(Status::invalid_argument(format!(
                "this provider's only node is {}",
                self.args.node
            ))),
            Some(_) => self.nodes.groups.lock().get(node).cloned().ok_or_else(|| {
                Status::failed_precondition(format!("the remote cluster has no nodes for {node}"))
            }),
        }
    }

    pub async fn follow_nodes(&self, origin: &Origin) {
        let nodes = Target {
            path: "/api/v1/nodes".to_owned(),
            ..Default::default()
        };
        let members = self.keep(nodes, &self.nodes.members, |node: Node| {
            (node.name_any(), Some(Member::of(node)))
        });
        let tenants = async {
            if !self.args.capacity.is_empty() {
                return *self.nodes.tenants.lock() = Some(HashMap::new());
            }
            let fields =
                Some("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed".to_owned());
            let tenant = |pod: Pod| {
                let spec = pod.spec.as_ref().filter(|_| !origin.owns(pod.labels()));
                (
                    pod.uid().unwrap_or_default(),
                    spec.and_then(|spec| {
                        Some((spec.node_name.clone()?, resources::requests(spec)))
                    }),
                )
            };
            self.keep(
                Target {
                    path: "/api/v1/pods".to_owned(),
                    labels: None,
                    fields,
                },
                &self.nodes.tenants,
                tenant,
            )
            .await;
        };
        let offers = async {
            loop {
                // Also without a change, since refusals are forgotten by the clock.
                let _ =
                    tokio::time::timeout(REFUSAL_MEMORY / 3, self.nodes.changed.notified()).await;
                if self.offer().is_some() {
                    self.nodes.offered.send_replace(true);
                    tokio::time::sleep(SPACING).await;
                }
            }
        };
        tokio::join!(members, tenants, offers);
    }

    /// Keeps `known` as the target's objects, each reduced to a key and, if it counts, a value.
    async fn keep<K: serde::de::DeserializeOwned, V: PartialEq + Clone>(
        &self,
        target: Target,
        known: &Mutex<Option<HashMap<String, V>>>,
        reduce: impl Fn(K) -> (String, Option<V>),
    ) {
        let mut listing = None;
        watch::follow(&self.remote.client, &target, |event| {
            let (key, value) = match event {
                Event::Listing => return listing = Some(HashMap::new()),
                Event::Listed => {
                    *known.lock() = listing.take();
                    return self.nodes.changed.notify_one();
                }
                Event::Applied(object) => reduce(object),
                Event::Deleted(object) => (reduce(object).0, None),
                Event::Failed(error) => return self.note_error(error.message),
                Event::Watching => return,
            };
            let mut known = known.lock();
            let Some(entries) = listing
                .as_mut()
                .or(known.as_mut())
                .filter(|entries| entries.get(&key) != value.as_ref())
            else {
                return;
            };
            match value {
                Some(value) => entries.insert(key, value),
                None => entries.remove(&key),
            };
            self.nodes.changed.notify_one();
        })
        .await;
    }

    /// `None` until the remote has been listed.
    fn offer(&self) -> Option<()> {
        let mut groups = {
            let (tenants, mut taken) = (self.nodes.tenants.lock(), HashMap::<&str, Amounts>::new());
            for (node, requests) in tenants.as_ref()?.values() {
                let total = taken.entry(node).or_default();
                *total = add(std::mem::take(total), requests);
            }
            pool::groups(&self.args, self.nodes.members.lock().as_ref()?, &taken)
        };
        let mut credits = Vec::new();
        let mut pods = self.pods.lock();
        pods.over_quota
            .retain(|_, refused| Timestamp::now() < refused.last + REFUSAL_MEMORY);
        credits.extend(
            pods.over_quota
                .values()
                .map(|refused| (refused.node.clone(), refused.requests.clone())),
        );
        for held in pods.held.values() {
            credits.extend(held.credit.clone().map(|credit| {
                (
                    held.reporter.read(|status| status.node_name.clone()),
                    credit,
                )
            }));
            // Withdrawing a node drains it, which a label that is missing for a moment must not cause.
            if held.group.is_some() {
                groups.entry(held.group.clone()).or_default();
            }
        }
        drop(pods);

        let quota = Amounts::from_iter(
            DEFAULT_PODS
                .parse()
                .map(|pods| ("pods".to_owned(), pods))
                .into_iter()
                .chain(self.args.capacity.clone()),
        );
        let mut offered = self.nodes.groups.lock();
        let mut earlier = offered.clone();
        for (value, group) in groups {
            let name = pool::name_of(&self.args.node, value.as_deref());
            let shown = |counted: Amounts| -> BTreeMap<_, _> {
                let basic = ["cpu", "memory", "pods"]
                    .map(|name| (name.to_owned(), Amount::default()))
                    .into();
                let own = credits
                    .iter()
                    .filter(|(node, _)| *node == name && self.args.capacity.is_empty());
                let total = own.fold(
                    add(
                        basic,
                        if self.args.capacity.is_empty() {
                            &counted
                        } else {
                            &quota
                        },
                    ),
                    |total, (_, credit)| add(total, credit),
                );
                total
                    .into_iter()
                    .map(|(resource, amount)| (resource, amount.to_string()))
                    .collect()
            };
            let (operating_system, architecture) = group
                .platforms
                .into_iter()
                .max_by_key(|(_, count)| *count)
                .unwrap_or_default()
                .0;
            self.ledger.offer(proto::Node {
                provider_id: format!("cluster:///{name}"),
                capacity: shown(group.capacity),
                allocatable: shown(group.allocatable),
                labels: self
                    .args
                    .split_by
                    .clone()
                    .zip(value.clone())
                    .into_iter()
                    .chain([(keys::CLUSTER_NODE.to_owned(), "true".to_owned())])
                    .collect(),
                system_info: Some(SystemInfo {
                    operating_system,
                    architecture,
                    ..Default::default()
                }),
                name: name.clone(),
                ..Default::default()
            });
            earlier.remove(&name);
            offered.insert(name, value);
        }
        // A pool that has scaled to zero keeps its node, or nothing would ever scale it up again.
        for name in earlier.keys().filter(|_| self.args.capacity.is_empty()) {
            self.ledger.withdraw(name);
            offered.remove(name);
        }
        Some(())
    }
}
