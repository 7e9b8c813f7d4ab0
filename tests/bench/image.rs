//! An image of one of this machine's programs and its libraries, as an OCI layout.

use std::{fs, future::ready, path::Path, process::Command};

use axum::{Router, extract::Path as UrlPath, routing::get};
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;

/// The program of an image that idles.
pub const SLEEP: &str = "/bin/sleep";

/// Writes the layout into `dir`, which it makes. The command's program is at the same path as on
/// this machine.
pub fn write_layout(dir: &Path, command: &[&str]) {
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
    let layer = add_blob("layer.v1.tar", &layer(command[0]));
    let architecture = match std::env::consts::ARCH {
        "aarch64" => "arm64",
        _ => "amd64",
    };
    let config = json!({
        "os": "linux",
        "architecture": architecture,
        "config": {"Cmd": command},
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

/// Serves a layout as a registry on loopback, and returns the name of its image there.
pub async fn serve(layout: &Path) -> String {
    let blobs = layout.join("blobs");
    let read = move |digest: &str| fs::read(blobs.join(digest.replace(':', "/"))).unwrap();
    let index: Value =
        serde_json::from_slice(&fs::read(layout.join("index.json")).unwrap()).unwrap();
    let manifest = (
        [(CONTENT_TYPE, "application/vnd.oci.image.manifest.v1+json")],
        read(index["manifests"][0]["digest"].as_str().unwrap()),
    );
    let blob = move |UrlPath(digest): UrlPath<String>| ready(read(&digest));
    let router = Router::new()
        .route("/v2/", get(""))
        .route("/v2/bench/manifests/{reference}", get(manifest))
        .route("/v2/bench/blobs/{digest}", get(blob));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, router).into_future());
    format!("{address}/bench:1")
}

fn layer(program: &str) -> Vec<u8> {
    let ldd = Command::new("ldd").arg(program).output().unwrap();
    let listed = String::from_utf8(ldd.stdout).unwrap();
    let libraries = listed
        .split_whitespace()
        .filter(|word| word.starts_with('/'));
    let mut archive = tar::Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    for path in libraries.chain([program]) {
        archive
            .append_path_with_name(path, path.trim_start_matches('/'))
            .unwrap();
    }
    archive.into_inner().unwrap()
}
