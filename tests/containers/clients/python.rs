//! Runs `websocket_checks.py` with the official Python client.

use std::path::PathBuf;

use crate::fixtures::*;

const PACKAGES: [&str; 2] = ["kubernetes==37.0.3", "websocket-client==1.9.2"];

/// Installs the client into farnode's cache, unless it is there, and returns its directory.
pub fn install() -> PathBuf {
    venv::install(&PACKAGES)
}

/// Runs the checks against the node's pod. Each group has a time limit of its own.
pub async fn check(rig: &Rig, node: &str) {
    for group in ["official", "protocols", "stalls"] {
        let mut python = tokio::process::Command::new(install().join("bin/python"));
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
