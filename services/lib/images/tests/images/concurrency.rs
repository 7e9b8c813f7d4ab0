//! Many pulls of one store, some of which stall or die.

use std::process::Stdio;
use std::sync::Mutex;

use farnode_images::{ImageStore, Keyring, Owners, PullProgress, PullSettings};
use futures::future::join_all;

use crate::fixtures::*;

#[tokio::test]
async fn one_download_serves_many_pullers_who_all_see_its_progress() {
    let registry = MockRegistry::start().await;
    let node = Node::new();
    let base = noise("base", 200_000);
    let first = TestImage::new(&[base.clone(), tar().file("file", "1")]);
    let second = TestImage::new(&[base, tar().file("file", "2")]);
    let tags = [
        registry.push("app:1", &first),
        registry.push("app:2", &second),
    ];
    registry.state().hold = Some(digest(&first.blobs[0]));
    let seen: [Mutex<Vec<PullProgress>>; 6] = Default::default();

    let pulls = seen
        .iter()
        .zip(tags.iter().cycle())
        .map(async |(seen, tag)| {
            let report = |progress| seen.lock().unwrap().push(progress);
            let keyring = Keyring::default();
            node.store
                .pull(tag, &keyring, &node.settings, &report)
                .await
        });
    let release = async {
        let has_begun =
            |seen: &Mutex<Vec<PullProgress>>| seen.lock().unwrap().iter().any(|it| it.done > 0);
        until("all see progress", || seen.iter().all(has_begun)).await;
        registry.release();
    };
    for image in tokio::join!(join_all(pulls), release).0 {
        assert_eq!(image.unwrap().layers.len(), 2);
    }
    assert_eq!(registry.requests_for("/blobs/"), 5);
    for seen in seen.map(|seen| seen.into_inner().unwrap()) {
        assert!(seen.is_sorted_by_key(|progress| progress.done));
        let last = seen.last().unwrap();
        assert_eq!(last.done, last.total);
    }
}

#[tokio::test]
async fn a_stalled_pull_blocks_nothing_else_and_a_prune_spares_its_layers() {
    let slow = MockRegistry::start().await;
    let fast = MockRegistry::start().await;
    let node = Node::new();
    let source = TestImage::new(&[tar().file("base", ""), noise("top", 200_000)]);
    let top = digest(&source.blobs[1]);
    let tag = slow.push("app:1", &source);
    slow.state().hold = Some(top.clone());
    let meanwhile = async {
        until("the top layer is asked for", || {
            slow.requests_for(&top) == 1
        })
        .await;
        assert_eq!(node.store.prune().unwrap().bytes, 0);
        assert!(node.find(&tag).is_none());
        let same = node.pull(&fast.push("app:1", &source)).await.unwrap();
        slow.release();
        same
    };
    let (image, same) = tokio::join!(node.pull(&tag), meanwhile);
    assert_eq!(image.unwrap().layers, same.layers);
    assert_eq!(node.count("layers"), 2);
    assert_eq!(node.count("tmp"), 0);
}

#[tokio::test]
async fn a_waiter_takes_over_from_a_killed_puller_and_removes_its_debris() {
    let keyring = Keyring::default();
    let settings = PullSettings::default();
    if let Some(argument) = child_argument() {
        let (tag, root) = argument.split_once(' ').unwrap();
        let store = ImageStore::open(root.as_ref(), Owners::Flattened).unwrap();
        store
            .pull(&name(tag), &keyring, &settings, &|_| {})
            .await
            .unwrap();
        return;
    }
    let registry = MockRegistry::start().await;
    let node = Node::new();
    let source = TestImage::new(&[noise("noise", 1 << 20).file("file", "whole")]);
    let tag = registry.push("app:1", &source);
    registry.state().hold = Some(digest(&source.blobs[0]));
    let command = child(&["env"], &format!("{tag} {}", node.root().display()));
    let mut command = tokio::process::Command::from(command);
    let mut puller = command
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    until("the child unpacks", || node.count("tmp") == 1).await;

    let done = Mutex::new(0);
    let report = |progress: PullProgress| *done.lock().unwrap() = progress.done;
    let kill = async {
        until("the waiter sees progress", || *done.lock().unwrap() > 0).await;
        assert_eq!(node.count("tmp"), 1);
        puller.kill().await.unwrap();
    };
    let image = tokio::join!(node.store.pull(&tag, &keyring, &settings, &report), kill).0;
    assert_eq!(read(&image.unwrap(), "file"), "whole");
    assert_eq!(node.count("tmp") + node.count("downloads"), 0);
}

#[tokio::test]
async fn an_image_that_is_found_is_whole_however_prunes_race() {
    let registry = MockRegistry::start().await;
    let node = Node::new();
    let tag = registry.push("app:1", &TestImage::saying("whole"));
    let store = node.store.clone();
    let (running, stopped) = std::sync::mpsc::channel::<()>();
    let pruner = std::thread::spawn(move || {
        while stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
            store.prune().unwrap();
            std::thread::yield_now();
        }
    });
    for _ in 0..10 {
        assert_eq!(read(&node.pull(&tag).await.unwrap(), "file"), "whole");
        for image in (0..100).filter_map(|_| node.find(&tag)) {
            assert_eq!(read(&image, "file"), "whole");
        }
    }
    drop(running);
    pruner.join().unwrap();
}
