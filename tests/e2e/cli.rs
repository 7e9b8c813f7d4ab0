//! Flags, and what every server offers.

use tokio::process::Command;

use crate::harness::*;

#[tokio::test]
async fn bad_input_gets_one_line_and_a_failure() {
    let rig = Rig::new("flags").await;
    let garbage = rig.dir.join("garbage");
    std::fs::write(
        &garbage,
        "users:\n- name: a\n  user: {token: hunter2\nclusters: 3",
    )
    .unwrap();
    let garbage = garbage.display();
    for (line, words) in [
        ("sync", "--cache <ADDR>"),
        ("sync --cach x", "--cache"),
        (
            "sync --cache nowhere --provider a=localhost:1",
            "HOST:PORT or unix:PATH",
        ),
        (
            "sync --cache 192.0.2.1:1 --provider a=localhost:1",
            "--insecure",
        ),
        (
            "sync --cache localhost:1 --provider a=localhost:1 --pod-sync-workers 0",
            "--pod-sync-workers",
        ),
        ("node-controller --provider a=192.0.2.1:1", "--insecure"),
        (
            "node-controller --provider 'a=localhost:1, a=localhost:2'",
            "used twice",
        ),
        (
            "node-controller --provider a=localhost:1 --untainted-provider b",
            "no --provider has that name",
        ),
        (
            "provider process --node a --state-dir x --pod-ip 127.0.0.1",
            "endpoint",
        ),
        (
            "sync --cache localhost:1 --provider a=localhost:1 --home-api-server http://x",
            "https://HOST",
        ),
        (
            "taint --cache localhost:1 --daemonset-node-label 'a b'",
            "label",
        ),
        ("node-controller --provider localhost:1", "NAME=ADDR"),
        (
            "node-controller --provider a=localhost:1 --taint a=b:Sometimes",
            "NoSchedule",
        ),
        (
            "node-controller --provider a=localhost:1 --provider-grace 15",
            "30s or 5m",
        ),
        ("provider sim --listen 0.0.0.0:0", "--insecure"),
        (
            "provider sim --listen 127.0.0.1:0 --metrics-listen :0",
            "--insecure",
        ),
        (
            "provider sim --listen unix:/no/such/dir/x.sock",
            "cannot listen on",
        ),
        ("provider sim --nodes many", "--nodes"),
        (
            "provider process --node Bad_Name --state-dir x",
            "lower-case",
        ),
        ("informer-cache --kubeconfig /no/such/file", "/no/such/file"),
        (
            &format!("informer-cache --kubeconfig {garbage}"),
            "not a valid kubeconfig",
        ),
        (
            &format!("provider process --node a --state-dir {garbage}"),
            "state directory",
        ),
        ("provider sim --tls-cert-file a", "--tls-key-file"),
        (
            "provider sim --tls-cert-file /no/such/file --tls-key-file b --tls-ca-file c",
            "/no/such/file",
        ),
        (
            &format!(
                "provider sim --tls-cert-file {garbage} --tls-key-file {garbage} --tls-ca-file {garbage}"
            ),
            "not PEM",
        ),
        ("provider sim --allow-peer farnode-sync", "--tls-cert-file"),
        (
            "taint --cache localhost:1 --leader-elect-lease-duration 1500ms",
            "whole seconds",
        ),
        ("status pod web-0", "NAMESPACE/NAME"),
        ("completions cmd", "bash"),
        ("dev --bin-dir /no/such/dir", "/no/such/dir"),
        ("dev --kubeconfig /no/such/file", "/no/such/file"),
    ] {
        let output = farnode(line).await.fails_with(words);
        assert!(
            output.stderr.lines().count() == 1 && !output.stderr.contains("hunter2"),
            "{line}: {output:?}"
        );
    }
    let complete = format!(
        "source <({FARNODE} completions bash); COMP_WORDS=(farnode unin); COMP_CWORD=1; _farnode farnode unin farnode; echo $COMPREPLY"
    );
    assert_eq!(
        run(Command::new("bash").args(["-c", &complete])).await.ok(),
        "uninstall\n"
    );
    assert!(farnode("--version").await.ok().starts_with(concat!(
        "farnode ",
        env!("CARGO_PKG_VERSION"),
        " (commit "
    )));
    run(Command::new(FARNODE)
        .args(["provider", "sim"])
        .env("FARNODE_NODES", "many"))
    .await
    .fails_with("--nodes");
}

#[tokio::test]
async fn every_server_has_health_and_reflection_and_stops_cleanly() {
    let rig = Rig::with_processes("servers", "").await;
    let port = farnode_dev::control_plane::free_port().unwrap();
    rig.start(
        "sim",
        &format!("provider sim --metrics-listen 127.0.0.1:{port} --log-format JSON"),
    );
    rig.serving("sim").await;
    for (path, words) in [
        ("/healthz", "ok"),
        ("/readyz", "ok"),
        ("/metrics", "farnode_ready 1"),
    ] {
        assert!(
            http_get(&format!("127.0.0.1:{port}"), path)
                .await
                .unwrap()
                .contains(words)
        );
    }
    assert!(
        rig.log("sim")
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).is_ok())
    );

    for server in ["sim", "sync", "cache", "node-controller", "servers"] {
        rig.serving(server).await;
        // grpcurl finds the method through reflection.
        assert!(
            rig.grpcurl(server, "grpc.health.v1.Health/Check", json!({}), 60)
                .await
                .ok()
                .contains("\"SERVING\"")
        );
        for version in ["v1", "v1alpha"] {
            let method = format!("grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
            assert!(
                rig.grpcurl(server, &method, json!({"list_services": ""}), 60)
                    .await
                    .ok()
                    .contains("grpc.health.v1.Health")
            );
        }
        rig.terminate(server).await;
    }
}
