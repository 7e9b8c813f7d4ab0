//! Reaching a registry: secrets, tokens, redirects, authorities and proxies.

use crate::fixtures::*;

async fn create_pull_secret(node: &Node, name: &str, registry: &str, password: &str) {
    let login = format!("--docker-username {USER} --docker-password {password}");
    let line = format!("create secret docker-registry {name} --docker-server {registry} {login}");
    node.kubectl(&line).await.ok();
}

fn with_secret(pod: Pod, secret: &str) -> Pod {
    pod.spec(json!({"imagePullSecrets": [{"name": secret}]}))
}

#[tokio::test]
async fn a_private_image_serves_only_pods_that_have_its_secret() {
    needs_root!();
    let node = Node::start("private", "").await;
    let image = PRIVATE.push("private/app:1", &catalog::saying("private"));
    create_pull_secret(&node, "right", &PRIVATE.address, PASSWORD).await;
    create_pull_secret(&node, "wrong", &PRIVATE.address, "guessed").await;
    let owner = with_secret(Pod::of("owner", &image), "right");
    assert_eq!(node.run(owner).await, "private");

    let image_id = main_status(&node.get("pods", "owner").await)["imageID"].clone();
    node.launch(Pod::of("without", &image)).await;
    node.launch(Pod::of("by-digest", text(&image_id))).await;
    node.launch(with_secret(Pod::of("guessing", &image), "wrong"))
        .await;
    node.launch(Pod::of("never", &image).pull_policy("Never"))
        .await;
    for name in ["without", "by-digest", "guessing"] {
        node.pull_fails(name, "private/app").await;
    }
    node.waiting("never", "ErrImageNeverPull").await;

    let again = with_secret(Pod::of("again", &image), "right");
    assert_eq!(node.run(again.pull_policy("Never")).await, "private");

    let events = json!(node.list("events", "").await).to_string();
    let pods = json!(node.list("pods", "").await).to_string();
    let encoded = basic_authorization().replace("Basic ", "");
    for shown in [events, pods, node.log("private"), node.log("sync")] {
        assert!(!shown.contains(PASSWORD) && !shown.contains(&encoded));
    }
}

#[tokio::test]
async fn bearer_tokens_are_fetched_and_follow_no_redirect() {
    needs_root!();
    let node = Node::start("tokens", "").await;
    let quirks = Quirks {
        wants_token: true,
        ..Quirks::default()
    };
    let open = MockRegistry::with_quirks(catalog::saying("open"), quirks).await;
    assert_eq!(node.run(Pod::of("anonymous", &open.image())).await, "open");
    assert_contains(&open.requests("/token")[0].target, "service=mock");

    let image = catalog::saying("closed");
    let storage = MockRegistry::start(image.clone(), Fault::None).await;
    let quirks = Quirks {
        wants_token: true,
        token_needs_login: true,
        blobs_at: Some(storage.address.clone()),
    };
    let closed = MockRegistry::with_quirks(image, quirks).await;
    create_pull_secret(&node, "login", &closed.address, PASSWORD).await;
    let member = with_secret(Pod::of("member", &closed.image()), "login");
    assert_eq!(node.run(member).await, "closed");
    assert_eq!(storage.downloads(), 1);
    let redirected = storage.requests("/");
    assert!(redirected.iter().all(|request| !request.is_authorized));

    node.launch(Pod::of("stranger", &closed.image())).await;
    node.pull_fails("stranger", "mock/app").await;
}

#[tokio::test]
async fn other_hosts_are_reached_through_the_proxy_with_tls_unless_a_flag_says_otherwise() {
    needs_root!();
    let node = Node::new("remote").await;
    PUBLIC.push("remote/app:1", &catalog::saying("from afar"));
    let ca_file = node.dir.join("ca.crt");
    let trusted = Registry::with_tls("trusted.test", &ca_file);
    let untrusted = Registry::with_tls("untrusted.test", &node.dir.join("unused.crt"));
    let proxy = MockProxy::start(&[
        ("trusted.test", &trusted.address),
        ("untrusted.test", &untrusted.address),
        ("plain.test", &PUBLIC.address),
        ("unlisted.test", &PUBLIC.address),
    ])
    .await;
    let mut provider = node.provider("--plain-http-registry plain.test");
    provider
        .arg(format!("--registry-ca-file={}", ca_file.display()))
        .env("HTTPS_PROXY", &proxy.url)
        .env_remove("HTTP_PROXY")
        .env("http_proxy", &proxy.url);
    node.serve(provider).await;

    let from = |name: &str| Pod::of(name, &format!("{name}.test/remote/app:1"));
    node.assert_outcomes(&[
        (from("trusted"), "from afar"),
        (from("plain"), "from afar"),
        (Pod::shell("loopback", "echo direct"), "direct"),
    ])
    .await;
    node.launch(from("untrusted")).await;
    node.launch(from("unlisted")).await;
    node.pull_fails("untrusted", "certificate").await;
    node.pull_fails("unlisted", "unlisted.test").await;

    let requests = proxy.requests();
    assert_contains(&requests, "CONNECT trusted.test:443");
    assert_contains(&requests, "http://plain.test/v2/");
    assert!(!requests.contains("http://unlisted.test"), "{requests}");
    assert!(!requests.contains("127.0.0.1"), "{requests}");
}
