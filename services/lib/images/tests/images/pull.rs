//! What a pull fetches, and what it checks.

use farnode_images::ImageConfig;
use farnode_images::limits::{MAX_CONFIG_BYTES, MAX_MANIFEST_BYTES};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::{Value, json};

use crate::fixtures::*;

#[tokio::test]
async fn a_pulled_image_is_found_by_tag_by_digest_and_by_id() {
    let registry = MockRegistry::start().await;
    let node = Node::new();
    let mut source = TestImage::new(&[tar().file("file", "base"), tar().file("file", "top")]);
    source.config["config"] = json!({
        "Entrypoint": null, "Cmd": ["run"], "Env": ["A=1"], "User": "7:8", "WorkingDir": null,
        "StopSignal": "SIGQUIT", "Volumes": null,
    });
    let tag = registry.push("app:1", &source);
    assert!(node.find(&tag).is_none());

    let image = node.pull(&tag).await.unwrap();
    let pinned = format!("{}@{}", tag.repository(), digest(source.manifest_bytes()));
    assert_eq!(image.reference, pinned);
    assert_eq!(image.id.to_string(), digest(source.config_bytes()));
    assert_eq!(image.layers.len(), 2);
    assert_eq!(read(&image, "file"), "top");
    let expected = ImageConfig {
        cmd: vec!["run".into()],
        env: vec!["A=1".into()],
        user: "7:8".into(),
        stop_signal: "SIGQUIT".into(),
        ..ImageConfig::default()
    };
    assert_eq!(image.config, expected);

    let overridden_tag = name(&pinned.replace('@', ":other@"));
    for found in [
        node.find(&tag),
        node.find(&name(&pinned)),
        node.find(&overridden_tag),
        node.store.lease(&image.id, &tag).unwrap(),
        Node::new().pull(&overridden_tag).await.ok(),
    ] {
        let found = found.unwrap();
        assert_eq!(found.reference, pinned);
        assert_eq!(found.config, expected);
    }
}

#[tokio::test]
async fn a_second_pull_asks_for_the_manifest_and_fetches_only_what_is_new() {
    let registry = MockRegistry::start().await;
    let node = Node::new();
    let base = tar().file("base", "");
    let old = TestImage::new(&[base.clone(), tar().file("file", "old")]);
    let tag = registry.push("app:1", &old);
    let first = node.pull(&tag).await.unwrap();
    node.pull(&tag).await.unwrap();
    assert_eq!(registry.requests_for("/manifests/"), 2);
    assert_eq!(registry.requests_for("/blobs/"), 3);

    registry.push("app:1", &TestImage::new(&[base, tar().file("file", "new")]));
    node.pull(&tag).await.unwrap();
    assert_eq!(registry.requests_for(&digest(&old.blobs[0])), 1);
    assert_eq!(read(&node.find(&tag).unwrap(), "file"), "new");
    let leased = node.store.lease(&first.id, &tag).unwrap().unwrap();
    assert_eq!(leased.reference, first.reference);
}

fn index(entries: &[(&TestImage, Value)]) -> String {
    let entry = |(image, platform): &(&TestImage, Value)| {
        let mut entry = descriptor(&image.manifest_bytes());
        entry["platform"] = platform.clone();
        entry
    };
    json!({"schemaVersion": 2, "manifests": Vec::from_iter(entries.iter().map(entry))}).to_string()
}

#[tokio::test]
async fn an_index_gives_the_image_for_this_machine() {
    let registry = MockRegistry::start().await;
    let node = Node::new();
    let right = TestImage::saying("right");
    let wrong = TestImage::saying("wrong");
    registry.push("app:right", &right);
    registry.push("app:wrong", &wrong);
    let entries = [
        (&wrong, json!({"os": "unknown", "architecture": "unknown"})),
        (
            &wrong,
            json!({"os": "windows", "architecture": ARCHITECTURE}),
        ),
        (&wrong, json!({"os": "linux", "architecture": "mips"})),
        (
            &wrong,
            json!({"os": "linux", "architecture": ARCHITECTURE, "variant": "v99"}),
        ),
        (
            &wrong,
            json!({"os": "linux", "architecture": ARCHITECTURE, "variant": "v2"}),
        ),
        (&right, json!({"os": "linux", "architecture": ARCHITECTURE})),
    ];
    let tag = registry.put_manifest("app:all", index(&entries));
    let image = node.pull(&tag).await.unwrap();
    assert_eq!(read(&image, "file"), "right");
    assert!(image.reference.ends_with(&digest(index(&entries))));

    let tag = registry.put_manifest("app:others", index(&entries[..3]));
    let offered = format!("only for linux/mips, windows/{ARCHITECTURE}");
    assert_fails(node.pull(&tag).await, &offered);
}

