//! The capabilities that concern what a pod may ask for. Scripts report what they find through their exit codes.

use std::time::Duration;

use farnode_proto::{
    provider::{
        self as proto, Capability, Capability::*, Container, EnvVar, Pod, PodStatus, RestartPolicy,
    },
    time::from_duration,
};

use super::{Check, Need::*};
use crate::{
    probe::{Probe, Stop, Verdict, require},
    sample::{WAIT, with_policy},
    watcher::{Shown, container, exit_code, main},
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
        [Has(OwnEnvironment), Shell, Advice],
        "Unless it has no use for one, it builds the manifest's environment."
    ),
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

/// The script must exit with 0.
async fn passes(probe: &Probe, pod: Pod) -> Verdict {
    probe
        .submit(&pod)
        .await?
        .exits_with(&pod, 0)
        .await
        .map(drop)
}

fn with_main(mut pod: Pod, change: impl FnOnce(&mut Container)) -> Pod {
    change(&mut pod.containers[0]);
    pod
}

async fn arguments(probe: &Probe) -> Verdict {
    let pod = probe.script("[ \"$#:$1\" = '2:a  b;*' ] && [ -z \"$2\" ]");
    passes(
        probe,
        with_main(pod, |main| {
            main.args = ["sh", "a  b;*", ""].map(str::to_owned).into()
        }),
    )
    .await
}

async fn containers_side_by_side(probe: &Probe) -> Verdict {
    let mut pod = probe.pod();
    pod.containers.push(Container {
        name: "second".to_owned(),
        ..pod.containers[0].clone()
    });
    let both = |status: &PodStatus| {
        main(status).running().is_some() && container(status, "second").running().is_some()
    };
    probe
        .submit(&pod)
        .await?
        .in_the_end(&pod.uid, "running both", both)
        .await
        .map(drop)
}

fn with_variable(pod: Pod, value: String) -> Pod {
    with_main(pod, |main| {
        main.env = vec![EnvVar {
            name: "GIVEN".to_owned(),
            value,
        }]
    })
}

async fn environment(probe: &Probe) -> Verdict {
    passes(
        probe,
        with_variable(
            probe.script("[ \"$GIVEN\" = 'a=b $HOME' ]"),
            "a=b $HOME".to_owned(),
        ),
    )
    .await
}

async fn own_environment(probe: &Probe) -> Verdict {
    environment(probe).await
}

async fn working_directory(probe: &Probe) -> Verdict {
    passes(
        probe,
        with_main(probe.script("[ . -ef /usr ]"), |main| {
            main.working_dir = "/usr".to_owned()
        }),
    )
    .await
}

async fn environment_pod_ip(probe: &Probe) -> Verdict {
    let pod = probe.script("case $GIVEN in *-of-*) exit 1;; at:*) exit 0;; *) exit 2;; esac");
    let value = format!("at:{},{}", pod.pod_ip_placeholder, pod.pod_ips_placeholder);
    passes(probe, with_variable(pod, value)).await
}

/// Mounts a volume at /conformance, with one file if there is content.
fn with_volume(mut pod: Pod, kind: &str, content: Option<&str>) -> Pod {
    let file = |content: &str| proto::File {
        path: "file".to_owned(),
        content: content.into(),
        mode: 0o644,
    };
    let (name, files) = ("data".to_owned(), content.map(file).into_iter().collect());
    pod.volumes = vec![proto::Volume {
        name: name.clone(),
        r#type: kind.to_owned(),
        files,
        unresolved: false,
    }];
    with_main(pod, |main| {
        main.mounts = vec![proto::Mount {
            volume: name,
            path: "/conformance".into(),
            ..Default::default()
        }]
    })
}

async fn volume_empty_dir(probe: &Probe) -> Verdict {
    if !probe
        .target
        .info
        .volume_types
        .iter()
        .any(|kind| kind == "*" || kind == "emptyDir")
    {
        return Err(Stop::Skip("emptyDir is not declared".to_owned()));
    }
    let pod = probe.script("cd /conformance && [ -z \"$(ls -A .)\" ] && echo > written");
    passes(probe, with_volume(pod, "emptyDir", None)).await
}

async fn files_follow(probe: &Probe, kind: &str) -> Verdict {
    let script = "grep -q one /conformance/file || exit 1; echo ready; \
                  for i in $(seq 3000); do grep -q two /conformance/file && exit 0; sleep 0.2; done; exit 2";
    let pod = with_volume(probe.script(script), kind, Some("one"));
    let (mut watch, status) = probe.start(&pod).await?;
    watch.keeps_running(&status).await?;
    if probe.can(Capability::Logs) {
        super::logs::wait_for(probe, &pod, "ready").await?;
    }
    probe
        .apply(&with_volume(pod.clone(), kind, Some("two")), 2)
        .await?;
    watch.exits_with(&pod, 0).await.map(drop)
}

async fn volume_files(probe: &Probe) -> Verdict {
    files_follow(probe, "configMap").await
}

async fn volume_tokens(probe: &Probe) -> Verdict {
    files_follow(probe, "projected").await
}

