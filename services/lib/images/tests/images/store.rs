//! Listing, collection, owners, and a full disk.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use farnode_images::{Freed, ImageStore, Keyring, Owners};
use rustix::mount::{MountFlags, UnmountFlags};

use crate::fixtures::*;

/// What a small file takes.
const BLOCK: u64 = 4096;

#[tokio::test]
async fn collection_takes_the_least_recently_used_and_spares_leases() {
    let registry = MockRegistry::start().await;
    let mut node = Node::new();
    let tags = ["a", "b", "c", "d"].map(|tag| {
        let layers = [tar().file("base", "shared"), tar().file("file", tag)];
        registry.push(&format!("app:{tag}"), &TestImage::new(&layers))
    });
    let listed = |node: &Node| {
        let listings = node.store.list().unwrap().into_iter();
        String::from_iter(listings.map(|mut listing| listing.names[0].pop().unwrap()))
    };
    let leased = node.pull(&tags[0]).await.unwrap();
    node.pull(&tags[1]).await.unwrap();
    node.pull(&tags[2]).await.unwrap();
    node.find(&tags[1]).unwrap();
    assert_eq!(listed(&node), "bca");
    assert_eq!(node.store.size().unwrap(), 4 * BLOCK);
    let listings = node.store.list().unwrap();
    assert_eq!(listings[2].names, [tags[0].to_string()]);
    assert_eq!(listings[2].size, 2 * BLOCK);
    assert!(listings[2].in_use && !listings[1].in_use);
    assert_eq!(node.store.collect(4 * BLOCK).unwrap(), Freed::default());

    node.settings.store_limit = 4 * BLOCK;
    node.pull(&tags[3]).await.unwrap();
    assert_eq!(listed(&node), "dba");
    assert!(node.find(&tags[2]).is_none());

    let freed = node.store.prune().unwrap();
    assert_eq!(freed.images, 2);
    assert_eq!(freed.bytes, 2 * BLOCK);
    assert!(leased.layers[1].join("base").exists());
    let id = leased.id.clone();
    drop(leased);
    node.store.collect(0).unwrap();
    assert!(node.store.lease(&id, &tags[0]).unwrap().is_none());
    node.assert_empty();
}

#[tokio::test]
async fn a_flattened_image_is_pulled_again_for_mapped_owners() {
    if !in_namespace() {
        return;
    }
    let mut node = Node::new();
    let tag = MockRegistry::start()
        .await
        .push("app:1", &TestImage::saying("kept"));
    let flattened = node.pull(&tag).await.unwrap();
    node.store = ImageStore::open(&node.root(), Owners::Mapped { highest: 0 }).unwrap();
    assert!(node.find(&tag).is_none());
    assert!(node.store.lease(&flattened.id, &tag).unwrap().is_none());
    assert_ne!(node.pull(&tag).await.unwrap().layers, flattened.layers);
    assert_eq!(node.store.prune().unwrap().images, 1);
    assert_eq!(read(&flattened, "file"), "kept");
}

#[tokio::test]
async fn on_a_full_disk_a_pull_fails_cleanly_and_the_rest_works() {
    if !in_namespace() {
        return;
    }
    let registry = MockRegistry::start().await;
    let mut node = Node::new();
    let root = node.root();
    rustix::mount::mount("tmpfs", &root, "tmpfs", MountFlags::empty(), c"size=1m").unwrap();
    node.store = ImageStore::open(&root, Owners::Flattened).unwrap();
    let small = registry.push("app:small", &TestImage::saying("small"));
    let layers = [tar().file("base", "base"), noise("top", 2 << 20)];
    let large = registry.push("app:large", &TestImage::new(&layers));
    node.pull(&small).await.unwrap();

    assert_fails(node.pull(&large).await, "free some space");
    assert_eq!(node.count("tmp"), 0);
    assert_eq!(node.count("layers"), 1);

    fs::write(root.join("filler"), vec![1; 2 << 20]).unwrap_err();
    let store = ImageStore::open(&root, Owners::Flattened).unwrap();
    let id = store.find(&small, &Keyring::default()).unwrap().unwrap().id;
    assert_eq!(
        read(&store.lease(&id, &small).unwrap().unwrap(), "file"),
        "small"
    );
    node.pull(&small).await.unwrap();
    assert_eq!(store.prune().unwrap().images, 1);
    node.assert_empty();
    rustix::mount::unmount(&root, UnmountFlags::DETACH).unwrap();
}

#[tokio::test]
async fn the_layers_of_a_failed_pull_wait_an_hour_for_the_next_attempt() {
    let registry = MockRegistry::start().await;
    let node = Node::new();
    let source = TestImage::new(&[tar().file("base", "base"), tar().file("file", "top")]);
    let tag = registry.push("app:1", &source);
    registry.put_blob("app", &digest(&source.blobs[1]), b"corrupt".to_vec());
    let fail = async || assert_fails(node.pull(&tag).await, "corrupt");

    fail().await;
    assert_eq!(node.store.collect(BLOCK).unwrap().bytes, 0);
    fail().await;
    assert_eq!(registry.requests_for(&digest(&source.blobs[0])), 1);
    assert_eq!(node.store.collect(BLOCK - 1).unwrap().bytes, BLOCK);

    fail().await;
    let layers = node.root().join("layers");
    let layer = File::open(layers.join(&names_in(&layers)[0])).unwrap();
    let long_ago = SystemTime::now() - Duration::from_secs(61 * 60);
    layer.set_modified(long_ago).unwrap();
    assert_eq!(node.store.collect(BLOCK).unwrap().bytes, BLOCK);
}

#[tokio::test]
async fn prune_mends_a_store_whose_records_are_damaged() {
    let registry = MockRegistry::start().await;
    let tag = registry.push("app:1", &TestImage::saying("whole"));
    let node = Node::new();
    let only_entry = |directory: &str| {
        let directory = node.root().join(directory);
        directory.join(&names_in(&directory)[0])
    };
    node.pull(&tag).await.unwrap();
    fs::write(only_entry("images").join("image.json"), "{").unwrap();
    fs::write(only_entry("layers").join("layer.json"), "{").unwrap();
    fs::write(only_entry("names"), "{").unwrap();
    assert_fails(node.pull(&tag).await, "farnode images prune");
    assert_eq!(node.store.prune().unwrap().images, 1);
    node.assert_empty();

    node.pull(&tag).await.unwrap();
    fs::remove_file(only_entry("images").join("lease")).unwrap();
    assert_eq!(node.store.prune().unwrap().images, 1);
    node.assert_empty();
}
