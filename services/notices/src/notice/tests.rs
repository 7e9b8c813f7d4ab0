use secrecy::ExposeSecret;
use serde_json::json;

use super::{InstanceEventKind::*, *};

const TIME: &str = "2030-01-01T00:00:00Z";
const SENT: Timestamp = Timestamp::constant(2_000_000_000, 0);
const TOKEN: &str = "71514b9d-6a40-4b26-8523-05e7ee35fa40";

fn parse(message: &Value) -> Result<AwsNotice, MalformedNotice> {
    AwsNotice::parse(&message.to_string(), SENT)
}

fn bare_hook() -> Value {
    json!({
        "LifecycleTransition": TERMINATING,
        "EC2InstanceId": "i-0abc",
        "AutoScalingGroupName": "workers",
        "LifecycleHookName": "drain",
        "LifecycleActionToken": TOKEN,
        "Time": TIME,
    })
}

fn through_sns(message: &Value) -> Value {
    json!({"Type": "Notification", "Message": message.to_string()})
}

fn event(detail_type: &str, detail: Value) -> Value {
    json!({"detail-type": detail_type, "source": "aws.ec2", "time": TIME, "detail": detail})
}

fn spot() -> Value {
    event(
        "EC2 Spot Instance Interruption Warning",
        json!({"instance-id": "i-0abc"}),
    )
}

fn state(state: &str) -> Value {
    let detail = json!({"instance-id": "i-0abc", "state": state});
    event("EC2 Instance State-change Notification", detail)
}

fn health(entities: Value) -> Value {
    let detail = json!({
        "service": "EC2",
        "eventTypeCategory": "scheduledChange",
        "affectedEntities": entities,
    });
    json!({"detail-type": "AWS Health Event", "source": "aws.health", "detail": detail})
}

fn events(message: &Value) -> Vec<InstanceEvent> {
    match parse(message) {
        Ok(AwsNotice::Events(events)) => events,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_hook_means_the_same_in_every_wrapping() {
    let bridged = event("EC2 Instance-terminate Lifecycle Action", bare_hook());
    for message in [
        bare_hook(),
        through_sns(&bare_hook()),
        through_sns(&bridged),
        bridged,
    ] {
        let Ok(AwsNotice::Hook(hook)) = parse(&message) else {
            panic!("{message}");
        };
        assert_eq!(
            [hook.instance.as_str(), &hook.group, &hook.name],
            ["i-0abc", "workers", "drain"]
        );
        assert_eq!(hook.time, TIME.parse().unwrap());
        assert_eq!(hook.token.unwrap().expose_secret(), TOKEN);
    }
}

#[test]
fn a_launch_hook_is_no_termination() {
    let mut hook = bare_hook();
    hook["LifecycleTransition"] = "autoscaling:EC2_INSTANCE_LAUNCHING".into();
    assert!(matches!(parse(&hook), Ok(AwsNotice::LaunchHook)));
}

#[test]
fn warnings_and_states_become_events() {
    assert_eq!(events(&spot())[0].kind, SpotWarning);
    assert_eq!(events(&state("running"))[0].kind, Running);
    for name in ["stopping", "stopped", "shutting-down", "terminated"] {
        assert_eq!(events(&state(name))[0].kind, Down);
    }
}

#[test]
fn the_time_of_sending_stands_in_for_a_bad_one() {
    for time in [
        json!(null),
        json!("soon"),
        json!(7),
        json!("1960-01-01T00:00:00Z"),
    ] {
        let mut message = spot();
        message["time"] = time;
        assert_eq!(events(&message)[0].time, SENT);
    }
}

#[test]
fn maintenance_names_each_instance_once_and_says_when_it_is_over() {
    let mut message = health(json!([
        {"entityValue": "i-1"},
        {"entityValue": "vol-1"},
        {"entityValue": "arn:aws:ec2:eu-west-1:1:instance/i-2", "status": "RESOLVED"},
        {"entityValue": "i-1"},
    ]));
    message["detail"]["endTime"] = "Tue, 1 Jan 2030 00:00:00 GMT".into();
    let found = events(&message);
    let found: Vec<_> = found
        .iter()
        .map(|event| (event.instance.as_str(), event.kind))
        .collect();
    let ends = TIME.parse().ok();
    assert_eq!(
        found,
        [("i-1", Maintenance { ends }), ("i-2", MaintenanceOver)]
    );

    message["detail"]["statusCode"] = "closed".into();
    assert_eq!(events(&message)[0].kind, MaintenanceOver);
}

#[test]
fn what_asks_for_no_drain_is_irrelevant() {
    let mut outage = health(json!([{"entityValue": "i-1"}]));
    outage["detail"]["eventTypeCategory"] = "issue".into();
    let messages = [
        json!({"Event": "autoscaling:TEST_NOTIFICATION"}),
        event(
            "EC2 Instance Rebalance Recommendation",
            json!({"instance-id": "i-1"}),
        ),
        state("pending"),
        outage,
    ];
    for message in messages {
        assert!(
            matches!(parse(&message), Ok(AwsNotice::Irrelevant)),
            "{message}"
        );
    }
}

#[test]
fn a_malformed_message_says_what_is_wrong() {
    let mut by_name = bare_hook();
    by_name["EC2InstanceId"] = "control-plane".into();
    let crowd = (0..=MAX_INSTANCES).map(|n| json!({"entityValue": format!("i-{n}")}));
    let cases = [
        (json!([]), MalformedNotice::NotAnObject),
        (json!({"Message": "hello"}), MalformedNotice::NotAnObject),
        (json!({}), MalformedNotice::Unknown),
        (by_name, MalformedNotice::Field("EC2InstanceId")),
        (health(crowd.collect()), MalformedNotice::TooManyInstances),
    ];
    for (message, fault) in cases {
        assert_eq!(parse(&message).unwrap_err(), fault);
    }
    assert!(AwsNotice::parse(&"[".repeat(1 << 20), SENT).is_err());
}

#[test]
fn a_damaged_message_never_panics_or_shows_its_token() {
    let maintenance = health(json!([{"entityValue": "i-1"}]));
    let samples = [
        bare_hook(),
        through_sns(&bare_hook()),
        spot(),
        state("stopped"),
        maintenance,
    ];
    let pieces = ["", "\"", "{", "}", "null", "\\n", "é", "-", "9999", "/"];
    let mut understood = 0;
    for seed in 0..5000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut body = random.choice(&samples).unwrap().to_string();
        let start = random.usize(..body.len());
        let end = body.len().min(start + random.usize(..4));
        body.replace_range(start..end, random.choice(pieces).unwrap());

        let notice = AwsNotice::parse(&body, SENT);
        assert!(!format!("{notice:?}").contains(TOKEN), "seed {seed}");
        if let Ok(AwsNotice::Events(events)) = notice {
            understood += 1;
            let id = events[0].instance.as_str();
            assert!(
                id.starts_with("i-") && id.is_ascii() && !id.contains('\n'),
                "seed {seed}"
            );
        }
    }
    assert!(understood > 500, "only {understood} got as far as an event");
}
