//! Credentials, and who may use a private image.

use axum::http::StatusCode;
use farnode_images::Keyring;

use crate::fixtures::*;

#[tokio::test]
async fn a_private_image_serves_only_credentials_that_have_fetched_it() {
    for uses_tokens in [false, true] {
        let registry = MockRegistry::start().await;
        registry.state().passwords = vec!["first", "second"];
        if uses_tokens {
            registry.use_tokens();
        }
        let node = Node::new();
        let tag = registry.push("app:1", &TestImage::saying("private"));
        let with = |password| keyring(&[(&registry.address, password)]);
        let is_found = |keyring| node.store.find(&tag, &keyring).unwrap().is_some();

        let image = node.pull_with(&tag, &with("first")).await.unwrap();
        assert!(is_found(with("first")));
        assert!(!is_found(with("wrong")));
        assert!(!is_found(with("second")));
        assert!(!is_found(keyring(&[("other.test", "first")])));
        assert!(node.find(&tag).is_none());
        assert!(node.find(&name(&image.reference)).is_none());
        assert_fails(node.pull(&tag).await, "imagePullSecrets");
        let refused = node.pull_with(&tag, &with("wrong")).await;
        assert!(!assert_fails(refused, "refused the credentials").contains(&basic("wrong")));

        node.pull_with(&tag, &with("second")).await.unwrap();
        assert!(is_found(with("first")) && is_found(with("second")));
        assert_eq!(registry.requests_for("/blobs/"), 2);

        registry.state().passwords.clear();
        node.pull(&tag).await.unwrap();
        assert!(node.find(&tag).is_some());
    }
}

#[tokio::test]
async fn matching_credentials_are_tried_from_the_most_specific() {
    let registry = MockRegistry::start().await;
    registry.state().passwords = vec!["glob"];
    let tag = registry.push("team/app:1", &TestImage::saying(""));
    let host = &registry.address;
    let keyring = keyring(&[
        (&host.replace("127", "*"), "glob"),
        (&format!("https://{host}/v1/"), "host"),
        (&format!("http://{host}/v2/team/app"), "repository"),
        (&format!("{host}/team"), "team"),
        (&format!("{host}/other"), "another path"),
        (&host.replace("127.0", "*"), "too few labels"),
        ("127.0.0.1", "no port"),
    ]);
    Node::new().pull_with(&tag, &keyring).await.unwrap();
    let mut sent: Vec<String> = registry
        .state()
        .requests
        .drain(..)
        .map(|request| request.authorization)
        .collect();
    sent.retain(|authorization| !authorization.is_empty());
    sent.dedup();
    assert_eq!(sent, ["repository", "team", "host", "glob"].map(basic));
}

