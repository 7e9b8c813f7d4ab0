//! Passes on the remote's Events about our pods.

use std::sync::Arc;

use farnode_kube::watch::{self, Event, WatchTarget};
use k8s_openapi::api::core::v1 as k8s;
use kube::Client;
use tokio::sync::watch::Sender;

use crate::{
    index::pods::RemotePodIndex,
    translate::{events::add_event, home_names::with_home_names, origin::RemoteName},
};

/// Events pile up in the remote and are not kept here. With large pages of them, this process's
/// memory would grow with each relist.
const PAGE_SIZE: u32 = 50;

pub struct RemoteEventForwarder {
    pods: Arc<RemotePodIndex>,
    /// Whether the first list has ended, or has failed. Pods do not wait longer for their Events.
    has_tried_list: Sender<bool>,
}

impl RemoteEventForwarder {
    pub fn new(pods: Arc<RemotePodIndex>) -> Self {
        Self {
            pods,
            has_tried_list: Sender::new(false),
        }
    }

    pub async fn wait_for_first_list(&self) {
        let _ = self
            .has_tried_list
            .subscribe()
            .wait_for(|tried| *tried)
            .await;
    }

    /// Watches the Events about all pods until dropped. Events have no labels to select ours by.
    pub async fn run(&self, client: &Client) {
        let target = WatchTarget {
            path: "/api/v1/events".to_owned(),
            labels: None,
            fields: Some("involvedObject.kind=Pod".to_owned()),
        };
        watch::follow_in_pages(client, &target, PAGE_SIZE, |change| match change {
            Event::Applied(event) => self.forward(event),
            Event::Listed | Event::Failed(_) => {
                self.has_tried_list.send_replace(true);
            }
            _ => {}
        })
        .await;
    }

    fn forward(&self, mut event: k8s::Event) {
        let about = &event.involved_object;
        let name = RemoteName {
            namespace: about.namespace.clone().unwrap_or_default(),
            name: about.name.clone().unwrap_or_default(),
        };
        // The Event may be about an earlier pod of the same name.
        if let Some(pod) = self.pods.get(&name) {
            if about.uid.as_ref().is_some_and(|uid| *uid != pod.uid) {
                return;
            }
            event.message = event
                .message
                .map(|text| with_home_names(&text, &pod.labels));
        }
        if let Some(tracked) = self.pods.table().get_by_name(&name) {
            tracked.reporter.report(|status| add_event(status, event));
        }
    }
}
