//! What people type: image names, mirrors and authorities.

use farnode_images::{ImageId, ImageName, PullSettings, RegistryMirror, check_authorities};

use crate::fixtures::*;

#[test]
fn names_are_normalised_as_docker_does() {
    let cases = [
        ("nginx", "docker.io/library/nginx:latest"),
        ("team/app:V1.0-b_2", "docker.io/team/app:V1.0-b_2"),
        ("index.docker.io/nginx:1", "docker.io/library/nginx:1"),
        ("localhost/app", "localhost/app:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("host:5000/a/b--c__d.e", "host:5000/a/b--c__d.e:latest"),
        ("[::1]:5000/app:1", "[::1]:5000/app:1"),
        ("Registry/app", "Registry/app:latest"),
        ("app@DIGEST", "docker.io/library/app@DIGEST"),
        ("a.test/app:1@DIGEST", "a.test/app:1@DIGEST"),
    ];
    for (typed, full) in cases {
        let parsed = name(&typed.replace("DIGEST", &digest("")));
        assert_eq!(parsed.to_string(), full.replace("DIGEST", &digest("")));
        assert_eq!(name(&parsed.to_string()), parsed);
    }
}

#[test]
fn invalid_names_are_refused() {
    let id = "a".repeat(64);
    let long_path = "a".repeat(256);
    let long_tag = format!("app:{}", "1".repeat(129));
    let cases = [
        "",
        "Nginx",
        "a b",
        "app:",
        "app:-1",
        "a//b",
        "/app",
        "app/",
        "a/../b",
        "a___b",
        "a.-b",
        "app@sha256:12",
        "app@md5:12",
        "https://a.test/app",
        "a.test:x/app",
        "team/app:1/x",
        "é",
    ];
    for text in cases.into_iter().chain([&*id, &long_path, &long_tag]) {
        assert!(text.parse::<ImageName>().is_err(), "{text}");
    }
}

#[test]
fn an_id_is_checked_when_it_is_read() {
    let text = format!("\"{}\"", digest(""));
    let id: ImageId = serde_json::from_str(&text).unwrap();
    assert_eq!(serde_json::to_string(&id).unwrap(), text);
    let path = format!("\"sha256:{}x\"", "../".repeat(21));
    assert!(serde_json::from_str::<ImageId>(&path).is_err());
}

#[test]
fn mirrors_are_read_as_people_type_them() {
    let mirror = |text: &str| text.parse::<RegistryMirror>();
    let typed = mirror(" https://Index.Docker.io/ = HTTPS://Mirror.test:5000/v2/ ");
    assert_eq!(
        typed.unwrap(),
        mirror("docker.io=mirror.test:5000").unwrap()
    );
    assert_fails(mirror("mirror.test"), "HOST=HOST:PORT");
    assert_fails(mirror("docker.io=mirror.test/hub"), "path");
    assert_fails(mirror("docker.io="), "HOST:PORT");
    let message = assert_fails(mirror("docker.io=me:hunter2@mirror.test"), "pull secret");
    assert!(!message.contains("hunter2"));
}

#[test]
fn settings_that_are_left_out_have_defaults() {
    let settings: PullSettings = serde_json::from_str(r#"{"store_limit": 1}"#).unwrap();
    assert_eq!(settings.store_limit, 1);
    assert_eq!(settings.image_size_limit, 32 << 30);
}

#[tokio::test]
async fn authorities_must_be_certificates() {
    let authority = MockRegistry::start_tls().await.1;
    check_authorities(&format!("# two\n{authority}{authority}")).unwrap();
    assert_fails(check_authorities("hello"), "no certificate");
    let broken = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    assert_fails(check_authorities(broken), "malformed");
}
