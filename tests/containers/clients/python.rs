//! Runs `websocket_checks.py` with the official Python client.

use std::{fs, path::PathBuf, process::Command};

use crate::fixtures::*;

const PACKAGES: [&str; 2] = ["kubernetes==37.0.3", "websocket-client==1.9.2"];

fn venv() -> PathBuf {
    debian::cache().join(format!("python-{}", PACKAGES.join("+")))
}

/// Installs the client into farnode's cache, unless it is there.
pub fn install() {
    fs::create_dir_all(debian::cache()).unwrap();
    let lock = fs::File::create(debian::cache().join("python-client.lock")).unwrap();
    lock.lock().unwrap();
    if venv().join("complete").exists() {
        return;
    }
    let script = r#"
        python3 -m venv --clear "$0"
        "$0/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
        touch "$0/complete""#;
    let mut shell = Command::new("sh");
    let output = shell
        .args(["-ec", script])
        .arg(venv())
        .args(PACKAGES)
        .output();
    let output = output.unwrap();
    assert!(
        output.status.success(),
        "cannot install {PACKAGES:?}: {output:?}"
    );
}

/// Runs the checks against the node's pod. Each group has a time limit of its own.
pub async fn check(rig: &Rig, node: &str) {
    for group in ["official", "protocols", "stalls"] {
        let mut python = tokio::process::Command::new(venv().join("bin/python"));
        python
            .env_clear()
            .env("KUBECONFIG", &rig.cluster.kubeconfig)
            .env("TMPDIR", &rig.dir)
            .arg(source("tests/containers/clients/websocket_checks.py"))
            .args([group, &rig.name, node]);
        let output = run(&mut python).await;
        assert_eq!(output.code, 0, "{group} on {node}: {}", output.stderr);
    }
}
