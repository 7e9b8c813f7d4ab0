use serde_json::{Value, json};

use super::{CopyPresence::*, *};

/// A remote pod whose container, unless it is running, ended at second 10.
fn pod(phase: &str, deleted_at_second: Option<u8>) -> Pod {
    let time = |second: u8| format!("2030-01-01T00:00:{second:02}Z");
    let state = match phase {
        "Running" => json!({"running": {}}),
        _ => json!({"terminated": {"exitCode": 0, "finishedAt": time(10)}}),
    };
    let container = json!({
        "name": "c",
        "image": "",
        "imageID": "",
        "ready": true,
        "restartCount": 0,
        "state": state,
    });
    let pod = json!({
        "metadata": {"deletionTimestamp": deleted_at_second.map(time)},
        "status": {"phase": phase, "containerStatuses": [container]},
    });
    serde_json::from_value(pod).unwrap()
}

/// After these states: whether the pod has stopped, and why it has failed or is disrupted.
fn outcome(states: &[(Pod, CopyPresence)], intent: &DeletionIntent) -> String {
    let mut status = PodStatus {
        containers: vec![ContainerStatus::new("c")],
        ..Default::default()
    };
    for (pod, presence) in states {
        update(&mut status, pod, intent, *presence);
    }
    let state = if status.stopped { "stopped" } else { "live" };
    let reason = status.disruption.map_or(status.reason, |why| why.reason);
    format!("{state} {reason}").trim_end().to_owned()
}

#[test]
fn a_deletion_fails_a_pod_only_if_it_came_before_the_end_and_not_from_us() {
    let not_by_us = DeletionIntent::None;
    for (pod, presence, expected) in [
        (pod("Running", Some(5)), MayExist, "live RemoteDeleted"),
        (pod("Succeeded", Some(5)), Gone, "stopped RemoteDeleted"),
        (pod("Running", None), Gone, "stopped RemoteDeleted"),
        (pod("Succeeded", Some(20)), Gone, "stopped"),
        (pod("Failed", None), MayExist, "stopped RemoteFailed"),
    ] {
        assert_eq!(outcome(&[(pod, presence)], &not_by_us), expected);
    }

    let ended_first = [
        (pod("Succeeded", None), MayExist),
        (pod("Succeeded", Some(10)), Gone),
    ];
    assert_eq!(outcome(&ended_first, &not_by_us), "stopped");

    let interrupted = [(pod("Succeeded", Some(5)), Gone)];
    assert_eq!(outcome(&interrupted, &DeletionIntent::Stop), "stopped");
}

#[test]
fn a_pod_is_handed_back_only_once_its_copy_is_gone() {
    let intent = DeletionIntent::HandBack("no room".into());
    let after = |presence| outcome(&[(pod("Running", Some(5)), presence)], &intent);
    assert_eq!(after(MayExist), "live");
    assert_eq!(after(Gone), "stopped RemoteUnschedulable");
}

/// A run-once copy whose containers have these names and states. Those that run are ready.
fn copy(states: &[(&str, Value)]) -> Value {
    let names = states.iter().map(|(name, _)| json!({"name": name}));
    let statuses = states.iter().map(
        |(name, state)| json!({"name": name, "state": state, "ready": !state["running"].is_null()}),
    );
    json!({
        "spec": {"restartPolicy": "Never", "containers": Vec::from_iter(names)},
        "status": {"phase": "Running", "containerStatuses": Vec::from_iter(statuses)},
    })
}

fn running() -> Value {
    json!({"running": {}})
}

fn exited(code: i32) -> Value {
    json!({"terminated": {"exitCode": code}})
}

/// The status of a pod with these containers at home, after its copy has been in these states.
fn reported(own: &[&str], states: &[&Value]) -> PodStatus {
    let mut status = PodStatus {
        containers: own.iter().map(|name| ContainerStatus::new(name)).collect(),
        ..Default::default()
    };
    for state in states {
        let pod = serde_json::from_value((*state).clone()).unwrap();
        update(&mut status, &pod, &DeletionIntent::None, MayExist);
    }
    status
}

