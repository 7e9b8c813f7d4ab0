//! Imports of OCI layouts and `docker save` archives.

use std::fs;

use farnode_images::{ImageError, ImageStore, Owners};
use serde_json::json;

use crate::fixtures::*;

type Files = Vec<(String, Vec<u8>)>;

fn blob_path(blob: &[u8]) -> String {
    format!("blobs/{}", digest(blob).replace(':', "/"))
}

/// A layout whose images have these `ref.name` annotations. `index.json` comes last.
fn layout(images: &[(&str, &TestImage)]) -> Files {
    let mut files = Files::new();
    let mut entries = Vec::new();
    for (name, image) in images {
        let documents = [image.config_bytes(), image.manifest_bytes()];
        let blobs = image.blobs.iter().chain(&documents);
        files.extend(blobs.map(|blob| (blob_path(blob), blob.clone())));
        let mut entry = descriptor(&image.manifest_bytes());
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": name});
        entries.push(entry);
    }
    let index = json!({"schemaVersion": 2, "manifests": entries});
    files.push(("index.json".into(), index.to_string().into()));
    files
}

fn archive(files: &Files) -> Vec<u8> {
    let add = |archive: Tar, (path, content): &(String, Vec<u8>)| {
        archive.file(&format!("./{path}"), content)
    };
    files.iter().fold(tar(), add).bytes()
}

fn import(node: &Node, archive: &[u8], as_name: Option<&str>) -> Result<Vec<String>, ImageError> {
    let path = node.directory.path().join("archive");
    fs::write(&path, archive).unwrap();
    let names = node
        .store
        .import(&path, as_name.map(name).as_ref(), 1 << 20)?;
    Ok(names.iter().map(ToString::to_string).collect())
}

#[test]
fn a_layout_is_imported_from_a_directory_a_tar_or_a_gzipped_tar() {
    let one = TestImage::saying("one");
    let two = TestImage::saying("two");
    let files = layout(&[
        ("a.test/app:1", &one),
        ("a.test/app:2", &two),
        ("a.test/app:3", &one),
    ]);
    for archive in [archive(&files), gzip(&archive(&files))] {
        let node = Node::new();
        assert_eq!(import(&node, &archive, None).unwrap().len(), 3);
        assert_eq!(
            read(&node.find(&name("a.test/app:2")).unwrap(), "file"),
            "two"
        );
        assert_eq!(
            read(&node.find(&name("a.test/app:3")).unwrap(), "file"),
            "one"
        );
        assert_eq!(node.count("tmp"), 0);
        assert_fails(import(&node, &archive, Some("other")), "several images");
        let chosen = import(&node, &archive, Some("a.test/app:2"));
        assert_eq!(chosen.unwrap(), ["a.test/app:2"]);
    }

    let node = Node::new();
    let directory = node.directory.path().join("layout");
    fs::create_dir_all(directory.join("blobs/sha256")).unwrap();
    for (path, content) in layout(&[("latest", &one)]) {
        fs::write(directory.join(path), content).unwrap();
    }
    assert_fails(node.store.import(&directory, None, 1 << 20), "--name");
    node.store
        .import(&directory, Some(&name("app")), 1 << 20)
        .unwrap();
    let reference = format!("docker.io/library/app@{}", digest(one.manifest_bytes()));
    assert_eq!(node.find(&name("app")).unwrap().reference, reference);
}

#[test]
fn docker_save_is_imported_in_the_old_style_and_the_new() {
    let layer = tar().file("file", "saved");
    let source = TestImage::new(&[layer.clone(), layer.clone()]);
    let config = format!("{}.json", &digest(source.config_bytes())[7..]);
    let layers = ["a/layer.tar", "b/layer.tar"];
    let manifest = json!([{"Config": config, "RepoTags": ["app:1", "app:2"], "Layers": layers}]);
    let old = tar()
        .file("a/layer.tar", layer.bytes())
        .symlink("b/layer.tar", "../a/layer.tar")
        .file(&config, source.config_bytes())
        .file("manifest.json", manifest.to_string());
    let node = Node::new();
    let names = import(&node, &old.bytes(), None).unwrap();
    assert_eq!(
        names,
        ["docker.io/library/app:1", "docker.io/library/app:2"]
    );
    assert_eq!(node.store.list().unwrap()[0].names, names);
    assert_eq!(read(&node.find(&name("app:2")).unwrap(), "file"), "saved");
    let tampered = old.file(&config, "{}");
    assert_fails(import(&node, &tampered.bytes(), None), "corrupt");

    let mut new = layout(&[("1", &source)]);
    let mut entry = descriptor(&source.manifest_bytes());
    entry["annotations"] = json!({"io.containerd.image.name": "docker.io/library/new:1"});
    new.last_mut().unwrap().1 = json!({"manifests": [entry]}).to_string().into();
    new.push(("manifest.json".into(), manifest.to_string().into()));
    assert_eq!(
        import(&node, &archive(&new), None).unwrap(),
        ["docker.io/library/new:1"]
    );
}

#[test]
fn a_bad_archive_is_refused_and_leaves_nothing() {
    let node = Node::new();
    let files = layout(&[("app:1", &TestImage::saying(""))]);
    for blob in 0..3 {
        let mut corrupt = files.clone();
        corrupt[blob].1[9] ^= 1;
        assert_fails(import(&node, &archive(&corrupt), None), "corrupt");
        corrupt.remove(blob);
        assert_fails(import(&node, &archive(&corrupt), None), "missing");
    }
    let large = TestImage::new(&[tar().file("base", ""), tar().file("top", vec![0; 2 << 20])]);
    assert_fails(
        import(&node, &archive(&layout(&[("app:1", &large)])), None),
        "size limit",
    );
    let pinned = format!("app@{}", digest(""));
    assert_fails(
        import(&node, &archive(&files), Some(&pinned)),
        "name it by a tag",
    );
    assert_fails(import(&node, b"hello", None), "not a whole tar archive");
    let whole = tar().file("layer.tar", [0; 4096]).bytes();
    assert_fails(import(&node, &whole[..2048], None), "not a whole tar");
    assert_fails(
        import(&node, &tar().file("bin/sh", "").bytes(), None),
        "docker export",
    );
    node.assert_empty();
}

#[test]
fn an_imported_image_outlasts_collection_and_a_change_of_owners() {
    let mut node = Node::new();
    let files = layout(&[("app:1", &TestImage::saying("imported"))]);
    import(&node, &archive(&files), None).unwrap();
    node.store = ImageStore::open(&node.root(), Owners::Mapped { highest: 65536 }).unwrap();
    assert_eq!(node.store.collect(0).unwrap().images, 0);
    assert_eq!(
        read(&node.find(&name("app:1")).unwrap(), "file"),
        "imported"
    );
    assert_eq!(node.store.prune().unwrap().images, 1);
    node.assert_empty();
}
