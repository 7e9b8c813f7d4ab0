//! Spot warnings, state changes, maintenance, and messages that are none of these.

use jiff::{SignedDuration, Timestamp};

use super::{Site, messages, moto::MOTO, stub::*};
use crate::fixtures::*;

fn from_seconds_ago(seconds: i64, message: Value) -> Value {
    let time = Timestamp::now() - SignedDuration::from_secs(seconds);
    merged(message, json!({"time": time}))
}

#[tokio::test]
async fn a_spot_warning_drains_by_its_deadline_past_malformed_messages_and_a_kill() {
    let site = Site::new("notice-spot").await;
    let machine = site.machine("a").await;
    let slow = json!({"spec": {"nodeName": machine.node, "terminationGracePeriodSeconds": 900}});
    let slow = site.rig.pod("slow", slow).await;
    site.rig.wait("pods", "slow", is_ready).await;

    let rebalance = json!({"instance-id": machine.id});
    let others = [
        "not JSON, and s3cr3t".to_owned(),
        "[".repeat(200_000),
        messages::spot(&machine.node).to_string(),
        merged(
            site.open_hook(&machine.id, "workers"),
            json!({"LifecycleHookName": 7}),
        )
        .to_string(),
        json!({"Event": "autoscaling:TEST_NOTIFICATION"}).to_string(),
        messages::event(
            "aws.ec2",
            "EC2 Instance Rebalance Recommendation",
            rebalance,
        )
        .to_string(),
    ];
    for body in others {
        site.send(body).await;
    }
    site.start("");
    site.wait_for_outcomes("malformed", "ignored", 4).await;
    site.wait_for_queued(0).await;
    assert_eq!(site.drain_state(&machine).await, "");

    // A recent warning is acted on even while EC2 cannot be asked about it.
    site.stub
        .state()
        .mishaps
        .insert(DESCRIBE, Mishap::Refuse("UnauthorizedOperation"));
    site.send("{").await;
    site.send(messages::spot(&machine.id)).await;
    let stop = format!("stop {slow} ");
    until("the pod's stop", async || {
        !site.mock.calls(&stop).is_empty()
    })
    .await;
    let grace: u32 = site.mock.calls(&stop)[0][stop.len()..].parse().unwrap();
    assert!((60..120).contains(&grace), "a grace period of {grace} s");

    site.wait_for_eviction(&machine).await;
    site.wait_for_queued(1).await;
    site.rig.kill("notices");
    site.stub.state().mishaps.clear();
    site.release(&machine).await;
    site.start("");
    site.wait_for_queued(0).await;
    assert_eq!(site.drain_state(&machine).await, "Drained");
}

#[tokio::test]
async fn a_stop_drains_and_a_start_takes_that_back_but_stale_notices_change_nothing() {
    let site = Site::new("notice-state").await;
    let machine = site.machine("a").await;
    let instance = [("InstanceId.1", machine.id.as_str())];
    site.release(&machine).await;
    site.start("");
    let handle = async |message: Value| {
        site.send(message).await;
        site.wait_for_queued(0).await;
    };

    // These are from before the instance's last start.
    handle(from_seconds_ago(300, messages::spot(&machine.id))).await;
    handle(from_seconds_ago(
        300,
        messages::state(&machine.id, "stopping"),
    ))
    .await;
    handle(from_seconds_ago(300, messages::maintenance(&[&machine.id]))).await;
    assert_eq!(site.drain_state(&machine).await, "");

    MOTO.query("ec2", "StopInstances", &instance).await;
    handle(messages::state(&machine.id, "stopped")).await;
    assert_eq!(site.drain_state(&machine).await, "Drained");
    handle(from_seconds_ago(
        300,
        messages::state(&machine.id, "running"),
    ))
    .await;
    assert!(site.is_cordoned(&machine).await);

    MOTO.query("ec2", "StartInstances", &instance).await;
    handle(messages::state(&machine.id, "running")).await;
    assert!(!site.is_cordoned(&machine).await);

    // The stop that a warning announced spends the warning's request.
    handle(messages::spot(&machine.id)).await;
    handle(messages::state(&machine.id, "running")).await;
    assert!(site.is_cordoned(&machine).await);
    MOTO.query("ec2", "StopInstances", &instance).await;
    handle(messages::state(&machine.id, "stopped")).await;
    assert!(site.is_cordoned(&machine).await);
    MOTO.query("ec2", "StartInstances", &instance).await;
    handle(messages::state(&machine.id, "running")).await;
    assert!(!site.is_cordoned(&machine).await);

    // An operator's drain is not ours to take back.
    site.rig
        .nodes(&format!("drain {}", machine.node))
        .await
        .ok();
    handle(messages::state(&machine.id, "running")).await;
    assert!(site.is_cordoned(&machine).await);
}

#[tokio::test]
async fn maintenance_drains_each_of_our_instances_and_an_operator_can_put_it_off() {
    let site = Site::new("notice-health").await;
    let drained = site.machine("drained").await;
    let put_off = site.machine("put-off").await;
    let unnamed = site.machine("unnamed").await;
    site.start("");
    site.send(messages::maintenance(&[
        &drained.id,
        "i-theirs",
        &put_off.id,
    ]))
    .await;

    site.wait_for_eviction(&drained).await;
    site.wait_for_eviction(&put_off).await;
    site.rig
        .nodes(&format!("uncordon {}", put_off.node))
        .await
        .ok();
    site.stub.wait_for_more(HIDE, 1).await;
    assert_eq!(site.queued().await, 1);

    site.release(&drained).await;
    site.wait_for_queued(0).await;
    assert_eq!(site.drain_state(&drained).await, "Drained");
    assert_eq!(site.drain_state(&put_off).await, "");
    assert_eq!(site.drain_state(&unnamed).await, "");

    let closed = json!({"detail": {"statusCode": "closed"}});
    site.send(merged(messages::maintenance(&[&drained.id]), closed))
        .await;
    site.wait_for_queued(0).await;
    assert!(!site.is_cordoned(&drained).await);
}

#[tokio::test]
async fn the_end_of_one_maintenance_does_not_take_back_anothers_request() {
    let site = Site::new("notice-twice").await;
    let machine = site.machine("a").await;
    site.release(&machine).await;
    site.start("");
    for (arn, status, is_cordoned) in [
        ("first", "upcoming", true),
        ("second", "upcoming", true),
        ("first", "closed", true),
        ("second", "closed", false),
    ] {
        let detail = json!({"detail": {"eventArn": arn, "statusCode": status}});
        site.send(merged(messages::maintenance(&[&machine.id]), detail))
            .await;
        site.wait_for_queued(0).await;
        assert_eq!(
            site.is_cordoned(&machine).await,
            is_cordoned,
            "{arn} {status}"
        );
    }
}
