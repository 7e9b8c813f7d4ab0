//! The stored format. A store that was written as below must stay readable.

use std::fs;
use std::os::unix::fs::MetadataExt;

use farnode_images::{ImageStore, Owners};
use serde_json::{Value, json};

use crate::fixtures::*;

fn hash(text: impl AsRef<[u8]>) -> String {
    digest(text).replace("sha256:", "")
}

/// The files of a store into which `source` was pulled by `user` with the password `hunter2`.
fn files(source: &TestImage, repository: &str, salt: &str) -> Vec<(String, String)> {
    let id = digest(source.config_bytes());
    let manifest = digest(source.manifest_bytes());
    let diff_id = source.config["rootfs"]["diff_ids"][0].as_str().unwrap();
    let layer = hash(format!("flattened {diff_id}"));
    let image = format!("images/{}.flattened", hash(source.config_bytes()));
    let record = json!({
        "id": id,
        "config": {
            "Entrypoint": [], "Cmd": ["sh"], "Env": [], "User": "", "WorkingDir": "",
            "StopSignal": "", "Volumes": {},
        },
        "layers": [layer],
        "size": 4096,
        "salt": salt,
        "repositories": {repository: {
            "digest": manifest,
            "imported": false,
            "anonymous": false,
            "credentials": [{
                "accepted_by": repository,
                "fingerprint": digest(format!("{salt}:4:user:hunter2")),
            }],
        }},
    });
    let layer_record = json!({"size": 4096, "hides_below": false});
    let mut files = vec![
        ("version".into(), "images-1\n".into()),
        (format!("{image}/image.json"), record.to_string()),
        (format!("{image}/lease"), String::new()),
        (
            format!("layers/{layer}/layer.json"),
            layer_record.to_string(),
        ),
        (
            format!("layers/{layer}/from-{}", hash(repository)),
            String::new(),
        ),
        (format!("layers/{layer}/fs/file"), "stored".into()),
    ];
    for name in [
        format!("{repository}:1"),
        format!("{repository}@{manifest}"),
    ] {
        let record = json!({"name": name, "id": id, "digest": manifest});
        files.push((format!("names/{}", hash(&name)), record.to_string()));
    }
    files
}

#[test]
fn version_1_is_read() {
    let node = Node::new();
    for (path, text) in files(&TestImage::saying("stored"), "docker.io/team/app", "salt") {
        let path = node.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let tag = name("team/app:1");
    let keyring = keyring(&[("https://index.docker.io/v1/", "hunter2")]);
    let image = node.store.find(&tag, &keyring).unwrap().unwrap();
    assert_eq!(read(&image, "file"), "stored");
    assert_eq!(image.config.cmd, ["sh"]);
    assert_eq!(node.store.size().unwrap(), 4096);
    assert!(node.find(&tag).is_none());
}

#[tokio::test]
async fn version_1_is_written() {
    let node = Node::new();
    let registry = MockRegistry::start().await;
    let source = TestImage::saying("stored");
    let tag = registry.push("app:1", &source);
    let keyring = keyring(&[(&registry.address, "hunter2")]);
    node.pull_with(&tag, &keyring).await.unwrap();

    let parse = |text: String| serde_json::from_str(&text).unwrap_or(Value::String(text));
    let stored = |path: &str| parse(fs::read_to_string(node.root().join(path)).unwrap());
    let record = stored(&files(&source, "", "")[1].0);
    for (path, text) in files(&source, &tag.repository(), record["salt"].as_str().unwrap()) {
        assert_eq!(stored(&path), parse(text), "{path}");
    }
    assert_eq!(fs::metadata(node.root()).unwrap().mode() & 0o777, 0o700);
}

#[test]
fn another_version_is_refused() {
    let node = Node::new();
    fs::write(node.root().join("version"), "images-2\n").unwrap();
    assert_fails(
        ImageStore::open(&node.root(), Owners::Flattened),
        "images-2",
    );
}
