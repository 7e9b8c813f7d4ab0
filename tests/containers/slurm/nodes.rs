//! Partitions as nodes.

use super::*;

/// Makes `wrapped` in the account's home: Apptainer, with a note of each call.
const WRAP_APPTAINER: &str = r#"
    printf '#!/bin/sh\necho "$*" >> %s\nexec %s "$@"\n' \
        "$HOME/../data/apptainer" "$(command -v apptainer)" > wrapped
    chmod +x wrapped
"#;

/// A node's CPUs, memory, GPUs and pods, once it is Ready.
async fn capacity(rig: &SlurmRig, partition: &str, gpu_resource: &str) -> [String; 4] {
    let node = rig.wait("nodes", &rig.node(partition), is_ready).await;
    let capacity = &node["status"]["capacity"];
    ["cpu", "memory", gpu_resource, "pods"].map(|name| text(&capacity[name]).to_owned())
}

async fn own_nodes(rig: &SlurmRig) -> Vec<Value> {
    let own = format!("labelSelector=farnode.dev/provider={}", rig.name);
    rig.list("nodes", &own).await
}

#[tokio::test]
async fn each_chosen_partition_is_a_node_with_its_totals_and_its_gpus() {
    needs_root!();
    let rig = SlurmRig::new("nodes", "").await;
    rig.login_shell(WRAP_APPTAINER).await.ok();
    let flags = format!(
        "--partition cpu --partition gpu --partition Both_Kinds --apptainer {}/home/wrapped",
        rig.site.dir.display()
    );
    rig.serve(rig.provider(&flags), "").await;
    for (partition, expected) in [
        ("cpu", ["16", "16000Mi", "", "100"]),
        ("gpu", ["8", "8000Mi", "2", "100"]),
        ("both-kinds", ["24", "24000Mi", "2", "100"]),
    ] {
        assert_eq!(capacity(&rig, partition, "nvidia.com/gpu").await, expected);
    }
    assert_eq!(own_nodes(&rig).await.len(), 3);

    // The scheduler finds the GPUs, and each container gets its own.
    let one_gpu = json!({"resources": {"limits": {"nvidia.com/gpu": 1}}});
    let script = "echo $SLURM_JOB_PARTITION $CUDA_VISIBLE_DEVICES $ROCR_VISIBLE_DEVICES";
    let selector = json!({"kubernetes.io/hostname": rig.node("gpu")});
    let pod = Pod::shell("gpus", script)
        .container(one_gpu.clone())
        .data_volume(json!({"emptyDir": {}}))
        .beside(merged(Pod::companion("second", script), one_gpu))
        .beside(Pod::companion("without", script))
        .spec(json!({"nodeSelector": selector}));
    let mut manifest = pod.manifest("");
    manifest["spec"]["nodeName"].take();
    rig.create("pods", manifest).await;
    rig.ends_as("gpus", "Succeeded").await;
    for (container, expected) in [
        ("main", "gpu 0\n"),
        ("second", "gpu 1\n"),
        ("without", "gpu\n"),
    ] {
        let logs = rig.kubectl(&format!("logs gpus -c {container}")).await;
        assert_eq!(logs.ok(), expected, "{container}");
    }
    let calls = rig.site.noted("apptainer");
    let with_driver = calls.iter().filter(|call| call.contains(" --nv "));
    assert_eq!(with_driver.count(), 2, "{calls:#?}");
}

#[tokio::test]
async fn the_operators_caps_are_the_capacity_and_the_default_partition_is_the_sites() {
    needs_root!();
    let rig = SlurmRig::new("caps", "").await;
    rig.serve(rig.bare_provider("--pods 7"), "").await;
    let nodes = own_nodes(&rig).await;
    assert_eq!(Vec::from_iter(nodes.iter().map(name_of)), [rig.node("cpu")]);

    rig.kill_provider().await;
    let flags = "--cpu 100 --cpu gpu=40 --memory 1Ti --gpus gpu=6 --gpu-resource amd.com/gpu";
    rig.start_provider(rig.provider(flags)).await;
    let has_new_cap = |node: &Value| node["status"]["capacity"]["cpu"] == "100";
    rig.wait("nodes", &rig.node("cpu"), has_new_cap).await;
    for (partition, expected) in [
        ("cpu", ["100", "1Ti", "", "100"]),
        ("gpu", ["40", "1Ti", "6", "100"]),
    ] {
        assert_eq!(capacity(&rig, partition, "amd.com/gpu").await, expected);
    }
    let script = "echo ${CUDA_VISIBLE_DEVICES-unset} $ROCR_VISIBLE_DEVICES";
    let both_gpus = json!({"resources": {"limits": {"amd.com/gpu": 2}}});
    let pod = Pod::shell("amd", script).container(both_gpus);
    assert_eq!(rig.run(pod.on(&rig.node("gpu"))).await, "unset 0,1");
}
