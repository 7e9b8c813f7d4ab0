//! Checks of what a newer revision adds to a pod or changes in it, and of single containers' rules.

use farnode_proto::provider::{
    Capability::*, Container, ContainerResources, EnvVar, FileVariable, Mount, PodStatus,
    RestartPolicy, RestartRule, Volume,
};

use crate::{
    caller::CheckCaller,
    check::{Check, Need::*, check},
    pod_watcher::{container, is_running, is_same_run, main_container, restart_count},
    show::ShowItem,
    verdict::{CheckResult, require},
};

pub const ALL: &[Check] = &[
    check!(
        ephemeral_containers,
        [Has(EphemeralContainers), Commands],
        "An ephemeral container runs beside the others, and its failure does not touch them."
    ),
    check!(
        resize,
        [Has(Resize), Running],
        "A running container gets a newer revision's resources, and is not restarted."
    ),
    check!(
        container_restart_rules,
        [Has(ContainerRestartRules), Has(Environment), Commands],
        "A container restarts after an exit code that one of its rules matches."
    ),
    check!(
        held_containers,
        [Has(HeldContainers), Has(Environment), Running],
        "An unresolved container waits while the others run, and starts once it is resolved."
    ),
    check!(
        file_variables,
        [Has(FileVariables), Has(InitContainers), Shell],
        "A file variable gets the value that an init container has written."
    ),
];

async fn ephemeral_containers(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller.samples.pod();
    let (mut watch, before) = caller.start(&pod).await?;
    pod.ephemeral_containers.push(Container {
        name: "debug".to_owned(),
        ..caller.samples.failing().containers.remove(0)
    });
    caller.apply(&pod, 2).await?;

    let debug_code = |status: &PodStatus| Some(container(status, "debug").terminated()?.exit_code);
    let has_ended = |status: &PodStatus| debug_code(status).is_some();
    let status = watch
        .until_after_start(&pod.uid, "done with debug", has_ended)
        .await?;
    require(
        debug_code(&status) == Some(3),
        format_args!("no exit code 3 of debug: {}", status.show()),
    )?;
    watch.keeps_running(&before).await
}

async fn resize(caller: &CheckCaller) -> CheckResult {
    let cpu = |amount: &str| [("cpu".to_owned(), amount.to_owned())].into();
    let mut pod = caller.samples.pod();
    pod.containers[0].requests = cpu("10m");
    let (mut watch, before) = caller.start(&pod).await?;
    pod.containers[0].requests = cpu("20m");
    caller.apply(&pod, 2).await?;

    let has_request = |resources: ContainerResources| {
        let request = resources.requests.get("cpu");
        request.is_some_and(|request| request == "20m")
    };
    let is_resized = |status: &PodStatus| {
        let is_current = status
            .revision
            .as_ref()
            .is_some_and(|held| held.number == 2);
        is_current && is_running(status) && main_container(status).resources.is_none_or(has_request)
    };
    let status = watch.until(&pod.uid, "resized", is_resized).await?;
    require(
        is_same_run(&before, &status),
        format_args!("the resize restarted it: {}", status.show()),
    )
}

async fn container_restart_rules(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller.samples.failing();
    pod.containers[0].set_restart_policy(RestartPolicy::Never);
    pod.containers[0].restart_rules.push(RestartRule {
        exit_codes: vec![3],
        negated: false,
    });
    let mut watch = caller.submit(&pod).await?;
    let has_settled = |status: &PodStatus| restart_count(status) > 0 || status.stopped;
    let status = watch
        .until_after_start(&pod.uid, "restarted", has_settled)
        .await?;
    require(
        !status.stopped,
        format_args!("it ended instead of restarting: {}", status.show()),
    )
}

async fn held_containers(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller.samples.pod();
    let resolved = Container {
        name: "held".to_owned(),
        ..pod.containers[0].clone()
    };
    // It comes first, so a provider that starts containers in their order has passed it by the time
    // that the main one runs.
    pod.containers.insert(
        0,
        Container {
            unresolved: true,
            unresolved_message: "its Secret is missing".to_owned(),
            command: Vec::new(),
            ..resolved.clone()
        },
    );
    let (mut watch, status) = caller.start(&pod).await?;
    let held = container(&status, "held");
    require(
        held.running().is_none() && held.terminated().is_none(),
        format_args!("held did not wait: {}", status.show()),
    )?;

    pod.containers[0] = resolved;
    caller.apply(&pod, 2).await?;
    let both_run =
        |status: &PodStatus| is_running(status) && container(status, "held").running().is_some();
    watch
        .until_after_start(&pod.uid, "running both", both_run)
        .await?;
    Ok(())
}

async fn file_variables(caller: &CheckCaller) -> CheckResult {
    let mut pod = caller.samples.script(r#"[ "$GIVEN" = 'a b' ]"#);
    pod.volumes.push(Volume {
        name: "data".to_owned(),
        r#type: "emptyDir".to_owned(),
        ..Default::default()
    });
    let script = r#"echo "KEY='a b'" > "$FARNODE_ROOT/conformance/vars""#;
    let mut writer = caller
        .samples
        .container("writer", &caller.samples.shell(script));
    writer.mounts.push(Mount {
        volume: "data".to_owned(),
        path: "/conformance".to_owned(),
        ..Default::default()
    });
    pod.init_containers.push(writer);

    let placeholder = format!("<file-of-{}>", pod.uid);
    pod.containers[0].env.push(EnvVar {
        name: "GIVEN".to_owned(),
        value: placeholder.clone(),
    });
    pod.containers[0].file_variables.push(FileVariable {
        placeholder,
        name: "GIVEN".to_owned(),
        volume: "data".to_owned(),
        path: "vars".to_owned(),
        key: "KEY".to_owned(),
        ..Default::default()
    });
    caller.submit(&pod).await?.exits_with(&pod, 0).await?;
    Ok(())
}
