//! Auto Scaling's hooks.

use super::{Site, messages, reader::KEYS, stub::*};
use crate::fixtures::*;

#[tokio::test]
async fn a_hook_in_each_wrapping_is_kept_alive_drained_completed_and_only_then_deleted() {
    let site = Site::new("hook-order").await;
    site.start("");
    let wrappings = [
        ("bare", Value::clone as fn(&Value) -> Value),
        ("sns", messages::through_sns),
        ("bridge", messages::hook_through_event_bridge),
    ];
    for (name, wrap) in wrappings {
        let machine = site.machine(name).await;
        site.stub.state().calls.clear();
        site.stub
            .state()
            .mishaps
            .insert(COMPLETE, Mishap::Refuse("Throttling"));
        site.send(wrap(&site.open_hook(&machine.id, "a group & more")))
            .await;

        site.wait_for_eviction(&machine).await;
        site.stub.wait_for_more(HEARTBEAT, 3).await;
        site.stub.wait_for_more(HIDE, 1).await;
        assert_eq!(site.drain_state(&machine).await, "Draining");
        assert!(site.stub.calls(COMPLETE).is_empty());

        site.release(&machine).await;
        site.stub.wait_for(COMPLETE, 2).await;
        assert_eq!(site.drain_state(&machine).await, "Drained");
        assert!(site.stub.calls(DELETE).is_empty());

        site.stub.state().mishaps.clear();
        site.wait_for_queued(0).await;
        assert_eq!(site.open_hooks(), 0);
        let completion = &site.stub.calls(COMPLETE)[0].form;
        assert_eq!(completion["LifecycleActionResult"], "CONTINUE");
        assert_eq!(completion["AutoScalingGroupName"], "a group & more");
        assert_eq!(completion["LifecycleHookName"], "drain");
        assert_eq!(completion["InstanceId"], machine.id);
    }
    site.wait_for_outcomes("hook", "drained", 3).await;
    site.rig.terminate("notices").await;
}

#[tokio::test]
async fn a_kill_at_any_step_loses_no_hook() {
    let site = Site::new("hook-kill").await;
    let machine = site.machine("a").await;
    site.send(site.open_hook(&machine.id, "workers")).await;

    let kill_at = async |action: &'static str, mishap| {
        // Once the hook is completed the process may delete the message, and so outrun the kill.
        site.stub.state().mishaps = [(DELETE, Mishap::LoseRequest), (action, mishap)].into();
        let earlier = site.stub.calls(action).len();
        site.start("");
        site.stub.wait_for(action, earlier + 1).await;
        site.rig.kill("notices");
    };
    kill_at(RECEIVE, Mishap::LoseAnswer).await;
    kill_at(HEARTBEAT, Mishap::LoseAnswer).await;
    assert_eq!(site.drain_state(&machine).await, "");

    site.stub.state().mishaps.clear();
    site.start("");
    site.wait_for_eviction(&machine).await;
    site.rig.kill("notices");
    assert!(site.stub.calls(COMPLETE).is_empty());

    site.release(&machine).await;
    kill_at(COMPLETE, Mishap::LoseRequest).await;
    assert_eq!(site.open_hooks(), 1);
    assert!(site.stub.calls(DELETE).is_empty());
    kill_at(COMPLETE, Mishap::LoseAnswer).await;
    assert_eq!(site.open_hooks(), 0);
    kill_at(DELETE, Mishap::LoseRequest).await;

    site.stub.state().mishaps.clear();
    site.start("");
    site.wait_for_queued(0).await;
    assert_eq!(site.drain_state(&machine).await, "Drained");
}

#[tokio::test]
async fn duplicates_and_a_second_replica_are_harmless_and_a_late_copy_drains_nothing() {
    let site = Site::new("hook-twice").await;
    let machine = site.machine("a").await;
    site.start("");
    site.start_with("replica", "", &KEYS);
    let hook = site.open_hook(&machine.id, "workers");
    site.send(&hook).await;
    site.wait_for_eviction(&machine).await;
    let ordered_at = async || {
        let node = site.rig.get("nodes", &machine.node).await;
        let status = text(&node["metadata"]["annotations"]["farnode.dev/drain-status"]);
        text(&serde_json::from_str::<Value>(status).unwrap()["orderedAt"]).to_owned()
    };
    let first_ordered_at = ordered_at().await;

    site.send(&hook).await;
    site.send(messages::through_sns(&hook)).await;
    let logs = || site.rig.log("notices") + &site.rig.log("replica");
    until("three requests", async || {
        logs().matches("asking for a drain").count() >= 3
    })
    .await;
    site.release(&machine).await;
    site.wait_for_queued(0).await;
    assert_eq!(site.open_hooks(), 0);
    assert!(!first_ordered_at.is_empty());
    assert_eq!(
        ordered_at().await,
        first_ordered_at,
        "a duplicate restarted the drain"
    );

    site.rig
        .nodes(&format!("uncordon {}", machine.node))
        .await
        .ok();
    site.send(&hook).await;
    site.wait_for_queued(0).await;
    assert!(!site.is_cordoned(&machine).await);
}

