//! What comes out of a layer, and that nothing leaves it.

use std::ffi::CString;
use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use farnode_images::limits::{MAX_EXTENSION_BYTES, MAX_PATH_DEPTH};
use farnode_images::{Image, Owners};
use rustix::mount::{MountFlags, UnmountFlags};
use tar::EntryType;

use crate::fixtures::*;

fn stat(image: &Image, path: &str) -> Metadata {
    fs::symlink_metadata(image.layers[0].join(path)).unwrap()
}

fn mode(image: &Image, path: &str) -> u32 {
    stat(image, path).mode() & 0o7777
}

fn xattr(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 64];
    let length = rustix::fs::getxattr(path, name, &mut value).ok()?;
    Some(value[..length].to_vec())
}

#[tokio::test]
async fn files_keep_their_types_modes_times_and_attributes() {
    let long = format!("{0}/{0}", "n".repeat(200));
    let layer = tar()
        .directory("./", 0o750)
        .directory("readonly/", 0o555)
        .entry(EntryType::Regular, "readonly/setuid", 0o4555, b"program")
        .hard_link("hard", "./readonly/setuid")
        .symlink("soft", "/nowhere")
        .entry(EntryType::Fifo, "fifo", 0o622, b"")
        .entry(EntryType::Char, "device", 0o666, b"")
        .pax("SCHILY.xattr.user.note", "two\n\nlines\n")
        .pax("SCHILY.xattr.user.overlay.opaque", "y")
        .pax("mtime", "5.25")
        .directory("noted", 0o1777)
        .entry(
            EntryType::GNULongName,
            "@",
            0,
            format!("{long}\0").as_bytes(),
        )
        .file("cut short", "long");
    let node = Node::new();
    let image = node.pull_layers(&[layer]).await.unwrap();
    let modes = [("readonly", 0o555), ("hard", 0o4555), ("fifo", 0o622)];
    assert_eq!(mode(&image, ""), 0o755);
    for (path, expected) in modes {
        assert_eq!(mode(&image, path), expected, "{path}");
        assert_eq!(stat(&image, path).mtime() as u64, MODIFIED, "{path}");
    }
    assert_eq!(
        stat(&image, "hard").ino(),
        stat(&image, "readonly/setuid").ino()
    );
    assert_eq!(stat(&image, "soft").mtime() as u64, MODIFIED);
    assert!(stat(&image, "fifo").file_type().is_fifo());
    assert!(!image.layers[0].join("device").exists());
    assert_eq!(stat(&image, "noted").mtime_nsec(), 250_000_000);
    let noted = image.layers[0].join("noted");
    assert_eq!(xattr(&noted, "user.note").unwrap(), b"two\n\nlines\n");
    assert_eq!(xattr(&noted, "user.overlay.opaque"), None);
    assert_eq!(read(&image, &long), "long");

    drop(image);
    node.store.prune().unwrap();
    node.assert_empty();
}

#[tokio::test]
async fn owners_are_kept_with_setuid_and_capabilities_unless_they_are_not_mapped() {
    if !rustix::process::geteuid().is_root() {
        return skip("only root can give files away");
    }
    // Version 2, effective, with CAP_DAC_OVERRIDE and CAP_FOWNER, which make a line feed.
    let mut capability = vec![1, 0, 0, 2, b'\n'];
    capability.resize(20, 0);
    let owned = |layer: Tar| layer.pax("uid", "101").pax("gid", "102");
    let base = owned(tar()).directory("home", 0o700);
    let top = owned(tar())
        .pax("SCHILY.xattr.security.capability", &capability)
        .entry(EntryType::Regular, "home/program", 0o6755, b"program");
    let layers = [base, owned(top).symlink("link", "home")];

    let node = Node::with_owners(Owners::Mapped { highest: 102 });
    let image = node.pull_layers(&layers).await.unwrap();
    for path in ["home", "home/program", "link"] {
        assert_eq!(stat(&image, path).uid(), 101, "{path}");
        assert_eq!(stat(&image, path).gid(), 102, "{path}");
    }
    assert_eq!(mode(&image, "home/program"), 0o6755);
    let program = image.layers[0].join("home/program");
    assert_eq!(xattr(&program, "security.capability"), Some(capability));

    let node = Node::with_owners(Owners::Mapped { highest: 101 });
    assert_fails(node.pull_layers(&layers).await, "the id 102");
    let node = Node::new();
    assert_eq!(
        stat(&node.pull_layers(&layers).await.unwrap(), "home").uid(),
        0
    );
}

