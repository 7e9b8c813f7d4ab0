//! What is known of the providers and of the cluster's Nodes. Each change queues the nodes that it concerns.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use farnode_clients::provider::Provider;
use farnode_kube::{
    is_older, keys,
    names::{NodeName, ProviderName},
    queue::Queue,
    version,
    watch::{self, Event, Target},
};
use farnode_server::Health;
use k8s_openapi::api::core::v1::Node;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::watch::{Receiver, Sender};

use crate::{
    heartbeat::{Beating, Subject},
    plan::{Word, owner},
};

pub struct World {
    queues: HashMap<ProviderName, Queue<NodeName>>,
    state: Mutex<State>,
    beating: Sender<Beating>,
}

#[derive(Default)]
struct State {
    providers: HashMap<ProviderName, Heard>,
    /// Nodes with the provider label, whoever's they are.
    live: HashMap<NodeName, Arc<Node>>,
    /// Our Nodes that somebody deleted, until they are back or no longer offered.
    deleted: HashMap<NodeName, Arc<Node>>,
    listed: bool,
}

/// What one provider has said.
#[derive(Default)]
struct Heard {
    /// Whether `nodes` comes from a watch that is still open.
    current: bool,
    silent: Option<String>,
    nodes: HashMap<NodeName, Word>,
}

/// All that bears on one node.
pub struct View {
    pub word: Word,
    pub live: Option<Arc<Node>>,
    pub deleted: Option<Arc<Node>>,
}

impl World {
    pub fn new(providers: &[Provider]) -> Self {
        let queues = providers
            .iter()
            .map(|provider| (provider.name.clone(), Queue::default()))
            .collect();
        Self {
            queues,
            state: Mutex::default(),
            beating: Sender::default(),
        }
    }

    pub fn queue(&self, provider: &ProviderName) -> &Queue<NodeName> {
        &self.queues[provider]
    }

    /// The Nodes that need heartbeats: all of ours, whatever their providers say. Were they to stop for a node that
    /// is NotReady, Kubernetes would replace our reason with "Unknown".
    pub fn beating(&self) -> Receiver<Beating> {
        self.beating.subscribe()
    }

    /// `None` until the cluster's Nodes have been listed.
    pub fn view(&self, provider: &ProviderName, name: &NodeName) -> Option<View> {
        let state = self.state.lock();
        let word = match state.providers.get(provider) {
            Some(Heard {
                silent: Some(error),
                ..
            }) => Word::Silent(error.clone()),
            Some(Heard {
                current: true,
                nodes,
                ..
            }) => nodes.get(name).cloned().unwrap_or(Word::Missing),
            _ => Word::Awaited,
        };
        state.listed.then(|| View {
            word,
            live: state.live.get(name).cloned(),
            deleted: state.deleted.get(name).cloned(),
        })
    }

    /// Takes in a provider's snapshot, or changes to it.
    pub fn hear(&self, provider: &ProviderName, words: Vec<(NodeName, Word)>, snapshot: bool) {
        let mut state = self.state.lock();
        let heard = state.providers.entry(provider.clone()).or_default();
        if snapshot {
            heard.current = true;
            heard
                .nodes
                .retain(|_, word| matches!(word, Word::Withdrawn));
        }
        for (name, word) in words {
            heard.nodes.insert(name.clone(), word);
            self.queue(provider).add(name);
        }
        if snapshot {
            self.queue_all(&state, provider);
        }
    }

    pub fn disconnect(&self, provider: &ProviderName) {
        self.state
            .lock()
            .providers
            .entry(provider.clone())
            .or_default()
            .current = false;
    }

    pub fn set_silent(&self, provider: &ProviderName, error: Option<String>) {
        let mut state = self.state.lock();
        let silent = &mut state.providers.entry(provider.clone()).or_default().silent;
        if *silent != error {
            *silent = error;
            self.queue_all(&state, provider);
        }
    }

    /// Drops what is remembered of a node that is neither offered nor in the cluster.
    pub fn forget(&self, provider: &ProviderName, name: &NodeName) {
        let mut state = self.state.lock();
        let nodes = &mut state.providers.entry(provider.clone()).or_default().nodes;
        if matches!(nodes.get(name), Some(Word::Withdrawn)) {
            nodes.remove(name);
        }
        if state
            .deleted
            .get(name)
            .is_some_and(|last| owner(last) == Some(provider))
        {
            state.deleted.remove(name);
            self.queue_node(&state, name);
        }
    }

    /// Takes in a Node from the watch or from the answer to a request, unless a newer one is known.
    pub fn observe(&self, node: Node) {
        let mut state = self.state.lock();
        let name = NodeName::from(node.name_any().as_str());
        let outdated = |known: &Arc<Node>| !is_older(version(known), version(&node));
        if !state
            .live
            .get(&name)
            .or(state.deleted.get(&name))
            .is_some_and(outdated)
        {
            self.put(&mut state, name, node);
        }
    }