#[tokio::test]
async fn neither_a_cancelled_drain_nor_a_lost_taint_service_completes_a_hook() {
    let site = Site::new("hook-outage").await;
    let machine = site.machine("a").await;
    site.start("");
    site.send(site.open_hook(&machine.id, "workers")).await;
    site.wait_for_eviction(&machine).await;

    site.rig
        .nodes(&format!("uncordon {}", machine.node))
        .await
        .ok();
    until("a new drain", async || site.is_cordoned(&machine).await).await;

    let is_ready = async || site.rig.metric("notices", "farnode_ready").await == Some(1);
    until("readiness", is_ready).await;
    site.rig.kill("taint");
    until("the loss of readiness", async || !is_ready().await).await;
    site.stub.wait_for_more(HEARTBEAT, 3).await;
    assert!(site.stub.calls(COMPLETE).is_empty());

    site.rig.restart("taint");
    site.release(&machine).await;
    site.wait_for_queued(0).await;
    assert_eq!(site.open_hooks(), 0);
    assert_eq!(site.drain_state(&machine).await, "Drained");
}

#[tokio::test]
async fn a_blocked_hook_is_completed_once_its_drain_has_failed_at_the_timeout() {
    let site = Site::new("hook-timeout").await;
    let machine = site.machine("a").await;
    site.start("--hook-timeout 6s");
    site.send(site.open_hook(&machine.id, "workers")).await;

    site.stub.wait_for(COMPLETE, 1).await;
    assert_eq!(site.drain_state(&machine).await, "Failed");
    site.wait_for_outcomes("hook", "not-drained", 1).await;
    assert_eq!((site.open_hooks(), site.queued().await), (0, 0));
}

#[tokio::test]
async fn only_a_hook_of_our_groups_is_completed_without_a_node() {
    let site = Site::new("hook-foreign").await;
    site.start("--auto-scaling-group 'other,ours-*' --join-wait 1h");

    // One instance is still joining, and one has had longer than that and never did.
    let joining = site.launch().await;
    site.send(site.open_hook(&joining, "ours-a")).await;
    let overdue = json!({"Time": jiff::Timestamp::now() - jiff::SignedDuration::from_hours(2)});
    site.send(merged(site.open_hook("i-never", "ours-b"), overdue.clone()))
        .await;
    site.send(merged(site.open_hook("i-theirs", "theirs"), overdue))
        .await;
    let launch = json!({"LifecycleTransition": "autoscaling:EC2_INSTANCE_LAUNCHING"});
    site.send(merged(site.open_hook("i-launching", "ours-a"), launch))
        .await;
    site.send(messages::spot("i-theirs")).await;

    site.wait_for_outcomes("hook", "no-node", 1).await;
    for kind in ["hook", "other", "spot"] {
        site.wait_for_outcomes(kind, "unclaimed", 2).await;
    }
    assert_eq!(site.open_hooks(), 3);

    let machine = site.join("late", joining.clone()).await;
    site.wait_for_eviction(&machine).await;
    site.release(&machine).await;
    site.wait_for_outcomes("hook", "drained", 1).await;

    assert_eq!((site.open_hooks(), site.queued().await), (2, 3));
    assert!(site.stub.calls(DESCRIBE).is_empty());
    for call in [site.stub.calls(HEARTBEAT), site.stub.calls(COMPLETE)].concat() {
        assert!(
            ["i-never", &joining].contains(&call.form["InstanceId"].as_str()),
            "{call:?}"
        );
    }
}

#[tokio::test]
async fn a_node_that_the_taint_service_declines_is_left_alone_and_a_deleted_one_is_let_go() {
    let site = Site::new("hook-node").await;
    let spec = json!({"providerID": "aws:///eu-west-1a/i-declined"});
    let declined = json!({"metadata": {"name": "hook-node-declined"}, "spec": spec});
    site.rig.create("nodes", declined).await;
    let machine = site.machine("a").await;
    site.start("--auto-scaling-group workers --join-wait 0s");

    site.send(site.open_hook("i-declined", "workers")).await;
    site.wait_for_outcomes("hook", "unclaimed", 2).await;
    assert!(site.stub.calls(HEARTBEAT).is_empty());

    site.send(site.open_hook(&machine.id, "workers")).await;
    site.wait_for_eviction(&machine).await;
    site.rig.kill("node-controller");
    site.rig.delete("nodes", &machine.node, None).await;
    site.wait_for_outcomes("hook", "no-node", 1).await;
    assert_eq!((site.open_hooks(), site.queued().await), (1, 1));
}

#[tokio::test]
async fn a_recent_hook_of_a_group_that_aws_does_not_know_still_drains_and_is_warned_of() {
    let site = Site::new("notice-unknown").await;
    let machine = site.machine("a").await;
    site.release(&machine).await;
    site.start("");
    site.send(messages::hook(&machine.id, UNKNOWN_GROUP, "never-opened"))
        .await;
    site.wait_for_queued(0).await;
    assert_eq!(site.drain_state(&machine).await, "Drained");
    assert!(
        site.rig
            .log("notices")
            .contains("check the credentials' account")
    );
}