#[tokio::test]
async fn what_cannot_run_here_is_refused_by_name() {
    let registry = MockRegistry::start().await;
    let node = Node::new();
    let mut foreign = TestImage::saying("");
    foreign.config["architecture"] = "mips".into();
    let tag = registry.push("app:1", &foreign);
    assert_fails(node.pull(&tag).await, "only for linux/mips");

    let mut chart = foreign.manifest();
    chart["config"]["mediaType"] = "application/vnd.cncf.helm.config.v1+json".into();
    let mut huge_config = foreign.manifest();
    huge_config["config"]["size"] = (MAX_CONFIG_BYTES + 1).into();
    let mut bad_digest = foreign.manifest();
    bad_digest["layers"][0]["digest"] = "sha256:../../x".into();
    let cases = [
        (chart.to_string(), "not a container image"),
        (huge_config.to_string(), "above the limit"),
        (bad_digest.to_string(), "a digest is"),
        (
            " ".repeat(MAX_MANIFEST_BYTES as usize + 1),
            "above the limit",
        ),
        (r#"{"schemaVersion": 1}"#.into(), "schema 1"),
        ("<html>".into(), "malformed"),
    ];
    for (manifest, message) in cases {
        registry.put_manifest("app:1", manifest);
        assert_fails(node.pull(&tag).await, message);
    }
    let absent = name(&format!("{}/app:2", registry.address));
    assert_fails(node.pull(&absent).await, "not found");
    node.assert_empty();
}

#[tokio::test]
async fn layers_may_be_plain_or_in_many_gzip_members_or_zstd_frames() {
    let layer = noise("noise", 300_000).file("file", "last");
    let bytes = layer.bytes();
    let (front, back) = bytes.split_at(700);
    let zstd = |part| compress_to_vec(part, CompressionLevel::Fastest);
    let skippable = vec![0x50, 0x2a, 0x4d, 0x18, 2, 0, 0, 0, 9, 9];
    let frames = [skippable.clone(), zstd(front), zstd(back), skippable];
    let registry = MockRegistry::start().await;
    let mut source = TestImage::new(&[layer]);
    for blob in [
        bytes.clone(),
        [gzip(front), gzip(back)].concat(),
        frames.concat(),
    ] {
        source.blobs = vec![blob];
        let node = Node::new();
        let image = node.pull(&registry.push("app:1", &source)).await.unwrap();
        assert_eq!(read(&image, "file"), "last");
    }
}

#[tokio::test]
async fn whatever_does_not_match_its_digest_is_refused_and_leaves_nothing() {
    let registry = MockRegistry::start().await;
    let node = Node::new();
    let source = TestImage::new(&[noise("file", 3 << 20)]);
    let platform = json!({"os": "linux", "architecture": ARCHITECTURE});
    let tag = registry.put_manifest("app:all", index(&[(&source, platform)]));
    let corruptions: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes[20] ^= 1,
        |bytes| bytes[0] ^= 1,
        |bytes| bytes.truncate(bytes.len() - 1),
        |bytes| bytes.push(b' '),
    ];
    let urls = [
        format!("/v2/app/manifests/{}", digest(source.manifest_bytes())),
        format!("/v2/app/blobs/{}", digest(source.config_bytes())),
        format!("/v2/app/blobs/{}", digest(&source.blobs[0])),
    ];
    for url in urls {
        for corrupt in corruptions {
            registry.push("app:1", &source);
            corrupt(registry.state().content.get_mut(&url).unwrap());
            assert_fails(node.pull(&tag).await, "digest");
            node.assert_empty();
        }
    }
}

#[tokio::test]
async fn a_layer_must_have_its_stated_size_and_diff_id() {
    let registry = MockRegistry::start().await;
    let node = Node::new();
    let mut source = TestImage::saying("true");
    let tag = registry.push("app:1", &source);
    let mut manifest = source.manifest();
    manifest["layers"][0]["size"] = (source.blobs[0].len() + 1).into();
    registry.put_manifest("app:1", manifest.to_string());
    assert_fails(node.pull(&tag).await, "its size is not");

    source.blobs = TestImage::saying("false").blobs;
    assert_fails(node.pull(&registry.push("app:1", &source)).await, "diff_id");
    source.blobs.clear();
    assert_fails(
        node.pull(&registry.push("app:1", &source)).await,
        "0 layers",
    );
    node.assert_empty();
}

#[tokio::test]
async fn bombs_stop_at_the_size_limit() {
    let mut node = Node::new();
    node.settings.image_size_limit = 1 << 20;
    let zeros = |name, size| tar().file(name, vec![0; size]);
    let many = (0..300).fold(tar(), |layer, n| layer.file(&format!("{n}/file"), ""));
    let cases = [
        vec![zeros("large", 2 << 20)],
        vec![zeros("one", 600_000), zeros("two", 600_000)],
        vec![Tar(vec![0; 8 << 20])],
        vec![many],
    ];
    for layers in cases {
        assert_fails(node.pull_layers(&layers).await, "--image-size-limit");
        node.assert_empty();
    }
}

#[tokio::test]
async fn an_image_has_from_0_to_127_layers_which_may_repeat() {
    let node = Node::new();
    assert!(node.pull_layers(&[]).await.unwrap().layers.is_empty());
    let layers = vec![tar().file("file", ""); 128];
    assert_fails(node.pull_layers(&layers).await, "at most 127");
    let image = node.pull_layers(&layers[..127]).await.unwrap();
    assert_eq!(
        std::collections::BTreeSet::from_iter(&image.layers).len(),
        127
    );
}

#[tokio::test]
async fn a_tag_that_has_not_moved_costs_no_manifest() {
    let registry = MockRegistry::start().await;
    let node = Node::new();
    let tag = registry.push("app:latest", &TestImage::saying("old"));
    node.pull(&tag).await.unwrap();
    assert_eq!(read(&node.pull(&tag).await.unwrap(), "file"), "old");
    assert_eq!(registry.state().manifests_sent, 1);

    registry.push("app:latest", &TestImage::saying("new"));
    assert_eq!(read(&node.pull(&tag).await.unwrap(), "file"), "new");
}
