//! `farnode conformance` against providers that each break one rule.

use std::sync::atomic::{AtomicU64, Ordering};

use farnode_proto::provider::{container_status::State, process_output::Kind as Output, *};
use futures::{StreamExt, stream};
use tonic::Status;

use crate::harness::{
    twisted::{Twist, Twisted, on},
    *,
};

fn next() -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(100);
    COUNT.fetch_add(1, Ordering::Relaxed)
}

fn pod(change: impl Fn(&mut Pod) + Send + Sync + 'static) -> Twist {
    on(move |request: &mut ApplyPodRequest| request.pod.iter_mut().for_each(&change))
}

fn main(change: fn(&mut Container)) -> Twist {
    pod(move |pod| pod.containers.iter_mut().for_each(change))
}

fn status(change: fn(&mut PodStatus)) -> Twist {
    on(move |page: &mut WatchPodsResponse| page.pods.iter_mut().for_each(change))
}

fn offer(change: fn(&mut Node)) -> Twist {
    on(move |page: &mut WatchNodesResponse| page.nodes.iter_mut().for_each(change))
}

fn fails<T: 'static>() -> Twist {
    on(|answer: &mut Result<T, Status>| *answer = Err(Status::not_found("no")))
}

fn wrong_codes() -> Twist {
    on(|status: &mut Status| *status = Status::internal("oops"))
}

fn hides(capability: Capability) -> Twist {
    on(move |info: &mut GetInfoResponse| {
        info.capabilities
            .retain(|declared| *declared != capability as i32)
    })
}

fn claims(capability: Capability) -> Twist {
    on(move |info: &mut GetInfoResponse| info.capabilities.push(capability.into()))
}

fn policy(policy: RestartPolicy) -> Twist {
    pod(move |pod| pod.set_restart_policy(policy))
}

/// Every call is taken for a newer revision with another image.
fn forgets_revisions() -> Twist {
    on(|request: &mut ApplyPodRequest| {
        request
            .revision
            .iter_mut()
            .for_each(|revision| revision.number = next());
        request
            .pod
            .iter_mut()
            .for_each(|pod| pod.containers[0].image = next().to_string());
    })
}

fn ignores_stops() -> Twist {
    on(|request: &mut StopPodRequest| request.uid = "other".into())
}

fn grace(seconds: i64) -> Twist {
    on(move |request: &mut StopPodRequest| {
        request
            .grace_period
            .iter_mut()
            .for_each(|grace| grace.seconds = seconds)
    })
}

fn keeps_listing() -> Twist {
    on(|page: &mut WatchPodsResponse| page.removed.clear())
}

fn revives() -> Twist {
    on(|answer: &mut Result<ApplyPodResponse, Status>| *answer = Ok(ApplyPodResponse {}))
}

