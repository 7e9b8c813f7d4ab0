//! A namespace's limit.

use std::collections::HashSet;

use super::*;

#[tokio::test]
async fn a_limit_holds_through_a_burst_lost_answers_a_restart_and_a_failover() {
    let mut pool = OverflowPool::new("capped", 0).await;
    let proxy = Proxy::before(&mut pool.rig).await;
    let rig = &pool.rig;
    let mut patches = 0;
    proxy.set_rule(move |line| {
        if !line.starts_with("PATCH /api/v1/namespaces/capped/pods") {
            return Verdict::Pass;
        }
        patches += 1;
        match patches % 3 {
            0 => Verdict::LoseAnswer,
            1 => Verdict::Fail(500),
            _ => Verdict::Pass,
        }
    });
    let start = |name: &str| {
        let line = format!(
            "taint --cache {} --drain-selector pool=capped --pin-daemonsets=false {} {} \
             --placeholder-namespace capped --leader-elect --leader-elect-namespace capped \
             --leader-elect-lease-duration 6s",
            rig.socket("cache"),
            pool.provider_flags(),
            rig.metrics_flag(name),
        );
        rig.start(name, &line);
    };
    let limit = async |pods: u32| {
        let limit = format!("pods={pods},cpu=50");
        pool.enable(json!({"farnode.dev/overflow-limit": limit}))
            .await;
    };
    let history = rig.history("pods", "").await;
    let ever_granted = || {
        let states = history.states();
        let granted = states.iter().filter(|pod| is_granted(pod));
        granted.map(uid_of).collect::<HashSet<_>>().len()
    };
    // Once a pod is told of the limit, a plan has counted all that it allows.
    let settle_at = async |pods: u32| {
        pool.wait_for_event("web", "NotOverflowed", &format!("limit of pods={pods}"))
            .await;
        pool.wait_for_spread("web", [0, pods as usize, 0]).await;
    };

    start("first");
    limit(10).await;
    pool.deploy("web", 40).await;
    until("a grant", async || ever_granted() > 0).await;
    rig.restart("first");
    settle_at(10).await;

    start("second");
    rig.serving("second").await;
    limit(30).await;
    until("more grants", async || ever_granted() > 10).await;
    rig.kill("first");
    settle_at(30).await;

    let series =
        |name: &str| format!(r#"farnode_overflow_{name}{{namespace="capped",resource="pods"}}"#);
    until("the second to lead", async || {
        rig.metric("second", &series("used")).await == Some(30)
    })
    .await;
    assert_eq!(rig.metric("second", &series("limit")).await, Some(30));
    let status = rig.tool("status").await.ok();
    assert!(status.contains("pods 30/30, cpu 30/50"), "{status}");
    assert_eq!(ever_granted(), 30);

    // A pod that goes makes way for one other.
    let gone = pool.wait_for_spread("web", [0, 30, 0]).await.remove(0);
    rig.delete("pods", name_of(&gone), Some(0)).await;
    until("its successor", async || ever_granted() == 31).await;
    pool.wait_for_spread("web", [0, 30, 0]).await;
}