    /// Notes that the Node with this UID is gone. `last` is its final state, where that is known.
    pub fn observe_deletion(&self, last: Node, by_us: bool) {
        let mut state = self.state.lock();
        let name = NodeName::from(last.name_any().as_str());
        if state
            .live
            .get(&name)
            .is_some_and(|live| live.metadata.uid == last.metadata.uid)
        {
            state.live.remove(&name);
            self.beating
                .send_if_modified(|beating| beating.remove(&name).is_some());
            if let Some(queue) = owner(&last).and_then(|owner| self.queues.get(owner)) {
                queue.add(name.clone());
                if !by_us {
                    state.deleted.insert(name.clone(), last.into());
                }
            }
            self.queue_node(&state, &name);
        }
    }

    /// Follows the Nodes that carry the provider label. This watch is our own, so heartbeats outlive the cache.
    pub async fn follow_nodes(&self, client: &Client, health: Health) {
        let target = Target {
            path: "/api/v1/nodes".to_owned(),
            labels: Some(keys::PROVIDER.to_owned()),
            fields: None,
        };
        // Nodes that were known when the list began, and have not been in it so far.
        let mut unlisted: Option<HashSet<NodeName>> = None;
        watch::follow(client, &target, |event: Event<Node>| match event {
            Event::Listing => unlisted = Some(self.state.lock().live.keys().cloned().collect()),
            Event::Applied(node) => match &mut unlisted {
                None => self.observe(node),
                // A list is believed even if it is older, as it is after a restore of etcd.
                Some(unlisted) => {
                    let name = NodeName::from(node.name_any().as_str());
                    unlisted.remove(&name);
                    self.put(&mut self.state.lock(), name, node);
                }
            },
            Event::Deleted(node) => self.observe_deletion(node, false),
            Event::Listed => {
                for name in unlisted.take().into_iter().flatten() {
                    let last = self.state.lock().live.get(&name).cloned();
                    last.into_iter()
                        .for_each(|last| self.observe_deletion(Arc::unwrap_or_clone(last), false));
                }
                self.state.lock().listed = true;
                self.queue_everything();
                health.set(true);
            }
            Event::Watching | Event::Failed(_) => {}
        })
        .await;
    }

    pub fn queue_everything(&self) {
        let state = self.state.lock();
        self.queues
            .keys()
            .for_each(|provider| self.queue_all(&state, provider));
    }

    fn put(&self, state: &mut State, name: NodeName, mut node: Node) {
        node.metadata.managed_fields = None;
        let provider = owner(&node)
            .and_then(|owner| self.queues.get_key_value(owner))
            .map(|(name, _)| name.clone());
        let subject = provider.map(|provider| Subject {
            uid: node.uid().unwrap_or_default(),
            provider,
        });
        self.beating.send_if_modified(|beating| match subject {
            Some(subject) => beating.insert(name.clone(), subject.clone()) != Some(subject),
            None => beating.remove(&name).is_some(),
        });
        state.deleted.remove(&name);
        state.live.insert(name.clone(), node.into());
        self.queue_node(state, &name);
    }

    /// Queues a node for its owner, and for every provider that offers its name.
    fn queue_node(&self, state: &State, name: &NodeName) {
        let owner = state.live.get(name).and_then(|node| owner(node));
        for (provider, queue) in &self.queues {
            if owner == Some(provider)
                || state
                    .providers
                    .get(provider)
                    .is_some_and(|heard| heard.nodes.contains_key(name))
            {
                queue.add(name.clone());
            }
        }
    }

    fn queue_all(&self, state: &State, provider: &ProviderName) {
        let owned = state
            .live
            .iter()
            .chain(&state.deleted)
            .filter(|(_, node)| owner(node) == Some(provider));
        let offered = state
            .providers
            .get(provider)
            .into_iter()
            .flat_map(|heard| heard.nodes.keys());
        owned
            .map(|(name, _)| name)
            .chain(offered)
            .for_each(|name| self.queue(provider).add(name.clone()));
    }
}

/// Our Nodes, for the kubelet API.
pub struct Served {
    pub world: Arc<World>,
    pub providers: Vec<Provider>,
}

impl farnode_kubelet_api::Nodes for Served {
    fn provider_of(&self, node: &str) -> Option<Provider> {
        let name = self.world.beating.borrow().get(node)?.provider.clone();
        self.providers
            .iter()
            .find(|provider| provider.name == name)
            .cloned()
    }

    fn only(&self) -> Option<String> {
        let ours = self.world.beating.borrow();
        ours.keys()
            .next()
            .filter(|_| ours.len() == 1)
            .map(ToString::to_string)
    }
}
