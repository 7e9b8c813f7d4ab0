//! What is known of the cluster and of the providers. Each change queues the pods that it concerns.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use farnode_clients::provider::{Entries, Provider, Session};
use farnode_kube::{
    is_node_ready, is_older, keys,
    names::{NodeName, PodUid, ProviderName},
    queue::Queue,
    resources::{Amounts, amounts},
};
use farnode_proto::{cache::Object, provider::PodStatus};
use k8s_openapi::api::core::v1::{Node, Taint};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::{by_node::ByNode, status::one_of_each_family};

pub struct World {
    lanes: HashMap<ProviderName, Lane>,
    state: Mutex<State>,
}

/// Each provider has its own queue and workers, so that one that hangs holds up no other.
#[derive(Default)]
struct Lane {
    queue: Queue<PodUid>,
    snapshot_wanted: Notify,
}

#[derive(Default)]
struct State {
    nodes: HashMap<NodeName, Arc<NodeFacts>>,
    /// The nodes whose pods are in `pods`.
    covered: BTreeSet<NodeName>,
    /// As JSON, which is a fraction of the size of the typed form.
    pods: ByNode<Object>,
    /// Pods whose deletion the cache reported, until their worker has seen that.
    deleted: HashSet<PodUid>,
    providers: HashMap<ProviderName, Remote>,
}

/// What sync needs to know of one of its nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeFacts {
    pub provider: ProviderName,
    /// False for a deleted Node, which is remembered for as long as it has pods to clean up.
    pub exists: bool,
    pub ready: bool,
    pub ips: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub allocatable: Amounts,
    pub no_execute: Vec<Taint>,
    pub taint_keys: Vec<String>,
}

impl NodeFacts {
    /// `None` for a Node that is no provider's.
    pub fn of(node: Node) -> Option<Self> {
        let ready = is_node_ready(&node);
        let (labels, status) = (node.metadata.labels?, node.status.unwrap_or_default());
        let internal = status
            .addresses
            .iter()
            .flatten()
            .filter(|address| address.type_ == "InternalIP");
        let host_ips: Option<Vec<_>> = node
            .metadata
            .annotations
            .unwrap_or_default()
            .get(keys::HOST_IPS)
            .map(|ips| ips.split(',').map(str::to_owned).collect());
        let taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        Some(Self {
            provider: labels.get(keys::PROVIDER)?.as_str().into(),
            exists: true,
            ready,
            ips: one_of_each_family(
                host_ips
                    .unwrap_or_else(|| internal.map(|address| address.address.clone()).collect())
                    .iter(),
            ),
            allocatable: amounts(status.allocatable.as_ref()),
            taint_keys: taints.iter().map(|taint| taint.key.clone()).collect(),
            no_execute: taints
                .into_iter()
                .filter(|taint| taint.effect == "NoExecute")
                .collect(),
            labels,
        })
    }

    #[cfg(test)]
    pub fn example() -> Self {
        let (labels, allocatable, no_execute, taint_keys) = Default::default();
        Self {
            provider: "p".into(),
            exists: true,
            ready: true,
            ips: vec!["192.0.2.1".into()],
            labels,
            allocatable,
            no_execute,
            taint_keys,
        }
    }
}

struct Remote {
    connection: Connection,
    pods: ByNode<PodStatus>,
}

#[derive(Clone)]
pub enum Connection {
    /// The provider's pods are known from a snapshot that began no earlier than this, and from changes since.
    Up {
        session: Session,
        snapshot_begun: Instant,
    },
    Down {
        since: Instant,
        error: String,
    },
}

/// All that bears on one pod.
pub struct View {
    pub pod: Option<Arc<Object>>,
    pub deleted: bool,
    pub observed: Option<Arc<PodStatus>>,
    /// The pod's node, if it is this provider's and its pods are known.
    pub node: Option<Arc<NodeFacts>>,
    /// The node is another of our providers'.
    pub foreign: bool,
    pub connection: Connection,
}

impl World {
    pub fn new(providers: &[Provider]) -> Self {
        let names = || providers.iter().map(|provider| provider.name.clone());
        let down = || Connection::Down {
            since: Instant::now(),
            error: "not connected yet".to_owned(),
        };
        let providers = names()
            .map(|name| {
                (
                    name,
                    Remote {
                        connection: down(),
                        pods: ByNode::default(),
                    },
                )
            })
            .collect();
        Self {
            lanes: names().map(|name| (name, Lane::default())).collect(),
            state: Mutex::new(State {
                providers,
                ..Default::default()
            }),
        }
    }