fn is_ready(status: &PodStatus) -> bool {
    status.containers[0]
        .running()
        .is_some_and(|run| !run.unready)
}

#[test]
fn the_last_containers_end_waits_for_the_phase_and_so_for_its_cause() {
    let one_left = copy(&[("a", exited(0)), ("b", running())]);
    let ended = copy(&[("a", exited(0)), ("b", exited(137))]);
    let status = reported(&["a", "b"], &[&one_left, &ended, &ended]);
    assert!(status.containers[0].terminated().is_some());
    assert!(status.containers[1].running().unwrap().unready);

    let mut evicted = ended.clone();
    evicted["status"]["phase"] = "Failed".into();
    evicted["status"]["conditions"] = json!([{"type": "DisruptionTarget", "status": "True"}]);
    let status = reported(&["a", "b"], &[&one_left, &ended, &evicted]);
    assert_eq!(status.containers[1].terminated().unwrap().exit_code, 137);
    assert_eq!(status.disruption.unwrap().reason, "RemoteEvicted");
}

#[test]
fn an_end_that_a_restart_follows_is_shown_at_once() {
    let mut ruled = copy(&[("c", exited(42))]);
    let rule = json!({"action": "Restart", "exitCodes": {"operator": "In", "values": [42]}});
    ruled["spec"]["containers"][0]["restartPolicyRules"] = json!([rule]);
    let mut always = copy(&[("c", exited(42))]);
    always["spec"]["containers"][0]["restartPolicy"] = "Always".into();
    for state in [ruled, always] {
        assert!(
            reported(&["c"], &[&state]).containers[0]
                .terminated()
                .is_some()
        );
    }
}

#[test]
fn what_the_remote_has_added_keeps_the_pod_unready_and_is_named() {
    let all_ready = copy(&[("c", running()), ("proxy", running())]);
    assert!(is_ready(&reported(&["c"], &[&all_ready])));

    let mut unready = all_ready.clone();
    unready["status"]["containerStatuses"][1]["ready"] = false.into();
    let mut gated = all_ready.clone();
    gated["spec"]["readinessGates"] = json!([{"conditionType": "lb.test/registered"}]);
    let mut stuck = copy(&[("c", json!({"waiting": {"reason": "PodInitializing"}}))]);
    stuck["spec"]["initContainers"] = json!([{"name": "setup"}]);
    let crashing = json!({"waiting": {"reason": "CrashLoopBackOff"}});
    stuck["status"]["initContainerStatuses"] = json!([{"name": "setup", "state": crashing}]);

    for (state, named) in [
        (unready, "proxy"),
        (gated, "lb.test/registered"),
        (stuck, "setup"),
    ] {
        let status = reported(&["c"], &[&state]);
        assert!(!is_ready(&status), "{state}");
        assert_eq!(status.reason, "RemoteNotReady");
        assert!(status.message.ends_with(named), "{}", status.message);

        let recovered = reported(&["c"], &[&state, &all_ready]);
        assert!(is_ready(&recovered) && recovered.reason.is_empty());
    }
}

#[test]
fn an_added_containers_exit_code_does_not_fail_the_pod() {
    let mut failed = copy(&[("c", exited(0)), ("proxy", exited(1))]);
    failed["status"]["phase"] = "Failed".into();
    let status = reported(&["c"], &[&failed]);
    assert!(status.stopped && status.reason.is_empty());
}

#[test]
fn an_ephemeral_container_is_reported_but_never_said_to_have_succeeded() {
    let mut state = copy(&[("c", running())]);
    state["status"]["ephemeralContainerStatuses"] = json!([{"name": "debug", "state": running()}]);
    state["status"]["hostIP"] = "192.0.2.7".into();
    let status = reported(&["c", "debug"], &[&state]);
    assert!(is_ready(&status) && status.containers[1].running().is_some());
    assert_eq!(status.host_ips, ["192.0.2.7"]);

    let mut succeeded = copy(&[("c", exited(0))]);
    succeeded["status"]["phase"] = "Succeeded".into();
    assert_eq!(
        reported(&["c", "debug"], &[&succeeded]).containers[1].state,
        None
    );
}
