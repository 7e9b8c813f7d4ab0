//! Passes on the remote's Events about our pods.

use farnode_kube::watch::{self, Event, Target};
use farnode_proto::provider::{PodEvent, PodStatus};
use k8s_openapi::api::core::v1 as k8s;

use crate::{backend::Provider, remote::Resource};

/// sync leaves its own for these, from the pod's status.
const TOLD_AT_HOME: &[&str] = &[
    "Scheduled",
    "FailedScheduling",
    "Started",
    "Killing",
    "BackOff",
];

/// Its resourceVersion is its sequence number, so that one which is listed again, also by our successor, is not new.
fn add(status: &mut PodStatus, event: k8s::Event) {
    let sequence = event
        .metadata
        .resource_version
        .and_then(|version| version.parse().ok())
        .unwrap_or_default();
    let reason = event
        .reason
        .filter(|reason| !TOLD_AT_HOME.contains(&reason.as_str()));
    if let (Err(index), Some(reason)) = (
        status
            .events
            .binary_search_by_key(&sequence, |held| held.sequence),
        reason,
    ) {
        let message = farnode_server::text::one_line(&event.message.unwrap_or_default());
        status.events.insert(
            index,
            PodEvent {
                sequence,
                reason,
                message,
                warning: event.type_.as_deref() == Some("Warning"),
            },
        );
        status
            .events
            .drain(..status.events.len().saturating_sub(16));
    }
}

impl Provider {
    pub async fn follow_events(&self) {
        let target = Target {
            path: "/api/v1/events".to_owned(),
            labels: None,
            fields: Some("involvedObject.kind=Pod".to_owned()),
        };
        watch::follow(
            &self.remote.client,
            &target,
            |event: Event<k8s::Event>| match event {
                Event::Applied(event) => {
                    let about = event.involved_object.clone();
                    let place = (
                        about.namespace.unwrap_or_default(),
                        about.name.unwrap_or_default(),
                    );
                    let of_another = self
                        .store(Resource::Pod)
                        .get(&place)
                        .zip(about.uid)
                        .is_some_and(|(pod, uid)| pod.uid != uid);
                    let pods = self.pods.lock();
                    if let Some(held) = pods
                        .by_place
                        .get(&place)
                        .and_then(|uid| pods.held.get(uid))
                        .filter(|_| !of_another)
                    {
                        held.reporter.report(|status| add(status, event));
                    }
                }
                Event::Listed | Event::Failed(_) => _ = self.events_listed.send_replace(true),
                _ => {}
            },
        )
        .await;
    }
}
