//! `farnode conformance` against providers that each break one rule.

mod rules;
mod twists;

use std::sync::{Arc, Mutex};

use farnode_proto::provider::{WatchNodesResponse, WatchPodsResponse, container_status::State};
use futures::{StreamExt, future::join_all, stream};

use self::{
    rules::{BrokenRule, every_rule},
    twists::status,
};
use crate::harness::{
    twisted::{Twisted, on},
    *,
};

/// The timeout of a check that is meant to run into it.
///
/// It also bounds the check's earlier, honest steps, so it cannot be short: it is twice the default
/// of `--timeout`, and the default of `--start-timeout`. An honest provider meets it, so it is the
/// fault that fails the check.
const AWAITED_TIMEOUT: &str = "30s";

/// The timeout of any other check. Only a failing test waits this long.
const UNREACHED_TIMEOUT: &str = "100s";

/// Runs the rule's check once. Returns its output if it did not report the fault in full.
async fn missed(rig: &Rig, rule: BrokenRule) -> Option<String> {
    let check = rule.check;
    let honest = if check.starts_with("objects") || check == "fencing-objects" {
        rig.socket("keeper")
    } else {
        rig.socket("broken")
    };
    let timeout = if rule.times_out {
        AWAITED_TIMEOUT
    } else {
        UNREACHED_TIMEOUT
    };

    let socket = rig.socket(check);
    let server = Twisted::serve(&socket, &honest, rule.twist).await;
    let output = farnode(&format!(
        "conformance {socket} --only {check} --namespace broken --node broken \
         --timeout {timeout} --start-timeout {timeout}"
    ))
    .await;
    server.abort();

    let verdict = if output.code == 0 { "warn" } else { "FAIL" };
    let heading = format!("{verdict} {check}\n");
    let parts = [&heading, "sent: ", "got:  ", "rule: ", rule.words];
    if parts.iter().all(|part| output.stdout.contains(part)) {
        None
    } else {
        Some(format!("{check}: {output:?}"))
    }
}

#[tokio::test]
async fn each_broken_rule_fails_its_check() {
    let pair = Pair::new("broken").await;
    let rig = &pair.home;
    rig.process_provider("");
    // The process provider takes no objects, so the cluster provider stands in for those checks.
    rig.start(
        "keeper",
        &format!(
            "provider cluster --node broken --client-kubeconfig {}",
            pair.credentials.display()
        ),
    );
    rig.serving("broken").await;
    rig.serving("keeper").await;

    // The checks that time out are idle for most of that time, so they all wait at once.
    let (slow, quick): (Vec<_>, Vec<_>) = every_rule().into_iter().partition(|rule| rule.times_out);
    let slow = join_all(slow.into_iter().map(|rule| missed(rig, rule)));
    let quick = stream::iter(quick)
        .map(|rule| missed(rig, rule))
        .buffer_unordered(5)
        .collect::<Vec<_>>();
    let (slow, quick) = tokio::join!(slow, quick);
    let misses: Vec<_> = slow.into_iter().chain(quick).flatten().collect();
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

#[tokio::test]
async fn every_check_has_a_broken_rule() {
    let rules = every_rule();
    for line in farnode("conformance --list").await.ok().lines() {
        let name = line.split(' ').next().unwrap();
        // The restart checks have the next test. Health and reflection cannot be twisted.
        let exempt = name.starts_with("restart-") || ["health", "reflection"].contains(&name);
        assert!(
            exempt || rules.iter().any(|rule| rule.check == name),
            "nothing breaks {name}"
        );
    }
}

/// Each restart swaps the honest provider for one that has lost or changed something.
#[tokio::test]
async fn a_forgetful_restart_fails_its_check() {
    let rig = Rig::new("amnesia").await;
    rig.process_provider("");
    rig.serving("amnesia").await;
    let brought_back = Arc::new(Mutex::new(Vec::new()));
    let noted = brought_back.clone();
    let note =
        on(move |page: &mut WatchPodsResponse| noted.lock().unwrap().extend(page.pods.clone()));
    for (check, words, fault) in [
        (
            "restart-keeps-nodes",
            "without the node",
            on(|page: &mut WatchNodesResponse| page.nodes.clear()),
        ),
        (
            "restart-keeps-pods",
            "not listed",
            on(|page: &mut WatchPodsResponse| page.pods.clear()),
        ),
        (
            "restart-keeps-ends",
            "not created",
            status(|pod| pod.containers[0].state = None::<State>),
        ),
        (
            "restart-runs-once",
            "one run",
            status(|pod| pod.containers[0].start()),
        ),
        (
            "restart-forgets-removed",
            "unlisted",
            on(move |page: &mut WatchPodsResponse| {
                page.pods = brought_back.lock().unwrap().clone()
            }),
        ),
    ] {
        let socket = rig.socket(check);
        let honest = rig.socket("amnesia");
        let request = rig.dir.join(check);
        // A runtime of its own, so that its end cuts every connection.
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let before_restart = {
            let socket = socket.clone();
            let honest = honest.clone();
            let note = note.clone();
            async move {
                Twisted::serve(&socket, &honest, note).await;
            }
        };
        runtime.spawn(before_restart).await.unwrap();
        let restart = async {
            until("the restart command", async || request.exists()).await;
            std::thread::spawn(|| drop(runtime)).join().unwrap();
            Twisted::serve(&socket, &honest, fault).await;
        };
        let line = format!(
            "conformance {socket} --only {check} --restart-command 'touch {}' \
             --timeout 100s --start-timeout 100s",
            request.display()
        );
        let (output, ()) = tokio::join!(farnode(&line), restart);
        assert!(
            output.code == 1 && output.stdout.contains(words),
            "{check}: {output:?}"
        );
    }
}
