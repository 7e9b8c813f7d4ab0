//! When images are pulled, and what a pod shows meanwhile.

use crate::fixtures::*;

#[tokio::test]
async fn the_pull_policy_decides_whether_a_moved_tag_is_noticed() {
    needs_root!();
    let node = Node::start("policies", "").await;
    let first = catalog::saying("first");
    let tag = PUBLIC.push("policies/app:1", &first);
    assert_eq!(node.run(Pod::of("absent", &tag)).await, "first");
    node.event_saying("absent", "Pulling", &tag).await;
    node.event_saying("absent", "Pulled", "Successfully pulled image")
        .await;
    node.event("absent", "Started").await;
    let by_digest = format!(
        "{}/policies/app@{}",
        PUBLIC.address,
        first.manifest().digest
    );
    let pod = node.get("pods", "absent").await;
    assert_eq!(main_status(&pod)["imageID"], by_digest);

    PUBLIC.push("policies/app:1", &catalog::saying("second"));
    let present = Pod::of("present", &tag).pull_policy("IfNotPresent");
    let never = Pod::of("never", &tag).pull_policy("Never");
    node.assert_outcomes(&[(present, "first"), (never, "first")])
        .await;
    node.event_saying("present", "Pulled", "already present on machine")
        .await;

    let always = Pod::of("always", &tag).pull_policy("Always");
    let tag_and_digest = format!("{tag}@{}", first.manifest().digest);
    node.assert_outcomes(&[
        (always, "second"),
        (Pod::of("digest", &by_digest).pull_policy("Always"), "first"),
        (Pod::of("both", &tag_and_digest), "first"),
    ])
    .await;
}

#[tokio::test]
async fn an_image_that_cannot_be_had_gives_the_kubelets_reasons_and_backs_off() {
    needs_root!();
    let node = Node::start("reasons", "--restart-backoff 1h").await;
    let mock = MockRegistry::start(catalog::saying("found"), Fault::Missing).await;
    node.launch(Pod::of("missing", &mock.image())).await;
    node.launch(Pod::of("invalid", "Not/A:name:at-all")).await;
    node.launch(Pod::of("never", "busybox:absent").pull_policy("Never"))
        .await;

    node.waiting("invalid", "InvalidImageName").await;
    node.waiting("never", "ErrImageNeverPull").await;
    let message = node.waiting("missing", "ErrImagePull").await;
    assert_contains(&message, &mock.image());

    let attempts = mock.requests("/manifests/").len();
    assert_eq!(node.run(Pod::shell("later", "echo ran")).await, "ran");
    assert_eq!(mock.requests("/manifests/").len(), attempts);

    // The back-off is for one image, so a corrected name need not wait it out.
    let corrected = PUBLIC.push("reasons/app:1", &catalog::saying("corrected"));
    let set_image = format!("set image pod/missing main={corrected}");
    node.kubectl(&set_image).await.ok();
    assert_eq!(node.outcome("missing").await, "corrected");
}

#[tokio::test]
async fn a_failed_pull_ends_no_run_once_pod() {
    needs_root!();
    let node = Node::start("retries", "--restart-backoff 500ms").await;
    let mock = MockRegistry::start(catalog::saying("at last"), Fault::Missing).await;
    node.launch(Pod::of("once", &mock.image())).await;
    until("three attempts", async || {
        mock.requests("/manifests/").len() >= 3
    })
    .await;
    assert_eq!(phase(&node.get("pods", "once").await), "Pending");
    node.pull_fails("once", &mock.image()).await;
    node.event_saying("once", "BackOff", &mock.image()).await;

    mock.set_fault(Fault::None);
    assert_eq!(node.outcome("once").await, "at last");
    let pod = node.get("pods", "once").await;
    assert_eq!(main_status(&pod)["restartCount"], 0);
}

#[tokio::test]
async fn one_long_pull_shows_its_progress_and_serves_many_pods() {
    needs_root!();
    let flags = "--pull-progress-interval 200ms --pull-stall-timeout 1h";
    let node = Node::start("shared", flags).await;
    let mock = MockRegistry::start(catalog::bulky(2), Fault::Stall).await;
    node.launch(Pod::of("first", &mock.image())).await;
    let progress = node.event_saying("first", "Pulling", "% of ").await;
    assert_eq!(progress["type"], "Normal");

    let others = ["second", "third", "fourth"];
    for name in others {
        node.launch(Pod::of(name, &mock.image())).await;
    }
    for name in others {
        node.event(name, "Pulling").await;
    }
    assert_eq!(node.run(Pod::shell("unrelated", "echo ran")).await, "ran");

    mock.set_fault(Fault::None);
    for name in ["first"].into_iter().chain(others) {
        assert_eq!(node.outcome(name).await, "whole");
    }
    assert_eq!(mock.downloads(), 1);
}

#[tokio::test]
async fn deleting_a_pod_ends_its_pull() {
    needs_root!();
    let node = Node::start("abandoned", "--pull-stall-timeout 1h").await;
    let mock = MockRegistry::start(catalog::bulky(1), Fault::Stall).await;
    let patient = json!({"terminationGracePeriodSeconds": 3600});
    node.launch(Pod::of("a", &mock.image()).spec(patient)).await;
    until("the download", async || mock.stalled_downloads() == 1).await;

    node.remove("a").await;
    until("it to end", async || mock.stalled_downloads() == 0).await;
}

#[tokio::test]
async fn a_stalled_or_corrupt_download_fails_and_is_made_again() {
    needs_root!();
    let node = Node::start("faults", "--pull-stall-timeout 3s --restart-backoff 1s").await;
    let stalling = MockRegistry::start(catalog::bulky(1), Fault::Stall).await;
    let corrupting = MockRegistry::start(catalog::bulky(1), Fault::Corrupt).await;
    node.launch(Pod::of("stalled", &stalling.image())).await;
    node.launch(Pod::of("corrupt", &corrupting.image())).await;
    node.pull_fails("corrupt", "digest").await;
    corrupting.set_fault(Fault::None);
    node.pull_fails("stalled", "3s").await;
    stalling.set_fault(Fault::None);

    assert_eq!(node.outcome("corrupt").await, "whole");
    assert_eq!(node.outcome("stalled").await, "whole");
}
