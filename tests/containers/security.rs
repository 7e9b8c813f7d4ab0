//! Users, groups, capabilities and the rest of `securityContext`.

use std::path::Path;

use crate::fixtures::*;

const IDENTITY: &str = "echo $(id -u):$(id -g) in $(id -G | tr ' ' '\\n' | sort -nu)";

fn push_with_user(repository: &str, user: &str) -> String {
    let name = format!("{repository}/app:{}", user.replace(':', "-"));
    PUBLIC.push(&name, &catalog::busybox().settings(json!({"User": user})))
}

fn pod_security(pod: Pod, context: Value) -> Pod {
    pod.spec(json!({"securityContext": context}))
}

#[tokio::test]
async fn the_user_and_groups_come_from_the_container_the_pod_or_the_image() {
    needs_root!();
    let node = Node::start("users", "").await;
    let as_user = |name, user| Pod::of(name, &push_with_user("users", user)).script(IDENTITY);
    let context =
        json!({"runAsUser": 7, "runAsGroup": 8, "supplementalGroups": [9], "fsGroup": 10});
    let by_pod = |name| pod_security(as_user(name, "app"), context.clone());
    let by_container = by_pod("container").security(json!({"runAsUser": 65532}));
    let streams = "echo $HOME > /dev/stdout";
    node.assert_outcomes(&[
        (Pod::shell("root", IDENTITY), "0:0 in 0"),
        (as_user("named", "app"), "1000:1001 in 1001 2000"),
        (as_user("numbers", "55:66"), "55:66 in 66"),
        (as_user("home", "app").script(streams), "/home/app"),
        (by_pod("pod"), "7:8 in 8 9 10"),
        (by_container, "65532:8 in 8 9 10"),
    ])
    .await;

    node.launch(as_user("unknown", "ghost")).await;
    let message = node.waiting("unknown", "CreateContainerError").await;
    assert_contains(&message, "ghost");
    node.launch(Pod::idle("unmapped").security(json!({"runAsUser": 1_000_000})))
        .await;
    let message = node.waiting("unmapped", "CreateContainerConfigError").await;
    assert_contains(&message, "1000000");
}

#[tokio::test]
async fn run_as_non_root_lets_only_a_numeric_user_other_than_root_start() {
    needs_root!();
    let node = Node::start("non-root", "").await;
    let pod = |name, user| {
        let pod = Pod::of(name, &push_with_user("non-root", user));
        pod.script("id -u").security(json!({"runAsNonRoot": true}))
    };
    assert_eq!(node.run(pod("numeric", "1000")).await, "1000");
    for (name, user) in [("root", "0"), ("named", "app")] {
        node.launch(pod(name, user)).await;
        let message = node.waiting(name, "CreateContainerConfigError").await;
        assert_contains(&message, "runAsNonRoot");
    }
}

#[tokio::test]
async fn capabilities_seccomp_and_a_read_only_root_restrict_a_container() {
    needs_root!();
    let node = Node::start("restricted", "").await;
    let capabilities = |name| Pod::shell(name, "awk '/CapEff/ {print $2}' /proc/self/status");
    let only_bind = json!({"capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]}});
    let attempt = |name, command: &str| {
        Pod::shell(
            name,
            &format!("{command} 2>/dev/null && echo yes || echo no"),
        )
    };
    let profile = |kind| json!({"seccompProfile": {"type": kind}});
    let unshare = |name| attempt(name, "unshare -U true");
    let read_only = json!({"readOnlyRootFilesystem": true});
    let volume = attempt("volume", "touch /data/x").data_volume(json!({"emptyDir": {}}));
    let volumes = json!({"Volumes": {"/etc": {}, "/absent": {}}});
    let image = PUBLIC.push("restricted/app:1", &catalog::busybox().settings(volumes));
    let script = "touch /etc/x /absent/x && grep -c ^root: /etc/passwd";
    let image_volumes = Pod::of("image-volumes", &image).script(script);
    node.assert_outcomes(&[
        (image_volumes.security(read_only.clone()), "1"),
        (capabilities("default"), "00000000a80425fb"),
        (capabilities("one").security(only_bind), "0000000000000400"),
        (
            capabilities("user").security(json!({"runAsUser": 1})),
            "0000000000000000",
        ),
        (unshare("unset"), "no"),
        (
            unshare("confined").security(profile("RuntimeDefault")),
            "no",
        ),
        (unshare("unconfined").security(profile("Unconfined")), "yes"),
        (attempt("writable", "touch /x"), "yes"),
        (
            attempt("read-only", "touch /x").security(read_only.clone()),
            "no",
        ),
        (volume.security(read_only), "yes"),
    ])
    .await;
}

#[tokio::test]
async fn a_setuid_program_works_unless_escalation_is_forbidden() {
    needs_root!();
    let node = Node::start("setuid", "").await;
    // Busybox would give the privilege up by itself.
    let layer = Layer::new().program("setuid-id", 0o4755, Path::new("/usr/bin/id"));
    let image = catalog::busybox()
        .layer(layer.plain())
        .settings(json!({"User": "1000", "Cmd": ["/setuid-id", "-u"]}));
    let image = PUBLIC.push("setuid/app:1", &image);
    let forbidden = json!({"allowPrivilegeEscalation": false});
    node.assert_outcomes(&[
        (Pod::of("allowed", &image), "0"),
        (Pod::of("forbidden", &image).security(forbidden), "1000"),
    ])
    .await;
}

#[tokio::test]
async fn safe_sysctls_are_set_for_their_pod_alone() {
    needs_root!();
    let node = Node::start("sysctls", "").await;
    let script = "echo $(sysctl -n kernel.shm_rmid_forced net.ipv4.tcp_keepalive_time)";
    let context = json!({"sysctls": [
        {"name": "kernel.shm_rmid_forced", "value": "1"},
        {"name": "net.ipv4.tcp_keepalive_time", "value": "123"},
    ]});
    let tuned = pod_security(Pod::shell("tuned", script), context);
    assert_eq!(node.run(tuned).await, "1 123");
    assert_eq!(node.run(Pod::shell("other", script)).await, "0 7200");
}
