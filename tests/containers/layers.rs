//! What a container sees of its image's layers.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::fixtures::*;

#[tokio::test]
async fn upper_layers_hide_and_replace_lower_ones_and_keep_owners_and_links() {
    needs_root!();
    let node = Node::start("layers", "").await;
    let lower = Layer::new()
        .file("some/kept", "")
        .file("some/deleted", "")
        .file("opaque/old", "")
        .file("replaced", "lower");
    let upper = Layer::new()
        .file("some/.wh.deleted", "")
        .file("opaque/.wh..wh..opq", "")
        .file("opaque/new", "")
        .file("replaced", "upper")
        .file("tmp/without-its-parent", "")
        .owner(1234)
        .dir(".", 0o700)
        .dir("owned", 0o2750)
        .file("owned/file", "linked")
        .hard_link("owned/link", "owned/file");
    let image = catalog::busybox().layer(lower.gzip()).layer(upper.zstd());
    let image = PUBLIC.push("layers/app:1", &image);

    let pod = |name, script| Pod::of(name, &image).script(script);
    let same_file = "test /owned/file -ef /owned/link && cat /owned/link";
    node.assert_outcomes(&[
        (pod("whiteout", "ls -A /some"), "kept"),
        (pod("opaque", "ls -A /opaque"), "new"),
        (pod("replaced", "cat /replaced"), "upper"),
        (pod("parent", "stat -c %a /tmp"), "1777"),
        (pod("owner", "stat -c %u:%g:%a /owned"), "1234:1234:2750"),
        (pod("root", "stat -c %u:%a /"), "0:755"),
        (pod("link", same_file), "linked"),
    ])
    .await;
}

#[tokio::test]
async fn an_image_of_127_layers_runs() {
    needs_root!();
    let node = Node::start("tall", "").await;
    let mut image = catalog::busybox();
    for number in 2..=127 {
        let layer = Layer::new()
            .file(&format!("layers/{number}"), "")
            .file("top", number.to_string());
        image = image.layer(layer.gzip());
    }
    let image = PUBLIC.push("tall/app:1", &image);
    let pod = Pod::of("a", &image).script("ls /layers | wc -l; cat /top");
    assert_eq!(node.run(pod).await, "126\n127");
}

#[tokio::test]
async fn an_index_gives_this_machines_image_or_says_that_it_has_none() {
    needs_root!();
    let node = Node::start("platforms", "").await;
    let foreign = catalog::saying("foreign").architecture("s390x");
    let images = [foreign, catalog::saying("native")];
    let both = PUBLIC.push_index("platforms/app:both", &images);
    let foreign = PUBLIC.push_index("platforms/app:foreign", &images[..1]);

    assert_eq!(node.run(Pod::of("both", &both)).await, "native");
    node.launch(Pod::of("foreign", &foreign)).await;
    node.pull_fails("foreign", "linux/").await;
}

#[tokio::test]
async fn no_layer_writes_outside_its_directory() {
    needs_root!();
    let node = Node::start("hostile", "").await;
    let outside = node.dir.join("out");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("kept"), "untouched").unwrap();
    // Open to all, so that only the unpacker's care protects them.
    for path in [outside.clone(), outside.join("kept")] {
        fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
    }

    let absolute = outside.to_str().unwrap();
    let climbing = format!("{}{}", "../".repeat(12), &absolute[1..]);
    let linked = || Layer::new().symlink("link", absolute);
    let hard_linked = Layer::new().hard_link("link", &format!("{climbing}/kept"));
    let layers = [
        ("climb", Layer::new().file(&format!("{climbing}/new"), "")),
        (
            "absolute",
            Layer::new().file(&format!("{absolute}/new"), ""),
        ),
        ("symlink", linked().file("link/new", "")),
        ("whiteout", linked().file("link/.wh.kept", "")),
        ("hard-link", hard_linked.file("link", "changed")),
    ];
    for (name, layer) in layers {
        let image = catalog::busybox().layer(layer.gzip());
        let image = PUBLIC.push(&format!("hostile/app:{name}"), &image);
        node.launch(Pod::of(name, &image)).await;
        // It may refuse the layer, or keep it within the image.
        node.wait("pods", name, |pod| {
            let waiting = &main_status(pod)["state"]["waiting"];
            phase(pod) == "Succeeded" || waiting["reason"] == "ImagePullBackOff"
        })
        .await;
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 1, "{name}");
        let kept = fs::read_to_string(outside.join("kept")).unwrap();
        assert_eq!(kept, "untouched", "{name}");
    }
}
