//! `farnode notices aws`, against moto and the real taint service. AWS itself is never called.

mod credentials;
mod events;
mod hooks;
mod messages;
mod moto;
mod reader;
mod stub;

use std::ops::Deref;

use self::{
    moto::{MOTO, element},
    reader::Reader,
};
use crate::fixtures::*;

/// A cluster's services and a reader of its queue, which has not been started.
struct Site {
    reader: Reader,
    mock: Mock,
}

impl Deref for Site {
    type Target = Reader;

    fn deref(&self) -> &Reader {
        &self.reader
    }
}

/// An instance that has joined as a Node. Its one pod holds up a drain until it is released.
struct Machine {
    node: String,
    id: String,
}

impl Site {
    async fn new(name: &str) -> Self {
        let (rig, mock) = Rig::with_mock(name).await;
        rig.taint("").await;
        let reader = Reader::new(rig, &MOTO).await;
        Self { reader, mock }
    }

    async fn launch(&self) -> String {
        let parameters = [("ImageId", "ami-1"), ("MinCount", "1"), ("MaxCount", "1")];
        let launched = MOTO.query("ec2", "RunInstances", &parameters).await;
        element(&launched, "instanceId").to_owned()
    }

    async fn machine(&self, name: &str) -> Machine {
        self.join(name, self.launch().await).await
    }

    async fn join(&self, name: &str, id: String) -> Machine {
        let name = format!("{}-{name}", self.rig.name);
        // The pod comes first, so that no drain finds the node empty.
        let pod = json!({
            "metadata": {"finalizers": ["farnode.dev/test"]},
            "spec": {"nodeName": name, "volumes": [{"name": "scratch", "emptyDir": {}}]},
        });
        self.rig.pod(&name, pod).await;

        let mut offer = node(&name);
        offer.provider_id = format!("aws:///eu-west-1a/{id}");
        self.mock.ledger.offer(offer);
        let is_listed = async || self.rig.nodes("list").await.ok().contains(&id);
        until("the taint service to list the node", is_listed).await;
        Machine { node: name, id }
    }

    /// Waits until the machine's pod has been evicted, and so holds up the drain.
    async fn wait_for_eviction(&self, machine: &Machine) -> Value {
        let is_evicted = |pod: &Value| pod["metadata"]["deletionTimestamp"].is_string();
        self.rig.wait("pods", &machine.node, is_evicted).await
    }

    async fn release(&self, machine: &Machine) {
        let patch = json!({"metadata": {"finalizers": null}});
        self.rig.patch("pods", &machine.node, patch).await;
    }

    /// The phase of the machine's drain, which is empty if it has none.
    async fn drain_state(&self, machine: &Machine) -> String {
        let node = self.rig.get("nodes", &machine.node).await;
        text(&node["metadata"]["annotations"]["farnode.dev/drain-state"]).to_owned()
    }

    async fn is_cordoned(&self, machine: &Machine) -> bool {
        self.rig.get("nodes", &machine.node).await["spec"]["unschedulable"] == true
    }
}
