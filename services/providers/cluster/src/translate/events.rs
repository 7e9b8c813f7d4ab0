//! The remote's Events about a pod, as they are reported at home.

use farnode_core::text::one_line;
use farnode_proto::provider::{PodEvent, PodStatus};
use k8s_openapi::api::core::v1::Event;

/// sync records Events with these reasons itself, from the pod's status.
const RECORDED_AT_HOME: &[&str] = &[
    "Scheduled",
    "FailedScheduling",
    "Started",
    "BackOff",
    "ResizeCompleted",
    "ResizeDeferred",
    "ResizeInfeasible",
    "ResizeError",
];

/// How many of its latest Events a pod's status holds.
const KEPT_EVENTS: usize = 16;

/// Adds the Event to the status, unless it is there already or sync records its own.
pub fn add_event(status: &mut PodStatus, event: Event) {
    let Some(reason) = event.reason else { return };
    let message = one_line(&event.message.unwrap_or_default());
    // Of the Events about a kill, sync records only those for a pod's stop.
    let is_stop = reason == "Killing" && message.starts_with("Stopping container");
    if is_stop || RECORDED_AT_HOME.contains(&reason.as_str()) {
        return;
    }

    // The resourceVersion serves as the sequence number, so that an Event which is listed again,
    // even after the provider restarts, does not count as new.
    let version = event.metadata.resource_version.unwrap_or_default();
    let sequence = version.parse().unwrap_or_default();
    let events = &mut status.events;
    let Err(index) = events.binary_search_by_key(&sequence, |known| known.sequence) else {
        return;
    };

    let reported = PodEvent {
        sequence,
        reason,
        message,
        warning: event.type_.as_deref() == Some("Warning"),
    };
    events.insert(index, reported);
    let excess = events.len().saturating_sub(KEPT_EVENTS);
    events.drain(..excess);
}
