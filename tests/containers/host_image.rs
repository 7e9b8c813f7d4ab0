//! The image `none`, which `--host-image` makes of the machine's system directories.

use crate::fixtures::*;

#[tokio::test]
async fn the_image_none_is_the_machines_system_directories_in_a_pod_of_its_own() {
    needs_root!();
    let node = Node::start("host", "--host-image --hide /etc/os-release").await;
    let pod = |name, script: &str| Pod::of(name, "none").script(script);
    let attempt = |name, command: &str| {
        pod(
            name,
            &format!("{command} >/dev/null 2>&1 && echo yes || echo no"),
        )
    };
    let version = std::fs::read_to_string("/etc/debian_version").unwrap();
    let volume = attempt("volume", "touch /data/x /tmp/x").data_volume(json!({"emptyDir": {}}));
    let interfaces = "grep -o '[a-z0-9]*:' /proc/net/dev | sort";
    node.assert_outcomes(&[
        (pod("system", "cat /etc/debian_version"), version.trim()),
        (pod("name", "uname -n"), "name"),
        (pod("network", interfaces), "eth0:\nlo:"),
        (volume, "yes"),
        (attempt("write", "touch /usr/bin/x"), "no"),
        (attempt("hidden", "grep NAME /etc/os-release"), "no"),
        (
            attempt("state", &format!("ls {}", node.state.display())),
            "no",
        ),
        (
            Pod::shell("image", "ls /usr"),
            "ls: /usr: No such file or directory",
        ),
    ])
    .await;
}

#[tokio::test]
async fn without_the_flag_none_is_an_image_like_any_other() {
    needs_root!();
    let node = Node::start("no-host", "").await;
    node.launch(Pod::of("a", "none").script("true")).await;
    node.pull_fails("a", "none").await;
}
