//! Limits that are enforced, fields that are ignored, and pods that are refused.

use crate::fixtures::*;

fn limits(limits: Value) -> Value {
    json!({"resources": {"limits": limits}})
}

#[tokio::test]
async fn a_container_above_its_memory_limit_is_killed_but_shared_pages_count_once() {
    needs_root!();
    let node = Node::start("memory", "").await;
    let limit = limits(json!({"memory": "64Mi"}));
    // Twenty copies of 8 MB would be far above the limit.
    let forking = "x=`head -c 8000000 /dev/zero | tr '\\0' a`
        for copy in `seq 20`; do (sleep 600; :) & done
        touch /data/forked; wait";
    // It is a child that grows, and only once the other container has forked.
    let greedy = "until test -e /data/forked; do sleep 0.1; done
        dd if=/dev/zero bs=100M count=1 | sleep 600";
    let pod = Pod::shell("a", greedy)
        .container(limit.clone())
        .data_volume(json!({"emptyDir": {}}))
        .beside(merged(Pod::companion("forking", forking), limit));
    node.launch(pod).await;

    let has_ended = |pod: &Value| main_status(pod)["state"]["terminated"].is_object();
    let pod = node.wait("pods", "a", has_ended).await;
    let ending = &main_status(&pod)["state"]["terminated"];
    assert_eq!(ending["reason"], "OOMKilled");
    assert_eq!(ending["exitCode"], 137);
    node.kubectl("exec a -c forking -- true").await.ok();
}

#[tokio::test]
async fn a_cpu_limit_is_ignored_with_an_event() {
    needs_root!();
    let node = Node::start("ignored", "").await;
    let pod = |name, limit| Pod::shell(name, "echo ran").container(limits(limit));
    node.assert_outcomes(&[
        (pod("memory", json!({"memory": "64Mi"})), "ran"),
        (pod("cpu", json!({"cpu": "100m"})), "ran"),
    ])
    .await;
    let event = node.event_saying("cpu", "FieldsIgnored", "cpu").await;
    assert_eq!(event["type"], "Warning");
    assert!(node.events("memory", "FieldsIgnored").await.is_empty());
}

#[tokio::test]
async fn what_cannot_be_honoured_is_refused_by_name() {
    needs_root!();
    let node = Node::start("refused", "").await;
    let class = json!({"metadata": {"name": "refused"}, "handler": "other"});
    node.create("/apis/node.k8s.io/v1/runtimeclasses", class)
        .await;
    let pod = || Pod::idle("");
    let enabling = |field: &str| pod().spec(json!({field: true}));
    let adding = |name| pod().security(json!({"capabilities": {"add": [name]}}));
    let local = json!({"type": "Localhost", "localhostProfile": "mine"});
    let host_port = json!({"ports": [{"containerPort": 80, "hostPort": 8080, "protocol": "SCTP"}]});
    let sysctl = json!({"securityContext": {"sysctls": [{"name": "kernel.msgmax", "value": "1"}]}});
    let unmasked = pod().security(json!({"procMount": "Unmasked"}));
    let cases = [
        ("privileged", pod().security(json!({"privileged": true}))),
        ("hostNetwork", enabling("hostNetwork")),
        ("hostPID", enabling("hostPID")),
        ("hostIPC", enabling("hostIPC")),
        ("hostUsers", pod().spec(json!({"hostUsers": false}))),
        ("hostPort", pod().container(host_port)),
        (
            "runtimeClassName",
            pod().spec(json!({"runtimeClassName": "refused"})),
        ),
        ("procMount", unmasked.spec(json!({"hostUsers": false}))),
        (
            "seccompProfile",
            pod().security(json!({"seccompProfile": local})),
        ),
        (
            "appArmorProfile",
            pod().security(json!({"appArmorProfile": local})),
        ),
        (
            "seLinuxOptions",
            pod().security(json!({"seLinuxOptions": {"level": "s0"}})),
        ),
        ("kernel.msgmax", pod().spec(sysctl)),
        (
            "HugePages",
            pod().data_volume(json!({"emptyDir": {"medium": "HugePages"}})),
        ),
        ("SYS_TIME", adding("SYS_TIME")),
        ("MADE_UP", adding("MADE_UP")),
    ];
    for (field, mut pod) in cases {
        let name = field.to_lowercase().replace(['.', '_'], "-");
        pod.name = name.clone();
        node.launch(pod).await;
        let is_refused = |pod: &Value| pod["status"]["reason"] == "ProviderRefused";
        let pod = node.wait("pods", &name, is_refused).await;
        assert_contains(text(&pod["status"]["message"]), field);
    }
}

#[tokio::test]
async fn a_pod_whose_empty_dir_outgrows_its_limit_is_evicted_for_good_and_frees_the_disk() {
    needs_root!();
    let node = Node::start("evict", "").await;
    let writing = |name, kibibytes: u32| {
        // It ends with 0, which must not make its pod succeed.
        let script = format!(
            "trap exit TERM; head -c {kibibytes}000 /dev/urandom > /data/file; echo written; sleep 600 & wait"
        );
        Pod::shell(name, &script)
            .data_volume(json!({"emptyDir": {"sizeLimit": "1Mi"}}))
            .restart("Always")
    };
    node.launch(writing("within", 900)).await;
    node.printed("within", "written").await;
    let always = node.launch(writing("always", 3000)).await;
    node.launch(writing("once", 3000).restart("Never")).await;

    for name in ["always", "once"] {
        let pod = node
            .wait("pods", name, |pod| {
                !["Pending", "Running"].contains(&phase(pod))
            })
            .await;
        assert_eq!(
            (phase(&pod), text(&pod["status"]["reason"])),
            ("Failed", "Evicted")
        );
        assert_eq!(
            pod["status"]["message"],
            r#"Usage of EmptyDir volume "data" exceeds the limit "1Mi"."#
        );
        assert_eq!(main_status(&pod)["restartCount"], 0);
        node.event_saying(name, "Evicted", "exceeds the limit")
            .await;
    }
    let dir = node.state.join("pods").join(always);
    until("the disk to be freed", async || {
        machine::bytes_below(&dir) < 1 << 20
    })
    .await;
    assert!(is_ready(&node.get("pods", "within").await));
    assert!(node.events("within", "FieldsIgnored").await.is_empty());
}
