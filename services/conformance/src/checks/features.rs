//! Checks of what a pod may ask for: variables, volumes, init containers, probes and the like.
//!
//! Scripts report what they find through their exit codes, since a provider need not serve logs.

use std::time::Duration;

use farnode_proto::{
    provider::{
        self as proto, Capability::*, Container, ContainerRunning, EnvVar, Pod, PodStatus,
        RestartPolicy,
    },
    time::from_duration,
};
use tokio::time::Instant;

use super::logs;
use crate::{
    caller::CheckCaller,
    check::{Check, Need::*, check},
    pod_watcher::{container, exit_code, is_running, main_container, restart_count},
    samples::{WAIT, with_policy},
    show::ShowItem,
    verdict::{CheckExit, CheckResult, require},
};

pub const ALL: &[Check] = &[
    check!(
        arguments,
        [Shell],
        "A container gets its command and arguments as they are: no shell interprets them."
    ),
    check!(
        containers_side_by_side,
        [Running],
        "A pod's containers run side by side."
    ),
    check!(
        environment,
        [Has(Environment), Shell],
        "A container gets its environment, with no expansion."
    ),
    check!(
        own_environment,
        [Has(OwnEnvironment), Shell],
        "Unless it has no use for one, it builds the manifest's environment."
    )
    .advisory(),
    check!(
        working_directory,
        [Shell],
        "A container starts in its working_dir."
    ),
    check!(
        environment_pod_ip,
        [Has(Environment), Shell],
        "The placeholder of the pod's IP address is replaced."
    ),
    check!(
        volume_empty_dir,
        [Shell],
        "A declared volume type is set up: an emptyDir is empty and writable."
    ),
    check!(
        volume_files,
        [Has(VolumeFiles), Shell],
        "A volume's files appear at its mount, and follow a newer revision."
    ),
    check!(
        volume_tokens,
        [Has(Tokens), Shell],
        "A token appears in its projected volume, and follows a newer revision."
    ),
    check!(
        init_containers,
        [Has(InitContainers), Running],
        "An init container has exited with 0 before the next starts."
    ),
    check!(
        init_failure,
        [Has(InitContainers), Commands],
        "An init container that fails ends a run-once pod."
    ),
    check!(
        sidecars,
        [Has(Sidecars), Running],
        "A sidecar goes on running beside the containers."
    ),
    check!(
        probe_readiness,
        [Has(Probes), Shell],
        "A container is ready only while its readiness probe succeeds."
    ),
    check!(
        probe_startup,
        [Has(Probes), Shell],
        "A container is starting until its startup probe succeeds."
    ),
    check!(
        probe_liveness,
        [Has(Probes), Shell],
        "A container whose liveness probe fails is stopped and restarted."
    ),
    check!(
        hook_post_start,
        [Has(Hooks), Shell],
        "A container whose postStart hook fails is stopped."
    ),
    check!(
        hook_pre_stop,
        [Has(Hooks), Shell],
        "The preStop hook runs before the container is asked to end."
    ),
    check!(
        dns,
        [Has(Dns), Shell],
        "Pod.dns becomes the pod's resolv.conf."
    ),
    check!(
        image_pull_secrets,
        [Has(ImagePullSecrets), Running],
        "Credentials for another registry keep no pod from starting."
    ),
];

/// Runs the pod, and requires that it exits with 0.
async fn succeeds(caller: &CheckCaller, pod: &Pod) -> CheckResult {
    let mut watch = caller.submit(pod).await?;
    watch.exits_with(pod, 0).await?;
    Ok(())
}

/// Runs the pod, and waits until its status is `done`. `what` names that state for the report.
async fn reaches(
    caller: &CheckCaller,
    pod: &Pod,
    what: &str,
    done: impl Fn(&PodStatus) -> bool,
) -> CheckResult {
    let mut watch = caller.submit(pod).await?;
    watch.until_after_start(&pod.uid, what, done).await?;
    Ok(())
}

/// A container like the pod's main one, under another name.
fn copy_of_main(pod: &Pod, name: &str) -> Container {
    Container {
        name: name.to_owned(),
        ..pod.containers[0].clone()
    }
}

