//! A run-once pod on the cluster provider runs once: not twice, and not never.

use futures::future::join_all;
use rustix::process::Signal;

use crate::harness::*;

fn never() -> Value {
    json!({"spec": {"restartPolicy": "Never"}})
}

#[tokio::test]
async fn no_end_of_sync_or_of_the_provider_in_a_burst_fails_a_pod_unrun() {
    const BURST: usize = 15;
    let provider = "far-once";
    let (pair, mock) = Pair::with_mock(provider, "", "").await;
    let home = &pair.home;
    let mut pods = 0;
    for victim in ["sync", provider] {
        for is_clean in [true, false] {
            // While the provider is frozen, every pod's first apply stays in flight.
            signal(home.pid(provider), Signal::STOP);
            let names = Vec::from_iter((pods..pods + BURST).map(|index| format!("p{index}")));
            let uids = join_all(names.iter().map(|name| home.pod(name, never()))).await;
            pods += BURST;
            until(
                "sync to send every pod, or to give the provider up",
                async || {
                    let log = home.log("sync");
                    let is_dealt_with = |uid: &String| {
                        let mut lines = log.lines().filter(|line| line.contains(uid));
                        lines.any(|line| line.contains("applying") || line.contains("Unavailable"))
                    };
                    uids.iter().all(is_dealt_with)
                },
            )
            .await;

            let frozen = home.pid(provider);
            if is_clean {
                signal(home.pid(victim), Signal::TERM);
                signal(frozen, Signal::CONT);
                until("it to exit", async || {
                    home.process(victim, |process| process.exited().is_some())
                })
                .await;
            } else {
                home.kill(victim);
                if victim != provider {
                    signal(frozen, Signal::CONT);
                }
            }
            home.restart(victim);

            let has_left_pending = |pod: &Value| phase(pod) != "Pending";
            let all = home
                .wait_all("pods", "", |all| all.iter().all(has_left_pending))
                .await;
            for pod in all {
                assert_eq!(phase(&pod), "Running", "after {victim}: {}", pod["status"]);
            }
        }
    }
    mock.wire.assert_no_revision_repeated(pods);
}

#[tokio::test]
async fn a_copy_waits_behind_its_gate_for_as_long_as_its_pod_cannot_be_marked() {
    let mut pair = Pair::new("far-gate").await;
    let proxy = Proxy::before(&mut pair.home).await;
    let mock = pair.mock().await;
    pair.join("--unschedulable-timeout 1s", "", "").await;
    let home = &pair.home;
    proxy.set_rule(|line| {
        if line.contains("/pods/held/status") {
            Verdict::Fail(500)
        } else {
            Verdict::Pass
        }
    });
    let uid = home.pod("held", never()).await;
    let gated = pair.copy("pods", &uid, Value::is_object).await;

    // A later pod that finds no place is handed back, so the gated one's time has passed too.
    let nobody = json!({"labelSelector": {"matchLabels": {"app": "nobody"}}, "topologyKey": "k"});
    let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": [nobody]});
    let homeless = json!({"spec": {"affinity": {"podAffinity": affinity}}});
    home.pod("homeless", homeless).await;
    home.wait("pods", "homeless", |pod| phase(pod) == "Failed")
        .await;
    assert_eq!(mock.wire.total_applies(), 0);

    // Once the gate is open, the remote's scheduler may need more than that second.
    pair.provider("");
    proxy.set_rule(|_| Verdict::Pass);
    let pod = home.wait("pods", "held", is_ready).await;
    let mark = condition(&pod, "farnode.dev/Dispatched");
    assert_eq!(mark["message"], uid_of(&gated));
}

#[tokio::test]
async fn a_container_that_the_remote_added_ends_with_the_pod_and_does_not_fail_it() {
    let (pair, _mock) = Pair::with_mock("far-extra", "", "").await;
    let home = &pair.home;
    let uid = home.pod("job", never()).await;
    home.wait("pods", "job", is_ready).await;
    let copy = pair.copy("pods", &uid, is_ready).await;

    // The test plays the remote's kubelet, and home hears nothing until all is over.
    home.kill("sync");
    pair.remote.kill("sync");
    let path = format!("{}/status", name_of(&copy));
    let running = &copy["status"]["containerStatuses"][0];
    let ended = json!({"state": {"running": null, "terminated": {"exitCode": 0}}});
    let own = merged(running.clone(), ended);
    let added = merged(running.clone(), json!({"name": "proxy"}));
    let status = json!({"status": {"containerStatuses": [own, added]}});
    pair.remote.patch("pods", &path, status).await;
    pair.copy("pods", &uid, |copy| {
        copy["spec"]["activeDeadlineSeconds"] == 1
    })
    .await;
    let status = json!({"status": {"phase": "Failed", "reason": "DeadlineExceeded"}});
    pair.remote.patch("pods", &path, status).await;

    home.restart("far-extra");
    home.restart("sync");
    let pod = home
        .wait("pods", "job", |pod| phase(pod) != "Running")
        .await;
    assert_eq!(phase(&pod), "Succeeded", "{}", pod["status"]);
}
