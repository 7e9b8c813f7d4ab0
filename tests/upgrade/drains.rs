//! A provider's request for a drain, between a node-controller and a taint service of each version.

use std::path::Path;

use farnode_proto::provider as proto;

use crate::{current, harness::*, released};

fn start(rig: &Rig, binary: &Path, name: &str, line: &str) {
    let template = rig.command(name, line);
    let mut command = std::process::Command::new(binary);
    command
        .args(template.get_args())
        .env("KUBECONFIG", &rig.kubeconfig);
    rig.adopt(name, command);
}

#[tokio::test]
async fn a_providers_drain_is_carried_out_and_taken_back_across_an_upgrade_and_a_rollback() {
    let name = "old-drain";
    let rig = Rig::new(name).await;
    let mock = rig.mock(name).await;
    rig.start("cache", "informer-cache");
    let controller = format!("node-controller {}", rig.provider_flags(&[name]));
    let taint = format!(
        "taint --cache {} --drain-selector farnode.dev/provider={name} --pin-daemonsets=false",
        rig.socket("cache")
    );
    let annotations = |node: &Value| node["metadata"]["annotations"].to_string();

    for (asks, takes_back, drains) in [
        (current(), current(), released()),
        (released(), current(), current()),
        (current(), released(), current()),
    ] {
        start(&rig, &drains, "taint", &taint);
        start(&rig, &asks, "node-controller", &controller);
        let drain = Some(proto::Drain {
            reason: "maintenance".into(),
            deadline: None,
        });
        mock.ledger.offer(proto::Node {
            drain,
            ..node(name)
        });
        rig.wait("nodes", name, |node| annotations(node).contains("Drained"))
            .await;

        rig.kill("node-controller");
        mock.ledger.offer(node(name));
        start(&rig, &takes_back, "node-controller", &controller);
        rig.wait("nodes", name, |node| {
            !annotations(node).contains("drain") && node["spec"]["unschedulable"].is_null()
        })
        .await;
    }
}
