//! Processes of the two versions work together, on pods that start while they are mixed.

use std::path::PathBuf;

use futures::future::join_all;

use crate::{
    current,
    harness::*,
    installation::{Installation, Provider, Service},
    pods, released,
};

const PROVIDERS: [Provider; 3] = [Provider::Process, Provider::Sim, Provider::Cluster];

/// The binary that each part runs.
struct Mix {
    cache: PathBuf,
    other_services: PathBuf,
    providers: PathBuf,
    /// The client of the taint service, `farnode nodes`.
    client: PathBuf,
}

#[tokio::test]
async fn released_services_work_with_new_providers() {
    let mix = Mix {
        cache: released(),
        other_services: released(),
        providers: current(),
        client: current(),
    };
    check("new-providers", mix).await;
}

#[tokio::test]
async fn new_services_work_with_released_providers() {
    let mix = Mix {
        cache: current(),
        other_services: current(),
        providers: released(),
        client: released(),
    };
    check("old-providers", mix).await;
}

#[tokio::test]
async fn new_services_work_with_the_released_cache() {
    let mix = Mix {
        cache: released(),
        other_services: current(),
        providers: current(),
        client: current(),
    };
    check("old-cache", mix).await;
}

#[tokio::test]
async fn released_services_work_with_the_new_cache() {
    let mix = Mix {
        cache: current(),
        other_services: released(),
        providers: released(),
        client: released(),
    };
    check("new-cache", mix).await;
}

async fn check(name: &str, mix: Mix) {
    let site = Installation::new(name, &PROVIDERS).await;
    pods::create_sources(site.home()).await;
    for provider in PROVIDERS {
        site.start_provider(provider, &mix.providers, "").await;
    }
    for service in Service::ALL {
        let binary = match service {
            Service::Cache => &mix.cache,
            _ => &mix.other_services,
        };
        site.start_service(service, binary);
    }
    site.wait_for_nodes().await;

    tokio::join!(
        join_all(PROVIDERS.map(|provider| a_pod_runs_until_it_is_deleted(&site, provider))),
        join_all(PROVIDERS.map(|provider| a_job_completes(&site, provider))),
    );
    the_client_cordons_a_node(&site, &mix).await;
}

async fn a_pod_runs_until_it_is_deleted(site: &Installation, provider: Provider) {
    let rig = site.home();
    let name = site.name_of(provider);
    pods::create(site, provider, &name, json!({})).await;
    rig.wait("pods", &name, is_ready).await;

    if provider == Provider::Sim {
        // Its pods only pretend to run, so it makes their logs up and has no exec.
        assert_ne!(rig.kubectl(&format!("logs {name}")).await.ok(), "");
        let exec = rig.kubectl(&format!("exec {name} -c main -- true")).await;
        exec.fails_with("does not support");
    } else {
        pods::wait_for_logs(rig, &name).await;
        let script = "echo $LOGIN_password; exit 5";
        let exec = rig
            .kubectl(&format!("exec {name} -c main -- sh -c '{script}'"))
            .await;
        assert_eq!(exec.stdout, "two\n", "{exec:?}");
        assert_eq!(exec.code, 5, "{exec:?}");
    }

    rig.delete("pods", &name, None).await;
    rig.wait("pods", &name, Value::is_null).await;
    until("the deleted pod's processes to end", async || {
        rig.pod_processes(&name).is_empty()
    })
    .await;
}

async fn a_job_completes(site: &Installation, provider: Provider) {
    let rig = site.home();
    let name = format!("{}-job", site.name_of(provider));
    let template = merged(
        pods::template(site, provider, &name, "test $SETTING = one"),
        json!({"metadata": {"annotations": {"farnode.dev/sim-exit-code": "0"}}}),
    );
    rig.job(&name, template, json!({"backoffLimit": 0})).await;
    rig.wait("jobs", &name, |job| {
        condition(job, "Complete")["status"] == "True"
    })
    .await;
}

/// The taint service finds the node through the cache, so this crosses both of its APIs.
async fn the_client_cordons_a_node(site: &Installation, mix: &Mix) {
    let node = site.node_of(Provider::Sim);
    eventually(async || {
        let list = site.nodes_command(&mix.client, "list").await;
        if list.stdout.contains(&node) {
            return Ok(());
        }
        Err(format!("{node} is not in {list:?}"))
    })
    .await;

    let cordon = format!("cordon {node}");
    site.nodes_command(&mix.client, &cordon).await.ok();
    let cordoned = site.home().get("nodes", &node).await;
    assert_eq!(cordoned["spec"]["unschedulable"], true);
}