async fn init_containers(probe: &Probe) -> Verdict {
    let pod = Pod {
        init_containers: vec![probe.container("init", &probe.target.args.pods.succeed_command.0)],
        ..probe.pod()
    };
    let (_, status) = probe.start(&pod).await?;
    require(
        container(&status, "init")
            .terminated()
            .is_some_and(|end| end.exit_code == 0),
        status.show(),
    )
}

async fn init_failure(probe: &Probe) -> Verdict {
    let pod = Pod {
        init_containers: vec![probe.container("init", &probe.target.args.pods.fail_command.0)],
        ..probe.pod()
    };
    let mut watch = probe.submit(&pod).await?;
    let failed = |status: &PodStatus| {
        container(status, "init")
            .terminated()
            .is_some_and(|end| end.exit_code == 3)
    };
    let status = watch
        .in_the_end(&pod.uid, "failed in its init container", failed)
        .await?;
    watch.stays_ended(&status).await
}

async fn sidecars(probe: &Probe) -> Verdict {
    let mut pod = probe.pod();
    pod.init_containers = vec![Container {
        name: "side".to_owned(),
        sidecar: true,
        ..pod.containers[0].clone()
    }];
    let (_, status) = probe.start(&pod).await?;
    require(
        container(&status, "side").running().is_some(),
        status.show(),
    )
}

fn every_second(probe: &Probe, script: &str, failure_threshold: u32) -> Option<proto::Probe> {
    let seconds = |seconds| Some(from_duration(Duration::from_secs(seconds)));
    Some(proto::Probe {
        action: probe.action(script),
        period: seconds(1),
        timeout: seconds(10),
        termination_grace_period: seconds(2),
        success_threshold: 1,
        failure_threshold,
        initial_delay: None,
    })
}

/// Of two containers, the one whose probe passes gets to be `fine`, and the other does not.
async fn held_back(
    probe: &Probe,
    set: fn(&mut Container, Option<proto::Probe>),
    fine: fn(&proto::ContainerRunning) -> bool,
) -> Verdict {
    let mut pod = probe.pod();
    pod.containers.push(Container {
        name: "passing".to_owned(),
        ..pod.containers[0].clone()
    });
    set(&mut pod.containers[0], every_second(probe, "exit 1", 1000));
    set(&mut pod.containers[1], every_second(probe, "exit 0", 1000));
    let (mut watch, _) = probe.start(&pod).await?;
    watch
        .in_the_end(&pod.uid, "past its probe", |status| {
            container(status, "passing").running().is_some_and(fine)
        })
        .await?;
    let held = |status: &PodStatus| main(status).running().is_some_and(|run| !fine(run));
    watch
        .stays(&pod.uid, "held back by its failing probe", |status| {
            status.is_some_and(held)
        })
        .await
}

async fn probe_readiness(probe: &Probe) -> Verdict {
    held_back(
        probe,
        |container, check| container.readiness_probe = check,
        |run| !run.unready && !run.starting,
    )
    .await
}

async fn probe_startup(probe: &Probe) -> Verdict {
    held_back(
        probe,
        |container, check| container.startup_probe = check,
        |run| !run.starting,
    )
    .await
}

async fn probe_liveness(probe: &Probe) -> Verdict {
    let pod = with_policy(probe.pod(), RestartPolicy::Always);
    let pod = with_main(pod, |main| {
        main.liveness_probe = every_second(probe, "exit 1", 1)
    });
    probe
        .submit(&pod)
        .await?
        .in_the_end(&pod.uid, "restarted", |status| {
            main(status).restart_count > 0
        })
        .await
        .map(drop)
}

async fn hook_post_start(probe: &Probe) -> Verdict {
    let pod = with_main(probe.pod(), |main| main.post_start = probe.action("exit 1"));
    probe
        .submit(&pod)
        .await?
        .in_the_end(&pod.uid, "ended", |status| exit_code(status).is_some())
        .await
        .map(drop)
}

async fn hook_pre_stop(probe: &Probe) -> Verdict {
    let pod = with_main(
        probe.script(&format!("trap 'exit 0' TERM; {WAIT}")),
        |main| main.pre_stop = probe.action("sleep 4"),
    );
    let (mut watch, _) = probe.start(&pod).await?;
    let asked = tokio::time::Instant::now();
    probe.stop(&pod, 600).await?;
    let status = watch.stopped(&pod).await?;
    require(
        asked.elapsed() >= Duration::from_secs(4),
        format_args!("a stop sooner than its hook of 4 s: {}", status.show()),
    )
}

async fn dns(probe: &Probe) -> Verdict {
    let (nameservers, searches) = (
        vec!["127.0.0.53".to_owned()],
        vec!["conformance.invalid".to_owned()],
    );
    let dns = Some(proto::Dns {
        nameservers,
        searches,
        ..Default::default()
    });
    passes(
        probe,
        Pod {
            dns,
            ..probe.script("grep -q conformance.invalid /etc/resolv.conf")
        },
    )
    .await
}

async fn image_pull_secrets(probe: &Probe) -> Verdict {
    let docker_config_json = r#"{"auths": {"registry.invalid": {"auth": "YTpi"}}}"#.to_owned();
    let image_pull_secrets = vec![proto::ImagePullSecret {
        name: "other".to_owned(),
        docker_config_json,
    }];
    probe
        .start(&Pod {
            image_pull_secrets,
            ..probe.pod()
        })
        .await
        .map(drop)
}
