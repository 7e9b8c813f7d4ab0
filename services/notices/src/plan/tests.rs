use super::{Ec2Report::*, *};
use crate::notice::{InstanceEventKind::*, InstanceId};

const MAINTENANCE: InstanceEventKind = Maintenance { ends: None };

/// Every notice here is from second 0.
fn at(second: i64) -> Timestamp {
    Timestamp::from_second(2_000_000_000 + second).unwrap()
}

fn up_since(second: i64) -> Ec2Report {
    Up { since: at(second) }
}

fn policy() -> NoticePolicy {
    NoticePolicy {
        groups: vec!["workers".parse().unwrap(), " spot-* ".parse().unwrap()],
        join_wait: Duration::from_secs(60),
        hook_timeout: Duration::from_secs(1800),
        heartbeat_interval: Duration::from_secs(20),
        delete_blocked: true,
    }
}

fn event(kind: InstanceEventKind) -> InstanceEvent {
    InstanceEvent {
        tag: String::new(),
        instance: InstanceId::parse("i-1").unwrap(),
        kind,
        time: at(0),
    }
}

fn hook() -> TerminationHook {
    TerminationHook {
        instance: InstanceId::parse("i-1").unwrap(),
        group: "workers".to_owned(),
        name: "drain".to_owned(),
        token: None,
        time: at(0),
    }
}

fn action(kind: InstanceEventKind, ec2: Ec2Report, second: i64) -> EventAction {
    policy().event_action(&event(kind), ec2, false, at(second))
}

#[test]
fn a_group_is_ours_by_its_whole_name_or_a_pattern() {
    let owned =
        ["workers", "spot-a", "workers-2", "a-spot-a"].map(|name| policy().owns_group(name));
    assert_eq!(owned, [true, true, false, false]);
    assert!("".parse::<GroupPattern>().is_err());
    assert!("*-a".parse::<GroupPattern>().is_err());
}

#[test]
fn a_hook_gets_its_deadline_only_for_the_last_stretch() {
    let patient = policy().hook_drain(&hook(), at(1499));
    assert_eq!((patient.deadline, patient.delete_blocked), (None, false));
    let urgent = policy().hook_drain(&hook(), at(1500));
    assert_eq!(
        (urgent.deadline, urgent.delete_blocked),
        (Some(at(1800)), true)
    );
    assert_eq!(policy().hook_drain(&hook(), at(9999)), urgent);

    let short = NoticePolicy {
        hook_timeout: Duration::from_secs(60),
        ..policy()
    };
    assert_eq!(short.hook_hurries_at(&hook()), at(30));
}

#[test]
fn each_event_drains_with_its_own_source_and_deadline() {
    let cases = [
        (SpotWarning, up_since(-9), NoticeSource::Spot, Some(at(120))),
        (SpotWarning, up_since(0), NoticeSource::Spot, Some(at(120))),
        (SpotWarning, Unavailable, NoticeSource::Spot, Some(at(120))),
        (
            SpotWarning,
            Ec2Report::Down,
            NoticeSource::State,
            Some(at(0)),
        ),
        (
            InstanceEventKind::Down,
            Ec2Report::Down,
            NoticeSource::State,
            Some(at(0)),
        ),
        (
            InstanceEventKind::Down,
            up_since(-9),
            NoticeSource::State,
            Some(at(0)),
        ),
        (
            InstanceEventKind::Down,
            NotFound,
            NoticeSource::State,
            Some(at(0)),
        ),
        (MAINTENANCE, up_since(-9), NoticeSource::Maintenance, None),
    ];
    for (kind, ec2, source, deadline) in cases {
        let EventAction::Drain(drain) = action(kind, ec2, 5) else {
            panic!("{kind:?} with {ec2:?} does not drain");
        };
        assert_eq!(
            (drain.source, drain.deadline),
            (source, deadline),
            "{kind:?} {ec2:?}"
        );
    }
}

