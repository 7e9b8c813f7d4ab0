use farnode_proto::provider::{
    ContainerRunning, ContainerStatus, ContainerTerminated, container_status::State,
};
use serde_json::{Value, json};

use super::*;

fn pod(spec: Value) -> Pod {
    serde_json::from_value(json!({"metadata": {"uid": "u", "generation": 1}, "spec": spec}))
        .unwrap()
}

fn two_containers(policy: &str) -> Pod {
    pod(json!({"restartPolicy": policy, "containers": [{"name": "a"}, {"name": "b"}]}))
}

fn node(ready: bool) -> NodeFacts {
    NodeFacts {
        ready,
        ..NodeFacts::example()
    }
}

/// Containers as "a=run b=0 c=wait".
fn reported(states: &str) -> proto::PodStatus {
    let containers = states.split_whitespace().map(|pair| {
        let (name, state) = pair.split_once('=').unwrap();
        let state = match state {
            "wait" => None,
            "run" | "unready" => Some(State::Running(ContainerRunning {
                unready: state == "unready",
                ..Default::default()
            })),
            code => Some(State::Terminated(ContainerTerminated {
                exit_code: code.parse().unwrap(),
                ..Default::default()
            })),
        };
        ContainerStatus {
            state,
            ..ContainerStatus::new(name)
        }
    });
    proto::PodStatus {
        containers: containers.collect(),
        ..Default::default()
    }
}

const DELIVERED: SpecChanges = SpecChanges {
    are_delivered: true,
    lacks_ephemeral: false,
    held_resize: None,
};

fn advance(pod: &mut Pod, report: Situation, second: i64) -> Value {
    pod.status = Some(derive(
        pod,
        report,
        DELIVERED,
        &node(true),
        Timestamp::from_second(second).unwrap(),
    ));
    json!(pod.status)
}

fn condition<'a>(status: &'a Value, kind: &str) -> &'a Value {
    status["conditions"]
        .as_array()
        .unwrap()
        .iter()
        .find(|condition| condition["type"] == kind)
        .unwrap()
}

#[test]
fn the_phase_follows_the_containers_and_the_restart_policy() {
    for (policy, states, stopped, phase, ready) in [
        ("Always", "a=run", false, "Pending", "False"),
        ("Always", "a=run b=run", false, "Running", "True"),
        ("Always", "a=run b=unready", false, "Running", "False"),
        ("Always", "a=0 b=0", false, "Running", "False"),
        ("Always", "a=0 b=0", true, "Succeeded", "False"),
        ("Always", "a=0 b=143", true, "Failed", "False"),
        ("Always", "a=0 b=wait", true, "Failed", "False"),
        ("OnFailure", "a=0 b=1", false, "Running", "False"),
        ("OnFailure", "a=0 b=0", false, "Succeeded", "False"),
        ("Never", "a=1 b=run", false, "Running", "False"),
        ("Never", "a=1 b=0", false, "Failed", "False"),
    ] {
        let observed = proto::PodStatus {
            stopped,
            ..reported(states)
        };
        let status = advance(
            &mut two_containers(policy),
            Situation::Listed(&observed, None),
            1,
        );
        assert_eq!(
            [&status["phase"], &condition(&status, "Ready")["status"]],
            [phase, ready],
            "{policy} {states}"
        );
    }
}

#[test]
fn init_containers_and_sidecars_hold_the_phase() {
    let inits = json!([{"name": "side", "restartPolicy": "Always"}, {"name": "init"}]);
    for (states, phase, initialized) in [
        ("side=run init=run", "Pending", "False"),
        ("side=run init=0", "Pending", "True"),
        ("side=run init=0 app=0", "Running", "True"),
        ("side=143 init=0 app=0", "Succeeded", "True"),
        ("side=run init=1", "Pending", "False"),
        ("side=0 init=1", "Failed", "False"),
    ] {
        let mut pod = pod(json!({
            "restartPolicy": "Never",
            "initContainers": inits,
            "containers": [{"name": "app"}],
        }));
        let status = advance(&mut pod, Situation::Listed(&reported(states), None), 1);
        assert_eq!(
            [
                &status["phase"],
                &condition(&status, "Initialized")["status"]
            ],
            [phase, initialized],
            "{states}"
        );
    }
}

