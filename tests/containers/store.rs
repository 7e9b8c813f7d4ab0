//! The image store: crashes, a full disk, limits, and `farnode images`.

use std::fs;

use rustix::process::Signal;

use crate::fixtures::*;

const MIB: u64 = 1 << 20;

/// About 4 MiB, none of it shared with another image.
fn four_mebibytes(seed: u8) -> Image {
    let layer = Layer::new()
        .program("busybox", 0o755, &debian::busybox())
        .file("ballast", vec![seed; 2 << 20]);
    let settings = json!({"Entrypoint": ["/busybox"], "Cmd": ["true"]});
    Image::empty().layer(layer.plain()).settings(settings)
}

/// Waits until `farnode images list` has just these images.
async fn wait_for_images(node: &Node, expected: &[&String]) {
    eventually(async || {
        let table = node.images("list").await.ok();
        let has_all = expected.iter().all(|name| table.contains(*name));
        if has_all && table.lines().count() == expected.len() + 1 {
            return Ok(());
        }
        Err(format!("{expected:?} in\n{table}"))
    })
    .await;
}

#[tokio::test]
async fn the_store_is_whole_after_a_kill_in_mid_pull() {
    needs_root!();
    let node = Node::start("killed", "--pull-stall-timeout 1h --restart-backoff 200ms").await;
    let store = node.state.join("images");
    let mock = MockRegistry::start(catalog::bulky(8), Fault::Stall).await;
    let uid = node.launch(Pod::of("a", &mock.image())).await;
    let half_way = async |downloads| {
        until("half of the layer to be on disk", async || {
            mock.downloads() == downloads && machine::bytes_below(&store) > 4 * MIB
        })
        .await;
    };

    half_way(1).await;
    for puller in machine::descendants_of(node.supervisor(&uid)) {
        signal(puller, Signal::KILL);
    }
    half_way(2).await;
    node.kill("killed");
    signal(node.supervisor(&uid), Signal::KILL);
    until("the pull to end", async || mock.stalled_downloads() == 0).await;
    wait_for_images(&node, &[]).await;

    mock.set_fault(Fault::None);
    node.restart("killed");
    assert_eq!(node.outcome("a").await, "whole");
    until("the halves to be gone", async || {
        machine::bytes_below(&store) < 12 * MIB
    })
    .await;
}

#[tokio::test]
async fn a_pull_that_fills_the_disk_succeeds_once_there_is_room() {
    needs_root!();
    let mut node = Node::new("full").await;
    let disk = node.dir.join("disk");
    node.state = disk.join("containers");
    node.confine(
        "--mount",
        "mkdir disk
         mount -t tmpfs -o size=32m,mode=755 disk disk
         head -c 24M /dev/zero > disk/ballast",
    );
    node.serve(node.provider("--restart-backoff 1s")).await;
    node.launch_ready(Pod::idle("bystander")).await;

    let image = PUBLIC.push("full/app:1", &catalog::bulky(8));
    node.launch(Pod::of("a", &image)).await;
    node.pull_fails("a", "No space left on device").await;

    let ballast = format!("/proc/{}/root{}/ballast", node.pid("full"), disk.display());
    fs::remove_file(ballast).unwrap();
    assert_eq!(node.outcome("a").await, "whole");
    node.exec("bystander", "true").await.ok();
}

#[tokio::test]
async fn an_image_that_unpacks_to_more_than_the_size_limit_is_refused() {
    needs_root!();
    let node = Node::start("huge", "--image-size-limit 4Mi").await;
    let zeros = Layer::new().file("zeros", vec![0; 6 << 20]);
    let image = PUBLIC.push("huge/app:1", &catalog::busybox().layer(zeros.gzip()));
    node.launch(Pod::of("huge", &image)).await;
    node.pull_fails("huge", "limit").await;

    assert!(machine::bytes_below(&node.state.join("images")) < 4 * MIB);
    assert_eq!(node.run(Pod::shell("small", "echo ran")).await, "ran");
}