#[test]
fn an_event_that_no_longer_holds_drains_nothing() {
    use EventAction::{Ignore, Wait, Withdraw};
    let ended = Maintenance { ends: Some(at(4)) };
    let cases = [
        (SpotWarning, up_since(1), 5, Ignore),
        (MAINTENANCE, up_since(1), 5, Ignore),
        (ended, up_since(-9), 5, Ignore),
        (SpotWarning, Unavailable, 600, Wait),
        (
            InstanceEventKind::Down,
            up_since(1),
            5,
            Withdraw(NoticeSource::ALL),
        ),
        (
            InstanceEventKind::Down,
            up_since(-9),
            60,
            Withdraw(NoticeSource::ALL),
        ),
        (
            MaintenanceOver,
            Unavailable,
            600,
            Withdraw(&[NoticeSource::Maintenance]),
        ),
        (Running, up_since(-9), 5, Withdraw(&[NoticeSource::State])),
        (Running, Ec2Report::Down, 5, Wait),
        (Running, Ec2Report::Down, 60, Ignore),
    ];
    for (kind, ec2, second, wanted) in cases {
        assert_eq!(
            action(kind, ec2, second),
            wanted,
            "{kind:?} {ec2:?} at {second}"
        );
    }
}

/// An instance is warned, stopped and started, and its notices come late, twice and in any order.
#[test]
fn a_restarted_instance_ends_up_with_no_request_whatever_the_order() {
    const STOPS: i64 = 120;
    const STARTS: i64 = 400;
    let history = [
        (Running, -500),
        (MAINTENANCE, -100),
        (SpotWarning, 0),
        (InstanceEventKind::Down, STOPS),
        (Running, STARTS + 10),
    ];
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut deliveries = Vec::new();
        for (kind, second) in history {
            for _ in 0..random.usize(1..4) {
                let event = InstanceEvent {
                    time: at(second),
                    ..event(kind)
                };
                deliveries.push((second + random.i64(..).rem_euclid(1000), event));
            }
        }
        deliveries.sort_by_key(|(second, _)| *second);

        let mut requests = Vec::new();
        for (second, event) in deliveries {
            let ec2 = match second {
                ..STOPS => up_since(-510),
                STOPS..STARTS => Ec2Report::Down,
                STARTS.. => up_since(STARTS),
            };
            match policy().event_action(&event, ec2, false, at(second)) {
                EventAction::Drain(drain) => {
                    assert!(
                        second < STARTS,
                        "seed {seed}: {event:?} drains a healthy machine"
                    );
                    if drain.source == NoticeSource::State {
                        requests.retain(|source| !NoticeSource::WARNINGS.contains(source));
                    }
                    requests.push(drain.source);
                }
                EventAction::Withdraw(sources) => {
                    requests.retain(|source| !sources.contains(source))
                }
                EventAction::Ignore | EventAction::Wait => {}
            }
        }
        assert_eq!(requests, [], "seed {seed}");
    }
}

#[test]
fn an_unclaimed_message_comes_back_ever_more_rarely_until_it_is_too_old() {
    let pause = |notice: &AwsNotice, seconds| {
        unclaimed_pause(notice, Duration::from_secs(seconds)).map(|pause| pause.as_secs())
    };
    let spot = AwsNotice::Events(vec![event(SpotWarning)]);
    let pauses = [0, 40, 3599, 3600].map(|age| pause(&spot, age));
    assert_eq!(pauses, [Some(1), Some(10), Some(300), None]);

    for notice in [
        AwsNotice::Hook(hook()),
        AwsNotice::Events(vec![event(MAINTENANCE)]),
    ] {
        assert_eq!(pause(&notice, 47 * 3600), Some(300));
        assert_eq!(pause(&notice, 48 * 3600), None);
    }
}

#[test]
fn a_stop_that_ec2_does_not_confirm_leaves_a_ready_node_alone() {
    let stop = event(InstanceEventKind::Down);
    for ec2 in [Ec2Report::Unavailable, Ec2Report::NotFound] {
        for age in [0, 300, 3000] {
            let now = later(stop.time, Duration::from_secs(age));
            let action = policy().event_action(&stop, ec2, true, now);
            assert!(matches!(action, EventAction::Wait | EventAction::Ignore));
        }
    }
}
