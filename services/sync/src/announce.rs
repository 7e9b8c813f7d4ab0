//! The Events that explain a change of status, as a kubelet would leave them. Pure.

use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus, Pod, PodStatus};

use crate::status::{Notice, all_statuses};

#[derive(Debug, PartialEq)]
pub struct Event {
    pub warning: bool,
    pub reason: String,
    pub message: String,
}

/// Kubelets name some Events differently from the state that they explain.
pub fn event_reason(reason: &str) -> &str {
    match reason {
        "CrashLoopBackOff" | "ImagePullBackOff" => "BackOff",
        "CreateContainerConfigError"
        | "CreateContainerError"
        | "ErrImagePull"
        | "InvalidImageName"
        | "StartError" => "Failed",
        other => other,
    }
}

/// `said` is a notice that already has its Event.
pub fn events(pod: &Pod, new: &PodStatus, said: Option<&Notice>) -> Vec<Event> {
    let warning = |reason: &Option<String>, message: &Option<String>| {
        let reason = reason.as_deref().unwrap_or_default();
        Event {
            warning: true,
            reason: event_reason(reason).to_owned(),
            message: message.as_deref().unwrap_or(reason).to_owned(),
        }
    };
    let mut events = Vec::new();
    let unchanged = pod
        .status
        .as_ref()
        .is_some_and(|old| (&old.reason, &old.message) == (&new.reason, &new.message));
    if new.reason.is_some()
        && !unchanged
        && said.is_none_or(|said| Some(&said.reason) != new.reason.as_ref())
    {
        events.push(warning(&new.reason, &new.message));
    }

    let (blank, nothing) = (ContainerStatus::default(), ContainerState::default());
    let ephemeral = pod
        .status
        .iter()
        .flat_map(|status| status.ephemeral_container_statuses.iter().flatten());
    let old: Vec<_> = all_statuses(pod).chain(ephemeral).collect();
    for container in new
        .init_container_statuses
        .iter()
        .chain(&new.container_statuses)
        .chain(&new.ephemeral_container_statuses)
        .flatten()
    {
        let before = old
            .iter()
            .find(|old| old.name == container.name)
            .copied()
            .unwrap_or(&blank);
        let (was, is) = (
            before.state.as_ref().unwrap_or(&nothing),
            container.state.as_ref().unwrap_or(&nothing),
        );
        let new_run = container.restart_count > before.restart_count;
        let last = container
            .last_state
            .as_ref()
            .and_then(|last| last.terminated.as_ref())
            .filter(|_| container.last_state != before.last_state);
        let ended = is
            .terminated
            .as_ref()
            .filter(|_| is.terminated != was.terminated);
        let could_not_start = |reason: &Option<String>| {
            matches!(
                reason.as_deref(),
                Some("StartError" | "ProviderUnsupported")
            )
        };
        match ended.or(last) {
            Some(ended) if could_not_start(&ended.reason) && ended.reason != new.reason => {
                events.push(warning(&ended.reason, &ended.message))
            }
            _ if (is.running.is_some()
                || ended.is_some_and(|ended| ended.started_at.is_some()))
                && (new_run || was.running.is_none()) =>
            {
                events.push(Event {
                    warning: false,
                    reason: "Started".to_owned(),
                    message: format!("Started container {}", container.name),
                });
            }
            _ => {}
        }
        let routine = |reason: &Option<String>| {
            *reason == new.reason
                || matches!(
                    reason.as_deref(),
                    Some("ContainerCreating" | "PodInitializing")
                )
        };
        if let Some(waiting) = is
            .waiting
            .as_ref()
            .filter(|waiting| !routine(&waiting.reason) && (new_run || is.waiting != was.waiting))
        {
            events.push(warning(&waiting.reason, &waiting.message));
        }
    }
    events
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn reasons(before: Value, after: Value) -> Vec<String> {
        let status = |state| json!({"containerStatuses": [{"name": "c", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state}]});
        let pod = serde_json::from_value(json!({"status": status(before)})).unwrap();
        events(&pod, &serde_json::from_value(status(after)).unwrap(), None)
            .into_iter()
            .map(|event| event.reason)
            .collect()
    }

    #[test]
    fn each_change_is_explained_once() {
        let (creating, running) = (
            json!({"waiting": {"reason": "ContainerCreating"}}),
            json!({"running": {}}),
        );
        let looping = json!({"waiting": {"reason": "CrashLoopBackOff"}});
        assert_eq!(reasons(json!({}), creating.clone()), [""; 0]);
        assert_eq!(reasons(creating.clone(), running.clone()), ["Started"]);
        assert_eq!(reasons(running.clone(), running.clone()), [""; 0]);
        assert_eq!(reasons(running, looping.clone()), ["BackOff"]);
        assert_eq!(reasons(looping.clone(), looping), [""; 0]);
        assert_eq!(
            reasons(
                creating,
                json!({"terminated": {"exitCode": 128, "reason": "StartError"}})
            ),
            ["Failed"]
        );
    }
}
