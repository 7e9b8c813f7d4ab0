use farnode_proto::provider::Container;

use super::*;

const BASE: Duration = Duration::from_secs(10);

/// Names that begin with `init` or `side` have that role.
fn pod(names: &[&str], policy: RestartPolicy) -> Pod {
    let containers = names.iter().map(|name| Container {
        name: name.to_string(),
        sidecar: name.starts_with("side"),
        ..Default::default()
    });
    let (init_containers, containers) =
        containers.partition(|spec| spec.sidecar || spec.name.starts_with("init"));
    Pod {
        init_containers,
        containers,
        restart_policy: policy.into(),
        ..Default::default()
    }
}

fn exited(name: &str, code: i32) -> ContainerStatus {
    let mut status = ContainerStatus::new(name);
    status.start();
    status.terminate(code, "", String::new());
    status
}

fn failed_pull() -> PrepareError {
    PrepareError::Pull {
        image: "web".into(),
        cause: "not found".into(),
    }
}

#[test]
fn a_failed_pull_backs_off_as_under_a_kubelet_and_ends_nothing() {
    let mut life = Lifecycle::new(&pod(&["a", "b"], RestartPolicy::Never), BASE);
    let status = ContainerStatus::new("a");
    let mut now = Instant::now();
    let mut lengths = Vec::new();
    for _ in 0..7 {
        assert_eq!(
            life.next_action(&status, false, now),
            ContainerAction::Start
        );
        life.prepare_failed("a", &failed_pull(), now);
        let failed_at = now;
        for reason in ["ErrImagePull", "ImagePullBackOff"] {
            let ContainerAction::Wait(wait) = life.next_action(&status, false, now) else {
                panic!("no {reason}")
            };
            assert_eq!(wait.reason, reason);
            now = wait.until;
        }
        lengths.push((now - failed_at).as_secs());
    }
    assert_eq!(lengths, [10, 20, 40, 80, 160, 300, 300]);
    assert_eq!(
        life.next_action(&ContainerStatus::new("b"), false, now),
        ContainerAction::Start
    );

    life.prepare_failed("a", &failed_pull(), now);
    life.reset_backoff("a");
    assert_eq!(
        life.next_action(&status, false, now),
        ContainerAction::Start
    );
}

#[test]
fn only_failures_that_ask_no_registry_are_retried_at_a_steady_pace() {
    let third_wait = |error: PrepareError| {
        let mut life = Lifecycle::new(&pod(&["a"], RestartPolicy::Never), BASE);
        let now = Instant::now();
        for _ in 0..3 {
            life.prepare_failed("a", &error, now);
        }
        match life.next_action(&ContainerStatus::new("a"), false, now) {
            ContainerAction::Wait(wait) => wait.until - now,
            other => panic!("{other:?}"),
        }
    };
    assert_eq!(third_wait(PrepareError::Config("root".into())), BASE * 4);
    assert_eq!(
        third_wait(PrepareError::NeverPull {
            image: "web".into()
        }),
        BASE
    );
}

#[test]
fn a_container_that_we_stopped_is_owed_a_run_even_after_exit_code_0() {
    let after = |policy, cause| {
        let mut life = Lifecycle::new(&pod(&["a"], policy), BASE);
        let now = Instant::now();
        life.run_ended("a", cause, Duration::ZERO, now);
        life.next_action(&exited("a", 0), false, now)
    };
    let done = ContainerAction::Finish(ContainerOutcome::Done);
    assert_eq!(after(RestartPolicy::OnFailure, None), done);
    assert_eq!(
        after(RestartPolicy::OnFailure, Some(StopCause::Unhealthy)),
        ContainerAction::Start
    );
    assert_eq!(
        after(RestartPolicy::Never, Some(StopCause::Unhealthy)),
        done
    );
    assert_eq!(
        after(RestartPolicy::Never, Some(StopCause::NewImage)),
        ContainerAction::Start
    );
}

#[test]
fn sidecars_stop_last_and_in_reverse() {
    let mut life = Lifecycle::new(
        &pod(&["side1", "side2", "a", "b"], RestartPolicy::Always),
        BASE,
    );
    let may_stop = |life: &Lifecycle| ["side1", "side2", "a"].map(|name| life.may_stop(name));
    assert_eq!(may_stop(&life), [false, false, true]);
    life.finished("a", ContainerOutcome::Interrupted);
    life.finished("b", ContainerOutcome::Interrupted);
    assert_eq!(may_stop(&life), [false, true, true]);
    life.finished("side2", ContainerOutcome::Interrupted);
    assert_eq!(may_stop(&life), [true, true, true]);
    assert!(!life.is_over());
}

