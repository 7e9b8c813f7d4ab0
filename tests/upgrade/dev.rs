//! `farnode dev` in a `--dir` that the released version made.

use std::{fs, path::Path};

use farnode_dev::programs;
use tokio::process::Command;

use crate::{current, harness::*, released};

async fn start_dev(rig: &Rig, farnode: &Path, dir: &Path) {
    let runs = || rig.log("dev").matches("Ctrl-C stops").count();
    let earlier_runs = runs();
    let mut command = std::process::Command::new(farnode);
    command.args(["dev", "--dir"]).arg(dir);
    rig.adopt("dev", command);
    until("dev to be ready", async || {
        rig.process("dev", |dev| dev.check()).unwrap();
        runs() > earlier_runs
    })
    .await;
}

#[tokio::test]
async fn an_old_directory_keeps_its_authority_and_gains_the_services_names() {
    let rig = Rig::new("old-dir").await;
    let dir = rig.dir.join("dev");
    let kubectl = async |line: &str| {
        run(
            Command::new(SHARED.programs.path(&programs::KUBECTL).unwrap())
                .env("KUBECONFIG", dir.join("kubeconfig"))
                .env("KUBECACHEDIR", rig.dir.join("kubectl"))
                .args(words(line)),
        )
        .await
    };
    let authority = || fs::read(dir.join("pki/ca.crt")).unwrap();

    start_dev(&rig, &released(), &dir).await;
    let old_authority = authority();
    let node_uid = "get node local -o jsonpath={.metadata.uid}";
    let old_node = kubectl(node_uid).await.ok();
    kubectl("--tls-server-name 10.96.0.1 get --raw /version")
        .await
        .fails_with("certificate is valid for");
    rig.terminate("dev").await;

    start_dev(&rig, &current(), &dir).await;
    assert_eq!(authority(), old_authority);
    assert_eq!(kubectl(node_uid).await.ok(), old_node);
    for name in [
        "10.96.0.1",
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
        "kubernetes.default.svc.cluster.local",
    ] {
        let as_a_pod = format!("--tls-server-name {name} get --raw /version");
        kubectl(&as_a_pod).await.ok();
    }
    rig.terminate("dev").await;
}
