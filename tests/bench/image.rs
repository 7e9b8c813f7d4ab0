//! An image of this machine's `sleep` and its libraries, as an OCI layout.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// The image's only program, at the same path as on this machine.
pub const SLEEP: &str = "/bin/sleep";

/// Writes the layout into `dir`, which it makes.
pub fn write_layout(dir: &Path) {
    let blobs = dir.join("blobs/sha256");
    fs::create_dir_all(&blobs).unwrap();
    let add_blob = |kind: &str, content: &[u8]| -> Value {
        let hex: String = Sha256::digest(content)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        fs::write(blobs.join(&hex), content).unwrap();
        json!({
            "mediaType": format!("application/vnd.oci.image.{kind}"),
            "digest": format!("sha256:{hex}"),
            "size": content.len(),
        })
    };
    let layer = add_blob("layer.v1.tar", &layer());
    let architecture = match std::env::consts::ARCH {
        "aarch64" => "arm64",
        _ => "amd64",
    };
    let config = json!({
        "os": "linux",
        "architecture": architecture,
        "config": {"Cmd": [SLEEP, "3600"]},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": add_blob("config.v1+json", config.to_string().as_bytes()),
        "layers": [layer],
    });
    let index = json!({
        "schemaVersion": 2,
        "manifests": [add_blob("manifest.v1+json", manifest.to_string().as_bytes())],
    });
    fs::write(dir.join("index.json"), index.to_string()).unwrap();
    fs::write(dir.join("oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#).unwrap();
}

fn layer() -> Vec<u8> {
    let ldd = Command::new("ldd").arg(SLEEP).output().unwrap();
    let listed = String::from_utf8(ldd.stdout).unwrap();
    let libraries = listed
        .split_whitespace()
        .filter(|word| word.starts_with('/'));
    let mut archive = tar::Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    for path in libraries.chain([SLEEP]) {
        archive
            .append_path_with_name(path, path.trim_start_matches('/'))
            .unwrap();
    }
    archive.into_inner().unwrap()
}