async fn arguments(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller
        .samples
        .script(r#"[ "$#:$1" = '2:a  b;*' ] && [ -z "$2" ]"#);
    // The first argument after a script is its $0.
    pod.containers[0].args = ["sh", "a  b;*", ""].map(str::to_owned).into();
    succeeds(caller, &pod).await
}

async fn containers_side_by_side(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller.samples.pod();
    pod.containers.push(copy_of_main(&pod, "second"));
    let both_run =
        |status: &PodStatus| is_running(status) && container(status, "second").running().is_some();
    reaches(caller, &pod, "running both", both_run).await
}

/// Gives the main container the variable `GIVEN`.
fn set_variable(pod: &mut Pod, value: String) {
    pod.containers[0].env = vec![EnvVar {
        name: "GIVEN".to_owned(),
        value,
    }];
}

async fn environment(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller.samples.script(r#"[ "$GIVEN" = 'a=b $HOME' ]"#);
    set_variable(&mut pod, "a=b $HOME".to_owned());
    succeeds(caller, &pod).await
}

/// The pod is the same, but its request has the variable only in the manifest, unless the provider
/// also declares CAPABILITY_ENVIRONMENT.
async fn own_environment(caller: &CheckCaller) -> CheckResult {
    environment(caller).await
}

async fn working_directory(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller.samples.script("[ . -ef /usr ]");
    pod.containers[0].working_dir = "/usr".to_owned();
    succeeds(caller, &pod).await
}

async fn environment_pod_ip(caller: &CheckCaller) -> CheckResult {
    // Both placeholders hold `-of-`.
    let script = "case $GIVEN in *-of-*) exit 1;; at:*) exit 0;; *) exit 2;; esac";
    let mut pod = caller.samples.script(script);
    let value = format!("at:{},{}", pod.pod_ip_placeholder, pod.pod_ips_placeholder);
    set_variable(&mut pod, value);
    succeeds(caller, &pod).await
}

/// Mounts a volume of that type at /conformance, in place of any other.
fn set_volume(pod: &mut Pod, volume_type: &str, files: Vec<proto::File>) {
    let name = "data";
    pod.volumes = vec![proto::Volume {
        name: name.to_owned(),
        r#type: volume_type.to_owned(),
        files,
        unresolved: false,
    }];
    pod.containers[0].mounts = vec![proto::Mount {
        volume: name.to_owned(),
        path: "/conformance".into(),
        ..Default::default()
    }];
}

fn file_with(content: &str) -> proto::File {
    proto::File {
        path: "file".to_owned(),
        content: content.into(),
        mode: 0o644,
    }
}

async fn volume_empty_dir(caller: &CheckCaller) -> CheckResult {
    let declared = &caller.provider.info.volume_types;
    if !declared
        .iter()
        .any(|name| name == "*" || name == "emptyDir")
    {
        return Err(CheckExit::Skip("emptyDir is not declared".to_owned()));
    }

    let script = r#"cd /conformance && [ -z "$(ls -A .)" ] && echo > written"#;
    let mut pod = caller.samples.script(script);
    set_volume(&mut pod, "emptyDir", Vec::new());
    succeeds(caller, &pod).await
}

/// Requires that a running container sees a volume's file, and then its newer revision.
async fn files_follow(caller: &CheckCaller, volume_type: &str) -> CheckResult {
    let script = "grep -q one /conformance/file || exit 1; echo ready; \
                  for i in $(seq 3000); do grep -q two /conformance/file && exit 0; sleep 0.2; \
                  done; exit 2";
    let mut pod = caller.samples.script(script);
    set_volume(&mut pod, volume_type, vec![file_with("one")]);
    let (mut watch, status) = caller.start(&pod).await?;

    // The script must have read the first content before that is replaced.
    watch.keeps_running(&status).await?;
    if caller.can(Logs) {
        logs::wait_for_text(caller, &pod, "ready").await?;
    }

    set_volume(&mut pod, volume_type, vec![file_with("two")]);
    caller.apply(&pod, 2).await?;
    watch.exits_with(&pod, 0).await?;
    Ok(())
}

async fn volume_files(caller: &CheckCaller) -> CheckResult {
    files_follow(caller, "configMap").await
}

async fn volume_tokens(caller: &CheckCaller) -> CheckResult {
    files_follow(caller, "projected").await
}

fn pod_with_init(caller: &CheckCaller, command: &[String]) -> Pod {
    let mut pod = caller.samples.pod();
    pod.init_containers = vec![caller.samples.container("init", command)];
    pod
}

fn init_exit_code(status: &PodStatus) -> Option<i32> {
    container(status, "init")
        .terminated()
        .map(|end| end.exit_code)
}

async fn init_containers(caller: &CheckCaller) -> CheckResult {
    let pod = pod_with_init(caller, &caller.args().pods.succeed_command.0);
    let (_, status) = caller.start(&pod).await?;
    require(init_exit_code(&status) == Some(0), status.show())
}

async fn init_failure(caller: &CheckCaller) -> CheckResult {
    let pod = pod_with_init(caller, &caller.args().pods.fail_command.0);
    let mut watch = caller.submit(&pod).await?;

    let what = "failed in its init container";
    let failed = |status: &PodStatus| init_exit_code(status) == Some(3);
    let status = watch.until_after_start(&pod.uid, what, failed).await?;
    watch.stays_ended(&status).await
}

async fn sidecars(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller.samples.pod();
    pod.init_containers = vec![Container {
        sidecar: true,
        ..copy_of_main(&pod, "side")
    }];
    let (_, status) = caller.start(&pod).await?;
    require(
        container(&status, "side").running().is_some(),
        status.show(),
    )
}

/// A probe that runs the script every second.
fn probe(caller: &CheckCaller, script: &str, failure_threshold: u32) -> proto::Probe {
    let seconds = |seconds| Some(from_duration(Duration::from_secs(seconds)));
    proto::Probe {
        action: Some(caller.samples.action(script)),
        period: seconds(1),
        timeout: seconds(10),
        termination_grace_period: seconds(2),
        success_threshold: 1,
        failure_threshold,
        initial_delay: None,
    }
}

/// Runs one container whose probe fails and one whose probe passes. Requires that `has_passed`
/// becomes true of the second, and stays false of the first.
async fn probe_decides(
    caller: &CheckCaller,
    set_probe: impl Fn(&mut Container, proto::Probe),
    has_passed: fn(&ContainerRunning) -> bool,
) -> CheckResult {
    let mut pod = caller.samples.pod();
    pod.containers.push(copy_of_main(&pod, "passing"));
    // The threshold is out of reach, so that the failing probe does not end its container.
    set_probe(&mut pod.containers[0], probe(caller, "exit 1", 1000));
    set_probe(&mut pod.containers[1], probe(caller, "exit 0", 1000));
    let (mut watch, _) = caller.start(&pod).await?;

    let passed = |status: &PodStatus| {
        container(status, "passing")
            .running()
            .is_some_and(has_passed)
    };
    watch
        .until_after_start(&pod.uid, "past its probe", passed)
        .await?;

    let what = "held back by its failing probe";
    let held_back = |status: &PodStatus| {
        main_container(status)
            .running()
            .is_some_and(|run| !has_passed(run))
    };
    watch
        .stays(&pod.uid, what, |status| status.is_some_and(held_back))
        .await
}

async fn probe_readiness(caller: &CheckCaller) -> CheckResult {
    let set_probe = |container: &mut Container, probe| container.readiness_probe = Some(probe);
    probe_decides(caller, set_probe, |run| !run.unready && !run.starting).await
}

async fn probe_startup(caller: &CheckCaller) -> CheckResult {
    let set_probe = |container: &mut Container, probe| container.startup_probe = Some(probe);
    probe_decides(caller, set_probe, |run| !run.starting).await
}

async fn probe_liveness(caller: &CheckCaller) -> CheckResult {
    let mut pod = with_policy(caller.samples.pod(), RestartPolicy::Always);
    pod.containers[0].liveness_probe = Some(probe(caller, "exit 1", 1));
    reaches(caller, &pod, "restarted", |status| {
        restart_count(status) > 0
    })
    .await
}

async fn hook_post_start(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller.samples.pod();
    pod.containers[0].post_start = Some(caller.samples.action("exit 1"));
    reaches(caller, &pod, "ended", |status| exit_code(status).is_some()).await
}

async fn hook_pre_stop(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller
        .samples
        .script(&format!("trap 'exit 0' TERM; {WAIT}"));
    pod.containers[0].pre_stop = Some(caller.samples.action("sleep 4"));
    let (mut watch, _) = caller.start(&pod).await?;

    let asked_at = Instant::now();
    caller.stop(&pod, 600).await?;
    let status = watch.stopped(&pod).await?;
    require(
        asked_at.elapsed() >= Duration::from_secs(4),
        format_args!("a stop sooner than its hook of 4 s: {}", status.show()),
    )
}

async fn dns(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller
        .samples
        .script("grep -q conformance.invalid /etc/resolv.conf");
    pod.dns = Some(proto::Dns {
        nameservers: vec!["127.0.0.53".to_owned()],
        searches: vec!["conformance.invalid".to_owned()],
        ..Default::default()
    });
    succeeds(caller, &pod).await
}

async fn image_pull_secrets(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller.samples.pod();
    pod.image_pull_secrets = vec![proto::ImagePullSecret {
        name: "other".to_owned(),
        docker_config_json: r#"{"auths": {"registry.invalid": {"auth": "YTpi"}}}"#.to_owned(),
    }];
    caller.start(&pod).await?;
    Ok(())
}