#[tokio::test]
async fn the_least_recently_used_image_is_collected_and_prune_takes_all_unused_ones() {
    needs_root!();
    // There is room for three.
    let node = Node::start("collect", "--image-store-limit 14Mi").await;
    let push = |seed| PUBLIC.push(&format!("collect/app:{seed}"), &four_mebibytes(seed));
    let [held, reused, stale, newest] = [1, 2, 3, 4].map(push);
    let holder = Pod::of("holder", &held).container(json!({"args": ["sleep", "600"]}));
    node.launch_ready(holder).await;
    let use_once = async |image| {
        node.run(Pod::of("user", image)).await;
        node.remove("user").await;
    };

    for image in [&reused, &stale, &reused] {
        use_once(image).await;
    }
    wait_for_images(&node, &[&held, &reused, &stale]).await;
    use_once(&newest).await;
    wait_for_images(&node, &[&held, &reused, &newest]).await;

    // A supervisor holds its image until it exits, which is after its pod has gone.
    let pods = format!("{}/pods/", node.state.display());
    until("only the holder's supervisor to be left", async || {
        processes_with(&pods).len() == 1
    })
    .await;
    node.images("prune").await.ok();
    wait_for_images(&node, &[&held]).await;
    assert!(machine::bytes_below(&node.state.join("images")) < 5 * MIB);
    let size = node.kubectl("exec holder -- /busybox wc -c /ballast").await;
    assert_eq!(size.ok(), "2097152 /ballast\n");
}

#[tokio::test]
async fn imported_images_run_with_no_registry() {
    needs_root!();
    let node = Node::new("import").await;
    node.import("offline.test/layout:1", &catalog::saying("layout"))
        .await;
    node.serve(node.provider("")).await;
    let archive = node.dir.join("saved.tar");
    catalog::saying("archive").write_docker_archive(&archive, "offline.test/archive:1");
    let import = format!("import {}", archive.display());
    node.images(&import).await.ok();

    let table = node.images("list").await.ok();
    for words in ["LAST USED", "IN USE", "test/layout:1", "test/archive:1"] {
        assert_contains(&table, words);
    }
    let archived = Pod::of("archive", "offline.test/archive:1").pull_policy("Never");
    let laid_out = Pod::of("layout", "offline.test/layout:1");
    node.assert_outcomes(&[(archived, "archive"), (laid_out, "layout")])
        .await;

    fs::write(&archive, "no archive at all").unwrap();
    node.images(&import).await.fails_with("saved.tar");
}

#[tokio::test]
async fn an_import_takes_standard_input_and_a_directory_with_links() {
    needs_root!();
    let node = Node::new("import-forms").await;
    node.images("import absent.tar")
        .await
        .fails_with("cannot read absent.tar");
    assert!(!node.state.exists());

    let archive = node.dir.join("saved.tar");
    catalog::saying("piped").write_docker_archive(&archive, "offline.test/piped:1");
    let script = format!(
        "cat saved.tar | {FARNODE} images --state-dir {} import -",
        node.state.display()
    );
    let mut shell = tokio::process::Command::new("sh");
    shell.args(["-c", &script]).current_dir(&node.dir);
    assert_contains(&run(&mut shell).await.ok(), "offline.test/piped:1");

    let layout = node.dir.join("layout");
    catalog::saying("linked").write_layout(&layout);
    fs::rename(layout.join("blobs"), layout.join("real")).unwrap();
    let import = format!("import --name offline.test/linked:1 {}", layout.display());
    let output = node.images(&import).await.fails_with("is missing");
    assert_contains(&output.stderr, layout.to_str().unwrap());
    std::os::unix::fs::symlink("real", layout.join("blobs")).unwrap();
    assert_contains(&node.images(&import).await.ok(), "offline.test/linked:1");
}

#[tokio::test]
async fn a_directory_with_somebody_elses_files_is_left_alone() {
    needs_root!();
    let node = Node::new("foreign").await;
    let theirs = node.state.join("lock");
    fs::create_dir(&node.state).unwrap();
    fs::write(&theirs, "theirs").unwrap();
    let provider = run(&mut node.provider("").into()).await;
    provider.fails_with("somebody else's files");
    let import = node.images("import archive.tar").await;
    import.fails_with("somebody else's files");
    assert_eq!(fs::read(&theirs).unwrap(), b"theirs");
    assert!(!node.state.join("version").exists());
}