#[tokio::test]
async fn a_keyring_reads_the_old_format_and_skips_what_is_malformed() {
    let registry = MockRegistry::start().await;
    registry.state().passwords = vec!["pass:word"];
    let tag = registry.push("app:1", &TestImage::saying(""));
    let encoded = basic("pass:word").replace("Basic ", "");
    let old = serde_json::json!({"a.test": {"auth": "!"}, &registry.address: {"auth": encoded}});
    let keyring = Keyring::parse(["{", "[]", r#"{"auths": 1}"#, &old.to_string()]);
    Node::new().pull_with(&tag, &keyring).await.unwrap();
}

#[tokio::test]
async fn a_token_that_expires_in_mid_pull_is_renewed() {
    let registry = MockRegistry::start().await;
    registry.use_tokens();
    registry.state().single_use_tokens = true;
    let tag = registry.push("app:1", &TestImage::saying(""));
    Node::new().pull(&tag).await.unwrap();
    assert_eq!(registry.state().tokens_issued, 3);
}

#[tokio::test]
async fn a_mirror_gets_its_own_credentials_and_never_the_registrys() {
    let origin = MockRegistry::start().await;
    let mirror = MockRegistry::start().await;
    mirror.state().passwords = vec!["mirror"];
    mirror.push("app:1", &TestImage::saying(""));
    let mut node = Node::new();
    let setting = format!("{}={}", origin.address, mirror.address);
    node.settings.mirrors = vec![setting.parse().unwrap()];
    let tag = name(&format!("{}/app:1", origin.address));

    let origins = keyring(&[(&origin.address, "origin")]);
    assert_fails(node.pull_with(&tag, &origins).await, "denied");
    assert!(!mirror.saw_authorization());

    let mirrors = keyring(&[(&mirror.address, "mirror")]);
    let image = node.pull_with(&tag, &mirrors).await.unwrap();
    assert!(image.reference.starts_with(&origin.address));
    assert!(node.store.find(&tag, &mirrors).unwrap().is_some());
    assert!(node.store.find(&tag, &origins).unwrap().is_none());
    assert_eq!(origin.requests_for(""), 0);
}

#[tokio::test]
async fn a_redirects_other_host_gets_no_authorization_and_errors_show_no_secret() {
    let registry = MockRegistry::start().await;
    let storage = MockRegistry::start().await;
    registry.state().passwords = vec!["hunter2"];
    registry.state().redirect = Some(format!("http://{}", storage.address));
    let tag = registry.push("app:1", &TestImage::saying(""));
    storage.push("app:1", &TestImage::saying(""));
    let keyring = keyring(&[(&registry.address, "hunter2")]);
    Node::new().pull_with(&tag, &keyring).await.unwrap();
    assert_eq!(storage.requests_for("/blobs/"), 2);
    assert!(!storage.saw_authorization());

    storage.state().redirect = Some(format!("http://{}", storage.address));
    storage.state().redirects_once = true;
    Node::new().pull_with(&tag, &keyring).await.unwrap();
    assert_eq!(storage.requests_for("/blobs/"), 6);
    assert!(!storage.saw_authorization());

    storage.state().failure = Some(StatusCode::BAD_GATEWAY);
    let message = assert_fails(Node::new().pull_with(&tag, &keyring).await, "HTTP 502");
    assert!(!message.contains("SIGNED"), "{message}");
    registry.state().redirect = Some(format!("http://{}", registry.address));
    let message = assert_fails(Node::new().pull_with(&tag, &keyring).await, "redirects");
    assert!(!message.contains("SIGNED"), "{message}");
    registry.state().failure = Some(StatusCode::TOO_MANY_REQUESTS);
    let message = assert_fails(Node::new().pull_with(&tag, &keyring).await, "HTTP 429");
    assert!(!message.contains("Basic"), "{message}");
}

#[tokio::test]
async fn naming_a_private_configuration_or_layer_does_not_obtain_it() {
    let registry = MockRegistry::start().await;
    let hostile = MockRegistry::start().await;
    registry.state().passwords = vec!["right"];
    let node = Node::new();
    let private = TestImage::saying("private");
    let keyring = keyring(&[(&registry.address, "right")]);
    let tag = registry.push("app:1", &private);
    node.pull_with(&tag, &keyring).await.unwrap();

    let copy = hostile.put_manifest("app:1", private.manifest_bytes());
    assert_fails(node.pull(&copy).await, "not found");
    hostile.put_blob(
        "app",
        &digest(private.config_bytes()),
        private.config_bytes(),
    );
    assert_fails(node.pull(&copy).await, "not found");
    let mut forged = private.clone();
    forged.blobs = TestImage::saying("forged").blobs;
    assert_fails(node.pull(&hostile.push("app:1", &forged)).await, "diff_id");
    assert!(node.find(&copy).is_none());

    // A repository that does hold the layer shares the stored one, and opens no other's name.
    let image = node.pull(&hostile.push("app:1", &private)).await.unwrap();
    assert_eq!(read(&image, "file"), "private");
    assert_eq!(node.count("layers"), 1);
    assert!(node.find(&tag).is_none());
}