#[test]
fn a_containers_own_policy_and_rules_come_before_its_pods() {
    use RestartPolicy::*;
    let is = |codes: &[i32]| RestartRule {
        exit_codes: codes.to_vec(),
        negated: false,
    };
    let is_not = |codes| RestartRule {
        negated: true,
        ..is(codes)
    };
    let done = ContainerAction::Finish(ContainerOutcome::Done);
    let fatal = ContainerAction::Finish(ContainerOutcome::Fatal);
    let start = ContainerAction::Start;
    for (name, of_pod, own, rules, code, expected) in [
        ("a", Always, Never, vec![], 1, &done),
        ("a", Never, Always, vec![], 0, &start),
        ("a", Always, OnFailure, vec![], 0, &done),
        ("a", Never, Never, vec![is(&[1]), is(&[42])], 42, &start),
        ("a", Never, Never, vec![is(&[42])], 1, &done),
        ("a", Never, Never, vec![is_not(&[0, 3])], 3, &done),
        ("a", Never, Never, vec![is_not(&[0, 3])], 4, &start),
        ("init", Always, Never, vec![], 1, &fatal),
        ("init", Never, Never, vec![is_not(&[3])], 1, &start),
        ("init", Never, Never, vec![is_not(&[3])], 0, &done),
    ] {
        let mut pod = pod(&[name], of_pod);
        for spec in pod.init_containers.iter_mut().chain(&mut pod.containers) {
            spec.set_restart_policy(own);
            spec.restart_rules = rules.clone();
        }
        let life = Lifecycle::new(&pod, BASE);
        let action = life.next_action(&exited(name, code), false, Instant::now());
        assert_eq!(action, *expected, "{name} {own:?} {rules:?} {code}");
    }
}

#[test]
fn an_ephemeral_container_starts_at_once_runs_once_and_holds_nothing_up() {
    let mut pod = pod(&["side", "init", "a"], RestartPolicy::Always);
    let mut life = Lifecycle::new(&pod, BASE);
    pod.ephemeral_containers.push(Container {
        name: "debug".into(),
        ..Default::default()
    });
    assert_eq!(life.add_new_containers(&pod), ["debug"]);
    assert!(life.add_new_containers(&pod).is_empty());

    let action = |status| life.next_action(&status, false, Instant::now());
    assert_eq!(
        action(ContainerStatus::new("debug")),
        ContainerAction::Start
    );
    assert_eq!(
        action(exited("debug", 1)),
        ContainerAction::Finish(ContainerOutcome::Done)
    );

    life.finished("init", ContainerOutcome::Done);
    life.finished("a", ContainerOutcome::Done);
    assert!(life.is_over() && life.may_stop("side"));
}

/// Pulls fail, runs end with any code, and the supervisor dies, all at random.
#[test]
fn whatever_happens_the_order_holds_and_a_run_once_pod_runs_once() {
    let names = ["init1", "side", "init2", "a", "b"];
    let mut pods_that_ended = 0;
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let policy = random
            .choice([RestartPolicy::Never, RestartPolicy::OnFailure])
            .unwrap();
        let pod = pod(&names, policy);
        let mut life = Lifecycle::new(&pod, BASE);
        let mut statuses = names.map(ContainerStatus::new);
        let mut now = Instant::now();
        for _ in 0..1000 {
            now += Duration::from_secs(random.u64(..30));
            if random.u8(..50) == 0 {
                life = Lifecycle::new(&pod, BASE);
                for status in statuses
                    .iter_mut()
                    .filter(|status| status.running().is_some())
                {
                    status.terminate(137, "", String::new());
                }
            }
            let index = random.usize(..names.len());
            let name = names[index];
            let (earlier, [status, ..]) = statuses.split_at_mut(index) else {
                unreachable!()
            };
            if status.running().is_some() {
                life.reached(name, Milestone::Started);
                status.terminate(i32::from(random.u8(..4) == 0), "", String::new());
                life.run_ended(name, None, Duration::ZERO, now);
                continue;
            }
            match life.next_action(status, false, now) {
                ContainerAction::WaitForTurn => {}
                ContainerAction::Wait(wait) => status.wait(wait.reason, wait.message),
                ContainerAction::Finish(outcome) => life.finished(name, outcome),
                ContainerAction::Start if random.bool() => {
                    life.prepare_failed(name, &failed_pull(), now)
                }
                ContainerAction::Start => {
                    for init in earlier
                        .iter()
                        .filter(|other| other.name.starts_with("init"))
                    {
                        assert_eq!(
                            init.terminated().map(|end| end.exit_code),
                            Some(0),
                            "seed {seed}"
                        );
                    }
                    status.start();
                    if let Some(last) = &status.last_termination
                        && name != "side"
                    {
                        assert!(
                            policy == RestartPolicy::OnFailure && last.exit_code != 0,
                            "seed {seed}"
                        );
                    }
                }
            }
            if life.is_over() {
                pods_that_ended += 1;
                break;
            }
        }
    }
    assert_eq!(pods_that_ended, 500);
}
