//! `farnode conformance` against the container provider.

use std::{fs, time::Duration};

use crate::fixtures::*;

/// One check needs a server that echoes, and Debian's busybox has too plain an `nc` for that.
fn busybox_with_perl() -> Image {
    let modules = format!("/usr/lib/{}-linux-gnu/perl-base", std::env::consts::ARCH);
    let layer = Layer::new()
        .program("usr/bin/perl", 0o755, "/usr/bin/perl".as_ref())
        .tree(modules.as_ref());
    catalog::busybox().layer(layer.plain())
}

#[tokio::test]
async fn the_container_provider_passes_with_the_restart_checks_and_is_left_empty() {
    needs_root!();
    let node = Node::new("conform").await;
    node.start_provider(node.provider("")).await;

    let image = PUBLIC.push("conform/app:1", &busybox_with_perl());

    let request = node.dir.join("restart");
    let restart = format!(
        "touch {0}; while [ -e {0} ]; do sleep 0.05; done",
        request.display()
    );
    let restarter = async {
        loop {
            tokio::time::sleep(Duration::from_millis(50)).await;
            if request.exists() {
                node.restart("conform");
                fs::remove_file(&request).unwrap();
            }
        }
    };
    let line = format!(
        "conformance {} --restart-command '{restart}' --timeout 100s --start-timeout 100s",
        node.socket("conform")
    );
    let mut command = tokio::process::Command::new(FARNODE);
    command.args(words(&line)).args(["--image", &image]);
    let output = tokio::select! {
        output = command.kill_on_drop(true).output() => output.unwrap(),
        () = restarter => unreachable!(),
    };

    let report = String::from_utf8(output.stdout).unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{report}{errors}");
    assert_contains(&report, " 0 warned");
    let may_skip = [
        "undeclared",
        "objects",
        "fencing-objects",
        "own-environment",
    ];
    for skipped in report.lines().filter_map(|line| line.strip_prefix("skip ")) {
        let is_expected = may_skip.iter().any(|name| skipped.starts_with(name));
        assert!(is_expected, "{skipped}");
    }
    assert_eq!(fs::read_dir(node.state.join("pods")).unwrap().count(), 0);
}