/// The check, what its report must say, and the fault.
#[rustfmt::skip]
fn faults() -> Vec<(&'static str, &'static str, Twist)> {
    let no_output = || on(|reply: &mut LogsResponse| reply.data.clear());
    let no_files = || pod(|pod| pod.volumes.iter_mut().for_each(|volume| volume.files.clear()));
    vec![
        ("info-name", "name: \"\"", on(|info: &mut GetInfoResponse| info.name.clear())),
        ("info-stable", "and then", on(|info: &mut GetInfoResponse| info.version = next().to_string())),
        ("ping", "NOT_FOUND", fails::<PingResponse>()),
        ("nodes-snapshot", "no snapshot_complete", on(|page: &mut WatchNodesResponse| page.snapshot_complete = false)),
        ("nodes-valid", "cpu", offer(|node| drop(node.capacity.insert("cpu".into(), "many".into())))),
        ("nodes-take-pods", "capacity", offer(|node| drop(node.capacity.remove("pods")))),
        ("nodes-many-callers", "NOT_FOUND", fails::<WatchNodesResponse>()),
        ("pod-starts", "ended instead", status(|pod| pod.stopped = true)),
        ("undeclared-pods", "UNIMPLEMENTED is due", hides(Capability::Pods)),
        ("pods-snapshot", "no snapshot_complete", on(|page: &mut WatchPodsResponse| page.snapshot_complete = false)),
        ("pods-many-callers", "second snapshot_complete", on(|page: &mut WatchPodsResponse| page.snapshot_complete = true)),
        ("pods-status-fields", "127.0.0.1", status(|pod| pod.ips = vec!["127.0.0.1".into()])),
        ("apply-listed", "without the pod", on(|page: &mut WatchPodsResponse| page.pods.clear())),
        ("apply-echoes-revision", "earlier_restarts: {}", status(|pod| pod.revision.iter_mut().for_each(|held| held.earlier_restarts.clear()))),
        ("apply-repeated", "digest=\"other\"", forgets_revisions()),
        ("apply-outdated", "digest=\"other\"", forgets_revisions()),
        ("apply-concurrent", "1 restarts", status(|pod| pod.containers[0].restart_count = 1)),
        ("apply-abandoned", "1 restarts", status(|pod| pod.containers[0].restart_count = 1)),
        ("apply-newer", "should stay", status(|pod| pod.containers[0].restart_count = pod.revision.as_ref().unwrap().number as u32)),
        ("apply-new-image", "not restarted", main(|main| main.image.clear())),
        ("apply-invalid", "INVALID_ARGUMENT is due", wrong_codes()),
        ("apply-large", "INVALID_ARGUMENT", pod(|pod| pod.containers.retain(|_| pod.manifest_json.len() < 4 << 20))),
        ("same-name-new-uid", "should stay as it was", {
            // A removal takes whichever pod has the name now.
            let newest = std::sync::Arc::new(std::sync::Mutex::new(String::new()));
            let noted = newest.clone();
            pod(move |pod| noted.lock().unwrap().clone_from(&pod.uid)).then(on(move |page: &mut WatchPodsResponse| if !page.removed.is_empty() { page.removed.push(newest.lock().unwrap().clone()) }))
        }),
        ("exit-success", "no exit code 0", main(|main| main.command = vec!["/no/such/program".into()]).then(policy(RestartPolicy::Never))),
        ("exit-failure", "no exit code 3", main(|main| main.command = vec!["true".into()])),
        ("policy-on-failure", "not restarted", policy(RestartPolicy::Never)),
        ("policy-always", "not restarted", policy(RestartPolicy::OnFailure)),
        ("fencing-apply", "ABORTED is due", on(|request: &mut ApplyPodRequest| request.fencing_token = 0)),
        ("fencing-stop", "ABORTED is due", on(|request: &mut StopPodRequest| request.fencing_token = 0)),
        ("fencing-remove", "ABORTED is due", on(|request: &mut RemovePodRequest| request.fencing_token = 0)),
        ("stop-ends-pod", "not stopped", ignores_stops()),
        ("stop-is-not-remove", "not listed", on(|page: &mut WatchPodsResponse| page.pods.retain(|pod| !pod.stopped || !page.snapshot_complete))),
        ("stop-repeated", "unknown=true", on(|reply: &mut StopPodResponse| reply.unknown = true)),
        ("stop-unknown", "NOT_FOUND", fails::<StopPodResponse>()),
        ("stop-empty-uid", "INVALID_ARGUMENT is due", wrong_codes()),
        ("stop-then-apply", "should stay ended", status(|pod| if pod.revision.as_ref().unwrap().number > 1 { pod.containers[0].start() })),
        ("stop-gives-grace", "no exit code 7", grace(0)),
        ("stop-kills", "not stopped", grace(600)),
        ("stop-sooner", "not stopped", grace(600)),
        ("remove-stopped", "not removed", keeps_listing()),
        ("remove-running", "not removed", keeps_listing()),
        ("remove-unknown", "NOT_FOUND", fails::<RemovePodResponse>()),
        ("remove-empty-uid", "INVALID_ARGUMENT is due", wrong_codes()),
        ("tombstone-stop", "FAILED_PRECONDITION is due", ignores_stops()),
        ("tombstone-only", "FAILED_PRECONDITION is due", revives()),
        ("tombstone-spares", "should stay", on(|request: &mut StopPodRequest| request.tombstone_only = false)),
        ("tombstone-remove", "FAILED_PRECONDITION is due", revives()),
        ("tombstone-removed-pod", "FAILED_PRECONDITION is due", revives()),
        ("arguments", "no exit code 0", main(|main| main.args = main.args.join(" ").split(' ').map(str::to_owned).collect())),
        ("containers-side-by-side", "not running both", pod(|pod| pod.containers.truncate(1))),
        ("environment", "no exit code 0", main(|main| main.env.clear())),
        ("environment-pod-ip", "no exit code 0", pod(|pod| pod.pod_ip_placeholder.clear())),
        ("volume-empty-dir", "no exit code 0", main(|main| main.mounts.clear())),
        ("volume-files", "exited with 1", no_files()),
        ("volume-tokens", "exited with 1", no_files()),
        ("init-containers", "main running", pod(|pod| pod.init_containers.clear())),
        ("init-failure", "not failed", pod(|pod| pod.init_containers.clear())),
        ("sidecars", "main running", pod(|pod| pod.init_containers.clear())),
        ("probe-readiness", "held back", main(|main| main.readiness_probe = None)),
        ("probe-startup", "held back", main(|main| main.startup_probe = None)),
        ("probe-liveness", "not restarted", main(|main| main.liveness_probe = None)),
        ("hook-post-start", "not ended", main(|main| main.post_start = None)),
        ("hook-pre-stop", "sooner than its hook", main(|main| main.pre_stop = None)),
        ("dns", "no exit code 0", claims(Capability::Dns)),
        ("image-pull-secrets", "ended instead", claims(Capability::ImagePullSecrets).then(status(|pod| pod.stopped = true))),
        ("undeclared-logs", "UNIMPLEMENTED is due", hides(Capability::Logs)),
        ("logs-output", "without \"out", no_output()),
        ("logs-after-stop", "which was", {
            let stopped = std::sync::Arc::new(AtomicU64::new(0));
            let seen = stopped.clone();
            on(move |_: &mut StopPodRequest| seen.store(1, Ordering::Relaxed)).then(on(move |reply: &mut LogsResponse| reply.data.retain(|_| stopped.load(Ordering::Relaxed) == 0)))
        }),
        ("logs-after-remove", "NOT_FOUND is due", wrong_codes()),
        ("stats-of-pod", "without the pod", on(|reply: &mut StatsResponse| reply.containers.clear())),
        ("own-environment", "no exit code 0", claims(Capability::OwnEnvironment).then(hides(Capability::Environment))),
        ("working-directory", "no exit code 0", main(|main| main.working_dir.clear())),
        ("stopping-then-apply", "1 restarts", status(|pod| pod.containers[0].restart_count = pod.revision.as_ref().unwrap().number as u32 - 1)),
        ("logs-follow", "is due", on(|request: &mut LogsRequest| request.tail_lines = Some(0)).then(on(|request: &mut LogsRequest| request.follow = false))),
        ("logs-tail", "is due", on(|request: &mut LogsRequest| request.tail_lines = None)),
        ("logs-timestamps", "the log \"one", on(|request: &mut LogsRequest| request.timestamps = false)),
        ("logs-since", "is due", on(|request: &mut LogsRequest| request.since = None)),
        ("logs-previous", "FAILED_PRECONDITION is due", on(|request: &mut LogsRequest| request.previous = false)),
        ("logs-not-found", "NOT_FOUND is due", wrong_codes()),
        ("logs-cancelled", "NOT_FOUND", on(|request: &mut LogsRequest| request.uid.clear())),
        ("undeclared-stats", "UNIMPLEMENTED is due", hides(Capability::Stats)),
        ("stats", "started_at: None", on(|reply: &mut StatsResponse| reply.containers.push(ContainerStats::default()))),
        ("undeclared-exec", "UNIMPLEMENTED is due", hides(Capability::Exec)),
        ("exec-output", "exit_code: None", on(|reply: &mut ExecResponse| drop(reply.output.take_if(|output| matches!(output.kind, Some(Output::ExitCode(_))))))),
        ("exec-terminal", "exit_code: Some(1)", on(|request: &mut ExecRequest| if let Some(ProcessInput { kind: Some(process_input::Kind::Start(start)) }) = &mut request.input { start.tty = false })),
        ("exec-refusals", "INVALID_ARGUMENT is due", wrong_codes()),
        ("exec-cancelled", "still runs", on(|reply: &mut ExecResponse| if let Some(ProcessOutput { kind: Some(Output::ExitCode(code)) }) = &mut reply.output { *code = 1 })),
        ("undeclared-attach", "UNIMPLEMENTED is due", hides(Capability::Attach)),
        ("attach-streams", "no answer", on(|reply: &mut AttachResponse| reply.output = None)),
        ("attach-not-found", "NOT_FOUND is due", wrong_codes()),
        ("undeclared-port-forward", "UNIMPLEMENTED is due", hides(Capability::PortForward)),
        ("port-forward-bytes", "gnip", on(|reply: &mut PortForwardResponse| reply.data.reverse())),
        ("port-forward-refusals", "NOT_FOUND is due", wrong_codes()),
        ("undeclared-objects", "UNIMPLEMENTED is due", wrong_codes()),
        ("objects-config-map", "with digest \"\"", on(|page: &mut WatchObjectsResponse| page.objects.iter_mut().for_each(|copy| copy.digest.clear()))),
        ("objects-secret", "with digest \"first\"", on(|request: &mut ApplyObjectRequest| request.digest = "first".into())),
        ("objects-service", "not removed", on(|page: &mut WatchObjectsResponse| page.removed.clear())),
        ("objects-claim", "not listed", on(|page: &mut WatchObjectsResponse| page.objects.clear())),
        ("objects-must-exist", "FAILED_PRECONDITION is due", on(|request: &mut ApplyObjectRequest| request.must_exist = false)),
        ("objects-delete-unknown", "NOT_FOUND", fails::<DeleteObjectResponse>()),
        ("objects-malformed-key", "INVALID_ARGUMENT is due", wrong_codes()),
        ("fencing-objects", "ABORTED is due", on(|request: &mut ApplyObjectRequest| request.fencing_token = 0)),
]
}