#[tokio::test]
async fn a_parent_that_is_left_out_takes_after_the_one_below() {
    let node = Node::new();
    let top = tar().file("tmp/inner/file", "");
    let sticky = tar().directory("tmp", 0o1777);
    let private = tar().directory("tmp", 0o700);
    let cases = [
        (vec![sticky.clone(), tar()], 0o1777),
        (vec![private.clone()], 0o700),
        (vec![sticky, private.clone()], 0o700),
        (vec![private, tar().file(".wh.tmp", "")], 0o755),
    ];
    for (mut layers, tmp) in cases {
        layers.push(top.clone());
        let image = node.pull_layers(&layers).await.unwrap();
        assert_eq!(mode(&image, "tmp"), tmp);
        assert_eq!(mode(&image, "tmp/inner"), 0o755);
    }
}

#[tokio::test]
async fn the_last_entry_of_a_name_wins() {
    let layer = tar()
        .file("twice", "first")
        .hard_link("link", "twice")
        .file("twice", "second")
        .file("directory/inner/file", "")
        .file("directory", "now a file")
        .file("again/kept", "kept")
        .directory("again", 0o700);
    let node = Node::new();
    let image = node.pull_layers(&[layer]).await.unwrap();
    assert_eq!(read(&image, "link"), "first");
    assert_eq!(read(&image, "twice"), "second");
    assert_eq!(read(&image, "directory"), "now a file");
    assert_eq!(read(&image, "again/kept"), "kept");
    assert_eq!(mode(&image, "again"), 0o700);
}

#[tokio::test]
async fn a_mounted_image_shows_what_its_whiteouts_leave() {
    if !in_namespace() {
        return;
    }
    let lower = [
        "gone",
        "kept",
        "opaque/old",
        "before/old",
        "after/old",
        "same",
    ];
    let base = lower
        .iter()
        .fold(tar(), |layer, path| layer.file(path, "old"));
    let top = tar()
        .file(".wh.gone", "")
        .file("opaque/new", "")
        .file("opaque/.wh..wh..opq", "")
        .file(".wh.before", "")
        .file("before/new", "")
        .file("after/new", "")
        .file(".wh.after", "")
        .file("same", "new")
        .file(".wh.same", "")
        .file("only/new", "")
        .file("only/.wh.nothing", "");
    let node = Node::with_owners(Owners::Mapped { highest: 0 });
    let image = node.pull_layers(&[base, top]).await.unwrap();
    let root = node.directory.path().join("root");
    fs::create_dir(&root).unwrap();
    let options = format!(
        "userxattr,lowerdir={}:{}",
        image.layers[0].display(),
        image.layers[1].display()
    );
    let options = CString::new(options).unwrap();
    rustix::mount::mount("overlay", &root, "overlay", MountFlags::RDONLY, &*options).unwrap();
    assert_eq!(
        names_in(&root),
        ["after", "before", "kept", "only", "opaque", "same"]
    );
    for directory in ["after", "before", "only", "opaque"] {
        assert_eq!(names_in(&root.join(directory)), ["new"], "{directory}");
    }
    assert_eq!(fs::read(root.join("same")).unwrap(), b"new");
    rustix::mount::unmount(&root, UnmountFlags::empty()).unwrap();
}

#[tokio::test]
async fn an_opaque_root_leaves_out_the_layers_below() {
    let node = Node::new();
    let layers = [tar().file("old", ""), tar().file(".wh..wh..opq", ""), tar()];
    assert_eq!(node.pull_layers(&layers).await.unwrap().layers.len(), 2);
}

