//! A relay in front of a provider, which counts the ApplyPod calls on the wire.
//!
//! A provider swallows an apply that changes nothing, so its pods cannot show that one was made.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
};

use farnode_proto::provider::{ApplyPodRequest, Capability, GetInfoResponse, WatchPodsRequest};
use farnode_server::Address;
use tokio::task::JoinHandle;

use crate::harness::{twisted::Twisted, *};

/// What has passed through a tap, over all of its provider's processes.
#[derive(Default)]
pub struct Traffic {
    /// Every ApplyPod call, by the name of its pod.
    pub applies: BTreeMap<String, Vec<ApplyPodRequest>>,
    /// The number of WatchPods calls. sync makes one at the start of each connection.
    pub pod_watches: usize,
    /// Those of the latest GetInfo answer, as the services got it.
    pub capabilities: BTreeSet<i32>,
}

pub struct Tap {
    /// Where the services call.
    front: Address,
    /// Where the provider must listen.
    pub back: Address,
    /// Left out of the provider's answer to GetInfo, from the next [`Tap::open`] on.
    pub hidden: Option<Capability>,
    traffic: Arc<Mutex<Traffic>>,
    relay: Option<JoinHandle<()>>,
}

impl Tap {
    pub fn new(rig: &Rig, provider: &str) -> Self {
        Self {
            front: rig.socket(provider),
            back: rig.socket(&format!("{provider}-back")),
            hidden: None,
            traffic: Arc::default(),
            relay: None,
        }
    }

    pub fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.traffic.lock().unwrap()
    }

    /// Waits for the provider to listen, and relays calls to that one process.
    pub async fn open(&mut self) {
        until("the provider to listen", async || {
            farnode_clients::connect(&self.back, "").await.is_ok()
        })
        .await;

        let traffic = self.traffic.clone();
        let hidden = self.hidden.map(i32::from);
        let observe = move |message: &mut dyn Any| {
            let mut traffic = traffic.lock().unwrap();
            if let Some(apply) = message.downcast_ref::<ApplyPodRequest>() {
                let pod = apply.pod.as_ref().unwrap().name.clone();
                traffic.applies.entry(pod).or_default().push(apply.clone());
            } else if message.is::<WatchPodsRequest>() {
                traffic.pod_watches += 1;
            } else if let Some(info) = message.downcast_mut::<GetInfoResponse>() {
                info.capabilities.retain(|own| Some(*own) != hidden);
                traffic.capabilities = info.capabilities.iter().copied().collect();
            }
        };
        self.relay = Some(Twisted::serve(&self.front, &self.back, Arc::new(observe)).await);
    }

    /// Takes no more connections. The open ones fail once the provider's process has ended.
    pub async fn close(&mut self) {
        let relay = self.relay.take().unwrap();
        relay.abort();
        assert!(relay.await.unwrap_err().is_cancelled());
    }
}
