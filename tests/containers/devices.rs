//! Extended resources and CDI devices. /dev/zero and /dev/full stand in for two GPUs.

use std::fs;

use rustix::process::Signal;

use crate::fixtures::*;

const GPU: &str = "vendor.test/gpu";

fn write_cdi_file(node: &Node) {
    let dir = node.dir.join("cdi");
    fs::create_dir(&dir).unwrap();
    fs::write(node.dir.join("driver"), "driver").unwrap();
    let device = |name: &str, source: &str| {
        let nodes =
            json!([{"path": format!("/dev/gpu-{source}"), "hostPath": format!("/dev/{source}")}]);
        json!({"name": name, "containerEdits": {"deviceNodes": nodes}})
    };
    // A hook runs in the bundle, before the container has its own root.
    let hook = json!({
        "hookName": "createContainer",
        "path": "/bin/sh",
        "args": ["sh", "-c", r#"cd "$(sed 's/.*"bundle":"\([^"]*\).*/\1/')"; echo $WORD > rootfs/hooked"#],
        "env": ["WORD=hooked", "PATH=/usr/bin:/bin"],
    });
    let file = json!({
        "cdiVersion": "0.7.0",
        "kind": GPU,
        "devices": [device("0", "zero"), device("alias", "zero"), device("1", "full")],
        "containerEdits": {
            "env": ["DRIVER=set"],
            "mounts": [{"hostPath": node.dir.join("driver"), "containerPath": "/usr/lib/driver", "options": ["ro", "bind"]}],
            "hooks": [hook],
            "additionalGids": [44],
        },
    });
    fs::write(dir.join("gpu.json"), file.to_string()).unwrap();
}

fn with_gpu(name: &str) -> Pod {
    Pod::idle(name)
        .restart("Always")
        .container(json!({"resources": {"limits": {GPU: 1}}}))
}

async fn gpu_of(node: &Node, name: &str) -> String {
    eventually(async || match node.exec(name, "ls /dev | grep gpu").await {
        output if output.code == 0 => Ok(output.stdout.trim().to_owned()),
        output => Err(format!("{output:?}")),
    })
    .await
}

#[tokio::test]
async fn each_device_has_one_pod_at_a_time_also_across_restarts() {
    needs_root!();
    let node = Node::new("devices").await;
    write_cdi_file(&node);
    let flags = |count| format!("--cdi-dir cdi --resource {GPU}={count},vendor.test/seats=5");
    run(&mut node.provider(&flags(3)).into())
        .await
        .fails_with("only 2 distinct: 0, 1");
    let mistyped = node.provider(&flags(2).replace("--cdi-dir cdi", "--cdi-dir typo"));
    run(&mut mistyped.into())
        .await
        .fails_with("--cdi-dir typo: No such file");
    let given_to_dev = farnode(&format!("dev --containers --resource {GPU}=2")).await;
    given_to_dev.fails_with("set FARNODE_RESOURCE");
    node.serve(node.provider(&flags(2))).await;
    assert_contains(
        &node.log("devices"),
        "no CDI file has the kind vendor.test/seats",
    );
    let allocatable = &node.get("nodes", "devices").await["status"]["allocatable"];
    assert_eq!(
        [&allocatable[GPU], &allocatable["vendor.test/seats"]],
        ["2", "5"]
    );

    let seated = json!({"resources": {"limits": {"vendor.test/seats": 1}}});
    let without = Pod::shell(
        "without",
        "ls /dev /usr/lib/driver /hooked 2>/dev/null | grep -c -e gpu -e driver -e hooked",
    );
    assert_eq!(node.run(without.container(seated)).await, "0");
    node.launch_ready(with_gpu("a")).await;
    let b = node.launch(with_gpu("b")).await;
    assert_eq!(
        [gpu_of(&node, "a").await, gpu_of(&node, "b").await],
        ["gpu-zero", "gpu-full"]
    );
    let script = "echo $DRIVER $(cat /usr/lib/driver /hooked) $(id -G) $(head -c 3 /dev/gpu-zero | wc -c); echo 2>&1 > /usr/lib/driver";
    let seen = node.exec("a", script).await.stdout;
    assert!(
        seen.starts_with("set driverhooked 0 44 3\n") && seen.contains("Read-only"),
        "{seen}"
    );
    assert!(node.events("a", "FieldsIgnored").await.is_empty());

    // After a reboot, b could as well have the first device, which is free by then.
    node.remove("a").await;
    node.kill("devices");
    node.on_state("provider container", "--halt").await.ok();
    node.restart("devices");
    node.wait("pods", "b", |pod| {
        is_ready(pod) && main_status(pod)["restartCount"] == 1
    })
    .await;
    assert_eq!(gpu_of(&node, "b").await, "gpu-full");
    node.launch_ready(with_gpu("c")).await;
    assert_eq!(gpu_of(&node, "c").await, "gpu-zero");

    // A pod that is deleted by force leaves the cluster before it has stopped.
    let supervisor = node.supervisor(&b);
    signal(supervisor, Signal::STOP);
    node.delete("pods", "b", Some(0)).await;
    node.launch(with_gpu("d")).await;
    node.event_saying(
        "d",
        "WaitingForDevices",
        "needs 1 of vendor.test/gpu, and 0 are free",
    )
    .await;
    signal(supervisor, Signal::CONT);
    assert_eq!(gpu_of(&node, "d").await, "gpu-full");
}