#[tokio::test]
async fn no_layer_reaches_outside_its_directory() {
    let node = Node::new();
    let outside = node.directory.path().join("outside");
    fs::create_dir(&outside).unwrap();
    let victim = outside.join("victim");
    fs::write(&victim, "untouched").unwrap();
    let before = [&outside, &victim].map(|path| fs::metadata(path).unwrap());
    let absolute = outside.to_str().unwrap();
    let victim_path = victim.to_str().unwrap();
    // A layer is unpacked in store/tmp/RANDOM/layer/fs.
    let relative = "../../../../../outside";
    let link = |target| tar().symlink("link", target);

    let contained = [
        (tar().file(victim_path, "evil"), &victim_path[1..]),
        (
            link(absolute).file("link/victim", "evil"),
            &victim_path[1..],
        ),
        (link(relative).file("link/victim", "evil"), "outside/victim"),
        (link(victim_path).file("link", "evil"), "link"),
        (
            link(absolute)
                .directory("link", 0o700)
                .file("link/victim", "evil"),
            "link/victim",
        ),
        (
            link(absolute)
                .file("link/.wh.victim", "")
                .file("file", "evil"),
            "file",
        ),
        (
            link(victim_path)
                .hard_link("hard", "link")
                .file("hard", "evil"),
            "hard",
        ),
        (
            tar()
                .directory("a", 0o700)
                .symlink("a", absolute)
                .file("file", "evil"),
            "file",
        ),
    ];
    for (layer, path) in contained {
        assert_eq!(
            read(&node.pull_layers(&[layer]).await.unwrap(), path),
            "evil"
        );
    }
    let through_lower = [link(absolute), tar().file("link/victim", "evil")];
    assert!(stat(&node.pull_layers(&through_lower).await.unwrap(), "link").is_dir());

    let climbing = format!("{relative}/victim");
    let refused = [
        (tar().file(&climbing, "evil"), "leads outside"),
        (tar().hard_link("hard", &climbing), "not in its layer"),
        (tar().hard_link("hard", victim_path), "not in its layer"),
        (
            link(absolute).hard_link("hard", "link/victim"),
            "not in its layer",
        ),
        (tar().symlink(".", absolute), "must be a directory"),
        (tar().file(".wh...", ""), "names no file"),
        (link("link").file("link/file", ""), "symbolic links"),
    ];
    for (layer, message) in refused {
        assert_fails(node.pull_layers(&[layer]).await, message);
    }

    node.store.prune().unwrap();
    node.assert_empty();
    assert_eq!(names_in(&outside), ["victim"]);
    for (path, before) in [&outside, &victim].into_iter().zip(before) {
        let after = fs::metadata(path).unwrap();
        assert_eq!(after.ctime_nsec(), before.ctime_nsec());
        assert_eq!(after.nlink(), before.nlink());
    }
    assert_eq!(fs::read(&victim).unwrap(), b"untouched");
}

#[tokio::test]
async fn layers_beyond_the_limits_are_refused() {
    let node = Node::new();
    let comment = vec![b'x'; MAX_EXTENSION_BYTES as usize];
    let cases = [
        (
            tar().pax("comment", comment).file("file", ""),
            "extension header is above",
        ),
        (tar().file(&"a/".repeat(2100), ""), "path is longer"),
        (
            tar().file(&"a/".repeat(MAX_PATH_DEPTH + 1), ""),
            "256 directories",
        ),
        (
            tar().pax("size", "99999").file("file", ""),
            "ends in the middle",
        ),
        (
            tar().pax("size", u64::MAX.to_string()).file("file", ""),
            "size limit",
        ),
        (
            tar().entry(EntryType::GNUSparse, "file", 0o644, b""),
            "sparse",
        ),
        (
            tar().entry(EntryType::new(b'Z'), "file", 0o644, b""),
            "unknown",
        ),
        (Tar(vec![b'x'; 512]), "not a tar archive"),
    ];
    for (layer, message) in cases {
        assert_fails(node.pull_layers(&[layer]).await, message);
        node.assert_empty();
    }
}

#[tokio::test]
async fn an_archive_may_end_without_padding() {
    let unpadded = &tar().file("file", "short").0[..512 + 5];
    let mut source = TestImage::saying("");
    source.config["rootfs"]["diff_ids"][0] = digest(unpadded).into();
    source.blobs = vec![gzip(unpadded)];
    let tag = MockRegistry::start().await.push("app:1", &source);
    assert_eq!(
        read(&Node::new().pull(&tag).await.unwrap(), "file"),
        "short"
    );
}