#[test]
fn the_same_report_later_gives_the_same_status() {
    let notice = Notice::new("Why", "because");
    let mut restarted = reported("a=run b=1");
    restarted.containers[0].last_termination = Some(Default::default());
    let running = reported("a=run b=run");
    let mut pod = two_containers("Always");
    let reports = [
        Situation::Waiting(Some(&notice)),
        Situation::Listed(&running, None),
        Situation::Listed(&restarted, None),
        Situation::Waiting(None),
        Situation::Ended(Some(&notice)),
    ];
    for (index, report) in (0..).zip(reports) {
        assert_eq!(
            advance(&mut pod, report, index * 100 + 1),
            advance(&mut pod, report, index * 100 + 50),
            "{index}"
        );
    }
}

#[test]
fn other_writers_conditions_survive_and_gate_readiness() {
    let mut pod = pod(
        json!({"containers": [{"name": "a"}], "readinessGates": [{"conditionType": "x.io/gate"}]}),
    );
    let running = reported("a=run");
    let closed = advance(&mut pod, Situation::Listed(&running, None), 1);
    assert_eq!(
        condition(&closed, "Ready")["reason"],
        "ReadinessGatesNotReady"
    );

    let gate = json!({"type": "x.io/gate", "status": "True", "reason": "Theirs"});
    pod.status
        .as_mut()
        .unwrap()
        .conditions
        .as_mut()
        .unwrap()
        .push(serde_json::from_value(gate.clone()).unwrap());
    let open = advance(&mut pod, Situation::Listed(&running, None), 2);
    assert_eq!(
        (
            condition(&open, "x.io/gate"),
            &condition(&open, "Ready")["status"]
        ),
        (&gate, &json!("True"))
    );
    assert_eq!(
        condition(&open, "ContainersReady"),
        condition(&closed, "ContainersReady")
    );

    let status = json!(derive(
        &pod,
        Situation::Listed(&running, None),
        DELIVERED,
        &node(false),
        Timestamp::UNIX_EPOCH
    ));
    assert_eq!(condition(&status, "Ready")["reason"], "NodeNotReady");
}

#[test]
fn a_lost_pod_keeps_the_exit_codes_that_are_known() {
    let mut pod = two_containers("Never");
    advance(&mut pod, Situation::Listed(&reported("a=3 b=run"), None), 1);
    let status = advance(
        &mut pod,
        Situation::Ended(Some(&Notice::new("Lost", "gone"))),
        2,
    );
    let ended = |index: usize| &status["containerStatuses"][index]["state"]["terminated"];
    assert_eq!(
        [&status["phase"], &status["reason"], &ended(1)["reason"]],
        ["Failed", "Lost", "ContainerStatusUnknown"]
    );
    assert_eq!([&ended(0)["exitCode"], &ended(1)["exitCode"]], [3, 137]);
}

#[test]
fn nonsense_from_a_provider_still_gives_a_valid_status() {
    let mut observed = reported("a=run stranger=run");
    observed.ips = ["junk", "10.0.0.1", "10.0.0.2", "FD00::1"]
        .map(String::from)
        .into();
    observed.containers[0].restart_count = u32::MAX;
    let status = advance(
        &mut two_containers("Always"),
        Situation::Listed(&observed, None),
        1,
    );
    assert_eq!(
        status["podIPs"],
        json!([{"ip": "10.0.0.1"}, {"ip": "fd00::1"}])
    );
    assert_eq!(status["containerStatuses"].as_array().unwrap().len(), 2);
    assert_eq!(status["containerStatuses"][0]["restartCount"], i32::MAX);
}

#[test]
fn a_pod_with_sixty_thousand_containers_gets_a_status_that_can_be_written() {
    let each = |entry: fn(usize) -> serde_json::Value| Vec::from_iter((0..60_000).map(entry));
    let pod = serde_json::json!({
        "metadata": {},
        "spec": {
            "containers": each(|number| serde_json::json!({"name": format!("c{number}")})),
        },
    });
    let pod: Pod = serde_json::from_value(pod).unwrap();
    let refusal = Notice::new("PodTooLarge", "it is too large");
    let situation = Situation::Ended(Some(&refusal));
    let status = derive(
        &pod,
        situation,
        DELIVERED,
        &NodeFacts::example(),
        Timestamp::UNIX_EPOCH,
    );
    assert_eq!(status.phase.as_deref(), Some("Failed"));
    assert!(serde_json::to_string(&status).unwrap().len() < 4096);
}