    pub fn serves(&self, provider: &str) -> bool {
        self.lanes.contains_key(provider)
    }

    pub fn queue(&self, provider: &ProviderName) -> &Queue<PodUid> {
        &self.lanes[provider].queue
    }

    /// Signalled when a pod's absence at the provider needs a new snapshot to prove it.
    pub fn snapshot_wanted(&self, provider: &ProviderName) -> &Notify {
        &self.lanes[provider].snapshot_wanted
    }

    /// `last_node` is where the pod was, for when neither side lists it any more.
    pub fn view(&self, provider: &ProviderName, uid: &PodUid, last_node: Option<&str>) -> View {
        let mut state = self.state.lock();
        self.queue(provider).look(uid);
        let deleted = state.deleted.remove(uid);
        let remote = &state.providers[provider];
        let (pod, observed) = (state.pods.get(uid).cloned(), remote.pods.get(uid).cloned());
        // The cluster's word comes first: a provider cannot claim a pod by naming one of its own nodes.
        let name = pod
            .as_ref()
            .map(|pod| &*pod.node_name)
            .or(last_node)
            .or(observed.as_ref().map(|seen| &*seen.node_name));
        let node = name
            .filter(|name| state.covered.contains(*name))
            .and_then(|name| state.nodes.get(name));
        let foreign = node.is_some_and(|node| node.provider != *provider);
        View {
            pod,
            deleted,
            observed,
            node: node.filter(|_| !foreign).cloned(),
            foreign,
            connection: remote.connection.clone(),
        }
    }

    pub fn provider_of(&self, node: &str) -> Option<ProviderName> {
        self.state
            .lock()
            .nodes
            .get(node)
            .map(|node| node.provider.clone())
    }

    /// Whether the provider may be running a pod in the namespace that is not among the `known`.
    pub fn runs_other_pods(
        &self,
        provider: &ProviderName,
        namespace: &str,
        known: impl Fn(&PodUid) -> bool,
    ) -> bool {
        let remote = &self.state.lock().providers[provider];
        let ended = |pod: &PodStatus| {
            pod.stopped
                || (!pod.containers.is_empty()
                    && pod
                        .containers
                        .iter()
                        .all(|container| container.terminated().is_some()))
        };
        matches!(remote.connection, Connection::Down { .. })
            || remote
                .pods
                .all()
                .iter()
                .any(|(uid, pod)| pod.namespace == namespace && !known(uid) && !ended(pod))
    }

    /// How many pods the provider lists, while it is connected.
    pub fn held_by(&self, provider: &ProviderName) -> Option<usize> {
        let remote = &self.state.lock().providers[provider];
        matches!(remote.connection, Connection::Up { .. }).then_some(remote.pods.all().len())
    }

    pub fn node_names(&self) -> BTreeSet<NodeName> {
        self.state.lock().nodes.keys().cloned().collect()
    }

    /// Takes in a Node of one of our providers, or `None` for one that now belongs to somebody else.
    pub fn set_node(&self, name: NodeName, facts: Option<NodeFacts>) {
        let mut state = self.state.lock();
        if state.nodes.get(&name).map(Arc::as_ref) != facts.as_ref() {
            self.queue_node(&state, &name);
            match facts {
                Some(facts) => state.nodes.insert(name.clone(), facts.into()),
                None => state.nodes.remove(&name),
            };
            self.queue_node(&state, &name);
        }
    }

    pub fn delete_node(&self, name: &str) {
        if let Some(node) = self.state.lock().nodes.get_mut(name) {
            Arc::make_mut(node).exists = false;
        }
    }

    /// Forgets deleted Nodes that have no pods left on either side.
    pub fn prune_nodes(&self) {
        let State {
            nodes,
            pods,
            providers,
            ..
        } = &mut *self.state.lock();
        let observed = |name: &str| {
            providers
                .values()
                .any(|remote| remote.pods.on(name).next().is_some())
        };
        nodes.retain(|name, node| node.exists || pods.on(name).next().is_some() || observed(name));
    }

    /// Takes in every pod of the covered nodes.
    pub fn replace_pods(&self, covered: BTreeSet<NodeName>, pods: Vec<Object>) {
        let mut state = self.state.lock();
        let old = std::mem::replace(&mut state.pods, pods.into_iter().collect());
        for (side, other) in [(&old, &state.pods), (&state.pods, &old)] {
            let differing = side
                .all()
                .iter()
                .filter(|(uid, pod)| other.get(uid) != Some(pod));
            differing.for_each(|(uid, pod)| self.queue_pod(&state, uid, &pod.node_name));
        }
        let was_covered = std::mem::replace(&mut state.covered, covered);
        state
            .covered
            .difference(&was_covered)
            .for_each(|node| self.queue_node(&state, node));
    }

