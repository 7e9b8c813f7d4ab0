//! The later features of a kubelet, each run by the same checks on every provider that has it.

mod debug;
mod fields;
mod process_provider;
mod processes;
mod resize;
mod restarts;
mod variables;

use crate::fixtures::*;

/// The fields that Kubernetes 1.34 drops by default.
const GATES: &str = "--feature-gates=ContainerRestartRules=true,ContainerStopSignals=true,\
                     EnvFiles=true,HostnameOverride=true,ImageVolume=true";

/// A rig whose namespace and node have this name.
async fn rig_on(dev: &Dev, node: &str) -> Rig {
    let rig = dev.rig_in_cluster(node).await;
    rig.namespace(node).await;
    rig.wait("serviceaccounts", "default", Value::is_object)
        .await;
    rig
}

async fn what_every_provider_does(rig: &Rig) {
    tokio::join!(
        debug::a_shell_joins_a_running_pod(rig),
        debug::a_copy_shares_its_processes(rig),
        processes::containers_share_them_and_still_end_alone(rig),
        processes::a_container_is_stopped_with_its_own_signal(rig),
        restarts::a_container_follows_its_own_policy_and_rules(rig),
    );
    tokio::join!(
        resize::a_running_container_is_resized_in_place(rig),
        resize::a_container_restarts_if_its_policy_says_so(rig),
        variables::they_come_from_a_file_that_an_init_container_wrote(rig),
        variables::a_missing_source_holds_its_container_or_its_pod(rig),
        fields::host_names_are_a_kubelets(rig),
    );
}

async fn what_providers_with_images_do(rig: &Rig) {
    tokio::join!(
        debug::a_refused_container_ends_alone(rig),
        fields::an_image_is_a_volume(rig),
        resize::a_pods_own_limit_holds_for_its_containers_together(rig),
        resize::more_memory_ends_a_crash_loop(rig),
        resize::a_limit_is_not_lowered_to_below_what_is_in_use(rig),
    );
}

async fn start_with_images(name: &str, flags: &[&str]) -> Dev {
    let variables = [("FARNODE_CPU", "4"), ("FARNODE_RESTART_BACKOFF", "1s")];
    Dev::start_with(Rig::bare(&SHARED, name).await, flags, &variables).await
}

#[tokio::test]
async fn on_the_container_provider() {
    needs_root!();
    let dev = start_with_images("features", &[GATES, "--node=near"]).await;
    let rig = rig_on(&dev, "near").await;
    what_every_provider_does(&rig).await;
    what_providers_with_images_do(&rig).await;
    fields::no_other_pod_answers_a_probe(&rig).await;
    resize::one_before_the_start_is_judged_too(&rig).await;
    resize::one_that_does_not_fit_waits_for_room(&rig).await;
    dev.interrupt().await;
}

#[tokio::test]
async fn through_the_cluster_provider() {
    needs_root!();
    let dev = start_with_images("far-features", &[GATES, "--remote"]).await;
    let rig = rig_on(&dev, "remote").await;
    // The provider would make this with the baseline level, which forbids debuggers SYS_PTRACE.
    dev.rig_in_remote("remote").await.namespace("remote").await;
    what_every_provider_does(&rig).await;
    what_providers_with_images_do(&rig).await;
    dev.interrupt().await;
}