/// A running pod whose container has a memory limit of 1Gi, and whose spec then asks for 2Gi.
fn resized() -> Pod {
    let spec = |amount| {
        let resources = json!({"requests": {"memory": amount}, "limits": {"memory": amount}});
        json!({"containers": [{"name": "a", "resources": resources}]})
    };
    let mut pod = pod(spec("1Gi"));
    advance(&mut pod, Situation::Listed(&reported("a=run"), None), 1);
    pod.spec = serde_json::from_value(spec("2Gi")).unwrap();
    pod.metadata.generation = Some(2);
    pod
}

/// The observed generation, the request that is allocated, the limit in force, and any condition.
fn resize_summary(report: &proto::PodStatus, changes: SpecChanges) -> String {
    let situation = Situation::Listed(report, None);
    let status = derive(
        &resized(),
        situation,
        changes,
        &node(true),
        Timestamp::UNIX_EPOCH,
    );
    let status = json!(status);
    let container = &status["containerStatuses"][0];
    let mut words = vec![
        &status["observedGeneration"],
        &container["allocatedResources"]["memory"],
        &container["resources"]["limits"]["memory"],
    ];
    for condition in status["conditions"].as_array().unwrap() {
        if condition["type"].as_str().unwrap().starts_with("PodResize") {
            assert_eq!(condition["observedGeneration"], 2);
            words.extend([&condition["type"], &condition["reason"]]);
        }
    }
    let words: Vec<_> = words.iter().map(ToString::to_string).collect();
    words.join(" ").replace('"', "")
}

#[test]
fn the_observed_generation_and_the_resources_move_only_with_the_provider() {
    let plain = reported("a=run");
    assert_eq!(
        resize_summary(&plain, SpecChanges::default()),
        "1 2Gi 1Gi PodResizeInProgress null"
    );
    assert_eq!(resize_summary(&plain, DELIVERED), "2 2Gi 2Gi");

    let deferred = Notice::new("Deferred", "no room");
    let held = SpecChanges {
        held_resize: Some(&deferred),
        ..DELIVERED
    };
    assert_eq!(
        resize_summary(&plain, held),
        "1 1Gi 1Gi PodResizePending Deferred"
    );

    let mut failing = plain;
    let old = [("memory".to_owned(), "1073741824".to_owned())];
    failing.containers[0].resources = Some(proto::ContainerResources {
        requests: old.clone().into(),
        limits: old.into(),
    });
    for (reason, expected) in [
        ("Error", "2 2Gi 1Gi PodResizeInProgress Error"),
        ("Infeasible", "1 1Gi 1Gi PodResizePending Infeasible"),
    ] {
        failing.resize_problem = Some(proto::ResizeProblem {
            reason: reason.to_owned(),
            message: String::new(),
        });
        assert_eq!(resize_summary(&failing, DELIVERED), expected);
    }
}

#[test]
fn a_containers_own_policy_decides_whether_its_pod_has_ended() {
    let on_42 = json!([{"action": "Restart", "exitCodes": {"operator": "In", "values": [42]}}]);
    for (of_pod, own, state, phase) in [
        ("Always", "Never", "a=0", "Succeeded"),
        ("Always", "Never", "a=1", "Failed"),
        ("Never", "Never", "a=42", "Running"),
        ("Never", "Always", "a=0", "Running"),
    ] {
        let container = json!({"name": "a", "restartPolicy": own, "restartPolicyRules": on_42});
        let mut pod = pod(json!({"restartPolicy": of_pod, "containers": [container]}));
        let status = advance(&mut pod, Situation::Listed(&reported(state), None), 1);
        assert_eq!(status["phase"], phase, "{of_pod} {own} {state}");
    }
}

#[test]
fn an_ephemeral_container_counts_for_nothing_and_ends_if_its_pod_is_lost() {
    let spec = json!({"containers": [{"name": "a"}], "ephemeralContainers": [{"name": "debug"}]});
    let mut pod = pod(spec);
    let status = advance(&mut pod, Situation::Listed(&reported("a=run"), None), 1);
    assert_eq!(condition(&status, "Ready")["status"], "True");

    let both = reported("a=run debug=run");
    let status = advance(&mut pod, Situation::Listed(&both, None), 2);
    assert!(status["ephemeralContainerStatuses"][0]["state"]["running"].is_object());

    advance(&mut pod, Situation::Waiting(None), 3);
    let status = advance(&mut pod, Situation::Listed(&reported("a=run"), None), 4);
    let end = &status["ephemeralContainerStatuses"][0]["state"]["terminated"];
    assert_eq!(end["reason"], "ContainerStatusUnknown");
}
