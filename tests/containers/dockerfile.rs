//! deploy/Dockerfile itself, built with buildah.
//!
//! Its two bases are stand-ins, since no public registry is asked, and their `cargo` copies the
//! program under test. So this proves the file's paths, user and entry point, and not the compile.

use std::fs;

use farnode_dev::programs;
use tokio::process::Command;

use crate::fixtures::*;

const CARGO: &str = r#"#!/bin/sh -e
test "$*" = "build --locked --release --bin farnode"
test -f Cargo.lock -a -f proto/build.rs -a ! -e target
mkdir -p target/release
cp /built target/release/farnode
"#;

fn stand_ins(node: &Node) -> [Image; 2] {
    let cargo = node.dir.join("cargo");
    fs::write(&cargo, CARGO).unwrap();
    let farnode = catalog::stripped_farnode();
    let rust = Layer::new()
        .copy("bin/cargo", 0o755, &cargo)
        .copy("built", 0o755, &farnode)
        .file("etc/ssl/certs/ca-certificates.crt", "authorities");
    let debian = Layer::new().libraries(&farnode);
    let path = json!({"Env": ["PATH=/usr/local/bin:/bin"]});
    [rust, debian].map(|layer| {
        catalog::busybox()
            .layer(layer.plain())
            .settings(path.clone())
    })
}

/// Runs buildah with no network, and with all of its files in the test's directory.
async fn buildah(node: &Node, line: &str) -> String {
    let dir = node.dir.display();
    let helpers = debian::root().join("usr/lib/podman");
    fs::write(node.dir.join("containers.conf"), format!(
        "[engine]\nhelper_binaries_dir = [{helpers:?}]\n[network]\nnetwork_config_dir = \"{dir}/networks\"\n"
    )).unwrap();
    fs::write(node.dir.join("registries.conf"), "").unwrap();
    fs::write(
        node.dir.join("policy.json"),
        r#"{"default": [{"type": "insecureAcceptAnything"}]}"#,
    )
    .unwrap();

    let mut command = Command::new("unshare");
    command
        .args(["--net", "--mount"])
        .arg(program(programs::BUILDAH).await);
    command.args(words(&format!(
        "--root {dir}/store --runroot {dir}/run --storage-driver vfs {line}"
    )));
    command.current_dir(&node.dir).env("TMPDIR", &node.dir);
    command.env("CONTAINERS_CONF", node.dir.join("containers.conf"));
    command.env(
        "CONTAINERS_REGISTRIES_CONF",
        node.dir.join("registries.conf"),
    );
    run(&mut command).await.ok()
}

#[tokio::test]
async fn the_dockerfiles_image_starts() {
    needs_root!();
    let node = Node::start("dockerfile", "").await;
    let file = source("deploy/Dockerfile");
    let text = fs::read_to_string(&file).unwrap();
    let bases = Vec::from_iter(
        text.lines()
            .filter_map(|line| line.strip_prefix("FROM ")?.split(' ').next()),
    );
    assert_eq!(bases.len(), 2);
    let policy = "--signature-policy policy.json";
    for (number, image) in stand_ins(&node).iter().enumerate() {
        image.write_layout(&node.dir.join(format!("base{number}")));
        let id = buildah(&node, &format!("pull --quiet {policy} oci:base{number}")).await;
        buildah(
            &node,
            &format!("tag {} docker.io/library/{}", id.trim(), bases[number]),
        )
        .await;
    }

    // By default it asks for higher limits than root may have.
    let limits = "--ulimit nproc=4096:4096 --ulimit nofile=1024:1024";
    let context = source("");
    buildah(
        &node,
        &format!(
            "build {policy} {limits} --isolation chroot --pull=never -f {file} -t built {context}"
        ),
    )
    .await;
    buildah(
        &node,
        &format!("push {policy} built docker-archive:built.tar:farnode:built"),
    )
    .await;
    node.images("import built.tar").await.ok();

    let image = |name| Pod::of(name, "farnode:built").security(json!({"runAsNonRoot": true}));
    let version = farnode("--version").await.ok();
    node.assert_outcomes(&[
        (
            image("version").container(json!({"args": ["--version"]})),
            version.trim(),
        ),
        (
            image("files").script("id -u; cat /etc/ssl/certs/ca-certificates.crt"),
            "65532\nauthorities",
        ),
    ])
    .await;
}