    /// Takes in a pod from the cache, unless the answer to one of our own requests was newer.
    pub fn put_pod(&self, pod: Object) {
        let (mut state, uid) = (self.state.lock(), PodUid::from(pod.uid.as_str()));
        if state
            .pods
            .get(&uid)
            .is_none_or(|held| is_older(&held.resource_version, &pod.resource_version))
        {
            self.nudge_pod(&state, &uid, &pod.node_name);
            state.pods.insert(pod);
        }
    }

    /// Takes in the API server's answer about a pod that was `known`. It never brings back a deleted pod, and
    /// queues nothing: the worker that asked goes on with it.
    pub fn refresh_pod(&self, known: &Object, pod: Object) {
        let pods = &mut self.state.lock().pods;
        if let Some(held) = pods.get(&pod.uid)
            && (held.resource_version == known.resource_version
                || is_older(&held.resource_version, &pod.resource_version))
        {
            pods.insert(Object {
                traceparent: held.traceparent.clone(),
                ..pod
            });
        }
    }

    pub fn delete_pod(&self, uid: &str) {
        let (mut state, uid) = (self.state.lock(), PodUid::from(uid));
        if let Some(pod) = state.pods.remove(&uid)
            && state.nodes.contains_key(pod.node_name.as_str())
        {
            self.nudge_pod(&state, &uid, &pod.node_name);
            state.deleted.insert(uid);
        }
    }

    /// Takes in a provider's whole snapshot.
    pub fn connect(
        &self,
        provider: &ProviderName,
        session: Session,
        snapshot_begun: Instant,
        pods: Entries<PodStatus>,
    ) {
        let pods = pods.into_values().flatten().collect();
        let mut state = self.state.lock();
        let remote = Remote {
            connection: Connection::Up {
                session,
                snapshot_begun,
            },
            pods,
        };
        if let Some(old) = state.providers.insert(provider.clone(), remote) {
            old.pods
                .all()
                .keys()
                .for_each(|uid| self.queue(provider).add(uid.clone()));
        }
        self.queue_provider(&state, provider);
    }

    pub fn observe(&self, provider: &ProviderName, changes: Entries<PodStatus>) {
        let mut state = self.state.lock();
        let Some(remote) = state.providers.get_mut(provider) else {
            return;
        };
        for (uid, seen) in changes {
            let uid = PodUid::from(uid.as_str());
            match seen {
                Some(seen) => remote.pods.insert(seen),
                None => drop(remote.pods.remove(&uid)),
            }
            self.queue(provider).nudge(uid);
        }
    }

    pub fn disconnect(&self, provider: &ProviderName, error: String) {
        let mut state = self.state.lock();
        let Some(remote) = state.providers.get_mut(provider) else {
            return;
        };
        match &mut remote.connection {
            Connection::Down { error: last, .. } => *last = error,
            up => {
                *up = Connection::Down {
                    since: Instant::now(),
                    error,
                };
                self.queue_provider(&state, provider);
            }
        }
    }

    pub fn queue_pods(&self, chosen: impl Fn(&Object) -> bool) {
        let state = self.state.lock();
        state
            .pods
            .all()
            .iter()
            .filter(|(_, pod)| chosen(pod))
            .for_each(|(uid, pod)| self.queue_pod(&state, uid, &pod.node_name));
    }

    fn queue_pod(&self, state: &State, uid: &PodUid, node: &str) {
        if let Some(node) = state.nodes.get(node) {
            self.queue(&node.provider).add(uid.clone());
        }
    }

    /// For a change that the pod's next [`World::view`] shows, such as the echo of its worker's own write.
    fn nudge_pod(&self, state: &State, uid: &PodUid, node: &str) {
        if let Some(node) = state.nodes.get(node) {
            self.queue(&node.provider).nudge(uid.clone());
        }
    }

    fn queue_provider(&self, state: &State, provider: &ProviderName) {
        let own = state
            .nodes
            .iter()
            .filter(|(_, node)| node.provider == *provider);
        own.for_each(|(name, _)| self.queue_node(state, name));
    }

    /// Queues every pod that either side has on the node.
    fn queue_node(&self, state: &State, node: &str) {
        let observed = state
            .providers
            .values()
            .flat_map(|remote| remote.pods.on(node));
        state
            .pods
            .on(node)
            .chain(observed)
            .for_each(|uid| self.queue_pod(state, uid, node));
    }
}
