//! TLS, plain HTTP, mirrors, proxies and stalls.

use std::time::Duration;

use crate::fixtures::*;

fn set_variable(node: &mut Node, name: &str, value: &str) {
    let variables = &mut node.settings.proxy_variables;
    variables.insert(name.into(), value.into());
}

#[tokio::test]
async fn tls_on_loopback_needs_its_authority_which_may_be_in_a_bundle() {
    let (registry, authority) = MockRegistry::start_tls().await;
    let other_authority = MockRegistry::start_tls().await.1;
    let tag = registry.push("app:1", &TestImage::saying(""));
    let mut node = Node::new();
    assert_fails(node.pull(&tag).await, "--registry-ca-file");
    node.settings.authorities = vec![format!("{other_authority}{authority}")];
    node.pull(&tag).await.unwrap();
}

#[tokio::test]
async fn plain_http_beyond_loopback_must_be_listed() {
    let registry = MockRegistry::start().await;
    registry.push("app:1", &TestImage::saying(""));
    let tag = name(&format!("{}/app:1", registry.remote_address()));
    let mut node = Node::new();
    node.settings.plain_http = vec!["0.0.0.0:1".into()];
    assert_fails(node.pull(&tag).await, "--plain-http-registry");
    assert_eq!(registry.requests_for(""), 0);
    for listed in [registry.remote_address(), "0.0.0.0".into()] {
        node.settings.plain_http = vec![listed];
        node.pull(&tag).await.unwrap();
    }
}

#[tokio::test]
async fn a_registry_cannot_send_us_to_plain_http_that_is_not_listed() {
    let (registry, authority) = MockRegistry::start_tls().await;
    let other = MockRegistry::start().await;
    let tag = registry.push("app:1", &TestImage::saying(""));
    other.push("app:1", &TestImage::saying(""));
    let mut node = Node::new();
    node.settings.authorities = vec![authority];
    let origin = format!("http://{}", other.remote_address());

    registry.state().realm = Some(format!("{origin}/token"));
    assert_fails(node.pull(&tag).await, "by plain HTTP");
    registry.state().realm = None;
    registry.state().redirect = Some(origin);
    assert_fails(node.pull(&tag).await, "by plain HTTP");
    assert_eq!(other.requests_for(""), 0);

    node.settings.plain_http = vec![other.remote_address()];
    node.pull(&tag).await.unwrap();
}

#[tokio::test]
async fn the_proxy_variables_are_honoured_in_either_case() {
    let (registry, authority) = MockRegistry::start_tls().await;
    registry.push("app:1", &TestImage::saying(""));
    let remote = registry.remote_address();
    let tag = name(&format!("{remote}/app:1"));
    let cases = [
        ("HTTPS_PROXY", "other.test,0.0.0.0:1", true),
        ("all_proxy", "", true),
        ("HTTP_PROXY", "", false),
        ("https_proxy", "other.test, 0.0.0.0", false),
        ("HTTPS_PROXY", &remote, false),
        ("HTTPS_PROXY", "*", false),
    ];
    for (variable, exceptions, is_proxied) in cases {
        let proxy = MockProxy::start(&registry).await;
        let mut node = Node::new();
        node.settings.authorities = vec![authority.clone()];
        set_variable(&mut node, variable, &format!("user:pass@{}", proxy.address));
        set_variable(&mut node, "no_proxy", exceptions);
        node.pull(&tag).await.unwrap();
        let heads = proxy.heads();
        let was_proxied = heads.contains(&format!("CONNECT {remote}"));
        assert_eq!(was_proxied, is_proxied, "{variable} except {exceptions}");
        assert_eq!(heads.contains(&basic("pass")), is_proxied);
    }
}

#[tokio::test]
async fn plain_http_takes_its_proxy_but_loopback_never_does() {
    let registry = MockRegistry::start().await;
    let proxy = MockProxy::start(&registry).await;
    let local = registry.push("app:1", &TestImage::saying(""));
    let remote = name(&format!("{}/app:1", registry.remote_address()));
    let mut node = Node::new();
    node.settings.plain_http = vec!["0.0.0.0".into()];
    set_variable(&mut node, "ALL_PROXY", &format!("http://{}", proxy.address));
    node.pull(&local).await.unwrap();
    assert_eq!(proxy.heads(), "");
    node.pull(&remote).await.unwrap();
    assert!(proxy.heads().starts_with("GET http://0.0.0.0:"));

    let socks = format!("socks5://me:hunter2@{}", proxy.address);
    set_variable(&mut node, "ALL_PROXY", &socks);
    node.pull(&local).await.unwrap();
    assert!(!assert_fails(node.pull(&remote).await, "SOCKS").contains("hunter2"));
}

#[tokio::test]
async fn a_pull_ignores_the_proxy_of_its_own_environment() {
    if child_argument().is_none() {
        // It takes connections and never answers.
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = format!("http://{}", silent.local_addr().unwrap());
        let mut command = child(&["env"], "");
        command.env("HTTPS_PROXY", proxy).env("NO_PROXY", "");
        return assert_passes(command);
    }
    assert!(farnode_images::proxy_variables().contains_key("HTTPS_PROXY"));
    let (registry, authority) = MockRegistry::start_tls().await;
    registry.push("app:1", &TestImage::saying(""));
    let mut node = Node::new();
    node.settings.authorities = vec![authority];
    let tag = name(&format!("{}/app:1", registry.remote_address()));
    node.pull(&tag).await.unwrap();
}

#[tokio::test]
async fn a_machine_without_authorities_is_told_so() {
    if child_argument().is_none() {
        let empty = tempfile::tempdir().unwrap();
        let mut command = child(&["env"], "");
        command
            .env("SSL_CERT_DIR", empty.path())
            .env_remove("SSL_CERT_FILE");
        return assert_passes(command);
    }
    assert_fails(Node::new().pull_layers(&[]).await, "ca-certificates");
}

#[tokio::test]
async fn a_stall_fails_the_pull_and_the_next_keeps_the_whole_layers() {
    let registry = MockRegistry::start().await;
    let source = TestImage::new(&[tar().file("base", ""), noise("top", 100_000)]);
    let tag = registry.push("app:1", &source);
    let mut node = Node::new();
    node.settings.stall_timeout = Duration::from_secs(3);
    for held in ["/manifests/1".into(), digest(&source.blobs[1])] {
        registry.state().hold = Some(held);
        assert_fails(node.pull(&tag).await, "stalled");
        assert_eq!(node.count("tmp"), 0);
    }
    node.settings.stall_timeout = Duration::from_secs(60);
    node.pull(&tag).await.unwrap();
    assert_eq!(registry.requests_for(&digest(&source.blobs[0])), 1);
}