trait Then {
    fn then(self, second: Twist) -> Twist;
}

impl Then for Twist {
    fn then(self, second: Twist) -> Twist {
        std::sync::Arc::new(move |any| [&self, &second].iter().for_each(|twist| twist(any)))
    }
}

#[tokio::test]
async fn each_broken_rule_fails_its_check() {
    let pair = Pair::new("broken").await;
    let rig = &pair.home;
    rig.process_provider("");
    rig.start(
        "keeper",
        &format!(
            "provider cluster --node broken --client-kubeconfig {}",
            pair.credentials.display()
        ),
    );
    futures::future::join(rig.serving("broken"), rig.serving("keeper")).await;
    let tried = stream::iter(faults()).map(async |(check, words, twist)| {
        let honest = if check.starts_with("objects") || check == "fencing-objects" { "keeper" } else { "broken" };
        let server = Twisted::serve(&rig.socket(check), &rig.socket(honest), twist).await;
        // A fault that shows as a timeout gets a short one, which doubles for as long as an earlier step is late.
        let waits = words.starts_with("not ") && words != "not listed" || words.starts_with("without") || words.starts_with("no answer") || words.starts_with("no snapshot");
        let mut seconds = if waits { 2 } else { 100 };
        let output = loop {
            let line = format!("conformance {} --only {check} --namespace broken --node broken --timeout {seconds}s --start-timeout {seconds}s", rig.socket(check));
            let output = farnode(&line).await;
            seconds *= 2;
            if output.stdout.contains(words) || output.stdout.contains("\nok ") || seconds > 40 {
                break output;
            }
        };
        server.abort();
        let verdict = if output.code == 0 { "warn" } else { "FAIL" };
        let told = ["sent: ", "got:  ", "rule: ", words, &format!("{verdict} {check}\n")].iter().all(|part| output.stdout.contains(part));
        (!told).then(|| format!("{check}: {output:?}"))
    });
    let missed: Vec<_> = tried
        .buffer_unordered(10)
        .filter_map(async |missed| missed)
        .collect()
        .await;
    assert!(missed.is_empty(), "{}", missed.join("\n"));

    let all = farnode("conformance --list").await.ok();
    let names = all.lines().filter_map(|line| line.split(' ').next());
    let untried: Vec<_> = names
        .filter(|name| faults().iter().all(|(check, ..)| check != name))
        .collect();
    assert!(
        untried
            .iter()
            .all(|name| name.starts_with("restart-") || ["health", "reflection"].contains(name)),
        "{untried:?}"
    );
}

/// Each restart swaps the honest provider for one that has lost or changed something.
#[tokio::test]
async fn a_forgetful_restart_fails_its_check() {
    let rig = Rig::new("amnesia").await;
    rig.process_provider("");
    rig.serving("amnesia").await;
    let removed = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let (noted, brought_back) = (removed.clone(), removed);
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
        let (socket, honest, request) = (
            rig.socket(check),
            rig.socket("amnesia"),
            rig.dir.join(check),
        );
        // A runtime of its own, so that its end cuts every connection.
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let first = (socket.clone(), honest.clone(), note.clone());
        runtime
            .spawn(async move { drop(Twisted::serve(&first.0, &first.1, first.2).await) })
            .await
            .unwrap();
        let restart = async {
            until("the restart command", async || request.exists()).await;
            std::thread::spawn(|| drop(runtime)).join().unwrap();
            drop(Twisted::serve(&socket, &honest, fault).await);
        };
        let line = format!(
            "conformance {socket} --only {check} --restart-command 'touch {}' --timeout 100s --start-timeout 100s",
            request.display()
        );
        let (output, ()) = tokio::join!(farnode(&line), restart);
        assert!(
            output.code == 1 && output.stdout.contains(words),
            "{check}: {output:?}"
        );
    }
}
